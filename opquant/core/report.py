"""What a run of `quantize` did."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Step:
    """One algorithm's try. `before` and `after` are the outputs' SQNR in decibels, on batches held out from it.

    A step that was not `kept` has left no trace. `detail` says what it changed, or why it had nothing to do.
    """

    name: str
    kept: bool
    before: float
    after: float
    seconds: float
    detail: str

    @property
    def gain(self) -> float:
        """In decibels."""
        return 0.0 if self.after == self.before else self.after - self.before

    def __str__(self) -> str:
        verdict = "kept" if self.kept else "dropped" if self.gain else "idle"
        return f"{self.name:<16} {verdict:<8}{self.gain:+6.2f} dB {self.seconds:6.1f} s  {self.detail}"


@dataclass(frozen=True)
class Report:
    """The steps in the order in which they ran."""

    steps: Sequence[Step] = ()

    def __str__(self) -> str:
        return "\n".join(map(str, self.steps))
