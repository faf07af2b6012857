"""Preparing a converted decoder for cached steps, and cutting it into methods."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from opquant.core import graph as fx
from opquant.core.calling import give_signature
from opquant.core.constants import copy_of
from opquant.core.errors import QuantizationError
from opquant.core.fake_quant import fake_quantize
from opquant.core.provenance import modules
from opquant.core.qdq import DEQUANTIZE, QUANTIZE, holds_constant, is_dequantize
from opquant.core.torch_private import Signature, pytree


def unguarded(converted: GraphModule) -> GraphModule:
    """Return a copy of the graph without the guards that hold its inputs to the exported sizes."""
    graph = copy_of(converted)
    for guard in list(filter(fx.is_guard, graph.graph.nodes)):
        graph.graph.erase_node(guard)
    return graph


def calls_within(module: GraphModule, target: object, kind: type) -> list[Node]:
    """Return the nodes that call `target` within a module of this kind, in the graph's order."""
    name = f"{kind.__module__}.{kind.__qualname__}"
    return [node for node in module.graph.nodes if node.target is target and name in dict(modules(node)).values()]


def dependents(module: GraphModule, inputs: Collection[Node]) -> set[Node]:
    """Return the `inputs` and all nodes that are computed from one of them."""
    found = set(inputs)
    for node in module.graph.nodes:
        if not found.isdisjoint(node.all_input_nodes) and node.target is not fx.DEVICE_OF:
            found.add(node)
    return found


def encoded(module: GraphModule, source: Collection[Node]) -> list[Node]:
    """Return the last tensors that depend on the placeholders `source` alone, such as cross-attention's keys.

    An encoder that returns these has computed everything that stays the same through all steps of the decoder. Several
    dequantize nodes of the same codes are first made one.
    """
    others = [node for node in module.graph.find_nodes(op="placeholder") if node not in source]
    of_text, of_source = dependents(module, others) & _needed(module.graph.output_node()), dependents(module, source)
    found, of_source = dict[Node, Node](), of_source - of_text
    for node in [node for node in module.graph.nodes if node in of_source and of_text & {*node.users}]:
        if (first := found.setdefault(node.all_input_nodes[0] if is_dequantize(node) else node, node)) is not node:
            node.replace_all_uses_with(first)
    return list(found.values())


def new_input(module: GraphModule, name: str, like: Node | None = None) -> Node:
    """Add a placeholder, which `set_ports` then puts in its place. It takes over the shape of `like`."""
    with module.graph.inserting_before():
        node = module.graph.placeholder(name)
    node.target = node.name
    node.meta |= {} if like is None else {"val": fx.value(like)}
    return node


def named_inputs(module: GraphModule) -> dict[str, Any]:
    """Return the graph's placeholders by their arguments' names, and nested as those are, as `set_ports` takes them."""
    signature = Signature.of(module)
    arguments, _ = signature.arguments(list(module.graph.find_nodes(op="placeholder")))
    return dict(zip(signature.names, arguments, strict=True))


def set_ports(module: GraphModule, inputs: Mapping[str, Any], outputs: Any) -> None:
    """Make the graph take the placeholders `inputs` and return `outputs`, both of which may be nested in lists.

    All that the outputs do not need is dropped.
    """
    graph = module.graph
    (taken, takes), (given, gives) = map(pytree.tree_flatten, ((tuple(inputs.values()), {}), outputs))
    graph.output_node().args = (tuple(given),)
    needed = _needed(graph.output_node()) | {*taken}
    for node in reversed(graph.nodes):
        if node not in needed:
            graph.erase_node(node)
        elif node.op == "placeholder" and node not in taken:
            raise QuantizationError(
                f"The model cannot be cut into its methods, since more of it than expected reads {node.name!r}. "
                "Quantize its parts with opquant.quantize_together."
            )
    for node in reversed(taken):
        if node is not (first := next(iter(graph.nodes))):
            first.prepend(node)
    give_signature(graph, list(inputs), takes, gives, None, False)
    module.recompile()


def _needed(last: Node) -> set[Node]:
    needed = {last}
    for node in reversed(last.graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    return needed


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
