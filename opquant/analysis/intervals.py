"""Estimates with confidence intervals.

Each figure of the verdict is a ratio of two sums over samples, such as noise over signal. The values within one sample
are not independent, so an interval comes from how the ratio varies between samples.
"""

import math
import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_MISSED = 0.05  # the chance that an interval misses the true value
_MOST_GROUPS = 64  # more would narrow an interval by less than 2%
_FEWEST_GROUPS = 8  # as many as a verdict needs samples
_MOST_NUMBERS = 2**22  # in all groups together, which is 32 MiB
_WIDEST = 50.0  # the logarithm of a factor that stands for "unbounded"


class Estimate(NamedTuple):
    """A value and its 95% confidence interval. One sample gives no interval, so its ends are as far as can be."""

    value: float
    low: float
    high: float

    def map(self, function: Callable[[float], float]) -> "Estimate":
        """Return the estimate of a monotonic function of this value."""
        return Estimate(function(self.value), *sorted(map(function, (self.low, self.high))))


class Sums:
    """Collects one tensor of sums per sample. Past a limit, samples share groups, so that the memory stays bounded."""

    def __init__(self) -> None:
        self._groups: list[Tensor] = []
        self._added = 0

    def __bool__(self) -> bool:
        return bool(self._groups)

    def add(self, *parts: Tensor | float) -> None:
        """Add one sample. Its parts have one shape, which is the same for every sample."""
        sums = torch.stack([torch.as_tensor(part, dtype=torch.float64, device="cpu") for part in parts])
        if len(self._groups) < max(min(_MOST_NUMBERS // sums.numel(), _MOST_GROUPS), _FEWEST_GROUPS):
            self._groups.append(sums)
        else:
            self._groups[self._added % len(self._groups)] += sums
        self._added += 1

    def parts(self) -> tuple[Tensor, ...]:
        """Return each part that `add` took, with the groups along a new first axis."""
        return torch.stack(self._groups).unbind(1)


def normal_quantile(choices: float = 1) -> float:
    """Return how many standard errors an interval spans on each side, for the worst of so many `choices`."""
    return statistics.NormalDist().inv_cdf(1 - _MISSED / 2 / choices)


def mean(totals: Tensor, counts: Tensor) -> Estimate:
    """Estimate `totals.sum() / counts.sum()`, which may have either sign. Both hold one entry per group."""
    value, error = _ratio(totals, counts)
    if not math.isfinite(value):
        return Estimate(value, value, value)
    reach = error * _student_quantile(counts)
    return Estimate(value, value - reach, value + reach)


def error_ratio(errors: Tensor, sizes: Tensor) -> Estimate:
    """Estimate a ratio of sums that is never negative. Its interval is symmetric on a logarithmic scale."""
    value, _, high = mean(errors, sizes)
    if value <= 0 or math.isinf(value):
        return Estimate(max(value, 0.0), max(value, 0.0), max(value, 0.0))
    spread = high / value - 1
    return Estimate(value, 0.0, math.inf) if spread > _WIDEST else spread_by(value, spread)


def spread_by(value: float, logarithm: float) -> Estimate:
    """Return `value` with an interval that reaches a factor of `exp(logarithm)` to each side."""
    return Estimate(value, value * math.exp(-logarithm), value * math.exp(logarithm))


def proportion(hits: Tensor, trials: Tensor, *, choices: int = 1, most_per_group: float = math.inf) -> Estimate:
    """Estimate a share by Wilson's interval, as the worst of so many `choices`.

    Trials count for less where whole samples tend to hit or miss together, and a group's for `most_per_group` at most.
    """
    share, error = _ratio(hits, trials)
    count, z = float(trials.clamp_max(most_per_group).sum()), normal_quantile(choices)
    if 0 < error < math.inf:
        count = min(count, share * (1 - share) / error**2)
    centre = (share + z**2 / (2 * count)) / (1 + z**2 / count)
    reach = z * math.sqrt(share * (1 - share) / count + (z / (2 * count)) ** 2) / (1 + z**2 / count)
    return Estimate(share, min(max(centre - reach, 0.0), share), max(min(centre + reach, 1.0), share))


def _ratio(numerators: Tensor, denominators: Tensor) -> tuple[float, float]:
    """Return the ratio of the sums, and its standard error by the delta method."""
    above, below, groups = float(numerators.sum()), float(denominators.sum()), len(denominators)
    if math.isnan(above) or math.isinf(above) or not below:
        return (math.inf if above else 0.0), 0.0
    if groups < 2:
        return above / below, math.inf
    residuals = numerators - above / below * denominators
    return above / below, math.sqrt(float(residuals.square().sum()) * groups / (groups - 1)) / below


def _student_quantile(groups: Tensor) -> float:
    """Approximate Student's quantile by the first terms of its Cornish-Fisher expansion."""
    z, freedom = normal_quantile(), max(len(groups) - 1, 1)
    return z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
