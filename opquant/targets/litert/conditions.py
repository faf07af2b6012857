"""The arguments and shapes that LiteRT's operators take: in any format, and beyond that on integer codes."""

import math
from typing import Any

import torch
from torch.fx import Node

from opquant.backend import arguments, example_shape, holds_constant, is_float, is_tensor, per_axis, value
from opquant.rewrites.layers import has_static_length
from opquant.rewrites.pooling import follows_from_sizes
from opquant.validators import Condition

_RESIZE_UNITS = 1024  # the integer kernel of bilinear resizing counts positions in such parts of a pixel
_LONGEST_SUM = 2**16  # so many codes of 16 bits still fit into the 32 bits in which the kernels add them


def _has_constants(layer: Node) -> bool:
    named = arguments(layer)
    bias, weight = named["bias"], value(named["weight"])
    has_plain_bias = bias is None or (holds_constant(bias) and value(bias).dim() == 1)
    return has_plain_bias and weight.dim() >= 2


def _is_batched(conv: Node) -> bool:
    return value(conv).dim() == value(arguments(conv)["weight"]).dim()


def _has_flags(node: Node) -> bool:
    return all(is_tensor(operand) and value(operand).dtype == torch.bool for operand in node.args)


def _has_plain_windows(pool: Node) -> bool:
    named = arguments(pool)
    return value(pool).dim() == 4 and not named["ceil_mode"] and max(per_axis(named.get("dilation", 1), 2)) == 1


def _is_plain_average(pool: Node) -> bool:
    return not any(per_axis(arguments(pool)["padding"], 2)) and not arguments(pool)["divisor_override"]


def _resized(node: Node) -> list[tuple[int, int]]:
    """Return the input's and the result's size on each spatial axis of an upsampling."""
    return list(zip(example_shape(node.all_input_nodes[0])[2:], example_shape(node)[2:], strict=True))


def _has_whole_factors(node: Node) -> bool:
    factors = arguments(node)["scale_factors"] or ()
    return not any(after % before for before, after in _resized(node)) and all(f == int(f) for f in factors)


def has_exact_positions(node: Node) -> bool:
    """Tell whether the integer kernel samples a bilinear upsampling where torch does."""
    corners = int(arguments(node)["align_corners"])
    steps = ((before - corners, max(after - corners, 1)) for before, after in _resized(node))
    return not any(_RESIZE_UNITS * before % after for before, after in steps)


def _summed(node: Node) -> int:
    return math.prod(example_shape(node.all_input_nodes[0])) // max(math.prod(example_shape(node)), 1)


def _rows_within(most: int) -> Condition:
    return Condition(
        f"rows of at most {most} values", lambda node: (example_shape(node) or [1])[arguments(node)["dim"]] <= most
    )


def _setting(name: str, wanted: Any) -> Condition:
    return Condition(f"{name}={wanted}", lambda node: arguments(node)[name] == wanted)


_PLAIN_BIAS = Condition("a constant bias for each channel, or none", _has_constants)
_BATCHED = Condition("a batch axis", _is_batched)
_FLAGS = Condition("boolean operands", _has_flags)
_WINDOWS = Condition("a batch of images, no dilation and no ceil_mode", _has_plain_windows)
_INTEGERS = Condition("integer operands", lambda node: not is_float(node))
_KEEPS_TYPE = Condition("a float operand", lambda node: is_float(node.args[0]))
_SHORT_SUM = Condition(f"at most {_LONGEST_SUM} values in a sum", lambda node: _summed(node) <= _LONGEST_SUM)
UNGROUPED = _setting("groups", 1)
SEVERAL_ROWS = Condition("at least 4 rows for groups", lambda node: len(value(arguments(node)["weight"])) >= 4)
EVEN_ROWS = Condition(
    "rows of an even length at 4 bits", lambda node: value(arguments(node)["weight"]).shape[1] % 2 == 0
)

ALWAYS = {
    "CONV_2D": (_PLAIN_BIAS, _BATCHED),
    "CONV_3D": (_PLAIN_BIAS, _BATCHED, UNGROUPED),
    "TRANSPOSE_CONV": (
        *(_PLAIN_BIAS, _BATCHED, UNGROUPED),
        Condition("no dilation", lambda node: max(arguments(node)["dilation"]) == 1),
    ),
    "FULLY_CONNECTED": (_PLAIN_BIAS,),
    "BATCH_MATMUL": (
        Condition(
            "float operands of two axes or more", lambda n: all(is_float(x) and value(x).dim() > 1 for x in n.args)
        ),
    ),
    "ADD": (_setting("alpha", 1),),
    "SUB": (_setting("alpha", 1),),
    "POW": (Condition("a float result", is_float),),
    "Recurrent": (Condition("a sequence of fixed length, as with dynamic_shapes=(None,)", has_static_length),),
    "FLOOR_DIV": (_INTEGERS,),
    "FLOOR_MOD": (_INTEGERS,),
    **dict.fromkeys(("LOGICAL_AND", "LOGICAL_OR"), (_FLAGS,)),
    "ELU": tuple(_setting(name, 1) for name in ("alpha", "scale", "input_scale")),
    "TOPK_V2": (_setting("largest", True),),
    "AVERAGE_POOL_2D": (_WINDOWS, Condition("neither padding nor divisor_override", _is_plain_average)),
    "MAX_POOL_2D": (_WINDOWS,),
    "RESIZE_NEAREST_NEIGHBOR": (Condition("whole factors", _has_whole_factors),),
    "RESIZE_BILINEAR": (Condition("a factor that its sizes determine", follows_from_sizes),),
    "GridSample": (Condition("a batch of images", lambda node: value(node).dim() == 4),),
    "PAD": (
        Condition("no negative amount", lambda n: not any(isinstance(a, int) and a < 0 for a in arguments(n)["pad"])),
    ),
}
ON_CODES = {
    "LOG_SOFTMAX": (_rows_within(4095),),  # its reference kernel has 12 bits for the whole part of its sum
    "CAST": (Condition("an operand that is no float", lambda node: not is_float(node.args[0])),),
    **dict.fromkeys(("MEAN", "SUM"), (_KEEPS_TYPE, _SHORT_SUM)),
    "RESIZE_BILINEAR": (Condition(f"positions in whole {_RESIZE_UNITS}ths of a pixel", has_exact_positions),),
}
# The table of a 16-bit softmax gives no term less than exp(-10). So many of those add 0.3% to a row's sum.
ON_WIDE_CODES = {"SOFTMAX": (_rows_within(64),)}
