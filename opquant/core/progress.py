"""One display of a whole run's progress, on standard error."""

import sys
import time
from collections.abc import Iterable, Iterator, Sized
from typing import Self, TypeVar

from tqdm.auto import tqdm

Item = TypeVar("Item")

_SECONDS_PER_LINE = 20  # the least time between two lines, where there is no terminal
_FINISH = 2.0  # the cost of the final calibrating, converting and measuring
_BAR = "{desc:<18}{percentage:3.0f}% |{bar}| {elapsed}{postfix}"


class Progress:
    """A progress bar on a terminal, and elsewhere a plain line now and then. Costs are in passes over the data."""

    def __init__(self, shown: bool) -> None:
        self._shown, self._work = shown, 0.0
        self._name, self._cost, self._share, self._done = "", 0.0, 0.0, 0.0
        self._started, self._printed = time.monotonic(), -float("inf")
        self._bar: tqdm | None = None  # type: ignore[type-arg]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None

    def stage(self, name: str, cost: float) -> None:
        """Begin the next stage. If the last one tracked nothing, its cost is taken off the total work."""
        if self._share:
            self._done += self._cost
        else:
            self._work -= self._cost
        self._work = max(self._work, self._done + cost)
        self._name, self._cost, self._share = name, cost, 0.0

    def expect(self, cost: float) -> None:
        """Set the expected cost of all stages after the present one."""
        self._work = self._done + self._cost + cost + _FINISH

    def track(self, items: Iterable[Item], total: int | None = None, share: float = 1.0) -> Iterator[Item]:
        """Yield `items` and advance the display. They make up `share` of what is left of the stage."""
        total, start = len(items) if total is None and isinstance(items, Sized) else total, self._share
        self._show()
        for index, item in enumerate(items, 1):
            yield item
            self._share = start + (1 - start) * share * index / max(total or 2 * index, index)
            self._show()

    def _show(self) -> None:
        if not self._shown:
            return
        now, done = time.monotonic(), min((self._done + self._cost * self._share) / (self._work or 1), 1.0)
        left = f"about {tqdm.format_interval((now - self._started) * (1 - done) / done)} left" if done else "starting"
        if sys.stderr.isatty():
            self._bar = self._bar or tqdm(total=1.0, bar_format=_BAR, leave=False, miniters=0)
            self._bar.set_description_str(self._name, refresh=False)
            self._bar.set_postfix_str(left, refresh=False)
            self._bar.update(done - self._bar.n)
        elif now - self._printed >= _SECONDS_PER_LINE:
            self._printed = now
            print(f"opquant: {self._name}, {done:.0%} done, {left}", file=sys.stderr, flush=True)
