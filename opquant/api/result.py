"""What `quantize` returns, and the folder in which it is kept."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

import pydantic
from torch import Tensor
from torch.fx import GraphModule, Node

from opquant.analysis.running import TIME_LIMIT
from opquant.api import examples
from opquant.api import recipe as recipes
from opquant.api.examples import Samples
from opquant.api.recipe import Recipe
from opquant.calibration import methods, storage
from opquant.calibration.encodings import Choices
from opquant.core import constants
from opquant.core import graph as fx
from opquant.core.diagnostics import Diagnostic
from opquant.core.errors import QuantizationError, first_line
from opquant.core.formats import Encoding
from opquant.core.schemes import FLOAT
from opquant.core.turns import taking_turns
from opquant.export import folder as folders
from opquant.export import graphs
from opquant.export.lineage import LINEAGE, Lineage
from opquant.observers.observer import FINDINGS
from opquant.planning.state import State
from opquant.quantizer import OpQuantizer
from opquant.quantizer.capture import READ_BUFFERS
from opquant.quantizer.quantizer import DROPOUT, planner_of
from opquant.quantizer.reporting import renamed
from opquant.report import Report
from opquant.rules import OpQuantRule, Pattern, Registry
from opquant.runtimes.lowered import LoweredProgram
from opquant.targets import Target, get_target, module_to_import

LANGUAGE = "language"  # the key under which `opquant.llm` adds its own section to a saved document


@dataclass(frozen=True)
class Result:
    """The result of `quantize` or `convert`: an ordinary converted graph, its findings and report, and its recipe."""

    module: GraphModule
    diagnostics: list[Diagnostic]
    report: Report
    recipe: Recipe
    _state: State = field(repr=False, compare=False)
    _quantizer: OpQuantizer = field(repr=False, compare=False)
    _encodings: Mapping[str, Encoding] = field(repr=False, compare=False)
    _samples: Samples = field(repr=False, compare=False)

    @property
    def encodings(self) -> Mapping[str, Encoding]:
        """The `format`, `scale` and `zero_point` of each tensor that has fixed scales. It is read-only.

        An op's result or an input has its node's name, a written buffer its path, and a layer's constants
        are named as in "fc.weight".
        """
        return MappingProxyType(self._encodings)

    def lower(
        self,
        example: Any = None,
        *,
        batches: Iterable[Any] | None = None,
        inputs: Callable[[Any], Any] | None = None,
        time_limit: float = TIME_LIMIT,
        **options: Any,
    ) -> LoweredProgram:
        """Compile the graph for its target, and judge the program against the float model in `program.report`.

        Args:
            example: gives the program its shapes. The default is the first calibration batch.
            batches: test data to judge on, with `inputs` as for `quantize`. The default is the samples that `quantize`
                held out. A loaded result has none, so without `batches` its program is only compared with its graph.
            time_limit: the seconds that the program may run on those samples. It runs on one batch at least.
            options: those of `opquant.lower`. `strict` is the result's own by default. `timed=True` also lowers the
                result's float graph, and times both. That graph has the layers that steps have added, so pass the
                float model itself as `timed` for the exact baseline.
        """
        from opquant.api.measuring import lower_result  # which imports this module

        return lower_result(self, example, batches, inputs, time_limit, **options)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the result to a folder, for `opquant.load`. An earlier result there is replaced in one step.

        The folder holds no calibration sample and no local path. Of the inputs it keeps the shapes, types and ranges.
        A buffer that the model writes is saved as it was before any call of `module`.
        """
        folders.write(folder, *contents_of(self))


class _Document(pydantic.BaseModel, extra="forbid", ser_json_inf_nan="strings"):
    converted: dict[str, Any]
    tuned: dict[str, Any]
    stores_halves: bool
    diagnostics: list[Diagnostic]
    findings: list[Diagnostic]
    notes: tuple[Diagnostic, ...]
    widened: dict[str, str]
    report: Report
    recipe: Recipe
    # Format 1 has neither of these, and holds a calibration batch among its tensors.
    inputs: list[examples.Input] | None = None
    read_buffers: list[str] = []


