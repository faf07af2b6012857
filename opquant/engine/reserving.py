"""Setting calibration samples aside for the verdict, before any range is set or any step is chosen."""

import math
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field

import torch

from opquant.analysis.calls import Call, first_sightings, row_digests
from opquant.analysis.outline import Outline
from opquant.engine.samples import Sample, can_cut, rows_of
from opquant.report.data import FEWEST_SAMPLES, Source

_FEWEST_IN_ALL = 3 * FEWEST_SAMPLES  # with fewer, the verdict would take more from calibration than it gives
_MOST_OF_WHOLE_BATCHES = 1 / 4  # of all samples; a batch that would pass this share is cut
_FEWEST_ROWS = 2  # of a batch, since export assumes that an open size is 2 or more


@dataclass(frozen=True)
class Reserve:
    """The batches that are `left` to calibrate and tune on, and those that are `reserved`, each with its call.

    If it `is_whole`, the two together are the user's batches as they came. `spent` holds the digests of the rows that
    are left. `source` says what the reserved ones are to the verdict.
    """

    left: list[Sample]
    reserved: list[tuple[Sample, Call]] = field(default_factory=list)
    is_whole: bool = True
    spent: frozenset[int] = frozenset()
    source: Source = Source.HELD_OUT


def call_of(sample: Sample, outline: Outline, seen: set[int]) -> Call:
    """Return the call for a batch. It counts the rows that are not among those `seen`, and adds them there."""
    inputs = [value for node, value in sample.items() if node.op == "placeholder"]
    return Call(inputs, first_sightings(_digests(sample, outline), seen), sample.padding)


def reserve(
    samples: Sequence[Sample], outline: Outline, takes: Callable[[Sample], bool], fewest_left: int, spent: Set[int]
) -> Reserve:
    """Set aside about the root of twice the number of distinct samples: 8 of 32, and 16 of 128.

    None is set aside if that would leave too few. No row is on both sides, nor among those that an earlier run has
    `spent`. `takes` tells whether the graph takes a part of a batch, and `fewest_left` is a number of batches.
    """
    seen: set[int] = set()
    total = sum(call_of(sample, outline, seen).samples(outline) for sample in samples)
    nothing = Reserve(list(samples), spent=frozenset(seen | spent))
    if total < _FEWEST_IN_ALL:
        return nothing

    def runs(part: Sample) -> bool:
        with part.explained():  # this may be the first run of its batch
            return takes(part)

    left, taken = _drawn(samples, outline, runs, total, spent)
    theirs = {digest for sample in taken for digest in _digests(sample, outline)}
    left = [part for sample in left if (part := _without(sample, theirs, outline, runs)) is not None]
    used = {*spent, *(digest for sample in left for digest in _digests(sample, outline))}
    seen = set(used)
    reserved = [(sample, call_of(sample, outline, seen)) for sample in taken]
    count = sum(call.samples(outline) for _, call in reserved)
    has_enough_left = len(left) >= fewest_left or any(can_cut(sample) and runs(sample) for sample in left)
    if not has_enough_left or not FEWEST_SAMPLES <= count <= total / 2:
        return nothing
    is_whole = {*map(id, left), *map(id, taken)} == set(map(id, samples))
    return Reserve(left, reserved, is_whole, frozenset(used))


def _drawn(
    samples: Sequence[Sample], outline: Outline, runs: Callable[[Sample], bool], total: int, spent: Set[int]
) -> tuple[list[Sample], list[Sample]]:
    """Return the batches that are left and those that are drawn. The keys decide, so the order does not matter."""
    wanted, count, seen = max(math.ceil(math.sqrt(2 * total)), FEWEST_SAMPLES), 0, set(spent)
    left, taken = list[Sample](), list[Sample]()
    for sample in sorted(samples, key=lambda each: -each.key):
        own = call_of(sample, outline, set(seen)).samples(outline) if count < wanted else 0
        if own and count + own > total * _MOST_OF_WHOLE_BATCHES and outline.is_batched and can_cut(sample):
            rows = torch.randperm(sample.rows, generator=sample.generator("reserve"))
            needed = max(math.ceil((wanted - count) * sample.rows / own), _FEWEST_ROWS)
            parts = rows_of(sample, rows[:needed]), rows_of(sample, rows[needed:])
            if sample.rows - needed >= _FEWEST_ROWS and all(map(runs, parts)):
                sample = parts[0]
                left.append(parts[1])
        if own:
            count += call_of(sample, outline, seen).samples(outline)
            taken.append(sample)
        else:
            left.append(sample)
    return sorted(left, key=lambda each: each.key), taken


def _without(sample: Sample, digests: Set[int], outline: Outline, runs: Callable[[Sample], bool]) -> Sample | None:
    """Return a batch without the rows that have these digests. One that cannot be cut stays as it is."""
    own = _digests(sample, outline)
    kept = [row for row, digest in enumerate(own) if digest not in digests]
    if len(kept) == len(own) or (kept and not can_cut(sample, _FEWEST_ROWS)):
        return sample
    if len(kept) < _FEWEST_ROWS:
        return None
    part = rows_of(sample, torch.tensor(kept))
    return part if runs(part) else sample


def _digests(sample: Sample, outline: Outline) -> list[int]:
    if sample.digests is None:
        sample.digests = row_digests(list(sample.values()), outline)
    return sample.digests
