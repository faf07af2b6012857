"""Finding the guards of divisors that rounding has lost, in a converted graph.

A model writes `x / (y + 1e-5)` so that a `y` of zero does no harm. That epsilon is far below one step of the divisor's
encoding, so the graph divides by zero wherever `y` is less than half a step.
"""

from collections.abc import Iterator

import torch
from torch.fx import GraphModule, Node

from opquant.core.graph import scalar
from opquant.core.qdq import holds_constant, is_dequantize, is_quantize, read_encoding
from opquant.core.traits import Trait, has

aten = torch.ops.aten


def lost_guards(module: GraphModule) -> Iterator[Node]:
    """Yield each op that adds less than half a step to a divisor that is never negative, or bounds it by that."""
    for division in module.graph.find_nodes(op="call_function", target=aten.div.Tensor):
        guard = division.args[1]
        while isinstance(guard, Node) and (is_dequantize(guard) or is_quantize(guard) or _only_moves(guard)):
            guard = guard.args[0]
        if isinstance(guard, Node) and _is_lost(guard):
            yield guard


def _only_moves(node: Node) -> bool:
    return has(node, Trait.MOVE) and node.target is not aten.cat.default


def _is_lost(node: Node) -> bool:
    if node.target not in (aten.add.Tensor, aten.maximum.default) or node.kwargs:
        return False
    operands = node.all_input_nodes
    if len(operands) != 2 or not all(map(is_dequantize, operands)) or not all(map(is_quantize, node.users)):
        return False
    code = scalar(operands[1].args[0]) if holds_constant(operands[1]) else None
    result = read_encoding(next(iter(node.users)))
    if code is None or result.bounds[0] < 0:
        return False
    return 0 < float(read_encoding(operands[1]).dequantize(torch.tensor(code))) < float(result.scale) / 2
