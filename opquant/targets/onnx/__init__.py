"""ONNX: the QDQ file for any converted graph, and onnxruntime's CPU provider as a target."""

from dataclasses import replace

import torch
from torch.fx import Node

from opquant.backend import Scheme, Target, Trait, has
from opquant.rewrites import PLAIN_LAYERS, replaces
from opquant.rules import Registry
from opquant.runtimes import FLOAT32_CPU
from opquant.targets.htp import HtpLowering
from opquant.targets.onnx import stem, table
from opquant.targets.onnx.lowering import OnnxLowering
from opquant.validators import Table

aten = torch.ops.aten


@replaces(aten.relu6.default)
def _relu6(x: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.hardtanh(x, 0.0, 6.0)


def _gains_by_integers(node: Node, scheme: Scheme) -> bool:
    """Tell whether an activation function's operand is integers anyway, as the result of a conv or of a sum of such."""
    source = node.all_input_nodes[0]
    is_rounded = has(source, Trait.CONV) or (source.target is aten.add.Tensor and table.is_among_convs(source))
    return is_rounded and not scheme.dynamic


# onnxruntime has no integer kernel for these two, but it has one for each of their parts.
@replaces(aten.hardswish.default, when=_gains_by_integers)
def _hardswish(x: torch.Tensor) -> torch.Tensor:
    return x * torch.nn.functional.hardsigmoid(x)


@replaces(aten.silu.default, when=_gains_by_integers)
def _silu(x: torch.Tensor) -> torch.Tensor:
    return x * x.sigmoid()


def target(for_xnnpack: bool = False) -> Target:
    """Return the target for onnxruntime's CPU provider, or for its XNNPACK provider with the CPU provider behind it.

    The XNNPACK provider takes int8 weights only with int8 activations, which the CPU provider runs slowly on x86.
    """
    return Target(
        name="onnxruntime:xnnpack" if for_xnnpack else "onnxruntime",
        schemes=table.SCHEMES,
        rules=Registry(table.RULES),
        table=Table(table.rows(signed=for_xnnpack)),
        fusions=table.FUSIONS,
        runs_float=True,
        rewrites=(*PLAIN_LAYERS, _relu6, _hardswish, _silu),
        amend=(lambda graph, scheme_of: {}) if for_xnnpack else stem.in_float,  # which was measured on x86
        lowering=OnnxLowering(for_xnnpack=for_xnnpack),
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
    if isinstance(target.lowering, OnnxLowering):
        return target
    soc = target.lowering.soc if isinstance(target.lowering, HtpLowering) else None
    return replace(target, lowering=OnnxLowering(soc), tolerance=target.tolerance if soc else FLOAT32_CPU)
