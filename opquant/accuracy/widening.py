"""Spending a fraction of a bit per weight on the layers that suffer most from a narrow format."""

from torch import Tensor
from torch.fx import Node

from opquant.accuracy import sensitivity
from opquant.accuracy.layers import Layer, by_weight, layers
from opquant.accuracy.workbench import Workbench
from opquant.core.schemes import Scheme
from opquant.quantizer.plan import Slot

_ELEMENTS = 2e8
_WIDEST = 8
_FEWEST_ROWS = 16
_LEAST_LEFT = 0.2


def widen_weights(bench: Workbench, spare_bits: float) -> str | None:
    every = by_weight(layers(bench.draft))
    offers = {calls[0]: offer for calls in every if (offer := _offer(bench, calls))}
    # Layers that were added to the model have used a part of the budget.
    budget = sum(
        first.values.numel() * (spare_bits if first.node in bench.own_layers else -first.weight_observer.format.bits)
        for first, *_ in every
    )
    costs = {
        first: first.values.numel() * ((offer[first.node].weight_bits or 0) - first.weight_observer.format.bits)
        for first, offer in offers.items()
    }
    offers = {first: offer for first, offer in offers.items() if costs[first] <= budget}
    if not offers:
        return None
    errors = _errors(bench, {node for offer in offers.values() for node in offer})
    gains = {
        first: sum(errors.get(node, 0) for node in offer) * _left_by_feedback(bench, first) / costs[first]
        for first, offer in offers.items()
    }
    chosen = 0
    for first in sorted(offers, key=gains.__getitem__, reverse=True):
        if gains[first] > 0 and costs[first] <= budget:
            budget -= costs[first]
            bench.widened |= offers[first]
            chosen += 1
    if chosen:
        bench.redraft(keep_tuned=True)
    return f"{chosen} of {len(every)} weights" if chosen else None


def _left_by_feedback(bench: Workbench, layer: Layer) -> float:
    """Roughly the share of the rounding error that `round_weights` leaves. It needs more rows of input than columns."""
    _, outputs, columns = layer.matrices(layer.values).shape
    inputs = [sum(value.numel() for value in sample.values() if isinstance(value, Tensor)) for sample in bench.fit]
    rows = bench.sizes[layer.node] / (outputs * layer.groups) * sum(inputs) / max(inputs[0], 1)
    return max(1 - rows / (2 * columns), _LEAST_LEFT)


def _offer(bench: Workbench, calls: list[Layer]) -> dict[Node, Scheme]:
    """The next wider scheme for all calls of a weight, if there is one for each."""
    bits, offer = calls[0].weight_observer.format.bits, {}
    for call in calls:
        scheme = bench.scheme_of(call.node)
        wider = [
            other
            for other in bench.quantizer.target.schemes
            if scheme
            and (other.activation_bits, other.dynamic) == (scheme.activation_bits, scheme.dynamic)
            and bits < (other.weight_bits or 0) <= _WIDEST
            if bench.accepts(call.node, other)
        ]
        if not wider:
            return {}
        offer[call.node] = min(wider, key=lambda other: other.weight_bits or 0)
    return offer


def _errors(bench: Workbench, nodes: set[Node]) -> dict[Node, float]:
    """What the rounding of each layer's weight adds to the outputs' error, beyond what a bias can take."""
    found = {node: layer for node, layer in layers(bench.draft).items() if node in nodes}
    pending: dict[Node, Tensor] = {}

    def reduce(slot: Slot, values: Tensor, weights: Tensor) -> Tensor:
        if isinstance(slot, Node):
            pending[slot] = weights
            return weights.new_zeros(())
        layer = found[slot[1]]
        error = layer.apply(values, bench.simulation.constant(layer.weight_observer, layer.values) - layer.values)
        error, weights = (sensitivity.as_rows(x, layer.channel_axis) for x in (error, pending.pop(layer.node)))
        # The mean of a few rows says little about that of all.
        return (
            (error - error.mean(0) if layer.bias and len(error) >= _FEWEST_ROWS else error).square() * weights
        ).sum()

    sums = sensitivity.summed(
        bench, {*found, *((layer.input, node) for node, layer in found.items())}, reduce, _ELEMENTS
    )
    return {slot[1]: float(error) for slot, error in sums.items() if not isinstance(slot, Node)}
