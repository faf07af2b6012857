"""The statistics that calibration collects. They are immutable, and add up over batches and over processes."""

import math
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from opquant.calibration import histogram
from opquant.calibration.blueprint import Activation, Blueprint, Point, Tie
from opquant.calibration.masks import Peaks
from opquant.core.errors import QuantizationError
from opquant.core.formats import Format, Granularity
from opquant.core.spill import note_read

Part = TypeVar("Part", "Statistics", Peaks)


@dataclass(frozen=True, eq=False)
class Statistics:
    """The statistics of one tensor over some batches.

    `extreme_sums` adds up each batch's lowest and highest value, and `total` counts the values. `beyond` says, for the
    low and the high side, whether a value was left out as infinite or as a mask.
    """

    low: float = math.inf
    high: float = -math.inf
    batches: int = 0
    total: int = 0
    extreme_sums: tuple[float, float] = (0.0, 0.0)
    beyond: tuple[bool, bool] = (False, False)
    counts: Tensor | None = None  # see `histogram`

    def __add__(self, other: "Statistics") -> "Statistics":
        counts = [part.counts for part in (self, other) if part.counts is not None]
        return Statistics(
            min(self.low, other.low),
            max(self.high, other.high),
            self.batches + other.batches,
            self.total + other.total,
            (self.extreme_sums[0] + other.extreme_sums[0], self.extreme_sums[1] + other.extreme_sums[1]),
            (self.beyond[0] or other.beyond[0], self.beyond[1] or other.beyond[1]),
            counts[0] + counts[1] if len(counts) == 2 else next(iter(counts), None),
        )

    @property
    def span(self) -> float:
        return max(self.high, 0.0) - min(self.low, 0.0)

    def tails(self) -> tuple[float, float]:
        """Return by how much new data tends to go beyond the lowest and the highest value seen.

        With an exponential tail, the largest of n batch maxima lies ln(n) such amounts above their mean.
        """
        if self.batches < 2:
            return 0.0, 0.0
        usual_low, usual_high = (total / self.batches for total in self.extreme_sums)
        below, above = (
            max(gap, 0.0) / math.log(self.batches) for gap in (usual_low - self.low, self.high - usual_high)
        )
        return below, above

    def faded(self, batches: int) -> "Statistics":
        """Return these statistics with the weight of `batches` batches at most.

        The extremes move toward the mean extremes of a batch in proportion.
        """
        if self.batches <= batches:
            return self
        share, (low_sum, high_sum) = batches / self.batches, self.extreme_sums
        return replace(
            self,
            low=self.low * share + (1 - share) * low_sum / self.batches,
            high=self.high * share + (1 - share) * high_sum / self.batches,
            batches=batches,
            total=int(self.total * share),
            extreme_sums=(low_sum * share, high_sum * share),
            counts=None if self.counts is None else (self.counts * share).long(),
        )


@dataclass(frozen=True, eq=False)
class Calibration:
    """All statistics of one graph.

    `tensors` has the keys of `Blueprint.watched`, and `peaks` the names of softmaxes. `foreign` holds, by tie, the
    scale and zero point that a torchao-style observer has calculated.
    """

    tensors: Mapping[str, Statistics] = field(default_factory=dict)
    peaks: Mapping[str, Peaks] = field(default_factory=dict)
    foreign: Mapping[str, tuple[float, int]] = field(default_factory=dict)

    def __add__(self, other: "Calibration") -> "Calibration":
        if self.foreign.keys() & other.foreign.keys():
            raise QuantizationError(
                "A torchao observer's statistics cannot be joined across processes. "
                "Use one of opquant's observers, or pass distributed=False."
            )
        foreign = {**self.foreign, **other.foreign}
        return Calibration(_added(self.tensors, other.tensors), _added(self.peaks, other.peaks), foreign)

    def only(self, keys: Container[str], softmaxes: Container[str]) -> "Calibration":
        """Return the statistics of these tensors and softmaxes, without the results of torchao-style observers."""
        tensors = {key: seen for key, seen in self.tensors.items() if key in keys}
        return Calibration(tensors, {name: peaks for name, peaks in self.peaks.items() if name in softmaxes})

    def __or__(self, other: "Calibration") -> "Calibration":
        """Return a calibration in which the entries of `other` replace those with the same keys."""
        return Calibration(*({**own, **added} for own, added in zip(*map(_parts, (self, other)), strict=True)))


