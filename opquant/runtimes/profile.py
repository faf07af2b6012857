"""The time that a program takes on this machine, as a whole and op by op."""

import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

_WARM_UPS = 2  # a runtime allocates and packs weights in its first call
_FEWEST_ROUNDS = 5  # the least whose median withstands two disturbed calls
_MOST_ROUNDS = 200  # more no longer move the median
_SECONDS = 1.0  # for each program, so that a profile costs much less than lowering


@dataclass(frozen=True)
class OpTime:
    """The median time of one op or delegate.

    `name` is the runtime's name for it, such as "cumsum" or "XNNPACK delegate: Softmax (NC, F32)". `module` is the
    part of the user's model that it computes, if that is known. `kernel` says what runs it, as in "portable".
    """

    name: str
    milliseconds: float
    module: str = ""
    kernel: str = ""


@dataclass(frozen=True)
class Profile:
    """The median time of one call on one thread of `cpu`, and that of each op or delegate, in the order of running."""

    milliseconds: float
    ops: tuple[OpTime, ...]
    cpu: str


def cpu_name() -> str:
    """Return the name of this machine's processor."""
    return str(torch.cpu.get_capabilities()["cpu_name"])


def in_turns(calls: Sequence[Callable[[], object]], seconds: float = _SECONDS) -> list[float]:
    """Return the median milliseconds of CPU time of each call, from rounds of about so many `seconds` for each.

    The calls take turns, so that they meet the same load.
    """
    for call in [*calls] * _WARM_UPS:
        call()
    rounds: list[list[float]] = []
    while len(rounds) < _FEWEST_ROUNDS or (len(rounds) < _MOST_ROUNDS and sum(map(min, rounds)) < seconds):
        rounds.append([_seconds(call) for call in calls])
    return [1000 * statistics.median(times) for times in zip(*rounds, strict=True)]


def _seconds(call: Callable[[], object]) -> float:
    clock = time.perf_counter if sys.platform == "win32" else time.process_time  # Windows counts that in 16 ms steps
    started = clock()
    call()
    return clock() - started
