"""Measures of error."""

import math

import torch
from torch import Tensor


def powers(reference: Tensor, other: Tensor) -> Tensor:
    """That of `reference` and that of the difference, as sums that add up over batches."""
    reference = reference.detach().double()
    return torch.stack((reference.square().sum(), (reference - other.detach().double()).square().sum())).cpu()


def to_decibels(sums: Tensor) -> float:
    signal, noise = sums.tolist()
    if noise == 0:
        return math.inf
    return 10 * math.log10(signal / noise) if signal > 0 and math.isfinite(noise) else -math.inf


def sqnr(reference: Tensor, other: Tensor) -> float:
    """The power of `reference` over that of the difference, in decibels. Equal tensors give infinity."""
    return to_decibels(powers(reference, other))
