"""Rewrites for ops that fail in the channels-last layout, which lowering uses next to a conv or a pool.

That layout does not spread past a reshape, and a matrix is the same in both layouts.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from opquant.backend import Scheme, arguments, readers, value
from opquant.rewrites import Call, cleanup, movement, pattern, replaces

aten = torch.ops.aten


def times_one(x: Tensor) -> Tensor:
    """Return the values of `x` as an op of their own, which has its own grid and which the compiler keeps."""
    return x * torch.ones([1] * x.dim(), device=x.device)


@replaces(aten.amin.default, when=lambda node, _: value(node).dim() < value(node.args[0]).dim())
def _minimum_keeps_its_axes(x: Tensor, dims: list[int], keep: bool) -> Tensor:
    return x.amin(dims, True).reshape(x.amin(dims).shape)


@pattern(aten.repeat.default)
def _repeat_on_rows(node: Node, scheme: Scheme) -> Call | None:
    """Rewrite a `repeat` as repeats of matrices, since lowering does not reorder the counts along with the axes."""

    def repeated(x: Tensor, counts: list[int]) -> Tensor:
        for axis, count in enumerate(counts):
            if not isinstance(count, int) or count != 1:
                rows = x.reshape(-1, math.prod(x.shape[axis:])).repeat(1, count)
                x = rows.reshape(*x.shape[:axis], x.shape[axis] * count, *x.shape[axis + 1 :])
        return x

    source = value(node.args[0])
    return Call(repeated, *node.args) if source.dim() == value(node).dim() > 2 else None


@pattern(aten.topk.default, aten.sort.default)
def _ranking_on_rows(node: Node, scheme: Scheme) -> Call | None:
    """Run a `topk` or `sort` on a matrix, since HTP ranks only along the axis that is last in its own layout."""
    named = arguments(node)
    x, op = named.pop("self"), node.target
    if (rank := value(x).dim()) < 3 or named["dim"] not in (-1, rank - 1):
        return None

    def ranked(x: Tensor, *settings: Any) -> list[Tensor]:
        parts = op(x.reshape(-1, x.shape[-1]), *settings)  # type: ignore[operator]
        return [part.reshape(*x.shape[:-1], part.shape[-1]) for part in parts]

    return Call(ranked, x, *(named | {"dim": -1}).values())


@pattern(aten.slice.Tensor)
def _slice_on_a_counted_axis(node: Node, scheme: Scheme) -> Call | None:
    """Give a slice a non-negative axis, since lowering cannot find a negative one in the channels-last layout."""
    x, dim, *bounds = arguments(node).values()
    return Call(aten.slice.Tensor, x, dim + value(x).dim(), *bounds) if dim < 0 else None


@pattern(aten.pixel_shuffle.default, aten.pixel_unshuffle.default)
def _shuffle_on_images(node: Node, scheme: Scheme) -> Call | None:
    op: Any = node.target

    def shuffled(x: Tensor, factor: int) -> Tensor:
        images = op(x.reshape(-1, *x.shape[-3:]), factor)
        return images.reshape(*x.shape[:-3], *images.shape[1:])

    return Call(shuffled, *node.args) if value(node).dim() != 4 else None


def _may_meet_that_layout(node: Node, scheme: Scheme) -> bool:
    apart = (*cleanup.RESHAPES, *movement.PERMUTES, aten.view.default, aten.linear.default, "output")
    is_plain = len(arguments(node)["normalized_shape"]) == 1
    return value(node).dim() == 4 and is_plain and any(reader.target not in apart for reader in readers(node))


@replaces(aten.layer_norm.default, when=_may_meet_that_layout)
def _layer_norm_on_planes(x: Tensor, *settings: Any) -> Tensor:
    """Run a 4D layer norm on three axes, which keeps it out of the channels-last layout.

    Lowering fails to move the channels of one result among several, and this op has three results.
    """
    return aten.layer_norm.default(x.flatten(0, 1), *settings).unflatten(0, x.shape[:2])


def _reads_joined_channels(node: Node, scheme: Scheme) -> bool:
    source = node.all_input_nodes[0]
    source = source.all_input_nodes[0] if source.target in cleanup.RESHAPES else source
    return source.target is aten.cat.default and arguments(source)["dim"] % value(source).dim() == 1


@replaces(aten.group_norm.default, when=_reads_joined_channels)
def _group_norm_apart_from_a_cat(x: Tensor, *settings: Any) -> Tensor:
    """Put a product with one between a concatenation of channels and a group norm, as in a U-Net's decoder.

    Directly after it, the norm compiles but can be wrong, as it is for parts of 32 and 16 channels.
    """
    return aten.group_norm.default(times_one(x), *settings)


REWRITES = (
    _group_norm_apart_from_a_cat,
    *(_minimum_keeps_its_axes, _repeat_on_rows, _ranking_on_rows),
    *(_slice_on_a_counted_axis, _shuffle_on_images, _layer_norm_on_planes),
)
