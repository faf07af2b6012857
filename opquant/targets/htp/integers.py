"""Rewrites for integer arithmetic on HTP.

The compiler always accepts a sum of integers, but a product only in some runs.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from opquant.backend import Scheme, arguments, is_constant, is_float, is_tensor, readers, scalar, stored, value
from opquant.rewrites import Call, cleanup, movement, pattern, reductions, replaces
from opquant.targets.htp import rules
from opquant.targets.htp.layouts import times_one

aten = torch.ops.aten

_MOVES = (*cleanup.RESHAPES, *movement.PERMUTES, aten.expand.default, aten.slice.Tensor, aten.select.int)
_MAGNITUDE_BITS = 31  # lowering narrows every integer to int32


@pattern(aten.mul.Tensor, aten.mul.Scalar)
def _integer_multiple(node: Node, scheme: Scheme) -> Call | None:
    x, factor = node.args[0], scalar(node.args[1])
    if is_float(node) or type(factor) is not int or factor < 1 or value(x).dtype != value(node).dtype:
        return None

    def by_doubling(x: Tensor) -> Tensor:
        total = x
        for bit in f"{factor:b}"[1:]:
            total = total + total + x if bit == "1" else total + total
        return total

    return Call(by_doubling, x) if value(x).dim() == value(node).dim() else None


@pattern(aten.mul.Tensor)
def _integer_times_flags(node: Node, scheme: Scheme) -> Call | None:
    """Rewrite an integer times a boolean mask as a `where`. An example is position ids of `cumsum(mask) * mask`."""
    for x, flags in () if is_float(node) else (node.args, node.args[::-1]):
        while isinstance(flags, Node) and flags.target in cleanup.CASTS:
            flags = flags.args[0]
        if is_tensor(x) and is_tensor(flags) and value(flags).dtype == torch.bool:
            return Call(lambda x, flags: torch.where(flags, x, False).to(value(node).dtype), x, flags)
    return None


def _of_integer_tensors(node: Node, scheme: Scheme) -> bool:
    return all(map(is_tensor, node.args)) and value(node).dtype in (torch.int32, torch.int64)


@replaces(aten.mul.Tensor, when=_of_integer_tensors)
def _long_multiplication(x: Tensor, y: Tensor) -> Tensor:
    """Multiply two integer tensors bit by bit. Nothing in a graph says that an integer mask holds only 0 and 1."""
    x, rest = torch.where(y < 0, 0 - x, x), torch.maximum(y, 0 - y)
    total = None
    for place in reversed(range(_MAGNITUDE_BITS)):
        is_set = rest >= 2**place
        rest, term = torch.where(is_set, rest - 2**place, rest), torch.where(is_set, x, 0)
        total = term if total is None else total + total + term
    assert total is not None
    return total.to(torch.result_type(x, y))


@replaces(aten.sum.dim_IntList, when=lambda node, _: not is_float(node) and bool(node.args[1]))
def _integer_sum(x: Tensor, dims: list[int], keep: bool, dtype: torch.dtype | None) -> Tensor:
    """Compute an integer sum as the last entry of a running sum.

    Lowering narrows a running sum to the 32 bits that HTP has, but not a plain sum.
    """
    total = x.long()
    for dim in dims:
        total = aten.slice.Tensor(total.cumsum(dim), dim, -1)
    return total.reshape(x.sum(dims, keep).shape).to(dtype or torch.int64)


def _is_cast_integer(operand: Any) -> bool:
    while operand.target in _MOVES:
        operand = operand.all_input_nodes[0]
    return operand.target is aten.to.dtype and not is_float(operand.args[0])


@pattern(aten.cat.default)
def _cast_integers_apart_from_a_join(node: Node, scheme: Scheme) -> Call | None:
    """Multiply a part that was cast from integers by one. Its step of 1 is too far from that of the joined tensor."""
    parts, axis = arguments(node).values()
    coarse = [is_float(part) and _is_cast_integer(part) for part in parts]
    if scheme.activation_bits is None or not any(coarse):
        return None
    pairs = list(enumerate(coarse))
    return Call(
        lambda parts: torch.cat([times_one(parts[i]) if is_coarse else parts[i] for i, is_coarse in pairs], axis), parts
    )


@pattern(
    aten.add.Tensor, aten.sub.Tensor, aten.maximum.default, aten.minimum.default, aten.where.self, aten.matmul.default
)
def _cast_integers_on_a_fine_grid(node: Node, scheme: Scheme) -> Call | None:
    """Multiply an operand that was cast from integers by one, which gives it a calibrated range of its own.

    A cast's result has a step of 1, which is too far from the step of the op's other operand at 16 bits.
    """
    operands = [operand for operand in node.all_input_nodes if is_float(operand) and not is_constant(operand)]
    coarse = [operand in operands and _is_cast_integer(operand) for operand in node.args]
    # A constant operand counts too, such as the mean of pixels, but not the 1 of `1 - mask` or a mask's fill.
    constants = [
        stored(source).abs().max() for source in node.all_input_nodes if is_constant(source) and is_float(source)
    ]
    has_offset = scheme.activation_bits == 16 and any(1 < largest <= 255 for largest in constants)
    if scheme.activation_bits is None or (len(operands) < 2 and not has_offset) or not any(coarse):
        return None
    op: Any = node.target

    def refined(*tensors: Tensor) -> Tensor:
        return op(
            *(times_one(x) if is_coarse else x for x, is_coarse in zip(tensors, coarse, strict=True)),
            **node.kwargs,
        )

    return Call(refined, *node.args)


def _casts_integers(node: Node) -> bool:
    source = value(node.args[0])
    return is_float(node) and not source.is_floating_point() and source.dtype != torch.bool


@pattern(aten.to.dtype)
def _bytes_cast_first(node: Node, scheme: Scheme) -> Call | None:
    """Put a cast of unsigned bytes before the op that moves them, such as a permute of pixels.

    HTP cannot move bytes. It casts them only to 8-bit codes or to int32, so other casts go through int32.
    """
    source, dtype = node.all_input_nodes[0], value(node).dtype
    if not _casts_integers(node) or value(source).dtype != torch.uint8:
        return None
    if source.target in rules.MOVES:
        move: Any = source.target
        return Call(lambda x, *settings: move(x.to(dtype), *settings, **source.kwargs), *source.args)
    if source.target is aten.cat.default:
        return Call(lambda parts, dim: torch.cat([x.to(dtype) for x in parts], dim), *arguments(source).values())
    # Lowering would fuse two casts in a row.
    return None if scheme.activation_bits == 8 else Call(lambda x: _reshaped(x.int(), dtype), source)


@pattern(aten.to.dtype)
def _reshape_behind_a_cast(node: Node, scheme: Scheme) -> Call | None:
    """Put a reshape after a cast from integers to float.

    Lowering fuses a cast with a requantization that follows it directly, and the codes then stay as they were.
    """
    is_safe = all(reader.target in _MOVES or reader.op == "output" for reader in readers(node))
    if not _casts_integers(node) or scheme.activation_bits is None or is_safe:
        return None
    return Call(_reshaped, node.args[0], value(node).dtype)


def _reshaped(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast `x` to `dtype` between two reshapes."""
    return (x.flatten() if x.dim() > 1 else x.unsqueeze(0)).to(dtype).reshape(x.shape)


REWRITES = (
    *(_integer_multiple, _integer_times_flags, _long_multiplication, _integer_sum),
    *(_bytes_cast_first, _reshape_behind_a_cast, _cast_integers_on_a_fine_grid),
    *(_cast_integers_apart_from_a_join, reductions.index_among_integers, reductions.any_as_maximum),
)
