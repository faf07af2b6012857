"""Folding a factor per channel, such as a vision transformer's layer scale, into the layer before it.

That saves an op and a rounding, and lets the stream behind it be rotated.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from opquant.core import graph as fx
from opquant.core.formats import Granularity
from opquant.engine.layers import Layer
from opquant.engine.sharing import shared_weights
from opquant.engine.steps import Step, register
from opquant.engine.workbench import Invalidates, Workbench


@register
@dataclass(frozen=True)
class FoldScales(Step):
    """Fold each constant factor per channel into the layer whose result it multiplies."""

    name, invalidates, rough = "fold_scales", Invalidates.STATISTICS, True
    erases, judged, learns = True, False, False

    def apply(self, bench: Workbench) -> str | None:
        folds = foldable(bench)
        for layer, product, factors in folds:
            bench.replace_constant(layer.node, "weight", None, layer.per_channel(factors, of_inputs=False))
            if layer.bias is not None:
                bench.replace_constant(layer.node, "bias", fx.stored(layer.bias).cpu() * factors)
            product.replace_all_uses_with(layer.node)
            bench.graph.graph.erase_node(product)
        return f"{len(folds)} factors" if folds else None


def foldable(bench: Workbench) -> list[tuple[Layer, Node, Tensor]]:
    """Return each layer whose factors can be folded, with the product that applies them and their values."""
    shared = {edge for edges in shared_weights(bench.plan) for edge in edges}
    single = (layer for layer in bench.layers.values() if (layer.weight, layer.node) not in shared)
    return [(layer, *pair) for layer in single if (pair := _scale(bench, layer))]


def _scale(bench: Workbench, layer: Layer) -> tuple[Node, Tensor] | None:
    """Return the product that alone reads the layer's result, and its factors, if they can be folded."""
    product, *others = fx.readers(layer.node) or [layer.node]
    if others or product.target is not torch.ops.aten.mul.Tensor:
        return None
    constant = next(
        (operand for operand in product.all_input_nodes if fx.is_constant(operand) and fx.is_float(operand)), None
    )
    scheme, rank = bench.scheme_of(product), fx.value(layer.node).dim()
    if constant is None or scheme is None or scheme != bench.scheme_of(layer.node):
        return None
    if bench.is_given(layer.node) or bench.is_given(product):
        return None
    factors = fx.stored(constant).detach().cpu()
    wanted = [layer.outputs if axis == layer.channel_axis % rank else 1 for axis in range(rank)]
    fits = [1] * (rank - factors.dim()) + list(factors.shape) == wanted and layer.outputs > 1
    # Under one scale for the whole weight, the channels with small factors would be lost.
    has_own_scales = layer.weight_point.format.granularity is not Granularity.TENSOR
    return (product, factors.flatten()) if fits and has_own_scales and factors.isfinite().all() else None
