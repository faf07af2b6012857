"""Finite ranges for attention masks.

A softmax ignores any score far enough below its row's maximum. So its input saturates just under the lowest
maximum that calibration saw, and the tensors before it hold a mask only as deep as it takes to get there.
Quantizing then turns infinite and huge values into these finite ones.
"""

import math
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor, nn

# Models mask with -1e4 or less. Half of that leaves room for the score that the mask is added to.
MASK_THRESHOLD = 5e3


class Observed(Protocol):
    def extremes(self) -> tuple[float, float]: ...


class SoftmaxInput(nn.Module):
    """Tracks the lowest row maximum of a softmax's input."""

    lowest_peak: Tensor
    width: Tensor
    saw_empty_row: Tensor

    def __init__(self, dim: int, bits: int, device: torch.device) -> None:
        super().__init__()
        self.dim = dim
        self.bits = bits
        self.upstream: list[tuple[Observed, float]] = []
        self.register_buffer("lowest_peak", torch.tensor(math.inf, device=device))
        self.register_buffer("saw_empty_row", torch.tensor(False, device=device))
        self.register_buffer("width", torch.tensor(1, device=device))

    def forward(self, scores: Tensor) -> None:
        if scores.numel():
            peaks = scores.amax(self.dim)
            empty = peaks <= -MASK_THRESHOLD
            self.saw_empty_row |= empty.any()
            self.lowest_peak.clamp_(max=peaks.masked_fill(empty, math.inf).min())
            self.width.clamp_(min=scores.numel() // peaks.numel())

    def floor(self) -> float:
        """The score at which a whole row of masked entries weighs less than one step of the output."""
        return min(float(self.lowest_peak), MASK_THRESHOLD) - math.log(int(self.width) * 2**self.bits)

    def depth(self) -> float:
        """How far down a mask must move any score, with as much again to spare."""
        highest = max(bound * gain for tensor, gain in self.upstream for bound in tensor.extremes())
        return 2 * (highest - min(self.floor(), 0.0))


@dataclass
class MaskPath:
    """How a tensor reaches softmaxes, and nothing else: each with the factor that it picks up on the way.

    `is_input`: the softmaxes read it directly. `carries_mask`: a mask constant flows into it, whether or not
    calibration saw that. `gate`: it is a huge constant times this tensor, which must hold flags.
    """

    softmaxes: list[tuple[SoftmaxInput, float]] = field(default_factory=list)
    is_input: bool = False
    carries_mask: bool = False
    gate: Observed | None = None
    constant: float = 0.0

    @property
    def _sign(self) -> float:
        return math.copysign(1, self.constant if self.gate else -self.softmaxes[0][1])

    @property
    def limits(self) -> tuple[float, float]:
        """Values at or beyond these are masks."""
        limit = MASK_THRESHOLD / min(abs(gain) for _, gain in self.softmaxes)
        limit = min(limit, MASK_THRESHOLD)
        return (-limit, math.inf) if self._sign < 0 else (-math.inf, limit)

    def widen(self, low: float, high: float, saw_mask: bool) -> tuple[float, float]:
        """The range for a tensor whose other values lie in [low, high]."""
        if self.gate is not None and not set(self.gate.extremes()) <= {-1.0, 0.0, 1.0}:
            return self.constant, self.constant
        masked = saw_mask or self.carries_mask
        if self.is_input:
            floor = min(softmax.floor() for softmax, _ in self.softmaxes)
            return (floor if masked else max(low, floor)), high
        depth = masked * max(softmax.depth() / abs(gain) for softmax, gain in self.softmaxes)
        return (low - depth, high) if self._sign < 0 else (low, high + depth)
