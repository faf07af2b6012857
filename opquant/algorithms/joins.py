"""Outputs that join tensors of very different size, as a detector's boxes in pixels and its scores.

One integer encoding for both would leave the scores a step or two, so the ops that join them are not quantized.
"""

from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from opquant.calibration.blueprint import Activation
from opquant.core import graph as fx
from opquant.core.traits import passes_values
from opquant.engine.executor import IN_FLOAT, ChainedHook
from opquant.engine.outputs import GAP, is_join, units_apart
from opquant.engine.simulation import Simulation
from opquant.engine.steps import Invalidates, Step, register
from opquant.engine.thresholds import SMALL_SHARE, USUAL_BITS
from opquant.engine.workbench import Workbench
from opquant.planning.plan import Slot


@register
@dataclass(frozen=True)
class JoinInFloat(Step):
    """Leave in float the last ops before an output, if they join tensors of very different magnitude."""

    name, invalidates, learns, rough = "join_in_float", Invalidates.PLAN, False, True
    judged = False  # the validation samples may hold no detection
    note = (
        "it joins values of very different size for an output, so it runs in {} and each keeps its own resolution",
        "To avoid that, return those tensors apart",
    )

    def apply(self, bench: Workbench) -> str | None:
        nodes = uneven_joins(bench.simulation)
        bench.widen(dict.fromkeys(nodes))
        return f"{len(nodes)} ops before the outputs" if nodes else None


def uneven_joins(sim: Simulation) -> list[Node]:
    """Return the joins of very different magnitudes at the graph's end, and the ops that pass them to the outputs."""
    tail = {sim.executor.output}
    for node in reversed(sim.executor.nodes):
        is_free = (
            node in sim.plan.ops
            and (passes_values(node) or is_join(node))
            and sim.state.scheme_of(node)
            and not sim.state.is_given(node)
        )
        tail |= {node} if is_free and tail.issuperset(fx.readers(node)) else set()
    points = {
        node: point for node in tail if is_join(node) and isinstance(point := sim.plan.points.get(node), Activation)
    }
    peaks = _peaks(sim, list(points)) if points else {}
    nodes: dict[Node, None] = {}
    for node in filter(tail.__contains__, sim.executor.nodes[:-1]):
        magnitudes = [peak for operand in node.all_input_nodes if (peak := peaks.get((operand, node)))]
        magnitudes = [1.0, units_apart(node)] if node in points and not passes_values(node) else magnitudes
        # A wider format has bits to spare, until the smaller part is left with fewer than 8.
        gap = GAP * 2 ** (points[node].format.bits - USUAL_BITS) if magnitudes else 0
        if (magnitudes and max(magnitudes) >= gap * min(magnitudes)) or not nodes.keys().isdisjoint(
            node.all_input_nodes
        ):
            nodes[node] = None
    return list(nodes)


def _peaks(sim: Simulation, joins: list[Node]) -> dict[Slot, float]:
    """Return the largest magnitude of each operand of the `joins`, by edge."""
    peaks: dict[Slot, float] = {(part, join): 0.0 for join in joins for part in fx.float_sources(join)}

    def noting(slot: Slot, value: Any) -> Any:
        if slot in peaks and value.numel():
            peaks[slot] = max(peaks[slot], float(value.abs().nan_to_num(0, 0).max()))
        return value

    for sample in sim.context.fit_subset(SMALL_SHARE):
        sim.executor.run(sample, ChainedHook(IN_FLOAT, noting))
    return peaks
