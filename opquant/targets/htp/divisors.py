"""Keeping a guarded divisor above zero once it is rounded.

A model writes `x / (y + 1e-5)` so that a `y` of zero does no harm. That epsilon is far below one step of the divisor's
encoding, and HTP answers 0 / 0 with the end of the result's range.
"""

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from opquant.backend import (
    Trait,
    has,
    holds_constant,
    is_dequantize,
    is_quantize,
    quantized_constant,
    read_encoding,
    scalar,
    tidy,
    value,
)
from opquant.targets.htp import table
from opquant.targets.htp.tolerance import TOLERANCE

aten = torch.ops.aten

_MAX_RANK = 4  # of HTP's maximum


def raise_epsilons(module: GraphModule) -> None:
    """Replace each guard of a divisor that rounding would lose by a maximum with the least value that HTP can trust."""
    for division in module.graph.find_nodes(op="call_function", target=aten.div.Tensor):
        guard = division.args[1]
        while isinstance(guard, Node) and (is_dequantize(guard) or is_quantize(guard) or _only_moves(guard)):
            guard = guard.args[0]
        if isinstance(guard, Node) and _is_lost_guard(guard):
            encoding, epsilon = read_encoding(next(iter(guard.users))), guard.all_input_nodes[1]
            with module.graph.inserting_before(guard):
                codes = encoding.quantize(_least_divisor(guard).expand(value(epsilon).shape))
                guard.update_arg(1, quantized_constant(module, epsilon, codes, encoding))
            guard.target = aten.maximum.default
            tidy(module)


def _least_divisor(guard: Node) -> Tensor:
    """Return the size of the chip's error in what `guard` reads. A smaller divisor would magnify mere noise."""
    operand, result = read_encoding(guard.all_input_nodes[0]), read_encoding(next(iter(guard.users)))
    return torch.maximum(operand.scale * (TOLERANCE.wide_steps if operand.format.bits > 8 else 1), result.scale)


def _only_moves(node: Node) -> bool:
    return has(node, Trait.MOVE) and node.target is not aten.cat.default


def _is_lost_guard(node: Node) -> bool:
    """Tell whether `node` adds less than half a step, or bounds by that, and has a result that is never negative."""
    if node.target not in (aten.add.Tensor, aten.maximum.default) or node.kwargs or value(node).dim() > _MAX_RANK:
        return False
    operands = node.all_input_nodes
    if len(operands) != 2 or not all(map(is_dequantize, operands)) or not all(map(is_quantize, node.users)):
        return False
    code = scalar(operands[1].args[0]) if holds_constant(operands[1]) else None
    result = read_encoding(next(iter(node.users)))
    if code is None or result.bounds[0] < 0 or read_encoding(operands[0]).scale > table.MAX_REFINEMENT * result.scale:
        return False
    return 0 < float(read_encoding(operands[1]).dequantize(torch.tensor(code))) < float(result.scale) / 2
