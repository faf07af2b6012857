"""Taking the batch norms that learn out of the graph, so that rewrites and the solver see the layers alone."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from opquant.core import graph as fx
from opquant.core.ownership import copy_with
from opquant.core.provenance import origin
from opquant.rewrites import norms
from opquant.rewrites.splice import Call, splice

aten = torch.ops.aten

_STATISTICS = ("weight", "bias", "running_mean", "running_var")
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_CUMULATIVE = -1.0  # stands in the exported graph for `momentum=None`; no real momentum is negative


@dataclass(frozen=True)
class Lifted:
    """A batch norm that was taken out of the graph.

    `statistics` holds the path and the tensor of the gain, shift, running mean and running variance. A norm that keeps
    the cumulative average of all batches has no `momentum`.
    """

    statistics: tuple[tuple[str, Tensor] | None, ...]
    eps: float
    momentum: float | None


def exportable(model: nn.Module) -> nn.Module:
    """Return `model`, or a copy over the same tensors if it has batch norms that learn with `momentum=None`.

    Such a norm reads its count of batches as a Python number, which export refuses. The copy's norms have a mark for a
    momentum, which `lift` turns back.
    """
    if not any(map(_is_cumulative, model.modules())):
        return model
    twin = copy_with(model, lambda tensor: tensor)
    for norm in twin.modules():
        if isinstance(norm, _BATCH_NORMS) and _is_cumulative(norm):
            norm.momentum = _CUMULATIVE
    return twin


def _is_cumulative(module: nn.Module) -> bool:
    return (
        isinstance(module, _BATCH_NORMS) and module.momentum is None and module.training and module.track_running_stats
    )


def lift(module: GraphModule) -> dict[str, Lifted]:
    """Take the trainable batch norms out of the graph, and return them by the name of the layer that each follows.

    A norm that cannot fold into a layer is replaced by a depthwise conv of ones, and follows that.
    """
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
        momentum = None if named["momentum"] == _CUMULATIVE else named["momentum"]
        lifted[origin(layer).name] = Lifted(statistics, named["eps"], momentum)
    norms.drop_batch_counts(module)
    return lifted


def read(module: GraphModule, lifted: Lifted) -> list[Node | None]:
    """Return nodes that read the norm's tensors, added at the graph's insertion point."""
    for path, tensor in filter(None, lifted.statistics):
        if "." not in path and not hasattr(module, path):  # tidying has dropped it
            setattr(module, path, tensor if isinstance(tensor, torch.nn.Parameter) else torch.nn.Buffer(tensor))
    return [entry and module.graph.get_attr(entry[0]) for entry in lifted.statistics]


def read_count(module: GraphModule, lifted: Lifted) -> Node | None:
    """Return a node for the norm's `num_batches_tracked`, at the insertion point, if it has no momentum."""
    if lifted.momentum is not None:
        return None
    mean = lifted.statistics[_STATISTICS.index("running_mean")]
    assert mean is not None
    return module.graph.get_attr(mean[0].removesuffix("running_mean") + "num_batches_tracked")
