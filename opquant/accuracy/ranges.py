"""Activation ranges, chosen by the error that they cause in the model's outputs.

An outlier may be noise to clip or a signal to keep, and a tensor's own error cannot tell which.
"""

from collections import defaultdict

import torch
from torch import Tensor
from torch.fx import Node

from opquant.accuracy import sensitivity
from opquant.accuracy.simulation import Values
from opquant.accuracy.workbench import Workbench
from opquant.observers import histogram
from opquant.observers.activation import ActivationObserver
from opquant.observers.methods import LEAST_ERROR
from opquant.observers.shared_range import SharedRange
from opquant.quantizer.plan import Slot

_WEIGHED_ELEMENTS = 5e8
_UNWEIGHED_SHARE = 0.05  # gradients see only small errors, and clipping makes large ones
_SEARCHED_ELEMENTS = 1e8
_SEARCHED_RANGES = 14
_SHRINK = 0.75
_MOST_SHRINKS = 12
_FEW_STEPS = 8
_WORTHWHILE = 0.99


def weigh_ranges(bench: Workbench) -> str | None:
    """Give each range the least squared error, with each value weighed by its effect on the outputs."""
    ranges = tunable(bench)
    if not ranges:
        return None
    weighed = sensitivity.summed(bench, ranges, lambda _, x, weights: histogram.count(x, weights), _WEIGHED_ELEMENTS)
    for shared, counts in _by_range(ranges, weighed).items():
        plain = torch.stack([source.counts for source in shared.sources]).sum(0).double().cpu()
        if counts.sum() > 0 and counts.isfinite().all():
            shared.tuned = shared.least_error(
                torch.lerp(counts * (plain.sum() / counts.sum()), plain, _UNWEIGHED_SHARE)
            )
    bench.simulation.forget(bench.draft.observers.values())
    return f"{len(set(ranges.values()))} ranges"


def search_ranges(bench: Workbench) -> str | None:
    """Narrow the ranges whose rounding costs most, for as long as the quantized model's outputs gain from it."""
    ranges, simulation = tunable(bench), bench.simulation
    if not ranges:
        return None
    weights = _by_range(ranges, sensitivity.summed(bench, ranges, lambda _, x, each: each.sum(), _SEARCHED_ELEMENTS))
    costs = {shared: float(weight * shared.choose().scale.square()) for shared, weight in weights.items()}
    firsts: dict[SharedRange, int] = {}
    for slot, observer in simulation.points.items():
        if (shared := getattr(observer, "shared", None)) in costs:
            position = simulation.position[slot if isinstance(slot, Node) else slot[1]]
            firsts[shared] = min(position, firsts.get(shared, position))
    costliest = sorted(firsts, key=costs.__getitem__, reverse=True)[:_SEARCHED_RANGES]

    search = _Search(bench)
    narrowed = 0
    for shared in bench.progress(sorted(costliest, key=firsts.__getitem__), "Searching ranges", unit="range"):
        search.advance(firsts[shared])
        narrowed += search.narrow(shared)
    return f"{narrowed} ranges narrowed" if narrowed else None


def has_outliers(bench: Workbench) -> bool:
    """Whether some range leaves nine tenths of its values only a few steps."""
    for shared in dict.fromkeys(tunable(bench).values()):
        counts = torch.stack([source.counts for source in shared.sources]).sum(0)
        counts[0] = 0  # zeros need no steps
        low, high = histogram.percentile_range(counts, *shared.extremes(), 90)
        if 0 < high - low < _FEW_STEPS * float(shared.choose().scale):
            return True
    return False


class _Search:
    """Some samples part of the way through the quantized graph, and the least error that they have ended in."""

    def __init__(self, bench: Workbench) -> None:
        samples = bench.affordable(_SEARCHED_ELEMENTS)
        self._simulation, self._judged = bench.simulation, bench.judged
        self._furthest = bench.simulation.position[bench.head[0].node if bench.head else bench.simulation.output]
        self._reference = bench.reference_on(samples)
        self._values: dict[int, Values] = {index: each for index, each in enumerate(samples) if bench.team.owns(index)}
        self._at = 0
        self._least = self._error()

    def advance(self, position: int) -> None:
        position = min(position, self._furthest)
        for index, values in self._values.items():
            self._values[index] = self._simulation.run(values, self._simulation.quantized, self._at, position)
        self._at = position

    def narrow(self, shared: SharedRange) -> bool:
        before = self._least
        for _ in range(_MOST_SHRINKS):
            best, (low, high) = shared.tuned, shared.choose().bounds
            self._set(shared, (low * _SHRINK, high * _SHRINK))
            if (error := self._error()) >= self._least * _WORTHWHILE:
                self._set(shared, best)
                break
            self._least = error
        return self._least < before

    def _set(self, shared: SharedRange, bounds: tuple[float, float] | None) -> None:
        shared.tuned = bounds
        self._simulation.forget(shared.sources)

    def _error(self) -> float:
        return self._reference.error(lambda i: self._judged(self._values[i], self._simulation.quantized, self._at))


def tunable(bench: Workbench) -> dict[Slot, SharedRange]:
    """The observed slots whose range may clip, and for which the user has named no other method."""
    observers = {slot: each for slot, each in bench.simulation.points.items() if isinstance(each, ActivationObserver)}
    return {
        slot: observer.shared
        for slot, observer in observers.items()
        if observer.shared.needs_histogram and observer.shared.method == LEAST_ERROR
        if not any(source.constant or source.beyond.any() for source in observer.shared.sources)
    }


def _by_range(ranges: dict[Slot, SharedRange], found: dict[Slot, Tensor]) -> dict[SharedRange, Tensor]:
    sums: dict[SharedRange, Tensor] = defaultdict(lambda: torch.zeros(()))
    for slot, each in found.items():
        sums[ranges[slot]] = sums[ranges[slot]] + each.double()
    return sums
