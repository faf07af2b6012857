"""Settling which slots share an encoding. The result depends on the graph's shape alone, not on the order of nodes."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import Generic, TypeVar

import torch
from torch.fx import Node

from opquant.core.demand import OUTPUT, PlannedOp
from opquant.core.formats import Encoding, Format
from opquant.core.graph import is_annotated, is_constant, is_state_write, readers
from opquant.core.scales import fixed_encoding
from opquant.planning.plan import Group, Slot, tensor_of
from opquant.validators import Row

Item = TypeVar("Item", bound=Hashable)


class DisjointSets(Generic[Item]):
    """Union-find by size, with path halving."""

    def __init__(self, items: Iterable[Item]) -> None:
        self._parent = {item: item for item in items}
        self._size = dict.fromkeys(self._parent, 1)

    def find(self, item: Item) -> Item:
        while (parent := self._parent[item]) != item:
            self._parent[item] = self._parent[parent]
            item = self._parent[parent]
        return item

    def unite(self, first: Item, *others: Item) -> None:
        for other in others:
            large, small = sorted((self.find(first), self.find(other)), key=self._size.__getitem__, reverse=True)
            if large != small:
                self._parent[small] = large
                self._size[large] += self._size[small]


def share(
    ops: Mapping[Node, PlannedOp], rows: Mapping[Node, Row], fused: Mapping[Node, Node], marks_fused: bool
) -> dict[Slot, Group]:
    """Return the group of each activation slot. A reader in another group than its producer requantizes."""
    formats, fixed = _slots(ops, rows)
    for node, clamp in () if marks_fused else fused.items():
        if node in formats and node not in fixed and formats[node] == formats.get((node, clamp)):
            del formats[node], formats[node, clamp]
    sets = DisjointSets(formats)
    repeats: set[Slot] = set()  # slots whose values another slot of their group shows
    joins: set[Node] = set()  # ops that bring several tensors under one encoding

    for node, op in ops.items():
        edges = [
            edge for edge in dict.fromkeys((operand.node, node) for operand in op.demand.inputs) if edge in formats
        ]
        outputs = [output for output in op.demand.outputs if output in formats]
        if edges and (op.demand.shared or rows[node].equal):
            sets.unite(*edges, *outputs)
            if op.demand.shared and not op.demand.adds_values:
                repeats.update(outputs)
            if len(edges) > 1 or op.demand.adds_values or not op.demand.shared:
                joins.add(node)
    for node, clamp in fused.items():
        # On the clamp's grid, rounding before it changes nothing: the graph rounds once, as the chip does.
        if node in formats and node not in fixed and formats[node] == formats.get((node, clamp)) == formats.get(clamp):
            sets.unite(node, clamp)
            repeats.add(node)

    links = [slot for slot in formats if not isinstance(slot, Node) and formats.get(slot[0]) == formats[slot]]
    links = [link for link in links if link not in fixed]
    for link in links:
        if link[1] not in joins:
            sets.unite(link[0], link)
    _join_sole_readers(sets, [link for link in links if link[1] in joins], formats, fixed, ops)
    for contents in (slot for slot in formats if isinstance(slot, Node)):
        for write in filter(is_state_write, contents.users):
            buffer = write.all_input_nodes[0]
            if buffer.op == "get_attr" and formats.get(buffer) == formats[contents]:
                sets.unite(buffer, contents)
    repeats.update(link for link in links if sets.find(link) == sets.find(link[0]))

    roots: dict[Slot, Group] = {}
    for slot, format in formats.items():
        group = roots.setdefault(sets.find(slot), Group(format))
        group.slots.append(slot)
        group.fixed = group.fixed or fixed.get(slot)
        if isinstance(slot, Node) and slot in ops and slot in ops[slot].demand.outputs:
            group.min_scale = max(group.min_scale, rows[slot].ports[OUTPUT].min_scale)
        group.exact |= _must_not_clip(slot, ops)
        if slot not in repeats:
            group.sources.add(slot)
    groups = {slot: roots[sets.find(slot)] for slot in formats}
    for node, op in ops.items():
        if node in groups and (limit := rows[node].ports[OUTPUT].max_refinement):
            operands = (groups[operand.node, node] for operand in op.demand.inputs if not is_constant(operand.node))
            groups[node].floors += [(other, 1 / limit) for other in operands if other is not groups[node]]
        for operand in op.demand.inputs:
            if rows[node].ports[operand.port].in_output_steps and (operand.node, node) in groups:
                groups[operand.node, node].steps_of = groups.get(node)
    return groups


def _slots(ops: Mapping[Node, PlannedOp], rows: Mapping[Node, Row]) -> tuple[dict[Slot, Format], dict[Slot, Encoding]]:
    """Return the format of each static activation slot, and the encodings of the slots that have a fixed one."""
    formats: dict[Slot, Format] = {}
    fixed: dict[Slot, Encoding] = {}
    for node, op in ops.items():
        ports: list[tuple[Slot, str]] = [
            ((operand.node, node), operand.port) for operand in op.demand.inputs if op.demand.is_activation(operand)
        ]
        for slot, name in [*ports, *((output, OUTPUT) for output in op.demand.outputs)]:
            port = rows[node].ports[name]
            if port.format is None or port.format.dynamic:
                continue
            formats[slot] = port.format
            if port.fixed is not None:
                fixed[slot] = Encoding(port.format, torch.tensor(port.fixed[0]), port.fixed[1])
            elif name == OUTPUT and op.demand.output_range is not None:
                fixed[slot] = fixed_encoding(port.format, *op.demand.output_range)

    # A tensor enters the chip in one encoding, the widest that a reader wants. Each reader of a constant has a copy.
    wanted: dict[Node, list[Format]] = defaultdict(list)
    for slot, format in formats.items():
        if (tensor := tensor_of(slot)) not in formats and not is_constant(tensor) and not is_annotated(tensor):
            wanted[tensor].append(format)
    for tensor, choices in wanted.items():
        formats[tensor] = max(choices, key=lambda format: (format.bits, not format.symmetric, not format.signed))
    return formats, fixed


def _join_sole_readers(
    sets: DisjointSets[Slot],
    links: list[tuple[Node, Node]],
    formats: Mapping[Slot, Format],
    fixed: Mapping[Slot, Encoding],
    ops: Mapping[Node, PlannedOp],
) -> None:
    """Let a joining op's input be produced in the joint encoding, unless that would coarsen it for another reader."""
    exits: dict[Slot, set[Node]] = defaultdict(set)
    for slot in formats:
        if isinstance(slot, Node):
            root = sets.find(slot)
            for reader in readers(slot):
                outputs = ops[reader].demand.outputs if reader in ops else ()
                if not any(output in formats and sets.find(output) == root for output in outputs):
                    exits[root].add(reader)
    pinned = {sets.find(slot) for slot in fixed}
    sole = [link for link in links if exits[sets.find(link[0])] <= {link[1]} and sets.find(link[0]) not in pinned]
    for link in [link for link in sole if sets.find(link) not in pinned]:
        sets.unite(link[0], link)


def _must_not_clip(slot: Slot, ops: Mapping[Node, PlannedOp]) -> bool:
    """Tell whether a reader of `slot` may rank its values.

    Clipping makes the largest values equal, which changes a ranking. Whoever reads the model's results may rank them.
    """
    return any(
        reader.op == "output" or (reader in ops and ops[reader].demand.ranks_values)
        for reader in (readers(slot) if isinstance(slot, Node) else [slot[1]])
    )
