"""Widening activations and weights until the user's own metric is met."""

import bisect
import functools
import heapq
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from torch import nn
from torch.fx import Node

from opquant.algorithms import offers
from opquant.algorithms.mixed_precision import Move, Promote, moves_within, wide_share
from opquant.algorithms.widening import bits_left
from opquant.core import diagnostics
from opquant.core.errors import QuantizationError, require_number
from opquant.core.schemes import Scheme
from opquant.engine.edits import Edit, applied
from opquant.engine.finishing import converted
from opquant.engine.simulation import Simulation
from opquant.engine.steps import register
from opquant.engine.workbench import Workbench

Metric = Callable[[nn.Module], float]


@register
@dataclass(frozen=True)
class PromoteUntil(Promote):
    """Take the fewest moves with which `metric` of the converted graph reaches `goal`, or else all that are allowed.

    `share` limits the wide activations, and `spare_bits` the weights' growth.
    """

    name, cost, judged = "promote_until", 10.0, False
    metric: Metric | None = field(default=None, repr=False)
    goal: float = field(default=-math.inf, repr=False)
    spare_bits: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("The metric's goal", self.goal, -math.inf, math.inf)
        require_number("spare_bits", self.spare_bits or 0, 0, 8)

    def apply(self, bench: Workbench) -> str | None:
        sim = bench.simulation
        if (metric := self.metric) is None:
            raise QuantizationError(
                f"The recipe's step {self.name!r} names no nodes, and a file holds no metric to choose them by. "
                "Remove the step, and pass metric= and tolerance= to quantize."
            )
        moves: list[Move] = []

        @functools.cache
        def score(count: int) -> float:
            return float(metric(converted(applied(sim, Edit(schemes=_joined(sim, moves[:count]))))))

        moves += self._moves(sim) if score(0) < self.goal else []
        count = min(bisect.bisect_left(range(len(moves) + 1), True, key=lambda n: score(n) >= self.goal), len(moves))
        reason = f"the metric reaches {score(count):.6g} and not {self.goal:.6g}, with all the bits that it may have"
        remedy = "Allow a larger loss, lift the limits of promote, spare_bits and max_bytes, or choose a wider scheme"
        missed = diagnostics.at(sim.executor.output, diagnostics.Kind.CHANGED, reason, remedy)
        if score(count) < self.goal:
            bench.report(missed)
        if not count:
            return None
        bench.widen(_joined(sim, moves[:count]))
        plan = sim.state.plan_with(bench.edit.schemes)
        spent = f"{wide_share(sim, plan):.1%} of the activations have 16 bits, and the constants take"
        return f"{spent} {offers.size_of(plan):,} bytes; the metric is {score(count):.6g}"

    def _moves(self, sim: Simulation) -> list[Move]:
        """Return the moves that widen activations or weights, the best first, as many as fit in `max_bytes`.

        To rank the two kinds together, doubling all activations is taken to cost as much as doubling all constants.
        """
        offered, size = offers.offers(sim), offers.size_of(sim.plan)
        room = math.inf if self.spare_bits is None else max(bits_left(sim, self.spare_bits), 0) / 8
        priced = offers.errors(sim, offered) if any(len(options) > 1 for options in offered.values()) else {}
        upgrades = offers.upgrades(priced, {stored: offered[stored][0] for stored in priced}, room)
        weights = [Move(offers.schemes_of({stored: offer}), worth * size) for stored, offer, worth in upgrades]
        moves = list(heapq.merge(moves_within(sim, self.share), weights, key=lambda move: -move.worth))

        def is_too_large(count: int) -> bool:
            return offers.size_of(sim.state.plan_with(_joined(sim, moves[:count]))) > sim.context.max_bytes

        return moves[: bisect.bisect_left(range(1, len(moves) + 1), True, key=is_too_large)]


def _joined(sim: Simulation, moves: Iterable[Move]) -> dict[Node, Scheme]:
    """Return one scheme per node that combines the moves: one may widen its activations, and another its weights."""
    chosen: dict[Node, Scheme] = {}
    for node, scheme in (pair for move in moves for pair in move.schemes.items()):
        before = chosen.get(node, scheme)
        weights = max(scheme, before, key=lambda option: option.weight_bits or 0)
        wanted = replace(weights, activation_bits=max(scheme.activation_bits or 0, before.activation_bits or 0) or None)
        both = (offered for offered in sim.state.target.schemes if replace(offered, name=wanted.name) == wanted)
        chosen[node] = next((offered for offered in both if sim.state.planner.accepts(sim.plan, node, offered)), scheme)
    return chosen
