"""The scheme "auto": static activations along chains of convs, and dynamic ones everywhere else.

Static activations pay where a tensor can stay in integers from one layer to the next. Around a linear layer the norms
and the attention run in float anyway, so scales per token cost no further conversion, and they lose far less.
"""

from collections.abc import Callable, Iterable

import torch
from torch.fx import Graph, Node

from opquant.backend import Amendment, Scheme, Trait, arguments, has, is_constant, is_float, readers, value

aten = torch.ops.aten

STATIC, DYNAMIC = Scheme("8a8w", 8, 8), Scheme("8a8w_dynamic", 8, 8, dynamic=True)
FEW_CHANNELS = 4  # of an image or a sound; the integer kernels read up to 8 at once, and so mostly multiply zeros

_SMALL_KERNEL = 36  # weights per output; a larger first conv is too slow in float on Arm
_NEGLIGIBLE = 0.01  # the share of the weights that one layer may have and stay in float, at four times the bytes
# XNNPACK runs these on integers, the functions among them as tables. Some are here because a rewrite removes them.
_ON_INTEGERS = """
    add sub mul relu relu6 hardtanh clamp elu leaky_relu hardswish hardsigmoid sigmoid silu max_pool2d mean
    adaptive_avg_pool2d constant_pad_nd pad split split_with_sizes chunk view clone contiguous dropout
"""
_INTEGER_OPS = {getattr(aten, name) for name in _ON_INTEGERS.split()}


def choose(graph: Graph) -> dict[Node, Amendment]:
    """Return the scheme of each op that should not have static activations, and of each layer, with the reason."""
    layers = [node for node in graph.nodes if has(node, Trait.LAYER)]
    chained, total = in_chains(graph), sum(map(_weights, layers))
    chosen = {node: _for_layer(node, node in chained, _weights(node) <= _NEGLIGIBLE * total) for node in layers}
    static = [node for node in layers if chosen[node].scheme == STATIC]
    after, before = _reached(static, readers), _reached(static, _sources)
    for node in graph.nodes:
        if _passes_integers(node):
            is_fused = has(node, Trait.CLAMP) and node.args[0] in static and readers(node.all_input_nodes[0]) == [node]
            if not (is_fused or (node in before and (node in after or has(node, Trait.MOVE | Trait.PICK)))):
                chosen[node] = Amendment(DYNAMIC, "")
    return chosen


def in_chains(graph: Graph) -> set[Node]:
    """Return the convs that can take integers from another conv, or pass integers to one."""
    convs = {node for node in graph.nodes if has(node, Trait.CONV | Trait.TRANSPOSED_CONV)}
    after, before = _reached(convs, readers), _reached(convs, _sources)
    return {conv for conv in convs if conv.args[0] in after or not before.isdisjoint(readers(conv))}


def _for_layer(node: Node, is_chained: bool, is_small: bool) -> Amendment:
    if has(node, Trait.LINEAR):
        return Amendment(DYNAMIC, "a linear layer is faster and more accurate with a scale for each token")
    shape, groups = value(arguments(node)["weight"]).shape, arguments(node)["groups"]
    is_plain = has(node, Trait.CONV) and groups == 1
    if is_small and is_plain and shape[1] <= FEW_CHANNELS and shape[1:].numel() <= _SMALL_KERNEL:
        return Amendment(None, "it reads so few channels that integers would make it slower")
    if is_chained:
        return Amendment(STATIC, "it exchanges integers with another conv")
    if is_plain and len(shape) == 4:
        return Amendment(DYNAMIC, "the ops around it run in float")
    if is_small and groups > 1:
        return Amendment(None, "the ops around it run in float, and converting would take as long as this small conv")
    return Amendment(STATIC, "XNNPACK has no such conv with dynamic activations")


def _weights(layer: Node) -> int:
    weight = arguments(layer)["weight"]
    return value(weight).numel() if is_constant(weight) else 0


def _passes_integers(node: Node) -> bool:
    return is_float(node) and (getattr(node.target, "overloadpacket", None) in _INTEGER_OPS or has(node, Trait.MOVE))


def _sources(node: Node) -> list[Node]:
    return node.all_input_nodes


def _reached(starts: Iterable[Node], neighbours: Callable[[Node], list[Node]]) -> set[Node]:
    """Return `starts`, and the ops that integers can reach from them by way of `neighbours`."""
    reached = set(pending := list(starts))
    for node in pending:
        found = [other for other in neighbours(node) if other not in reached and _passes_integers(other)]
        reached.update(found)
        pending += found
    return reached
