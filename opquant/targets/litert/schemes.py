"""LiteRT's schemes, and the choice among them when the user names none."""

import math

from torch.fx import Graph, Node

from opquant.backend import Amendment, Scheme, Trait, example_shape, has, weight_count
from opquant.validators import Granularity

GROUP_SIZES = (128, 64, 32)  # the largest that fits comes first, as small groups slow the kernels

FLOAT32 = Scheme("fp32", None, None)
_DYNAMIC = Scheme("8a8w_dynamic", 8, 8, dynamic=True)
SCHEMES = (
    Scheme("8a8w", 8, 8),
    Scheme("16a8w", 16, 8),
    _DYNAMIC,
    Scheme("8a4w_dynamic", 8, 4, Granularity.BLOCK, dynamic=True),
    *(Scheme(f"8a4w_dynamic_g{size}", 8, 4, Granularity.BLOCK, size, dynamic=True) for size in reversed(GROUP_SIZES)),
    Scheme("8a4w_dynamic_channel", 8, 4, dynamic=True),
    FLOAT32,
)


def choose(graph: Graph) -> dict[Node, Amendment]:
    """Return dynamic activations for all ops if linear layers do most of the model's work, and else no amendment.

    Between linear layers, norms run in float anyway. Scales per token then cost no time, and they lose far less.
    """
    layers = [node for node in graph.nodes if has(node, Trait.LAYER)]
    linear = [layer for layer in layers if has(layer, Trait.LINEAR)]
    if 2 * sum(map(_products, linear)) <= sum(map(_products, layers)):
        return {}
    reason = "linear layers do most of this model's work, and they lose less with a scale for each token"
    return dict.fromkeys(graph.nodes, Amendment(_DYNAMIC, "")) | dict.fromkeys(layers, Amendment(_DYNAMIC, reason))


def _products(layer: Node) -> int:
    """Return the number of multiplications that a layer makes for the example."""
    sizes = example_shape(layer.all_input_nodes[0] if has(layer, Trait.TRANSPOSED_CONV) else layer)
    return weight_count(layer) * math.prod(sizes[:-1] if has(layer, Trait.LINEAR) else [*sizes[:1], *sizes[2:]])
