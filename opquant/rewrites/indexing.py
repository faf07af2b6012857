"""Indexing with tensors."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opquant.core import graph as fx
from opquant.core.schemes import Scheme
from opquant.rewrites.cleanup import RESHAPES, same_shape
from opquant.rewrites.engine import pattern, replaces
from opquant.rewrites.movement import is_static
from opquant.rewrites.splice import Call

__all__ = ["REWRITES", "gather_as_lookup"]

aten = torch.ops.aten

_BAG_MEAN, _BAG_MAXIMUM = 1, 2
_MOST_PUT_INDICES = 3  # HTP's compiler fails on more


def _counting_axis(index: Node | None) -> int | None:
    """Return the axis along which `index` holds 0, 1, 2, ..., counted from the end.

    Return `None` if `index` holds other values, or if its size along any other axis is not 1.
    """
    if index is None or fx.value(index).dtype == torch.bool:
        return None
    shape = fx.value(index).shape
    long = [axis - len(shape) for axis, size in enumerate(shape) if not statically_known_true(size == 1)]
    while index.target in RESHAPES:
        index = index.all_input_nodes[0]
    if fx.is_constant(index):
        values = fx.stored(index).flatten()
        counts = torch.equal(values, torch.arange(len(values)).to(values))
    else:
        counts = index.target is aten.arange.default
    return None if not counts or len(long) > 1 else long[0] if long else -len(shape)


@pattern(aten.index.Tensor)
def counting_index(node: Node, scheme: Scheme) -> Call | None:
    """Rewrite `x[arange(m)[:, None, None], arange(n)]`, as in the masks of `transformers`, as slices and a reshape."""
    x, indices = fx.arguments(node).values()
    axes = [axis for axis in map(_counting_axis, indices) if axis is not None]
    if len(axes) < fx.value(x).dim() or sorted(set(axes)) != axes:
        return None

    def sliced(x: Tensor, indices: list[Tensor]) -> Tensor:
        shape = [1] * max(index.dim() for index in indices)
        for dim, (axis, index) in enumerate(zip(axes, indices, strict=True)):
            shape[axis] = index.shape[axis]
            x = aten.slice.Tensor(x, dim, 0, shape[axis])
        return x.reshape(shape)

    return Call(sliced, x, indices)


def _flat_index(indices: list[Tensor], sizes: Sequence[int]) -> Tensor:
    """Combine `indices` into one index into the flattened axes.

    Negative indices are wrapped, since backends take none.
    """
    wrapped = [torch.where(index < 0, index + size, index) for index, size in zip(indices, sizes, strict=True)]
    flat = wrapped[-1]
    for place, index in enumerate(wrapped[:-1]):
        flat = flat + index * math.prod(sizes[place + 1 :])
    return flat


@pattern(aten.index.Tensor)
def index_as_select(node: Node, scheme: Scheme) -> Call | None:
    """Rewrite indexing with integer tensors as one `index_select` along the indexed axes, flattened."""
    x, indices = fx.arguments(node).values()
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    if any(fx.value(indices[dim]).dtype in (torch.bool, torch.uint8) for dim in dims):
        return None

    def selected(x: Tensor, indices: list[Tensor]) -> Tensor:
        # Torch leaves the result's new axes in place only if the indexed ones are neighbours.
        start = dims[0] if dims[-1] - dims[0] < len(dims) else 0
        x = x if dims == list(range(start, start + len(dims))) else x.movedim(dims, list(range(len(dims))))
        sizes = x.shape[start : start + len(dims)]
        flat = _flat_index(indices, sizes)
        rows = x.flatten(start, start + len(dims) - 1).index_select(start, flat.flatten())
        return rows.reshape(*x.shape[:start], *flat.shape, *x.shape[start + len(dims) :])

    return Call(selected, x, [indices[dim] for dim in dims])


@replaces(
    aten.index_select.default, when=lambda node, _: fx.arguments(node)["dim"] < 0 or fx.value(node.args[2]).dim() == 0
)
def plain_index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """Give an `index_select` a non-negative axis and a one-dimensional index."""
    return x.index_select(dim % x.dim(), index.reshape(-1))


@replaces(aten.gather.default)
def gather_as_lookup(x: Tensor, dim: int, index: Tensor, *_: Any) -> Tensor:
    """Rewrite `gather` as an `index_select` from the flattened tensor."""
    if not x.dim() or not is_static(*x.shape):
        return NotImplemented
    places = torch.arange(x.numel(), device=x.device).reshape(x.shape).narrow(dim, 0, 1)
    starts = places[tuple(map(slice, index.shape))]
    flat = starts + index * math.prod(x.shape[dim % x.dim() + 1 :])
    return x.flatten().index_select(0, flat.flatten()).reshape(index.shape)


@replaces(aten.index_copy.default)
def index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return aten.index_put.default(x, [*[None] * (dim % x.dim()), index], source)


@pattern(aten.index_put.default)
def masked_put(node: Node, scheme: Scheme) -> Call | None:
    """Rewrite `x[mask] = number` as a `where`."""
    x, indices, fill, accumulate = fx.arguments(node).values()
    if accumulate or len(indices) != 1 or fx.value(indices[0]).dtype != torch.bool or fx.value(fill).numel() != 1:
        return None

    def put(x: Tensor, mask: Tensor, fill: Any) -> Tensor:
        return torch.where(mask.reshape(*mask.shape, *[1] * (x.dim() - mask.dim())), fill.reshape(()), x)

    return Call(put, x, indices[0], fill)


@replaces(aten.index_put.default, when=lambda node, _: len(fx.arguments(node)["indices"]) > _MOST_PUT_INDICES)
def put_with_one_index(x: Tensor, indices: list[Any], values: Tensor, accumulate: bool) -> Tensor:
    """Rewrite an `index_put` with several indices as one with a single index into the flattened axes."""
    if any(index is None or index.dtype in (torch.bool, torch.uint8) for index in indices):
        return NotImplemented
    rows = x.flatten(0, len(indices) - 1)
    return aten.index_put.default(rows, [_flat_index(indices, x.shape[: len(indices)])], values, accumulate).reshape(
        x.shape
    )


@replaces(aten.scatter.value)
def scatter_of_number(x: Tensor, dim: int, index: Tensor, fill: float) -> Tensor:
    return x.scatter(dim, index, torch.full(index.shape, fill, dtype=x.dtype, device=x.device))


@replaces(aten.scatter_add.default)
def scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """Compute `scatter_add` by comparing every index with every position and summing the values that match."""
    others = [axis for axis in range(x.dim()) if axis != dim % x.dim()]
    if not same_shape(index, source) or not all(statically_known_true(index.shape[a] == x.shape[a]) for a in others):
        return NotImplemented
    index, source = (operand.movedim(dim, -1).unsqueeze(-2) for operand in (index, source))
    positions = torch.arange(x.shape[dim], device=x.device)[:, None]
    return x + torch.where(index == positions, source, 0).sum(-1).movedim(-1, dim)


@replaces(aten.scatter_reduce.two)
def scatter_sum(x: Tensor, dim: int, index: Tensor, source: Tensor, reduction: str, include_self: bool) -> Tensor:
    return x.scatter_add(dim, index, source) if reduction == "sum" and include_self else NotImplemented


@pattern(aten.embedding_bag.padding_idx)
def embedding_bag(node: Node, scheme: Scheme) -> Call | None:
    """Rewrite an embedding bag as a lookup of all rows, reduced under a mask that says which bag holds which row."""
    table, indices, offsets, _, mode, _, weights, ends_with_total, padding = fx.arguments(node).values()
    if padding is not None or any(item.users for item in fx.results(node) if fx.result_index(item)):
        return None

    def bags(table: Tensor, indices: Tensor, offsets: Tensor, weights: Tensor | None) -> list[Tensor]:
        rows = torch.embedding(table, indices)
        rows = rows if weights is None else rows * weights[:, None]
        bounds = offsets if ends_with_total else torch.cat([offsets, torch.full_like(offsets[:1], len(indices))])
        places = torch.arange(len(indices), device=indices.device)
        member = (places >= bounds[:-1, None]) & (places < bounds[1:, None])
        if mode == _BAG_MAXIMUM:
            largest = torch.where(member[..., None], rows, table.min()).amax(1)
            return [torch.where(bounds[1:, None] > bounds[:-1, None], largest, 0)] * 4
        shares = member.float()
        return [(shares / shares.sum(1, keepdim=True).clamp_min(1) if mode == _BAG_MEAN else shares) @ rows] * 4

    return Call(bags, table, indices, offsets, weights)


REWRITES = (
    counting_index,
    index_as_select,
    plain_index_select,
    index_copy,
    masked_put,
    put_with_one_index,
    scatter_of_number,
    scatter_add,
    scatter_sum,
    embedding_bag,
)
