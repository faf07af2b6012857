"""From a draft to its report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from opquant.core.demand import OUTPUT
from opquant.core.diagnostics import Diagnostic, Kind
from opquant.core.formats import Format, Granularity
from opquant.core.graph import is_tensor, value
from opquant.core.provenance import module_path
from opquant.observers import histogram
from opquant.observers.activation import FollowingObserver
from opquant.observers.base import EncodingObserver, NotCalibrated
from opquant.quantizer.draft import Draft
from opquant.report import Report
from opquant.report.data import Op, Requantization, Spread
from opquant.targets import Target

_BINS = 36


@dataclass(frozen=True)
class Measured:
    """One result on some samples: its SQNR in the quantized model, and a `histogram.count` of its float values."""

    decibels: float
    counts: Tensor


def report(
    draft: Draft, target: Target, scheme: str, found: Sequence[Diagnostic], measured: Mapping[str, Measured]
) -> Report:
    plan = draft.plan
    explained = {each.node: each for each in reversed(found) if each.kind is not Kind.RANGE}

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
            _spread(draft.observers.get(node), own),
            own.decibels if own else None,
        )

    requantizations = tuple(
        Requantization(slot[0].name, slot[1].name, str(made.format), str(group.format))
        for slot, group in plan.groups.items()
        if not isinstance(slot, Node) and (made := plan.groups.get(slot[0], group)) is not group
    )
    return Report(target.name, scheme, *_sizes(draft), tuple(found), tuple(map(op_of, plan.requests)), requantizations)


def _sizes(draft: Draft) -> tuple[int, int]:
    """Of the constants that the ops read, in float and as they will be stored."""
    formats: dict[Node, set[Format | None]] = {}
    for reader, constant in draft.plan.constants:
        observer = draft.observers.get((constant, reader))
        formats.setdefault(constant, set()).add(observer.format if observer else None)

    def size(constant: Tensor, format: Format | None) -> int:
        if format is None or format.stays_float:
            return constant.numel() * constant.element_size()
        per_channel = constant.shape[format.axis] if format.granularity is Granularity.CHANNEL else 1
        scales = constant.numel() // format.block_size if format.block_size else per_channel
        return constant.numel() * format.bits // 8 + scales * (1 if format.block_steps else 4)

    tensors = {node: value(node) for node in formats if is_tensor(node)}
    after = sum(size(tensor, format) for node, tensor in tensors.items() for format in formats[node])
    return sum(size(tensor, None) for tensor in tensors.values()), after


def _spread(observer: EncodingObserver | None, measured: Measured | None) -> Spread | None:
    if not isinstance(observer, FollowingObserver):
        return None
    try:
        (low, high), bounds = observer.shared.extremes(), observer.encoding().bounds
    except NotCalibrated:
        return None
    own = [source.counts.cpu() for source in observer.shared.sources if source.counts.numel()]
    counts = torch.stack(own).sum(0) if own else measured.counts if measured else None
    return Spread(low, high, bounds, () if counts is None else histogram.linear(counts, low, high, _BINS))
