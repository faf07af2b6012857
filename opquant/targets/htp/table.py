"""What HTP accepts and computes correctly."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from opquant.backend import arguments, holds_constant, is_float, value
from opquant.rewrites.pooling import follows_from_sizes
from opquant.validators import Condition, Format, Granularity, Port, Row, Table

COMPILER = "QNN 2.51 compiler and simulator"
# On v68 the compiler and simulator take blocks and, for some SoCs, float16. Only a device could confirm either.
CAUTION = f"{COMPILER}; the lowest version is a precaution"
FOLDED = "never reaches the compiler: lowering fixes the sizes and folds it"
USER = "assumed for a user's rule; not confirmed"

UINT8, UINT16 = Format(8), Format(16)
INT16, INT32 = Format(16, True, True), Format(32, True, True)
MAX_RANK = 5
MAX_REFINEMENT = 256  # how many times finer than its operand a 16-bit maximum or clamp may be
FLOAT16_SINCE = 69
BLOCKS_SINCE = 69
BLOCK_SIZES = (32, 16, 64, 128)
_BLOCK_STEPS = 16

# A transpose of rank 5 compiles too, but such a tensor can make the linear layer next to it wrong.
_UP_TO_RANK_4 = """
    Transpose Elu Gelu HardSwish Tanh LogSoftmax CumulativeSum Argmax Argmin ElementWiseNeg ElementWiseSign
    ElementWiseCeil ElementWiseFloor ElementWiseRound ElementWiseLog ElementWiseSquareRoot ElementWiseSin ElementWiseCos
    ElementWiseAsin ElementWiseAtan ElementWiseAnd ElementWiseOr ElementWiseXor ElementWiseNot
    HardSigmoid ElementWiseMaximum ElementWiseMinimum
