"""A made-up input for a saved result, which holds no calibration sample.

The result keeps a `Sketch` of each input: a few numbers and flags that describe all its samples together. A tensor
that is made from the sketch is valid where the samples were, be they token ids, masks, positions or offsets.
"""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import pydantic
import torch
from torch import Tensor

from opquant.runtimes.reference import MASK

_LARGEST_EXACT = 2**24  # every larger float32 is a whole number, so being whole says nothing there
_FEWEST_FOR_MOMENTS = 16  # with few values, the extremes, mean and deviation together would reveal them all
_LEADING_SHARE = 0.75  # this much of a made-up mask's row has one value and the rest the other, to exercise both


@pydantic.with_config(ser_json_inf_nan="strings", extra="forbid")
@dataclass(frozen=True)
class Sketch:
    """The range of one input's values, and the `kind` of pattern that each of its rows has.

    A row runs along the last axis that is longer than 1. The kinds are:

    - "real": floats with this `mean` and `deviation`.
    - "flags": only `low` and `high`. The `mean` is the share of `high`.
    - "mask": flags that change at most once in a row.
    - "whole": whole numbers. They are "distinct" if none repeats in a row, "rising" or "falling" if each row is
      sorted, and "counting" if each is one more than the one before.

    `starts_high` says which of its two values a row of flags usually begins with.
    """

    kind: Literal["real", "flags", "mask", "whole", "distinct", "rising", "falling", "counting"] = "whole"
    low: int | float = 0
    high: int | float = 0
    mean: float = 0.0
    deviation: float = 0.0
    starts_high: bool = False


def sketch_of(samples: Sequence[Tensor], sizes_vary: bool = False) -> Sketch:
    """Describe the values that one input has in all these batches. With `sizes_vary`, some input's shape differs."""
    batches = [_rows(sample) for sample in samples if sample.numel()]
    if not batches:
        return Sketch()
    low, high = min(rows.min().item() for rows in batches), max(rows.max().item() for rows in batches)
    is_whole = all(map(_is_whole, batches))
    if is_whole and low == high:
        return Sketch("whole", int(low), int(high))
    is_two_valued = all(((rows == low) | (rows == high)).all() for rows in batches)
    # Two arbitrary numbers are two samples, which the made-up input should not repeat.
    if is_two_valued and low < high and (low <= MASK or high == 0 or (low in (-1, 0) and high == 1)):
        return _of_flags(batches, low, high)
    if not is_whole:
        return _of_reals(batches)
    if sizes_vary:
        # Lengths and offsets are bounded by their batch's sizes, so only the least maximum suits every batch.
        high = min(rows.max().item() for rows in batches)
    return replace(_of_order(batches), low=int(low), high=int(high))


def of_range(low: float, high: float) -> Sketch:
    """Describe floats of which only the extremes are known."""
    return Sketch("real", low, high, (low + high) / 2, (high - low) / 6)  # three deviations to each side


