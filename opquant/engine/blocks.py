"""Splitting a graph into blocks of layers.

A block ends where a single tensor carries all that its layers have computed, as after a residual add.
"""

from collections.abc import Container, Iterator
from dataclasses import dataclass

from torch.fx import Node

from opquant.core import graph as fx
from opquant.engine.layers import Layer
from opquant.engine.simulation import Simulation


@dataclass(frozen=True)
class Block:
    """A stretch of the graph, from the position of its first layer up to `stop`, and its float `results`."""

    layers: list[Layer]
    start: int
    stop: int
    results: list[Node]

    @property
    def axes(self) -> dict[Node, int]:
        """The channel axis of each result."""
        last = self.layers[-1]
        rank = fx.value(last.node).dim()
        return {result: last.channel_axis if fx.value(result).dim() == rank else -1 for result in self.results}


def blocks(sim: Simulation, wanted: Container[Node]) -> Iterator[Block]:
    """Yield the blocks that hold some of the `wanted` layers. Each block lists only the wanted layers."""
    executor, all_layers = sim.executor, sim.layers
    alive: dict[Node, None] = {}
    held: list[Layer] = []
    latest: tuple[int, list[Node]] | None = None
    for position, node in enumerate(executor.nodes):
        if held and (len(alive) == 1 or node is executor.output):
            latest = position, [tensor for tensor in alive if fx.is_float(tensor)]
        if latest and (node in all_layers or node is executor.output):
            if latest[1]:
                yield Block(held, executor.position[held[0].node], *latest)
            held, latest = [], None
        if node in wanted:
            held.append(all_layers[node])
        carries = fx.makes_tensors(node) or fx.is_tensor(node)
        if node in all_layers or (carries and any(tensor in alive for tensor in node.all_input_nodes)):
            alive[node] = None
        for tensor in executor.released[node]:
            alive.pop(tensor, None)
