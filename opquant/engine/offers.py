"""The formats that each weight or embedding table could have on the target, with the bytes of each."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch.fx import Node

from opquant.core import graph as fx
from opquant.core.demand import Role
from opquant.core.diagnostics import departures
from opquant.core.formats import Format
from opquant.core.schemes import Scheme
from opquant.engine.sharing import shared_weights
from opquant.engine.simulation import Simulation
from opquant.engine.thresholds import USUAL_BITS
from opquant.planning.plan import Plan
from opquant.report import sizes


class Stored(NamedTuple):
    """A weight or a table, and the ops that read it in one format."""

    tensor: Node
    readers: tuple[Node, ...]


@dataclass(frozen=True)
class Offer:
    """A format that a weight or table could have, its size, and the scheme that each of its readers needs for it."""

    schemes: Mapping[Node, Scheme]
    format: Format
    bytes: int


def size_of(plan: Plan) -> int:
    """Return the bytes that all constants take under `plan`."""
    return sum(constant.bytes for constant in sizes.constants(plan))


def least_bytes(sim: Simulation) -> int:
    """Return the size of all constants with each weight and table in its smallest format."""
    return size_of(sim.state.plan_with(smallest_schemes(offers(sim))))


def smallest_schemes(offered: Mapping[Stored, list[Offer]]) -> dict[Node, Scheme]:
    """Return the schemes that give each weight and table its smallest format, where it does not have that already."""
    smallest = ((min(options, key=lambda offer: offer.bytes), options[0]) for options in offered.values())
    return {
        node: scheme for offer, present in smallest if offer is not present for node, scheme in offer.schemes.items()
    }


def offers(sim: Simulation, only_wider: bool = False) -> dict[Stored, list[Offer]]:
    """Return the offers for each weight and table that no selector names.

    The present format comes first, and then the others that keep the activations' bits, or `only_wider` ones of those.
    """
    state = sim.state
    weights = [(layer.weight, node) for node, layer in sim.all_layers.items()]
    lookups = [(table.node, node) for node, op in sim.plan.ops.items() if (table := op.demand.with_role(Role.TABLE))]
    readers = {edge: tuple(reader for _, reader in edges) for edges in shared_weights(sim.plan) for edge in edges}
    every = (Stored(tensor, readers.get((tensor, node), (node,))) for tensor, node in (*weights, *lookups))
    offered = {}
    for stored in dict.fromkeys(every):
        present = {node: scheme for node in stored.readers if (scheme := state.scheme_of(node))}
        if len(present) == len(stored.readers) and (offer := _offer(sim.plan, stored, present)):
            offered[stored] = [offer]
    for scheme in state.target.schemes:
        alike = [stored for stored in offered if all(_keeps(scheme, state.scheme_of(node)) for node in stored.readers)]
        if only_wider:
            alike = [stored for stored in alike if (scheme.weight_bits or 0) > offered[stored][0].format.bits]
        if not alike:
            continue
        plan = state.plan_with({node: scheme for stored in alike for node in stored.readers})
        refused = {departure.node for departure in departures(plan.diagnostics)}
        for stored in alike:
            offer = _offer(plan, stored, dict.fromkeys(stored.readers, scheme))
            is_accepted = refused.isdisjoint(node.name for node in stored.readers)
            if offer and is_accepted and all(offer.format != known.format for known in offered[stored]):
                offered[stored].append(offer)
    return offered


def _keeps(scheme: Scheme, present: Scheme | None) -> bool:
    """Tell whether `scheme` has the activations of `present`, and weights of at most 8 bits."""
    is_alike = present and (scheme.activation_bits, scheme.dynamic) == (present.activation_bits, present.dynamic)
    return bool(is_alike) and (scheme.weight_bits or 32) <= USUAL_BITS


def _offer(plan: Plan, stored: Stored, schemes: Mapping[Node, Scheme]) -> Offer | None:
    formats = {getattr(plan.points.get((stored.tensor, node)), "format", None) for node in stored.readers}
    if len(formats) > 1 or not isinstance(format := formats.pop(), Format):
        return None
    return Offer(schemes, format, sizes.stored_bytes(fx.value(stored.tensor), format))
