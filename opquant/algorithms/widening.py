"""Spending a fraction of a bit per weight on the layers that suffer most from a narrow format."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor
from torch.fx import Node

from opquant.core.errors import require_number
from opquant.core.schemes import Scheme
from opquant.engine import fisher
from opquant.engine.layers import Layer, as_rows, by_weight
from opquant.engine.simulation import Simulation
from opquant.engine.steps import Invalidates, Step, register
from opquant.engine.workbench import Workbench
from opquant.planning.plan import Slot

SPARE_BITS = 0.25  # the default for the extra bits per weight that the steps may spend
_SHARE = 1 / 12  # of the samples, which is enough to rank the layers
_WIDEST = 8  # bits; no weight is widened beyond them
_FEWEST_ROWS = 16  # the fewest rows whose mean error is trusted, and left to the bias
_LEAST_LEFT = 0.2  # the least share of a weight's rounding error that GPTQ is assumed to leave


@register
@dataclass(frozen=True)
class WidenWeights(Step):
    """Give more bits to the weights that gain most, up to `spare_bits` per weight, less what added layers take."""

    name, invalidates, rough = "widen_weights", Invalidates.PLAN, True
    spare_bits: float = SPARE_BITS

    def __post_init__(self) -> None:
        require_number("spare_bits", self.spare_bits, 0, 8)

    def apply(self, bench: Workbench) -> str | None:
        return _widen_weights(bench, self.spare_bits)


def bits_left(sim: Simulation, spare_bits: float) -> float:
    """Return the bits left of `spare_bits` per weight, after the layers that steps have added or widened."""

    def left(layer: Layer) -> float:
        bits, asked = layer.weight_point.format.bits, sim.state.planner.selection.request(layer.node).scheme
        if layer.node.name in sim.state.added:
            return -bits
        return spare_bits - (bits - ((asked and asked.weight_bits) or bits)) * (layer.node.name in sim.state.widened)

    return sum(first.shape.numel() * left(first) for first, *_ in by_weight(sim.layers))


def with_8_bit_weights(sim: Simulation, added: Iterable[Node]) -> dict[Node, Scheme]:
    """Return, for each added layer with narrower weights, a scheme with 8-bit weights and the same activations."""
    offered = {
        (option.activation_bits, option.dynamic): option
        for option in reversed(sim.state.target.schemes)
        if option.weight_bits == _WIDEST
    }
    requested = {node: scheme for node in added if (scheme := sim.state.planner.selection.request(node).scheme)}
    return {
        node: offered[key]
        for node, scheme in requested.items()
        if (scheme.weight_bits or _WIDEST) < _WIDEST and (key := (scheme.activation_bits, scheme.dynamic)) in offered
    }


def _widen_weights(bench: Workbench, spare_bits: float) -> str | None:
    sim = bench.simulation
    every = by_weight(bench.layers)
    offers = {calls[0]: offer for calls in every if (offer := _offer(sim, calls))}
    budget = bits_left(sim, spare_bits)
    costs = {
        first: first.shape.numel() * ((offer[first.node].weight_bits or 0) - first.weight_point.format.bits)
        for first, offer in offers.items()
    }
    offers = {first: offer for first, offer in offers.items() if costs[first] <= budget}
    if not offers:
        return None
    errors = rounding_errors(sim, {node for offer in offers.values() for node in offer})
    gains = {
        first: sum(errors.get(node, 0) for node in offer) * left_by_feedback(sim, first) / costs[first]
        for first, offer in offers.items()
    }
    chosen = 0
    for first in sorted(offers, key=gains.__getitem__, reverse=True):
        if gains[first] > 0 and costs[first] <= budget:
            budget -= costs[first]
            bench.widen(offers[first])
            chosen += 1
    return f"{chosen} of {len(every)} weights" if chosen else None


def left_by_feedback(sim: Simulation, layer: Layer) -> float:
    """Estimate the share of the rounding error that `round_weights` leaves.

    It needs more rows of input than columns.
    """
    rows = sim.sizes[layer.node] / layer.outputs * sim.context.relative_size(sim.context.fit)
    return max(1 - rows / (2 * layer.columns), _LEAST_LEFT)


def _offer(sim: Simulation, calls: list[Layer]) -> dict[Node, Scheme]:
    """Return the next wider scheme for each call of a weight, or an empty dict unless every call has one."""
    bits, offer = calls[0].weight_point.format.bits, {}
    for call in calls:
        scheme = sim.state.scheme_of(call.node)
        wider = [
            other
            for other in sim.state.target.schemes
            if scheme
            and (other.activation_bits, other.dynamic) == (scheme.activation_bits, scheme.dynamic)
            and bits < (other.weight_bits or 0) <= _WIDEST
            if sim.state.planner.accepts(sim.plan, call.node, other)
        ]
        if not wider:
            return {}
        offer[call.node] = min(wider, key=lambda other: other.weight_bits or 0)
    return offer


def rounding_errors(sim: Simulation, nodes: set[Node]) -> dict[Node, float]:
    """Return what the rounding of each layer's weight adds to the outputs' error, beyond what a bias can absorb."""
    layers = {node: layer for node, layer in sim.layers.items() if node in nodes}
    quantized = sim.quantized
    pending: dict[Node, Tensor] = {}

    def reduce(slot: Slot, values: Tensor, weights: Tensor) -> Tensor:
        if isinstance(slot, Node):
            pending[slot] = weights
            return weights.new_zeros(())
        layer = layers[slot[1]]
        error = layer.apply(values, quantized.rounded_constant(layer.weight_point) - layer.values())
        error, weights = (as_rows(x, layer.channel_axis) for x in (error, pending.pop(layer.node)))
        # The mean of a few rows says little about that of all.
        return (
            (error - error.mean(0) if layer.bias and len(error) >= _FEWEST_ROWS else error).square() * weights
        ).sum()

    sums = fisher.summed(sim, {*layers, *((layer.input, node) for node, layer in layers.items())}, reduce, _SHARE)
    return {slot[1]: float(error) for slot, error in sums.items() if not isinstance(slot, Node)}
