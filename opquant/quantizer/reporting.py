"""Building the report of a plan."""

import importlib.metadata
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType

from torch import nn
from torch.fx import Node

from opquant.calibration import histogram
from opquant.calibration.blueprint import Activation, Point
from opquant.calibration.encodings import Encodings
from opquant.calibration.ranges import NotCalibrated
from opquant.core.demand import OUTPUT
from opquant.core.diagnostics import Diagnostic, Kind
from opquant.core.files import without_folders
from opquant.core.graph import is_idle_dropout
from opquant.core.provenance import module_path
from opquant.judging.profile import Measured
from opquant.planning.plan import Plan
from opquant.planning.planner import Planner
from opquant.report import Report, sizes
from opquant.report.data import Op, Requantization, Run, Spread

_BINS = 36
_PACKAGES = ("opquant", "torch", "torchao", "executorch")


def report(
    planner: Planner,
    plan: Plan,
    findings: Sequence[Diagnostic],
    encodings: Encodings | None = None,
    measured: Mapping[str, Measured] = MappingProxyType({}),
    shares: Mapping[str, float] = MappingProxyType({}),
    as_planned: Mapping[str, Node] = MappingProxyType({}),
) -> Report:
    """Build the report of `plan`, with its encodings and measurements if they are given.

    If the plan's graph has been given observers since, `as_planned` holds the nodes of a copy without them, by name.
    """
    target, scheme = planner.target, str(planner.selection.default or "float")
    explained = {
        finding.node: finding for finding in reversed(findings) if finding.kind not in (Kind.RANGE, Kind.ACCURACY)
    }

    def op_of(node: Node) -> Op:
        planned, why, measurement = plan.ops.get(node), explained.get(node.name), measured.get(node.name)
        ports = (
            [*(operand.port for operand in planned.demand.inputs), *[OUTPUT][: len(planned.demand.outputs)]]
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
            why.reason if why else plan.requests[node].reason,
            planned is None and (not target.runs_float or (why is not None and why.kind is Kind.FALLBACK)),
            _spread(encodings, plan.points.get(node), measurement) if encodings else None,
            measurement.decibels if measurement else None,
            shares.get(node.name),
            0 if planned and ports else target.is_portable(as_planned.get(node.name, node)),
        )

    requantizations = tuple(
        Requantization(slot[0].name, slot[1].name, str(made.format), str(group.format))
        for slot, group in plan.groups.items()
        if not isinstance(slot, Node) and (made := plan.groups.get(slot[0], group)) is not group
    )
    constants, ops = tuple(sizes.constants(plan)), tuple(op_of(op) for op in plan.requests if not is_idle_dropout(op))
    before, after = sizes.float_bytes(plan), sum(constant.bytes for constant in constants)
    return Report(target.name, scheme, before, after, tuple(findings), ops, requantizations, constants=constants)


def run_of(model: str, batch_sizes: Sequence[int], effort: str, seed: int) -> Run:
    """Describe a run for its report: the model, the amount of data, the settings and the packages' versions."""
    versions = {name: package.version for name in _PACKAGES for package in importlib.metadata.distributions(name=name)}
    return Run(without_folders(model), len(batch_sizes), sum(batch_sizes), effort, seed, versions)


def renamed(report: Report, model: str) -> Report:
    """Return the report under another name for its model. Of a local path, only the last part is kept."""
    return replace(report, run=report.run and replace(report.run, model=without_folders(model)))


def name_of(model: nn.Module) -> str:
    """Return the name by which transformers or timm loaded the model, without local folders, or else its class."""
    in_timm = getattr(model, "pretrained_cfg", None)
    name = in_timm.get("hf_hub_id") or in_timm.get("architecture") if isinstance(in_timm, dict) else None
    return without_folders(str(getattr(model, "name_or_path", None) or name or type(model).__name__))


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
