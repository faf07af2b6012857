"""The plan: which tensors are quantized, in which formats, and which of them share an encoding."""

from dataclasses import dataclass, field

from torch.fx import Node

from opquant.core.demand import PlannedOp
from opquant.core.diagnostics import Diagnostic
from opquant.core.formats import Encoding, Format
from opquant.quantizer.selectors import Request

# Where an encoding can stand: on a node's result, or on the edge from a tensor to one of its readers.
Slot = Node | tuple[Node, Node]


def tensor_of(slot: Slot) -> Node:
    return slot if isinstance(slot, Node) else slot[0]


@dataclass(eq=False)
class Group:
    """Activation slots with one encoding. Its range is that of the `sources`; the other slots repeat their values."""

    format: Format
    slots: list[Slot] = field(default_factory=list)
    sources: set[Slot] = field(default_factory=set)
    fixed: Encoding | None = None
    min_scale: float = 0.0
    exact: bool = False
    floors: list[tuple["Group", float]] = field(default_factory=list)  # its scale is at least theirs times the factor
    steps_of: "Group | None" = None  # the group whose scale it takes


@dataclass
class Plan:
    ops: dict[Node, PlannedOp]
    groups: dict[Slot, Group]
    off_chip: list[Node]
    diagnostics: list[Diagnostic]
    requests: dict[Node, Request]  # of all ops, quantized or not, in the graph's order
    constants: list[tuple[Node, Node]]  # each op with each constant that it reads
