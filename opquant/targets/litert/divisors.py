"""Keeping a guarded divisor above zero once it is rounded. The kernels disagree on what 0 / 0 is as a code."""

from collections.abc import Callable

import torch
from torch.fx import Graph, GraphModule, Node

from opquant.backend import Amendment, Scheme, guards_a_pole, lost_guards, read_encoding, tidy
from opquant.targets.litert.schemes import FLOAT32


def raise_epsilons(module: GraphModule) -> None:
    """Replace each guard of a divisor that rounding would lose by a clamp at one step."""
    for guard in lost_guards(module):
        source = guard.all_input_nodes[0]
        step = max(float(read_encoding(rounding).scale) for rounding in (source, *guard.users))
        guard.target, guard.args = torch.ops.aten.clamp.default, (source, step)
        tidy(module)


def in_float(graph: Graph, scheme_of: Callable[[Node], Scheme | None]) -> dict[Node, Amendment]:
    """Return the guards to leave in float at 16 bits, where the op that they guard has no integer kernel anyway."""
    reason = "it adds a small number that rounding would lose, before an op that is infinite at zero"
    wide = (
        node for node in graph.nodes if guards_a_pole(node) and getattr(scheme_of(node), "activation_bits", 0) == 16
    )
    return dict.fromkeys(wide, Amendment(FLOAT32, reason, optional=True))
