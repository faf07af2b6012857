"""Dropout during quantization-aware training. It stands between two observers of one encoding."""

import torch
from torch import nn
from torch.fx import GraphModule

from opquant.core import graph as fx

aten = torch.ops.aten

OPS = (
    aten.dropout.default,
    aten.feature_dropout.default,
    aten.alpha_dropout.default,
    aten.feature_alpha_dropout.default,
)


class _Dropout(nn.Module):
    def __init__(self, name: str, rate: float) -> None:
        super().__init__()
        self.name = name
        self.p = rate

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return getattr(torch, self.name)(values, self.p, self.training)


def as_modules(prepared: GraphModule) -> None:
    """Let `train()` and `eval()` switch each dropout. As an operator it has its mode written into the graph."""
    found = [node for node in prepared.graph.nodes if node.target in OPS]
    for node in found:
        source, rate, _ = fx.arguments(node).values()
        prepared.add_module(f"_{node.name}", _Dropout(node.target.overloadpacket.__name__, rate))
        with prepared.graph.inserting_before(node):
            node.replace_all_uses_with(prepared.graph.call_module(f"_{node.name}", (source,)))
        prepared.graph.erase_node(node)
    if found:
        prepared.recompile()


def remove(prepared: GraphModule) -> None:
    """Cut each dropout out of the data flow. torchao is walking the modules' nodes, and drops idle ones afterwards."""
    for node in prepared.graph.nodes:
        if node.target in OPS or (node.op == "call_module" and isinstance(fx.stored(node), _Dropout)):
            node.replace_all_uses_with(node.all_input_nodes[0])
            if node.target in OPS:
                prepared.graph.erase_node(node)  # being random, it would count as having an effect
