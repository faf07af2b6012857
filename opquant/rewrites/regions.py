"""Inlining the regions that export makes of `no_grad` and `autocast` blocks."""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from opquant.core import graph as fx

# Each wrapper, and how many settings come before the body among its arguments.
_WRAPPERS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}


def inline_regions(module: GraphModule) -> None:
    """Inline each region whose setting does not change its values. A region that computes in 16 bits stays."""
    for node in list(module.graph.nodes):
        settings = _WRAPPERS.get(getattr(node.target, "__name__", ""))
        if node.op != "call_function" or settings is None:
            continue
        handle, *operands = node.args[settings:]
        assert isinstance(handle, Node)
        body = fx.stored(handle)
        inline_regions(body)
        if all(fx.value(inner).dtype == torch.float32 for inner in filter(fx.is_float, body.graph.nodes)):
            _inline(module, node, body, operands)


def _inline(module: GraphModule, node: Node, body: GraphModule, operands: list[torch.fx.node.Argument]) -> None:
    copies = dict(zip(body.graph.find_nodes(op="placeholder"), operands, strict=True))
    with module.graph.inserting_before(node):
        outputs: Any = module.graph.graph_copy(body.graph, copies)  # type: ignore[arg-type]
    for inner in body.graph.find_nodes(op="get_attr"):
        copy = copies[inner]
        assert isinstance(copy, Node)
        copy.target = f"{node.name}_{copy.name}"
        setattr(module, copy.target, fx.stored(inner))
    for item in fx.results(node):
        fx.replace(item, outputs[fx.result_index(item)])
        module.graph.erase_node(item)
    module.graph.erase_node(node)
