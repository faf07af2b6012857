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
from opquant.engine.fake_quantizer import FakeQuantizer
from opquant.engine.simulation import Simulation
from opquant.engine.steps import Step, register
from opquant.engine.streams import Stream
from opquant.engine.thresholds import CLEAR_GAIN, GAIN, LARGE_SHARE, LOW_BITS, MEDIUM_SHARE, SAFEGUARD, SHORTLIST
from opquant.engine.workbench import Workbench
from opquant.planning.plan import Slot, node_of

_SHRINK = 0.75  # the factor on both bounds at each try; a smaller change would drown in the chance of a new grid
_LEAST_SHARE = 0.03  # of the loss; clipping removes under a third of that, which is too little for a step to be kept
_FEW_STEPS = 8  # a range has outliers if nine tenths of its values lie within so many steps, which is 3 bits


@register
@dataclass(frozen=True)
class FisherClipping(Step):
    """Give each range the least squared error, with each value weighed by its Fisher information."""

    name, cost = "fisher_clipping", 1.5

    def why_not(self, sim: Simulation, loss: float) -> str | None:
        is_low_bit = any(layer.weight_point.format.bits <= LOW_BITS for layer in sim.layers.values())
        if not (sim.context.policy.is_large and is_low_bit and (slots := tunable(sim))):
            return None
        share = sim.loss(sim.quantizing({sim.points[slot].name for slot in slots})) / (loss or 1)
        return f"the ranges cause only {share:.1%} of the error" if share < _LEAST_SHARE else None

    def apply(self, bench: Workbench) -> str | None:
        sim = bench.simulation
        ties = {tie.name: tie for tie in tunable(sim).values()}

        def weighed() -> Choices:
            chosen, ranges = {}, bench.encodings.ranges
            for name, counts in _weighted_histograms(sim).items():
                plain = ranges.pooled(ties[name]).counts
                if plain is not None and counts.sum() > 0 and counts.isfinite().all():
                    # Gradients see only small errors, and clipping makes large ones.
                    mixed = torch.lerp(counts * (plain.sum() / counts.sum()), plain.double(), SAFEGUARD)
                    chosen[name] = ranges.least_error(ties[name], mixed)
            return chosen

        if not ties:
            return None
        bench.decide("ranges", weighed)
        return f"{len(ties)} ranges"


@register
@dataclass(frozen=True)
class Lapq(Step):
    """Loss-aware clipping: narrow the ranges whose rounding costs most, for as long as the model's loss falls.

    It searches one range at a time, where LAPQ moves all of them together by Powell's method.
    """

    name, cost, max_loss_ratio = "lapq", 2.5, CLEAR_GAIN

    def why_not(self, sim: Simulation, loss: float) -> str | None:
        is_cheap_and_promising = not sim.context.policy.is_large and FisherClipping.name in sim.state.steps
        return None if is_cheap_and_promising or _has_outliers(sim) else "no range is stretched by outliers"

    def apply(self, bench: Workbench) -> str | None:
        sim = bench.simulation
        narrowed = bench.decide("ranges", lambda: _Search(sim).narrowed()) if tunable(sim) else {}
        return f"{len(narrowed)} ranges narrowed" if narrowed else None


def tunable(sim: Simulation) -> dict[Slot, Tie]:
    """Return the ties, by slot, whose range may clip and for which the user has named no other method."""
    blueprint, ranges = sim.plan.blueprint, sim.encodings.ranges
    ties = {slot: blueprint.ties[point.tie] for slot, point in sim.points.items() if isinstance(point, Activation)}
    return {
        slot: tie
        for slot, tie in ties.items()
        if tie.needs_histogram and tie.method.method == LEAST_ERROR and not any(ranges.pooled(tie).beyond)
        if not any(source.is_constant for source in blueprint.sources(tie))
    }


def _has_outliers(sim: Simulation) -> bool:
    """Tell whether some tunable range leaves nine tenths of its values only a few steps."""
    ranges = sim.encodings.ranges
    for tie in tunable(sim).values():
        if (counts := ranges.pooled(tie).counts) is not None:
            low, high = histogram.percentile_range(histogram.without_zeros(counts), *ranges.extremes(tie), 90)
            if 0 < high - low < _FEW_STEPS * float(sim.encodings[tie.name].scale):
                return True
    return False


def _weighted_histograms(sim: Simulation) -> dict[str, Tensor]:
    """Return a Fisher-weighted histogram for each tunable range, by the name of its tie."""
    ties = tunable(sim)

    def measure() -> dict[str, Tensor]:
        sums = dict[str, Tensor]()
        for slot, counts in fisher.mean_over_samples(
            sim, ties, lambda _, x, w: histogram.count(x, w), LARGE_SHARE
        ).items():
            sums[ties[slot].name] = counts.double() + sums.get(ties[slot].name, 0)
        return sums

    return sim.floats.cached((histogram, frozenset(ties)), measure)


class _Search:
    """A greedy search for narrower ranges. It caches samples part of the way through the quantized graph."""

    def __init__(self, sim: Simulation) -> None:
        self._sim, self._encodings = sim, sim.encodings
        self._objective = sim.objective_on(samples := sim.context.fit_subset(MEDIUM_SHARE))
        self._indices = {id(sample): index for index, sample in enumerate(samples)}
        self._stream = Stream(sim, samples, lambda: self._hook({}))
        self._at = 0

    def narrowed(self) -> Choices:
        """Shrink each of the costliest ranges for as long as the loss falls, and return the new ranges."""
        sim, position = self._sim, self._sim.executor.position
        weights = _weighted_histograms(sim)
        costs = {name: float(counts.sum() * self._encodings[name].scale.square()) for name, counts in weights.items()}
        firsts: dict[str, int] = {}
        for slot, tie in tunable(sim).items():
            firsts[tie.name] = min(position[node_of(slot)], firsts.get(tie.name, len(position)))
        costliest = sorted(costs, key=lambda name: (costs[name], name), reverse=True)[:SHORTLIST]
        chosen, least = dict[str, Range](), self._loss({})
        for name in sim.context.progress.track(sorted(costliest, key=firsts.__getitem__)):
            self._at = min(firsts[name], position[sim.head[0].node if sim.head else sim.executor.output])
            while True:
                low, high = self._encodings[name].bounds
                if not (loss := self._loss(trial := {name: (low * _SHRINK, high * _SHRINK)})) < least * GAIN:
                    break
                chosen, least = chosen | trial, loss
                self._encodings = self._encodings.choosing({**self._encodings.choices, **trial})
        return chosen

    def _hook(self, trial: Choices) -> FakeQuantizer:
        encodings = self._encodings.choosing({**self._encodings.choices, **trial}) if trial else self._encodings
        return FakeQuantizer(self._sim.points, encodings, self._sim.executor.weights)

    def _loss(self, trial: Choices) -> float:
        judged = functools.partial(self._sim.judged, self._hook(trial), start=self._at)
        return self._objective.loss(
            lambda samples: judged([self._stream.at(self._indices[id(sample)], self._at) for sample in samples])
        )
