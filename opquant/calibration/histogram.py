"""A histogram with fixed logarithmic bins, and the ranges that can be read from it."""

import torch
from torch import Tensor

from opquant.core.formats import Format

# A bin is the top bits of a float32: sign, exponent and five bits of mantissa, so it is at most 3% wide.
# Bins never move, which makes the counts independent of the order of the batches.
_DROPPED_BITS = 18
BINS = 2 ** (32 - _DROPPED_BITS)
_HALF = BINS // 2
_STEPS = 64  # candidate bounds between zero and an extreme; as many again lie beyond it


def memory_order(values: Tensor) -> list[int]:
    """Return the axes in their order in memory. After that permutation, a reduction need not copy the values."""
    return sorted(range(values.dim()), key=values.stride, reverse=True)


def count(values: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return how many of `values` fall into each bin, or the sum of their `weights` in each bin."""
    in_memory = memory_order(values)
    bins = (values.float().permute(in_memory).view(torch.int32) >> _DROPPED_BITS).bitwise_and_(BINS - 1).flatten()
    if weights is None:
        return torch.bincount(bins, minlength=BINS)
    # On a GPU, the weights would add up in another order each time.
    return torch.bincount(bins.cpu(), weights.permute(in_memory).flatten().cpu(), minlength=BINS)


def without_zeros(counts: Tensor) -> Tensor:
    """Return `counts` with the bins of zero emptied, since any encoding holds a zero exactly."""
    return counts.index_fill(0, torch.tensor([0, _HALF]), 0)


def _side(counts: Tensor, extreme: float) -> tuple[Tensor, Tensor]:
    """Return the outer edges and counts of one sign's occupied bins, nearest to zero first, without the zeros."""
    bins = counts[1:].nonzero().flatten() + 1
    edges = ((bins + 1) << _DROPPED_BITS).int().view(torch.float32).double()
    finite = edges.isfinite()
    return edges[finite].clamp_max(abs(extreme)), counts[bins][finite].double()


def _sides(counts: Tensor, low: float, high: float) -> list[tuple[Tensor, Tensor]]:
    """Return `_side` of the negative values, then of the positive ones."""
    counts = counts.cpu()
    return [_side(counts[_HALF:], min(low, 0)), _side(counts[:_HALF], max(high, 0))]


def least_error_range(
    counts: Tensor | None, extremes: tuple[float, float], tails: tuple[float, float], total: int, format: Format
) -> tuple[float, float]:
    """Return the range with the least expected squared error from clipping and rounding `total` new values.

    New data is taken to be like the old, plus one value on each side that exceeds the extreme by an exponential
    amount with the mean in `tails`. Without `counts`, nothing that was seen is clipped.
    """
    low, high = extremes
    reach = (max(-low, high),) * 2 if format.symmetric else (-low, high)
    shares = torch.arange(1 if counts is not None else _STEPS, 2 * _STEPS + 1, dtype=torch.float64) / _STEPS
    bounds = [shares * extreme for extreme in reach]
    clipping = []
    for bound, extreme, tail in zip(bounds, (-low, high), tails, strict=True):
        short = (extreme - bound).clamp_min(0)
        spare = torch.exp((extreme - bound).clamp_max(0) / tail) if tail else 0
        clipping.append(2 * tail * (tail * spare + short) + (short.square() if tail else 0))
    if counts is not None:
        sides = _sides(counts, low, high)
        total = int(sum(weights.sum() for _, weights in sides))  # a zero is never rounded
        for side, (edges, weights) in enumerate(sides):
            clipping[side] += (edges - bounds[side][:, None]).clamp_min(0).square() @ weights
    step = (bounds[0][:, None] + bounds[1]) / (format.qmax - format.qmin)
    error = clipping[0][:, None] + clipping[1] + total * step.square() / 12
    below, above = (
        [int(error.diagonal().argmin())] * 2 if format.symmetric else divmod(int(error.argmin()), len(shares))
    )
    return -float(bounds[0][below]), float(bounds[1][above])


def percentile_range(counts: Tensor, low: float, high: float, percentile: float) -> tuple[float, float]:
    """Return the range that leaves out at most `100 - percentile` percent of the values on each side."""
    spare = float(counts.sum()) * (100 - percentile) / 100

    def bound(edges: Tensor, weights: Tensor) -> float:
        kept = edges[weights.flip(0).cumsum(0).flip(0) > spare]
        return float(kept[-1]) if len(kept) else 0.0

    below, above = (bound(*side) for side in _sides(counts, low, high))
    return -below, above


def linear(counts: Tensor, low: float, high: float, bins: int) -> tuple[int, ...]:
    """Return the counts regrouped into `bins` bins of equal width from `low` to `high`."""
    middles = ((torch.arange(BINS) << _DROPPED_BITS) + 2 ** (_DROPPED_BITS - 1)).int().view(torch.float32).double()
    inside = (middles >= low * 1.04) & (middles <= high * 1.04)
    places = ((middles[inside] - low) / (high - low or 1) * bins).long().clamp(0, bins - 1)
    return tuple(torch.zeros(bins, dtype=torch.int64).index_add_(0, places, counts[inside].long()).tolist())
