"""Operators that only move values, written with the few that every backend has."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from opquant.core import graph as fx
from opquant.core.schemes import Scheme
from opquant.core.traits import Trait, ops
from opquant.rewrites.cleanup import RESHAPES, same_shape
from opquant.rewrites.engine import pattern, replaces
from opquant.rewrites.splice import Call

__all__ = [
    "PERMUTES",
    "REWRITES",
    "axis_order",
    "is_static",
    "merged_reshapes",
    "overwritten",
    "plain_pad",
    "roll",
    "split_as_slices",
    "stack_as_cat",
    "unbind_as_selects",
]

aten = torch.ops.aten

PERMUTES = ops(Trait.PERMUTE)
_EDGE_PADS: dict[object, str] = {
    **dict.fromkeys(
        (aten.reflection_pad1d.default, aten.reflection_pad2d.default, aten.reflection_pad3d.default), "reflect"
    ),
    **dict.fromkeys(
        (aten.replication_pad1d.default, aten.replication_pad2d.default, aten.replication_pad3d.default), "replicate"
    ),
}


def is_static(*sizes: Any) -> bool:
    """Tell whether all `sizes` are plain integers, and none is symbolic."""
    return all(isinstance(size, int) for size in sizes)


def pick(x: Tensor, dim: int, mover: Callable[[Tensor], Tensor]) -> Tensor:
    """Rearrange one axis as `mover` rearranges its positions, which it gets as a float tensor of shape (1, 1, n)."""
    positions = torch.arange(x.shape[dim], dtype=torch.float32, device=x.device)
    return x.index_select(dim % x.dim(), mover(positions[None, None]).flatten().int())


@pattern(
    *(aten.zeros_like.default, aten.ones_like.default, aten.full_like.default, aten.empty_like.default),
    *(aten.new_zeros.default, aten.new_ones.default, aten.new_full.default, aten.fill.Scalar, aten.zero.default),
    *(aten.zeros.default, aten.ones.default, aten.full.default, aten.new_empty.default, aten.empty.memory_format),
)
def filled(node: Node, scheme: Scheme) -> Call | None:
    """Rewrite `zeros_like`, `full` and similar ops as an expanded constant.

    Such an op reads only a shape, so with static sizes it then folds into a constant. An empty tensor becomes zeros, so
    that no range is calibrated on what its memory happened to hold.
    """
    named, result = fx.arguments(node), fx.value(node)
    fill = named.get("fill_value", named.get("value", "ones" in str(node.target)))
    if isinstance(fill, Node):
        return None
    one = torch.full([1] * result.dim(), fill, dtype=result.dtype, device=result.device)
    if "size" in named:
        return Call(aten.expand.default, one, named["size"])
    return Call(lambda one, like: one.expand(like.shape), one, named["self"])


@replaces(aten.copy.default, aten.fill.Tensor)
def overwritten(x: Tensor, source: Tensor, *settings: Any) -> Tensor:
    """Rewrite a `copy` or `fill` of all of `x` as a cast and a broadcast of `source`."""
    return source.to(x.dtype).expand(x.shape)


@pattern(aten.expand.default, aten.repeat.default)
def tiling_of_equal_rank(node: Node, scheme: Scheme) -> Call | None:
    """Reshape the operand of an `expand` or `repeat` to the rank of its result first."""
    x, sizes = node.args[:2]
    op: Any = node.target
    missing = fx.value(node).dim() - fx.value(node.all_input_nodes[0]).dim()
    return Call(lambda x, sizes: op(x.reshape([1] * missing + list(x.shape)), sizes), x, sizes) if missing else None


@pattern(*RESHAPES)
def merged_reshapes(node: Node, scheme: Scheme) -> Call | None:
    inner = node.all_input_nodes[0]
    if inner.target not in RESHAPES or fx.is_annotated(inner):
        return None
    sizes = [size if is_static(size) else -1 for size in fx.value(node).shape]
    if node.target is aten.reshape.default or sizes.count(-1) <= 1:
        return Call(aten.reshape.default, inner.args[0], node.args[1] if node.target is aten.reshape.default else sizes)
    return None


def axis_order(node: Node) -> list[int]:
    """Return the permutation that a `permute` or `transpose` node applies."""
    rank = fx.value(node).dim()
    _, *settings = fx.arguments(node).values()
    if node.target is aten.permute.default:
        return [axis % rank for axis in settings[0]]
    first, second = (axis % max(rank, 1) for axis in settings)
    return [{first: second, second: first}.get(axis, axis) for axis in range(rank)]


@pattern(*PERMUTES)
def merged_permutes(node: Node, scheme: Scheme) -> Call | Node | None:
    inner, order = node.all_input_nodes[0], axis_order(node)
    if order == sorted(order):
        return inner
    if inner.target not in PERMUTES or fx.is_annotated(inner):
        return None
    return Call(aten.permute.default, inner.args[0], [axis_order(inner)[axis] for axis in order])


@pattern(aten.split.Tensor, aten.split_with_sizes.default, aten.split_with_sizes_copy.default, aten.chunk.default)
def split_as_slices(node: Node, scheme: Scheme) -> Call:
    """Rewrite a split as slices, since lowering cannot requantize one result of an operator that has several."""
    x, amount, dim = fx.arguments(node).values()
    count = len(fx.value(node))

    def slices(x: Tensor, amount: Any) -> list[Tensor]:
        size = (x.shape[dim] + amount - 1) // amount if node.target is aten.chunk.default else amount
        starts = list(itertools.accumulate(size[:-1] if isinstance(size, list) else [size] * (count - 1), initial=0))
        return [aten.slice.Tensor(x, dim, start, end) for start, end in zip(starts, [*starts[1:], None], strict=True)]

    return Call(slices, x, amount)


@replaces(aten.select.int, when=lambda node, _: fx.value(node).dim() == 0)
def select_of_one_number(x: Tensor, dim: int, index: int) -> Tensor:
    """Rewrite a `select` whose result has rank 0 as a slice and a reshape. Backends have no slice of rank 0."""
    return aten.slice.Tensor(x, dim, index, index + 1 or None).reshape(())


@replaces(aten.unbind.int)
def unbind_as_selects(x: Tensor, dim: int) -> list[Tensor]:
    return [x.select(dim, index) for index in range(x.shape[dim])]


@replaces(aten.stack.default)
def stack_as_cat(tensors: list[Tensor], dim: int) -> Tensor:
    return torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


@pattern(aten.cat.default)
def plain_cat(node: Node, scheme: Scheme) -> Call | Node | None:
    """Rewrite a concatenation so that it joins several tensors of one type, none of them empty."""
    tensors, dim = fx.arguments(node).values()
    dtype = fx.value(node).dtype
    kept = [tensor for tensor in tensors if not statically_known_true(fx.value(tensor).numel() == 0)]
    if any(fx.value(tensor).dtype != dtype for tensor in kept):
        return Call(lambda parts: torch.cat([part.to(dtype) for part in parts], dim), kept)
    if len(kept) == 1:
        return kept[0]
    return Call(aten.cat.default, kept, dim) if 0 < len(kept) < len(tensors) else None


@replaces(aten.slice_scatter.default)
def slice_scatter(x: Tensor, part: Tensor, dim: int, start: int | None, end: int | None, step: int) -> Tensor:
    size = x.shape[dim]
    if same_shape(x, part):
        return part
    if step == 1:
        head = aten.slice.Tensor(x, dim, 0, 0 if start is None else start)
        return torch.cat([head, part, aten.slice.Tensor(x, dim, head.shape[dim] + part.shape[dim])], dim)
    if not is_static(size, start or 0, end or 0):
        return NotImplemented
    places = range(size)[start:end:step]
    order = [size + places.index(place) if place in places else place for place in range(size)]
    return torch.cat([x, part], dim).index_select(dim, torch.tensor(order, dtype=torch.int32, device=x.device))


@replaces(aten.select_scatter.default)
def select_scatter(x: Tensor, part: Tensor, dim: int, index: int) -> Tensor:
    return x.slice_scatter(part.unsqueeze(dim), dim, index, index + 1 or None)


@pattern(aten.pad.default, *_EDGE_PADS)
def padding(node: Node, scheme: Scheme) -> Call:
    """Rewrite a constant `pad` as `constant_pad_nd`, and spell out the other modes axis by axis."""
    x, amounts, *rest = fx.arguments(node).values()
    mode, fill = rest or (_EDGE_PADS[node.target], None)
    if mode == "constant":
        return Call(aten.constant_pad_nd.default, x, amounts, fill or 0)

    def padded(x: Tensor, amounts: list[int]) -> Tensor:
        for axis in range(len(amounts) // 2):
            sides = amounts[2 * axis : 2 * axis + 2]
            if not is_static(x.shape[-1 - axis], *sides):
                return NotImplemented
            if any(sides):
                x = pick(x, -1 - axis, lambda positions, sides=sides: functional.pad(positions, sides, mode))  # type: ignore[misc]
        return x

    return Call(padded, x, amounts)


@pattern(aten.constant_pad_nd.default)
def plain_pad(node: Node, scheme: Scheme) -> Call | None:
    """Rewrite a pad so that it only grows the tensor, and give its value as a float.

    Export would drop the value if it were 0.
    """
    x, amounts, fill = fx.arguments(node).values()
    if not any(is_static(amount) and amount < 0 for amount in amounts):
        return None if isinstance(node.args[-1], float) else Call(aten.constant_pad_nd.default, x, amounts, float(fill))

    def cropped(x: Tensor) -> Tensor:
        for axis in range(len(amounts) // 2):
            x = aten.slice.Tensor(x, -1 - axis, max(-amounts[2 * axis], 0), min(amounts[2 * axis + 1], 0) or None)
        return aten.constant_pad_nd.default(x, [max(amount, 0) for amount in amounts], fill) if max(amounts) > 0 else x

    return Call(cropped, x) if is_static(*amounts) else None


@replaces(aten.roll.default)
def roll(x: Tensor, shifts: list[int], dims: list[int]) -> Tensor:
    rolled = x if dims else x.flatten()
    for shift, dim in zip(shifts, dims or [0], strict=True):
        cut = -shift % rolled.shape[dim]
        rolled = torch.cat([aten.slice.Tensor(rolled, dim, cut), rolled.narrow(dim, 0, cut)], dim)
    return rolled.reshape(x.shape)


@pattern(aten.diagonal.default, aten.unfold.default, aten.im2col.default, aten.as_strided.default)
def by_lookup(node: Node, scheme: Scheme) -> Call | None:
    """Rewrite an op that only moves values as an `index_select`.

    The indices come from running the op on a tensor of positions.
    """
    x, *settings = node.args
    op: Any = node.target
    source = fx.value(node.all_input_nodes[0])
    result = fx.value(node)
    # A dynamic batch axis that the operator leaves alone stays out of the lookup.
    outer = int(not is_static(*source.shape[:1]) and op is not aten.as_strided.default)
    if len(node.all_input_nodes) > 1 or not is_static(*source.shape[outer:], *result.shape[outer:]):
        return None
    if outer and not (result.dim() > 1 and statically_known_true(result.shape[0] == source.shape[0])):
        return None
    if op is aten.as_strided.default and (not source.is_contiguous() or source.storage_offset()):
        return None
    # Position 0 stands for padding.
    shape = (1,) * outer + source.shape[outer:]
    positions = torch.arange(1, math.prod(shape) + 1, dtype=torch.float64, device=source.device).view(shape)
    places = op(positions, *settings, **node.kwargs).int()

    def looked_up(x: Tensor, places: Tensor, padded: bool) -> Tensor:
        values = aten.constant_pad_nd.default(x.flatten(outer), [1, 0]) if padded else x.flatten(outer)
        picked = values.index_select(outer, (places if padded else places - 1).flatten())
        return picked.reshape((-1,) * outer + places.shape[outer:])

    return Call(looked_up, x, places, not places.all())


@replaces(aten.col2im.default)
def overlap_add(x: Tensor, size: list[int], kernel: list[int], dilation: Any, padding: Any, stride: Any) -> Tensor:
    """Compute `col2im` as a transposed conv that puts each value of a patch in its place."""
    taps = math.prod(kernel)
    axes = list(zip(size, kernel, dilation, padding, stride, strict=True))
    grid, spare = zip(*(divmod(n + 2 * pad - gap * (k - 1) - 1, step) for n, k, gap, pad, step in axes), strict=True)
    patches = x.reshape(-1, taps, grid[0] + 1, grid[1] + 1)
    spread = torch.eye(taps, device=x.device).reshape(taps, 1, *kernel)
    image = torch.conv_transpose2d(patches, spread, None, stride, padding, spare, 1, dilation)
    return image.reshape(*x.shape[:-2], -1, *size)


@pattern(aten.triu.default, aten.tril.default)
def triangle(node: Node, scheme: Scheme) -> Call | None:
    """Rewrite `triu` or `tril` as a selection with a constant mask."""
    x, diagonal = fx.arguments(node).values()
    op: Any = node.target
    source = fx.value(x)
    if not is_static(*source.shape[-2:], diagonal):
        return None
    kept = op(torch.ones(source.shape[-2:], dtype=torch.bool, device=source.device), diagonal)
    if source.dtype == torch.bool:
        return Call(aten.logical_and.default, x, kept)
    return Call(aten.where.self, kept, x, torch.zeros((), dtype=source.dtype, device=source.device))


REWRITES = (
    *(
        filled,
        overwritten,
        tiling_of_equal_rank,
        merged_reshapes,
        merged_permutes,
        split_as_slices,
        select_of_one_number,
        unbind_as_selects,
        stack_as_cat,
    ),
    *(plain_cat, slice_scatter, select_scatter, padding, plain_pad, roll, by_lookup, overlap_add, triangle),
)
