"""Ops that only move values. They keep their operand's layout, and its codes if it has any."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from opquant.backend import value
from opquant.rewrites.movement import axis_order
from opquant.targets.litert.builder import USUAL_RANK, Builder, kind_of, resized
from opquant.targets.litert.site import Site
from opquant.targets.litert.views import View, leading


def sliced(builder: Builder, x: View, axis: int, kept: range) -> View:
    """Return the positions `kept` of one axis."""
    if len(kept) == x.shape[axis]:
        return x
    source, place = builder.along(x, axis)
    starts, shape = resized([0] * len(source.shape), place, kept.start), resized(source.shape, place, len(kept))
    if kept.step == 1 or len(kept) == 1:
        tensor = builder.add("SLICE", [source, starts, shape], shape, kind_of(x))
    else:
        ends, steps = resized(source.shape, place, kept[-1] + 1), resized([1] * len(shape), place, kept.step)
        tensor = builder.add("STRIDED_SLICE", [source, starts, ends, steps], shape, kind_of(x), beginMask=0)
    return replace(x, tensor=tensor, shape=resized(x.shape, axis, len(kept)))


def padded(builder: Builder, x: View, sides: Sequence[Sequence[int]], fill: float = 0.0) -> View:
    """Return `x` with the amounts in `sides` before and after each axis."""
    widened = [axis for axis, own in enumerate(sides) if any(own)]
    for axes in [[axis] for axis in widened] if len(sides) > USUAL_RANK else [widened] * bool(widened):
        source, place = builder.along(x, axes[0])
        amounts = [sides[axis] for axis in x.order]
        if len(sides) > USUAL_RANK:
            amounts = [sides[axes[0]] if own == place else (0, 0) for own in range(len(source.shape))]
        shape = [size + sum(own) for size, own in zip(source.shape, amounts, strict=True)]
        number = builder.constant(torch.tensor([fill]).to(torch.float32 if x.encoding else x.dtype))
        more = [builder.encoded(number, x.encoding).tensor] if fill else []
        tensor = builder.add("PADV2" if fill else "PAD", [source, amounts, *more], shape, kind_of(x))
        x = View(tensor, tuple(n + sum(sides[axis]) * (axis in axes) for axis, n in enumerate(x.shape)), x.order)
    return x


def _pad(site: Site) -> View:
    amounts = [*site.named["pad"], *[0] * 2 * len(site.shape)]
    sides = [amounts[2 * axis : 2 * axis + 2] for axis in reversed(range(len(site.shape)))]
    return padded(site.builder, site.like_result(site.first), sides, site.named["value"])


def _slice(site: Site) -> View:
    x, named = site.view_of(site.first), site.named
    axis = named["dim"] % len(x.shape)
    positions = range(x.shape[axis])
    if "index" not in named:
        return sliced(site.builder, x, axis, positions[named["start"] : named["end"] : named["step"]])
    start = positions[named["index"]]
    return site.builder.reshaped(sliced(site.builder, x, axis, range(start, start + 1)), site.shape)


def _flip(site: Site) -> View:
    x = site.view_of(site.first)
    for axis in site.named["dims"]:
        source, place = site.builder.along(x, axis)
        x = replace(x, tensor=site.builder.add("REVERSE_V2", [source, [place]], source.shape, kind_of(x)))
    return x


def _broadcast(site: Site) -> View:
    builder, x = site.builder, site.view_of(site.first)
    sizes = (1,) * (len(site.shape) - len(x.shape)) + x.shape
    if "repeats" not in site.named:
        return builder.broadcast(builder.reshaped(x, sizes), site.shape)
    pairs = [size for pair in zip(site.named["repeats"], sizes, strict=True) for size in pair]
    single = builder.reshaped(x, [size for own in sizes for size in (1, own)])
    return builder.reshaped(builder.broadcast(single, pairs), site.shape)


def _concatenation(site: Site) -> View:
    parts = [site.like_result(part) for part in site.first if math.prod(value(part).shape)]
    order = leading(parts).order
    sources, places = zip(*(site.builder.along(part, site.named["dim"], order) for part in parts), strict=True)
    shape = resized(sources[0].shape, places[0], site.shape[site.named["dim"]])
    return View(site.builder.add("CONCATENATION", sources, shape, site.kind, axis=places[0]), site.shape, order)


WRITERS = {
    "RESHAPE": lambda site: site.builder.reshaped(site.view_of(site.first), site.shape),
    "TRANSPOSE": lambda site: site.view_of(site.first).permuted(axis_order(site.node)),
    "SLICE": _slice,
    "REVERSE_V2": _flip,
    "BROADCAST_TO": _broadcast,
    "PAD": _pad,
    "CONCATENATION": _concatenation,
}
