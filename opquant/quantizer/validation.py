"""Checking a converted graph against a target."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from torch.fx import GraphModule, Node

from opquant.core import diagnostics
from opquant.core.constants import copy_of
from opquant.core.demand import OUTPUT, PlannedOp
from opquant.core.diagnostics import Diagnostic, Kind
from opquant.core.errors import QuantizationError
from opquant.core.graph import makes_tensors, readers, stored, value
from opquant.core.provenance import is_off_chip
from opquant.core.qdq import holds_constant, is_dequantize, is_quantize, is_requantizing_cast, read_encoding
from opquant.observers.observer import FINDINGS, is_prepared
from opquant.rewrites.patterns import collapse
from opquant.rules import OpQuantRule, Pattern, Registry
from opquant.targets import Target, get_target
from opquant.validators import plan_checks, scale_checks
from opquant.validators.scale_checks import ConvertedOp, Violation


def validate(
    converted: GraphModule, target: str | Target, *, rules: Registry | Iterable[OpQuantRule] = ()
) -> list[Diagnostic]:
    """Return what is wrong with the scales and formats of a converted graph, whichever quantizer made it.

    An empty list means that every quantized op that has a rule meets a row of the target's table.
    """
    target = get_target(target)
    registry = target.rules.extended(rules)
    if not isinstance(converted, GraphModule) or is_prepared(converted):
        raise QuantizationError("validate takes a converted graph. Pass what convert_pt2e returns.")
    _fill_values(converted)
    findings: list[Diagnostic] = list(converted.meta.get(FINDINGS, ()))
    if any(isinstance(op, Pattern) for op in registry):
        collapse(converted := copy_of(converted), registry)
    has_halves = any(port.format and port.format.half_scales for row in target.table for port in row.ports.values())
    for node in converted.graph.nodes:
        if is_quantize(node) or is_dequantize(node):
            violations = scale_checks.encoding_violations(read_encoding(node), has_halves)
            findings += [diagnostics.at(_concerned(node), Kind.INVALID, *violation) for violation in violations]
        elif makes_tensors(node) and node.target in registry and not (is_off_chip(node) or is_requantizing_cast(node)):
            violations = _op_violations(node, registry, target)
            findings += [diagnostics.at(node, Kind.INVALID, *violation) for violation in violations]
    return list(dict.fromkeys(findings))


def _fill_values(converted: GraphModule) -> None:
    """Give each dequantize node a fake value. torchao's own observers write such nodes without one."""
    for node in filter(is_dequantize, converted.graph.nodes):
        if value(node) is None:
            source = node.all_input_nodes[0]
            while is_quantize(source) or (value(source) is None and source.op != "get_attr"):  # a requantizing cast
                source = source.all_input_nodes[0]
            node.meta["val"] = value(source) if value(source) is not None else stored(source).to("meta").float()


def _concerned(node: Node) -> Node:
    """Return the user's op that a quantize or dequantize node belongs to: its producer, or else its first reader."""
    source = node
    while is_quantize(source) or is_dequantize(source):
        source = source.all_input_nodes[0]
    if source.op == "call_function":
        return source
    while (is_quantize(node) or is_dequantize(node)) and readers(node):
        node = readers(node)[0]
    return node


def _op_violations(node: Node, registry: Registry, target: Target) -> Iterator[Violation]:
    rule = registry[node.target]
    demand = rule.annotate_fn(node)
    match readers(node):
        case [clamp] if (
            clamp.target in registry and (rule.backend_op, registry[clamp.target].backend_op) in target.fusions
        ):
            demand = replace(demand, outputs=(clamp,))
    op = ConvertedOp.read(demand)
    if not op.encodings or _is_boundary(op):
        return
    reasons = []
    for row in target.rows(rule.backend_op):
        if not plan_checks.has_ports(row, demand):
            continue
        # A float result may be quantized for the next op.
        judged = [(name, encoding) for name, encoding in op.ports() if name != OUTPUT or row.ports[name].format]
        if not all(scale_checks.fits(row.ports[name].format, encoding) for name, encoding in judged):
            continue
        planned = PlannedOp(node, rule.backend_op, demand, {name: port.format for name, port in row.ports.items()})
        refusals = [
            *plan_checks.version_violations(row, target.version),
            *plan_checks.shape_violations(row, node, demand),
            *rule.objections(planned),
        ]
        if not refusals:
            yield from scale_checks.row_violations(row, op)
            return
        reasons += refusals
    formats = ", ".join(f"{name} {encoding.format if encoding else 'float'}" for name, encoding in op.ports())
    reason = reasons[0] if reasons else f"{target.name} has no {rule.backend_op} with {formats}"
    yield reason, f"Quantize the float model with OpQuantizer({target.name!r}, ...), which takes a legal format"


def _is_boundary(op: ConvertedOp) -> bool:
    """Tell whether `op` is a float op that merely has a quantized neighbour."""
    tensors = [*(operand.node for operand in op.demand.inputs), *op.demand.outputs]
    has_codes = any(is_dequantize(tensor) and holds_constant(tensor) for tensor in tensors)
    return not has_codes and any(tensor not in op.encodings for tensor in tensors)
