"""Finding the outputs in which a program is clearly further from the float model than its graph is."""

import math
from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor

from opquant.analysis.calls import Call
from opquant.analysis.compare import Comparison
from opquant.analysis.measures.values import Noise
from opquant.analysis.metrics import decibels
from opquant.analysis.outline import Outline

Outputs = Sequence[Sequence[Tensor]]  # of each call

_MARGIN = 1.6  # on the RMS error, which is 4 dB; the benchmarks' programs lie at most 1.5 dB below their graphs
_SMALL_OUTPUT_MARGIN = 3.0  # more, over the root of the number of values, since few say little about their noise
_FEWEST_FLIPS = 4  # among indices or flags; fewer may be near ties


def further_from_float(
    outline: Outline,
    calls: Sequence[Call],
    exact: Outputs,
    graph: Outputs,
    program: Outputs,
    draws: Iterable[Outputs],
    negligible: Sequence[float],
) -> Iterator[tuple[int, float, float]]:
    """Give the index of each such output, with the program's and the graph's SQNR against the `exact` outputs.

    On a few samples the graph's own noise varies by chance, so the noisiest of the `draws` counts as the graph's. They
    are made only while an output is in doubt. `negligible` holds the relative RMS error that each output may add.
    """

    def noises(got: Outputs) -> list[Noise]:
        return Comparison.of(outline, calls, exact, got, only_noise=True).noises()

    own, theirs = noises(graph), noises(program)
    suspects = [
        index
        for index, noise in enumerate(theirs)
        if noise.relative().value - own[index].relative().value > _floor(noise, exact[0][index], negligible[index])
        and _exceeds(noise, own[index])
    ]
    remaining = iter(draws)
    while suspects and (drawn := next(remaining, None)) is not None:
        other = noises(drawn)
        suspects = [index for index in suspects if _exceeds(theirs[index], other[index])]
    for index in suspects:
        yield index, decibels(theirs[index].relative().value), decibels(own[index].relative().value)


def _floor(noise: Noise, example: Tensor, negligible: float) -> float:
    if example.is_floating_point() or example.is_complex():
        return negligible**2
    return max((_FEWEST_FLIPS - 0.5) / max(noise.count, 1), negligible)


def _exceeds(noise: Noise, other: Noise) -> bool:
    margin = _MARGIN + _SMALL_OUTPUT_MARGIN / math.sqrt(max(noise.count, 1))
    return noise.relative().value > margin**2 * other.relative().value
