"""Settings that may mend a result: which to try, which to choose, and how to write them for the user to paste."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

import tomlkit

from opquant.core.schemes import Scheme
from opquant.engine.thresholds import USUAL_BITS, WIDE_BITS
from opquant.planning.target import Target
from opquant.report.data import Suggestion

NOTABLE = 1.0  # decibels by which a costlier setting must beat a cheaper one to be worth suggesting
_PROMOTE = 0.15  # as in the benchmarks

Trial = TypeVar("Trial")


class Width(NamedTuple):
    """The bits of a scheme, by which schemes sort from cheap to costly. The weights lead, since they decide the size.

    Float counts as infinitely many bits, and dynamic ranges count as one bit more than static ones.
    """

    weights: float
    activations: float

    @classmethod
    def of(cls, scheme: Scheme) -> "Width":
        return cls(scheme.weight_bits or math.inf, (scheme.activation_bits or math.inf) + scheme.dynamic)


def wider_schemes(target: Target, present: Scheme) -> list[Scheme]:
    """Return the target's other schemes whose weights and activations are no narrower than `present`, cheapest first.

    One of the same width is among them, since it may have finer scales.
    """
    least = Width.of(present)
    widths = {scheme: Width.of(scheme) for scheme in sorted(target.schemes, key=Width.of) if scheme != present}
    return [
        scheme
        for scheme, width in widths.items()
        if width.weights >= least.weights and width.activations >= least.activations
    ]


def best_trial(
    trials: Iterable[Trial], decibels: Callable[[Trial], float], is_enough: Callable[[Trial], bool]
) -> Trial | None:
    """Return the first of `trials` that is enough, or else the best. Those after it are not drawn.

    The trials come cheapest first, so a later one counts as better only by a `NOTABLE` margin.
    """
    best = None
    for trial in trials:
        if is_enough(trial):
            return trial
        if best is None or decibels(trial) > decibels(best) + NOTABLE:
            best = trial
    return best


def setting(name: str, value: str | float, reason: str = "") -> Suggestion:
    """Return the suggestion to set one argument of `quantize`."""
    return Suggestion(reason, f"{name}={value!r}", tomlkit.dumps({name: value}))


def override(module: str, scheme: str) -> Suggestion:
    """Return the suggestion to give one module another scheme."""
    return Suggestion("", f"overrides={ {module: scheme}!r}", tomlkit.dumps({"modules": {module: scheme}}))


def untried(
    target: Target, scheme: Scheme | None, effort: str, promote: float, spare_bits: float
) -> Iterator[Suggestion]:
    """Yield the settings that this run has not used and that usually gain accuracy, cheapest on the chip first."""
    if scheme is None or not scheme.weight_bits:
        return
    if effort != "high":
        more, what = ("default", "tunes ranges and rounding") if effort == "low" else ("high", "learns the rounding")
        yield setting("effort", more, f"it also {what}, which takes longer to quantize")
    can_widen = any(other.activation_bits == WIDE_BITS and other.weight_bits for other in target.schemes)
    if can_widen and (scheme.activation_bits or WIDE_BITS) < WIDE_BITS and not promote:
        yield setting("promote", _PROMOTE, "the most sensitive activations get 16 bits, which costs time on the chip")
    if effort != "low" and scheme.weight_bits + spare_bits + 1 < USUAL_BITS:
        yield setting(
            "spare_bits", spare_bits + 1, "the most sensitive weights get 8 bits, for one more bit per weight"
        )