def tensor_from(sketch: Sketch, shape: Sequence[int], dtype: torch.dtype, seed: int) -> Tensor:
    """Return a tensor on the CPU that fits `sketch`. The same arguments give the same values."""
    if dtype.is_complex:
        return torch.view_as_complex(tensor_from(sketch, [*shape, 2], dtype.to_real(), seed))
    if not math.prod(shape):
        return torch.zeros(shape, dtype=dtype, device="cpu")
    length = _row_length(shape)
    size, generator = (math.prod(shape) // length, length), torch.Generator().manual_seed(seed)
    with torch.device("cpu"):
        if sketch.kind == "real":
            normal = torch.randn(size, generator=generator, dtype=torch.float64)
            rows = (sketch.mean + sketch.deviation * normal).clamp(sketch.low, sketch.high)
        elif sketch.kind in ("flags", "mask"):
            levels = torch.tensor([sketch.low, sketch.high], dtype=torch.float64)
            rows = levels[_flags(sketch, size, generator).long()]
        else:
            rows = _whole_numbers(sketch, size, generator)
    return rows.to(dtype).reshape(shape)


def _row_length(shape: Sequence[int]) -> int:
    return next((size for size in reversed(shape) if size > 1), 1)


def _rows(tensor: Tensor) -> Tensor:
    """Return the values as a matrix, in a type that all operators take."""
    tensor = tensor.detach()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if tensor.is_floating_point() and tensor.element_size() == 1:
        tensor = tensor.float()
    if not tensor.is_floating_point() and tensor.dtype not in (torch.uint8, torch.int64):
        tensor = tensor.to(torch.uint8 if tensor.dtype == torch.bool else torch.int64)
    return tensor.reshape(-1, _row_length(tensor.shape))


def _is_whole(rows: Tensor) -> bool:
    return not rows.is_floating_point() or bool(((rows == rows.round()) & (rows.abs() <= _LARGEST_EXACT)).all())


def _of_reals(batches: Sequence[Tensor]) -> Sketch:
    """Return the sketch of float values, leaving out infinities and the fills of masks."""
    lows, highs, sums, squares, count = [], [], [], [], 0
    for rows in batches:
        kept = rows[rows.isfinite() & (rows > MASK)].cpu().double()
        if kept.numel():
            lows.append(float(kept.min()))
            highs.append(float(kept.max()))
            sums.append(float(kept.sum()))
            squares.append(float(kept.square().sum()))
            count += kept.numel()
    if not count:
        return Sketch()
    if count < _FEWEST_FOR_MOMENTS:
        return of_range(min(lows), max(highs))
    mean = math.fsum(sums) / count
    return Sketch("real", min(lows), max(highs), mean, math.sqrt(max(math.fsum(squares) / count - mean * mean, 0)))


def _of_flags(batches: Sequence[Tensor], low: float, high: float) -> Sketch:
    flags = [rows == high for rows in batches]
    share = sum(int(is_high.sum()) for is_high in flags) / sum(is_high.numel() for is_high in flags)
    starts_high = 2 * sum(int(is_high[:, 0].sum()) for is_high in flags) >= sum(map(len, flags))
    is_mask = all(int((is_high[:, 1:] != is_high[:, :-1]).sum(1).max()) <= 1 for is_high in flags)
    return Sketch("mask" if is_mask else "flags", low, high, share, starts_high=starts_high)


def _of_order(batches: Sequence[Tensor]) -> Sketch:
    """Return a sketch whose kind says how the whole numbers in each row are ordered."""

    def all_steps(holds: Callable[[Tensor], Tensor]) -> bool:
        return all(holds(rows.long().diff()).all() for rows in batches)

    if all(rows.shape[1] == 1 for rows in batches):
        return Sketch("whole")
    if all_steps(lambda step: step == 1):
        return Sketch("counting")
    if all_steps(lambda step: step >= 0):
        return Sketch("rising")
    if all_steps(lambda step: step <= 0):
        return Sketch("falling")
    if all((rows.sort().values.diff() != 0).all() for rows in batches):
        return Sketch("distinct")
    return Sketch("whole")


def _flags(sketch: Sketch, size: tuple[int, int], generator: torch.Generator) -> Tensor:
    """Return where the value is `high`. Each row has both values, so none is all padding, whichever value pads."""
    count, length = size
    if sketch.kind == "mask":
        is_leading = torch.arange(length) < max(int(length * _LEADING_SHARE), 1)
        return (is_leading == sketch.starts_high).repeat(count, 1)
    is_high = torch.rand(size, generator=generator, dtype=torch.float32) < sketch.mean
    is_high[:, -1] = not sketch.starts_high
    is_high[:, 0] = sketch.starts_high
    return is_high


def _whole_numbers(sketch: Sketch, size: tuple[int, int], generator: torch.Generator) -> Tensor:
    (count, length), low, high = size, int(sketch.low), int(sketch.high)
    if sketch.kind == "counting":
        return (low + torch.arange(length).clamp_max(high - low)).repeat(count, 1)
    largest = torch.iinfo(torch.int64).max
    if sketch.kind != "whole" and length <= high - low + 1 <= largest:
        draws = random.Random(generator.initial_seed())
        rows = torch.tensor([draws.sample(range(low, high + 1), length) for _ in range(count)])
    elif low == high:
        rows = torch.full(size, low)
    else:
        rows = torch.randint(low, min(high + 1, largest), size, generator=generator)
    if sketch.kind in ("rising", "falling"):
        rows = rows.sort(descending=sketch.kind == "falling").values
        rows[:, 0] = low if sketch.kind == "rising" else high  # offsets must begin at 0, and lengths at the longest
    return rows
