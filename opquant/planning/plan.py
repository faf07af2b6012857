"""The plan: which tensors are quantized, in which formats, and which of them are tied to one encoding.

The solver works on graph nodes, and gives a `Solution` of `Slot`s and `Group`s. Naming these makes a `Point` of each
quantized slot and a `Tie` of each group. Points and ties hold no nodes, so they survive a copy of the graph. A `Plan`
is the solution together with them.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from torch.fx import GraphModule, Node

from opquant.calibration.blueprint import Blueprint, Floating, Point
from opquant.core.demand import PlannedOp
from opquant.core.diagnostics import Diagnostic
from opquant.core.formats import Encoding, Format
from opquant.core.graph import is_constant, readers
from opquant.planning.selectors import Request

Edge = tuple[Node, Node]  # a tensor and one of its readers
Slot = Node | Edge  # where an encoding can stand: on a node's result, or on an edge


def tensor_of(slot: Slot) -> Node:
    return slot if isinstance(slot, Node) else slot[0]


def node_of(slot: Slot) -> Node:
    """Return the node at which the slot's values are made or read."""
    return slot if isinstance(slot, Node) else slot[1]


@dataclass(eq=False)
class Group:
    """The slots that share one encoding, which become a `Tie`.

    The range covers the values of the `sources`. The other slots only repeat those values.
    """

    format: Format
    slots: list[Slot] = field(default_factory=list)
    sources: set[Slot] = field(default_factory=set)
    fixed: Encoding | None = None
    min_scale: float = 0.0
    exact: bool = False  # no observed value may be clipped
    floors: list[tuple["Group", float]] = field(default_factory=list)  # its scale is at least theirs times the factor
    steps_of: "Group | None" = None  # its scale is at least that group's


@dataclass(frozen=True)
class Solution:
    """A `Plan` before its points and ties are named: the formats of the ops, and the groups of their activations."""

    ops: Mapping[Node, PlannedOp]
    groups: Mapping[Slot, Group]
    off_chip: list[Node]  # the ops that stay in float, whether the CPU or the target itself runs them
    diagnostics: list[Diagnostic]
    requests: Mapping[Node, Request]  # the request for each op, quantized or not, in the graph's order
    constants: list[Edge]  # each stored tensor that one of those ops reads, with that op

    def is_own_result(self, tensor: Node) -> bool:
        """Tell whether `tensor` is the result of a planned op."""
        ops = self.ops
        return any(tensor in ops[node].demand.outputs for node in (tensor, *tensor.all_input_nodes) if node in ops)


@dataclass(frozen=True)
class Plan(Solution):
    """A solution with its blueprint. An edge that keeps its tensor's encoding has that tensor's point."""

    blueprint: Blueprint
    points: Mapping[Slot, Point]
    finish: Callable[[GraphModule], None] | None = None  # the target's `finish`

    @cached_property
    def applied(self) -> dict[Slot, Point]:
        """The points at which the converted graph quantizes, and the watched floats, by slot.

        A tensor that no planned op produces is quantized only on its edges if possible, so that float readers get it
        untouched.
        """

        def on_result(tensor: Node) -> bool:
            point = self.points.get(tensor)
            if point is None or isinstance(point, Floating):
                return False
            requantized = any(self.points.get((tensor, reader), point) is not point for reader in readers(tensor))
            return requantized or self.is_own_result(tensor)

        results = {slot for slot in self.points if isinstance(slot, Node) and on_result(slot)}
        return {
            slot: point
            for slot, point in self.points.items()
            if isinstance(point, Floating)
            or (
                slot in results
                if isinstance(slot, Node)
                else slot[0] not in results or self.points[slot[0]] is not point
            )
        }

    @cached_property
    def constant_nodes(self) -> dict[str, Node]:
        """The node of each constant that has a point, by that point's name."""
        return {point.name: tensor_of(slot) for slot, point in self.points.items() if is_constant(tensor_of(slot))}
