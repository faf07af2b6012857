"""Clamps on HTP. Behind a layer, sum or product the compiler drops a clamp, and leaves its work to the result's grid.

That is right only while the grid ends at the clamp's bounds. A plain ReLU is right on any grid.
An 8-bit softmax is treated alike, since it is wrong on a grid that starts below zero.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from opquant.core import graph as fx
from opquant.core.schemes import Scheme
from opquant.core.torch_private import pytree
from opquant.rewrites.engine import pattern, replaces
from opquant.rewrites.splice import Call
from opquant.rules import concatenation, embedding, padding, shared
from opquant.targets.htp import rules

aten = torch.ops.aten

_GRID = "opquant_htp_grid"  # in a node's meta
_SOFTMAXES = (aten.softmax.int, aten._softmax.default, aten._safe_softmax.default)
_JOINS = (aten.cat.default, aten.constant_pad_nd.default, aten.index_put.default, aten.scatter.src)
_SHARING = {
    op
    for rule in rules.RULES
    if rule.annotate_fn in (shared, embedding, concatenation, padding)
    for op in rule.aten_ops
}


@replaces(aten.hardtanh.default, when=lambda node, _: fx.arguments(node)["max_val"] == 1)
def _hardtanh_up_to_one(x: Tensor, low: float, high: float) -> Tensor:
    """Export leaves out a bound that is the default, and lowering does not know it."""
    return aten.clamp.default(x, low, high)


@pattern(*fx.CLAMPS)
def _bounds_around_zero(node: Node, scheme: Scheme) -> Call | None:
    """Every grid holds zero, so a bound that cuts zero off needs an op of its own."""
    x, low, high = fx.arguments(node).values()
    if not fx.is_float(x) or scheme.activation_bits is None or len(node.all_input_nodes) > 1:
        return None
    floor, ceiling = fx.clamp_bounds(node)
    if floor <= 0 <= ceiling:
        return None

    def in_two(x: Tensor) -> Tensor:
        if floor > ceiling:
            return torch.full_like(x, ceiling)
        if floor > 0:
            return torch.maximum(aten.clamp.default(x, 0.0, high), torch.full((), floor, device=x.device))
        return torch.minimum(aten.clamp.default(x, low, 0.0), torch.full((), ceiling, device=x.device))

    return Call(in_two, x)


class _Grid(NamedTuple):
    """Of the op whose grid a tensor has."""

    bounds: tuple[float, float] | None  # if that is a clamp
    is_softmax: bool
    is_state: bool


def _grid_of(tensor: Node) -> _Grid:
    """Joins on the way have kept all but equal clamps apart. It is remembered, or a chain would be walked for each."""
    maker = tensor
    while _GRID not in maker.meta and (maker.target in _SHARING or maker.target is operator.getitem):
        maker = maker.all_input_nodes[0]
    bounds = fx.clamp_bounds(maker) if maker.target in fx.CLAMPS and fx.is_float(maker) else None
    tensor.meta[_GRID] = maker.meta.get(_GRID) or _Grid(bounds, maker.target in _SOFTMAXES, _may_hold_a_clamp(maker))
    return tensor.meta[_GRID]


def _clamped(tensor: Node, scheme: Scheme) -> tuple[float, float] | None:
    return (0, 1) if _grid_of(tensor).is_softmax and scheme.activation_bits == 8 else _grid_of(tensor).bounds


def _may_hold_a_clamp(tensor: Node) -> bool:
    """Whether `tensor` is a written buffer that may be given a clamp's result."""
    for write in (user for user in tensor.users if fx.is_state_write(user) and user.args[0] is tensor):
        contents = write.all_input_nodes[-1]
        # What is written may lie ahead, and then is not rewritten yet.
        while contents.target in _SHARING - {*_JOINS} or getattr(contents.target, "is_view", False):
            contents = contents.all_input_nodes[0]
        return contents.target in (
            *fx.CLAMPS,
            *_SOFTMAXES,
            aten.relu6.default,
            aten.clamp_min.default,
            aten.clamp_max.default,
        )
    return False


@pattern(*_JOINS)
def _own_grid_before_a_join(node: Node, scheme: Scheme) -> Call | None:
    """A join gives its operands one grid. A product with one keeps a clamp out of that."""
    if not fx.is_float(node) or scheme.activation_bits is None:
        return None
    bounds = {operand: _clamped(operand, scheme) for operand in filter(fx.is_float, node.all_input_nodes)}
    kinds = set(bounds.values())
    if node.target is aten.constant_pad_nd.default:
        (own,), fill = kinds, fx.arguments(node)["value"]
        is_within = own is not None and isinstance(fill, int | float) and own[0] <= fill <= own[1]
    else:
        is_within = len(kinds) == 1
    apart = [operand for operand, own in bounds.items() if (own and not is_within) or _grid_of(operand).is_state]
    if not apart:
        return None
    op: Callable[..., Tensor] = node.target  # type: ignore[assignment]

    def joined(chosen: list[Tensor], *args: Any) -> Tensor:
        def regridded(x: Tensor) -> Tensor:
            return x * torch.ones([1] * x.dim(), device=x.device) if any(x is each for each in chosen) else x

        return op(*pytree.tree_map_only(Tensor, regridded, args), **node.kwargs)

    return Call(joined, apart, *node.args)


REWRITES = (_hardtanh_up_to_one, _bounds_around_zero, _own_grid_before_a_join)
