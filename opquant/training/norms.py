"""Taking the batch norms that learn out of the graph, so that rewrites and the solver see the layers alone."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from opquant.core import graph as fx
from opquant.core.provenance import origin
from opquant.rewrites import norms
from opquant.rewrites.splice import Call, splice

aten = torch.ops.aten

_STATISTICS = ("weight", "bias", "running_mean", "running_var")


@dataclass(frozen=True)
class Lifted:
    """`statistics` holds the path and the tensor of the gain, shift, running mean and running variance."""

    statistics: tuple[tuple[str, Tensor] | None, ...]
    eps: float
    momentum: float


def lift(module: GraphModule) -> dict[str, Lifted]:
    """By the name of the layer that each follows. A norm that cannot fold into one gets a depthwise conv of ones."""
    lifted = {}
    for norm in filter(norms.learns, module.graph.find_nodes(op="call_function", target=aten.batch_norm.default)):
        named = fx.arguments(norm)
        operands = [named[name] for name in _STATISTICS]
        if not all(operand is None or fx.is_constant(operand) for operand in operands):
            continue
        statistics = tuple(operand and (str(operand.target), fx.stored(operand)) for operand in operands)
        layer, zeros = named["input"], torch.zeros_like(fx.stored(named["running_mean"]))
        if norms.can_absorb(layer, norm, operands):
            if fx.arguments(layer)["bias"] is None:
                with module.graph.inserting_before(layer):
                    fx.set_argument(layer, "bias", fx.add_constant(module, f"{layer.name}_bias", zeros))
            if len((weight := fx.arguments(layer)["weight"]).users) > 1:  # other calls may fold in another norm
                with module.graph.inserting_before(layer):
                    fx.set_argument(layer, "weight", module.graph.node_copy(weight))
            fx.replace(norm, layer)
            module.graph.erase_node(norm)
        else:
            splice(module, norm, Call(norms.as_depthwise_conv, layer, None, None, zeros, zeros + 1, 0.0))
            layer = norm
        lifted[origin(layer).name] = Lifted(statistics, named["eps"], named["momentum"])
    norms.drop_batch_counts(module)
    return lifted


def read(module: GraphModule, lifted: Lifted) -> list[Node | None]:
    """Nodes for the norm's tensors, at the graph's insertion point."""
    for path, tensor in filter(None, lifted.statistics):
        if "." not in path and not hasattr(module, path):  # tidying has dropped it
            setattr(module, path, tensor if isinstance(tensor, torch.nn.Parameter) else torch.nn.Buffer(tensor))
    return [entry and module.graph.get_attr(entry[0]) for entry in lifted.statistics]
