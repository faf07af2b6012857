"""Equalisation through hardswish and SiLU, where the channels of a mobile net differ most.

Both are x times a gate of x. A factor on a channel passes the product but not the gate, so a depthwise 1x1 conv before
the gate takes the factor out again. The float function stays as it is.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from opquant.algorithms.weight_options import with_8_bit_weights
from opquant.calibration.blueprint import Activation
from opquant.core import graph as fx
from opquant.core.provenance import inherit
from opquant.engine import fisher
from opquant.engine.layers import as_rows
from opquant.engine.simulation import Simulation
from opquant.engine.thresholds import CLEAR_GAIN, MEDIUM_SHARE, USUAL_BITS
from opquant.engine.workbench import Workbench
from opquant.planning.plan import Slot
from opquant.rewrites.splice import Call, emit

aten = torch.ops.aten


class _Gate(NamedTuple):
    """A conv's result, the activation function's, and whether that is a hardswish or a SiLU."""

    source: Node
    result: Node
    is_hard: bool


def split_gates(bench: Workbench, share: float) -> tuple[str, list[Node]] | None:
    """Propose a conv before each gate where that pays. Return how many in words, and the ops of the new gates.

    The added tensors have at most `share` times as many elements as all the tensors that the model quantizes.
    """
    sim = bench.simulation
    gates = _gates(sim)
    if not (gates and (chosen := _worthwhile(sim, gates, share))):
        return None
    convs = [_split(bench, gate) for gate in chosen]
    bench.widen(with_8_bit_weights(sim.state, convs))
    ops = [op for conv, gate in zip(convs, chosen, strict=True) for op in (conv, *conv.users, bench.draft(gate.result))]
    return f"a conv before {len(chosen)} of {len(gates)} gates", ops


def _gates(sim: Simulation) -> list[_Gate]:
    gates = []
    for node in sim.layers:
        point, readers = sim.plan.points.get(node), fx.readers(node)
        if fx.value(node).dim() != 4 or sim.layers[node].channel_axis != 1:
            continue
        if isinstance(point, Activation) and point.format.bits <= USUAL_BITS and all(map(sim.state.scheme_of, readers)):
            ops = [reader.target for reader in readers]
            if ops in ([aten.hardswish.default], [aten.silu.default]):
                gates.append(_Gate(node, readers[0], ops == [aten.hardswish.default]))
            elif len(ops) == 2 and ops[0] in (aten.sigmoid.default, aten.hardsigmoid.default):
                is_product = ops[1] is aten.mul.Tensor and fx.readers(readers[0]) == readers[1:]
                if is_product:
                    gates.append(_Gate(node, readers[1], ops[0] is aten.hardsigmoid.default))
    return gates


def _worthwhile(sim: Simulation, gates: list[_Gate], share: float) -> list[_Gate]:
    """Return the gates that gain most per added element, as many as fit in `share`.

    A gate's gain is the rounding error that would go if each channel had the whole range to itself.
    """

    def errors(slot: Slot, values: Tensor, sensitivities: Tensor) -> Tensor:
        peaks, sensitivities = as_rows(values, 1).abs().amax(0).square(), as_rows(sensitivities, 1).sum(0)
        return torch.stack([peaks.max() * sensitivities.sum(), peaks @ sensitivities])

    sums = fisher.mean_over_samples(sim, {tensor for gate in gates for tensor in gate[:2]}, errors, MEDIUM_SHARE)
    both = {
        gate: sum((sums[tensor] for tensor in gate[:2] if tensor in sums), torch.zeros(2)).tolist() for gate in gates
    }
    # A gate must clearly matter beside the error that would be left if all were split.
    least = (1 - CLEAR_GAIN) * sum(after for _, after in both.values())
    gains = {gate: before - after for gate, (before, after) in both.items() if before - after > max(least, after)}
    left, chosen = share * sum(sim.sizes.get(slot, 0) for slot in sim.points if isinstance(slot, Node)), set()
    for gate in sorted(gains, key=lambda gate: gains[gate] / sim.sizes[gate.source], reverse=True):
        if sim.sizes[gate.source] <= left:
            left -= sim.sizes[gate.source]
            chosen.add(gate)
    return [gate for gate in gates if gate in chosen]


def _split(bench: Workbench, gate: _Gate) -> Node:
    """Rewrite the activation function as a product with a conv in its gate, and return that conv."""
    x, function = bench.draft(gate.source), bench.draft(fx.readers(gate.source)[0])
    ones = torch.ones(fx.value(x).shape[1], device=fx.value(x).device)
    slope, offset = (1 / 6, 0.5) if gate.is_hard else (1.0, 0.0)
    # A backend fuses this clamp into the conv, where a hardsigmoid would be one more op.
    op, bounds = (aten.hardtanh.default, (0.0, 1.0)) if gate.is_hard else (aten.sigmoid.default, ())

    def added(*call: Any) -> Node:
        with x.graph.inserting_before(function):
            results = emit(fx.owner(x), Call(*call), function)
        assert results is not None
        return results[0]

    conv = added(
        aten.conv2d.default, x, slope * ones.view(-1, 1, 1, 1), offset * ones, [1, 1], [0, 0], [1, 1], len(ones)
    )
    inherit(function, function)  # so that selectors go on seeing the op that the model has
    if function.name == gate.result.name:
        function.target, function.args = aten.mul.Tensor, (x, added(op, conv, *bounds))
    else:
        function.target, function.args = op, (conv, *bounds)
    return conv
