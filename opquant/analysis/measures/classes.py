"""Measures for answers that are classes: logits, labels, masks, flags and rankings."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from opquant.analysis import intervals, thresholds
from opquant.analysis.intervals import Sums
from opquant.analysis.losses import divergences
from opquant.analysis.measures.base import Pair
from opquant.analysis.thresholds import Scale
from opquant.report.data import Figure, Standing

_MOST_CLASSES = 256  # larger integers are tokens or positions, not a segmentation's classes
_FEWEST_MEMBERS = 8  # a class's overlap is mostly chance if the two models together give it fewer positions
_TRIALS_PER_SAMPLE = 4  # the pixels of one region flip together, so a class must be lost in several samples to be poor
_MOST_PLACES = 32  # by which an item of a ranking may move
_LARGEST_EXPONENT = 700.0  # float64 overflows just above


class Labels:
    """The share of labels that agree, and the worst class's overlap: its intersection over its union."""

    def __init__(self, agreement: Scale = thresholds.AGREEMENT, overlap: Scale | None = thresholds.OVERLAP) -> None:
        self._agreement, self._overlap = agreement, overlap
        self._agreeing, self._overlapping = Sums(), Sums()

    def add(self, pair: Pair) -> None:
        wanted, got = pair.wanted[pair.valid].long(), pair.got[pair.valid].long()
        self._agreeing.add((wanted == got).sum(), len(wanted))
        if wanted.min() < -1 or wanted.max() >= _MOST_CLASSES:
            self._overlap = None
        if self._overlap:
            both = _class_sizes(wanted[wanted == got])
            in_float = _class_sizes(wanted)
            self._overlapping.add(both, in_float + _class_sizes(got) - both, in_float)

    def figures(self) -> Iterator[Figure]:
        if not self._agreeing:
            return
        yield self._agreement.figure(intervals.proportion(*self._agreeing.parts()))
        if self._overlap is not None:
            yield from _worst_overlap(self._overlap, self._overlapping, lambda index: f"in class {index - 1}")


class Decisions(Labels):
    """`Labels` that a layer's results decide. Samples that all get one answer show nothing of the other answers."""

    def figures(self) -> Iterator[Figure]:
        is_uniform = self._overlap is not None and self._overlapping and self._overlapping.parts()[1].any(0).sum() < 2
        for figure in super().figures():
            yield replace(figure, standing=Standing.UNVERIFIED) if is_uniform else figure


class Flags:
    """The overlap of the places where a flag is set, for the worst of several flags along an axis."""

    def __init__(self, axis: int) -> None:
        self._axis = axis
        self._sums: dict[int, Sums] = {}  # by the number of flags

    def add(self, pair: Pair) -> None:
        rows = pair.rows(self._axis)
        wanted, got = (flags.bool() & rows.valid for flags in (rows.wanted, rows.got))
        self._sums.setdefault(wanted.shape[1], Sums()).add((wanted & got).sum(0), (wanted | got).sum(0), wanted.sum(0))

    def figures(self) -> Iterator[Figure]:
        if len(self._sums) == 1:  # or else an index means nothing
            (sums,) = self._sums.values()
            yield from _worst_overlap(thresholds.OVERLAP, sums, lambda index: f"in column {index}")


class Winners:
    """`Labels` for the class with the highest score. Where each pixel or token has scores, classes also overlap."""

    def __init__(self, axis: int, has_overlap: bool) -> None:
        self._axis = axis
        self._labels = Labels(thresholds.WINNERS, thresholds.WINNERS_OVERLAP if has_overlap else None)

    def add(self, pair: Pair) -> None:
        rows = pair.rows(self._axis)
        wanted, got = (scores.nan_to_num(-math.inf).argmax(1) for scores in (rows.wanted, rows.got))
        self._labels.add(Pair(wanted, got, torch.ones_like(wanted, dtype=torch.bool)))

    def figures(self) -> Iterator[Figure]:
        return self._labels.figures()


class Divergence:
    """The mean KL divergence between the softmaxes of logits and, given labels, the ratio of the perplexities."""

    def __init__(self, axis: int) -> None:
        self._axis, self._divergences, self._losses = axis, Sums(), Sums()

    def add(self, pair: Pair) -> None:
        rows = pair.rows(self._axis)
        wanted, got = (logits.double().log_softmax(1) for logits in (rows.wanted, rows.got))
        self._divergences.add(divergences(wanted, got).nan_to_num(math.inf, math.inf).sum(), len(wanted))
        if rows.labels is not None and (known := rows.labels >= 0).any():
            excess = (wanted - got)[known].gather(1, rows.labels[known, None].long())
            self._losses.add(excess.nan_to_num(0, math.inf, 0).sum(), known.sum())

    def figures(self) -> Iterator[Figure]:
        if self._divergences:
            yield thresholds.KL.figure(intervals.error_ratio(*self._divergences.parts()))
        if self._losses:
            yield thresholds.PERPLEXITY.figure(intervals.mean(*self._losses.parts()).map(_exponential))


class Ranking:
    """The share of a ranking's items that keep their place. Near ties change places, so a nearby one will do."""

    def __init__(self) -> None:
        self._sums = Sums()

    def add(self, pair: Pair) -> None:
        wanted, got = torch.atleast_1d(pair.wanted, pair.got)
        reach = min(wanted.shape[-1] // 4, _MOST_PLACES)
        kept = torch.stack([wanted == got.roll(shift, -1) for shift in range(-reach, reach + 1)]).any(0)
        self._sums.add((kept & pair.valid).sum(), pair.valid.sum())

    def figures(self) -> Iterator[Figure]:
        if self._sums:
            yield thresholds.AGREEMENT.figure(intervals.proportion(*self._sums.parts()))


def _worst_overlap(scale: Scale, sums: Sums, name: Callable[[int], str]) -> Iterator[Figure]:
    """Yield the figure of the worst class. `sums` holds each one's intersection, union and size in the float model."""
    both, either, in_float = sums.parts()
    # One flip among many classes is a near tie. Between two, it may be all that the samples show of the rare one.
    fewest_lost = 1 if either.any(0).sum() <= 2 else 2
    is_lost = (in_float.sum(0) >= fewest_lost) & ~both.any(0)
    classes = ((either.sum(0) >= _FEWEST_MEMBERS) | is_lost).nonzero().flatten().tolist()
    figures = [
        scale.figure(
            intervals.proportion(both[:, at], either[:, at], choices=len(classes), most_per_group=_TRIALS_PER_SAMPLE),
            name(at),
        )
        for at in classes
    ]
    if figures:
        yield min(figures, key=lambda figure: (figure.standing.rank, figure.value))


def _class_sizes(labels: Tensor) -> Tensor:
    """Count the labels from -1, which often stands for "none", up to the most classes."""
    return (labels[(labels >= -1) & (labels < _MOST_CLASSES)] + 1).bincount(minlength=_MOST_CLASSES + 1)


def _exponential(value: float) -> float:
    return math.exp(value) if value < _LARGEST_EXPONENT else math.inf
