"""Going on from a result: its float model, its state for further steps, and its graph for training."""

from dataclasses import dataclass, replace

import torch
from torch.fx import GraphModule, Node

from opquant.api.recipe import Recipe
from opquant.api.result import Result, samples_of, state_of
from opquant.calibration.blueprint import Bias, Weight
from opquant.calibration.encodings import Encodings, Rounded
from opquant.core import constants
from opquant.core import graph as fx
from opquant.core.errors import QuantizationError
from opquant.planning.state import State
from opquant.quantizer.handover import HANDOVER, Handover

BEGINNING = "opquant_beginning"  # in the meta of a model that is prepared from a result


@dataclass(frozen=True)
class Beginning:
    """What is known of a model from before its training: its recipe, its name, and the rows that were calibrated on."""

    recipe: Recipe
    name: str
    spent: frozenset[int] = frozenset()


def float_model(result: Result) -> GraphModule:
    """Return a float32 copy of the result's float graph, which computes what the user's model does up to roundoff."""
    constants.own_in_float32(graph := constants.copy_of(state_of(result).graph))
    return graph


def state_to_resume(result: Result) -> State:
    """Return the result's state on a copy of its graph. Refuse a result that was loaded with other rules."""
    # A saved result does not record which layers were added, and must go on as the one in memory does.
    return replace(_on(constants.copy_of(state_of(result).graph), result), added=frozenset())


@torch.no_grad()
def to_train(result: Result) -> GraphModule:
    """Return a graph for `prepare_qat_pt2e`, whose weights and biases are the result's codes, dequantized."""
    state = _on(graph := float_model(result), result)
    floats = {name: fx.stored(node).detach() for name, node in state.plan.constant_nodes.items()}
    encodings = Encodings(state.plan.blueprint, state.calibration, floats.__getitem__, state.choices)
    choices, replaced = dict(state.choices), dict[str, Node]()
    for slot, point in state.plan.points.items():
        if isinstance(point, Weight | Bias) and not isinstance(slot, Node):
            (old, reader), name = slot, point.name
            if name not in replaced:
                rounded, held = Rounded(encodings[name], encodings.codes(name)), constants.held(old)
                values = rounded.encoding.dequantize(rounded.codes).to(held.device)
                with graph.graph.inserting_after(old):
                    replaced[name] = fx.add_constant(graph, old.name, values.requires_grad_(held.requires_grad))
                choices.pop(name, None)
                choices |= {name: rounded} if isinstance(point, Weight) else {}
            reader.replace_input_with(old, replaced[name])
    fx.tidy(graph)
    graph.meta[HANDOVER] = Handover(state=replace(state_of(result), choices=choices))
    name = result.report.run.model if result.report.run else ""
    graph.meta[BEGINNING] = Beginning(result.recipe, name, samples_of(result).spent)
    return graph


def _on(graph: GraphModule, result: Result) -> State:
    """Return the result's state for `graph`, which is a copy of its own."""
    state = state_of(result)
    plan = state.planner.plan(graph, state.widened)
    formats = {name: point.format for name, point in plan.blueprint.points.items()}
    if any(formats.get(name) != encoding.format for name, encoding in result.encodings.items()):
        raise QuantizationError(
            "The result was quantized under other rules or another table. Pass opquant.load the rules= and "
            "target= that quantize had."
        )
    return replace(state, graph=graph, plan=plan)
