"""The signal-to-quantization-noise ratio (SQNR) of one tensor against another."""

import math

import torch
from torch import Tensor


def powers(reference: Tensor, other: Tensor) -> Tensor:
    """Return the sum of squares of `reference` and that of the difference. Both add up over batches."""
    reference = reference.detach().double()
    return torch.stack((reference.square().sum(), (reference - other.detach().double()).square().sum())).cpu()


def decibels(relative_noise: float) -> float:
    """Return the SQNR that belongs to a ratio of noise power to signal power."""
    return -10 * math.log10(relative_noise) if relative_noise else math.inf


def to_decibels(sums: Tensor) -> float:
    """Return the SQNR for the two sums that `powers` gives."""
    signal, noise = sums.tolist()
    if noise == 0:
        return math.inf
    return decibels(noise / signal) if signal > 0 and math.isfinite(noise) else -math.inf


def sqnr(reference: Tensor, other: Tensor) -> float:
    """Return the mean square of `reference` over that of the difference, in decibels. Equal tensors give infinity."""
    return to_decibels(powers(reference, other))