"""
_CONVS = ("Conv2d", "Conv3d", "TransposeConv2d", "TransposeConv3d")
FUSIONS = frozenset(
    (producer, clamp) for producer in (*_CONVS, "FullyConnected", "ElementWiseAdd") for clamp in ("Relu", "ReluMinMax")
)


def _weight(node: Node) -> list[int]:
    return value(arguments(node)["weight"]).shape


def _has_even_strides(node: Node) -> bool:
    """Tell whether a layer has one stride on all axes.

    A 1D conv is lowered with a height of 1, so its stride must be 1.
    """
    strides = arguments(node).get("stride", [1])
    return len({*strides, *([1] if len(_weight(node)) == 3 else [])}) == 1


def looks_up_one_list(node: Node) -> bool:
    """Tell whether `node` is an embedding of a single list of indices.

    With scales per row, a lookup gets all but the first of several lists wrong.
    """
    is_embedding = node.target is torch.ops.aten.embedding.default
    return is_embedding and all(isinstance(size, int) and size == 1 for size in value(node).shape[:-2])


_UNGROUPED = Condition("groups=1 for these formats", lambda node: arguments(node).get("groups", 1) == 1)
_POINTWISE = Condition("a 1x1 kernel for these formats", lambda node: set(_weight(node)[2:]) <= {1})
_EVEN_STRIDES = Condition("one stride for height and width for these formats", _has_even_strides)
_IN_FOURS = Condition(
    "a multiple of 4 input channels for these formats",
    lambda node: len(_weight(node)) == 2 or _weight(node)[1] % 4 == 0,
)
_NO_SCALING = Condition(
    "more than one weight per output channel for these formats", lambda node: set(_weight(node)[1:]) != {1}
)
_TWO_AXES = Condition("a 2D kernel for these formats", lambda node: len(_weight(node)) == 4)
_FLOATS = Condition("float operands", lambda node: all(map(is_float, node.all_input_nodes[:1])))
_FROM_SIZES = Condition("a scale factor that gives a whole size", follows_from_sizes)
_CONSTANT_SLOPES = Condition("constant slopes", lambda node: holds_constant(node.args[1]))
_INTEGER_INDICES = Condition(
    "integer indices",
    lambda node: all(value(index).dtype != torch.bool for index in arguments(node)["indices"] if index),
)
_ONE_LIST = Condition("an embedding of one list of indices for these formats", looks_up_one_list)
_FROM_INTEGERS = Condition("an integer or boolean operand", lambda node: not is_float(node.args[0]))
_FROM_WIDE = (
    _FROM_INTEGERS,
    Condition("a result of 8 bits for a uint8 operand", lambda node: value(node.args[0]).dtype != torch.uint8),
)


def _plain(
    op: str,
    *conditions: Condition,
    equal: bool = False,
    formats: tuple[Format | None, ...] = (UINT8, UINT16, None),
) -> Iterator[Row]:
    """Yield one row per format, with all operands and results in that format."""
    for format in formats:
        port = Port(format, max_rank=4 if op in _UP_TO_RANK_4.split() else MAX_RANK)
        since = 0 if format else FLOAT16_SINCE
        yield Row(op, {"input": port, "output": port}, COMPILER, equal, since, conditions)


def _with_output(rows: Iterator[Row], limits: Callable[[Format], dict[str, Any]]) -> Iterator[Row]:
    for row in rows:
        output = row.ports["output"]
        yield replace(
            row, ports={**row.ports, "output": replace(output, **limits(output.format) if output.format else {})}
        )


def _layer(op: str, activation: Format | None, weight: Format | None, since: int = 0, *conditions: Condition) -> Row:
    per_tensor = weight is not None and weight.granularity is Granularity.TENSOR
    bias = activation and (INT32 if per_tensor else replace(INT32, granularity=Granularity.CHANNEL))
    data = Port(activation, max_rank=MAX_RANK)
    ports = {"input": data, "weight": Port(weight, constant=True), "bias": Port(bias, constant=True), "output": data}
    return Row(op, ports, COMPILER, since=since, conditions=conditions)


def _weighted(op: str) -> Iterator[Row]:
    transposed = op.startswith("Transpose")
    # Per-channel weights of a grouped transposed conv compile and give wrong numbers, or do not compile.
    channel_limits = (_UNGROUPED,) if transposed else ()

    def per_channel(bits: int) -> Format:
        return Format(bits, True, True, Granularity.CHANNEL, axis=int(transposed))

    widths = [(UINT8, 8, 0), (UINT16, 8, 0)]
    if not op.endswith("3d"):
        widths += [(UINT8, 4, 0), (UINT16, 16, 73), (UINT16, 4, 0), (UINT16, 2, 73)]
    for activation, bits, since in widths:
        # With 16-bit activations and fewer than 8 bits per weight, a depthwise 1x1 conv crashes the toolchain.
        narrow_limits = (_NO_SCALING,) if op == "Conv2d" and activation == UINT16 and bits < 8 else ()
        yield _layer(op, activation, per_channel(bits), since, *channel_limits, *narrow_limits)
        if bits > 2:
            yield _layer(op, activation, Format(bits, True, True), since, *narrow_limits)
    if op == "Conv2d":
        for size in BLOCK_SIZES:
            blocks = Format(4, True, True, Granularity.BLOCK, block_size=size, block_steps=_BLOCK_STEPS)
            yield _layer(op, UINT16, blocks, BLOCKS_SINCE, _POINTWISE, _UNGROUPED, _TWO_AXES)
    if op in ("Conv2d", "FullyConnected"):
        yield _layer(op, None, per_channel(8), FLOAT16_SINCE, _POINTWISE, _UNGROUPED, _EVEN_STRIDES, _IN_FOURS)
    yield _layer(op, None, None, FLOAT16_SINCE)


def _matmul() -> Iterator[Row]:
    for first, second, since in (
        (UINT8, UINT8, 0),
        (UINT16, INT16, 73),
        (UINT16, UINT8, 0),
        (None, None, FLOAT16_SINCE),
    ):
        data = Port(first, max_rank=MAX_RANK)
        ports = {"input": data, "other": Port(second, max_rank=MAX_RANK), "output": data}
        yield Row("MatMul", ports, COMPILER, since=since)


def _norm(op: str) -> Iterator[Row]:
    for activation, gain, since in (
        (UINT8, UINT8, 0),
        (UINT16, INT16, 73 if op == "LayerNorm" else 0),
        (UINT16, UINT8, 0),
        (None, None, FLOAT16_SINCE),
    ):
        data = Port(activation, max_rank=4)
        shift = Port(activation and INT32, constant=True, in_output_steps=bool(activation) and op == "LayerNorm")
        constants = {"gain": Port(gain, constant=True), "shift": shift}
        yield Row(op, {"input": data, **constants, "output": data}, COMPILER, since=since)


_ANY_TYPE = """
    ElementWiseAdd ElementWiseSubtract ElementWiseEqual
    ElementWiseNotEqual ElementWiseLess ElementWiseLessEqual ElementWiseGreater ElementWiseGreaterEqual ElementWiseAnd
    ElementWiseOr ElementWiseXor ElementWiseNot ElementWiseAbs
