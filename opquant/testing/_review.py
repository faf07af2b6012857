"""The checks of a rule that need no backend: it annotates a generated graph, converts, and agrees with its table."""

import warnings
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.fx import Node
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

from opquant import api
from opquant.analysis.metrics import sqnr
from opquant.core import execution
from opquant.core import graph as fx
from opquant.core.demand import OUTPUT, Demand, Operand, Role
from opquant.core.diagnostics import Kind
from opquant.core.errors import first_line
from opquant.core.torch_private import pytree, schema
from opquant.quantizer.validation import validate
from opquant.rules import OpQuantRule, Pattern
from opquant.targets import Target
from opquant.testing._cases import Subject, row_for
from opquant.validators.plan_checks import has_ports, shape_violations

_FLOOR = 10.0  # decibels; at 8 bits only a wrong annotation is further from float


def faults(target: Target, rule: OpQuantRule, subjects: list[Subject], convert: bool = True) -> Iterator[str]:
    """Yield a message for each fault of the rule on the subjects in `found`. Each message says what to change."""
    if not subjects:
        # An operator that reads no tensor becomes a constant before any rule sees it.
        if any(isinstance(op, Pattern) or "Tensor" in str(schema(op)).partition("->")[0] for op in rule.aten_ops):
            yield (
                f"no graph can be generated for {rule.aten_ops[0]}; pass examples={{op: (its, arguments)}}, "
                "or name such a dict with --examples"
            )
        return
    first = subjects[0]
    if not isinstance(first.demand, Demand):
        yield f"annotate_fn returns {type(first.demand).__name__}; return a Demand, as the shapes in opquant.rules do"
        return
    if early := [*_of_demand(first), *_against_rows(target, rule, subjects)]:
        yield from early
    elif convert:
        yield from _of_conversion(target, rule, subjects)


def _of_demand(subject: Subject) -> Iterator[str]:
    """Yield the faults in the `Demand` that the rule returns for `subject`."""
    node, demand = subject.node, subject.demand
    for tensor in (*(operand.node for operand in demand.inputs), *demand.outputs):
        if not fx.is_float(tensor):
            yield f"annotate_fn observes '{tensor}', which is no float tensor; leave integers out of the Demand"
            return
    for tensor in set(filter(fx.is_float, node.all_input_nodes)) - {operand.node for operand in demand.inputs}:
        if demand.shared:
            yield f"the results share the operands' encoding, and '{tensor}' is not among those; add it to the Demand"
    if (weight := demand.with_role(Role.WEIGHT)) and fx.is_constant(weight.node):
        shares = [_share_reached(subject, weight, axis) for axis in range(fx.value(weight.node).dim())]
        if not 0 <= weight.axis < len(shares) or shares[weight.axis] > 1.5 * min(shares):
            best = shares.index(min(shares))
            yield f"the weight's output channels lie along another axis; set the Operand's axis to {best}"
    if demand.shared and not demand.adds_values and demand.inputs and demand.outputs:
        values = _values(subject)
        held = torch.cat([values[operand.node].flatten() for operand in demand.inputs])
        if not all(torch.isin(values[output], held).all() for output in demand.outputs):
            yield "the results hold values that no operand does, so they need a range of their own; use `unary`"


def _values(subject: Subject) -> dict[Node, Tensor]:
    """Return the value of every node of the subject's graph on its probe's inputs."""
    graph = subject.node.graph
    values = dict(zip(graph.find_nodes(op="placeholder"), graph.process_inputs(*subject.probe.inputs), strict=True))
    with torch.no_grad():
        execution.walk(graph.nodes, values, execution.evaluate, released={})
    return values


def _share_reached(subject: Subject, weight: Operand, axis: int) -> float:
    """Return the share of the result's channels that change with the weight's first slice along `axis`."""
    values, node = _values(subject), subject.node
    values[weight.node] = values[weight.node].detach().clone()
    values[weight.node].select(axis, 0).add_(1)
    changed = pytree.tree_leaves(execution.evaluate(node, values))[0] != pytree.tree_leaves(values[node])[0]
    # A whole channel changes, so count the indices reached on the result's most selective axis.
    return (
        min(
            float(changed.movedim(result_axis, 0).reshape(changed.shape[result_axis], -1).any(1).float().mean())
            for result_axis in (min(1, changed.dim() - 1), -1)
        )
        if changed.any()
        else 1.0
    )


def _against_rows(target: Target, rule: OpQuantRule, subjects: list[Subject]) -> Iterator[str]:
    """Yield the faults in which the rule and its rows of the table disagree."""
    demand, rows = subjects[0].demand, target.rows(rule.backend_op)
    ports = {operand.port for operand in demand.inputs} | ({OUTPUT} if demand.outputs else set())
    if not any(has_ports(row, demand) for row in rows):
        yield f"no row of the table has the rule's ports {sorted(ports)}; add one, or change the rule's backend_op"
    for row in (row for row in rows if has_ports(row, demand)):
        if demand.shared and len({row.ports[name].format for name in ports}) > 1:
            yield "the rule shares one encoding, and a row has different formats on those ports; change one of the two"
        if demand.shared and any(row.ports[name].fixed for name in ports):
            yield "the rule passes its operand's encoding on, and a row fixes one; use `unary` or `fixed_output`"
        reasons = [next(shape_violations(row, subject.node, subject.demand), "") for subject in subjects]
        if all(reasons) and "axis" in reasons[0]:
            yield f"{reasons[0]}; set the axis of the row's format to that of the rule"


def _of_conversion(target: Target, rule: OpQuantRule, subjects: list[Subject]) -> Iterator[str]:
    """Convert the first usable subject, and yield a fault if that fails, is invalid or is far from float."""
    usable = [
        (candidate, scheme)
        for scheme in target.schemes
        for candidate in subjects
        if row_for(target, rule, candidate, scheme)[0]
    ]
    if not usable:
        yield "no scheme finds a row that the table and validate_fn accept; add a row, or pass examples= that fit one"
        return
    subject, scheme = usable[0]
    module, inputs = subject.probe.module, subject.probe.inputs
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            prepared = api.prepare(module, inputs, target=target, scheme=scheme.name)
            prepared(*inputs)
            converted = convert_pt2e(prepared)
            closeness = min(map(sqnr, *(pytree.tree_leaves(run(*inputs)) for run in (module, converted))))
    except Exception as error:
        yield f"it does not convert at {scheme}: {first_line(error)}"
        return
    yield from (
        f"at {scheme}, {finding.reason}" for finding in validate(converted, target) if finding.kind is Kind.INVALID
    )
    if closeness < _FLOOR:
        yield f"at {scheme} the result is {closeness:.0f} dB from float; check the rule's shape and any fixed range"
