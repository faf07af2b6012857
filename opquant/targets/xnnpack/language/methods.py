"""Cutting a converted decoder into a program's methods, and giving it a cache in its buffers."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule, Node

from opquant.backend import Trait, add_constant, arguments, has, is_dequantize, is_quantize, readers, value
from opquant.language import ENCODER, Interface, Shape, dependents, mixing, new_input, set_ports, unguarded
from opquant.runtimes import FORWARD
from opquant.targets.xnnpack.language import cache, images

aten = torch.ops.aten

# As ExecuTorch's runners name them.
DECODER, EMBEDDING, VISION = "text_decoder", "token_embedding", "vision_encoder"


def decoder_name(interface: Interface) -> str:
    """Return the name of the method that gives the logits."""
    return DECODER if interface.encoder or interface.images else FORWARD


def methods_of(converted: GraphModule, shape: Shape, bits: int) -> dict[str, GraphModule]:
    """Return the graph of each method, by its name. The decoder comes last."""
    methods = {ENCODER: _encoder(converted, shape)} if shape.encoder else {}
    if shape.images:
        methods[VISION] = images.vision_encoder(converted, shape.images)
        methods[EMBEDDING] = images.token_embedding(converted, shape.images)
    return methods | {decoder_name(shape): _decoder(converted, shape, bits)}


def attention_nodes(module: GraphModule) -> list[Node]:
    """Return the node of each of `Shape.attentions`. Those of an encoder do not depend on the tokens."""
    of_text = dependents(module, module.graph.find_nodes(op="placeholder")[:1])
    nodes = (node for node in module.graph.nodes if node in of_text)
    return [node for node in nodes if has(node, Trait.ATTENTION) or node.target is mixing.general_attention]


def _encoder(converted: GraphModule, shape: Shape) -> GraphModule:
    """Return the graph that turns a source into the *memory*: each cross-attention's keys and values, stacked."""
    module = unguarded(converted)
    layers = zip(attention_nodes(module), shape.attentions, strict=True)
    with module.graph.inserting_before(module.graph.output_node()):
        parts = [
            _swapped(arguments(node)[name]) for node, layer in layers if layer.is_cross for name in ("key", "value")
        ]
        memory = module.graph.call_function(aten.cat.default, (parts, 0))
    assert shape.encoder is not None
    set_ports(module, {shape.encoder.name: module.graph.find_nodes(op="placeholder")[2]}, memory)
    return module


def _decoder(converted: GraphModule, shape: Shape, bits: int) -> GraphModule:
    """Return the decoder with its cache. It takes the position of its first token, and gives its last one's logits."""
    module = unguarded(converted)
    graph, attentions = module.graph, attention_nodes(module)
    shape = _with_owners(shape, attentions)
    tokens, positions, *_ = graph.find_nodes(op="placeholder")
    inputs = {"embeddings": images.take_rows(module, shape.images)} if shape.images else {"tokens": tokens}
    inputs |= {"memory": new_input(module, "memory")} if shape.encoder else {}
    inputs["input_pos"] = new_input(module, "first")
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        call, computed = _start_call(module, shape, bits, next(iter(inputs.values())), inputs["input_pos"])
    computed.meta["val"] = value(positions)
    positions.replace_all_uses_with(computed)
    _fuse_attentions(attentions, shape, call, inputs.get("memory"))
    takes_state = {mixing.preceded: cache.Call.precede, mixing.recurrence: cache.Call.recur}
    for index, node in enumerate([node for node in graph.nodes if node.target in takes_state]):
        node.target, node.args = takes_state[node.target], (call, index, *node.args)
    _last_row_only(module)
    set_ports(module, inputs, graph.output_node().all_input_nodes[0])
    return module


def _with_owners(shape: Shape, attentions: list[Node]) -> Shape:
    """Return `shape` with the sharing that the converted graph has. A step may have given a layer keys of its own."""
    owners: dict[Any, int] = {}
    layers = [
        replace(layer, owner=owners.setdefault((*node.args[1:3], layer.window), index))
        for index, (node, layer) in enumerate(zip(attentions, shape.attentions, strict=True))
    ]
    return replace(shape, attentions=tuple(layers))


def _start_call(module: GraphModule, shape: Shape, bits: int, tokens: Node, first: Node) -> tuple[Node, Node]:
    """Add the buffers, and return the nodes of the `cache.Call` and of the tokens' positions."""

    def start_call(*operands: Any) -> cache.Call:
        return cache.Call(shape, bits, *operands)

    def positions(*operands: Any) -> torch.Tensor:
        return images.positions_of(shape.images, *operands) if shape.images else operands[0].positions()

    def buffers(tensors: Any) -> list[Node]:
        return [add_constant(module, "cache", tensor, as_it_is=True) for tensor in tensors]

    rows = [buffers(cache.empty_rows(layer, shape.context, bits)) for layer in shape.cached.values()]
    states = buffers(torch.zeros(state.sizes) for state in shape.states)
    call = module.graph.call_function(start_call, (tokens, first, rows, states))
    further = (tokens, *buffers([torch.zeros(1)])) if shape.images else ()
    return call, module.graph.call_function(positions, (call, *further))


def _fuse_attentions(nodes: list[Node], shape: Shape, call: Node, memory: Node | None) -> None:
    """Replace each attention by `cache.Call.attend`. A cross-attention takes its keys and values from the `memory`."""
    function: Callable[..., Node] = call.graph.call_function
    taken = 0
    for index, (node, layer) in enumerate(zip(nodes, shape.attentions, strict=True)):
        named = arguments(node)
        with call.graph.inserting_before(node):
            if layer.is_cross:
                cached = [function(aten.slice.Tensor, (memory, 0, part, part + 1)) for part in (taken, taken + 1)]
                taken += 2
            else:
                cached = [_swapped(named[name]) if layer.owner == index else None for name in ("key", "value")]  # type: ignore[misc]
            extras = named["scale"], named.get("sinks"), named.get("biases")
            fused = function(cache.Call.attend, (call, index, _swapped(named["query"]), *cached, *extras))
            for reader in list(filter(_is_swap, node.users)):
                reader.replace_all_uses_with(fused)
            node.replace_all_uses_with(_swapped(fused))


def _is_swap(node: Node) -> bool:
    return node.target is aten.transpose.int and node.args[1:] == (1, 2)


def _swapped(node: Node) -> Node:
    source = node.all_input_nodes[0] if _is_swap(node) else node.graph.call_function(aten.transpose.int, (node, 1, 2))
    return node.graph.call_function(aten.contiguous.default, (source,))


def _last_row_only(module: GraphModule) -> None:
    """Make the head compute only the last token's logits. It is the largest layer, and only that row is sampled."""
    rows = next(node for node in reversed(module.graph.nodes) if has(node, Trait.LINEAR)).all_input_nodes[0]
    while is_quantize(rows) or is_dequantize(rows):
        rows = rows.all_input_nodes[0]
    later = readers(rows)
    with module.graph.inserting_before(rows.next):
        last = module.graph.call_function(aten.slice.Tensor, (rows, 1, -1))
    for reader in later:
        reader.replace_input_with(rows, last)
