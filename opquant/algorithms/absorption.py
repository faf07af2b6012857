"""Absorbing constants into the layers that stand before them, which costs nothing at run time.

A factor per channel, such as a vision transformer's layer scale, goes into the weight. That saves an op and a rounding,
and lets the stream behind it be rotated. The mean of an attention's keys goes into the bias; `keys` says why.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from opquant.algorithms.keys import key_offsets
from opquant.core import graph as fx
from opquant.core.formats import Granularity
from opquant.core.provenance import mark_merged
from opquant.core.traits import Trait, has
from opquant.engine.layers import Layer
from opquant.engine.sharing import shared_weights
from opquant.engine.simulation import Simulation
from opquant.engine.steps import Invalidates, Step, register
from opquant.engine.workbench import Workbench
from opquant.planning.state import State


@register
@dataclass(frozen=True)
class Absorb(Step):
    """Fold constant factors per channel into the layers before them, and center the keys of each attention."""

    name, invalidates, rough = "absorb", Invalidates.STATISTICS, True
    # Both take away something that would be rounded, so the step is dropped only for a harm beyond all chance.
    learns, max_loss_ratio = False, 2.0

    def apply(self, bench: Workbench) -> str | None:
        sim = bench.simulation
        offsets, folds = key_offsets(sim), [] if sim.state.target.keeps_ops else _foldable(sim)
        for node, offset in offsets.items():
            add_to(bench, node, "bias", -offset)
        for layer, product, factors in folds:
            scale_results(bench, layer, factors)
            stand_in(bench, layer, product)
        counts = {"factors": len(folds), "layers' keys": len(offsets)}
        return " and ".join(f"{count} {what}" for what, count in counts.items() if count) or None


def may_merge(state: State, layer: Node, op: Node) -> bool:
    """Tell whether the user has set no scheme for `op`, and no encoding for it, its operands or the layer's result."""
    points = (state.plan.points.get((operand, op)) for operand in op.all_input_nodes)
    has_given_operand = any(point and point.name in state.planner.given for point in points)
    is_given = has_given_operand or state.is_given(layer) or state.is_given(op)
    return state.scheme_of(op) is not None and not is_given


def stand_in(bench: Workbench, layer: Layer, op: Node) -> None:
    """Propose that the readers of `op` read `layer`, which now does that op's work too."""
    bench.draft(op).replace_all_uses_with(twin := bench.draft(layer.node))
    mark_merged(twin, op)


def scale_results(bench: Workbench, layer: Layer, factors: Tensor) -> None:
    """Propose a weight and a bias under which each channel of the layer's result is multiplied by its factor."""
    bench.replace_constant(layer.node, "weight", None, layer.per_channel(factors, of_inputs=False))
    if (bias := drafted(bench, layer.node, "bias")) is not None:
        bench.replace_constant(layer.node, "bias", bias * factors)


def channel_factors(layer: Layer, operand: Node) -> Tensor | None:
    """Return the `channel_constant`, unless the weight has one scale, under which the small channels would be lost."""
    has_own_scales = layer.weight_point.format.granularity is not Granularity.TENSOR
    return channel_constant(layer, operand) if has_own_scales else None


def drafted(bench: Workbench, layer: Node, name: str) -> Tensor | None:
    """Return the layer's weight or bias with the edits so far, or `None` if it has no such constant."""
    constant = fx.arguments(bench.draft(layer))[name]
    return None if constant is None else fx.stored(constant).detach().cpu()


def add_to(bench: Workbench, layer: Node, name: str, values: Tensor) -> None:
    """Propose to add `values` to the layer's weight or bias. A layer without a bias gets one."""
    present = drafted(bench, layer, name)
    bench.replace_constant(layer, name, values if present is None else present + values)


def unshared_layers(sim: Simulation) -> list[Layer]:
    """Return the layers whose weight no other op reads."""
    shared = {edge for edges in shared_weights(sim.plan) for edge in edges}
    return [layer for layer in sim.layers.values() if (layer.weight, layer.node) not in shared]


def channel_constant(layer: Layer, operand: Node) -> Tensor | None:
    """Return the values of `operand`, if it is a constant with one finite value per channel of the layer's result.

    Behind a conv, one value for all channels counts too. Behind a linear layer that is mostly an attention's scale.
    """
    if not fx.is_constant(operand) or not fx.is_float(operand) or layer.outputs == 1:
        return None
    shape, rank = list(fx.value(operand).shape), fx.value(layer.node).dim()
    shape = [1] * (rank - len(shape)) + shape
    per_channel = [layer.outputs if axis == layer.channel_axis % rank else 1 for axis in range(rank)]
    if shape != per_channel and (shape != [1] * rank or has(layer.node, Trait.LINEAR)):
        return None
    values = fx.stored(operand).detach().cpu().flatten().expand(layer.outputs).clone()
    return values if values.isfinite().all() else None


def _foldable(sim: Simulation) -> list[tuple[Layer, Node, Tensor]]:
    """Return each layer whose factors can be folded, with the product that applies them and their values."""
    return [(layer, *pair) for layer in unshared_layers(sim) if (pair := _scale(sim, layer))]


def _scale(sim: Simulation, layer: Layer) -> tuple[Node, Tensor] | None:
    """Return the product that alone reads the layer's result, and its factors, if they can be folded."""
    product, *others = fx.readers(layer.node) or [layer.node]
    if others or product.target is not torch.ops.aten.mul.Tensor:
        return None
    constant = next(filter(fx.is_constant, product.all_input_nodes), None)
    if constant is None or not may_merge(sim.state, layer.node, product):
        return None
    return None if (factors := channel_factors(layer, constant)) is None else (product, factors)
