"""Finding dead channels: those that rounding makes almost constant, and constant ones that stretch the range."""

from dataclasses import dataclass

import torch
from torch import Tensor

from opquant.engine.layers import as_rows

_FEWEST_ROWS = 16  # over fewer rows, a channel may be constant by chance
_FEWEST_STEPS = 2  # a channel whose values span fewer steps is rounded to a threshold at best
_QUIET = 1e-4  # a channel counts as constant if it varies by at most this share of its magnitude
_STRETCH = 4  # a constant channel stretches the range if it is this many times as large as all that vary


@dataclass
class Channels:
    """The extremes of each channel of one tensor in float, and the step to which it is rounded."""

    step: float = 0.0
    rows: int = 0
    extremes: Tensor | None = None

    def add(self, values: Tensor, axis: int, step: float) -> None:
        rows = as_rows(values, axis)
        extremes = torch.stack([-rows.amin(0), rows.amax(0)]).cpu()
        if self.extremes is None or self.extremes.shape == extremes.shape:
            self.extremes = extremes if self.extremes is None else torch.maximum(self.extremes, extremes)
            self.step, self.rows = step, self.rows + len(rows)

    @property
    def count(self) -> int:
        return 0 if self.extremes is None else self.extremes.shape[1]

    @property
    def lost(self) -> int:
        """The number of channels that vary in float, but by less than the grid can show."""
        if self.extremes is None or self.rows < _FEWEST_ROWS:
            return 0
        spans = self.extremes.sum(0)
        return int((~self._constant & (spans < _FEWEST_STEPS * self.step)).sum())

    @property
    def stretching(self) -> list[int]:
        """The indices of the channels that are constant in float already, and far larger than all that vary."""
        if self.extremes is None or self.rows < _FEWEST_ROWS or self._constant.all():
            return []
        reach = self.extremes.amax(0)
        return (self._constant & (reach > _STRETCH * reach[~self._constant].max())).nonzero().flatten().tolist()

    @property
    def _constant(self) -> Tensor:
        assert self.extremes is not None
        return self.extremes.sum(0) <= _QUIET * self.extremes.abs().amax(0)
