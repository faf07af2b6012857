"""The buffers and inputs that a graph writes in place, and copying such writes back to the caller's tensors."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export.graph_signature import ExportGraphSignature, InputKind, OutputKind
from torch.fx import Graph, GraphModule, Node

from opquant.core import graph as fx
from opquant.core.torch_private import schema


def written(graph: Graph) -> set[Node]:
    """Return the tensors that ops change in place, perhaps through a view."""
    holders = set()
    for write in filter(fx.is_mutable, graph.nodes):
        named = fx.arguments(write)
        for spec in schema(write.target).arguments:
            holder = named[spec.name] if spec.is_write else None
            while isinstance(holder, Node) and (
                getattr(holder.target, "is_view", False) or holder.target is operator.getitem
            ):
                holder = holder.args[0]
            if isinstance(holder, Node):
                holders.add(holder)
    return holders


def written_buffers(module: GraphModule) -> set[str]:
    """Return the paths of the buffers that the graph writes."""
    return {str(node.target) for node in written(module.graph) if node.op == "get_attr"}


def written_inputs(graph: Graph) -> dict[int, Node]:
    """Return the placeholders that the graph writes, by their positions among the flat inputs."""
    holders = written(graph)
    return {index: node for index, node in enumerate(graph.find_nodes(op="placeholder")) if node in holders}


def written_positions(signature: ExportGraphSignature) -> list[int]:
    """Return the position among the flat inputs of each input whose new contents a functional program returns."""
    names = [spec.arg.name for spec in signature.input_specs if spec.kind is InputKind.USER_INPUT]
    writes = (spec for spec in signature.output_specs if spec.kind is OutputKind.USER_INPUT_MUTATION)
    return [names.index(str(spec.target)) for spec in writes]


@torch.no_grad()
def write_back(leaves: Sequence[Any], positions: Sequence[int], contents: Sequence[Tensor]) -> None:
    """Copy new `contents` into the caller's flat inputs at `positions`, as the converted graph would have done.

    A runtime works on copies of its inputs, so each program's `run` ends with this call.
    """
    for position, tensor in zip(positions, contents, strict=True):
        leaves[position].copy_(tensor)
