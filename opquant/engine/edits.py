"""An edit that a step proposes, and the simulation that would result from it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from torch.fx import Graph, GraphModule, Node, map_arg

from opquant.calibration.blueprint import Activation, Bias, Blueprint
from opquant.calibration.encodings import Choices
from opquant.core import constants
from opquant.core import graph as fx
from opquant.core.diagnostics import Diagnostic
from opquant.core.traits import Trait, has
from opquant.engine.float_model import FloatModel, executor_for, measure_sizes
from opquant.engine.sharing import rejoin
from opquant.engine.simulation import Simulation
from opquant.engine.tying import retie
from opquant.planning.plan import tensor_of
from opquant.planning.state import Schemes, State


@dataclass(frozen=True)
class Edit:
    """The changes that one step proposes.

    Attributes:
        choices: ranges, codes and bias corrections, by the name of their point.
        schemes: another scheme for some nodes, of the state's graph or of `graph`.
        graph: an edited copy of the state's graph.
        findings: diagnostics for the user, which are reported even if the edit is dropped.
    """

    choices: Choices = field(default_factory=dict)
    schemes: Schemes = field(default_factory=dict)
    graph: GraphModule | None = None
    findings: tuple[Diagnostic, ...] = ()


def applied(sim: Simulation, edit: Edit) -> Simulation:
    """Return the simulation of the state that `edit` leads to. `sim` stays as it is, but the edit's graph is used up.

    Statistics and earlier choices are kept as far as they still hold.
    """
    if edit.graph is not None:
        sim = _with_graph(sim, edit.graph, edit.schemes)
    elif edit.schemes:
        sim = _with_schemes(sim, edit.schemes)
    return sim.choosing(edit.choices)


def settled(sim: Simulation) -> Simulation:
    """Multiply the factors of `replace_constant` into the weights, once an edit is kept and the old weights can go."""
    sim.executor.weights.clear()
    scaled = constants.settle_factors(sim.state.graph)
    were_rounded = scaled and constants.stores_halves(sim.state.graph)
    return _without_statistics_after(scaled, sim, sim.state) if were_rounded else sim


def _with_schemes(sim: Simulation, schemes: Schemes) -> Simulation:
    state, plan = sim.state, sim.state.plan_with(schemes)
    choices = {
        name: choice for name, choice in state.choices.items() if _holds(name, sim.plan.blueprint, plan.blueprint)
    }
    widened = state.widened_by(schemes)
    state = replace(state, plan=plan, widened=widened, calibration=sim.calibrator.known, choices=choices)
    return Simulation.of(sim.context, state, sim.floats)


def _with_graph(sim: Simulation, graph: GraphModule, schemes: Schemes) -> Simulation:
    before, widened = sim.state, sim.state.widened_by(schemes)
    sim.executor.weights.clear()  # planning the new graph loads weights too
    rejoin(before.plan, graph.graph)
    retie(before.plan, graph.graph)
    fx.tidy(graph)
    graph = constants.copy_of(graph)  # which lets go of the tensors that were replaced
    calls = {node.name: _call(node) for node in before.graph.graph.nodes}
    added = {node.name for node in graph.graph.nodes if node.name not in calls and has(node, Trait.LAYER)}
    plan = before.planner.plan(graph, widened)
    state = replace(before, graph=graph, plan=plan, widened=widened, choices={}, added=before.added | added)
    changed = [node for node in graph.graph.nodes if calls.get(node.name) != _call(node)]
    return _without_statistics_after(changed, sim, state)


def _without_statistics_after(changed: Iterable[Node], sim: Simulation, state: State) -> Simulation:
    """Return a simulation of `state` that knows what `sim` does about the tensors which no `changed` node affects."""
    stale, plan = set(_downstream(changed, state.graph.graph)), state.plan
    points = {point.name for slot, point in plan.points.items() if tensor_of(slot) not in stale}
    tensors = {key for name, key in plan.blueprint.watched.items() if name in points}
    softmaxes = {node.name for node in plan.ops if node not in stale}
    scales = {key: encoding for key, encoding in sim.floats.scales.items() if key[0] in points}

    objective = sim.objective
    sim.executor.weights.clear()  # the two executors would each fill the budget
    executor, known = executor_for(state, sim.context), {node.name: size for node, size in sim.sizes.items()}
    if all(node.name in known for node in stale if node.op == "call_function" and fx.is_tensor(node)):
        sizes = {node: known[node.name] for node in executor.nodes if node.name in known}
    else:
        sizes = measure_sizes(executor, sim.context.reserve.left[0])
    floats = FloatModel(executor, sizes, sim.floats.unheld.only(tensors, softmaxes), scales, objective)
    calibration = sim.calibrator.known.only(tensors, softmaxes)
    return Simulation.of(sim.context, replace(state, calibration=calibration), floats)


def _call(node: Node) -> object:
    """Return what a node computes, in a form that is equal for its twin in a copy of the graph."""
    if fx.is_constant(node):
        return id(fx.held(node))  # a copy shares the tensor, unless a step has bound another
    return node.target, map_arg((node.args, node.kwargs), lambda operand: ("node", operand.name))


def _downstream(nodes: Iterable[Node], graph: Graph) -> Iterator[Node]:
    """Yield `nodes`, and all nodes that depend on them."""
    reached = set(nodes)
    for node in graph.nodes:
        if node in reached or not reached.isdisjoint(node.all_input_nodes):
            reached.add(node)
            yield node


def _holds(name: str, before: Blueprint, after: Blueprint) -> bool:
    """Tell whether the choice for the point `name` still concerns the same tensors, in the same format."""
    old, new = before.points.get(name), after.points.get(name)
    if old is None or new is None or type(old) is not type(new) or old.format != new.format:
        return False
    if isinstance(old, Bias) and old.weight:  # its correction is for that weight's rounding
        return _holds(old.weight, before, after)
    if not isinstance(old, Activation):
        return True
    covered = [
        {source.node for source in side.sources(side.ties[name])} for side in (before, after) if name in side.ties
    ]
    return len(covered) == 2 and covered[0] == covered[1]
