"""Finding stochastic depth in an exported graph, and writing it as a dropout, which can be switched off.

Libraries spell it in several ways. All multiply by a random mask of two values, and keep the mean.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from opquant.core import graph as fx
from opquant.core.provenance import inherit
from opquant.rewrites.cleanup import CASTS, same_shape

aten = torch.ops.aten

_SHARED = "opquant_shared_axes"  # in a dropout's meta
_BERNOULLI = (aten.bernoulli_.float, aten.bernoulli.p)
_UNIFORM = (aten.rand.default, aten.rand_like.default)
_PRODUCTS = {aten.mul.Tensor: aten.dropout.default, aten.mul_.Tensor: aten.dropout_.default}
_SCALINGS: dict[object, Callable[[float], float]] = {aten.mul.Tensor: float, aten.div.Tensor: lambda by: 1 / by}
_DRAWS = 100_000  # evenly spread, so they give a rate to five digits


def as_dropouts(module: GraphModule) -> None:
    """Replace each stochastic depth in the graph by a dropout op."""
    for draw in [node for node in module.graph.nodes if node.target in (*_BERNOULLI, *_UNIFORM)]:
        _replace(draw)


def shared_axes(dropout: Node) -> tuple[int, ...]:
    """Return the axes along which one random draw of the dropout covers all values."""
    return dropout.meta.get(_SHARED, ())


def _replace(draw: Node) -> None:
    """Replace the ops that follow a random `draw` by a dropout, if they compute stochastic depth."""
    chain, factors = _mask(draw)
    mask, readers = chain[-1], fx.readers(chain[-1])
    if len(readers) != 1 or (product := readers[0]).target not in _PRODUCTS or len(product.all_input_nodes) != 2:
        return
    (source,) = (operand for operand in product.all_input_nodes if operand is not mask)
    kept, scale = float(factors.count_nonzero()) / _DRAWS, float(factors.max())
    is_two_valued = kept > 0 and bool(((factors == 0) | (factors == scale)).all())
    if not is_two_valued or not same_shape(fx.value(source), fx.value(product)):
        return
    last, replaced = product, [*chain, product]
    if scale == 1 and fx.readers(source) == [product] and (before := _scaling(source)):
        scale, source, replaced = before, source.all_input_nodes[0], [source, *replaced]
    elif scale == 1 and len(following := fx.readers(product)) == 1 and (after := _scaling(following[0])):
        scale, last, replaced = after, following[0], [*replaced, following[0]]
    if scale <= 1 or not math.isclose(kept, 1 / scale, abs_tol=2 / _DRAWS):
        return
    sizes = [1] * (fx.value(source).dim() - fx.value(mask).dim()) + list(fx.value(mask).shape)
    inherit(last, last)
    last.meta[_SHARED] = tuple(axis for axis, size in enumerate(sizes) if isinstance(size, int) and size == 1)
    is_in_place = product.args[0] is source and last is product
    last.target = _PRODUCTS[product.target] if is_in_place else aten.dropout.default
    last.args, last.kwargs = (source, round(1 - 1 / scale, 6), True), {}
    for node in reversed(replaced[:-1]):  # as they are random or write in place, none would count as dead
        for check in [user for user in node.users if not user.users and user.op == "call_function"]:
            node.graph.erase_node(check)
        if not node.users:
            node.graph.erase_node(node)


def _mask(draw: Node) -> tuple[list[Node], Tensor]:
    """Return the chain of nodes that depend only on `draw` and numbers, and the last one's values over all draws."""
    chain, values = [draw], (torch.arange(_DRAWS) + 0.5) / _DRAWS
    if draw.target in _BERNOULLI:
        values = (values < fx.arguments(draw)["p"]).float()
    while len(readers := fx.readers(chain[-1])) == 1 and readers[0].all_input_nodes == chain[-1:]:
        op: Any = (node := readers[0]).target
        if op in CASTS:
            values = values.to(fx.value(node).dtype)
        elif torch.Tag.pointwise in getattr(op, "tags", ()) and torch.Tag.nondeterministic_seeded not in op.tags:
            values = op(*(values if arg is chain[-1] else arg for arg in node.args), **node.kwargs)
        else:
            break
        chain.append(node)
    return chain, values.float()


def _scaling(node: Node) -> float | None:
    """Return the factor if the node multiplies or divides by a number, or else `None`."""
    number = node.args[1] if node.target in _SCALINGS else None
    return _SCALINGS[node.target](number) if isinstance(number, int | float) and number else None
