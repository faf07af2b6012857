"""The formats that each weight or embedding table could have, with the bytes and the error of each."""

from opquant.engine.offers import Offer, Stored, offers, schemes_of, size_of  # noqa
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from opquant.algorithms.widening import left_by_feedback, rounding_errors
from opquant.core import graph as fx
from opquant.core.formats import Format
from opquant.core.scales import weight_encoding
from opquant.engine import fisher
from opquant.engine.simulation import Simulation

_WIDEST = 8  # bits; beyond them the activations decide the error
_SHARE = 1 / 12  # of the samples, which is enough to rank the tables
_MOST_ROWS = 64  # about how many rows of a weight are sampled to measure its rounding noise


Errors = Mapping[Stored, Mapping[Offer, float]]


def errors(sim: Simulation, found: Mapping[Stored, list[Offer]]) -> Errors:
    """Estimate what each offer adds to the loss: the Fisher information times the rounding noise of some rows."""
    lookups = {node for stored in found for node in stored.readers if node not in sim.layers}
    at_layers = rounding_errors(sim, {node for stored in found for node in stored.readers} - lookups)
    at_lookups = fisher.summed(sim, lookups, lambda _, __, weights: weights.sum(), _SHARE) if lookups else {}
    priced = {}
    for stored, offered in found.items():
        rows = fx.stored(stored.tensor, slice(None, None, len(fx.value(stored.tensor)) // _MOST_ROWS or 1)).detach()
        noises, first = [_noise(rows, offer.format) for offer in offered], stored.readers[0]
        if first in lookups:
            factor = sum(float(at_lookups.get(node, 0)) for node in stored.readers)
        else:
            present = sum(at_layers.get(node, 0) for node in stored.readers)
            factor = present * left_by_feedback(sim, sim.layers[first]) / (noises[0] or 1)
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


def _noise(rows: Tensor, format: Format) -> float:
    encoding = weight_encoding(format, rows)
    return float(torch.nn.functional.mse_loss(encoding.dequantize(encoding.quantize(rows)), rows))
