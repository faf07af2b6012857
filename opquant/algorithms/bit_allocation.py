"""Mixed precision: the steps that give more bits to the weights and the activations that gain most from them."""

import bisect
import functools
import heapq
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from torch import nn
from torch.fx import Node

from opquant.algorithms.activation_moves import activation_moves, wide_share, with_16_bits
from opquant.algorithms.allocator import Move, ranked, schemes_after, within
from opquant.algorithms.weight_options import SPARE_BITS, bits_left, priced
from opquant.core import diagnostics
from opquant.core.errors import QuantizationError, require_number
from opquant.core.schemes import Scheme
from opquant.engine.edits import Edit, applied
from opquant.engine.finishing import converted
from opquant.engine.layers import by_weight
from opquant.engine.offers import least_bytes, offers, size_of, smallest_schemes
from opquant.engine.simulation import Simulation
from opquant.engine.steps import Invalidates, Step, register
from opquant.engine.thresholds import USUAL_BITS
from opquant.engine.workbench import Workbench

Metric = Callable[[nn.Module], float]


@register
@dataclass(frozen=True)
class AllocateBits(Step):
    """Give more bits to the weights whose rounding costs most per byte.

    Attributes:
        spare_bits: how much the weights may grow beyond the scheme, in bits per weight, less what added layers take.
            The default is a quarter of a bit, or no limit with `max_bytes`.
        max_bytes: the most that all constants may take. Each weight and table then starts from its smallest format.
    """

    name, invalidates, rough = "allocate_bits", Invalidates.PLAN, True
    spare_bits: float | None = None
    max_bytes: int | None = None

    def __post_init__(self) -> None:
        require_number("spare_bits", self.spare_bits or 0, 0, 8)
        require_number("max_bytes", 1 if self.max_bytes is None else self.max_bytes, 1, math.inf, whole=True)

    @property
    def judged(self) -> bool:
        return self.max_bytes is None  # a size must be met whatever that costs

    @property
    def note(self) -> tuple[str, str]:
        if self.max_bytes is None:
            return super().note
        return "max_bytes is spent best with it at {}", "To keep it at one scheme, name it in overrides="

    def apply(self, bench: Workbench) -> str | None:
        sim = bench.simulation
        if self.max_bytes is None:
            schemes = _widened_weights(sim, SPARE_BITS if self.spare_bits is None else self.spare_bits)
            bench.widen(schemes)
            weights = by_weight(sim.layers)
            return (
                f"{sum(calls[0].node in schemes for calls in weights)} of {len(weights)} weights" if schemes else None
            )
        limit = float(self.max_bytes)
        if self.spare_bits is not None:
            limit = min(limit, size_of(sim.plan) + max(bits_left(sim, self.spare_bits), 0) / 8)
        bench.widen(schemes := _fitted_to(sim, limit, self.max_bytes))
        return f"{len(schemes)} ops changed, for {size_of(sim.state.plan_with(schemes)):,} bytes" if schemes else None


@register
@dataclass(frozen=True)
class Promote(Step):
    """Give 16 bits to the activations that gain most per element.

    Attributes:
        share: the largest share of all activation elements that may be widened.
        metric: scores a converted graph, higher being better. With it, the step widens weights too, and stops as soon
            as the score reaches `goal`. If all that is allowed does not reach it, a diagnostic says so.
        spare_bits: with a `metric`, how much the weights may grow, in bits per weight.
    """

    name, invalidates, learns, cost = "promote", Invalidates.PLAN, False, 4.0
    share: float = 0.0
    metric: Metric | None = field(default=None, repr=False)
    goal: float = field(default=-math.inf, repr=False)
    spare_bits: float | None = None

    def __post_init__(self) -> None:
        require_number("promote", self.share, 0, 1)
        require_number("The metric's goal", self.goal, -math.inf, math.inf)
        require_number("spare_bits", self.spare_bits or 0, 0, 8)

    @property
    def judged(self) -> bool:
        return self.metric is None  # the user's own measure prevails

    def apply(self, bench: Workbench) -> str | None:
        sim, metric = bench.simulation, self.metric
        if metric is None:
            bench.widen(schemes := schemes_after(_promotions(sim, self.share)))
            return _spent_on_activations(sim, schemes) if schemes else None
        moves: list[Move] = []

        @functools.cache
        def score(count: int) -> float:
            return float(metric(converted(applied(sim, Edit(schemes=_combined(sim, moves[:count]))))))

        if score(0) < self.goal:
            moves += self._all_moves(sim)
        count = min(bisect.bisect_left(range(len(moves) + 1), True, key=lambda n: score(n) >= self.goal), len(moves))
        if score(count) < self.goal:
            reason = (
                f"the metric reaches {score(count):.6g} and not {self.goal:.6g}, with all the bits that it may have"
            )
            remedy = (
                "Allow a larger loss, lift the limits of promote, spare_bits and max_bytes, or choose a wider scheme"
            )
            bench.report(diagnostics.at(sim.executor.output, diagnostics.Kind.CHANGED, reason, remedy))
        if not count:
            return None
        bench.widen(schemes := _combined(sim, moves[:count]))
        size = f"the constants take {size_of(sim.state.plan_with(schemes)):,} bytes"
        return f"{_spent_on_activations(sim, schemes)}, and {size}; the metric is {score(count):.6g}"

    def _all_moves(self, sim: Simulation) -> list[Move]:
        """Return the moves that widen activations or weights, the best first, as many as fit in `max_bytes`.

        To rank the two kinds together, doubling all activations is taken to cost as much as doubling all constants.
        """
        offered, size = (
            {stored: choices for stored, choices in offers(sim).items() if len(choices) > 1},
            size_of(sim.plan),
        )
        room = math.inf if self.spare_bits is None else max(bits_left(sim, self.spare_bits), 0) / 8
        weights = (
            [Move(move.schemes, move.worth * size) for move in ranked(priced(sim, offered), room)] if offered else []
        )
        moves = list(heapq.merge(_promotions(sim, self.share), weights, key=lambda move: -move.worth))
        return within(moves, lambda chosen: _is_within_max_bytes(sim, _combined(sim, chosen)))


