"""Choose a supported combination of formats for each op, and group the tensors that must share an encoding.

An op's rule gives a `Demand`, which lists the tensors to quantize. Each `Row` of the target's table is one combination
of formats that the backend supports.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch.fx import Graph, Node

from opquant.core import diagnostics
from opquant.core.demand import Demand, PlannedOp, Role
from opquant.core.diagnostics import NOTHING_TO_DO, Diagnostic, Kind
from opquant.core.errors import QuantizationError
from opquant.core.formats import Float
from opquant.core.graph import (
    is_annotated,
    is_constant,
    is_float,
    makes_tensors,
    other_float_type,
    readers,
    stored,
    value,
)
from opquant.core.provenance import origin
from opquant.core.schemes import Scheme
from opquant.core.traits import Trait, has, passes_values
from opquant.planning import choice, floats, indices, ties
from opquant.planning.plan import Solution
from opquant.planning.selectors import Request
from opquant.planning.target import Target
from opquant.rules import OpQuantRule
from opquant.validators import Row

_AS_INTEGERS = "Pass indices as an integer input of their own"


@dataclass
class _Entry:
    """An op that is to be quantized, before its formats are chosen."""

    rule: OpQuantRule
    demand: Demand
    scheme: Scheme
    follows: bool = False  # it takes its neighbours' bit width: no selector names it, and it is a move or fused clamp


def solve(
    graph: Graph,
    target: Target,
    rules: Mapping[object, OpQuantRule],
    request_of: Callable[[Node], Request],
    skip: Callable[[Node], bool],
) -> Solution:
    """Plan the nodes that no other quantizer has claimed and that `skip` does not exclude, in linear time."""
    entries: dict[Node, _Entry] = {}
    findings: dict[Node, Diagnostic] = {}
    in_float: list[Node] = []
    requests: dict[Node, Request] = {}
    cast_of = indices.exact_tensors(graph)  # each tensor that must stay unrounded, with the cast that needs it so
    attending = floats.attention_products(graph) if target.runs_float else set()

    def leave_in_float(node: Node, kind: Kind, reason: str, remedy: str) -> None:
        in_float.append(node)
        findings[node] = diagnostics.at(node, kind, reason, f"{remedy}. {target.skip_advice(node)}".rstrip(". "))

    for node in graph.nodes:
        if not makes_tensors(node) or is_annotated(node) or skip(node):
            continue
        request, rule = request_of(node), rules.get(node.target)
        requests[node] = request
        if request.scheme is None and request.reason:
            leave_in_float(node, Kind.NOTE, f"{request.reason}, so it runs in float", "Give it a scheme to quantize it")
        elif request.scheme is None:
            setting = request.setting or "the default scheme"
            leave_in_float(node, Kind.NOTE, f"{setting} leaves it in float", "Give it a scheme to quantize it")
        elif indices.is_shielding_copy(node):
            reason = "it copies a tensor that becomes indices, so that only the copy is quantized"
            leave_in_float(node, Kind.NOTE, reason, NOTHING_TO_DO)
        elif node in cast_of and request.setting is None:  # a selector that names it overrules this
            reason = f"'{cast_of[node].name}' turns its values into integers, which any rounding error would shift"
            kind, remedy = (Kind.NOTE, NOTHING_TO_DO) if target.runs_float else (Kind.FALLBACK, _AS_INTEGERS)
            leave_in_float(node, kind, f"{reason}, so it stays in float", remedy)
        elif rule is None and target.runs_float and not _may_hold_layers(node, node in attending):
            leave_in_float(node, Kind.NOTE, f"{target.name} runs {node.target} in float", NOTHING_TO_DO)
        elif rule is None:
            leave_in_float(node, Kind.FALLBACK, *_unknown(node, target))
        elif (dtype := other_float_type(node)) is not None:
            reason = f"it computes in {dtype}, and only float32 is quantized, so it stays on the CPU"
            leave_in_float(node, Kind.FALLBACK, reason, "Keep the model in float32")
        else:
            entries[node] = _entry(node, rule, request, request.scheme)

    fused = _fusions(entries, target, request_of)
    _spread_widths(entries)

    ops: dict[Node, PlannedOp] = {}
    rows: dict[Node, Row] = {}
    for node, entry in entries.items():
        chosen = choice.choose(node, entry.demand, entry.rule, entry.scheme, target)
        if chosen.op is None or chosen.row is None:
            if target.runs_float and not entry.demand.with_role(Role.WEIGHT):
                leave_in_float(node, Kind.NOTE, f"{chosen.reason}, so it runs in float", NOTHING_TO_DO)
            else:
                remedy = "Change the model or the scheme to meet that, or accept the op on the CPU"
                leave_in_float(node, Kind.FALLBACK, f"{chosen.reason}, so it stays in float on the CPU", remedy)
            continue
        ops[node], rows[node] = chosen.op, chosen.row
        if chosen.kind is not None:
            remedy = f"To accept this, select a scheme with these formats for node '{origin(node).name}'"
            findings[node] = diagnostics.at(
                node, chosen.kind, chosen.reason, NOTHING_TO_DO if chosen.kind is Kind.NOTE else remedy
            )

    for node, reason in list(floats.better_in_float(graph, ops)) if target.runs_float else ():
        del ops[node]
        leave_in_float(node, Kind.NOTE, f"{reason}, so it runs in float", NOTHING_TO_DO)

    fused = {node: clamp for node, clamp in fused.items() if node in ops and clamp in ops}
    groups = ties.share(ops, rows, fused, target.marks_fused)
    findings |= {node: overflow for node, op in ops.items() if (overflow := _overflowing_constant(op, target))}
    for node, setting in _without_effect(requests, ops, findings):
        reason = f"{setting} asks for {requests[node].scheme} and quantizes nothing: {findings[node].reason}"
        findings[node] = diagnostics.at(
            node, Kind.CHANGED, reason, "Remove that setting, or add an OpQuantRule for the op"
        )
    if not any(map(makes_tensors, graph.nodes)):
        reason = "the model only returns its inputs or constants, so there is nothing to quantize"
        findings[graph.output_node()] = diagnostics.at(graph.output_node(), Kind.NOTE, reason, NOTHING_TO_DO)
    constants = [(operand, node) for node in requests for operand in node.all_input_nodes if operand.op == "get_attr"]
    return Solution(
        ops, groups, in_float, [findings[node] for node in graph.nodes if node in findings], requests, constants
    )


def _without_effect(
    requests: Mapping[Node, Request], ops: Mapping[Node, PlannedOp], findings: Mapping[Node, Diagnostic]
) -> list[tuple[Node, str]]:
    """Return the first node and the setting of each selector that quantizes nothing.

    Such a selector gives a scheme only to nodes that stay in float with just a note.
    """
    chosen: dict[str, list[Node]] = {}
    for node, request in requests.items():
        if request.setting and request.scheme:
            chosen.setdefault(request.setting, []).append(node)
    return [
        (nodes[0], setting)
        for setting, nodes in chosen.items()
        if all(node not in ops and findings[node].kind is Kind.NOTE for node in nodes)
    ]


def _entry(node: Node, rule: OpQuantRule, request: Request, scheme: Scheme) -> _Entry:
    demand = rule.annotate_fn(node)
    if not isinstance(demand, Demand):
        raise QuantizationError(
            f"annotate_fn of {rule.backend_op} returned {type(demand).__name__}. "
            "Return a Demand, as the shapes in opquant.rules do."
        )
    for tensor in (*(operand.node for operand in demand.inputs), *demand.outputs):
        if not is_float(tensor):
            raise QuantizationError(
                f"annotate_fn of {rule.backend_op} asks to observe '{tensor}', which is no float tensor. "
                "Leave integers and scalars out of the Demand."
            )
    return _Entry(rule, demand, scheme, follows=demand.shared and request.setting is None)


def _may_hold_layers(node: Node, is_in_attention: bool) -> bool:
    """Tell whether `node` is control flow or a product with a weight, which a user expects to be quantized.

    The weight may be a slice of a larger constant, as in a mixture of experts that stores all experts in one tensor.
    In attention, a constant with a matrix for each head or position is no weight, but keys, queries or values.
    """

    def is_weight(operand: Node) -> bool:
        while (passes_values(operand) or has(operand, Trait.CAST)) and not _makes_activation(operand):
            operand = operand.all_input_nodes[0]
        return operand.op == "get_attr" and is_constant(operand) and is_float(operand) and value(operand).dim() > 1

    has_body = any(operand.op == "get_attr" and value(operand) is None for operand in node.all_input_nodes)
    weights = [x for x in node.all_input_nodes if is_weight(x) and not (is_in_attention and value(x).dim() > 2)]
    # A library's own op that reads a stack of matrices is a mixture of experts.
    is_mixture = getattr(node.target, "namespace", "aten") != "aten" and any(
        value(weight).dim() > 2 for weight in weights
    )
    return has_body or is_mixture or (has(node, Trait.LAYER | Trait.PRODUCT) and bool(weights))


def _makes_activation(node: Node) -> bool:
    """Tell whether `node` gives an activation even if its first operand is a constant.

    An embedding does, and so does a `cat` that puts a stored vector, such as a class token, before the data.
    """
    return node.target is torch.ops.aten.embedding.default or node.target is torch.ops.aten.cat.default


def _overflowing_constant(op: PlannedOp, target: Target) -> Diagnostic | None:
    """Return a finding if a constant of `op` overflows the backend's own floating point.

    In a `where`, a sum or an op that only moves values, a very negative constant is taken for a mask. It is not
    reported, since it still masks as minus infinity.
    """
    limit, name = torch.finfo(target.float_type).max, Float(target.float_type)
    may_mask = op.node.target in (torch.ops.aten.where.self, torch.ops.aten.add.Tensor) or op.demand.shared
    for operand in op.demand.inputs if target.float_type != torch.float32 else ():
        if op.formats[operand.port] is None and is_constant(operand.node) and value(operand.node).numel():
            low, high = map(float, stored(operand.node).detach().aminmax())
            if (reach := max(high, 0 if may_mask else -low)) > limit and operand.role is not Role.BIAS:
                reason = f"its constant of {reach:.4g} overflows the backend's {name}, which ends at {limit:g}"
                return diagnostics.at(op.node, Kind.RANGE, reason, "Use a smaller number, or an integer scheme")
    return None


def _unknown(node: Node, target: Target) -> tuple[str, str]:
    """Return the reason and the remedy for a node that has no rule."""
    if any(operand.op == "get_attr" and value(operand) is None for operand in node.all_input_nodes):
        return (
            f"the layers inside {node.target} are not quantized and stay in float on the CPU",
            "Move the control flow out of the exported model, or compute both branches and join them with torch.where",
        )
    part = "" if origin(node).target == node.target else f" (a part of {origin(node).target})"
    return (
        f"{target.name} has no rule for {node.target}{part}, so it stays in float on the CPU",
        "Add an OpQuantRule if the backend can run it, or write it with other ops",
    )


def _fusions(entries: Mapping[Node, _Entry], target: Target, request_of: Callable[[Node], Request]) -> dict[Node, Node]:
    """Map each op to the clamp that the backend fuses into it. The clamp must be the op's only reader."""
    fused = {}
    for node, entry in entries.items():
        match readers(node):
            case [clamp] if clamp in entries and entries[clamp].demand.outputs:
                if (entry.rule.backend_op, entries[clamp].rule.backend_op) in target.fusions:
                    fused[node] = clamp
                    entries[clamp].follows = request_of(clamp).setting is None
    return fused


def _spread_widths(entries: Mapping[Node, _Entry]) -> None:
    """Give each op that `follows` the widest activation bits among its producers, or else among its readers."""
    producers = {output: entry for entry in entries.values() for output in entry.demand.outputs}
    without_producer: dict[Node, _Entry] = {}

    def adopt(entry: _Entry, neighbours: list[_Entry]) -> None:
        widths = [other.scheme.activation_bits for other in neighbours if other.scheme.activation_bits]
        if widths and entry.scheme.activation_bits:
            entry.scheme = replace(entry.scheme, activation_bits=max(widths))

    for node, entry in entries.items():
        if entry.follows:
            sources = [operand.node for operand in entry.demand.inputs if entry.demand.is_activation(operand)]
            if known := [producers[source] for source in sources if source in producers]:
                adopt(entry, known)
            else:
                without_producer[node] = entry
                for output in entry.demand.outputs:
                    del producers[output]
    for entry in reversed(without_producer.values()):
        users = (user for output in entry.demand.outputs for user in readers(output))
        adopt(entry, [entries[user] for user in users if user in entries])
