"""Choosing the formats of weights and embedding tables so that all constants fit a number of bytes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from opquant.algorithms import offers
from opquant.algorithms.offers import Offer, Stored
from opquant.algorithms.widening import bits_left
from opquant.core.errors import QuantizationError, require_number
from opquant.engine.simulation import Simulation
from opquant.engine.steps import Invalidates, Step, register
from opquant.engine.workbench import Workbench


@register
@dataclass(frozen=True)
class FitBytes(Step):
    """Choose the formats of weights and tables so that all constants fit in `max_bytes`.

    Each starts in its smallest format, and the remaining bytes go where they save the most loss. With `spare_bits`, the
    weights also grow by at most that many bits per weight beyond the scheme.
    """

    name, invalidates, learns, rough = "fit_bytes", Invalidates.PLAN, False, True
    judged = False
    note = ("max_bytes is spent best with it at {}", "To keep it at one scheme, name it in overrides=")
    max_bytes: int
    spare_bits: float | None = None

    def __post_init__(self) -> None:
        require_number("max_bytes", self.max_bytes, 1, math.inf, whole=True)
        require_number("spare_bits", self.spare_bits or 0, 0, 8)

    def apply(self, bench: Workbench) -> str | None:
        sim = bench.simulation
        offered, limit = offers.offers(sim), float(self.max_bytes)
        smallest = _smallest(offered)
        least = _require_within(_size(sim, smallest), self.max_bytes)
        if self.spare_bits is not None:
            limit = min(limit, offers.size_of(sim.plan) + max(bits_left(sim, self.spare_bits), 0) / 8)
        upgrades = [upgrade[:2] for upgrade in offers.upgrades(offers.errors(sim, offered), smallest, limit - least)]
        # A tensor with two kinds of reader may now be stored twice.
        while (size := _size(sim, smallest | dict(upgrades))) > limit and upgrades:
            upgrades.pop()
        bench.widen(schemes := offers.schemes_of(smallest | dict(upgrades)))
        return f"{len(schemes)} ops changed, for {size:,} bytes" if schemes else None


def least_bytes(sim: Simulation) -> int:
    """Return the size of all constants with each weight and table in its smallest format."""
    return _size(sim, _smallest(offers.offers(sim)))


def require_reachable(sim: Simulation, max_bytes: int) -> None:
    _require_within(least_bytes(sim), max_bytes)


def _require_within(least: int, max_bytes: int) -> int:
    if least > max_bytes:
        raise QuantizationError(
            f"max_bytes={max_bytes} cannot be met: the least that can is {least} bytes, with the narrowest weights "
            "that the target has for the scheme's activations. Allow that many, or change the scheme or overrides."
        )
    return least


def _smallest(found: Mapping[Stored, list[Offer]]) -> dict[Stored, Offer]:
    return {stored: min(offered, key=lambda offer: offer.bytes) for stored, offered in found.items()}


def _size(sim: Simulation, chosen: Mapping[Stored, Offer]) -> int:
    changed = {node.name: scheme for node, scheme in offers.schemes_of(chosen).items()}
    return offers.size_of(sim.state.planner.plan(sim.state.graph, {**sim.state.widened, **changed}))
