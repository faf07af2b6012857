"""Rewrites for clamps on HTP.

A tensor's *grid* is the set of values that its encoding can hold. After a layer, sum or product, the compiler drops a
clamp, and relies on quantization to saturate at the ends of the result's grid. That is right only while the grid ends
at the clamp's bounds. A plain ReLU is right on any grid.

An 8-bit softmax is treated like a clamp to [0, 1], since HTP gets it wrong if its result's grid starts below zero.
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
from opquant.targets.htp.layouts import times_one

aten = torch.ops.aten

_SOURCE = "opquant_htp_grid"  # in a node's meta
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

    Every grid includes zero, so saturation cannot enforce a lower bound above zero or an upper bound below it.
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


class _GridSource(NamedTuple):
    """Facts about the op that a tensor gets its grid from."""

    bounds: tuple[float, float] | None  # the op's bounds, if it is a clamp
    is_softmax: bool
    may_hold_clamp: bool  # whether it is a buffer in which a clamp's result may be stored


def _grid_source(tensor: Node) -> _GridSource:
    """Describe the op that `tensor` gets its grid from, looking back through ops that share their operand's grid.

    At a join, following the first operand is enough. `_own_grid_before_a_join` has already seen each earlier join, and
    left clamps as its direct operands only if all operands have the same bounds. The answer is cached, so that a chain
    is not walked again for each of its tensors.
    """
    producer = tensor
    while _SOURCE not in producer.meta and (producer.target in _SHARING or producer.target is operator.getitem):
        producer = producer.all_input_nodes[0]
    bounds = clamp_bounds(producer) if producer.target in CLAMPS and is_float(producer) else None
    tensor.meta[_SOURCE] = producer.meta.get(_SOURCE) or _GridSource(
        bounds, producer.target in _SOFTMAXES, _may_hold_a_clamp(producer)
    )
    return tensor.meta[_SOURCE]


def _required_bounds(tensor: Node, scheme: Scheme) -> tuple[float, float] | None:
    """Return the bounds within which the grid of `tensor` must stay, or `None` if any grid will do."""
    source = _grid_source(tensor)
    return (0, 1) if source.is_softmax and scheme.activation_bits == 8 else source.bounds


def _may_hold_a_clamp(tensor: Node) -> bool:
    """Tell whether `tensor` is a written buffer that may be given a clamp's result."""
    # `remove_writes` has left at most one write for each buffer.
    write = next((user for user in tensor.users if is_state_write(user) and user.args[0] is tensor), None)
    if write is None:
        return False
    contents = write.all_input_nodes[-1]
    # The stored value may be computed later in the graph, where no rewrite has run yet. So this also looks for the
    # views and clamps that the rewrites would replace.
    while contents.target in _SHARING - {*_JOINS} or getattr(contents.target, "is_view", False):
        contents = contents.all_input_nodes[0]
    return contents.target in (*CLAMPS, *_SOFTMAXES, aten.relu6.default, aten.clamp_min.default, aten.clamp_max.default)


@pattern(*_JOINS)
def _own_grid_before_a_join(node: Node, scheme: Scheme) -> Call | None:
    """Multiply a clamp's result by one before a join, such as a cat, so that the clamp keeps its own grid.

    A join gives all its operands one grid, which may not end at the clamp's bounds.
    """
    if not is_float(node) or scheme.activation_bits is None:
        return None
    bounds = {operand: _required_bounds(operand, scheme) for operand in filter(is_float, node.all_input_nodes)}
    distinct_bounds = set(bounds.values())
    if node.target is aten.constant_pad_nd.default:
        (limits,), fill = distinct_bounds, arguments(node)["value"]
        can_share = limits is not None and isinstance(fill, int | float) and limits[0] <= fill <= limits[1]
    else:
        can_share = len(distinct_bounds) == 1
    to_separate = [
        operand
        for operand, limits in bounds.items()
        if (limits and not can_share) or _grid_source(operand).may_hold_clamp
    ]
    if not to_separate:
        return None
    op: Callable[..., Tensor] = node.target  # type: ignore[assignment]

    def joined(chosen: list[Tensor], *args: Any) -> Tensor:
        def regridded(x: Tensor) -> Tensor:
            return times_one(x) if any(x is tensor for tensor in chosen) else x

        return op(*pytree.tree_map_only(Tensor, regridded, args), **node.kwargs)

    return Call(joined, to_separate, *node.args)


REWRITES = (_hardtanh_up_to_one, _bounds_around_zero, _own_grid_before_a_join)
