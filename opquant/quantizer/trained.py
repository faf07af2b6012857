"""The state that a prepared model stands for, once it is trained or calibrated."""

from dataclasses import replace

from torch.fx import GraphModule

from opquant.calibration.blueprint import Activation, Blueprint
from opquant.calibration.statistics import Calibration
from opquant.core import constants
from opquant.core import graph as fx
from opquant.core.diagnostics import Kind, at
from opquant.core.errors import QuantizationError
from opquant.core.provenance import inherit
from opquant.observers.observer import Session
from opquant.planning.state import State
from opquant.quantizer.quantizer import Planned, planner_of
from opquant.training import dropout, losses
from opquant.training.control import Control, Folded

_ON_THE_FLOAT_MODEL = (
    "the result's own float model is the trained one without rounding, and a verdict against that shows what rounding "
    "changes, but not whether training has kept the accuracy",
    "Score the model on labelled data, or judge it against the original with reference= or opquant.evaluate",
)


def state_of_prepared(prepared: GraphModule, planned: Planned, session: Session) -> State:
    """Return the state whose converted graph computes what `convert_pt2e` of `prepared` does.

    Its graph is the planned one with copies of the present constants, with the norms folded in, the dropouts off and
    the losses gone. `prepared` is not changed.
    """
    graph, notes = constants.copy_of(planned.graph), planned.handover.notes
    _take_constants(graph, prepared)
    if control := next((part for part in prepared.children() if isinstance(part, Control)), None):
        choices, layers = control.outcome(prepared)
        _fold(graph, layers)
        dropout.switch_off(graph)
        losses.remove(graph)
        notes = (at(graph.graph.output_node(), Kind.NOTE, *_ON_THE_FLOAT_MODEL), *notes)
    else:
        encodings = session.encodings()
        choices = {**session.choices, **{tie: encodings[tie] for tie in session.blueprint.ties}}
    fx.tidy(graph)
    graph, planner, start = constants.copy_of(graph), planner_of(planned.quantizer), planned.handover.state
    plan = planner.plan(graph, start.widened if start else {})
    _require_same_points(session.blueprint, plan.blueprint)
    state = replace(start, graph=graph, planner=planner, plan=plan) if start else State(graph, planner, plan)
    notes = tuple(dict.fromkeys((*notes, *state.notes)))
    return replace(state, calibration=_of_activations(session), choices=choices, notes=notes)


def _take_constants(graph: GraphModule, prepared: GraphModule) -> None:
    """Give `graph` copies of the tensors that `prepared` holds now, on the device on which it was exported."""
    present = {node.target: fx.held(node) for node in prepared.graph.find_nodes(op="get_attr")}
    for node in graph.graph.find_nodes(op="get_attr"):
        if fx.is_tensor(node) and node.target in present:
            constants.rebind(node, present[node.target].to(fx.value(node).device))
    constants.own_in_float32(graph)


def _fold(graph: GraphModule, layers: list[Folded]) -> None:
    """Give each layer that has a batch norm a weight and a bias of its own, with that norm folded in."""
    nodes = {node.name: node for node in graph.graph.nodes}
    for name, operands in layers:
        for old in nodes[name].all_input_nodes:
            if old.op == "get_attr" and (values := operands.get(str(old.target))) is not None:
                values = values.to(fx.value(old).device).requires_grad_()
                with graph.graph.inserting_before(nodes[name]):
                    new = fx.add_constant(graph, f"{old.name}_trained", values)
                inherit(new, old)
                nodes[name].replace_input_with(old, new)


def _of_activations(session: Session) -> Calibration:
    """Return the statistics that the observers have collected, except those of constants, which may have changed."""
    seen, blueprint = session.calibration, session.blueprint
    stale = {key for name, key in blueprint.watched.items() if session.observers[name].constant is not None}
    return seen.only({key for key, statistics in seen.tensors.items() if statistics.batches} - stale, seen.peaks)


def _require_same_points(trained: Blueprint, planned: Blueprint) -> None:
    def described(blueprint: Blueprint) -> set[tuple[str, object, str | None]]:
        points = blueprint.points.items()
        return {(name, point.format, point.tie if isinstance(point, Activation) else None) for name, point in points}

    if differing := described(trained) ^ described(planned):
        raise QuantizationError(
            f"Without its loss, the model would be quantized in another way at {min(name for name, *_ in differing)!r} "
            "than it was trained. Compute the loss outside the model, or call convert_pt2e and opquant.evaluate."
        )
