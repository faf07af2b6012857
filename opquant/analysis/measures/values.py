"""Measures for real numbers: the SQNR, and the share of the float model's variance that is explained."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from opquant.analysis import intervals, thresholds
from opquant.analysis.intervals import Estimate, Sums
from opquant.analysis.measures.base import Pair
from opquant.analysis.metrics import decibels
from opquant.analysis.thresholds import Scale
from opquant.report.data import Figure

_FEWEST_VALUES = 8  # the error of a part or a column with fewer values is mostly chance
_FEWEST_FOR_MEAN = 4  # in a column with fewer values, subtracting its own mean would remove most of its variance
_GAP = 8.0  # entries count as small if the next entry's RMS value is this many times theirs, which costs them 3 bits
_CHANCE = 200.0  # a few entries may be small by chance, so k of them need a gap of the k-th root of this
_LEAST_SHARE = 0.05  # small entries with a lower share of the nonzero values are only a sparse feature
_CONSTANT = 1e-12  # a column is constant if its variance over its mean square is lower; float32 alone leaves 1e-14
_NEGLIGIBLE = 0.1  # a column of probabilities whose RMS value is lower decides nothing
_LIKELY = 0.5  # such a column still counts if a value exceeds this, as in a small foreground
_MOST_NAMED = 64  # more columns than this are features, unless a layer returns them as they are
_FEATURE_SHARE = 16  # one feature in so many may be lost, since real networks have nearly dead channels
_VALUES_PER_SAMPLE = 8  # the most of one column that count as independent, since neighbouring pixels are not


class Noise:
    """The SQNR of a whole output. For indices and flags, the noise is the share of values that differ."""

    def __init__(self, scale: Scale) -> None:
        self._scale, self._sums = scale, Sums()

    def add(self, pair: Pair) -> None:
        if pair.wanted.is_floating_point():
            self._sums.add(pair.errors().sum(), pair.values().square_().sum(), pair.valid.sum())
        else:
            self._sums.add(((pair.wanted != pair.got) & pair.valid).sum(), pair.valid.sum(), pair.valid.sum())

    def relative(self) -> Estimate:
        """Return the mean squared error divided by the signal's mean square."""
        return intervals.error_ratio(*self._sums.parts()[:2]) if self._sums else Estimate(0.0, 0.0, 0.0)

    @property
    def count(self) -> int:
        """The number of values that were compared."""
        return int(self._sums.parts()[2].sum()) if self._sums else 0

    def figures(self) -> Iterator[Figure]:
        if self._sums:
            yield self._scale.figure(self.relative().map(decibels))


class SmallParts:
    """The SQNR of the worst part of an output whose error the larger values elsewhere would hide.

    The parts are the pieces that a final `cat` has joined, and the entries along an axis that are far smaller than all
    others.
    """

    def __init__(self, join: tuple[int, tuple[int, ...]] | None, first_axis: int) -> None:
        self._join, self._first_axis = join, first_axis
        self._sums: dict[tuple[int, int], Sums] = {}  # by axis and its length
        self._are_probabilities = True

    def add(self, pair: Pair) -> None:
        values = pair.values()
        self._are_probabilities &= _are_probabilities(values)
        parts = (pair.errors(), values.square(), pair.valid, values != 0)
        for axis in range(self._first_axis, values.dim()):
            self._sums.setdefault((axis, values.shape[axis]), Sums()).add(*(_by_index(part, axis) for part in parts))

    def figures(self) -> Iterator[Figure]:
        figures = []
        axes = [axis for axis, _ in self._sums]
        for (axis, length), sums in self._sums.items():
            if axes.count(axis) > 1:  # its length varies, so an index means nothing
                continue
            noise, signal, count, nonzero = sums.parts()
            for indices in (*self._pieces(axis, length), *self._small_entries(signal.sum(0), nonzero.sum(0))):
                if signal[:, indices].any() and count[:, indices].sum() >= _FEWEST_VALUES:
                    ratio = intervals.error_ratio(noise[:, indices].sum(1), signal[:, indices].sum(1))
                    figures.append(thresholds.SQNR.figure(ratio.map(decibels), f"at {_listed(indices)} of axis {axis}"))
        if figures:
            yield min(figures, key=lambda figure: figure.value)

    def _pieces(self, axis: int, length: int) -> list[list[int]]:
        if self._join is None or self._join[0] != axis or sum(self._join[1]) != length:
            return []
        return [piece.tolist() for piece in torch.arange(length).split(list(self._join[1]))]

    def _small_entries(self, signal: Tensor, nonzero: Tensor) -> Iterator[list[int]]:
        """Yield the entries below each gap in RMS value. Small probabilities are meant to be negligible."""
        if self._are_probabilities:
            return
        levels, order = (signal / nonzero).sqrt().sort()  # those that are always zero come last, as NaN
        needed = (_CHANCE ** (1 / torch.arange(1, len(levels)))).clamp_min(_GAP)
        for below in (levels[1:] >= needed * levels[:-1]).nonzero().flatten().tolist():
            if nonzero[order[: below + 1]].sum() >= _LEAST_SHARE * nonzero.sum():
                yield sorted(order[: below + 1].tolist())


