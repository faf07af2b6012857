"""Samples on their way through the float and the quantized graph, side by side."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor
from torch.fx import Node

from opquant.accuracy import sensitivity
from opquant.accuracy.layers import layers
from opquant.accuracy.samples import Sample
from opquant.accuracy.simulation import Treatment, Values, in_float
from opquant.accuracy.workbench import Workbench
from opquant.quantizer.plan import Slot

Outcome = TypeVar("Outcome")

_CACHE_BYTES = 2**31
_HEAVIEST = 2.0


class Streams:
    """Holds only what is alive at one position, and only this process's share of it.

    Samples that would not fit the cache at some stop are left out. `weighed` names the tensors that get an emphasis,
    each with its channel axis; the default is the layers' results.
    """

    def __init__(
        self,
        bench: Workbench,
        stops: list[Node],
        most_elements: float,
        with_float: bool = True,
        weighed: Mapping[Node, int] | None = None,
    ) -> None:
        self._simulation, self._team = bench.simulation, bench.team
        self.treat: Treatment = bench.simulation.quantized
        self.samples = bench.affordable(min(most_elements, _passes_that_fit(bench, stops) * sum(bench.sizes.values())))
        axes = weighed or {node: layer.channel_axis for node, layer in layers(bench.draft).items()}
        own = [each for index, each in enumerate(self.samples) if bench.team.owns(index)]
        self._own = [
            Stream(sample, sensitivity.emphasis(bench, sample, axes), sample if with_float else {}, sample)
            for sample in bench.progress(own, "Weighing")
        ]

    def map(self, function: Callable[["Stream"], Outcome], picks: Sequence[int] = ()) -> Iterator[Outcome]:
        """The outcomes for all samples, or those for the samples at `picks`."""
        team = self._team
        if not picks:
            return team.map(lambda index: function(self._own[index // team.size]), range(len(self.samples)))
        parts = team.gather({index: function(self._own[index // team.size]) for index in picks if team.owns(index)})
        return (parts[index % team.size][index] for index in picks)

    def coherence(self, tensor: Node) -> float:
        """The mean over the samples; see `sensitivity.Emphasis`."""
        each = self.map(lambda stream: stream.emphasis[tensor].coherence if tensor in stream.emphasis else 0.0)
        return max(sum(each) / len(self.samples), 0.0)

    def advance(self, node: Node) -> None:
        """Run everything before `node`."""
        for index, stream in enumerate(self._own):
            self._own[index] = self.ahead(stream, node)

    def ahead(self, stream: "Stream", node: Node) -> "Stream":
        """One sample just before a later node."""
        simulation, stop = self._simulation, self._simulation.position[node]
        exact = stream.exact and simulation.run(stream.exact, in_float, stream.at, stop)
        rounded = simulation.run(stream.rounded, self.treat, stream.at, stop)
        return replace(stream, exact=exact, rounded=rounded, at=stop)


@dataclass(frozen=True)
class Stream:
    """One sample before the node at position `at`."""

    sample: Sample
    emphasis: dict[Slot, sensitivity.Emphasis]
    exact: Values
    rounded: Values
    at: int = 0

    def weights(self, tensor: Node, default: Tensor) -> Tensor:
        """Of a tensor's positions, in a layer's statistics.

        A token that a norm scales down, or padding, must not steer those. The cap keeps a few positions from crowding
        out the rest.
        """
        return self.emphasis[tensor].positions.clamp_max(_HEAVIEST) if tensor in self.emphasis else default


def _passes_that_fit(bench: Workbench, stops: list[Node]) -> float:
    """How many batches like the first the cache holds, at the fullest stop."""
    alive, fullest, wanted = 0, 1, set(stops)
    for node in bench.simulation.nodes:
        fullest = max(fullest, alive) if node in wanted else fullest
        alive += bench.sizes.get(node, 0)
        alive -= sum(bench.sizes.get(tensor, 0) for tensor in bench.simulation.released[node])
    return _CACHE_BYTES / (2 * fullest * torch.float32.itemsize)