def contents_of(result: Result) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the document and the tensors of a saved result."""
    state, tensors = result._state, dict[str, Tensor]()
    document = _Document(
        converted=graphs.to_document(with_first_state(result.module, state.graph), "converted", tensors),
        tuned=graphs.to_document(state.graph, "tuned", tensors),
        stores_halves=constants.stores_halves(state.graph),
        diagnostics=result.diagnostics,
        findings=result.module.meta.get(FINDINGS, []),
        notes=state.notes,
        widened={name: str(scheme or FLOAT) for name, scheme in state.widened.items()},
        report=result.report,
        recipe=result.recipe,
        inputs=examples.described(state.graph, result._samples),
        read_buffers=sorted(result.module.meta.get(READ_BUFFERS, ())),
    )
    parts = {"encodings": result._encodings, "given": state.planner.given, "choices": state.choices}
    stored = {name: storage.from_choices(choices) for name, choices in parts.items()}
    tensors |= storage.flat(stored | {"calibration": storage.from_calibration(state.calibration)})
    return document.model_dump(mode="json"), tensors


def with_first_state(converted: GraphModule, tuned: GraphModule) -> GraphModule:
    """Return `converted` with its written buffers reset to their initial values.

    The values come from the float graph `tuned`, which is never called.
    """
    first = {holder.target: fx.stored(holder) for holder in _written_buffers(tuned)}
    if not first:
        return converted
    fresh = constants.copy_of(converted)
    for holder in _written_buffers(fresh):
        if holder.target in first:
            constants.rebind(holder, first[holder.target].detach().clone())
    return fresh


def _written_buffers(module: GraphModule) -> list[Node]:
    holders = (write.all_input_nodes[0] for write in module.graph.nodes if fx.is_state_write(write))
    return [holder for holder in holders if holder.op == "get_attr"]


@taking_turns()
def load(
    folder: str | os.PathLike[str],
    *,
    target: Target | str | None = None,
    rules: Registry | Iterable[OpQuantRule] = (),
    observer: methods.Method = methods.LEAST_ERROR,
) -> Result:
    """Read what `Result.save` wrote, onto the CPU.

    Loading runs no code from the folder, imports no module that it names and opens no file outside it. So if
    `quantize` had a `Target`, `rules` or an `observer` class of your own, pass them again.
    """
    with reading(folder):
        contents, tensors = folders.read(folder)
        if LANGUAGE in contents:
            raise QuantizationError(
                f"{str(folder)!r} holds a language model, whose program needs a cache. Open it with opquant.llm.load, "
                "or lower it with the command opquant llm."
            )
        return from_contents(contents, tensors, target, rules, observer)


@contextlib.contextmanager
def reading(folder: str | os.PathLike[str]) -> Iterator[None]:
    """Return a context that turns the errors of a document which opquant has not written into one that says so."""
    try:
        yield
    except QuantizationError:
        raise
    except (AssertionError, AttributeError, LookupError, RuntimeError, SyntaxError, TypeError, ValueError) as error:
        raise QuantizationError(
            f"{str(folder)!r} holds no result that opquant wrote: {first_line(error)}. Save the result again."
        ) from error


def state_of(result: Result) -> State:
    """Return the state that the result's graph was converted from."""
    return result._state


def quantizer_of(result: Result) -> OpQuantizer:
    """Return the quantizer that has the result's settings."""
    return result._quantizer


def samples_of(result: Result) -> Samples:
    """Return what the result keeps of its calibration data."""
    return result._samples


def saved_target(name: str, target: Target | str | None) -> Target:
    """Return the target that a saved result names. `target` is what the user has passed for it."""
    if target is None and (plugin := module_to_import(name)):
        raise QuantizationError(
            f"The result is for {name}, which the module {plugin} adds, and opening a result imports nothing. "
            f"Pass target={name!r} to opquant.load, or --import {plugin} to the command."
        )
    try:
        target = get_target(target or name)
    except QuantizationError as error:
        raise QuantizationError(f"{error} For a Target of your own, pass it to opquant.load as target=.") from None
    if target.name.lower() != name.lower():
        raise QuantizationError(f"The result is for {name}, not {target.name}. Leave target= out.")
    return target


def from_contents(
    contents: Any,
    tensors: dict[str, Tensor],
    target: Target | str | None,
    rules: Registry | Iterable[OpQuantRule],
    observer: methods.Method = methods.LEAST_ERROR,
) -> Result:
    """Return the result whose document and tensors `contents_of` gave."""
    document, parts, observer = _Document.model_validate(contents), storage.nested(tensors), methods.resolve(observer)
    recipe = document.recipe
    target = saved_target(recipe.target, target)
    encodings, given, choices = (storage.to_choices(parts.get(name, {})) for name in ("encodings", "given", "choices"))
    quantizer = recipes.quantizer_for(recipe, target, rules, observer, _encodings(given))
    patterns = {repr(op): op for op in quantizer.rules if isinstance(op, Pattern)}
    converted = graphs.from_document(document.converted, tensors, patterns)
    graph = graphs.from_document(document.tuned, tensors, patterns, warns=False)
    constants.borrow(graph, document.stores_halves)
    if any(map(fx.is_idle_dropout, graph.graph.nodes)):
        quantizer.rules = quantizer.rules.extended([DROPOUT])
    for module in (converted, graph):
        module.meta[READ_BUFFERS] = set(document.read_buffers)
    widened = {name: None if scheme == FLOAT else target.scheme(scheme) for name, scheme in document.widened.items()}
    planner, calibration = planner_of(quantizer), storage.to_calibration(parts.get("calibration", {}))
    state = State(graph, planner, planner.plan(graph, widened), widened, calibration, choices, notes=document.notes)
    converted.meta |= {FINDINGS: document.findings, LINEAGE: Lineage(target, state, recipe.effort != "low")}
    if document.inputs is None:
        samples = examples.from_stored_batch(state, tensors)
    else:
        samples = examples.from_description(graph, _encodings(encodings), document.inputs)
    report = document.report
    if report.run is not None:
        report = renamed(report, report.run.model)  # format 1 may hold the whole path of a model's folder
    return Result(converted, document.diagnostics, report, recipe, state, quantizer, _encodings(encodings), samples)


def _encodings(choices: Choices) -> dict[str, Encoding]:
    return {name: choice for name, choice in choices.items() if isinstance(choice, Encoding)}
