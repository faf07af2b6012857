"""The measure for an output whose size depends on its values, such as `scores[scores > 0.5]`."""

from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor

from opquant.analysis import intervals, thresholds
from opquant.analysis.intervals import Sums
from opquant.analysis.measures.base import Pair
from opquant.analysis.measures.values import ExplainedVariance, Noise
from opquant.report.data import Figure

_FEWEST_ITEMS = 8  # with fewer, one item more or less moves all quantiles


class Selection:
    """One item more or less shifts all that follow, so items are not compared by their place.

    Integers, such as indices, must be found again exactly. Floats are compared by their number and their quantiles.
    """

    def __init__(self) -> None:
        self._kept, self.noise = Sums(), Noise(thresholds.SQNR)
        self._columns = ExplainedVariance(-1, None, by_column=True, is_head=True)

    def add(self, pair: Pair) -> None:
        """Take one sample. Here the two tensors may differ in shape, and either may be empty."""
        sizes = zip(pair.wanted.shape, pair.got.shape, strict=False)
        axis = next((axis for axis, (own, other) in enumerate(sizes) if own != other), 0)
        wanted, got = (torch.atleast_1d(items).movedim(axis, 0)[..., None].flatten(1) for items in pair[:2])
        if not wanted.is_floating_point():
            wanted_items, got_items = (Counter(map(tuple, items.tolist())) for items in (wanted, got))
            self._kept.add((wanted_items & got_items).total(), (wanted_items | got_items).total())
            return
        fewer, more = sorted((len(wanted), len(got)))
        self._kept.add(fewer, more)
        if wanted.shape[1] == got.shape[1] and (fewer >= _FEWEST_ITEMS or 0 < fewer == more):
            wanted, got = _quantiles(wanted, fewer), _quantiles(got, fewer)
            for measure in (self.noise, self._columns):
                measure.add(Pair(wanted, got, wanted.isfinite()))

    def figures(self) -> Iterator[Figure]:
        if self._kept:
            kept, selected = self._kept.parts()
            if selected.any():
                yield thresholds.SELECTED.figure(intervals.proportion(kept, selected))
        yield from self.noise.figures()
        yield from self._columns.figures()


def _quantiles(items: Tensor, count: int) -> Tensor:
    places = ((torch.arange(count) + 0.5) * len(items) / count).long()
    return items.sort(0).values[places.to(items.device)]