"""
_FLOAT_ONLY = """
    ElementWiseMultiply ElementWiseDivide ElementWisePower GridSample Argmax Argmin Elu Gelu HardSwish Softmax
    LogSoftmax ElementWiseNeg ElementWiseSign ElementWiseCeil ElementWiseFloor ElementWiseRound ElementWiseExp
    ElementWiseSquareRoot ElementWiseRsqrt ElementWiseSin ElementWiseCos ElementWiseAtan
    ReduceSum ReduceMean PoolAvg2d
"""
_EQUAL = """
    ReduceMax ReduceMin PoolMax2d ResizeNearestNeighbor Reshape StridedSlice Tile DepthToSpace
    SpaceToDepth Pad Concat Gather GatherElements ScatterElements
"""


def _rows() -> Iterator[Row]:
    for op in (*_CONVS, "FullyConnected"):
        yield from _weighted(op)
    yield from _matmul()
    for op in ("LayerNorm", "RmsNorm", "GroupNorm"):
        yield from _norm(op)
    for op in _ANY_TYPE.split():
        yield from _plain(op)
    for op in _FLOAT_ONLY.split():
        yield from _plain(op, _FLOATS)
    for op in _EQUAL.split():
        yield from _plain(op, equal=True)
    # A 4-bit embedding compiles too, and takes as many bytes. With 8-bit results, scales per token do not compile.
    rows_of_bytes = Port(Format(8, True, True, Granularity.CHANNEL), constant=True)
    wide = Port(UINT16, max_rank=MAX_RANK)
    yield Row("Gather", {"input": wide, "weight": rows_of_bytes, "output": wide}, COMPILER, conditions=(_ONE_LIST,))
    # At 16 bits these compile and overflow where the result's grid is some thousand times finer than an operand's.
    picking = [_plain(op) for op in ("ElementWiseMaximum", "ElementWiseMinimum", "ElementWiseSelect", "ReluMinMax")]
    for rows in (*picking, _plain("Relu", _FLOATS)):
        yield from _with_output(rows, lambda format: {"max_refinement": MAX_REFINEMENT} if format == UINT16 else {})
    yield from (replace(row, source=FOLDED) for row in _plain("Constant"))
    yield from _plain("Transpose", equal=True)
    yield from _plain("TopK", _FLOATS, equal=True)
    yield from _plain("ScatterNd", _INTEGER_INDICES, equal=True)
    # At 8 bits a running sum compiles and is wrong.
    yield from _plain("CumulativeSum", formats=(UINT16, None))
    yield from _plain("ElementWiseAsin", _FLOATS, formats=(UINT8, UINT16))
    yield from _plain("RandomNormalLike", formats=(UINT8, UINT16))
    yield from _plain("RandomUniformLike", formats=(UINT8,))
    yield from _plain("Prelu", _CONSTANT_SLOPES)
    for op in ("ResizeBilinear", "Resize"):
        yield from _plain(op, _FROM_SIZES)
    for op in ("Sigmoid", "HardSigmoid"):
        yield from _with_output(_plain(op, _FLOATS), lambda format: {"fixed": (2.0**-format.bits, 0)})
    yield from _with_output(
        _plain("Tanh", _FLOATS), lambda format: {"fixed": (2.0**-15, 2**15)} if format == UINT16 else {}
    )
    # A cast copies integers into the codes and ignores the encoding, so the scale must be 1 and the zero point 0.
    for rows in (_plain("Cast", _FROM_INTEGERS, formats=(UINT8,)), _plain("Cast", *_FROM_WIDE, formats=(UINT16,))):
        yield from _with_output(rows, lambda format: {"fixed": (1.0, 0)})
    yield from _plain("Cast", formats=(None,))
    # On a finer grid a 16-bit logarithm compiles and is wrong.
    yield from _with_output(_plain("ElementWiseLog", _FLOATS), lambda format: {"min_scale": 2.0**-13})


TABLE = Table(
    replace(row, source=CAUTION) if row.source == COMPILER and row.since in (FLOAT16_SINCE, BLOCKS_SINCE) else row
    for row in _rows()
)


def custom_rows(op: str) -> list[Row]:
    """Return the rows assumed for a user's own op, which have the formats of the built-in ops with the same ports."""
    like = (*_plain(op), *_matmul(), *_norm(op), *_weighted("FullyConnected"))
    return [replace(row, op=op, source=USER) for row in like]
