"""Pools and upsampling, for backends whose own kernels cover only the regular cases.

Every pool acts on each axis separately. So an irregular one becomes a matrix or a lookup per axis, which is found by
running torch's one-dimensional pool on an identity matrix.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from opquant.core import graph as fx
from opquant.core.schemes import Scheme
from opquant.rewrites.engine import pattern, replaces
from opquant.rewrites.movement import is_static, pick
from opquant.rewrites.splice import Call

__all__ = [
    "AVERAGE",
    "REWRITES",
    "average_pool",
    "follows_from_sizes",
    "global_average",
    "linear_upsampling",
    "windows",
]

aten = torch.ops.aten


def _by_rank(*names: str) -> dict[Any, int]:
    packets = {getattr(aten, name.format(rank), None): rank for name in names for rank in (1, 2, 3)}
    return {packet.default: rank for packet, rank in packets.items() if packet is not None}


AVERAGE = _by_rank("avg_pool{}d")
ADAPTIVE_AVERAGE = _by_rank("adaptive_avg_pool{}d", "_adaptive_avg_pool{}d")
_MAXIMUM = _by_rank("max_pool{}d", "max_pool{}d_with_indices")
_ADAPTIVE_MAXIMUM = _by_rank("adaptive_max_pool{}d")
_NEAREST = {
    getattr(aten, name.format(rank)).vec: mode
    for name, mode in {"upsample_nearest{}d": "nearest", "_upsample_nearest_exact{}d": "nearest-exact"}.items()
    for rank in (1, 2, 3)
}
_LINEAR = (aten.upsample_linear1d.vec, aten.upsample_bilinear2d.vec, aten.upsample_trilinear3d.vec)


def windows(node: Node, rank: int) -> dict[str, list[int]]:
    """Return a pool's kernel size, stride, padding and dilation, each with one entry per axis."""
    named = fx.arguments(node)
    named["stride"] = named["stride"] or named["kernel_size"]
    return {name: fx.per_axis(named.get(name, 1), rank) for name in ("kernel_size", "stride", "padding", "dilation")}


def _axis_maps(node: Node, rank: int, pool: Callable[[Tensor, int], Tensor]) -> list[Tensor] | None:
    """Return one matrix (outputs, inputs) per pooled axis, found by calling `pool(identity, axis)`.

    Return `None` if a pooled size or one of the pool's settings is dynamic.
    """
    source = fx.value(node.all_input_nodes[0])
    if len(node.all_input_nodes) > 1 or not is_static(*source.shape[-rank:]):
        return None
    identities = [torch.eye(size, device=source.device)[None] for size in source.shape[-rank:]]
    return [pool(identity, axis)[0].T for axis, identity in enumerate(identities)]


