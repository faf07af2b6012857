"""Setting calibration samples aside for the verdict, before any range is set or any step is chosen."""

import math
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field

import torch

from opquant.analysis.calls import Call, first_sightings, row_digests
from opquant.analysis.outline import Outline
from opquant.engine.samples import Sample, can_cut, rows_of
from opquant.report.data import FEWEST_SAMPLES, Source

_FEWEST_IN_ALL = 3 * FEWEST_SAMPLES  # examples; with fewer, the verdict would cost calibration too much
_MOST_RESERVED = 1 / 4  # of all examples; a batch is split if reserving all of it would take more from calibration
_FEWEST_ROWS = 2  # of a batch, since torch.export assumes that a dynamic size is at least 2


@dataclass(frozen=True)
class Reserve:
    """The batches that are `left` to calibrate and tune on, and those that are `reserved`, each with its call.

    It `is_whole` if no batch was split or dropped. `spent` holds the hashes of all examples that this run or an earlier
    one calibrates on. `source` says what the reserved ones are to the verdict.
    """

    left: list[Sample]
    reserved: list[tuple[Sample, Call]] = field(default_factory=list)
    is_whole: bool = True
    spent: frozenset[int] = frozenset()
    source: Source = Source.HELD_OUT


def call_of(sample: Sample, outline: Outline, seen: set[int]) -> Call:
    """Return a batch's inputs, with a mark on each example whose hash is not in `seen`. This adds them to `seen`."""
    inputs = [value for node, value in sample.items() if node.op == "placeholder"]
    return Call(inputs, first_sightings(_digests(sample, outline), seen), sample.padding)


def reserve(
    samples: Sequence[Sample],
    outline: Outline,
    graph_accepts: Callable[[Sample], bool],
    fewest_left: int,
    spent: Set[int],
) -> Reserve:
    """Set aside about sqrt(2 n) of the n distinct examples in these batches: 8 of 32, and 16 of 128.

    None is set aside if that would leave too few. No example is on both sides, nor among those that an earlier run has
    `spent`. `graph_accepts` tells whether a part of a batch can run, and `fewest_left` is a number of batches.
    """
    seen: set[int] = set()
    total = sum(call_of(sample, outline, seen).samples(outline) for sample in samples)
    no_reserve = Reserve(list(samples), spent=frozenset(seen | spent))
    if total < _FEWEST_IN_ALL:
        return no_reserve

    def runs(part: Sample) -> bool:
        with part.explained():  # this may be the first run of its batch
            return graph_accepts(part)

    left, drawn = _drawn(samples, outline, runs, total, spent)
    reserved_hashes = {digest for sample in drawn for digest in _digests(sample, outline)}
    left = [part for sample in left if (part := _without(sample, reserved_hashes, outline, runs)) is not None]
    used = {*spent, *(digest for sample in left for digest in _digests(sample, outline))}
    seen = set(used)
    reserved = [(sample, call_of(sample, outline, seen)) for sample in drawn]
    count = sum(call.samples(outline) for _, call in reserved)
    has_enough_left = len(left) >= fewest_left or any(can_cut(sample) and runs(sample) for sample in left)
    if not has_enough_left or not FEWEST_SAMPLES <= count <= total / 2:
        return no_reserve
    is_whole = {*map(id, left), *map(id, drawn)} == set(map(id, samples))
    return Reserve(left, reserved, is_whole, frozenset(used))


def _drawn(
    samples: Sequence[Sample], outline: Outline, runs: Callable[[Sample], bool], total: int, spent: Set[int]
) -> tuple[list[Sample], list[Sample]]:
    """Return the batches that are left and those that are drawn. A hash of their contents decides, not their order."""
    wanted, count, seen = max(math.ceil(math.sqrt(2 * total)), FEWEST_SAMPLES), 0, set(spent)
    left, drawn = list[Sample](), list[Sample]()
    for sample in sorted(samples, key=lambda sample: -sample.key):
        new_examples = call_of(sample, outline, set(seen)).samples(outline) if count < wanted else 0
        if new_examples and count + new_examples > total * _MOST_RESERVED and outline.is_batched and can_cut(sample):
            rows = torch.randperm(sample.rows, generator=sample.generator("reserve"))
            needed = max(math.ceil((wanted - count) * sample.rows / new_examples), _FEWEST_ROWS)
            parts = rows_of(sample, rows[:needed]), rows_of(sample, rows[needed:])
            if sample.rows - needed >= _FEWEST_ROWS and all(map(runs, parts)):
                sample = parts[0]
                left.append(parts[1])
        if new_examples:
            count += call_of(sample, outline, seen).samples(outline)
            drawn.append(sample)
        else:
            left.append(sample)
    return sorted(left, key=lambda sample: sample.key), drawn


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
