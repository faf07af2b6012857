"""What TOSA's integer profile accepts through ExecuTorch, and how each family of Ethos-U narrows that."""

import enum
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction

import torch
from torch.fx import Node

from opquant.backend import arguments, example_shape, holds_constant, is_float, is_tensor, per_axis, value
from opquant.targets.arm.integers import fits_int32, is_plain_division
from opquant.targets.arm.rules import TABLE_OPS
from opquant.validators import Condition, Format, Granularity, Port, Row


class Family(enum.Enum):
    """A group of Arm targets that accept the same operators. U65 belongs to the family of U55.

    Each value names the tools that confirmed the family's rows.
    """

    TOSA = "the TOSA reference model"
    U55 = "the TOSA reference model, and Vela 5.2 for U55 and U65"
    U85 = "the TOSA reference model, and Vela 5.2 for U85"


INT8, INT16 = Format(8, signed=True), Format(16, True, True)
MAX_RANK = 6
_WIDTHS = (INT8, INT16)
_FOLDED = "never reaches the compiler: lowering fixes the sizes and folds it"
_USER = "assumed for a user's rule; not confirmed"
# The limits of RESIZE at TOSA's level 8K. Its numerator may reach 2048, and ExecuTorch doubles the ratio's.
_LEAST_RATIO, _MOST_RATIO, _MOST_NUMERATOR, _MOST_RESIZED = Fraction(1, 16), 256, 1024, 16383
_LONGEST_ON_U55 = 65536  # elements on one axis of a tensor
_WIDEST_KERNEL = 64  # columns of a conv on U55

LAYERS = ("CONV2D", "CONV3D", "TRANSPOSE_CONV2D", "Linear")
# These ops end by rescaling to their result's grid and saturating, which is all that a following clamp would do.
RESCALING = (*LAYERS, "MATMUL", "ADD", "SUB", "MUL", "Divide", "REDUCE_SUM", "Mean", "LayerNorm", "RmsNorm", *TABLE_OPS)
_FLAGGING = "EQUAL GREATER GREATER_EQUAL LOGICAL_AND LOGICAL_OR LOGICAL_XOR LOGICAL_NOT SELECT"
_MOVING = "RESHAPE TRANSPOSE SLICE TILE PAD CONCAT"
LACKS = {Family.U55: {*_FLAGGING.split(), "CONV3D", "RESIZE:bilinear", "REVERSE", "SCATTER", "ARGMAX", "INTDIV"}}


def _types(node: Node) -> set[torch.dtype]:
    """Return the types of a node's tensor operands and result, as they are once int64 is narrowed to int32."""
    tensors = filter(is_tensor, (node, *node.all_input_nodes))
    return {
        torch.int32 if value(tensor).dtype == torch.int64 and fits_int32(tensor) else value(tensor).dtype
        for tensor in tensors
    }


def _of_types(words: str, *dtypes: torch.dtype) -> Condition:
    return Condition(words, lambda node: _types(node) <= {torch.float32, *dtypes})


def _kernel(node: Node) -> list[int]:
    named = arguments(node)
    return per_axis(named["kernel_size"], 2) if "kernel_size" in named else list(value(named["weight"]).shape[2:])


def strides(node: Node) -> list[int]:
    return per_axis(arguments(node)["stride"] or _kernel(node), len(_kernel(node)))


def has_plain_strides(conv: Node) -> bool:
    named = arguments(conv)
    return max(strides(conv)) <= 3 or (not any(named["padding"]) and max(named["dilation"]) == 1)


def has_long_depthwise_strides(conv: Node) -> bool:
    named = arguments(conv)
    outputs, inputs, *_ = value(named["weight"]).shape
    return max(strides(conv)) > 3 and inputs == 1 and (named["groups"] > 1 or outputs == 1)


def is_single(node: Node) -> bool:
    """Tell whether the batch size of `node` is fixed at 1."""
    return isinstance(size := value(node).shape[0], int) and size == 1


def is_small_pool(node: Node) -> bool:
    return max(strides(node)) <= 3 and max(_kernel(node)) <= 256 and is_single(node)


def doubles_evenly(node: Node) -> bool:
    """Tell whether an upsampling has a batch of 1, and one factor of 2, 4 or 8 on all its spatial axes."""
    sizes = (value(tensor).shape[2:] for tensor in (node, node.args[0]))
    factors = {after / before if isinstance(after, int) else 0 for after, before in zip(*sizes, strict=True)}
    return is_single(node) and factors in ({2}, {4}, {8})


def fits_resize(node: Node) -> bool:
    """Return whether TOSA's RESIZE can express the ratios of an upsampling's output sizes to its input sizes."""
    aligns = bool(arguments(node).get("align_corners"))
    for before, after in zip(example_shape(node.all_input_nodes[0])[2:], example_shape(node)[2:], strict=True):
        if aligns and before != after and 1 in (before, after):
            return False  # lowering would sample the middle, where torch samples the first pixel
        ratio = Fraction(after - 1, before - 1) if aligns and before > 1 else Fraction(after, before)
        if not _LEAST_RATIO < ratio <= _MOST_RATIO or ratio.numerator > _MOST_NUMERATOR:
            return False
        if max(before, after) > _MOST_RESIZED:
            return False
    return True