def _as_images(x: Tensor, rank: int, pool: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply a pool for (batch, channels, height, width) to one or two axes, with or without a batch."""
    image = x if x.dim() == rank + 2 else x[None]
    pooled = pool(image if rank == 2 else image.unsqueeze(2))
    return pooled.reshape(*x.shape[:-rank], *pooled.shape[-rank:])


def _averaged(x: Tensor, *matrices: Tensor) -> Tensor:
    for dim, matrix in enumerate(matrices, -len(matrices)):
        x = (
            functional.linear(x, matrix)
            if dim == -1
            else functional.linear(x.transpose(dim, -1), matrix).transpose(dim, -1)
        )
    return x


def average_pool(is_native: Callable[[Node, Scheme], bool]) -> Callable[[Node, Scheme], Call | None]:
    """Return a match function that rewrites all average pools but the unpadded 2D ones that `is_native` accepts.

    The others become a conv or matrices. Their weights are equal within a channel, so any grid holds them exactly.
    """

    def match(node: Node, scheme: Scheme) -> Call | None:
        rank, named = AVERAGE[node.target], fx.arguments(node)
        x, divisor = named["self"], named.get("divisor_override")
        if len(node.all_input_nodes) > 1:
            return None
        kernel, stride, padding, _ = windows(node, rank).values()
        uniform = not named["ceil_mode"] and (named["count_include_pad"] or not any(padding) or divisor)
        if rank < 3 and uniform:
            if not any(padding) and not divisor and (fx.value(x).dim(), rank) != (4, 2):
                ones = [1] * (2 - rank)
                return Call(_as_images, x, rank, lambda image: aten.avg_pool2d(image, ones + kernel, ones + stride))
            if not any(padding) and not divisor and is_native(node, scheme):
                return None
            return _box_filter(x, rank, kernel, stride, padding, divisor or math.prod(kernel))

        def pool(identity: Tensor, axis: int) -> Tensor:
            window = (kernel[axis], stride[axis], padding[axis], named["ceil_mode"], named["count_include_pad"])
            averages = functional.avg_pool1d(identity, *window)
            return averages if not divisor else (averages > 0) / (1 if axis else divisor)

        matrices = _axis_maps(node, rank, pool)
        return None if matrices is None else Call(_averaged, x, *matrices)

    return match


def _box_filter(
    x: Node, rank: int, kernel: list[int], stride: list[int], padding: list[int], divisor: int
) -> Call | None:
    channels = fx.value(x).shape[-rank - 1]
    if not is_static(channels):
        return None
    ones = [1] * (2 - rank)

    def filtered(image: Tensor) -> Tensor:
        weight = torch.full((channels, 1, *ones, *kernel), 1 / divisor, device=image.device)
        return torch.conv2d(image, weight, None, ones + stride, [0] * len(ones) + padding, 1, channels)

    return Call(_as_images, x, rank, filtered)


def _even_kernel(node: Node, rank: int) -> list[int] | None:
    """Return the kernel, which is also the stride, of an adaptive pool whose windows tile its input, or else `None`."""
    before, after = (fx.value(tensor).shape[-rank:] for tensor in (node.all_input_nodes[0], fx.results(node)[0]))
    if not is_static(*before, *after) or any(m % n for m, n in zip(before, after, strict=True)):
        return None
    return [m // n for m, n in zip(before, after, strict=True)]


@pattern(*ADAPTIVE_AVERAGE)
def adaptive_average_pool(node: Node, scheme: Scheme) -> Call | None:
    """Rewrite an adaptive average pool as a mean, a plain pool, or products with constant matrices."""
    rank, (x, sizes) = ADAPTIVE_AVERAGE[node.target], fx.arguments(node).values()
    if all(size == 1 for size in sizes):
        is_image = node.target is aten.adaptive_avg_pool2d.default and fx.value(x).dim() == 4
        return None if is_image else Call(aten.mean.dim, x, list(range(-rank, 0)), True)
    if kernel := _even_kernel(node, rank):
        return Call(getattr(aten, f"avg_pool{rank}d").default, x, kernel, kernel)
    matrices = _axis_maps(node, rank, lambda identity, axis: functional.adaptive_avg_pool1d(identity, sizes[axis]))
    return None if matrices is None else Call(_averaged, x, *matrices)


@replaces(aten.adaptive_avg_pool2d.default, when=lambda node, _: list(fx.arguments(node)["output_size"]) == [1, 1])
def global_average(x: Tensor, size: list[int]) -> Tensor:
    """Rewrite a global average pool as a mean, for a backend whose pool keeps its operand's too coarse encoding."""
    return x.mean((-2, -1), True)


def _needs_indices(node: Node) -> bool:
    return any(item is not node and item.args[1] == 1 and item.users for item in fx.results(node))


def _twice(function: Callable[..., Tensor], *args: Any) -> Call:
    """Return a call that gives its result twice, so that it can also replace a pool whose indices are not used."""
    return Call(lambda *values: [function(*values)] * 2, *args)


def _largest_of(x: Tensor, *members: Tensor) -> Tensor:
    """Max-pool `x` by lookups. `members` holds, for each axis, the positions (outputs, window) in each window."""
    for dim, positions in enumerate(members, x.dim() - len(members)):
        rows = x.reshape(-1, x.shape[dim], math.prod(x.shape[dim + 1 :])).index_select(1, positions.flatten())
        largest = rows.reshape(-1, *positions.shape, rows.shape[-1]).amax(2)
        x = largest.reshape(*x.shape[:dim], len(positions), *x.shape[dim + 1 :])
    return x


def _by_members(node: Node, rank: int, pool: Callable[[Tensor, int], Tensor]) -> Call | None:
    def members(matrix: Tensor) -> Tensor:
        # A short window is filled up with its first member.
        inside, positions = matrix.topk(int(matrix.sum(1).max()))
        return torch.where(inside > 0, positions, positions[:, :1]).int()

    matrices = _axis_maps(node, rank, pool)
    return None if matrices is None else _twice(_largest_of, node.args[0], *map(members, matrices))


@pattern(*_MAXIMUM)
def max_pool(node: Node, scheme: Scheme) -> Call | None:
    """Rewrite a max pool as a 2D pool with all its arguments spelled out.

    A pool that is 3D, or has dilation or `ceil_mode`, becomes lookups instead.
    """
    rank, named = _MAXIMUM[node.target], fx.arguments(node)
    if _needs_indices(node) or len(node.all_input_nodes) > 1:
        return None
    kernel, stride, padding, dilation = windows(node, rank).values()
    if rank == 3 or max(dilation) > 1 or named["ceil_mode"]:
        settings = list(zip(kernel, stride, padding, dilation, strict=True))
        return _by_members(
            node, rank, lambda identity, axis: functional.max_pool1d(identity, *settings[axis], named["ceil_mode"])
        )
    if node.target is aten.max_pool2d.default and fx.value(node).dim() == 4 and node.args[1:3] == (kernel, stride):
        return None
    ones = [1] * (2 - rank)
    window = (ones + kernel, ones + stride, [0] * len(ones) + padding)
    return _twice(_as_images, named["self"], rank, lambda image: aten.max_pool2d.default(image, *window))


@pattern(*_ADAPTIVE_MAXIMUM)
def adaptive_max_pool(node: Node, scheme: Scheme) -> Call | None:
    rank, (x, sizes) = _ADAPTIVE_MAXIMUM[node.target], fx.arguments(node).values()
    if _needs_indices(node):
        return None
    if all(size == 1 for size in sizes):
        return _twice(lambda x: x.amax(list(range(-rank, 0)), True), x)
    if kernel := _even_kernel(node, rank):
        return _twice(getattr(aten, f"max_pool{rank}d"), x, kernel, kernel)
    return _by_members(node, rank, lambda identity, axis: functional.adaptive_max_pool1d(identity, sizes[axis]))


@pattern(*_NEAREST)
def nearest_upsampling(node: Node, scheme: Scheme) -> Call | None:
    """Rewrite nearest upsampling as lookups, unless it is 2D and by whole factors.

    With other factors, backends round the positions in their own way.
    """
    x, _, factors = fx.arguments(node).values()
    before, after = fx.value(x).shape[2:], fx.value(node).shape[2:]
    if not is_static(*before, *after):
        return None
    whole = not any(n % m for m, n in zip(before, after, strict=True)) and all(f == int(f) for f in factors or ())
    return None if whole and node.target is aten.upsample_nearest2d.vec else _nearest_by_lookups(node)


def _nearest_by_lookups(node: Node) -> Call:
    x, _, factors = fx.arguments(node).values()
    after = fx.value(node).shape[2:]

    def upsampled(x: Tensor) -> Tensor:
        for axis, size in enumerate(after):
            amount = {"scale_factor": factors[axis]} if factors else {"size": size}
            x = pick(x, 2 + axis, functools.partial(functional.interpolate, mode=_NEAREST[node.target], **amount))
        return x

    return Call(upsampled, x)


@pattern(*_LINEAR)
def linear_upsampling(node: Node, scheme: Scheme) -> Call | None:
    """Rewrite linear upsampling as a blend of two lookups per axis, unless it is 2D and follows from its sizes."""
    is_native = fx.value(node).dim() == 4 and follows_from_sizes(node)
    return None if is_native or not _has_static_maps(node) else _linear_by_lookups(node)


@pattern(*_NEAREST, *_LINEAR)
def upsampling_by_lookups(node: Node, scheme: Scheme) -> Call | None:
    """Rewrite all nearest and linear upsampling as lookups, for a backend with `index_select` on constant indices."""
    if not _has_static_maps(node):
        return None
    return _nearest_by_lookups(node) if node.target in _NEAREST else _linear_by_lookups(node)


def _has_static_maps(node: Node) -> bool:
    return is_static(*fx.value(node.args[0]).shape[2:], *fx.value(node).shape[2:])


def _linear_by_lookups(node: Node) -> Call | None:
    x, _, corners, factors = fx.arguments(node).values()
    after = fx.value(node).shape[2:]

    def blend(identity: Tensor, axis: int) -> Tensor:
        amount = {"scale_factor": factors[axis]} if factors else {"size": after[axis]}
        return functional.interpolate(identity, mode="linear", align_corners=corners, **amount)

    def upsampled(x: Tensor, taps: list[tuple[Tensor, Tensor]]) -> Tensor:
        for dim, (shares, positions) in enumerate(taps, 2):
            shape = [-1] + [1] * (x.dim() - dim - 1)
            first, *second = (x.index_select(dim, p) * s.reshape(shape) for s, p in zip(shares, positions, strict=True))
            x = sum(second, first)
        return x

    # Where all samples fall on pixels, one lookup is enough.
    matrices = _axis_maps(node, len(after), blend) or ()
    nearest = [matrix.topk(int((matrix > 0).sum(1).max())) for matrix in matrices]
    return Call(upsampled, x, [(shares.T, positions.T.int()) for shares, positions in nearest]) if nearest else None


def follows_from_sizes(node: Node) -> bool:
    """Tell whether the input and output sizes determine where an upsampling samples.

    With a fractional factor they may not.
    """
    x, _, corners, factors = fx.arguments(node).values()
    pairs = zip(fx.value(x).shape[2:], factors or (), strict=False)
    return corners or all(
        factor == int(factor) or (is_static(size) and size * factor % 1 == 0) for size, factor in pairs
    )


REWRITES = (adaptive_average_pool, max_pool, adaptive_max_pool, nearest_upsampling, linear_upsampling)
