"""The planner, which holds all settings that decide a graph's formats, and no state."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from types import MappingProxyType

import torch
from torch.fx import GraphModule, Node

from opquant.calibration.methods import Method
from opquant.core.diagnostics import NOTHING_TO_DO, Diagnostic, Kind, at, refuse_ops
from opquant.core.errors import QuantizationError, suggest
from opquant.core.formats import Encoding
from opquant.core.graph import is_constant, other_float_type
from opquant.core.provenance import origin
from opquant.core.schemes import AUTO, Scheme
from opquant.core.traits import Trait, has
from opquant.planning import choice, indices, points, solver
from opquant.planning.plan import Plan, Solution
from opquant.planning.quirks import Amendment
from opquant.planning.selectors import Request, Selection
from opquant.planning.target import Target
from opquant.rewrites.pipeline import rewrite
from opquant.rules import Registry

Widened = Mapping[str, Scheme | None]  # by node name: another scheme than the selectors give, or float


@dataclass(frozen=True)
class Planner:
    """The settings by which a graph is rewritten and planned for one target.

    `method_of` returns a node's range method. `skips` is true for the nodes that are no part of the model, such as a
    loss. `given` holds the encodings that the user has fixed, by point.
    """

    target: Target
    rules: Registry
    selection: Selection
    method_of: Callable[[Node], Method]
    skips: Callable[[Node], bool]
    given: Mapping[str, Encoding] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for fault in self.target.fusion_faults(self.rules):
            raise QuantizationError(f"A rule does not suit {self.target.name}: {fault}.")

    def rewrite(self, module: GraphModule) -> None:
        """Bring the graph, in place, into the ops that the target has, or raise if the target cannot run one at all."""
        decomposes = not self.target.runs_float
        exact = indices.not_to_rewrite(module.graph)

        def scheme_of(node: Node) -> Scheme | None:
            stays_exact = origin(node).name in exact and self.selection.request(node).setting is None
            return None if stays_exact else self._rewritten_for(node)

        rewrite(module, self.target.rewrites, self.rules, scheme_of, decomposes, self.meets_conditions)
        indices.branch_off_other_readers(module)
        refuse_ops(self.target.name, [node for node in self.target.lacking(module) if not self.skips(node)])

    def solve(self, module: GraphModule, widened: Widened = MappingProxyType({})) -> Solution:
        """Return the formats and ties of the graph's ops. `widened` gives some nodes another scheme.

        The target's amendments prevail over the default scheme and the steps, but not over a selector.
        """

        chosen = functools.cache(lambda: self.target.choose_schemes(module.graph) if self.target.choose_schemes else {})

        def request(node: Node) -> Request:
            asked = Request(widened[node.name], "tuning") if node.name in widened else self.selection.request(node)
            for head in _heads(node) if asked.setting is None and asked.scheme else ():
                if (scheme := request(head).scheme) and scheme.weight_bits in self.target.tied_bits:
                    return Request(scheme, None)  # so that the two are stored once
            if asked.scheme != AUTO:
                return asked
            static = Amendment(self.target.scheme("8a8w"), "")
            own = static if self._needs_given(node) else chosen().get(node, static)
            return Request(own.scheme, asked.setting, own.reason)

        amendments = self.target.amend(module.graph, lambda node: request(node).scheme)
        amended = {
            node: Request(amendment.scheme, self.target.name)
            for node, amendment in amendments.items()
            if self.selection.request(node).setting is None
        }
        solution = solver.solve(
            module.graph, self.target, self.rules, lambda node: amended.get(node) or request(node), self.skips
        )
        explanations = [
            _explained(node, amendment, self.selection.request(node))
            for node, amendment in amendments.items()
            if node in amended or not amendment.optional
        ]
        return replace(solution, diagnostics=explanations + solution.diagnostics)

    def plan(self, module: GraphModule, widened: Widened = MappingProxyType({})) -> Plan:
        return points.planned(module.graph, self.solve(module, widened), self.target, self.method_of, self.given)

    def require_given(self, plan: Plan) -> None:
        """Raise an error if a `given` encoding names no quantized activation of `plan`."""
        known = plan.blueprint.activations
        for name in self.given.keys() - known.keys():
            raise QuantizationError(
                f"encodings= names {name!r}, which is no quantized activation of this graph. {suggest(name, known)}"
            )

    def accepts(self, plan: Solution, node: Node, scheme: Scheme) -> bool:
        """Tell whether the target's table has a row that runs a planned op at `scheme`."""
        chosen = choice.choose(node, plan.ops[node].demand, self.rules[node.target], scheme, self.target)
        return chosen.kind in (None, Kind.NOTE)

    def _needs_given(self, node: Node) -> bool:
        """Tell whether `node` must be static for a `given` encoding: its own, or that of an operand without a rule."""
        entering = (source for source in node.all_input_nodes if source.target not in self.rules)
        return node.name in self.given or any({source.name, source.target} & self.given.keys() for source in entering)

    def meets_conditions(self, node: Node) -> bool:
        """Tell whether `node` meets the conditions of some row of its op, or the op has no rows.

        The parts of a pattern that does not are left to their own rules.
        """
        rows = self.target.rows(self.rules[node.target].backend_op)
        return not rows or any(all(condition.holds(node) for condition in row.conditions) for row in rows)

    def _rewritten_for(self, node: Node) -> Scheme | None:
        """Return the scheme for which `node` is rewritten, or `None` to leave it as it is.

        A node is not rewritten if it stays in float, or if only the user has a rule for it.
        """
        if self.skips(node) or other_float_type(node):
            return None
        if node.target in self.rules and node.target not in self.target.rules:
            return None
        return self.selection.request(node).scheme


def _heads(node: Node) -> list[Node]:
    """Return the linear layers whose weight is the table of `node`, if that is a lookup."""
    table = node.args[0] if node.target is torch.ops.aten.embedding.default else None
    users = table.users if is_constant(table) else ()
    return [user for user in users if has(user, Trait.LINEAR) and user.args[1] is table]


def _explained(node: Node, amendment: Amendment, request: Request) -> Diagnostic:
    needed, override = amendment.scheme or "float", amendment.override(node)
    if amendment.optional:
        return at(node, Kind.NOTE, f"{amendment.reason}, so it runs in {needed}", NOTHING_TO_DO)
    if request.setting is None:
        return at(node, Kind.CHANGED, f"{amendment.reason}, so it runs in {needed}", f"To accept this, pass {override}")
    reason = f"{amendment.reason}, so it needs {needed} there, and {request.setting} asks for {request.scheme}"
    return at(node, Kind.INVALID, reason, f"To load it there, pass {override}")
