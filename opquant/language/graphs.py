"""Preparing a converted decoder for cached steps."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, map_arg

from opquant.core import graph as fx
from opquant.core.constants import copy_of
from opquant.core.fake_quant import fake_quantize
from opquant.core.qdq import DEQUANTIZE, QUANTIZE, holds_constant, is_dequantize


def unguarded(converted: GraphModule) -> GraphModule:
    """Return a copy of the graph without the guards that hold its inputs to the exported sizes."""
    graph = copy_of(converted)
    for guard in list(filter(fx.is_guard, graph.graph.nodes)):
        graph.graph.erase_node(guard)
    return graph


def for_many_steps(converted: GraphModule) -> GraphModule:
    """Return a faster copy of the graph, which dequantizes its constants once and rounds each activation in one call.

    Those two take most of the time of a decoding step.
    """
    graph = copy_of(converted)
    for node in [node for node in graph.graph.nodes if is_dequantize(node) and holds_constant(node)]:
        op: Any = node.target
        values = op(*map_arg(node.args, fx.stored), **node.kwargs)
        with graph.graph.inserting_before(node):
            fx.replace(node, fx.add_constant(graph, node.name, values, as_it_is=True))
    for node in graph.graph.find_nodes(op="call_function", target=DEQUANTIZE):
        if (codes := node.all_input_nodes[0]).target is QUANTIZE and codes.args[1:] == node.args[1:]:
            node.target, node.args, node.kwargs = _rounded, codes.args[:-1], {}
    for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.sym_size.int):
        node.op, node.target = "call_method", "size"  # which torch.vmap takes, to run several texts side by side
    fx.tidy(graph)
    return graph


def _rounded(values: Tensor, scale: float, zero_point: int, least: int, most: int) -> Tensor:
    return fake_quantize(values, scale, least - zero_point, most - zero_point)
