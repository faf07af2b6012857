"""The state of a quantization: everything that decides the converted graph."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch.fx import GraphModule, Node

from opquant.calibration.encodings import Choices
from opquant.calibration.statistics import Calibration
from opquant.core.diagnostics import Diagnostic
from opquant.core.schemes import AUTO, Scheme
from opquant.planning.plan import Plan
from opquant.planning.planner import Planner, Widened
from opquant.planning.target import Target

Schemes = Mapping[Node, Scheme | None]  # another scheme for some nodes, with `None` for float


@dataclass(frozen=True, eq=False)
class State:
    """A float graph with its plan, its statistics and the decisions of the steps.

    No step changes a state. It proposes an edit, and the runner makes a new state from that. Only the storage of the
    graph's constants may change in place, as when they are parted from the user's model. All fields but `graph` and
    `plan` refer to nodes and points by name, so they hold for any copy of the graph.

    Attributes:
        graph: computes what the user's model does, though steps may have rescaled or rotated its weights.
        plan: what `planner` makes of `graph` and `widened`.
        widened: the nodes to which a step has given another scheme than the user's selectors do.
        calibration: the statistics that have been collected so far.
        choices: the ranges, codes and bias corrections that steps have chosen in place of the defaults.
        added: the layers that steps have added.
        steps: the names of the steps that were kept.
        notes: what the report tells the user about the steps' edits.
    """

    graph: GraphModule
    planner: Planner
    plan: Plan
    widened: Widened = field(default_factory=dict)
    calibration: Calibration = field(default_factory=Calibration)
    choices: Choices = field(default_factory=dict)
    added: frozenset[str] = frozenset()
    steps: tuple[str, ...] = ()
    notes: tuple[Diagnostic, ...] = ()

    def __deepcopy__(self, memo: dict[int, object]) -> "State":
        return self

    @property
    def target(self) -> Target:
        return self.planner.target

    def scheme_of(self, node: Node) -> Scheme | None:
        """Return the scheme of a node whose precision is left to the steps, or `None` if a selector names it."""
        request = self.planner.selection.request(node)
        scheme = self.widened.get(node.name, request.scheme) if request.setting is None else None
        return self.plan.requests[node].scheme if scheme == AUTO and node in self.plan.requests else scheme

    def is_given(self, tensor: Node) -> bool:
        """Tell whether the user has set the encoding of `tensor`, or of a tensor that is tied to it."""
        group = self.plan.groups.get(tensor)
        return group is not None and any(self.plan.points[slot].name in self.planner.given for slot in group.slots)

    def widened_by(self, schemes: Schemes) -> Widened:
        """Return `widened` with the `schemes` of some more nodes."""
        return {**self.widened, **{node.name: scheme for node, scheme in schemes.items()}}

    def plan_with(self, schemes: Schemes) -> Plan:
        """Return the plan that the graph would have if these nodes had these `schemes`."""
        return self.planner.plan(self.graph, self.widened_by(schemes))
