"""Reading dynamic sizes from tensors that are computed anyway.

A rewrite reads its operand's shape. When the next rewrite merges that operand away, the read of its shape would keep it
in the graph, perhaps at a rank that the backend refuses.
"""

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from opquant.core import graph as fx
from opquant.core.provenance import inherit

_SIZE = torch.ops.aten.sym_size.int


def drop_what_is_only_measured(module: GraphModule) -> None:
    """Remove each tensor of which only sizes are read, if those sizes can be read from an earlier tensor."""
    dropped = False
    for node in reversed(module.graph.nodes):
        sizes = list(node.users)
        if node.op != "call_function" or node.is_impure() or {size.target for size in sizes} != {_SIZE}:
            continue
        sources = [source for size in sizes if (source := _source(node, fx.value(size)))]
        if len(sources) == len(sizes):
            for size, source in zip(sizes, sources, strict=True):
                _read_from(size, *source)
            module.graph.erase_node(node)
            dropped = True
    if dropped:
        fx.tidy(module)


def _source(tensor: Node, size: Any) -> tuple[Node, int, int, int] | None:
    """Find an axis of an earlier tensor such that `size` is a fixed fraction of that axis's size.

    Return the tensor, the axis, and the fraction's numerator and denominator, or `None` if there is no such axis.
    """
    while isinstance(size, torch.SymInt) and tensor.all_input_nodes:
        tensor = tensor.all_input_nodes[0]
        for axis, other in enumerate(fx.value(tensor).shape if fx.is_tensor(tensor) else ()):
            if isinstance(other, torch.SymInt) and (ratio := size.node.expr / other.node.expr).is_Rational:
                return tensor, axis, int(ratio.p), int(ratio.q)
    return None


def _read_from(size: Node, tensor: Node, axis: int, numerator: int, denominator: int) -> None:
    graph = size.graph
    with graph.inserting_before(size):
        new = graph.call_function(_SIZE, (tensor, axis))
        new.meta["val"] = fx.value(tensor).shape[axis]
        inherit(new, size)
        for op, number in ((operator.mul, numerator), (operator.floordiv, denominator)):
            if number != 1:
                new, before = graph.call_function(op, (new, number)), fx.value(new)
                new.meta["val"] = op(before, number)
                inherit(new, size)
    size.replace_all_uses_with(new)
    graph.erase_node(size)
