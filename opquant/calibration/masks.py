"""Masks: huge values that stand for an infinity. They are left out of a range, and saturate just beyond it.

A softmax ignores any score far enough below its row's maximum. So its input saturates just under the lowest maximum
that calibration saw, and the tensors before it hold a mask only as deep as it takes to get there. Before any other
reader, a mask lands a little beyond the other values.
"""

import math
from dataclasses import dataclass

from torch import Tensor

# Models mask with -1e4 or less. Half of that leaves room for the score that the mask is added to.
MASK_THRESHOLD = 5e3
MASK_GAP = 8  # a mask is this many times larger than all other values; keeping a closer one costs 3 bits at most
_SPREAD = 4  # masks may differ by this factor, since a few can add up; numbers that are merely large vary far more
_SURELY_INFINITE = 1e30


@dataclass(frozen=True)
class Peaks:
    """Statistics of the rows that a softmax has read.

    `lowest_peak` is the lowest maximum of a row, `width` the greatest length of one, and `saw_empty_row` says whether
    one was masked entirely.
    """

    lowest_peak: float = math.inf
    saw_empty_row: bool = False
    width: int = 1

    @classmethod
    def of(cls, scores: Tensor, dim: int) -> "Peaks":
        if not scores.numel():
            return cls()
        peaks = scores.amax(dim)
        empty = peaks <= -MASK_THRESHOLD
        return cls(float(peaks.masked_fill(empty, math.inf).min()), bool(empty.any()), scores.numel() // peaks.numel())

    def __add__(self, other: "Peaks") -> "Peaks":
        lowest, width = min(self.lowest_peak, other.lowest_peak), max(self.width, other.width)
        return Peaks(lowest, self.saw_empty_row or other.saw_empty_row, width)

    def floor(self, bits: int) -> float:
        """Return the score at which a whole row of masked entries weighs less than the output's step size."""
        return min(self.lowest_peak, MASK_THRESHOLD) - math.log(self.width * 2**bits)


@dataclass(frozen=True)
class Softmax:
    """A quantized softmax: its axis, the bits of its input, and the ties that lead to it.

    `upstream` holds each of those ties with the factor by which its values are multiplied on the way.
    """

    dim: int
    bits: int
    upstream: tuple[tuple[str, float], ...]


@dataclass(frozen=True)
class MaskPath:
    """The path from a tie to the softmaxes that are its only final readers.

    - `softmaxes` names them, each with the factor by which the tie's values are multiplied on the way.
    - `is_input` says that they read the tie directly.
    - `carries_mask` says that a mask constant flows into the tie, whether or not calibration saw that.
    - `entries` are the ties from which its values enter the path. One that was always zero is taken for a mask that had
      nothing to hide.
    - With a `gate`, the tie is a huge `constant` that is multiplied by the tie `gate`, which must hold flags.
    - `is_added_to` says that a sum lies on the way. Without one, a score below the softmaxes' floors stays below them.
    """

    softmaxes: tuple[tuple[str, float], ...]
    is_input: bool
    carries_mask: bool
    entries: tuple[str, ...]
    gate: str | None = None
    constant: float = 0.0
    is_added_to: bool = True

    @property
    def sign(self) -> float:
        """The sign that a mask has in this tie."""
        return math.copysign(1, self.constant if self.gate else -self.softmaxes[0][1])

    @property
    def limits(self) -> tuple[float, float]:
        limit = MASK_THRESHOLD / max(min(abs(gain) for _, gain in self.softmaxes), 1)
        return (-limit, math.inf) if self.sign < 0 else (-math.inf, limit)

    def holds_in(self, values: Tensor, beyond: Tensor) -> bool:
        """Tell whether the values `beyond` the limits are masks, which they always are on the way to a softmax."""
        return True


@dataclass(frozen=True)
class Fill:
    """A description of the masks in a tie that is not only on the way to softmaxes.

    `sides` says where they may lie: -1 for low and 1 for high. `is_literal` says that the model writes a huge number
    into the tie, as `masked_fill` does. Otherwise only the values can tell a mask from a large number. `onward` holds
    the next ties, each with the factor on the way and whether a sum lies on that way.
    """

    sides: frozenset[int]
    is_literal: bool
    onward: tuple[tuple[str, float, bool], ...]

    @property
    def limits(self) -> tuple[float, float]:
        return (-MASK_THRESHOLD if -1 in self.sides else -math.inf, MASK_THRESHOLD if 1 in self.sides else math.inf)

    def holds_in(self, values: Tensor, beyond: Tensor) -> bool:
        """Tell whether the values that are `beyond` the limits stand apart from the others, as masks do."""
        least, most = map(float, values[beyond].abs().aminmax())
        if beyond.all():
            return self.is_literal or least >= _SURELY_INFINITE
        are_alike = self.is_literal or most <= _SPREAD * least or most >= _SURELY_INFINITE
        return are_alike and least >= MASK_GAP * float(values[~beyond].abs().max())
