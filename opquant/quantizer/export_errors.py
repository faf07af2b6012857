"""Saying where in the user's model an export has failed, and what to do."""

import contextlib
import io
import linecache
import logging
import sys
import traceback
from collections.abc import Iterator
from types import FrameType

from torch import nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from opquant.core.errors import QuantizationError, first_line
from opquant.core.inputs import Inputs
from opquant.core.layout import type_advice
from opquant.core.torch_private import DataDependentOutputException

_NOT_THE_MODEL = ("torch", "opquant", "contextlib", "functools", "typing_extensions")
_READS_A_VALUE = (
    "That line needs a tensor's value in Python, and export knows only the values of constants: of buffers and tensor "
    "attributes that are neither written nor trained. Keep the value in a tensor, with torch.where or a mask in the "
    "place of a branch, or move that step out of the model and quantize the modules around it."
)
_LEAVES_TORCH = (
    "That line hands a tensor to NumPy, which export cannot follow. Write the step with torch's operators, or move it "
    "out of the model."
)
_OTHER = "Check that the float model runs on them, and that torch.export.export accepts it."


@contextlib.contextmanager
def quiet_on_failure() -> Iterator[None]:
    """Hold back what an export prints, and drop it if the export fails: torch then prints the whole graph so far."""

    def hide(record: logging.LogRecord) -> bool:
        return False

    log = logging.getLogger(GuardOnDataDependentSymNode.__module__)
    log.addFilter(hide)
    try:
        with contextlib.redirect_stderr(io.StringIO()) as printed:
            yield
    finally:
        log.removeFilter(hide)
    if printed.getvalue() and sys.stderr is not None:
        sys.stderr.write(printed.getvalue())


def explained(error: Exception, model: nn.Module, example: Inputs) -> QuantizationError:
    """Return the error to raise when exporting `model` for `example` has raised `error`."""
    reads_a_value = any(
        isinstance(cause, GuardOnDataDependentSymNode | DataDependentOutputException) for cause in _causes(error)
    )
    cause = "it depends on the values in a tensor" if reads_a_value else first_line(error)
    advice = _READS_A_VALUE if reads_a_value else _LEAVES_TORCH if ".numpy()" in cause else type_advice(example, error)
    return QuantizationError(
        f"The model cannot be exported with the inputs {example}: {cause}. {_place(error, model)}{advice or _OTHER}"
    )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _place(error: Exception, model: nn.Module) -> str:
    """Return a sentence that names the innermost module and line of the model's own code, or "" if none was running."""
    paths = {id(module): path for path, module in model.named_modules()}
    frames = [entry for cause in _causes(error) for entry in traceback.walk_tb(cause.__traceback__)]
    running = [index for index, (frame, _) in enumerate(frames) if _is_method(frame, paths)]
    if not running:
        return ""
    module = frames[running[-1]][0].f_locals["self"]
    own = [entry for entry in frames[running[0] :] if _package(entry[0]) not in _NOT_THE_MODEL]
    frame, line = own[-1] if own else frames[running[-1]]  # a model may consist of torch's own layers
    file = frame.f_code.co_filename
    source = linecache.getline(file, line).strip()
    name = f"the module {paths[id(module)]!r}" if paths[id(module)] else "the model's own code"
    return f"It fails in {name} ({type(module).__name__}), at {file}:{line}{source and f', `{source}`'}. "


def _is_method(frame: FrameType, paths: dict[int, str]) -> bool:
    """Tell whether `frame` runs a method of one of the modules, other than those that all modules inherit."""
    return id(frame.f_locals.get("self")) in paths and frame.f_globals.get("__name__") != nn.Module.__module__


def _package(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]
