"""Measures of error."""

import math

from torch import Tensor


def sqnr(reference: Tensor, other: Tensor) -> float:
    """The power of `reference` over that of the difference, in decibels. Equal tensors give infinity."""
    signal = float(reference.detach().double().square().sum())
    noise = float((reference.detach().double() - other.detach().double()).square().sum())
    if noise == 0:
        return math.inf
    return 10 * math.log10(signal / noise) if signal > 0 and math.isfinite(noise) else -math.inf
