"""Sparing the few tensors whose rounding ruins an otherwise good model, such as a matrix of Fourier features.

A sine turns a small relative error of a large phase into a large error, and a division does so for a small divisor.
No range helps such a tensor. A deep net may likewise magnify the errors of its first layers, which have few weights.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch.fx import Node

from opquant.algorithms.absorption import unshared_layers
from opquant.algorithms.activation_moves import wide_scheme
from opquant.algorithms.weight_options import SPARE_BITS, bits_left
from opquant.analysis.metrics import decibels
from opquant.core.errors import require_number
from opquant.core.graph import is_constant
from opquant.core.schemes import Scheme
from opquant.engine.layers import by_weight
from opquant.engine.simulation import Simulation
from opquant.engine.steps import Invalidates, Step, register
from opquant.engine.thresholds import USUAL_BITS, WIDE_BITS
from opquant.engine.workbench import Workbench
from opquant.judging import attribution
from opquant.planning.plan import Slot, node_of, tensor_of

_NOT_RUINED = 30.0  # decibels, which 8-bit weights leave to most models
_LEFT = 0.25  # the share of the loss that may remain; 6 dB is what one more bit for every tensor would gain
_LEFT_IN_FACT = 0.5  # the same, once measured; the costs are estimates from one sample
_MOST_TENSORS = 8  # Fourier features take five: the coordinates, their scaling, the matrix, its product and the phase
_LEAST_SHARE = 0.01  # of the loss; a weight that causes less is not worth a slower layer
_ROUNDS = 4  # a tensor that one op no longer rounds may be rounded by the next, as along a residual connection
_FLOAT_BITS = 32
_FEW_ELEMENTS = 0.002  # of all activations; on an NPU, ops with no more cost next to nothing at 16 bits
# A CPU's file may also hold this many weights in float beyond the spare bits, or this share of them if that is fewer.
_FEW_WEIGHTS, _FEW_SHARE = 1024, 0.05


@register
@dataclass(frozen=True)
class WidenDominant(Step):
    """Give 16 bits to the few small tensors that cause most of the error, or on a CPU leave them in float.

    Attributes:
        spare_bits: how much the weights may grow, in bits per weight. With 0, the step changes nothing.
    """

    name, invalidates, learns, rough = "widen_dominant", Invalidates.PLAN, False, True
    note = (
        "rounding here would cause most of the model's error, so it runs in {}",
        "To keep to the scheme, pass spare_bits=0",
    )
    spare_bits: float = SPARE_BITS

    def __post_init__(self) -> None:
        require_number("spare_bits", self.spare_bits, 0, 8)

    @property
    def max_loss_ratio(self) -> float:
        return _LEFT_IN_FACT

    def why_not(self, sim: Simulation, loss: float) -> str | None:
        if decibels(loss) >= _NOT_RUINED:
            return "no tensor ruins the model"
        if sim.executor.is_streaming:
            return "the model is too large for its backward pass to pay"
        return None if self.spare_bits else "spare_bits is 0"

    def apply(self, bench: Workbench) -> str | None:
        sim = tried = bench.simulation
        schemes, room = dict[Node, Scheme | None](), self._room(sim)
        for _ in range(_ROUNDS if self.spare_bits else 0):
            known, costs = len(schemes), _costs(tried)
            slots = _dominant(costs) or _cheap_weights(tried, costs, room - _added_bits(sim, schemes))
            for node, scheme in (pair for slot in slots for pair in _sparing(tried, slot).items()):
                schemes |= {node: scheme} if _added_bits(sim, schemes | {node: scheme}) <= room else {}
            if len(schemes) == known:
                break
            bench.widen(schemes)
            if decibels((tried := bench.preview()).loss()) >= _NOT_RUINED:
                break
        return f"{len(schemes)} ops" if schemes else None

    def _room(self, sim: Simulation) -> float:
        weights = sum(calls[0].shape.numel() for calls in by_weight(sim.layers))
        few = min(_FEW_WEIGHTS, _FEW_SHARE * weights) if _may_use_float(sim) else 0
        return max(bits_left(sim, self.spare_bits), 0) + few * (_FLOAT_BITS - USUAL_BITS)


def _may_use_float(sim: Simulation) -> bool:
    """Tell whether the target is a CPU, or has float32 kernels which this model needs anyway."""
    target, plan = sim.state.target, sim.plan
    has_floats = bool(plan.off_chip) or any(op.demand.outputs and not op.output for op in plan.ops.values())
    return target.runs_float or (target.float_scheme is not None and target.float_type == torch.float32 and has_floats)


def _costs(sim: Simulation) -> attribution.Costs:
    """Return what each rounding adds to the loss.

    A narrow weight counts as if it had 8 bits, since `AllocateBits` can give it those more cheaply.
    """
    costs = dict(attribution.measure(sim)[0])
    for layer in sim.layers.values():
        if (edge := (layer.weight, layer.node)) in costs:
            costs[edge] /= 4 ** max(USUAL_BITS - layer.weight_point.format.bits, 0)
    return costs


def _dominant(costs: attribution.Costs) -> list[Slot]:
    """Return the costliest slots, if each of them costs more than all the others together, and they leave little."""
    ranked, total = sorted(costs, key=costs.__getitem__, reverse=True)[:_MOST_TENSORS], sum(costs.values())
    rests = [total - taken for taken in itertools.accumulate(costs[slot] for slot in ranked)]
    counts = (
        count
        for count, (slot, rest) in enumerate(zip(ranked, rests, strict=True), 1)
        if 0 < rest <= min(costs[slot], _LEFT * total) and count <= len(costs) // 2
    )
    return ranked[: max(counts, default=0)]


def _cheap_weights(sim: Simulation, costs: attribution.Costs, room: float) -> list[Slot]:
    """Return the 8-bit weights that cost most per bit and can have 16 within `room`, if they cause half of the loss."""
    if _may_use_float(sim):
        return []  # a first layer has few weights but many products, which are slow in float
    layers = [layer for layer in unshared_layers(sim) if layer.weight_point.format.bits == USUAL_BITS]
    sizes = {(layer.weight, layer.node): layer.shape.numel() * (WIDE_BITS - USUAL_BITS) for layer in layers}
    total, saved, chosen = sum(costs.values()), 0.0, list[Slot]()
    for edge in sorted(filter(costs.__contains__, sizes), key=lambda edge: -costs[edge] / sizes[edge]):
        if sizes[edge] <= room and costs[edge] >= _LEAST_SHARE * total and _sparing(sim, edge):
            chosen.append(edge)
            room, saved = room - sizes[edge], saved + costs[edge]
    return chosen if saved >= (1 - _LEFT_IN_FACT) * total else []


def _sparing(sim: Simulation, slot: Slot) -> dict[Node, Scheme | None]:
    """Return the schemes under which the tensor at `slot` is rounded less, or none if the target or the user bars that.

    On an NPU, all but the smallest activations are left to `promote`.
    """
    plan, state = sim.plan, sim.state
    free = [op for op in _ops_around(sim, slot) if not any(map(state.is_given, (op, *op.all_input_nodes)))]
    if _may_use_float(sim):
        return dict.fromkeys(filter(state.scheme_of, free), state.target.float_scheme)
    layer = sim.layers.get(node_of(slot))
    if layer is None or slot != (layer.weight, layer.node):
        touched = {tensor for op in free for tensor in (op, *op.all_input_nodes) if not is_constant(tensor)}
        is_small = sum(sim.sizes.get(tensor, 0) for tensor in touched) <= _FEW_ELEMENTS * _elements(sim)
        return {op: scheme for op in free if is_small and (scheme := wide_scheme(sim, op))}
    if (present := state.scheme_of(layer.node)) is None:
        return {}
    wide = (
        scheme
        for scheme in state.target.schemes
        if scheme == replace(scheme, activation_bits=present.activation_bits, weight_bits=WIDE_BITS)
    )
    accepted = next((scheme for scheme in wide if state.planner.accepts(plan, layer.node, scheme)), None)
    return {layer.node: accepted} if accepted else {}


def _elements(sim: Simulation) -> int:
    return sum(sim.sizes.get(op, 0) for op in sim.plan.ops)


def _ops_around(sim: Simulation, slot: Slot) -> Iterator[Node]:
    """Yield the quantized ops that write or read the tensor at `slot`, and those that pass its values on."""
    group = None if is_constant(tensor_of(slot)) else sim.plan.groups.get(slot)
    for member in group.slots if group else [slot]:
        if (node := node_of(member)) in sim.plan.ops:
            yield node


def _added_bits(sim: Simulation, schemes: dict[Node, Scheme | None]) -> int:
    widths = {node: (scheme and scheme.weight_bits) or _FLOAT_BITS for node, scheme in schemes.items()}
    layers = (calls[0] for calls in by_weight(sim.layers) if calls[0].node in widths)
    return sum(layer.shape.numel() * (widths[layer.node] - layer.weight_point.format.bits) for layer in layers)
