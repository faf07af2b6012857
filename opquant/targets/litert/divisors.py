"""Keeping a guarded divisor above zero once it is rounded. The kernels disagree on what 0 / 0 is as a code."""

import torch
from torch.fx import GraphModule

from opquant.backend import lost_guards, read_encoding, tidy


def raise_epsilons(module: GraphModule) -> None:
    """Replace each guard of a divisor that rounding would lose by a clamp at one step."""
    for guard in lost_guards(module):
        source = guard.all_input_nodes[0]
        step = max(float(read_encoding(rounding).scale) for rounding in (source, *guard.users))
        guard.target, guard.args = torch.ops.aten.clamp.default, (source, step)
        tidy(module)
