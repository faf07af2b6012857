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

# The program's RMS error may be this many times the graph's, or 4 dB more. In the benchmarks it is at most 1.5 dB more.
_MARGIN = 1.6
_SMALL_OUTPUT_MARGIN = 3.0  # for n values the margin grows by this over sqrt(n), since few measure noise poorly
_FEWEST_FLIPS = 4  # fewer wrong indices or flags may come from near-ties


def further_from_float(
    outline: Outline,
    calls: Sequence[Call],
    exact: Outputs,
    graph: Outputs,
    program: Outputs,
    draws: Iterable[Outputs],
    negligible: Sequence[float],
) -> Iterator[tuple[int, float, float]]:
    """Yield each output that is clearly worse in the program: its index, the program's SQNR and the graph's.

    The SQNRs are against the `exact` outputs. `draws` are runs of the graph with other roundings. On a few samples its
    noise varies by chance, so the noisiest run counts. They are made only while an output is in doubt. `negligible`
    holds the relative RMS error that each output may add.
    """

    def noises(got: Outputs) -> list[Noise]:
        return Comparison.of(outline, calls, exact, got, only_noise=True).noises()

    graph_noise, program_noise = noises(graph), noises(program)
    suspects = [
        index
        for index, noise in enumerate(program_noise)
        if noise.relative().value - graph_noise[index].relative().value
        > _floor(noise, exact[0][index], negligible[index])
        and _exceeds(noise, graph_noise[index])
    ]
    remaining = iter(draws)
    while suspects and (drawn := next(remaining, None)) is not None:
        other = noises(drawn)
        suspects = [index for index in suspects if _exceeds(program_noise[index], other[index])]
    for index in suspects:
        yield index, decibels(program_noise[index].relative().value), decibels(graph_noise[index].relative().value)


def _floor(noise: Noise, example: Tensor, negligible: float) -> float:
    if example.is_floating_point() or example.is_complex():
        return negligible**2
    return max((_FEWEST_FLIPS - 0.5) / max(noise.count, 1), negligible)


def _exceeds(noise: Noise, other: Noise) -> bool:
    margin = _MARGIN + _SMALL_OUTPUT_MARGIN / math.sqrt(max(noise.count, 1))
    return noise.relative().value > margin**2 * other.relative().value
