"""Blocks of layers. One ends where a single tensor carries all that they have computed, as after a residual add."""

from collections.abc import Container, Iterator
from dataclasses import dataclass

from torch.fx import Node

from opquant.core import graph as fx
from opquant.engine.layers import Layer
from opquant.engine.workbench import Workbench


@dataclass(frozen=True)
class Block:
    """It runs from the position of its first layer up to `stop`."""

    layers: list[Layer]
    start: int
    stop: int
    results: list[Node]

    @property
    def axes(self) -> dict[Node, int]:
        """Where the channels of each result lie."""
        last = self.layers[-1]
        rank = fx.value(last.node).dim()
        return {each: last.channel_axis if fx.value(each).dim() == rank else -1 for each in self.results}


def blocks(bench: Workbench, wanted: Container[Node]) -> Iterator[Block]:
    """Those that hold some of the `wanted` layers, each with just these."""
    executor, found = bench.executor, bench.layers
    alive: dict[Node, None] = {}
    held: list[Layer] = []
    latest: tuple[int, list[Node]] | None = None
    for position, node in enumerate(executor.nodes):
        if held and (len(alive) == 1 or node is executor.output):
            latest = position, [tensor for tensor in alive if fx.is_float(tensor)]
        if latest and (node in found or node is executor.output):
            if latest[1]:
                yield Block(held, executor.position[held[0].node], *latest)
            held, latest = [], None
        if node in wanted:
            held.append(found[node])
        carries = fx.makes_tensors(node) or fx.is_tensor(node)
        if node in found or (carries and any(tensor in alive for tensor in node.all_input_nodes)):
            alive[node] = None
        for tensor in executor.released[node]:
            alive.pop(tensor, None)
