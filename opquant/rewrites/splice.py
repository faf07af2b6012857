"""Tracing a torch function into a graph, in the place of one node."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx

from opquant.core import graph as fx
from opquant.core.provenance import inherit, origin
from opquant.core.torch_private import OpOverload, pytree


class Call:
    """A function or operator with its arguments. Nodes stand for their values, and real tensors become constants."""

    def __init__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self.function = function
        self.args = args
        self.kwargs = kwargs

    def accepts(self, traced: GraphModule) -> bool:
        """Tell whether the traced function may be put into the graph. An override may also edit `traced`."""
        return True


class _Declined(Exception):
    pass


def splice(module: GraphModule, node: Node, call: Call) -> list[Node] | None:
    """Put `call` in the place of `node` and return the new nodes, or return `None` if the function declines."""
    anchor = node.prev
    with module.graph.inserting_before(node):
        outputs = emit(module, call, node)
    added = []
    while (anchor := anchor.next) is not node:
        added.append(anchor)
    if outputs is None:
        return None
    for result in fx.results(node):
        fx.replace(result, outputs[fx.result_index(result)])
        if result is not node:
            module.graph.erase_node(result)
    module.graph.erase_node(node)
    # Scripts select layers by node name, so the name goes to the node with the weights if there is one.
    operators = [new for new in added if isinstance(new.target, OpOverload)]
    layers = [new for new in operators if "weight" in fx.arguments(new)]
    if operators:
        (layers or operators)[-1].name = node.name
    return added


def emit(module: GraphModule, call: Call, source: Node) -> list[Any] | None:
    """Add `call` at the graph's insertion point, as a part of `source`, and return its flat results."""
    leaves, structure = pytree.tree_flatten((call.args, call.kwargs))
    leaves = [_constant(module, source, leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    inputs = list(dict.fromkeys(leaf for leaf in leaves if isinstance(leaf, Node)))

    def run(*values: Any) -> list[Any]:
        given = dict(zip(inputs, values, strict=True))
        args, kwargs = pytree.tree_unflatten([given[x] if isinstance(x, Node) else x for x in leaves], structure)
        returned = call.function(*args, **kwargs)
        if returned is NotImplemented:
            raise _Declined
        return list(returned) if isinstance(returned, tuple | list) else [returned]

    with fx.faking(module):
        # The tracer tells tensors apart by identity, and two nodes may carry the same fake.
        fakes = [fx.value(node).detach() if fx.is_tensor(node) else fx.value(node) for node in inputs]
        if isinstance(call.function, OpOverload):
            return [_operator(module, source, call.function, *pytree.tree_unflatten(leaves, structure), *run(*fakes))]
        try:
            traced = make_fx(run, pre_dispatch=True)(*fakes)
        except _Declined:
            return None
    traced.graph.eliminate_dead_code()  # a function may call an operator just to learn a shape
    return _copy(module, traced, inputs, source) if call.accepts(traced) else None


def _copy(module: GraphModule, traced: GraphModule, inputs: list[Node], source: Node) -> list[Any]:
    copies = dict(zip(traced.graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in traced.graph.nodes:
        if node.op == "get_attr":
            copies[node] = _constant(module, source, fx.stored(node))
        elif node.op == "call_function":
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = _operator(module, source, node.target, args, kwargs, fx.value(node))
    returned: Any = traced.graph.output_node().args[0]
    return list(torch.fx.map_arg(returned, copies.__getitem__))


def _operator(module: GraphModule, source: Node, op: Any, args: Any, kwargs: Any, fake: Any) -> Node:
    # The name must not look like that of one of the user's own nodes.
    name = f"{origin(source).name}_{op.__name__.partition('.')[0]}"
    node = module.graph.create_node("call_function", op, tuple(args), dict(kwargs), name)
    node.meta["val"] = fake
    inherit(node, source)
    return node


def _constant(module: GraphModule, source: Node, tensor: Tensor) -> Node:
    node = fx.add_constant(module, f"{origin(source).name}_operand", tensor)
    inherit(node, source)
    return node
