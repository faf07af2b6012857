"""Keeping a graph free of the device on which it was exported."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from opquant.core import constants
from opquant.core import graph as fx
from opquant.core.torch_private import pytree


def follow_inputs(module: GraphModule, skips: Callable[[Node], bool] = lambda node: False) -> None:
    """Make ops such as `arange(device="cpu")` take the device of the first input, so that `module.to` works."""
    anchor = next(filter(fx.is_tensor, module.graph.find_nodes(op="placeholder")), None)
    if anchor is None:
        return
    export_device = fx.value(anchor).device

    def is_own(argument: object) -> bool:
        return isinstance(argument, torch.device) and argument == export_device

    fixed = [node for node in module.graph.nodes if any(map(is_own, (*node.args, *node.kwargs.values())))]
    fixed = [node for node in fixed if not skips(node)]
    if not fixed:
        return
    with module.graph.inserting_before(fixed[0]):
        device = module.graph.call_function(fx.DEVICE_OF, (anchor,))
    for node in fixed:
        node.args = tuple(device if is_own(argument) else argument for argument in node.args)
        node.kwargs = {name: device if is_own(argument) else argument for name, argument in node.kwargs.items()}


def on_cpu(module: GraphModule) -> GraphModule:
    """Return `module`, or a copy in which all tensors and device arguments are the CPU's, as compilers require."""
    device_reads = module.graph.find_nodes(op="call_function", target=fx.DEVICE_OF)
    if not device_reads and not any(_is_elsewhere(leaf) for node in module.graph.nodes for leaf in _leaves(node)):
        return module
    module = constants.copy_of(module)
    device_reads, cpu = module.graph.find_nodes(op="call_function", target=fx.DEVICE_OF), torch.device("cpu")

    def moved(argument: Any) -> Any:
        return (
            cpu
            if isinstance(argument, torch.device) or (isinstance(argument, Node) and argument in device_reads)
            else argument
        )

    for node in module.graph.nodes:
        node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), moved)
        if node.op == "get_attr" and _is_elsewhere(constants.held(node)):
            constants.rebind(node, constants.held(node).detach().cpu())
        if any(map(_is_elsewhere, pytree.tree_leaves(fx.value(node)))):
            with fx.faking(module):
                node.meta["val"] = pytree.tree_map_only(Tensor, Tensor.cpu, fx.value(node))
    for node in device_reads:
        module.graph.erase_node(node)
    module.recompile()
    return module


def _leaves(node: Node) -> list[Any]:
    return [constants.held(node) if node.op == "get_attr" else None, *pytree.tree_leaves(fx.value(node))]


def _is_elsewhere(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and leaf.device.type not in ("cpu", "meta")
