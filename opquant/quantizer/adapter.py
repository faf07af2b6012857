"""The stages of a graph in torchao's `prepare_pt2e`: rewriting, planning, and annotating with observers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import nn
from torch.fx import GraphModule, Node

from opquant.calibration.blueprint import Floating
from opquant.core import constants, diagnostics
from opquant.core import graph as fx
from opquant.core.devices import follow_inputs
from opquant.core.diagnostics import NOTHING_TO_DO, Diagnostic, Kind
from opquant.core.errors import QuantizationError
from opquant.core.provenance import allow_on_chip
from opquant.core.qdq import is_dequantize
from opquant.export.lineage import LINEAGE, Lineage
from opquant.observers.observer import Session, is_prepared
from opquant.planning.plan import Plan, tensor_of
from opquant.planning.planner import Planner
from opquant.quantizer import annotations, reporting
from opquant.quantizer.handover import HANDOVER, Handover
from opquant.report import Report, sizes
from opquant.rewrites.norms import freeze_norms
from opquant.rewrites.patterns import spell_out
from opquant.training import losses, stochastic_depth
from opquant.training.norms import lift
from opquant.training.scaffold import Scaffold

_IS_BODY = "opquant_is_body"


@dataclass(frozen=True)
class Training:
    """The settings of quantization-aware training."""

    learn_scales: bool = False
    distributed: bool = True
    norms_learn: bool = True


@dataclass
class Annotated:
    """The plan, observers and diagnostics of an annotated graph.

    `open` holds the nodes left in float, which a later quantizer in a `ComposableQuantizer` may still take.
    """

    planner: Planner
    plan: Plan
    session: Session
    diagnostics: list[Diagnostic]
    accept: Callable[[list[Diagnostic]], None] | None
    open: list[Node] = field(default_factory=list)
    as_planned: Mapping[str, Node] = field(default_factory=dict)  # a copy of the graph without observers, by name

    def conclude(self) -> None:
        """Forget the nodes that another quantizer has taken, and tell the user about the rest, once."""
        accept, self.accept = self.accept, None
        if accept is None:
            return
        taken = {node.name: node for node in self.open if fx.is_annotated(node)}
        for node in taken.values():
            for part in (node, *fx.results(node)):
                allow_on_chip(part)
        if taken:
            self.diagnostics[:] = [finding for finding in self.diagnostics if finding.node not in taken]
            requests = {node: request for node, request in self.plan.requests.items() if node.name not in taken}
            self.plan = replace(self.plan, requests=requests)
        accept(self.diagnostics)
        diagnostics.warn(self.diagnostics, "quantizer.diagnostics")


def report_of(annotated: Annotated | None) -> Report:
    if annotated is None:
        raise QuantizationError("There is no report before prepare_pt2e. For one without it, call opquant.check.")
    findings = annotated.diagnostics + annotated.session.findings
    return reporting.report(
        annotated.planner, annotated.plan, findings, annotated.session.encodings(), as_planned=annotated.as_planned
    )


def transform(model: GraphModule, planner: Planner, training: Training | None = None) -> None:
    """Check `model` and rewrite it for the target, in place. A loop's body and a tuned graph stay as they are."""
    if not is_body(model) and model.meta.get(HANDOVER, Handover()).state is None:
        _check(model, planner)
        sizes.note_model_bytes(model)
        handover = _for_training(model, training) if training else Handover()
        planner.rewrite(model)
        model.meta[HANDOVER] = handover