def _has_even_or_no_stride(node: Node) -> bool:
    is_row = strides(node) == [1, 2] and value(node).shape[2] == 1 and _kernel(node)[0] == 1
    return strides(node) in ([1, 1], [2, 2]) or is_row


def _pads_less_than_its_kernel(node: Node) -> bool:
    return all(pad < size for pad, size in zip(per_axis(arguments(node)["padding"], 2), _kernel(node), strict=True))


def _has_short_axes(node: Node) -> bool:
    return max(example_shape(node.all_input_nodes[0])[1:], default=1) <= _LONGEST_ON_U55


def _has_short_sums(node: Node) -> bool:
    """Return whether each summed axis, all axes before it together and all after it fit one axis of U55.

    A softmax and a norm sum over the last axis. A dynamic size counts as 1, since a program may be lowered for that.
    """
    sizes = [size if isinstance(size, int) else 1 for size in value(node.args[0]).shape]
    is_reduction = node.target in (torch.ops.aten.sum.dim_IntList, torch.ops.aten.mean.dim)
    summed = (arguments(node)["dim"] or range(len(sizes))) if is_reduction else [-1]
    axes = [axis % len(sizes) for axis in summed] if sizes else []
    parts = (part for axis in axes for part in (sizes[:axis], [sizes[axis]], sizes[axis + 1 :]))
    return all(math.prod(part) <= _LONGEST_ON_U55 for part in parts)


def is_box_mean(node: Node) -> bool:
    """Return whether a mean is one over a small image's height and width, which runs as a depthwise conv."""
    sizes, axes = value(node.args[0]).shape[1:], arguments(node)["dim"] or ()
    is_spatial = len(sizes) == 3 and sorted(axis % 4 for axis in axes) == [2, 3]
    return is_spatial and all(isinstance(size, int) for size in sizes) and max(sizes[1:]) <= _WIDEST_KERNEL


def _casts_to_an_integer_type(node: Node) -> bool:
    return not is_float(node.args[0]) and (value(node).dtype != torch.uint8)


def _has_fixed_rows(node: Node) -> bool:
    return isinstance(value(node).shape[-1], int)


def _puts_by_integers(node: Node) -> bool:
    named = arguments(node)
    return not named["accumulate"] and all(value(index).dtype != torch.bool for index in named["indices"] if index)


_FLOATS = _of_types("float operands")
_NUMBERS = _of_types("float or int32 operands", torch.int32)
_ANY = _of_types("float, int32 or boolean operands", torch.int32, torch.bool)
_FLAGS = Condition("boolean operands", lambda node: _types(node) == {torch.bool})
_UNGROUPED = Condition("groups=1 for these formats", lambda node: arguments(node)["groups"] == 1)
_TENSORS = Condition("two tensors", lambda node: all(map(is_tensor, node.args[:2])))
_RESIZABLE = Condition("a ratio of sizes above 1/16 and up to 256, with a numerator up to 1024", fits_resize)
_SHORT_AXES = Condition("at most 65536 elements on each axis", _has_short_axes)
_FEW_ELEMENTS = "at most 65536 elements before, on and after each axis that it sums"
_SHORT_SUMS = Condition(_FEW_ELEMENTS, _has_short_sums)
_CONDITIONS = {
    "TRANSPOSE_CONV2D": (
        Condition("no dilation", lambda node: max(arguments(node)["dilation"]) == 1),
        Condition("less padding than its kernel's size", _pads_less_than_its_kernel),
    ),
    **dict.fromkeys(("RESIZE:nearest", "RESIZE:bilinear"), (_RESIZABLE,)),
    "CAST": (Condition("an integer or boolean operand", _casts_to_an_integer_type),),
    "ARGMAX": (Condition("a float operand", lambda node: is_float(node.args[0])),),
    "INTDIV": (Condition("two int32 tensors of one rank, and rounding toward zero", is_plain_division),),
    "SCATTER": (Condition("integer indices and accumulate=False", _puts_by_integers),),
    "Divide": (_TENSORS,),
}
_ON_U55 = {
    "CONV2D": (
        Condition("strides up to 3 where it pads or dilates", has_plain_strides),
        Condition("strides up to 3 if it is depthwise", lambda node: not has_long_depthwise_strides(node)),
        Condition(
            "a kernel of at most 4096 taps, and 64 columns if it has two axes",
            lambda node: math.prod(_kernel(node)) <= 4096 and max(_kernel(node)[1:], default=1) <= 64,
        ),
    ),
    "TRANSPOSE_CONV2D": (
        Condition("a stride of 1 or 2, the same for height and width", _has_even_or_no_stride),
        Condition(
            "a kernel of at most 4096 taps and 64 rows",
            lambda node: math.prod(_kernel(node)) <= 4096 and _kernel(node)[0] <= 64,
        ),
        _SHORT_AXES,
    ),
    "AVG_POOL2D": (Condition("a batch of 1, and strides up to 3", is_small_pool), _SHORT_AXES),
    "MAX_POOL2D": (
        Condition("strides up to 3", lambda node: max(strides(node)) <= 3),
        Condition("a kernel of at most 256 columns", lambda node: _kernel(node)[1] <= 256),
        _SHORT_AXES,
    ),
    **dict.fromkeys(("REDUCE_SUM", "Softmax", "LogSoftmax", "LayerNorm", "RmsNorm"), (_SHORT_SUMS,)),
    "Mean": (Condition(_FEW_ELEMENTS, lambda node: is_box_mean(node) or _has_short_sums(node)),),
    "RESIZE:nearest": (Condition("a batch of 1, and a factor of 2, 4 or 8", doubles_evenly),),
    "GATHER": (Condition("constant indices", lambda node: holds_constant(node.all_input_nodes[-1])),),
    "CAST": (Condition("an operand that is not boolean", lambda node: torch.bool not in _types(node)),),
}


