"""The error and the values at each op, for the report."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Node

from opquant.analysis.metrics import powers, to_decibels
from opquant.calibration import histogram
from opquant.calibration.blueprint import Activation
from opquant.core.graph import is_float, readers
from opquant.engine.executor import IN_FLOAT, ChainedHook, Values
from opquant.engine.simulation import Simulation
from opquant.engine.thresholds import SAMPLED_VALUES
from opquant.planning.plan import Slot


@dataclass(frozen=True)
class Measured:
    """One result on some samples: its SQNR in the quantized model, and a `histogram.count` of its float values."""

    decibels: float
    counts: Tensor


def measure(sim: Simulation) -> dict[str, Measured]:
    """Return the SQNR and the histogram of each op's result, by the node's name, on a few validation samples.

    A tensor on the way to a softmax is clipped on purpose, and is left out.
    """
    executor, plan = sim.executor.exact, sim.plan
    masked = {
        slot
        for slot, point in plan.points.items()
        if isinstance(point, Activation) and plan.blueprint.ties[point.tie].mask
    }
    wanted = {node for node in plan.requests if is_float(node) and node not in masked and readers(node)}
    sums: dict[Node, Tensor] = {}
    counts: dict[Node, Tensor] = {}
    latest: dict[Slot, Any] = {}

    def in_float(slot: Slot, value: Any) -> Any:
        latest.update({slot: value} if slot in wanted else {})
        return value

    def quantized(slot: Slot, value: Any) -> Any:
        if isinstance(slot, Node) and slot in wanted and value.shape == (exact := latest.pop(slot)).shape:
            if isinstance(point := plan.points.get(slot), Activation):
                exact, value = (side.clamp(*plan.blueprint.ties[point.tie].matters) for side in (exact, value))
            every = slice(None, None, value.numel() // SAMPLED_VALUES | 1)
            sums[slot] = powers(exact := exact.flatten()[every], value.flatten()[every]) + sums.get(slot, 0)
            counts[slot] = histogram.count(exact).int().cpu() + counts.get(slot, 0)
        return value

    hooks = ChainedHook(IN_FLOAT, in_float), ChainedHook(sim.quantizing(None), quantized)
    for sample in sim.context.fit_subset(0, [member for pack in sim.context.validation for member in pack.members]):
        both: list[Values] = [sample, sample]
        for position in range(len(executor.nodes)):
            both = [executor.run(side, hook, position, position + 1) for side, hook in zip(both, hooks, strict=True)]
    return {node.name: Measured(to_decibels(sums[node]), counts[node]) for node in sums}
