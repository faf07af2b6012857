"""What each format of a weight or table would cost in bytes and in loss, and how many spare bits are left."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor
from torch.fx import Node

from opquant.algorithms.allocator import Option
from opquant.core.formats import Format
from opquant.core.scales import weight_encoding
from opquant.core.schemes import Scheme
from opquant.engine import fisher
from opquant.engine.held import sampled_rows
from opquant.engine.layers import Layer, as_rows, by_weight
from opquant.engine.offers import Offer, Stored
from opquant.engine.simulation import Simulation
from opquant.engine.thresholds import SMALL_SHARE, USUAL_BITS
from opquant.planning.plan import Slot
from opquant.planning.state import State

SPARE_BITS = 0.25  # the default for what steps may add per weight: 6% at 4 bits, which gains several decibels
_FEWEST_ROWS = 16  # of a layer's result; the mean error of fewer says little about what a bias could absorb
_LEAST_LEFT = 0.2  # of a weight's rounding error; GPTQ rarely gains more than 7 dB, however many rows it has


def bits_left(sim: Simulation, spare_bits: float) -> float:
    """Return the bits left of `spare_bits` per weight, after the layers that steps have added or widened."""
    state, left = sim.state, 0.0
    for layer, *_ in by_weight(sim.layers):
        bits, asked = layer.weight_point.format.bits, state.planner.selection.request(layer.node).scheme
        if layer.node.name in state.added:
            left -= layer.shape.numel() * bits
        elif layer.node.name in state.widened and asked and asked.weight_bits:
            left += layer.shape.numel() * (spare_bits - (bits - asked.weight_bits))
        else:
            left += layer.shape.numel() * spare_bits
    return left


def with_8_bit_weights(state: State, added: Iterable[Node]) -> dict[Node, Scheme]:
    """Return, for each added layer with narrower weights, a scheme with 8-bit weights and the same activations."""
    offered = {
        (option.activation_bits, option.dynamic): option
        for option in reversed(state.target.schemes)
        if option.weight_bits == USUAL_BITS
    }
    requested = {node: scheme for node in added if (scheme := state.planner.selection.request(node).scheme)}
    return {
        node: offered[key]
        for node, scheme in requested.items()
        if (scheme.weight_bits or USUAL_BITS) < USUAL_BITS
        and (key := (scheme.activation_bits, scheme.dynamic)) in offered
    }


def priced(sim: Simulation, offered: Mapping[Stored, Sequence[Offer]]) -> dict[Stored, list[Option]]:
    """Return an option for each offer, in the same order. Its cost is in bytes.

    Its loss is the Fisher information of the tensor times the rounding noise of some rows.
    """
    readers = {node for stored in offered for node in stored.readers}
    at_layers = _rounding_errors(sim, {node: layer for node, layer in sim.all_layers.items() if node in readers})
    lookups = readers - sim.all_layers.keys()
    at_lookups = (
        fisher.mean_over_samples(sim, lookups, lambda _, __, sensitivities: sensitivities.sum(), SMALL_SHARE)
        if lookups
        else {}
    )
    options = {}
    for stored, offers in offered.items():
        rows = sampled_rows(stored.tensor)
        noises, first = [_noise(rows, offer.format) for offer in offers], stored.readers[0]
        if first in lookups:
            information = sum(float(at_lookups.get(node, 0)) for node in stored.readers)
        else:
            present = sum(at_layers.get(node, 0) for node in stored.readers)
            noise = noises[0] if first in sim.layers else 1
            information = present * _left_by_gptq(sim, sim.all_layers[first]) / (noise or 1)
        options[stored] = [
            Option(offer.schemes, offer.bytes, information * noise) for offer, noise in zip(offers, noises, strict=True)
        ]
    return options


def _noise(rows: Tensor, format: Format) -> float:
    encoding = weight_encoding(format, rows)
    return float(torch.nn.functional.mse_loss(encoding.dequantize(encoding.quantize(rows)), rows))


def _left_by_gptq(sim: Simulation, layer: Layer) -> float:
    """Estimate the share of a weight's rounding error that GPTQ leaves. It needs more rows of input than columns."""
    rows = sim.sizes[layer.node] / layer.outputs * sim.context.relative_size(sim.context.fit)
    return max(1 - rows / (2 * layer.columns), _LEAST_LEFT)


def _rounding_errors(sim: Simulation, layers: Mapping[Node, Layer]) -> dict[Node, float]:
    """Return what the rounding of each layer's weight adds to the loss, beyond what a bias can absorb.

    A weight that its format holds exactly gets random errors of 1 instead.
    """
    quantized, of_results = sim.quantized, dict[Node, Tensor]()

    def weighed_error(slot: Slot, values: Tensor, sensitivities: Tensor) -> Tensor:
        if isinstance(slot, Node):  # the backward pass reaches a layer's result before its input
            of_results[slot] = sensitivities
            return sensitivities.new_zeros(())
        layer = layers[slot[1]]
        if layer.node in sim.layers:
            error = layer.apply(values, quantized.rounded_constant(layer.weight_point) - layer.values())
        else:
            error = layer.apply(values, torch.randn(layer.shape, generator=sim.context.generator("noise")).to(values))
        error, sensitivities = (as_rows(x, layer.channel_axis) for x in (error, of_results.pop(layer.node)))
        if layer.bias and len(error) >= _FEWEST_ROWS:
            error = error - error.mean(0)
        return (error.square() * sensitivities).sum()

    slots: set[Slot] = {*layers, *((layer.input, node) for node, layer in layers.items())}
    sums = fisher.mean_over_samples(sim, slots, weighed_error, SMALL_SHARE)
    return {slot[1]: float(error) for slot, error in sums.items() if not isinstance(slot, Node)}
