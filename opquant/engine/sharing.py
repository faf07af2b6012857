"""Keeping a weight that several ops read stored once, as in a looped layer, tied layers or siamese towers.

A step edits the constants of one reader at a time. Afterwards `rejoin` merges the copies that came out equal, and
`split_weight` tells whether a weight would still be stored more often than before. `in_step` helps a step to treat all
readers alike.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

import torch
from torch.fx import Graph, Node

from opquant.calibration.blueprint import Weight
from opquant.core import constants
from opquant.core import graph as fx
from opquant.core.torch_private import pytree
from opquant.core.traits import Trait, has
from opquant.planning.plan import Edge, Plan
from opquant.planning.state import State
from opquant.planning.ties import DisjointSets

# What one part of a step does to each constant that it changes. Equal descriptions stand for equal changes, as long as
# the parts get the same parameters.
Changes = Mapping[Edge, Hashable]


def rejoin(before: Plan, graph: Graph) -> None:
    """Make the readers of each shared constant read one node again, where a step gave them equal copies.

    `graph` is an edited copy of the graph that `before` was planned for.
    """
    for edges in _followed(_shared_constants(before), graph):
        distinct: list[Node] = []
        for tensor, reader in edges:
            twin = next((other for other in distinct if _are_equal(other, tensor)), None)
            if twin is None:
                distinct.append(tensor)
            elif twin is not tensor:
                reader.replace_input_with(tensor, twin)  # the twin stands earlier, as its first reader does


def split_weight(before: Plan, after: State) -> Edge | None:
    """Return a read of a weight that was shared `before` an edit and is stored more than once `after` it, or `None`."""
    for edges in _followed(shared_weights(before), after.graph.graph):
        if len({stored_as(after.plan, edge) for edge in edges}) > 1:
            return edges[0]
    return None


def shared_weights(plan: Plan) -> list[list[Edge]]:
    """Return the reads of each weight or embedding table that several ops read in one format."""
    return [edges for edges in _shared_constants(plan) if _is_weight(plan, edges)]


def stored_as(plan: Plan, edge: Edge) -> Hashable:
    """Return a key that is equal for the reads that need only one stored tensor: the constant and its format."""
    return edge[0], getattr(plan.points.get(edge), "format", None)


def in_step(plan: Plan, parts: Sequence[Changes]) -> list[list[int]]:
    """Group the parts of a step, by their indices, so that shared weights stay shared.

    All parts of a group must get the same parameters, such as one rotation. A part is left out if it would change a
    weight for some of its readers only, or in different ways.
    """
    by_edge: dict[Edge, list[tuple[int, Hashable]]] = defaultdict(list)
    for index, changes in enumerate(parts):
        for edge, change in changes.items():
            by_edge[edge].append((index, change))
    sets, weights = DisjointSets(range(len(parts))), shared_weights(plan)
    for edges in weights:
        first_with: dict[Hashable, int] = {}
        for index, change in (pair for edge in edges for pair in by_edge[edge]):
            sets.unite(first_with.setdefault(change, index), index)
    groups: dict[int, list[int]] = defaultdict(list)
    for index in range(len(parts)):
        groups[sets.find(index)].append(index)
    # Each group is judged alone, so leaving one out cannot spoil another.
    for edges in weights:
        per_reader = [{(sets.find(index), change) for index, change in by_edge[edge]} for edge in edges]
        for root, _ in set.union(*per_reader) - set.intersection(*per_reader):
            groups.pop(root, None)
    return list(groups.values())


def _shared_constants(plan: Plan) -> Iterator[list[Edge]]:
    """Yield the reads of each stored tensor that has several.

    A lookup and a layer count apart, so a step may give a tied table and head other values; see `tying`.
    """
    reads: dict[Hashable, list[Edge]] = defaultdict(list)
    for reader in plan.requests:
        for tensor in reader.all_input_nodes:
            if fx.is_constant(tensor) and fx.is_float(tensor):
                reads[stored_as(plan, (tensor, reader)), _is_lookup(reader)].append((tensor, reader))
    return (edges for edges in reads.values() if len(edges) > 1)


def _is_lookup(reader: Node) -> bool:
    return reader.target is torch.ops.aten.embedding.default


def _is_weight(plan: Plan, edges: Sequence[Edge]) -> bool:
    """Tell weights and tables from biases, gains and masks, whose copies cost too little to give up a step for."""
    return fx.value(edges[0][0]).dim() > 1 and any(
        has(reader, Trait.LAYER) or _is_lookup(reader) or isinstance(plan.points.get((tensor, reader)), Weight)
        for tensor, reader in edges
    )


def _arguments(reader: Node) -> list[object]:
    return pytree.tree_leaves((reader.args, reader.kwargs))


def _followed(groups: Iterable[Sequence[Edge]], graph: Graph) -> Iterator[list[Edge]]:
    """Yield each group of reads as it stands in `graph`, an edited copy. The reads of erased ops are left out.

    A step replaces a reader's constant by another node, so a read is known by its place among the reader's arguments.
    """
    twins = {node.name: node for node in graph.nodes}
    for edges in groups:
        places = ((twins[op.name], _arguments(op).index(tensor)) for tensor, op in edges if op.name in twins)
        yield [
            (tensor, reader)
            for reader, place in places
            for tensor in filter(fx.is_constant, _arguments(reader)[place : place + 1])
        ]


def _are_equal(first: Node, second: Node) -> bool:
    shape = fx.value(first).shape
    if first is second or shape != fx.value(second).shape:
        return first is second
    parts = constants.row_slices(shape) if shape else [None]
    return all(torch.equal(fx.stored(first, rows), fx.stored(second, rows)) for rows in parts)
