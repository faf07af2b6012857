"""Samples on their way through the graph: the cached inputs of the block that an algorithm works on."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from opquant.engine.executor import Treatment, Values
from opquant.engine.samples import Sample
from opquant.engine.workbench import Workbench


class Stream:
    """Moves samples forward through the graph, and holds for each only the values that are alive at its position.

    Only the samples that this process is asked about move. `treat` is called for the treatment each time that one does.
    """

    def __init__(self, bench: Workbench, samples: Sequence[Sample], treat: Callable[[], Treatment]) -> None:
        self._executor, self._treat = bench.executor, treat
        self._places: list[tuple[int, Values]] = [(0, sample) for sample in samples]

    def at(self, index: int, position: int) -> Values:
        """Move a sample to just before the node at `position`, and return its live values. It cannot move back."""
        self._places[index] = position, self.ahead(index, position)
        return self._places[index][1]

    def result(self, index: int, position: int) -> Any:
        """Move a sample past the node at `position`, and return that node's result."""
        return self.at(index, position + 1)[self._executor.nodes[position]]

    def ahead(self, index: int, position: int) -> Values:
        """Return the values that `at` would, without moving the sample."""
        start, values = self._places[index]
        assert start <= position
        with torch.no_grad():
            return self._executor.run(values, self._treat(), start, position)


def cacheable(bench: Workbench, share: float, stops: Iterable[int]) -> list[Sample]:
    """Return the samples of `bench.some(share)`, cut down until two streams of them fit the memory budget.

    The budget must hold at whichever of the positions `stops` has the most live elements.
    """
    alive, fullest, wanted = 0, 1, set(stops)
    for position, node in enumerate(bench.executor.nodes):
        fullest = max(fullest, alive) if position in wanted else fullest
        alive += bench.sizes.get(node, 0)
        alive -= sum(bench.sizes.get(tensor, 0) for tensor in bench.executor.released[node])
    inputs = bench.budget.activations / (2 * fullest * torch.float32.itemsize) * bench.samples[0].elements
    chosen = bench.some(share)
    while len(chosen) > 1 and sum(sample.elements for sample in chosen) > inputs:
        chosen = chosen[: len(chosen) * 7 // 8]
    return chosen
