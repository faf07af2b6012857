"""Finding the ops that could be quantized, but would only lose by it."""

from collections.abc import Iterator, Mapping

import torch
from torch.fx import Graph, Node

from opquant.core.demand import PlannedOp, Role
from opquant.core.graph import DROPOUTS, arguments, is_constant, readers, scalar
from opquant.core.traits import Trait, has, passes_values
from opquant.planning.mask_flow import toward_softmaxes

aten = torch.ops.aten

_POLES = (aten.log.default, aten.log2.default, aten.log10.default, aten.reciprocal.default, aten.rsqrt.default)
_LARGEST_EPSILON = 1e-3  # an 8-bit range of 1 has four times that step


def better_in_float(graph: Graph, ops: Mapping[Node, PlannedOp]) -> Iterator[tuple[Node, str]]:
    """Yield each op that is better left in float, with the reason, in the graph's order.

    This applies only to a backend that runs float as well as integers.
    """
    scores = _scores(graph, ops)
    quantized = set(graph.find_nodes(op="placeholder"))
    for node, op in ops.items():
        sources = [operand.node for operand in op.demand.inputs if not is_constant(operand.node)]
        if node in scores:
            yield node, "only a float softmax reads it, and it may hold a mask"
        elif guards_a_pole(node):
            yield node, "it adds a small number that rounding would lose, before an op that is infinite at zero"
        elif op.demand.shared and quantized.isdisjoint(sources):
            yield node, "it only moves values that are float"
        elif op.demand.with_role(Role.TABLE) is None or op.output:
            quantized.update(op.demand.outputs)


def guards_a_pole(node: Node) -> bool:
    """Tell whether `node` is an `x + epsilon` that only divisors, logarithms and inverse roots read."""
    if node.target is not aten.add.Tensor or not 0 < (scalar(node.args[1]) or 0) <= _LARGEST_EPSILON:
        return False
    return all(
        reader.target in _POLES or (reader.target is aten.div.Tensor and reader.args[1] is node)
        for reader in readers(node)
    )


def attention_products(graph: Graph) -> set[Node]:
    """Return the products that make the scores of an attention, or that its probabilities weight.

    An attention is a softmax whose result a product reads. Relative positions and learned queries put constants there.
    """
    softmax_of: dict[Node, Node] = {}  # for each tensor that holds probabilities
    weighted: dict[Node, Node] = {}
    for node in graph.nodes:
        source = next((softmax_of[operand] for operand in node.all_input_nodes if operand in softmax_of), None)
        if has(node, Trait.SOFTMAX):
            softmax_of[node] = node
        elif source and has(node, Trait.PRODUCT):
            weighted[node] = source
        elif source and (passes_values(node) or has(node, Trait.CAST) or node.target in DROPOUTS):
            softmax_of[node] = source
    softmaxes = set(weighted.values())

    def is_end(tensor: Node, reader: Node) -> bool:
        return reader in softmaxes or (has(reader, Trait.ATTENTION) and arguments(reader)["attn_mask"] is tensor)

    scores = toward_softmaxes(
        graph, is_end, lambda _, reader: float(not has(reader, Trait.LAYER | Trait.PRODUCT | Trait.ATTENTION))
    )
    return {node for node in graph.nodes if node in scores and has(node, Trait.PRODUCT)} | weighted.keys()


def _scores(graph: Graph, ops: Mapping[Node, PlannedOp]) -> set[Node]:
    """Return the nodes without weights whose results end in unquantized softmaxes, before any other product."""

    def is_float_softmax(tensor: Node, reader: Node) -> bool:
        if has(reader, Trait.ATTENTION):
            return arguments(reader)["attn_mask"] is tensor
        return has(reader, Trait.SOFTMAX) and reader not in ops

    def is_layer(node: Node) -> bool:
        return node in ops and ops[node].demand.with_role(Role.WEIGHT) is not None

    def factor(tensor: Node, reader: Node) -> float:
        return 0.0 if is_layer(reader) or has(reader, Trait.PRODUCT | Trait.ATTENTION) else 1.0

    reached = toward_softmaxes(graph, is_float_softmax, factor)
    return {node for node in ops if node in reached and not is_layer(node)}
