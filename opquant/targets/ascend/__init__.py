"""Huawei's Ascend NPUs, through `torch_npu`'s operators.

Layers take integers and return floats. All other ops run in float.
"""

import torch
from torch.fx import Node

from opquant.backend import Target, arguments, per_axis, value
from opquant.rewrites import PLAIN_LAYERS, elementwise, layers, reductions, replaces
from opquant.rules import Registry, by_name, weighted
from opquant.runtimes import Tolerance
from opquant.targets.ascend import serving
from opquant.targets.ascend.flatquant import FlatQuant
from opquant.targets.ascend.lowering import AscendLowering
from opquant.targets.ascend.ops import conv, kronecker, matmul
from opquant.validators import Condition, Format, Granularity, Port, Row, Table

__all__ = ["CHIPS", "FlatQuant", "target"]

CHIPS = ("910B",)

_SOURCE = "Huawei's documentation for Atlas A2, and the reference operators; not confirmed on an NPU"
# The fixpipe, which rescales accumulators, keeps 11 significant bits of the input's scale times the weight's.
# With scales of 5 and 6 significant bits, that product is exact.
_STATIC_INPUT = Format(8, signed=True, scale_bits=5)
_STATIC_WEIGHT = Format(8, True, True, Granularity.CHANNEL, scale_bits=6)


def _weight(node: Node) -> list[int]:
    return list(value(arguments(node)["weight"]).shape)


def _conv_fits(node: Node) -> bool:
    settings = (per_axis(arguments(node)[name], 2) for name in ("stride", "padding", "dilation"))
    return conv.is_within_limits(_weight(node)[2:], *settings)


_CONV_LIMITS = (
    Condition("groups=1", lambda node: arguments(node)["groups"] == 1),
    Condition(f"settings within {conv.LIMITS}", _conv_fits),
)
_INT4_LIMITS = (
    Condition("at 4 bits a multiple of 8 outputs", lambda node: _weight(node)[0] % 8 == 0),
    Condition(
        "at 4 bits M times N inputs, with both 256 at most and N a multiple of 8",
        lambda node: kronecker.factor_sizes(_weight(node)[1]) is not None,
    ),
)


def _static(op: str, *conditions: Condition) -> Row:
    weight, bias = Port(_STATIC_WEIGHT, max_size=matmul.LONGEST_AXIS), Port(Format(32, True, True, Granularity.CHANNEL))
    ports = {"input": Port(_STATIC_INPUT), "weight": weight, "bias": bias, "output": Port(None)}
    return Row(op, ports, _SOURCE, conditions=conditions)


def _dynamic(bits: int, *conditions: Condition) -> Row:
    data = Port(Format(bits, True, True, Granularity.TOKEN, dynamic=True))
    weight = Port(Format(bits, True, True, Granularity.CHANNEL), max_size=matmul.LONGEST_AXIS)
    ports = {"input": data, "weight": weight, "bias": Port(None), "output": Port(None)}
    return Row("QuantMatmul", ports, _SOURCE, conditions=conditions)


TABLE = Table([_static("QuantMatmul"), _dynamic(8), _dynamic(4, *_INT4_LIMITS), _static("QuantConv2d", *_CONV_LIMITS)])
RULES = Registry(by_name({"QuantMatmul": (weighted, "linear.default"), "QuantConv2d": (weighted, "conv2d.default")}))


def target(chip: str) -> Target:
    """Return the target for an Ascend `chip`."""
    as_conv2d = replaces(torch.ops.aten.conv1d.default)(layers.conv1d_as_conv2d)
    # As one op, a norm shows the accuracy algorithms where its gain is.
    norms = (elementwise.simple_power, reductions.spelled_out_rms_norm, reductions.gain_into_norm)
    return Target(
        name=f"ascend:{chip}",
        schemes=(serving.STATIC, serving.DYNAMIC, serving.INT4),
        rules=RULES,
        table=TABLE,
        runs_float=True,
        float_type=torch.float16,
        steps=(FlatQuant.name,),
        keeps_ops=True,
        rewrites=(*PLAIN_LAYERS, as_conv2d, *norms),
        amend=serving.amend,
        keeps_constants=serving.keeps_constants,
        lowering=AscendLowering(RULES, TABLE),
        tolerance=Tolerance(steps=0.5),  # its operators round to the nearest code, between floats of 16 bits
    )