def _parts(calibration: Calibration) -> list[Mapping[str, Any]]:
    return [calibration.tensors, calibration.peaks, calibration.foreign]


def _added(first: Mapping[str, Part], second: Mapping[str, Part]) -> dict[str, Part]:
    return {**first, **{key: first[key] + part if key in first else part for key, part in second.items()}}


def observed(
    blueprint: Blueprint, point: Point, values: Tensor, foreign: Callable[[Tensor], Any] | None = None, count: int = 1
) -> Statistics:
    """Return the statistics of `values`, which hold `count` batches joined along the first axis.

    A `foreign` observer is called on the same values, with masks and infinities set to zero.
    """
    if not values.numel():
        return Statistics()
    low, high, sums = _extremes(values, count)
    if math.isnan(low) and isinstance(point, Activation):
        raise QuantizationError(f"NaN at {point.place}. {_advice(point)}")
    tie = blueprint.ties[point.tie] if isinstance(point, Activation) else None
    rule, beyond = tie and (tie.mask or tie.fill), (False, False)
    floor, ceiling = tie.limits if tie else (-math.inf, math.inf)
    if low <= floor or high >= ceiling:
        if not (rule and rule.holds_in(values, (values <= floor) | (values >= ceiling))):
            floor, ceiling = -math.inf, math.inf
        is_unexpected = low == floor == -math.inf or high == ceiling == math.inf
        if is_unexpected and isinstance(point, Activation) and point.is_input and not (tie and tie.mask):
            raise QuantizationError(f"An infinite value at {point.place}. {_advice(point)}")
        beyond = (low <= floor, high >= ceiling)
        values = values.masked_fill((values <= floor) | (values >= ceiling), 0)
        low, high, sums = _extremes(values, count)
    if foreign is not None:
        foreign(values)
    counts = histogram.count(values).cpu() if tie and tie.needs_histogram else None
    return Statistics(low, high, count, values.numel(), sums, beyond, counts)


def _extremes(values: Tensor, count: int) -> tuple[float, float, tuple[float, float]]:
    """Return the lowest and the highest value, and the sums of the `count` batches' own lowest and highest."""
    if count == 1 or not values.dim() or len(values) % count:
        low, high = map(float, values.permute(histogram.memory_order(values)).aminmax())
        return low, high, (low * count, high * count)
    ends = torch.tensor([_extremes(part, 1)[:2] for part in values.chunk(count)], dtype=torch.float64)
    return float(ends[:, 0].min()), float(ends[:, 1].max()), (float(ends[:, 0].sum()), float(ends[:, 1].sum()))


def foreign_observer(tie: Tie) -> Any:
    """Return a new observer of the class that the user has named for `tie`, or `None` if it needs none."""
    method, format = tie.method.method, tie.format
    if not callable(method) or tie.fixed is not None:
        return None
    return method(dtype=format.dtype, qscheme=qscheme(format), quant_min=format.qmin, quant_max=format.qmax)


def calculated(observer: Any) -> tuple[float, int]:
    """Return the scale and zero point that a torchao-style observer has calculated."""
    scale, zero_point = observer.calculate_qparams()
    return float(scale), int(zero_point)


def qscheme(format: Format) -> torch.qscheme:
    if format.granularity is Granularity.TENSOR or format.dynamic:
        return torch.per_tensor_symmetric if format.symmetric else torch.per_tensor_affine
    return torch.per_channel_symmetric if format.symmetric else torch.per_channel_affine


def require_finite(point: Point, constant: Tensor) -> None:
    note_read(constant)
    if not all(extreme.isfinite() for extreme in constant.aminmax()):
        raise QuantizationError(f"The constant at {point.place} holds NaN or infinity. Repair the model's weights.")


def _advice(point: Activation) -> str:
    if point.is_constant:
        return "Repair the model's weights."
    if point.is_input:
        return "It is in the calibration data: remove or repair that batch."
    return "It is the first quantized node to show this: check the batch and the float model's result on it."