def _row(op: str, ports: dict[str, Format], *conditions: Condition, equal: bool = False) -> Row:
    limited = {
        name: Port(format, max_rank=MAX_RANK, constant=name in ("gain", "shift")) for name, format in ports.items()
    }
    return Row(op, limited, Family.TOSA.value, equal, conditions=(*conditions, *_CONDITIONS.get(op, ())))


def _plain(ops: str, *conditions: Condition, equal: bool = False) -> Iterator[Row]:
    for op, format in itertools.product(ops.split(), _WIDTHS):
        yield _row(op, {"input": format, "output": format}, *conditions, equal=equal)


def _layer(op: str) -> Iterator[Row]:
    is_transposed = op == "TRANSPOSE_CONV2D"
    for data, bits in ((INT8, 8), (INT16, 8), (INT8, 4)):
        for scales in (Granularity.CHANNEL, Granularity.TENSOR) if is_transposed else (Granularity.CHANNEL,):
            on_second_axis = is_transposed and scales is Granularity.CHANNEL
            weight = Format(bits, True, True, scales, axis=1 if on_second_axis else 0)
            ports = {"input": data, "weight": weight, "bias": Format(32, True, True, scales), "output": data}
            yield _row(op, ports, _UNGROUPED) if on_second_axis else _row(op, ports)


def _all_rows(family: Family) -> Iterator[Row]:
    movable = _NUMBERS if family is Family.U55 else _ANY
    for op in LAYERS:
        only_8_bits = family is Family.U55 and op == "TRANSPOSE_CONV2D"
        yield from (row for row in _layer(op) if not only_8_bits or row.ports["input"].format == INT8)
    for data in _WIDTHS:
        if data is INT8 or family is not Family.U55:
            yield _row("MATMUL", {"input": data, "other": data, "output": data}, _FLOATS)
        for op in ("LayerNorm", "RmsNorm"):
            ports = {"input": data, "gain": data, "shift": INT16, "output": data}
            yield _row(op, ports, Condition("a fixed width", _has_fixed_rows))
    # These compute in 32 bits, so the widths are free. Expansions mix them.
    for first, second, result in itertools.product(_WIDTHS, repeat=3):
        yield _row("MUL", {"input": first, "other": second, "output": result}, _NUMBERS)
    for op, data, result in itertools.product(("ADD", "SUB", "REDUCE_SUM", "ABS"), _WIDTHS, _WIDTHS):
        yield _row(op, {"input": data, "output": result}, _NUMBERS)
    yield from _plain(f"Softmax LogSoftmax Mean Divide CLAMP {' '.join(TABLE_OPS)}", _FLOATS)
    yield from _plain("CAST ARGMAX INTDIV")
    yield from _plain("LOGICAL_AND LOGICAL_OR LOGICAL_XOR LOGICAL_NOT", _FLAGS)
    yield from _plain("MAXIMUM MINIMUM", _NUMBERS, equal=True)
    yield from _plain("EQUAL GREATER GREATER_EQUAL SELECT", _ANY, equal=True)
    yield from _plain("REDUCE_MAX REDUCE_MIN", _FLOATS if family is Family.U55 else _NUMBERS, equal=True)
    yield from _plain("AVG_POOL2D MAX_POOL2D RESIZE:nearest RESIZE:bilinear", _FLOATS, equal=True)
    yield from _plain(f"{_MOVING} REVERSE GATHER SCATTER", movable, equal=True)
    yield from (replace(row, source=_FOLDED) for row in _plain("CONST"))


def rows(family: Family) -> Iterator[Row]:
    for row in _all_rows(family):
        if row.op not in LACKS.get(family, ()):
            limits = _ON_U55.get(row.op, ()) if family is Family.U55 else ()
            source = row.source if row.source == _FOLDED else family.value
            yield replace(row, source=source, conditions=(*row.conditions, *limits))


def custom_rows(op: str) -> list[Row]:
    """Return the rows assumed for a user's own op, which have the formats of the built-in ops with the same ports."""
    return [replace(row, op=op, source=_USER) for row in (*_plain(op), *_layer("Linear"))]
