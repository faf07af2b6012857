"""Rewrites for clamps on HTP.

After a layer, sum or product, the compiler drops a clamp and relies on the result's grid to saturate. That is right
only while the grid ends at the clamp's bounds. A plain ReLU is right on any grid.

An 8-bit softmax is treated like a clamp, since it is wrong on a grid that starts below zero.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from opquant.backend import CLAMPS, Scheme, arguments, clamp_bounds, is_float, is_state_write, pytree
from opquant.rewrites import Call, pattern, replaces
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


@replaces(aten.hardtanh.default, when=lambda node, _: arguments(node)["max_val"] == 1)
def _hardtanh_up_to_one(x: Tensor, low: float, high: float) -> Tensor:
    """Rewrite a hardtanh with an upper bound of 1 as a clamp.

    Export leaves out that default bound, and lowering does not know it.
    """
    return aten.clamp.default(x, low, high)


@pattern(*CLAMPS)
def _bounds_around_zero(node: Node, scheme: Scheme) -> Call | None:
    """Split a clamp whose range excludes zero into a clamp that includes zero, and a maximum or minimum.

    Every grid holds zero, so a grid cannot do the work of such a bound.
    """
    x, low, high = arguments(node).values()
    if not is_float(x) or scheme.activation_bits is None or len(node.all_input_nodes) > 1:
        return None
    floor, ceiling = clamp_bounds(node)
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
    """Facts about the op that a tensor gets its grid from."""

    bounds: tuple[float, float] | None  # the op's bounds, if it is a clamp
    is_softmax: bool
    is_state: bool


def _grid_of(tensor: Node) -> _Grid:
    """Describe the op that `tensor` gets its grid from, looking back through ops that share their operand's grid.

    At a join only the first operand is followed, since joins have already separated all clamps but equal ones. The
    answer is cached, so that a chain is not walked again for each of its tensors.
    """
    maker = tensor
    while _GRID not in maker.meta and (maker.target in _SHARING or maker.target is operator.getitem):
        maker = maker.all_input_nodes[0]
    bounds = clamp_bounds(maker) if maker.target in CLAMPS and is_float(maker) else None
    tensor.meta[_GRID] = maker.meta.get(_GRID) or _Grid(bounds, maker.target in _SOFTMAXES, _may_hold_a_clamp(maker))
    return tensor.meta[_GRID]


def _clamped(tensor: Node, scheme: Scheme) -> tuple[float, float] | None:
    return (0, 1) if _grid_of(tensor).is_softmax and scheme.activation_bits == 8 else _grid_of(tensor).bounds


def _may_hold_a_clamp(tensor: Node) -> bool:
    """Tell whether `tensor` is a written buffer that may be given a clamp's result."""
    for write in (user for user in tensor.users if is_state_write(user) and user.args[0] is tensor):
        contents = write.all_input_nodes[-1]
        # What is written may lie ahead, and then is not rewritten yet.
        while contents.target in _SHARING - {*_JOINS} or getattr(contents.target, "is_view", False):
            contents = contents.all_input_nodes[0]
        return contents.target in (
            *CLAMPS,
            *_SOFTMAXES,
            aten.relu6.default,
            aten.clamp_min.default,
            aten.clamp_max.default,
        )
    return False


@pattern(*_JOINS)
def _own_grid_before_a_join(node: Node, scheme: Scheme) -> Call | None:
    """Multiply a clamp's result by one before a join, such as a cat, so that the clamp keeps its own grid.

    A join gives all its operands one grid, which may not end at the clamp's bounds.
    """
    if not is_float(node) or scheme.activation_bits is None:
        return None
    bounds = {operand: _clamped(operand, scheme) for operand in filter(is_float, node.all_input_nodes)}
    kinds = set(bounds.values())
    if node.target is aten.constant_pad_nd.default:
        (limits,), fill = kinds, arguments(node)["value"]
        is_within = limits is not None and isinstance(fill, int | float) and limits[0] <= fill <= limits[1]
    else:
        is_within = len(kinds) == 1
    apart = [operand for operand, limits in bounds.items() if (limits and not is_within) or _grid_of(operand).is_state]
    if not apart:
        return None
    op: Callable[..., Tensor] = node.target  # type: ignore[assignment]

    def joined(chosen: list[Tensor], *args: Any) -> Tensor:
        def regridded(x: Tensor) -> Tensor:
            return x * torch.ones([1] * x.dim(), device=x.device) if any(x is tensor for tensor in chosen) else x

        return op(*pytree.tree_map_only(Tensor, regridded, args), **node.kwargs)

    return Call(joined, apart, *node.args)


REWRITES = (_hardtanh_up_to_one, _bounds_around_zero, _own_grid_before_a_join)
