"""From a plan to its report."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType

from torch import Tensor
from torch.fx import Node

from opquant.calibration import histogram
from opquant.calibration.blueprint import Activation, Point
from opquant.calibration.encodings import Encodings
from opquant.calibration.ranges import NotCalibrated
from opquant.core.demand import OUTPUT
from opquant.core.diagnostics import Diagnostic, Kind
from opquant.core.formats import Format, Granularity
from opquant.core.graph import is_tensor, value
from opquant.core.provenance import module_path
from opquant.engine.profile import Measured
from opquant.planning.plan import Plan
from opquant.planning.planner import Planner
from opquant.report import Report
from opquant.report.data import Op, Requantization, Spread

_BINS = 36


def report(
    planner: Planner,
    plan: Plan,
    found: Sequence[Diagnostic],
    encodings: Encodings | None = None,
    measured: Mapping[str, Measured] = MappingProxyType({}),
) -> Report:
    target, scheme = planner.target, str(planner.selection.default or "float")
    explained = {each.node: each for each in reversed(found) if each.kind not in (Kind.RANGE, Kind.ACCURACY)}

    def op_of(node: Node) -> Op:
        planned, why, own = plan.ops.get(node), explained.get(node.name), measured.get(node.name)
        ports = (
            [*(each.port for each in planned.demand.inputs), *[OUTPUT][: len(planned.demand.outputs)]]
            if planned
            else []
        )
        return Op(
            node.name,
            module_path(node),
            str(node.target).removeprefix("aten."),
            planned.backend_op if planned else "",
            plan.requests[node].setting or "the default scheme",
            {port: str(planned.formats[port] or "float") for port in ports} or {OUTPUT: "integers"} if planned else {},
            why.reason if why else "",
            planned is None and (not target.runs_float or (why is not None and why.kind is Kind.FALLBACK)),
            _spread(encodings, plan.points.get(node), own) if encodings else None,
            own.decibels if own else None,
        )

    requantizations = tuple(
        Requantization(slot[0].name, slot[1].name, str(made.format), str(group.format))
        for slot, group in plan.groups.items()
        if not isinstance(slot, Node) and (made := plan.groups.get(slot[0], group)) is not group
    )
    return Report(target.name, scheme, *_sizes(plan), tuple(found), tuple(map(op_of, plan.requests)), requantizations)


def _sizes(plan: Plan) -> tuple[int, int]:
    """Of the constants that the ops read, in float and as they will be stored."""
    formats: dict[Node, set[Format | None]] = {}
    for edge in plan.constants:
        own = plan.points[edge].format if edge in plan.points else None
        formats.setdefault(edge[0], set()).add(own if isinstance(own, Format) else None)

    def size(constant: Tensor, format: Format | None) -> int:
        if format is None or format.stays_float:
            return constant.numel() * constant.element_size()
        per_channel = constant.shape[format.axis] if format.granularity is Granularity.CHANNEL else 1
        scales = constant.numel() // format.block_size if format.block_size else per_channel
        return constant.numel() * format.bits // 8 + scales * (
            (1 if format.block_steps else 4) + (scales > 1 and not format.symmetric)
        )

    tensors = {node: value(node) for node in formats if is_tensor(node)}
    after = sum(size(tensor, format) for node, tensor in tensors.items() for format in formats[node])
    return sum(size(tensor, None) for tensor in tensors.values()), after


def _spread(encodings: Encodings, point: Point | None, measured: Measured | None) -> Spread | None:
    if not isinstance(point, Activation):
        return None
    tie = encodings.blueprint.ties[point.tie]
    try:
        (low, high), bounds = encodings.ranges.extremes(tie), encodings[point.name].bounds
    except NotCalibrated:
        return None
    counts = encodings.ranges.pooled(tie).counts
    counts = measured.counts if counts is None and measured else counts
    return Spread(low, high, bounds, () if counts is None else histogram.linear(counts, low, high, _BINS))
