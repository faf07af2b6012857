"""Cutting a converted decoder into shards between its layers."""

import torch
from torch.fx import GraphModule, Node

from opquant.backend import (
    holds_constant,
    is_dequantize,
    is_quantize,
    keep_off_chip,
    readers,
    set_mark,
    value,
)
from opquant.language import CacheProduct, calls_within

aten = torch.ops.aten

BOUNDARY = "opquant_htp_boundary"


def cut(module: GraphModule, shards: int) -> None:
    """Split the graph in place into `shards` delegates with like numbers of layers."""
    products = calls_within(module, aten.matmul.default, CacheProduct)
    layers, alive = len(products) // 2, _alive_after(module)
    nodes = list(alive)
    for layer in (shard * layers // shards for shard in range(1, shards)):
        between = nodes[nodes.index(products[2 * layer - 1]) : nodes.index(products[2 * layer])]
        # The last place with the fewest tensors is the hidden state as it enters the next layer.
        ops = [node for node in between if not is_quantize(node) and not is_dequantize(node)]
        _cut_after(module, min(reversed(ops), key=alive.__getitem__))
    if shards > 1:
        _copy_shared_constants(module)


def _alive_after(module: GraphModule) -> dict[Node, int]:
    """Return the nodes that depend on the tokens, each with the number of such tensors that later ops still read."""
    tokens = module.graph.find_nodes(op="placeholder")[0]
    unread, counts = {tokens: set(readers(tokens))}, {}
    for node in module.graph.nodes:
        if sources := [source for source in node.all_input_nodes if node in unread.get(source, ())]:
            for source in sources:
                unread[source].remove(node)
            unread[node] = {reader for reader in readers(node) if reader.op != "output"}
            unread = {tensor: later for tensor, later in unread.items() if later}
            counts[node] = len(unread)
    return counts


def _cut_after(module: GraphModule, node: Node) -> None:
    """End the delegate after `node`, with an op that changes nothing and that the partitioner leaves to the CPU."""
    graph, first = module.graph, readers(node)[0]
    source, later = (first, list(first.users)) if is_quantize(first) else (node, readers(node))
    with graph.inserting_before(source.next):
        values = graph.node_copy(later[0]) if is_quantize(source) else node
        idle = again = graph.call_function(aten.clamp.default, (values, torch.finfo().min))
        idle.meta["val"] = value(node)
        keep_off_chip(idle)
        set_mark(idle, BOUNDARY, True)
        if is_quantize(source):
            again = graph.node_copy(source, lambda _: idle)
    for reader in later:
        reader.replace_input_with(source, again)


def _copy_shared_constants(module: GraphModule) -> None:
    """Give each reader of a constant its own dequantize node. A shared one would cross between shards in float."""
    for node in [node for node in module.graph.nodes if is_dequantize(node) and holds_constant(node)]:
        for reader in readers(node)[1:]:
            with module.graph.inserting_before(reader):
                reader.replace_input_with(node, module.graph.node_copy(node))
