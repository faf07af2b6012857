"""The first layers of a mobile net, which onnxruntime runs faster in float.

Integers save time for each product, and cost time for each result, which must be rescaled and rounded. The first convs
have large results, and few products in each.
"""

from collections.abc import Callable

from torch.fx import Graph, Node

from opquant.backend import (
    Amendment,
    Scheme,
    Trait,
    arguments,
    has,
    is_constant,
    is_float,
    makes_tensors,
    value,
    weight_count,
)

_FEW_PRODUCTS = 27  # for each result, as in a 3x3 conv on RGB; at 32, the integer kernel was a third faster
_LARGE_IMAGE = 96 * 96  # pixels; on a smaller one these layers take too little time to matter
_MOST_WEIGHTS = 0.01  # as a share of all layers' weights, so that the file hardly grows
_FASTER = Amendment(None, "it is among the first, thin layers on a large image, which are slower on integers", True)


def in_float(graph: Graph, scheme_of: Callable[[Node], Scheme | None]) -> dict[Node, Amendment]:
    """Return an amendment to float for each op between the input images and the first layers that gain by integers."""
    left = _MOST_WEIGHTS * sum(weight_count(node) for node in graph.nodes)
    reached = set(filter(_is_large_image, graph.find_nodes(op="placeholder")))
    stem = []
    for node in filter(makes_tensors, graph.nodes):
        sources = [source for source in node.all_input_nodes if is_float(source) and not is_constant(source)]
        is_light = _is_thin(node) and weight_count(node) <= left if has(node, Trait.LAYER) else True
        if sources and reached.issuperset(sources) and is_light:
            left -= weight_count(node)
            reached.add(node)
            stem.append(node)
    static = [node for node in stem if (scheme := scheme_of(node)) and not scheme.dynamic]
    return dict.fromkeys(static, _FASTER) if any(map(weight_count, stem)) else {}


def _is_large_image(node: Node) -> bool:
    if not is_float(node) or value(node).dim() != 4:
        return False
    pixels = value(node).shape[2] * value(node).shape[3]
    return (pixels if isinstance(pixels, int) else pixels.node.hint or 0) >= _LARGE_IMAGE


def _is_thin(layer: Node) -> bool:
    return has(layer, Trait.CONV) and 0 < weight_count(layer) <= _FEW_PRODUCTS * len(value(arguments(layer)["weight"]))
