"""What a measure is given, and what it must do."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from opquant.report.data import Figure


class Pair(NamedTuple):
    """One sample of one output: what the float model gave, and what the other gave.

    `valid` marks the values to judge, which leaves out masks and padding. For a language model, `labels` holds the
    token that follows each position, or -1.
    """

    wanted: Tensor
    got: Tensor
    valid: Tensor
    labels: Tensor | None = None

    def rows(self, axis: int) -> "Pair":
        """Return matrices of the vectors along `axis`, without the vectors that hold nothing valid."""
        width = self.wanted.shape[axis] if self.wanted.dim() else 1
        wanted, got, valid = (torch.atleast_1d(x).movedim(axis, -1).reshape(-1, width) for x in self[:3])
        kept = valid.any(1)
        return Pair(wanted[kept], got[kept], valid[kept], None if self.labels is None else self.labels.flatten()[kept])

    def errors(self) -> Tensor:
        """Return the squared error of each valid value. It is infinite where the other model gave NaN."""
        squares = (self.got.double() - self.wanted).square_().nan_to_num_(torch.inf, torch.inf)
        return squares.where(self.valid, 0)

    def values(self) -> Tensor:
        """Return the float model's values, with zeros in the place of those that are not valid."""
        return self.wanted.double().where(self.valid, 0)


class Measure(Protocol):
    """Adds up what some figures need."""

    def add(self, pair: Pair) -> None:
        """Take one sample, which has at least one valid value."""

    def figures(self) -> Iterator[Figure]:
        """Yield the figures for all samples so far. A figure for which they hold too little is left out."""
