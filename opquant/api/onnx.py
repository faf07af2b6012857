"""Writing a converted graph as an ONNX file."""

import os
from typing import Any

from torch import nn
from torch.export import ExportedProgram

from opquant.api.lowering import lower
from opquant.api.result import Result
from opquant.core.errors import QuantizationError
from opquant.core.files import expanded
from opquant.runtimes.lowered import LoweredProgram
from opquant.targets import Target, get_target, onnx


def export_onnx(
    module: nn.Module | ExportedProgram | Result,
    example: Any,
    path: str | os.PathLike[str],
    *,
    target: str | Target | None = None,
    dynamic_shapes: Any = None,
    fixed_shapes: bool = False,
    external_data: bool = False,
    verify: bool = True,
    strict: bool = False,
    **judging: Any,
) -> LoweredProgram:
    """Write `module`, quantized for any target, to `path` in ONNX's QDQ form. Returns the program that runs the file.

    Args:
        target: with an HTP target, sizes are fixed and the program runs under onnxruntime's QNN provider, on the
            simulator. Otherwise it runs on the CPU provider.
        dynamic_shapes: sizes that must be open, as in `torch.export.export`. Those that the graph has open always are.
        fixed_shapes: give the sizes that the graph leaves dynamic those of `example`.
        external_data: put the constants into a second file, `path` plus ".data". Past 2 GB they always go there.
        verify, strict: as for `lower`. After an error, no file is written.
        judging: if `module` is a result, the file is also judged against the float model, and this takes the `batches`,
            `inputs` and `time_limit` of `Result.lower`. The `example` may then be `None`.
    """
    if not isinstance(path, str | os.PathLike) or expanded(path).is_dir():
        raise QuantizationError(f"export_onnx needs the name of a file, such as 'model.onnx', not {path!r}.")
    options: dict[str, Any] = {
        "dynamic_shapes": dynamic_shapes,
        "fixed_shapes": fixed_shapes,
        "external_data": external_data,
    }
    writer = onnx.as_file(None if target is None else get_target(target))
    if isinstance(module, Result):
        program = module.lower(example, target=writer, verify=verify, strict=strict, **options, **judging)
    elif judging:
        raise QuantizationError(
            f"export_onnx takes {', '.join(judging)} only with a result. Pass that, or leave them out."
        )
    else:
        program = lower(module, example, target=writer, verify=verify, strict=strict, **options)
    try:
        program.save(path)
    except OSError as error:
        raise QuantizationError(
            f"{path} cannot be written: {error}. Name a file in a folder that you may write to."
        ) from error
    return program
