"""The error and the values at each op, for the report."""

from typing import Any

from torch import Tensor
from torch.fx import Node

from opquant.accuracy.simulation import Values
from opquant.accuracy.workbench import Workbench
from opquant.core.graph import is_float, readers
from opquant.core.metrics import powers, to_decibels
from opquant.observers import histogram
from opquant.quantizer.plan import Slot
from opquant.quantizer.reporting import Measured

_ELEMENTS = 3e7


def measure(bench: Workbench) -> dict[str, Measured]:
    """On held-out samples. A tensor on the way to a softmax is clipped on purpose, and left out."""
    simulation, plan = bench.simulation, bench.draft.plan
    masked = {
        slot for slot, each in bench.draft.observers.items() if getattr(getattr(each, "shared", None), "mask", None)
    }
    wanted = {node for node in plan.requests if is_float(node) and node not in masked and readers(node)}
    sums: dict[Node, Tensor] = {}
    counts: dict[Node, Tensor] = {}
    latest: list[Any] = [None]

    def in_float(slot: Slot, value: Any) -> Any:
        latest[0] = value
        return value

    def quantized(slot: Slot, value: Any) -> Any:
        value = simulation.quantized(slot, value)
        if isinstance(slot, Node) and slot in wanted and value.shape == latest[0].shape:
            sums[slot] = powers(latest[0], value) + sums.get(slot, 0)
            counts[slot] = histogram.count(latest[0]).int().cpu() + counts.get(slot, 0)
        return value

    for sample in bench.affordable(_ELEMENTS, bench.held_out):
        exact: Values = sample
        rounded: Values = sample
        for position in range(len(simulation.nodes)):
            exact = simulation.run(exact, in_float, position, position + 1)
            rounded = simulation.run(rounded, quantized, position, position + 1)
    return {node.name: Measured(to_decibels(sums[node]), counts[node]) for node in sums}