class ExplainedVariance:
    """One minus the squared error over the variance of each column about its own mean, which is R squared.

    A constant answer explains nothing, however close it lies to a large mean. The first figure pools all columns, and
    the second is that of the worst one.
    """

    def __init__(self, axis: int | None, pooled: Scale | None, by_column: bool = False, is_head: bool = False) -> None:
        """Without an `axis`, all values are one column. A head is a layer whose every column is an answer."""
        self._axis, self._pooled, self._by_column, self._is_head = axis, pooled, by_column, is_head
        self._sums: dict[int, Sums] = {}  # by the number of columns
        self._as_one = Sums()  # for an output whose number of columns varies

    def add(self, pair: Pair) -> None:
        rows = Pair(*(part.reshape(-1, 1) for part in pair[:3])) if self._axis is None else pair.rows(self._axis)
        values, got = rows.values(), rows.got.double().where(rows.valid, 0)
        parts: tuple[Tensor, ...] = (
            rows.errors(),
            rows.valid,
            values,
            values.square(),
            got,
            got.square(),
            values != 0,
            values < 0,
        )
        parts += (values > _LIKELY, values > 1)
        sums = [part.sum(0) for part in parts]
        self._sums.setdefault(values.shape[1], Sums()).add(*sums)
        self._as_one.add(*(part.sum(0, keepdim=True) for part in sums))

    def figures(self) -> Iterator[Figure]:
        if not self._as_one:
            return
        sums, *others = self._sums.values()
        if others or sums.parts()[1].sum(0).max() < _FEWEST_FOR_MEAN:
            sums = self._as_one
        errors, counts, totals, squares, got, got_squares, nonzero, negative, likely, large = sums.parts()
        variances, energy = _deviations(counts, totals, squares), squares.sum(0)
        varies = variances.sum(0) > _CONSTANT * energy
        if counts[:, varies].sum() < _FEWEST_VALUES:
            return
        pooled = intervals.error_ratio(errors[:, varies].sum(1), variances[:, varies].sum(1))
        if self._pooled is not None:
            yield self._pooled.figure(pooled.map(_explained))

        judged = varies & (nonzero.sum(0) >= _FEWEST_VALUES)
        if not self._is_head:
            judged &= negative.any(0) | likely.any(0) | (energy >= _NEGLIGIBLE**2 * counts.sum(0))
        if self._by_column and len(energy) > 1 and judged.any():
            is_stuck = _deviations(counts, got, got_squares).sum(0) <= _CONSTANT * got_squares.sum(0)
            columns, are_probabilities = judged.nonzero().flatten(), not (negative.any() or large.any())
            are_features = len(columns) > _MOST_NAMED and not (self._is_head or are_probabilities)
            rank = len(columns) // _FEATURE_SHARE if are_features else 1
            yield self._worst_column(errors, variances, counts, columns, rank, is_stuck)

    def _worst_column(
        self, errors: Tensor, variances: Tensor, counts: Tensor, columns: Tensor, rank: int, is_stuck: Tensor
    ) -> Figure:
        """Return the figure of the column that is so many places from the worst."""
        column = int(columns[(errors.sum(0) / variances.sum(0))[columns].topk(rank).indices[-1]])
        ratio = intervals.error_ratio(errors[:, column], variances[:, column])
        if not is_stuck[column]:
            # On few samples, the worst of many columns is mostly one whose values happen to lie close together.
            count = min(float(counts[:, column].sum()), _VALUES_PER_SAMPLE * len(counts))
            deviation = math.sqrt(float(torch.special.polygamma(1, torch.tensor([count, count - 1]) / 2).sum()))
            chance = intervals.spread_by(ratio.value, deviation * intervals.normal_quantile(len(columns) / rank))
            ratio = ratio._replace(low=min(ratio.low, chance.low))
        return thresholds.COLUMN_VARIANCE.figure(ratio.map(_explained), f"in column {column}")


def _explained(relative_error: float) -> float:
    return 1 - relative_error


def _deviations(counts: Tensor, totals: Tensor, squares: Tensor) -> Tensor:
    """Return each group's squared deviations from the mean of all groups, by column, with Bessel's correction."""
    count = counts.sum(0)
    mean = totals.sum(0) / count.clamp_min(1)
    return (squares - 2 * mean * totals + counts * mean.square()).clamp_min(0) * count / (count - 1).clamp_min(1)


def _are_probabilities(values: Tensor) -> bool:
    return bool(values.min() >= 0 and values.max() <= 1)


def _by_index(values: Tensor, axis: int) -> Tensor:
    others = [other for other in range(values.dim()) if other != axis]
    return values.sum(others) if others else values


def _listed(indices: list[int]) -> str:
    if len(indices) == 1:
        return f"the index {indices[0]}"
    if indices[-1] - indices[0] == len(indices) - 1:
        return f"the indices {indices[0]} to {indices[-1]}"
    return f"the indices {', '.join(map(str, indices[:4]))}" + (", ..." if len(indices) > 4 else "")
