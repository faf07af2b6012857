"""Finding the first op at which a backend computes something else than the converted graph."""

import bisect
import copy
from collections.abc import Sequence

from torch import Tensor
from torch.fx import GraphModule, Node

from opquant.accuracy.simulation import Values
from opquant.core import graph as fx
from opquant.core.inputs import Inputs
from opquant.core.metrics import sqnr
from opquant.core.torch_private import Signature, pytree
from opquant.diagnosis.layers import rounded_as
from opquant.diagnosis.twin import Twin, is_op
from opquant.runtimes import Lowering, Program

_SAME = 45.0  # decibels from the graph, above which only the backend's own arithmetic shows
_SLACK = 3.0  # decibels further from float than the graph is


def first(twin: Twin, program: Program, lowering: Lowering, example: Inputs) -> Node | None:
    """By bisection: each try lowers the graph up to one op, with all that is alive there as its results."""
    exact, rounded = twin.run(example, twin.points), twin.run(example)
    results = [leaf for leaf in twin.module.graph.output_node().args[0] if isinstance(leaf, Node)]  # type: ignore[union-attr]
    if not _departs(program.run(*example.args, **example.kwargs), results, exact, rounded):
        return None
    ops = list(filter(is_op, twin.module.graph.nodes))

    def departs_by(count: int) -> bool:
        done = set(ops[: count + 1])
        ends = (
            next(iter(rounded_as(op)), op)
            for op in ops[: count + 1]
            if not done.issuperset(_next_ops(op)) or op is ops[count]
        )
        alive = list(dict.fromkeys(ends))
        part = lowering.compile(_up_to(twin.module, alive), example, {})
        return _departs(part.run(*example.args, **example.kwargs), alive, exact, rounded)

    return ops[bisect.bisect_left(range(len(ops) - 1), True, key=departs_by)]


def _next_ops(node: Node) -> list[Node]:
    """The ops that read a result, or the output."""
    return [
        each
        for user in fx.readers(node)
        for each in ([user] if is_op(user) or user.op == "output" else _next_ops(user))
    ]


def _departs(got: object, nodes: Sequence[Node], exact: Values, rounded: Values) -> bool:
    pairs = zip(nodes, (leaf for leaf in pytree.tree_leaves(got) if leaf is not None), strict=True)
    return any(
        sqnr(rounded[node], leaf) < _SAME and sqnr(exact[node], leaf) < sqnr(exact[node], rounded[node]) - _SLACK
        for node, leaf in pairs
        if isinstance(leaf, Tensor)
    )


def _up_to(module: GraphModule, results: list[Node]) -> GraphModule:
    graph = copy.deepcopy(module.graph)
    twins = dict(zip(module.graph.nodes, graph.nodes, strict=True))
    part = GraphModule(module, graph)
    graph.output_node().args = (tuple(map(twins.__getitem__, results)),)
    Signature.of(part).write(part, graph.output_node().args[0], ())
    for write in filter(fx.is_state_write, list(graph.nodes)):
        graph.erase_node(write)
    fx.tidy(part)
    return part
