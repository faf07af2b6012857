"""On a backend that runs float as well: the ops that could be quantized, but would only lose by it."""

from collections.abc import Iterator, Mapping

import torch
from torch.fx import Graph, Node

from opquant.core.demand import PlannedOp, Role
from opquant.core.graph import arguments, is_constant, readers
from opquant.quantizer.masks import SOFTMAXES

aten = torch.ops.aten


def better_in_float(graph: Graph, ops: Mapping[Node, PlannedOp]) -> Iterator[tuple[Node, str]]:
    """Each with the reason, in the graph's order."""
    scores = _scores(graph, ops)
    quantized = set(graph.find_nodes(op="placeholder"))
    for node, op in ops.items():
        sources = [operand.node for operand in op.demand.inputs if not is_constant(operand.node)]
        if node in scores:
            yield node, "only a float softmax reads it, and it may hold a mask"
        elif op.demand.shared and quantized.isdisjoint(sources):
            yield node, "it only moves values that are float"
        else:
            quantized.update(op.demand.outputs)


def _scores(graph: Graph, ops: Mapping[Node, PlannedOp]) -> set[Node]:
    """The nodes without weights whose results end in softmaxes that are not quantized, before any other product."""

    def passes_on(tensor: Node, reader: Node) -> bool:
        if reader.target is aten.scaled_dot_product_attention.default:
            return arguments(reader)["attn_mask"] is tensor
        is_product = reader.target in (aten.matmul.default, aten.bmm.default, aten.einsum.default)
        return (reader in found and not is_product) or (reader.target in SOFTMAXES and reader not in ops)

    found: set[Node] = set()
    for node in reversed(graph.nodes):
        is_layer = node in ops and ops[node].demand.with_role(Role.WEIGHT)
        if not is_layer and (users := readers(node)) and all(passes_on(node, reader) for reader in users):
            found.add(node)
    return found
