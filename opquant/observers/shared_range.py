"""From the statistics of one or more tensors to the encoding that they share."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from opquant.core.formats import Encoding, Format
from opquant.core.scales import range_encoding
from opquant.observers import histogram
from opquant.observers.base import NotCalibrated, qscheme
from opquant.observers.masks import MASK_THRESHOLD, MaskPath
from opquant.observers.methods import LEAST_ERROR, Adjusted, Method, Percentile

if TYPE_CHECKING:
    from opquant.observers.activation import ActivationObserver

# Above this width any clipping costs more than it saves in rounding.
_WIDEST_CLIPPED = 8
_LARGEST = torch.finfo(torch.float16).max  # stands for an infinity that has no finite neighbour


class SharedRange:
    """One encoding for several tensors.

    With `fixed`, the data is only checked against that encoding. With `exact`, no observed value is clipped.
    """

    def __init__(
        self,
        format: Format,
        method: Method,
        *,
        fixed: Encoding | None = None,
        min_scale: float = 0.0,
        exact: bool = False,
    ) -> None:
        self.format = format
        self.adjusted = method if isinstance(method, Adjusted) else Adjusted(method)
        self.method = method = self.adjusted.method
        self.fixed = fixed
        self.min_scale = max(min_scale, self.adjusted.min_scale)
        self.exact = exact
        self.sources: list[ActivationObserver] = []
        self.floors: list[tuple[SharedRange, float]] = []  # the scale is at least theirs times the factor
        self.steps_of: SharedRange | None = None  # its scale is taken, if the values fit that
        self.tuned: tuple[float, float] | None = None  # the range that an algorithm chose
        self.pinned: Encoding | None = None  # the encoding that training ended with
        self.mask: MaskPath | None = None
        self.holds_fill = False  # then huge values count as infinite
        self.delegate = None
        if callable(method) and fixed is None:
            limits = {"quant_min": format.qmin, "quant_max": format.qmax}
            self.delegate = method(dtype=format.dtype, qscheme=qscheme(format), **limits)

    @property
    def needs_histogram(self) -> bool:
        clips = isinstance(self.method, Percentile) or (
            self.method == LEAST_ERROR and self.format.bits <= _WIDEST_CLIPPED and not self.exact
        )
        return clips and self.mask is None and self.fixed is None

    @property
    def limits(self) -> tuple[float, float]:
        """Values at or beyond these are left out of the range."""
        limit = MASK_THRESHOLD if self.holds_fill else math.inf
        return self.mask.limits if self.mask else (-limit, limit)

    def extremes(self) -> tuple[float, float]:
        """The lowest and highest finite value seen, masks aside."""
        for source in self.sources:
            if not source.is_calibrated:
                raise NotCalibrated(
                    f"The model is not calibrated: {source.place} has seen no data. "
                    "Run the prepared model on some batches before convert_pt2e."
                )
        low, high = min(float(s.low) for s in self.sources), max(float(s.high) for s in self.sources)
        return min(low, 0.0), max(high, 0.0)

    def choose(self) -> Encoding:
        if self.pinned is not None:
            return self.pinned
        own = self._unconstrained()
        floor = max((float(other._unconstrained().scale) * factor for other, factor in self.floors), default=0.0)
        if self.steps_of is not None:
            floor = max(floor, float(self.steps_of.choose().scale))
        return own if self.fixed is not None or floor <= own.scale else replace(own, scale=torch.tensor(floor))

    def _unconstrained(self) -> Encoding:
        extremes = self.extremes()
        if self.fixed is not None:
            return self.fixed
        encoding, format = self._observed(*extremes), self.format
        scale, zero_point = float(encoding.scale), encoding.zero_point
        if self.adjusted.centred and not format.symmetric:
            zero_point = (format.qmin + format.qmax + 1) // 2
            scale = max(map(abs, encoding.bounds)) / (format.qmax - zero_point)
        return Encoding(format, torch.tensor(max(scale, self.min_scale)), zero_point)

    def _observed(self, low: float, high: float) -> Encoding:
        below, above = torch.stack([source.beyond for source in self.sources]).any(0).tolist()
        if self.mask is not None:
            return range_encoding(self.format, *self.mask.widen(*self._ranged(low, high), below or above))
        constant = all(source.constant for source in self.sources)
        if below or above:
            # Far enough out that an exponential of the clipped values vanishes.
            depth = _LARGEST if constant and low == high else math.log(2**self.format.bits)
            return range_encoding(self.format, low - depth * below, high + depth * above)
        if constant:
            return range_encoding(self.format, low, high)
        if self.delegate is not None:
            scale, zero_point = self.delegate.calculate_qparams()
            return Encoding(
                self.format, scale.float().reshape(()).cpu(), 0 if self.format.symmetric else int(zero_point)
            )
        return range_encoding(self.format, *self._ranged(low, high))

    def _ranged(self, low: float, high: float) -> tuple[float, float]:
        if self.tuned is not None:
            return self.tuned
        counts = torch.stack([source.counts for source in self.sources]).sum(0) if self.needs_histogram else None
        if isinstance(self.method, Percentile) and counts is not None:
            return histogram.percentile_range(counts, low, high, self.method.percentile)
        if self.method != LEAST_ERROR:
            return low, high
        return self.least_error(counts)

    def least_error(self, counts: Tensor | None) -> tuple[float, float]:
        """The best range for a histogram of the observed values."""
        lowest = min(self.sources, key=lambda source: float(source.low))
        highest = max(self.sources, key=lambda source: float(source.high))
        total = sum(int(source.total) for source in self.sources)
        return histogram.least_error_range(
            counts, self.extremes(), (lowest.tails()[0], highest.tails()[1]), total, self.format
        )
