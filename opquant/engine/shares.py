"""Each op's own share of the error at the outputs, to first order.

One backward pass gives the weight of every value (see `fisher`). An op's cost is the weighted square of the error that
its own rounding makes from exact inputs: that of its result, of its operands and of its constants.
"""

import collections

from torch import Tensor
from torch.fx import Node

from opquant.core.diagnostics import Diagnostic, Kind, at
from opquant.core.graph import is_mutable
from opquant.engine import fisher
from opquant.engine.executor import IN_FLOAT, Values
from opquant.engine.simulation import Simulation
from opquant.engine.thresholds import SAMPLED_VALUES
from opquant.planning.plan import Slot, node_of

_REFUSED_AFTER_FORK = "fork-based multiprocessing"  # in autograd's message; torch has no class for this error


def shares(sim: Simulation) -> tuple[dict[str, float], list[Diagnostic]]:
    """Return each node's share of the error on one held-out sample, and a note if the shares cannot be measured.

    The shares sum to 1. Autograd may refuse to run in a forked process, where calibration alone must still work.
    """
    executor, sample = sim.executor.exact, sim.context.held_out[0].members[0]
    stored = {slot for slot in sim.points if not isinstance(slot, Node) and slot[0] in executor.constants}
    layers = {node for node in map(node_of, stored) if not is_mutable(node)}
    activations, rounding = sim.points.keys() - stored, sim.quantizing(None)
    costs: dict[Node, float] = collections.defaultdict(float)
    gradients: dict[Node, Tensor] = {}

    def note(slot: Slot, values: Tensor, gradient: Tensor) -> None:
        if slot in activations:
            costs[_charged(slot, sim)] += _cost(gradient, rounding(slot, values) - values)
        if isinstance(slot, Node) and slot in layers:
            gradients[slot] = _thinned(gradient).clone()

    objective = sim.objective_on([sample])
    try:
        fisher.backward(sim, sample, activations | layers, note, objective)
    except RuntimeError as failure:
        if _REFUSED_AFTER_FORK not in str(failure):
            raise
        reason = "the report lacks each op's share of the error, since autograd refuses to run in this forked process"
        remedy = "The model is not affected. To get the shares, start the process with the method 'spawn'"
        return {}, [at(executor.output, Kind.NOTE, reason, remedy)]

    constants, alive, start = sim.quantizing({sim.points[slot].name for slot in stored}), Values(sample), 0
    for layer in sorted(gradients, key=executor.position.__getitem__):
        position = executor.position[layer]
        alive = executor.run(alive, IN_FLOAT, start, position)
        exact = executor.result(layer, alive, IN_FLOAT)
        error = _thinned(executor.result(layer, alive, constants) - exact)
        costs[layer] += _cost(gradients[layer], error) * exact.numel() / max(error.numel(), 1)
        alive, start = Values(alive | {layer: exact}), position
    total = sum(costs.values())
    return {node.name: cost / total for node, cost in costs.items()} if total else {}, []


def _charged(slot: Slot, sim: Simulation) -> Node:
    """Return the op that the rounding at `slot` counts for.

    An input's rounding counts for its first reader, and that of one of several results for the op that made them.
    """
    node = node_of(slot)
    neighbours = (*node.all_input_nodes, *node.users)
    return next((each for each in (node, *neighbours) if each in sim.plan.requests), node)


def _thinned(values: Tensor) -> Tensor:
    return values.flatten()[:: values.numel() // SAMPLED_VALUES | 1]


def _cost(gradient: Tensor, error: Tensor) -> float:
    """Return what `error` adds to the loss. NaN and infinite terms count as 0, since a mask has no gradient."""
    return float((gradient * error).nan_to_num_(0, 0, 0).double().square().sum())
