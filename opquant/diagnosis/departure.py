"""Finding the first op at which a backend computes something else than the converted graph."""

import bisect
from typing import Any

from torch.fx import GraphModule, Node

from opquant.analysis.departures import Expectation
from opquant.analysis.verification import Trial
from opquant.core import graph as fx
from opquant.core.constants import copy_of
from opquant.core.inputs import Inputs
from opquant.core.qdq import is_dequantize, is_quantize, is_requantizing_cast
from opquant.core.torch_private import Signature
from opquant.core.turns import taking_turns
from opquant.diagnosis.layers import rounded_as
from opquant.planning.target import Target
from opquant.runtimes import Program
from opquant.runtimes.lowered import checks_of
from opquant.runtimes.program import OwnProgram


@taking_turns()
def first_in(module: GraphModule, program: Program, target: Target, example: Inputs) -> Node | None:
    """Return the first op at which `program` departs from `module`, or `None` if the two agree.

    The search is a bisection. Each try lowers the graph up to one op, and returns all tensors that are live there. A
    try is judged as `lower` judges a program, so this finds what `lower` warns of.
    """
    lowering: Any = target.lowering
    if isinstance(program, OwnProgram):  # an ONNX program has another lowering than its target
        lowering = program.lowering or lowering

    def compile(graph: GraphModule) -> Program:
        return lowering.compile(graph, example, dict(checks_of(program).options))

    def departs(graph: GraphModule, compiled: Program) -> bool:
        trial = Trial(compiled, graph, compile, target.tolerance)
        return bool(trial.departures(Expectation(graph, example, target.tolerance)))

    def departs_by(count: int) -> bool:
        part = _up_to(module, ops[: count + 1])
        return departs(part, compile(part))

    if not departs(module, program):
        return None
    ops = _ops(module) or [module.graph.output_node()]
    return ops[bisect.bisect_left(range(len(ops) - 1), True, key=departs_by)]


def _ops(module: GraphModule) -> list[Node]:
    """Return the model's own ops that depend on its inputs, whether they give floats, integers or masks."""
    varying = set(module.graph.find_nodes(op="placeholder"))
    for node in module.graph.nodes:
        if not varying.isdisjoint(node.all_input_nodes):
            varying.add(node)
    return [node for node in module.graph.nodes if node in varying and _is_op(node)]


def _is_op(node: Node) -> bool:
    """Tell whether the node is one of the model's own ops, and not part of the quantization.

    The nodes that choose a dynamic scale have no recorded value, so they do not count.
    """
    return fx.makes_tensors(node) and not (is_quantize(node) or is_dequantize(node) or is_requantizing_cast(node))


def _next_ops(node: Node) -> list[Node]:
    """Return the ops that read the node's result, looking through q and dq nodes. The output node counts as one."""
    return [
        reader
        for user in fx.readers(node)
        for reader in ([user] if _is_op(user) or user.op == "output" else _next_ops(user))
    ]


def _up_to(module: GraphModule, ops: list[Node]) -> GraphModule:
    """Return a copy of the graph with only `ops`, which returns their live results and still writes their state."""
    done = set(ops)
    results = [result for op in ops for result in fx.results(op) if fx.is_tensor(result)]
    alive = [result for result in results if not done.issuperset(_next_ops(result)) or result is results[-1]]
    part = copy_of(module)
    graph = part.graph
    twins = dict(zip(module.graph.nodes, graph.nodes, strict=True))
    graph.output_node().args = (tuple(twins[next(iter(rounded_as(result)), result)] for result in alive),)
    Signature.of(part).write(part, graph.output_node().args[0], ())
    later = set(_ops(module)) - done
    for node in module.graph.nodes:
        if not later.isdisjoint(node.all_input_nodes) and node.op != "output":
            later.add(node)
    for node in reversed(module.graph.nodes):
        if node in later and not twins[node].users:
            graph.erase_node(twins[node])
    fx.tidy(part)
    return part
