"""Measures for embeddings: the cosine, and whether each vector keeps its nearest neighbour."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import normalize

from opquant.analysis import intervals, thresholds
from opquant.analysis.intervals import Sums
from opquant.analysis.measures.base import Pair
from opquant.report.data import Figure

_FEWEST_VECTORS = 8  # among fewer, a neighbour is kept by chance
_MOST_VECTORS = 256  # among more, near ties make the figure fall with the size of the test set


class Embeddings:
    """A sample that has a vector for each token or pixel is placed among its neighbours by their mean."""

    def __init__(self, axis: int) -> None:
        self._axis, self._distances = axis, Sums()
        self._vectors: list[Tensor] = []

    def add(self, pair: Pair) -> None:
        rows = pair.rows(self._axis)
        wanted, got = (vectors.double().where(rows.valid, 0) for vectors in (rows.wanted, rows.got))
        distances = (normalize(wanted, eps=1e-30) - normalize(got, eps=1e-30)).square().sum(1) / 2
        self._distances.add(distances.nan_to_num(2.0).sum(), len(distances))
        vectors = torch.stack([wanted, got], 1).cpu()
        if pair.wanted.dim() > 2:
            vectors = vectors.mean(0, keepdim=True)
        if not self._vectors or self._vectors[0].shape == vectors.shape[1:]:
            self._vectors += vectors[: _MOST_VECTORS - len(self._vectors)]

    def figures(self) -> Iterator[Figure]:
        if self._distances:
            distance = intervals.error_ratio(*self._distances.parts())
            yield thresholds.COSINE.figure(distance.map(lambda value: max(1 - value, -1.0)))
        if len(self._vectors) >= _FEWEST_VECTORS:
            wanted, got = map(_similarities, torch.stack(self._vectors).unbind(1))
            # Equal vectors tie, so the neighbour need only be as close as the float model's.
            kept = (wanted.gather(1, got.argmax(1, keepdim=True))[:, 0] == wanted.amax(1)).double()
            yield thresholds.NEIGHBOURS.figure(intervals.proportion(kept, torch.ones_like(kept)))


def _similarities(vectors: Tensor) -> Tensor:
    units = normalize(vectors.nan_to_num(0, 0, 0), eps=1e-30)
    return (units @ units.T).float().fill_diagonal_(-torch.inf)
