"""Giving up the static ranges that cost most, where the user has left the choice of activations to opquant."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch.fx import Node

from opquant.algorithms.activation_moves import activation_moves
from opquant.algorithms.allocator import Move, schemes_after, within
from opquant.analysis.metrics import decibels
from opquant.core.errors import require_number
from opquant.core.schemes import AUTO, Scheme
from opquant.core.traits import Trait, has
from opquant.engine.simulation import Simulation
from opquant.engine.steps import Invalidates, Step, register
from opquant.engine.thresholds import GAIN_FOR_OPS, GOOD_ENOUGH
from opquant.engine.workbench import Workbench
from opquant.planning.plan import Solution
from opquant.planning.state import Schemes

_NOTABLE = 0.05  # the share of the static ranges' error that a change must remove, to be worth its time
# Shares of all weights that one layer may have and go back to float, at four times the bytes.
_TINY = 0.001  # such a layer is faster in float than with dynamic activations
_SMALL = 0.01  # if the target has no dynamic form of it


@register
@dataclass(frozen=True)
class DynamicActivations(Step):
    """Give dynamic activations to the layers that lose most by static ones, or float where the target has none.

    Attributes:
        share: the largest share of the static activations' elements that may go, since each costs some time.
    """

    name, invalidates, learns, rough, cost = "dynamic_activations", Invalidates.PLAN, False, True, 2.0
    note = (
        "a static range costs it much accuracy, so it runs in {}",
        "To keep static ranges, pass scheme='8a8w' and spare_bits=0",
    )
    share: float = 0.3

    def __post_init__(self) -> None:
        require_number("share", self.share, 0, 1)

    @property
    def max_loss_ratio(self) -> float:
        return GAIN_FOR_OPS

    def why_not(self, sim: Simulation, loss: float) -> str | None:
        if not sim.needs_ranges:
            return "no activation is static"
        return "the static ranges lose little" if decibels(loss) >= GOOD_ENOUGH else None

    def apply(self, bench: Workbench) -> str | None:
        sim = bench.simulation
        state, before, free = sim.state, _static_elements(sim, sim.plan), _without_ranges(sim)

        def spent(moves: Sequence[Move]) -> float:
            solution = state.planner.solve(state.graph, state.widened_by(_with_clamps(schemes_after(moves), free)))
            return 1 - _static_elements(sim, solution) / max(before, 1)

        offered = activation_moves(sim, free)
        least = _NOTABLE * sum(move.gain for move in offered)
        moves = within([move for move in offered if move.gain > least], lambda chosen: spent(chosen) <= self.share)
        bench.widen(schemes := _with_clamps(schemes_after(moves), free))
        layers = sum(node in sim.all_layers for node in schemes)
        return f"{layers} layers, with {spent(moves):.0%} of the static activations" if schemes else None


def _with_clamps(schemes: Schemes, free: Schemes) -> dict[Node, Scheme | None]:
    """Add the other op of each fusion with a clamp. Left alone, it would round over the clamp's wide input range."""
    fusions = [(clamp.all_input_nodes[0], clamp) for clamp in free if has(clamp, Trait.CLAMP)]
    return dict(schemes) | {
        node: free[node] for pair in fusions if not schemes.keys().isdisjoint(pair) for node in pair if node in free
    }


def _static_elements(sim: Simulation, plan: Solution) -> int:
    return sum(sim.sizes.get(slot, 0) for slot in plan.groups if isinstance(slot, Node))


def _without_ranges(sim: Simulation) -> dict[Node, Scheme | None]:
    """Return a scheme without static ranges for each op whose scheme the user has left open."""
    state, total = sim.state, sum(layer.shape.numel() for layer in sim.all_layers.values())
    dynamic = [scheme for scheme in state.target.schemes if scheme.dynamic and scheme.weight_bits == AUTO.weight_bits]
    in_float, schemes = state.target.float_scheme, dict[Node, Scheme | None]()
    for node in sim.plan.ops:
        present = state.scheme_of(node)
        if present is None or present.dynamic or state.planner.selection.request(node).scheme != AUTO:
            continue
        share = sim.all_layers[node].shape.numel() / total if node in sim.all_layers else 0.0
        accepted = (scheme for scheme in dynamic if share > _TINY and state.planner.accepts(sim.plan, node, scheme))
        if (scheme := next(accepted, None)) or share <= _SMALL:
            schemes[node] = scheme or in_float
    return schemes
