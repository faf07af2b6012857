"""Running a program on other shapes than it was compiled for, and on as many calls as a time limit allows."""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from opquant.analysis.calls import Call, has_rows
from opquant.runtimes.shapes import Shapes

TIME_LIMIT = 60.0  # seconds; the HTP simulator then runs ResNet-18 on the 16 samples that 128 photos hold out

_MOST_BYTES_AT_ONCE = 2**27  # the most that the inputs and outputs of one trial may take


def fitted(call: Call, shapes: Shapes, is_batched: bool, may_resize: bool = False) -> list[Call]:
    """Return calls that hold the samples of `call` in the `shapes` of a program, or none if that cannot be.

    A batch is cut up, or filled with copies of its rows that are not counted. If it `may_resize`, other axes are
    cropped or tiled too, which makes a new input out of the sample's values.
    """
    if len(shapes) != len(call.inputs):
        return []
    if _fits(call, shapes):
        return [call]
    rows = len(call.counted)
    sizes = [own[0] for leaf, own in zip(call.inputs, shapes, strict=True) if own and has_rows(leaf, rows)]
    pieces = [call]
    if is_batched and sizes:
        least, most = max(size.start for size in sizes), min(size.stop for size in sizes) - 1
        pieces = [_rows(call, own, least) for own in torch.arange(rows).split(min(most, rows))]
    if may_resize:
        pieces = [_resized(piece, shapes) for piece in pieces]
    return pieces if all(_fits(piece, shapes) for piece in pieces) else []


def tiled(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Return the values of `tensor`, cut or repeated along each axis to fill `shape`."""
    for axis, size in enumerate(shape):
        tensor = tensor.index_select(axis, torch.arange(size, device=tensor.device) % tensor.shape[axis])
    return tensor


def within(
    seconds: float, run: Callable[[Sequence[Call]], Sequence[Sequence[Tensor]]], calls: Iterable[Call], has_state: bool
) -> Iterator[tuple[Call, Sequence[Tensor]]]:
    """Yield each call with its outputs, for at least one call and as many as fit into `seconds`.

    `run` starts a program afresh and makes several calls in a row. Starting takes time, so each trial makes as many
    calls as all before it. A program that `has_state` must make all calls in one trial, after one to time it.
    """
    remaining, spent, done, count = iter(calls), 0.0, 0, 1
    while count and (chunk := list(itertools.islice(remaining, count))):
        started = time.monotonic()
        results = run(chunk)
        taken = time.monotonic() - started
        spent, done = spent + taken, done + len(chunk)
        affordable = max(seconds - spent, 0) * len(chunk) / max(taken, 1e-6)
        if has_state:
            chunk += itertools.islice(remaining, None if math.isinf(affordable) else max(int(affordable) - 1, 0))
            yield from zip(chunk, run(chunk) if len(chunk) > 1 else results, strict=True)
            return
        size = sum(leaf.nbytes for leaf in (*chunk[0].inputs, *results[0]) if isinstance(leaf, Tensor))
        count = int(min(affordable, done, max(_MOST_BYTES_AT_ONCE // max(size, 1), 1)))
        yield from zip(chunk, results, strict=True)


def _fits(call: Call, shapes: Shapes) -> bool:
    return all(
        own is None or (leaf.dim() == len(own) and all(map(range.__contains__, own, leaf.shape)))
        for leaf, own in zip(call.inputs, shapes, strict=True)
    )


def _rows(call: Call, chosen: Tensor, least: int) -> Call:
    rows, filled = len(call.counted), tiled(chosen, [max(len(chosen), least)])

    def pick(leaf: Any) -> Any:
        return leaf[filled.to(leaf.device)] if has_rows(leaf, rows) else leaf

    counted = [call.counted[row] for row in chosen.tolist()] + [False] * (len(filled) - len(chosen))
    return Call(list(map(pick, call.inputs)), counted, pick(call.padding))


def _resized(call: Call, shapes: Shapes) -> Call:
    inputs, padding = list(call.inputs), call.padding
    for index, (leaf, own) in enumerate(zip(call.inputs, shapes, strict=True)):
        if own is not None and leaf.dim() == len(own) and leaf.numel():
            nearest = [min(max(size, sizes.start), sizes.stop - 1) for size, sizes in zip(leaf.shape, own, strict=True)]
            inputs[index] = tiled(leaf, nearest)
            if call.padding is not None and leaf.shape[:2] == call.padding.shape:
                padding = tiled(call.padding, nearest[:2])
    return Call(inputs, call.counted, padding)