def require_reachable(sim: Simulation, max_bytes: int) -> int:
    """Return the least size that the constants can have, or raise an error if that is more than `max_bytes`."""
    if (least := least_bytes(sim)) > max_bytes:
        raise QuantizationError(
            f"max_bytes={max_bytes} cannot be met: the least that can is {least} bytes, with the narrowest weights "
            "that the target has for the scheme's activations. Allow that many, or change the scheme or overrides."
        )
    return least


def _widened_weights(sim: Simulation, spare_bits: float) -> dict[Node, Scheme]:
    """Return wider schemes for the layers that gain most, within `spare_bits` per weight."""
    room = bits_left(sim, spare_bits) / 8
    if room <= 0 or all(layer.weight_point.format.bits >= USUAL_BITS for layer in sim.layers.values()):
        return {}
    offered = {}
    for stored, (present, *others) in offers(sim, only_wider=True).items():
        if (layer := sim.layers.get(stored.readers[0])) is None:
            continue
        # The spare bits pay for the added codes in full, even where the wider format has fewer scales.
        growths = ((offer, layer.shape.numel() * (offer.format.bits - present.format.bits) // 8) for offer in others)
        wider = [replace(offer, bytes=max(offer.bytes, present.bytes + more)) for offer, more in growths]
        if any(offer.bytes - present.bytes <= room for offer in wider):
            offered[stored] = [present, *wider]
    return schemes_after(list(ranked(priced(sim, offered), room))) if offered else {}


def _fitted_to(sim: Simulation, limit: float, max_bytes: int) -> dict[Node, Scheme]:
    """Return the schemes under which the constants lose least in `limit` bytes, where they differ from the present."""
    offered = offers(sim)
    smallest = smallest_schemes(offered)

    def changes(moves: Sequence[Move]) -> dict[Node, Scheme]:
        chosen = smallest | schemes_after(moves)
        return {node: scheme for node, scheme in chosen.items() if scheme != sim.state.scheme_of(node)}

    options = {
        stored: sorted(choices, key=lambda option: option.cost) for stored, choices in priced(sim, offered).items()
    }
    moves = list(ranked(options, limit - require_reachable(sim, max_bytes)))
    # The whole size is checked too, since a tensor with two kinds of reader may now be stored twice.
    return changes(within(moves, lambda chosen: size_of(sim.state.plan_with(changes(chosen))) <= limit))


def _promotions(sim: Simulation, share: float) -> list[Move]:
    """Return the best moves that widen activations, as many as fit in `share` and keep all ops on the chip."""
    state, known = sim.state, len(diagnostics.departures(sim.plan.diagnostics))
    limit = wide_share(sim, sim.plan) + share  # what the user has widened is not counted

    def fits(chosen: Sequence[Move]) -> bool:
        solution = state.planner.solve(state.graph, state.widened_by(schemes := schemes_after(chosen)))
        return (
            wide_share(sim, solution) <= limit
            and len(diagnostics.departures(solution.diagnostics)) <= known
            and _is_within_max_bytes(sim, schemes)  # a table widens with its rows
        )

    return within(activation_moves(sim, with_16_bits(sim)), fits)


def _is_within_max_bytes(sim: Simulation, schemes: dict[Node, Scheme]) -> bool:
    return math.isinf(limit := sim.context.max_bytes) or size_of(sim.state.plan_with(schemes)) <= limit


def _spent_on_activations(sim: Simulation, schemes: dict[Node, Scheme]) -> str:
    return f"{wide_share(sim, sim.state.plan_with(schemes)):.1%} of the activations have 16 bits"


def _combined(sim: Simulation, moves: Sequence[Move]) -> dict[Node, Scheme]:
    """Return one scheme per node that combines the moves: one may widen its activations, and another its weights."""
    state, chosen = sim.state, dict[Node, Scheme]()
    for node, scheme in (pair for move in moves for pair in move.schemes.items()):
        before = chosen.get(node, scheme)
        weights = max(scheme, before, key=lambda option: option.weight_bits or 0)
        wanted = replace(weights, activation_bits=max(scheme.activation_bits or 0, before.activation_bits or 0) or None)
        both = (offered for offered in state.target.schemes if replace(offered, name=wanted.name) == wanted)
        chosen[node] = next((offered for offered in both if state.planner.accepts(sim.plan, node, offered)), scheme)
    return chosen
