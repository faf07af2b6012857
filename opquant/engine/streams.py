"""Samples on their way through the graph: the cached inputs of the block that an algorithm works on."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from opquant.engine.executor import Hook, Values
from opquant.engine.samples import Sample
from opquant.engine.simulation import Simulation


class Stream:
    """Moves samples forward through the graph, and holds for each only the values that are alive at its position.

    Only the samples that this process is asked about move. `hook` is called for the hook each time that one does.
    """

    def __init__(self, sim: Simulation, samples: Sequence[Sample], hook: Callable[[], Hook]) -> None:
        self._executor, self._hook = sim.executor, hook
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
            return self._executor.run(values, self._hook(), start, position)


def cacheable(sim: Simulation, share: float, stops: Iterable[int]) -> list[Sample]:
    """Return the samples of `fit_subset(share)`, cut down until two streams of them fit the memory budget.

    The budget must hold at whichever of the positions `stops` has the most live elements.
    """
    alive, fullest, wanted = 0, 1, set(stops)
    for position, node in enumerate(sim.executor.nodes):
        fullest = max(fullest, alive) if position in wanted else fullest
        alive += sim.sizes.get(node, 0)
        alive -= sum(sim.sizes.get(tensor, 0) for tensor in sim.executor.released[node])
    room = sim.context.budget.activations / (2 * fullest * torch.float32.itemsize)
    chosen = sim.context.fit_subset(share)
    while len(chosen) > 1 and sim.context.relative_size(chosen) > room:
        chosen = chosen[: len(chosen) * 7 // 8]
    return chosen
