"""The formats that each weight or embedding table could have, with the bytes and the error of each."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from opquant.algorithms.widening import left_by_feedback, rounding_errors
from opquant.core import graph as fx
from opquant.core.demand import Role
from opquant.core.diagnostics import departures
from opquant.core.formats import Format
from opquant.core.scales import weight_encoding
from opquant.core.schemes import Scheme
from opquant.engine import fisher
from opquant.engine.sharing import shared_weights
from opquant.engine.workbench import Workbench
from opquant.planning.plan import Plan
from opquant.report import sizes

_WIDEST = 8  # bits; beyond them the activations decide the error
_SHARE = 1 / 12  # of the samples, which is enough to rank the tables
_MOST_ROWS = 64  # about how many rows of a weight are sampled to measure its rounding noise


class Stored(NamedTuple):
    """A weight or a table, and the ops that read it in one format."""

    tensor: Node
    readers: tuple[Node, ...]


@dataclass(frozen=True)
class Offer:
    """A format that a weight or table could have, its size, and the scheme that gives it.

    A `scheme` of `None` stands for the one that the readers have now.
    """

    scheme: Scheme | None
    format: Format
    bytes: int


Errors = Mapping[Stored, Mapping[Offer, float]]


def size_of(plan: Plan) -> int:
    """Return the bytes that all constants take under `plan`."""
    return sum(constant.bytes for constant in sizes.constants(plan))


def schemes_of(chosen: Mapping[Stored, Offer]) -> dict[Node, Scheme]:
    return {node: offer.scheme for stored, offer in chosen.items() if offer.scheme for node in stored.readers}


def offers(bench: Workbench) -> dict[Stored, list[Offer]]:
    """Return the offers for each weight and table that no selector names.

    The present format comes first, and then the others that keep the activations' bits.
    """
    weights = [(layer.weight, node) for node, layer in bench.layers.items()]
    lookups = [(table.node, node) for node, op in bench.plan.ops.items() if (table := op.demand.with_role(Role.TABLE))]
    readers = {edge: tuple(reader for _, reader in edges) for edges in shared_weights(bench.plan) for edge in edges}
    every = (Stored(tensor, readers.get((tensor, node), (node,))) for tensor, node in (*weights, *lookups))
    offered = {
        stored: [offer]
        for stored in dict.fromkeys(every)
        if all(map(bench.scheme_of, stored.readers)) and (offer := _offer(bench.plan, stored, None))
    }
    for scheme in bench.target.schemes:
        alike = [stored for stored in offered if all(_keeps(scheme, bench.scheme_of(node)) for node in stored.readers)]
        if alike:
            tried = {node.name: scheme for stored in alike for node in stored.readers}
            plan = bench.planner.plan(bench.graph, {**bench.widened, **tried})
            refused = {departure.node for departure in departures(plan.diagnostics)}
            for stored in (
                candidate for candidate in alike if refused.isdisjoint(node.name for node in candidate.readers)
            ):
                offer = _offer(plan, stored, scheme)
                offered[stored] += (
                    [offer] if offer and all(offer.format != known.format for known in offered[stored]) else []
                )
    return offered


def errors(bench: Workbench, found: Mapping[Stored, list[Offer]]) -> Errors:
    """Estimate what each offer adds to the loss: the Fisher information times the rounding noise of some rows."""
    lookups = {node for stored in found for node in stored.readers if node not in bench.layers}
    at_layers = rounding_errors(bench, {node for stored in found for node in stored.readers} - lookups)
    at_lookups = fisher.summed(bench, lookups, lambda _, __, weights: weights.sum(), _SHARE) if lookups else {}
    priced = {}
    for stored, offered in found.items():
        rows = fx.stored(stored.tensor, slice(None, None, len(fx.value(stored.tensor)) // _MOST_ROWS or 1)).detach()
        noises, first = [_noise(rows, offer.format) for offer in offered], stored.readers[0]
        if first in lookups:
            factor = sum(float(at_lookups.get(node, 0)) for node in stored.readers)
        else:
            present = sum(at_layers.get(node, 0) for node in stored.readers)
            factor = present * left_by_feedback(bench, bench.layers[first]) / (noises[0] or 1)
        priced[stored] = {offer: factor * noise for offer, noise in zip(offered, noises, strict=True)}
    return priced


def upgrades(priced: Errors, start: Mapping[Stored, Offer], room: float) -> Iterator[tuple[Stored, Offer, float]]:
    """Yield the changes that fit into `room` bytes, the best first, each with the loss that it saves per byte."""
    present = dict(start)

    def best(stored: Stored) -> tuple[float, Offer] | None:
        losses, now = priced[stored], present[stored]
        fitting = (other for other in losses if losses[other] < losses[now] and other.bytes - now.bytes <= room)
        worths = (((losses[now] - losses[other]) / max(other.bytes - now.bytes, 1), other) for other in fitting)
        return max(worths, key=lambda pair: pair[0], default=None)

    while candidates := {stored: pair for stored in present if (pair := best(stored))}:
        stored = max(candidates, key=lambda candidate: candidates[candidate][0])
        worth, offer = candidates[stored]
        room -= offer.bytes - present[stored].bytes
        present[stored] = offer
        yield stored, offer, worth


def _keeps(scheme: Scheme, present: Scheme | None) -> bool:
    """Tell whether `scheme` has the activations of `present`, and weights of at most 8 bits."""
    is_alike = present and (scheme.activation_bits, scheme.dynamic) == (present.activation_bits, present.dynamic)
    return bool(is_alike) and (scheme.weight_bits or 32) <= _WIDEST


def _offer(plan: Plan, stored: Stored, scheme: Scheme | None) -> Offer | None:
    formats = {getattr(plan.points.get((stored.tensor, node)), "format", None) for node in stored.readers}
    if len(formats) > 1 or not isinstance(format := formats.pop(), Format):
        return None
    return Offer(scheme, format, sizes.stored_bytes(fx.value(stored.tensor), format))


def _noise(rows: Tensor, format: Format) -> float:
    encoding = weight_encoding(format, rows)
    return float(torch.nn.functional.mse_loss(encoding.dequantize(encoding.quantize(rows)), rows))
