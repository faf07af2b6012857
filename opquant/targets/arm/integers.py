"""Rewrites for integer arithmetic on TOSA, which lacks 64-bit integers.

Each op computes in 32 bits, and the casts between two such ops cancel.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from opquant.backend import Scheme, arguments, is_constant, is_float, is_tensor, readers, stored, value
from opquant.rewrites import Call, Rewrite, exact_lengths, only_where, pattern, reductions

aten = torch.ops.aten

_INT32 = torch.iinfo(torch.int32)
_MOVES = (
    *(aten.permute.default, aten.transpose.int, aten.slice.Tensor, aten.select.int, aten.flip.default),
    *(
        aten.reshape.default,
        aten.unsqueeze.default,
        aten.squeeze.dim,
        aten.flatten.using_ints,
        aten.index_select.default,
    ),
)


def _dtype(operand: Any) -> torch.dtype | None:
    return value(operand).dtype if is_tensor(operand) else None


def fits_int32(operand: Node) -> bool:
    """Tell whether `operand` may be cast to int32. Only an int64 constant with values beyond that range may not."""
    if _dtype(operand) != torch.int64 or not is_constant(operand) or not value(operand).numel():
        return True
    return _INT32.min <= int(stored(operand).min()) and int(stored(operand).max()) <= _INT32.max


def narrowed(*ops: Any) -> Rewrite:
    """Return a rewrite that makes `ops` compute in int32 instead of int64."""

    def match(node: Node, scheme: Scheme) -> Call | None:
        op: Any = node.target
        if torch.int64 not in map(_dtype, (node, *node.all_input_nodes)) or not all(
            map(fits_int32, node.all_input_nodes)
        ):
            return None
        settings = {**node.kwargs, "dtype": torch.int32} if "dtype" in arguments(node) else node.kwargs

        def in_32_bits(*operands: Any) -> Tensor:
            operands = torch.fx.node.map_aggregate(
                operands, lambda x: x.int() if isinstance(x, Tensor) and x.dtype == torch.int64 else x
            )
            return op(*operands, **settings).to(value(node).dtype)

        return Call(in_32_bits, *node.args)

    return Rewrite(ops, match)


@pattern(aten.to.dtype)
def _plain_cast(node: Node, scheme: Scheme) -> Call | None:
    """Rewrite casts so that int64 is only cast from and to int32. A cast from float stays as it is."""
    source, dtype = node.all_input_nodes[0], value(node).dtype
    if _dtype(source) == torch.int64 and source.target is aten.to.dtype and _dtype(source.args[0]) == torch.int32:
        return Call(aten.to.dtype, source.args[0], dtype)
    ends = {_dtype(source), dtype}
    is_direct = torch.int64 in ends and torch.int32 not in ends and not is_float(source)
    return Call(lambda x: x.int().to(dtype), source) if is_direct else None


@pattern(aten.to.dtype)
def _bytes_cast_first(node: Node, scheme: Scheme) -> Call | None:
    """Put a cast of unsigned bytes before the op that moves them, such as a permute of pixels.

    Unsigned bytes may enter a delegate, but may not be moved inside it.
    """
    source, dtype = node.all_input_nodes[0], value(node).dtype
    move: Any = source.target
    if _dtype(source) != torch.uint8 or move not in _MOVES:
        return None
    return Call(lambda x, *settings: move(x.to(dtype), *settings), *source.args)


@pattern(aten.argmax.default)
def _narrow_argmax(node: Node, scheme: Scheme) -> Call | None:
    """Rewrite an argmax into the form that the partitioner takes: it drops its axis, and a cast to int32 follows."""
    x, dim, keep = arguments(node).values()
    is_cast = all(reader.target is aten.to.dtype and _dtype(reader) == torch.int32 for reader in readers(node))
    if dim is not None and not keep and is_cast:
        return None

    def index(x: Tensor) -> Tensor:
        indices = (x.reshape(1, -1).argmax(1) if dim is None else x.argmax(dim)).int()
        return indices.reshape(x.argmax(dim, keep).shape).long()

    return Call(index, x)


@pattern(aten.cumsum.default)
def _running_sum_by_doubling(node: Node, scheme: Scheme) -> Call | None:
    """Rewrite a running sum of integers, as of position ids, as sums with shifts of 1, 2, 4 and so on."""
    x, dim, _ = arguments(node).values()
    if is_float(node) or is_float(x) or not value(x).dim() or not isinstance(count := value(x).shape[dim], int):
        return None

    def summed(x: Tensor) -> Tensor:
        total = x.int()
        for shift in (2**power for power in range((count - 1).bit_length())):
            later = aten.slice.Tensor(total, dim, shift) + aten.slice.Tensor(total, dim, 0, count - shift)
            total = torch.cat([aten.slice.Tensor(total, dim, 0, shift), later], dim)
        return total.to(value(node).dtype)

    return Call(summed, x)


def is_plain_division(node: Node) -> bool:
    """Tell whether `node` is TOSA's own division, which takes two int32 tensors of one rank and rounds toward zero."""
    if node.target is not aten.div.Tensor_mode or arguments(node)["rounding_mode"] != "trunc":
        return False
    return all(_dtype(operand) == torch.int32 and value(operand).dim() == value(node).dim() for operand in node.args)


def _divided(x: Tensor, divisor: int) -> tuple[Tensor, Tensor]:
    """Return the floor of `x / divisor` and the remainder, from a division that rounds toward zero."""
    x = x.int()
    quotient = torch.div(x, torch.full([1] * x.dim(), divisor, dtype=x.dtype, device=x.device), rounding_mode="trunc")
    rest = x - quotient * divisor
    excess = (rest < 0).int()
    return quotient - excess, rest + excess * divisor


# These need comparisons and a division, which U55 lacks.
WITH_FLAGS = (
    *(only_where(lambda node, _: not is_plain_division(node), rewrite) for rewrite in exact_lengths(_divided)),
    *(reductions.index_among_integers, reductions.any_as_maximum),
)
REWRITES = (_plain_cast, _bytes_cast_first, _narrow_argmax, _running_sum_by_doubling)
