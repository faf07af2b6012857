"""The order in which calibration calls the methods of one program."""

import collections
import math
from collections.abc import Container, Mapping, Sequence
from typing import Any

from opquant.calibration.batches import MOST_UNCOUNTED
from opquant.core.errors import QuantizationError, suggest

Calls = Sequence[str] | Sequence[Sequence[str]]

_USAGE = 'calls is a list of method names, such as ["reset", "step", "step"], or a list of such lists.'


def checked(calls: Any, methods: Sequence[str]) -> list[list[str]]:
    """Return the user's `calls` as a list of sequences, or refuse them if they do not name just the `methods`."""
    if not isinstance(calls, list | tuple):
        raise QuantizationError(f"{_USAGE} It is a {type(calls).__name__} here.")
    sequences = [calls] if all(isinstance(name, str) for name in calls) else calls
    if not all(
        isinstance(sequence, list | tuple) and all(isinstance(name, str) for name in sequence) for sequence in sequences
    ):
        raise QuantizationError(_USAGE)
    named = {name for sequence in sequences for name in sequence}
    if unknown := sorted(named.difference(methods)):
        raise QuantizationError(f"calls names {unknown[0]!r}, which is no method. {suggest(unknown[0], methods)}")
    if missing := [name for name in methods if name not in named]:
        raise QuantizationError(f"calls never names {missing[0]!r}, so it cannot be calibrated. Add a call of it.")
    return [list(sequence) for sequence in sequences]


def repeated(sequences: list[list[str]], counts: Mapping[str, int]) -> list[list[str]]:
    """Repeat the `sequences` until each method has been called as often as `counts` says that it has batches."""
    made = collections.Counter(name for sequence in sequences for name in sequence)
    slowest = max(counts, key=lambda name: counts[name] / made[name])
    repeats = math.ceil(counts[slowest] / made[slowest])
    if repeats > 1 and repeats * max(made.values()) > MOST_UNCOUNTED:
        raise QuantizationError(
            f"To use the {counts[slowest]:,} batches of {slowest!r}, calls would be repeated {repeats:,} times, "
            f"which calls a method more than the limit of {MOST_UNCOUNTED:,} times. Pass fewer batches for it."
        )
    return sequences * repeats


def spread(counts: Mapping[str, int], starters: Container[str]) -> list[str]:
    """Return one call for each batch of each method, with the calls of the rarer methods spread evenly among the rest.

    A call of a rarer method opens its stretch of calls if the method stands before the most frequent one, or is among
    the `starters`, which set state without reading it. Otherwise it closes the stretch.
    """
    names, most = list(counts), max(counts.values())
    busiest = next(place for place, name in enumerate(names) if counts[name] == most)
    turns = []
    for place, (name, count) in enumerate(counts.items()):
        opens = place < busiest or (name in starters and count < most)
        for index in range(count):
            turn = index * most // count if opens else (index + 1) * most // count - 1
            turns.append((turn, not opens, place))
    return [names[place] for *_, place in sorted(turns)]