def annotate(
    model: GraphModule, planner: Planner, training: Training | None, accept: Callable[[list[Diagnostic]], None]
) -> Annotated:
    """Plan `model`, and write the plan into it as torchao's annotations.

    `accept` sees the diagnostics before any observer is inserted, and may raise.
    """
    if HANDOVER not in model.meta:
        _check(model, planner)
    handover: Handover = model.meta.pop(HANDOVER, Handover())
    model.meta[LINEAGE] = Lineage(planner.target)  # so that `diagnose` knows the converted graph's target
    tuned = handover.state
    plan = planner.plan(model, tuned.widened if tuned else {})
    planner.require_given(plan)
    tensors = {point.name: tensor_of(slot) for slot, point in plan.points.items()}
    session = Session(plan.blueprint, tensors.__getitem__, tuned.choices if tuned else {}, plan.finish)
    annotated = Annotated(
        planner, plan, session, [*handover.notes, *(tuned.notes if tuned else ()), *plan.diagnostics], accept
    )
    if not (plan.off_chip and plan.points):  # there is nothing to wait for, or no observer to end the wait
        annotated.conclude()
    if tuned:
        session.load(tuned.calibration)
    if training:
        watched = {slot: point for slot, point in plan.points.items() if not isinstance(point, Floating)}
        scaffold = Scaffold(model, watched, session, handover.norms, training.learn_scales, training.distributed)
        annotations.write(plan, scaffold.standins, annotated.conclude)
        edges = spell_out(model)
        scaffold.points = {edges.get(slot, slot): point for slot, point in scaffold.points.items()}
        scaffold.wholes = {part: whole for (_, whole), (_, part) in edges.items()}
        scaffold.erect(calibrated=tuned is not None)
    else:
        annotations.write(plan, session.observers, annotated.conclude)
        spell_out(model)
    follow_inputs(model, skips=fx.is_annotated)  # torchao refuses it in those, which follow once converted
    for body in model.children():
        if isinstance(body, GraphModule):
            body.meta[_IS_BODY] = True
    annotated.open = [node for node in plan.off_chip if not fx.is_annotated(node)]
    return annotated


def is_body(model: GraphModule) -> bool:
    """Tell whether `model` is the body of a loop, which torchao hands to the quantizer after the graph around it."""
    return _IS_BODY in model.meta


def require_float32_graph(model: GraphModule) -> None:
    """Refuse a graph that is prepared or converted already, or whose parameters have another float type."""
    observed = is_prepared(model)
    if observed or any(map(is_dequantize, model.graph.nodes)):
        raise QuantizationError(
            f"The graph is already {'prepared for quantization' if observed else 'quantized'}. "
            "Export the float model again and start from that."
        )
    for node in filter(fx.is_float, model.graph.find_nodes(op="get_attr")):
        if isinstance(held := constants.held(node), nn.Parameter) and fx.value(node).dtype != torch.float32:
            other = ", or pass the model itself to opquant.quantize" if held.dtype in constants.HALVES else ""
            raise QuantizationError(
                f"The parameter '{node.target}' is {held.dtype}, and only float32 graphs are quantized. "
                f"Call model.float() before exporting{other}."
            )


def _check(model: GraphModule, planner: Planner) -> None:
    require_float32_graph(model)
    planner.selection.require_matches(model.graph)


def _for_training(model: GraphModule, training: Training) -> Handover:
    fx.own_tensors(model)
    stochastic_depth.as_dropouts(model)
    reason, remedy = "it is a loss, which trains in float and is gone once converted", NOTHING_TO_DO
    notes = [diagnostics.at(loss, Kind.NOTE, reason, remedy) for loss in losses.mark(model)]
    reason = "it draws random numbers, and will go on doing so in eval mode and once converted"
    remedy = "If it is meant for training only, put its module in eval mode first"
    notes += [diagnostics.at(node, Kind.CHANGED, reason, remedy) for node in model.graph.nodes if _is_random(node)]
    lifted = lift(model) if training.norms_learn else {}
    reason, remedy = "it is folded with its running statistics, which stay frozen", "Start from a trained model"
    notes += [diagnostics.at(norm, Kind.NOTE, reason, remedy) for norm in freeze_norms(model)]
    return Handover(tuple(notes), lifted)


def _is_random(node: Node) -> bool:
    """Tell whether `node` draws random numbers. Dropout does not count, since it is switched with the mode."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    named = fx.arguments(node)
    return not {"train", "dropout_p"} & named.keys() and named.get("training", True)
