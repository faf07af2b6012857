"""Rewrites that compare labels as integers where a model casts them to floats, which are never exact once quantized."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from opquant.backend import Scheme, arguments, is_constant, is_float, is_tensor, readers, stored, value
from opquant.rewrites import Call, cleanup, movement, pattern

aten = torch.ops.aten

_REACH = 2**31  # lowering narrows every integer to 32 bits
_COMPARISONS = tuple(
    overload for op in (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge) for overload in (op.Tensor, op.Scalar)
)
_MOVES = (*cleanup.RESHAPES, *movement.PERMUTES, aten.view.default, aten.expand.default, aten.slice.Tensor)


def _is_integer(node: Any) -> bool:
    return is_tensor(node) and value(node).dtype in (torch.int32, torch.int64)


def _is_whole_constant(operand: Any) -> bool:
    if not isinstance(operand, Node):
        return isinstance(operand, int | float) and abs(operand) < _REACH and operand == int(operand)
    values = stored(operand).double() if is_constant(operand) and not stored(operand).requires_grad else None
    return values is not None and bool(((values == values.long()) & (values.abs() < _REACH)).all())


def _moves_since_a_cast(node: Any) -> list[Node] | None:
    """Return the cast of integers to floats that `node` comes from, and the moves after it, or `None` if it is none."""
    chain = [node]
    while is_float(chain[0]) and chain[0].target in _MOVES and len(chain[0].all_input_nodes) == 1:
        chain.insert(0, chain[0].args[0])
    return chain if is_float(chain[0]) and chain[0].target in cleanup.CASTS and _is_integer(chain[0].args[0]) else None


@pattern(*_COMPARISONS)
def _comparison_of_labels(node: Node, scheme: Scheme) -> Call | None:
    """Compare integers as they were before a cast to float, if the other operand is whole too."""
    for place, (operand, other) in enumerate((node.args[:2], node.args[1::-1])):
        if (chain := _moves_since_a_cast(operand)) and (_is_whole_constant(other) or _is_integer(other)):
            return Call(
                _compared,
                node.target,
                [(move.target, move.args[1:]) for move in chain[1:]],
                place,
                chain[0].args[0],
                other,
            )
    return None


def _compared(op: Any, moves: list[tuple[Any, Any]], place: int, x: Tensor, other: Any) -> Tensor:
    for move, settings in moves:
        x = move(x, *settings)
    other = other.long() if isinstance(other, Tensor) else int(other)
    return op(other, x) if place else op(x, other)


def _is_only_compared(node: Node) -> bool:
    return all(
        _is_only_compared(reader)
        if reader.target in _MOVES
        else reader.target in _COMPARISONS and _is_whole_constant(reader.args[1])
        for reader in readers(node)
    )


@pattern(aten.cat.default)
def _labels_joined_as_integers(node: Node, scheme: Scheme) -> Call | None:
    """Join labels as integers, if floats only came in through a constant, and comparisons alone read the result."""
    parts, axis = arguments(node).values()
    parts = [part.args[0] if _moves_since_a_cast(part) == [part] else part for part in parts]
    are_whole = all(_is_integer(part) or _is_whole_constant(part) for part in parts)
    if not is_float(node) or not are_whole or not _is_only_compared(node):
        return None
    return Call(lambda parts: torch.cat([part.long() for part in parts], axis).to(value(node).dtype), parts)


REWRITES = (_comparison_of_labels, _labels_joined_as_integers)
