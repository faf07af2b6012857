"""Keeping a guarded divisor above zero once it is rounded. HTP answers 0 / 0 with the end of the result's range."""

import torch
from torch.fx import GraphModule

from opquant.backend import lost_guards, quantized_constant, read_encoding, tidy, value
from opquant.targets.htp import table
from opquant.targets.htp.tolerance import TOLERANCE

_MAX_RANK = 4  # of HTP's maximum


def raise_epsilons(module: GraphModule) -> None:
    """Replace each guard of a divisor that rounding would lose by a maximum with the least value that HTP can trust."""
    for guard in lost_guards(module):
        source, epsilon = guard.all_input_nodes
        operand, result = read_encoding(source), read_encoding(next(iter(guard.users)))
        if value(guard).dim() > _MAX_RANK or operand.scale > table.MAX_REFINEMENT * result.scale:
            continue
        # This is the size of the chip's error in the operand. A smaller divisor would magnify mere noise.
        least = torch.maximum(operand.scale * (TOLERANCE.wide_steps if operand.format.bits > 8 else 1), result.scale)
        with module.graph.inserting_before(guard):
            codes = result.quantize(least.expand(value(epsilon).shape))
            guard.update_arg(1, quantized_constant(module, epsilon, codes, result))
        guard.target = torch.ops.aten.maximum.default
        tidy(module)
