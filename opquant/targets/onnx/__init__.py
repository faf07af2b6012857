"""ONNX: the QDQ file for any converted graph, and onnxruntime's CPU provider as a target."""

from dataclasses import replace

import torch

from opquant.backend import Scheme, Target
from opquant.rewrites import PLAIN_LAYERS, replaces
from opquant.rules import Registry
from opquant.runtimes import FLOAT32_CPU
from opquant.targets.htp import HtpLowering
from opquant.targets.onnx import table
from opquant.targets.onnx.lowering import OnnxLowering
from opquant.validators import Table


@replaces(torch.ops.aten.relu6.default)
def _relu6(x: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.hardtanh(x, 0.0, 6.0)


def target() -> Target:
    """Return the target for onnxruntime's CPU provider."""
    return Target(
        name="onnxruntime",
        schemes=table.SCHEMES,
        rules=Registry(table.RULES),
        table=Table(table.rows()),
        fusions=table.FUSIONS,
        runs_float=True,
        rewrites=(*PLAIN_LAYERS, _relu6),
        lowering=OnnxLowering(),
        tolerance=FLOAT32_CPU,
    )


def as_file(target: Target | None) -> Target:
    """Return `target` with its lowering replaced by one that writes ONNX.

    For `None`, return a target that has no table, and so puts no limit on a graph's formats.
    """
    if target is None:
        return Target(
            name="ONNX",
            schemes=[Scheme("float32", None, None)],
            rules=Registry(),
            table=Table(),
            runs_float=True,
            lowering=OnnxLowering(),
            tolerance=FLOAT32_CPU,
        )
    soc = target.lowering.soc if isinstance(target.lowering, HtpLowering) else None
    return replace(target, lowering=OnnxLowering(soc), tolerance=target.tolerance if soc else FLOAT32_CPU)
