"""Activation ranges, chosen by the error that they cause in the model's outputs.

An outlier may be noise to clip or a signal to keep, and a tensor's own error cannot tell which.
"""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from opquant.calibration import histogram
from opquant.calibration.blueprint import Activation, Tie
from opquant.calibration.encodings import Choices
from opquant.calibration.methods import LEAST_ERROR
from opquant.calibration.ranges import Range
from opquant.engine import fisher
from opquant.engine.simulation import FakeQuantizer
from opquant.engine.steps import Step, register
from opquant.engine.streams import Stream
from opquant.engine.workbench import Workbench
from opquant.planning.plan import Slot, node_of

_WEIGHED_SHARE = 1 / 3  # of the samples, for a backward pass that costs about three forward ones
# The plain histogram's share in the weighted one. Gradients see only small errors, and clipping makes large ones.
_UNWEIGHED_PART = 0.05
_SEARCHED_SHARE = 1 / 8  # of the samples, which the search runs some twenty times
_SEARCHED_RANGES = 14  # how many of the costliest ranges the search tries to narrow
_SHRINK = 0.75  # the factor on both bounds at each try
_MOST_SHRINKS = 12
_FEW_STEPS = 8  # a range has outliers if nine tenths of its values lie within so many steps
_WORTHWHILE = 0.99  # a narrower range is kept if it leaves less than this share of the loss


@register
@dataclass(frozen=True)
class WeighRanges(Step):
    """Give each range the least squared error, with each value weighed by its Fisher information."""

    name, cost = "weigh_ranges", 1.5

    def apply(self, bench: Workbench) -> str | None:
        ties = {tie.name: tie for tie in tunable(bench).values()}

        def weighed() -> Choices:
            chosen, ranges = {}, bench.encodings.ranges
            for name, counts in _weighted_histograms(bench).items():
                plain = ranges.pooled(ties[name]).counts
                if plain is not None and counts.sum() > 0 and counts.isfinite().all():
                    mixed = torch.lerp(counts * (plain.sum() / counts.sum()), plain.double(), _UNWEIGHED_PART)
                    chosen[name] = ranges.least_error(ties[name], mixed)
            return chosen

        if not ties:
            return None
        bench.decide("ranges", weighed)
        return f"{len(ties)} ranges"


@register
@dataclass(frozen=True)
class SearchRanges(Step):
    """Narrow the ranges whose rounding costs most, for as long as the quantized model's outputs gain from it."""

    name, cost = "search_ranges", 2.5

    def apply(self, bench: Workbench) -> str | None:
        narrowed = bench.decide("ranges", lambda: _Search(bench).narrowed()) if tunable(bench) else {}
        return f"{len(narrowed)} ranges narrowed" if narrowed else None


def tunable(bench: Workbench) -> dict[Slot, Tie]:
    """Return the ties, by slot, whose range may clip and for which the user has named no other method."""
    blueprint, ranges = bench.plan.blueprint, bench.encodings.ranges
    ties = {slot: blueprint.ties[point.tie] for slot, point in bench.points.items() if isinstance(point, Activation)}
    return {
        slot: tie
        for slot, tie in ties.items()
        if tie.needs_histogram and tie.method.method == LEAST_ERROR and not any(ranges.pooled(tie).beyond)
        if not any(source.is_constant for source in blueprint.sources(tie))
    }


def has_outliers(bench: Workbench) -> bool:
    """Tell whether some tunable range leaves nine tenths of its values only a few steps."""
    ranges = bench.encodings.ranges
    for tie in tunable(bench).values():
        if (counts := ranges.pooled(tie).counts) is not None:
            low, high = histogram.percentile_range(histogram.without_zeros(counts), *ranges.extremes(tie), 90)
            if 0 < high - low < _FEW_STEPS * float(bench.encodings[tie.name].scale):
                return True
    return False


def _weighted_histograms(bench: Workbench) -> dict[str, Tensor]:
    """Return a Fisher-weighted histogram for each tunable range, by the name of its tie."""
    ties = tunable(bench)
    if (key := (histogram, frozenset(ties))) not in bench.memo:
        bench.memo[key] = sums = dict[str, Tensor]()
        for slot, counts in fisher.summed(bench, ties, lambda _, x, w: histogram.count(x, w), _WEIGHED_SHARE).items():
            sums[ties[slot].name] = counts.double() + sums.get(ties[slot].name, 0)
    return bench.memo[key]


class _Search:
    """A greedy search for narrower ranges. It caches samples part of the way through the quantized graph."""

    def __init__(self, bench: Workbench) -> None:
        self._bench, self._encodings = bench, bench.encodings
        self._objective = bench.objective_on(samples := bench.some(_SEARCHED_SHARE))
        self._indices = {id(sample): index for index, sample in enumerate(samples)}
        self._stream = Stream(bench, samples, lambda: self._treatment({}))
        self._at = 0

    def narrowed(self) -> Choices:
        """Shrink each of the costliest ranges for as long as the loss falls, and return the new ranges."""
        bench, position = self._bench, self._bench.executor.position
        weights = _weighted_histograms(bench)
        costs = {name: float(counts.sum() * self._encodings[name].scale.square()) for name, counts in weights.items()}
        firsts: dict[str, int] = {}
        for slot, tie in tunable(bench).items():
            firsts[tie.name] = min(position[node_of(slot)], firsts.get(tie.name, len(position)))
        costliest = sorted(costs, key=lambda name: (costs[name], name), reverse=True)[:_SEARCHED_RANGES]
        chosen, least = dict[str, Range](), self._loss({})
        for name in bench.progress.track(sorted(costliest, key=firsts.__getitem__)):
            self._at = min(firsts[name], position[bench.head[0].node if bench.head else bench.executor.output])
            for _ in range(_MOST_SHRINKS):
                low, high = self._encodings[name].bounds
                if (loss := self._loss(trial := {name: (low * _SHRINK, high * _SHRINK)})) >= least * _WORTHWHILE:
                    break
                chosen, least = chosen | trial, loss
                self._encodings = self._encodings.choosing({**self._encodings.choices, **trial})
        return chosen

    def _treatment(self, trial: Choices) -> FakeQuantizer:
        encodings = self._encodings.choosing({**self._encodings.choices, **trial}) if trial else self._encodings
        return FakeQuantizer(self._bench.points, encodings, self._bench.executor.weights)

    def _loss(self, trial: Choices) -> float:
        judged = functools.partial(self._bench.judged, self._treatment(trial), start=self._at)
        return self._objective.loss(
            lambda samples: judged([self._stream.at(self._indices[id(sample)], self._at) for sample in samples])
        )
