"""The scheme "auto": static activations along chains of convs, and dynamic ones everywhere else.

Static activations pay where a tensor can stay in integers from one layer to the next. Around a linear layer the norms
and the attention run in float anyway, so scales per token cost no further conversion, and they lose far less.
"""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch.fx import Graph, Node

from opquant.backend import (
    Amendment,
    Scheme,
    Trait,
    arguments,
    example_shape,
    has,
    is_float,
    readers,
    value,
    weight_count,
)

aten = torch.ops.aten

STATIC, DYNAMIC = Scheme("8a8w", 8, 8), Scheme("8a8w_dynamic", 8, 8, dynamic=True)
FEW_CHANNELS = 4  # of an image or a sound; the integer kernels read up to 8 at once, and so mostly multiply zeros

_SMALL_KERNEL = 36  # weights per output; a larger first conv is too slow in float on Arm
_THIN = 24  # input channels; up to here, float is faster than dynamic activations on x86, and no slower on Arm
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
    chained, most = in_chains(graph), _NEGLIGIBLE * sum(map(weight_count, layers))
    chosen = {node: _for_layer(node, node in chained, weight_count(node) <= most) for node in layers}
    for node in layers:
        chosen |= _around_gated_depthwise(node, chosen, most)
    static = [node for node in layers if chosen[node].scheme == STATIC]
    after, before = _reached(static, readers), _reached(static, _sources)
    for node in graph.nodes:
        if node.target is aten.embedding.default:  # so that `max_bytes` may give the table 4 bits
            chosen[node] = Amendment(DYNAMIC, "")
        elif _passes_integers(node):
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
    if _has_dynamic_form(node) and example_shape(arguments(node)["input"])[-2:] == [1, 1]:
        return Amendment(DYNAMIC, "it reads one position, as a linear layer does")
    if is_chained:
        return Amendment(STATIC, "it exchanges integers with another conv")
    if _has_dynamic_form(node):
        return Amendment(DYNAMIC, "the ops around it run in float")
    if is_small and groups > 1:
        return Amendment(None, "the ops around it run in float, and converting would take as long as this small conv")
    return Amendment(STATIC, "XNNPACK has no such conv with dynamic activations")


def _around_gated_depthwise(node: Node, chosen: Mapping[Node, Amendment], most: float) -> dict[Node, Amendment]:
    """Take a depthwise conv next to a hardswish or SiLU out of the integers, with the conv that feeds it.

    Its channels differ a hundredfold, and no scale passes such a function for free. XNNPACK's float depthwise kernels
    are about as fast as its integer ones, and the conv before has few input channels to quantize. Only a layer
    of at `most` so many weights may stay in float.
    """
    named = arguments(node)
    if (
        not has(node, Trait.CONV)
        or not 1 < named["groups"] == value(named["weight"]).shape[0]
        or weight_count(node) > most
    ):
        return {}
    source = named["input"]
    while source.target is aten.constant_pad_nd.default:
        source = source.all_input_nodes[0]
    is_gated = any(_is_gate(reader) for reader in readers(node))
    if not (is_gated or _is_gate(source)):
        return {}
    changes = {node: Amendment(None, "it is a depthwise conv beside a hardswish or SiLU, where one range fits badly")}
    feeder = source.all_input_nodes[0] if _is_gate(source) else source
    if feeder in chosen and chosen[feeder].scheme == STATIC and _has_dynamic_form(feeder):
        is_thin = value(arguments(feeder)["weight"]).shape[1] <= _THIN and weight_count(feeder) <= most
        changes[feeder] = Amendment(None if is_thin else DYNAMIC, "the depthwise conv after it runs in float")
    return changes


def _is_gate(node: Node) -> bool:
    """Tell whether `node` is a hardswish or SiLU, perhaps written as a product."""
    if node.target is aten.mul.Tensor:
        x, gate = node.args
        is_sigmoid = is_float(gate) and gate.target in (aten.sigmoid.default, aten.hardsigmoid.default)
        return is_sigmoid and node.all_input_nodes[-1].args == (x,)
    return node.target in (aten.hardswish.default, aten.silu.default)


def _has_dynamic_form(layer: Node) -> bool:
    return layer.target is aten.conv2d.default and arguments(layer)["groups"] == 1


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
