"""Attributing the outputs' error to the places that round, to first order.

One backward pass gives the gradient of every value (see `fisher`). The cost of a rounding is the sum of the squares of
that gradient times the error which the rounding makes from exact inputs.
"""

import collections
from collections.abc import Callable, Collection, Mapping

from torch import Tensor
from torch.fx import Node

from opquant.core.diagnostics import Diagnostic, Kind, at
from opquant.core.graph import is_mutable
from opquant.engine import fisher
from opquant.engine.executor import IN_FLOAT, Executor, Hook, Values
from opquant.engine.objective import Objective
from opquant.engine.samples import Sample
from opquant.engine.simulation import Simulation
from opquant.engine.thresholds import SAMPLED_VALUES
from opquant.planning.plan import Plan, Slot, node_of, tensor_of

_REFUSED_AFTER_FORK = "fork-based multiprocessing"  # in autograd's message; torch has no class for this error

Costs = Mapping[Slot, float]  # what the rounding at each slot adds to the loss


def rounding_costs(
    executor: Executor,
    objective: Objective,
    sample: Sample,
    slots: Collection[Slot],
    rounded: Callable[[Slot, Tensor], Tensor],
    with_constants: Hook,
    exact: Hook = IN_FLOAT,
    recomputes: bool = False,
) -> Costs:
    """Estimate what the rounding at each of `slots` adds to the loss on `sample`.

    The graph runs under the hook `exact`. `rounded` rounds the activation at a slot, and the hook `with_constants`
    rounds only constants. Those of one op are rounded together, and their cost is listed under the first. A slot that
    no gradient reaches is left out.
    """
    stored = {slot for slot in slots if not isinstance(slot, Node) and slot[0] in executor.constants}
    activations, layers = set(slots) - stored, {reader for _, reader in stored if not is_mutable(reader)}
    costs: dict[Slot, float] = {}
    gradients: dict[Node, Tensor] = {}

    def note(slot: Slot, values: Tensor, gradient: Tensor) -> None:
        if slot in activations:
            costs[slot] = _cost(gradient, rounded(slot, values) - values)
        if isinstance(slot, Node) and slot in layers:
            gradients[slot] = _thinned(gradient).clone()

    fisher.backward_through(executor, objective, sample, activations | layers, note, exact, recomputes)

    # A constant's error is taken at its reader's result, which needs no gradient as large as the weights.
    executor, alive, start = executor.exact, Values(sample), 0
    for layer in sorted(gradients, key=executor.position.__getitem__):
        position = executor.position[layer]
        alive = executor.run(alive, exact, start, position)
        result = executor.result(layer, alive, exact)
        error = _thinned(executor.result(layer, alive, with_constants) - result)
        first = next(operand for operand in layer.all_input_nodes if (operand, layer) in stored)
        costs[first, layer] = _cost(gradients[layer], error) * result.numel() / max(error.numel(), 1)
        alive, start = Values(alive | {layer: result}), position
    return costs


def measure(sim: Simulation) -> tuple[Costs, list[Diagnostic]]:
    """Return the cost of each of the simulation's points on one validation sample, or a note on why there is none.

    Autograd may refuse to run in a forked process, where calibration alone must still work.
    """
    executor, sample = sim.executor, sim.context.validation[0].members[0]
    objective, recomputes = sim.objective_on([sample]), fisher.must_recompute(sim, sample)
    stored = {point.name for slot, point in sim.points.items() if tensor_of(slot) in executor.constants}
    hooks = sim.quantizing(None), sim.quantizing(stored)
    try:
        return rounding_costs(executor, objective, sample, sim.points, *hooks, recomputes=recomputes), []
    except RuntimeError as failure:
        if _REFUSED_AFTER_FORK not in str(failure):
            raise
        reason = "the report lacks each op's share of the error, since autograd refuses to run in this forked process"
        remedy = "The model is not affected. To get the shares, start the process with the method 'spawn'"
        return {}, [at(executor.output, Kind.NOTE, reason, remedy)]


def shares(plan: Plan, costs: Costs) -> dict[str, float]:
    """Return each op's share of the `costs`, by the node's name. The shares sum to 1.

    An input's rounding counts for its first reader, and that of one of several results for the op that made them.
    """
    sums: dict[str, float] = collections.defaultdict(float)
    for slot, cost in costs.items():
        node = node_of(slot)
        ops = (neighbour for neighbour in (node, *node.all_input_nodes, *node.users) if neighbour in plan.requests)
        sums[next(ops, node).name] += cost
    total = sum(sums.values())
    return {name: cost / total for name, cost in sums.items()} if total else {}


def _thinned(values: Tensor) -> Tensor:
    return values.flatten()[:: values.numel() // SAMPLED_VALUES | 1]


def _cost(gradient: Tensor, error: Tensor) -> float:
    """Return what `error` adds to the loss. NaN and infinite terms count as 0, since a mask has no gradient."""
    return float((gradient * error).nan_to_num_(0, 0, 0).double().square().sum())
