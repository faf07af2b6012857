"""Dropout as a module, which can be switched off. A dropout operator has its mode fixed in the graph."""

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from opquant.core import graph as fx
from opquant.core.torch_private import OpOverload
from opquant.training.grids import Mode


class Dropout(nn.Module):
    """A dropout between two observers of one encoding. One random draw covers all values along the `shared` axes."""

    def __init__(self, function: str, rate: float, mode: Mode, shared: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.function, self.p, self.mode, self.shared = function, rate, mode, shared

    def forward(self, values: Tensor) -> Tensor:
        if self.shared and self.mode.training:
            shape = [1 if axis in self.shared else size for axis, size in enumerate(values.shape)]
            return values * values.new_empty(shape).bernoulli_(1 - self.p).div_(1 - self.p)
        return getattr(torch, self.function)(values, self.p, self.mode.training)


class InnerDropout(nn.Module):
    """A module that returns the dropout argument of an undecomposed attention or recurrent op, off in eval mode."""

    def __init__(self, setting: float | bool, mode: Mode) -> None:
        super().__init__()
        self.on, self.off, self.mode = setting, type(setting)(0), mode

    def forward(self) -> float | bool:
        return self.on if self.mode.training else self.off


def inner_switch(node: Node) -> str | None:
    """Return the name of the argument that turns on the dropout inside an attention or recurrent op, if it has one."""
    named = fx.arguments(node) if isinstance(node.target, OpOverload) else {}
    return "dropout_p" if named.get("dropout_p") else "train" if named.get("dropout") else None


def switch_off(module: GraphModule) -> None:
    """Turn off all dropout in a graph. The nodes stay, since without them it might be planned in another way."""
    for node in module.graph.nodes:
        if node.target in fx.DROPOUTS:
            node.args, node.kwargs = (fx.arguments(node)["input"], 0.0, False), {}
        elif name := inner_switch(node):
            fx.set_argument(node, name, type(fx.arguments(node)[name])(0))
