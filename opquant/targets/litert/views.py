"""Tensors of the graph as views of the file's tensors, so that a reshape or permutation costs no operator.

A conv leaves its result channels-last. The ops after it work in that layout, and an operator that moves values is
written only when a reader needs another one.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch

from opquant.backend import Encoding
from opquant.targets.litert.graph import Tensor

Axes = tuple[int, ...]
UNBOUNDED = (-math.inf, math.inf)


@dataclass(frozen=True)
class View:
    """A tensor of the graph with this `shape`, whose values lie in `tensor`, whatever shape that declares.

    `order` lists the axes from the outermost in memory to the innermost. The values are known to lie within `bounds`.
    """

    tensor: Tensor
    shape: Axes
    order: Axes
    bounds: tuple[float, float] = UNBOUNDED

    @classmethod
    def of(cls, tensor: Tensor, order: Sequence[int] | None = None) -> "View":
        """Return the view of a tensor whose own axes are the graph's in this `order`."""
        order = tuple(range(len(tensor.shape)) if order is None else order)
        return cls(tensor, tuple(tensor.shape[order.index(axis)] for axis in range(len(order))), order)

    @property
    def encoding(self) -> Encoding | None:
        return self.tensor.encoding

    @property
    def dtype(self) -> torch.dtype:
        assert self.tensor.dtype is not None
        return self.tensor.dtype

    @property
    def stored_shape(self) -> Axes:
        """The sizes in the order of memory."""
        return tuple(self.shape[axis] for axis in self.order)

    def permuted(self, axes: Sequence[int]) -> "View":
        """Return the view with the axes of `torch.permute`."""
        order = tuple(list(axes).index(axis) for axis in self.order)
        return replace(self, shape=tuple(self.shape[axis] for axis in axes), order=order)

    def long_axes(self, order: Iterable[int]) -> list[int]:
        """Return the axes of `order` that are longer than 1. Only their order decides where a value lies."""
        return [axis for axis in order if self.shape[axis] != 1]

    def with_last(self, *axes: int) -> Axes:
        """Return the view's order with these axes moved to the end."""
        last = [axis % len(self.shape) for axis in axes]
        return (*(axis for axis in self.order if axis not in last), *last)


def channels_last(rank: int) -> Axes:
    return (0, *range(2, rank), 1)


def leading(views: Sequence[View]) -> View:
    """Return the operand whose layout the others take: the largest that is computed, and of those a permuted one."""

    def rank(view: View) -> tuple[bool, int, bool]:
        axes = view.long_axes(view.order)
        return view.tensor.data is None, math.prod(view.shape), axes != sorted(axes)

    return max(views, key=rank)


def reshaping_orders(view: View, shape: Axes) -> tuple[Axes, Axes]:
    """Return an order for `view`, and one for `shape`, in which a reshape leaves all values where they lie.

    A reshape turns each run of old axes into a run of new ones. The runs keep their places in memory.
    """
    old, new = ([axis for axis, size in enumerate(sizes) if size != 1] for sizes in (view.shape, shape))
    runs = []
    while old:
        before, after = [old.pop(0)], [new.pop(0)]
        while gap := math.prod(view.shape[axis] for axis in before) - math.prod(shape[axis] for axis in after):
            (before if gap < 0 else after).append((old if gap < 0 else new).pop(0))
        runs.append((before, after))
    runs.sort(key=lambda run: view.order.index(run[0][-1]))
    first, second = ([axis for run in runs for axis in run[side]] for side in range(2))
    return _with_unit_axes(first, len(view.shape)), _with_unit_axes(second, len(shape))


def _with_unit_axes(order: list[int], rank: int) -> Axes:
    """Complete an order of long axes. A batch of one comes first, and any other axis before the next of the graph's."""
    for axis in reversed(range(rank)):
        if axis not in order:
            order.insert(0 if axis == 0 else order.index(axis + 1) if axis + 1 < rank else len(order), axis)
    return tuple(order)
