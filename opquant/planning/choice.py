"""Choosing the supported combination of formats, a `Row` of the target's table, that is closest to the scheme."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch.fx import Node

from opquant.core.demand import OUTPUT, Demand, PlannedOp, Role
from opquant.core.diagnostics import Kind
from opquant.core.formats import Format, Granularity
from opquant.core.schemes import Scheme
from opquant.planning.target import Target
from opquant.rules import OpQuantRule
from opquant.validators import Row
from opquant.validators.plan_checks import has_ports, shape_violations, version_violations

_FLOAT_BITS = 17  # the backend's own floating point ranks just above its widest integer activations
_GRANULARITIES = list(Granularity)


@dataclass(frozen=True)
class Choice:
    """The row taken, if any. `reason` says why that is not what the scheme asks for."""

    op: PlannedOp | None
    row: Row | None
    kind: Kind | None = None
    reason: str = ""


def choose(node: Node, demand: Demand, rule: OpQuantRule, scheme: Scheme, target: Target) -> Choice:
    """Return the row nearest to `scheme` that accepts `node`, or a fallback with the reason why none does."""
    if demand.with_role(Role.TABLE) and demand.shared and _saves_bytes_by_row(scheme):
        by_row = choose(node, demand.with_table_as_weight(), rule, scheme, target)
        if by_row.op and by_row.op.output and by_row.op.output.bits == scheme.activation_bits:
            return by_row
    rows = [row for row in target.rows(rule.backend_op) if has_ports(row, demand)]
    if demand.inputs or demand.outputs:
        rows = [row for row in rows if _is_on_time(row, demand, scheme)]
    rows.sort(key=lambda row: _distance(row, demand, scheme))
    refusals: list[tuple[Row, str]] = []
    for row in rows:
        op = PlannedOp(node, rule.backend_op, demand, {name: port.format for name, port in row.ports.items()})
        reason = next(_objections(row, op, rule, target), None)
        if reason is None:
            return _accepted(op, row, scheme, refusals, target)
        refusals.append((row, reason))
    reason = refusals[0][1] if refusals else f"{target.name} has no {rule.backend_op} for the scheme {scheme}"
    return Choice(None, None, Kind.FALLBACK, reason)


def _saves_bytes_by_row(scheme: Scheme) -> bool:
    """Tell whether a lookup table is smaller with the weights' bits than with the activations' bits."""
    return bool(scheme.activation_bits and scheme.weight_bits and scheme.weight_bits < scheme.activation_bits)


def _objections(row: Row, op: PlannedOp, rule: OpQuantRule, target: Target) -> Iterator[str]:
    yield from version_violations(row, target.version)
    yield from shape_violations(row, op.node, op.demand)
    formats = {(operand.node, op.formats[operand.port]) for operand in op.demand.inputs}
    if len(formats) > len({operand.node for operand in op.demand.inputs}):
        yield f"{op.backend_op} would read one tensor in two formats"
    if op.inputs or op.output:
        yield from rule.objections(op)


def _accepted(op: PlannedOp, row: Row, scheme: Scheme, refusals: list[tuple[Row, str]], target: Target) -> Choice:
    """Return the choice of `row`, with a reason if its formats differ from those that `scheme` asks for."""
    *bits, coarser = _distance(row, op.demand, scheme)
    if not any(bits) and not coarser:
        return Choice(op, row)
    closer = [(other, why) for other, why in refusals if _distance(other, op.demand, scheme) < (*bits, coarser)]
    why = closer[0][1] if closer else f"{op.backend_op} has no form for the scheme {scheme}"
    formats = ", ".join(f"{name} {op.formats[name] or 'float'}" for name, _ in _judged(op.demand))
    # Schemes promise the finest weight scales that each layer allows, so coarser ones break no promise,
    # unless the whole chip lacks the finer ones.
    too_old = any(other.since > target.version for other, _ in closer)
    return Choice(op, row, Kind.CHANGED if any(bits) or too_old else Kind.NOTE, f"{why}, so it runs with {formats}")


def _judged(demand: Demand) -> list[tuple[str, Role]]:
    """Return the ports whose formats the scheme sets, each with its role as an activation or a weight."""
    judged = (operand for operand in demand.inputs if operand.role is not Role.BIAS)
    ports = {operand.port: Role.ACTIVATION if demand.is_activation(operand) else Role.WEIGHT for operand in judged}
    ports.pop("shift", None)
    return [*ports.items(), *([(OUTPUT, Role.ACTIVATION)] if demand.outputs else [])]


def _is_on_time(row: Row, demand: Demand, scheme: Scheme) -> bool:
    """Tell whether the row's activations are static, dynamic or float as the scheme's are.

    Float rows also suit a dynamic scheme, under which tensors are float between the layers. Those of a lookup whose
    table has its own scales suit every scheme.
    """
    formats = [row.ports[name].format for name, role in _judged(demand) if role is Role.ACTIVATION]
    if not any(formats):
        is_lookup = demand.with_role(Role.TABLE) is not None and not demand.shared
        return not scheme.activation_bits or scheme.dynamic or is_lookup
    return bool(scheme.activation_bits) and any(format.dynamic for format in formats if format) == scheme.dynamic


def _distance(row: Row, demand: Demand, scheme: Scheme) -> tuple[int, ...]:
    """Return how far `row` lies from `scheme`, as a sort key in which lower is better.

    The bits of the op's main input and output count first, then those of its other ports, then the weight's
    granularity. Losing bits is worse than gaining them.
    """

    def gap(format: Format | None, wanted: int | None) -> int:
        missing = (wanted or _FLOAT_BITS) - (format.bits if format else _FLOAT_BITS)
        return _FLOAT_BITS * missing if missing > 0 else -missing

    main = others = coarser = 0
    for name, role in _judged(demand):
        format = row.ports[name].format
        if role is Role.WEIGHT:
            others += gap(format, scheme.weight_bits)
            if format is not None:
                steps = _GRANULARITIES.index(scheme.granularity) - _GRANULARITIES.index(format.granularity)
                coarser += 2 * (steps if steps >= 0 else len(_GRANULARITIES))
                coarser += scheme.block_size not in (None, format.block_size)
        elif name == OUTPUT and format is None:
            continue  # the accumulator is rescaled to float, which loses nothing
        elif format is None and scheme.dynamic:
            coarser += demand.with_role(Role.WEIGHT) is not None  # only a layer gains by dynamic activations
        elif name in ("input", OUTPUT):
            main += gap(format, scheme.activation_bits)
        else:
            others += gap(format, (scheme.other_bits if name == "other" else None) or scheme.activation_bits)
    return main, others, coarser
