"""Adding operators to a subgraph, and bringing their operands into the layout and the type that they need."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from opquant.backend import Encoding
from opquant.targets.litert.graph import Operator, Tensor
from opquant.targets.litert.views import Axes, View, leading, reshaping_orders
from opquant.validators import Format

USUAL_RANK = 4  # every kernel and every NPU takes so many axes

WIDE_MAX = 2**15 - 1  # the largest code of 16 bits


def grid(bits: int, scale: float, zero_point: int = 0) -> Encoding:
    """Return the encoding of an activation, which has all the codes of its type."""
    return Encoding(Format(bits, signed=True), torch.tensor(scale, dtype=torch.float32), zero_point)


class Builder:
    """The operators of one subgraph. `name` and `module` are those of the graph's node that is being written."""

    def __init__(self) -> None:
        self.operators: list[Operator] = []
        self.name = self.module = ""
        self._conversions: dict[tuple[Any, ...], Tensor] = {}

    def add(
        self, code: str, inputs: Sequence[Any], shape: Sequence[int], kind: torch.dtype | Encoding, **options: Any
    ) -> Tensor:
        """Add an operator, and return its result. An input that is a number or a list becomes a constant of int32."""
        result = self.tensor_of(shape, kind)
        self.emit(code, inputs, [result], **options)
        return result

    def emit(self, code: str, inputs: Sequence[Any], outputs: Sequence[Tensor], **options: Any) -> None:
        """Add an operator that writes `outputs`."""
        operands = [
            self.constant(torch.tensor(own, dtype=torch.int32)).tensor if isinstance(own, int | list | tuple) else own
            for own in inputs
        ]
        self.operators.append(Operator(code, operands, outputs, options, self.module))

    def tensor_of(self, shape: Sequence[int], kind: torch.dtype | Encoding) -> Tensor:
        """Return a new tensor of a type, or of codes with an encoding."""
        dtype, encoding = (kind.format.dtype, kind) if isinstance(kind, Encoding) else (kind, None)
        return Tensor(self.name, tuple(shape), dtype, encoding)

    def constant(self, data: torch.Tensor, encoding: Encoding | None = None) -> View:
        """Return a constant. With an `encoding`, `data` holds its codes."""
        return View.of(Tensor(self.name, tuple(data.shape), data.dtype, encoding, data.detach()))

    def stored(self, view: View, order: Sequence[int] | None = None, shape: Sequence[int] | None = None) -> Tensor:
        """Return a tensor that holds `view` with its axes in `order`. It declares their sizes, or else `shape`."""
        view = view if order is None else self.arranged(view, tuple(order))
        tensor, wanted = view.tensor, (view.stored_shape or (1,)) if shape is None else tuple(shape)
        if tensor.shape == wanted:
            return tensor
        if tensor.data is not None:
            return replace(tensor, shape=wanted, data=tensor.data.reshape(wanted))
        return self._converted("RESHAPE", tensor, wanted, kind_of(view), wanted)

    def arranged(self, view: View, order: Axes) -> View:
        """Return `view` with its axes in this order in memory, which may take a transpose."""
        before, after = view.long_axes(view.order), view.long_axes(order)
        if before == after:
            return replace(view, order=order)
        # With few axes, the tensors keep their sizes. With many, neighbours that stay together count as one.
        runs = [[axis] for axis in order] if len(order) <= USUAL_RANK else _runs(after, before)
        old = sorted(runs, key=lambda run: view.order.index(run[0]))
        sizes, permutation = [math.prod(view.shape[axis] for axis in run) for run in old], tuple(map(old.index, runs))
        source, shape = self.stored(view, None, sizes), tuple(sizes[axis] for axis in permutation)
        if source.data is not None:
            return replace(
                view, tensor=replace(source, shape=shape, data=source.data.permute(permutation)), order=order
            )
        return replace(
            view, tensor=self._converted("TRANSPOSE", source, shape, kind_of(view), permutation), order=order
        )

    def reshaped(self, view: View, shape: Sequence[int]) -> View:
        """Return `view` as `torch.reshape` would, in as much of its layout as can stay."""
        if view.shape == tuple(shape):
            return view
        before, after = reshaping_orders(view, tuple(shape))
        return replace(self.arranged(view, before), shape=tuple(shape), order=after)

    def encoded(self, view: View, encoding: Encoding | None) -> View:
        """Return the values of `view` as codes with this encoding, or for `None` as floats."""
        tensor = view.tensor
        if tensor.encoding == encoding:
            return view
        if tensor.data is not None:
            values = tensor.encoding.dequantize(tensor.data) if tensor.encoding else tensor.data
            return replace(
                view, tensor=self.constant(encoding.quantize(values) if encoding else values, encoding).tensor
            )
        code = "QUANTIZE" if encoding else "DEQUANTIZE"
        return replace(view, tensor=self._converted(code, tensor, tensor.shape, encoding or torch.float32))

    def cast(self, view: View, dtype: torch.dtype) -> View:
        """Return what `view` stores, be it values or codes, in another type."""
        tensor = view.tensor
        if tensor.dtype == dtype:
            return view
        if tensor.data is not None:
            return View(self.constant(tensor.data.to(dtype)).tensor, view.shape, view.order)
        return View(self._converted("CAST", tensor, tensor.shape, dtype), view.shape, view.order)

    def mapped(self, code: str, view: View, kind: torch.dtype | Encoding | None = None, **options: Any) -> View:
        """Add an operator that works on each element of one operand."""
        source = (
            view.tensor
            if 0 < len(view.tensor.shape) <= USUAL_RANK
            else self.stored(view, None, [math.prod(view.shape)])
        )
        return View(self.add(code, [source], source.shape, kind or kind_of(view), **options), view.shape, view.order)

    def pointwise(self, code: str, views: Sequence[View], kind: torch.dtype | Encoding, **options: Any) -> View:
        """Add an operator that works on each element of operands which broadcast."""
        shape = tuple(torch.broadcast_shapes(*(view.shape for view in views)))
        views = [self.reshaped(view, (1,) * (len(shape) - len(view.shape)) + view.shape) for view in views]
        order = leading(views).order
        *sizes, whole = _with_few_axes([[own[axis] for axis in order] for own in (*(v.shape for v in views), shape)])
        if len(whole) > USUAL_RANK:
            views, whole = [self.broadcast(self.arranged(view, order), shape) for view in views], [math.prod(shape)]
            sizes = [whole] * len(views)
        inputs = [self.stored(view, order, own) for view, own in zip(views, sizes, strict=True)]
        return View(self.add(code, inputs, whole, kind, **options), shape, order)

    def broadcast(self, view: View, shape: Sequence[int]) -> View:
        """Return `view` repeated along its axes of size 1 to fill `shape`, which has its rank."""
        if view.shape == tuple(shape):
            return view
        sizes, whole = _with_few_axes([list(view.stored_shape), [shape[axis] for axis in view.order]])
        tensor = self.add("BROADCAST_TO", [self.stored(view, None, sizes), whole], whole, kind_of(view))
        return replace(view, tensor=tensor, shape=tuple(shape))

    def along(self, view: View, axis: int, order: Axes | None = None) -> tuple[Tensor, int]:
        """Return a tensor of few axes that holds `view`, and the place among those of the graph's `axis`."""
        view = self.arranged(view, order or view.order) if view.shape else self.reshaped(view, [1])
        sizes, place = view.stored_shape, view.order.index(axis % len(view.shape))
        if len(sizes) <= USUAL_RANK:
            return self.stored(view), place
        inner = [math.prod(sizes[place + 1 :])] if sizes[place + 1 :] else []
        return self.stored(view, None, [math.prod(sizes[:place]), sizes[place], *inner]), 1

    def _converted(self, code: str, source: Tensor, shape: Axes, kind: torch.dtype | Encoding, *more: Axes) -> Tensor:
        """Add an operator that only converts `source`, unless an earlier reader has had the same added."""
        key = (code, source, shape, kind, more)
        if key not in self._conversions:
            self._conversions[key] = self.add(code, [source, *more], shape, kind)
        return self._conversions[key]


def kind_of(view: View) -> torch.dtype | Encoding:
    """Return the encoding of a view's codes, or else the type of its values."""
    return view.encoding or view.dtype


def resized(shape: Sequence[int], place: int, size: int) -> Axes:
    """Return `shape` with another size at one place."""
    return (*shape[:place], size, *shape[place + 1 :])


def _runs(axes: list[int], before: list[int]) -> list[list[int]]:
    """Split `axes` into the runs that are neighbours in `before` too."""
    by_shift = itertools.groupby(enumerate(axes), lambda entry: before.index(entry[1]) - entry[0])
    return [[axis for _, axis in run] for _, run in by_shift]


def _with_few_axes(shapes: list[list[int]]) -> list[list[int]]:
    """Return shapes that broadcast as these do, in which many axes are merged where they broadcast alike."""
    if len(shapes[0]) <= USUAL_RANK:
        return [shape or [1] for shape in shapes]
    columns = (sizes for sizes in zip(*shapes, strict=True) if max(sizes) > 1)
    runs = [list(run) for _, run in itertools.groupby(columns, lambda sizes: [size == 1 for size in sizes])]
    return [[math.prod(sizes[index] for sizes in run) for run in runs] or [1] for index in range(len(shapes))]
