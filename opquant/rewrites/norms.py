"""Folding batch norms, safely."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from opquant.core import graph as fx
from opquant.core.diagnostics import place
from opquant.core.errors import QuantizationError
from opquant.core.provenance import module_path
from opquant.core.traits import Trait, ops
from opquant.rewrites.splice import Call, splice

aten = torch.ops.aten

_NORMS = (aten.batch_norm.default, aten._native_batch_norm_legit_no_training.default)
LAYERS = (
    *ops(Trait.LAYER),
    *(aten.convolution.default, aten.conv1d.padding, aten.conv2d.padding, aten.conv3d.padding),
)


@torch.enable_grad()
def fold_norms(graph: GraphModule) -> GraphModule:
    """Remove every batch norm from an exported graph, in place, and return the graph.

    A norm goes into the conv or linear layer before it if nothing else reads that layer's result, and otherwise
    becomes a depthwise conv of its own. The model's own parameters are never written. Call this before
    `prepare_pt2e`, whose folding does not check for a second reader.
    """
    if not isinstance(graph, GraphModule):
        raise QuantizationError(
            f"fold_norms takes an exported graph, not {type(graph).__name__}. "
            "Pass torch.export.export(model, example).module()."
        )
    if remove_norms(graph):
        fx.tidy(graph)
    return graph


def freeze_norms(module: GraphModule) -> list[Node]:
    """Make the batch norms that are in train mode use their running statistics, and return them."""
    norms = [
        node for node in module.graph.find_nodes(op="call_function", target=aten.batch_norm.default) if learns(node)
    ]
    for norm in norms:
        norm.args = tuple((fx.arguments(norm) | {"training": False}).values())
    drop_batch_counts(module)
    return norms


def drop_batch_counts(module: GraphModule) -> None:
    for count in module.graph.find_nodes(op="call_function", target=aten.add_.Tensor):
        if not count.users and str(count.all_input_nodes[0].target).endswith("num_batches_tracked"):
            module.graph.erase_node(count)


def learns(norm: Node) -> bool:
    """Tell whether a batch norm is in train mode and has running statistics to update."""
    named = fx.arguments(norm)
    return bool(named.get("training")) and named["running_mean"] is not None


def remove_norms(module: GraphModule) -> bool:
    """Fold the batch norms as `fold_norms` does, but without recompiling. Return whether the graph changed."""
    norms = [node for node in module.graph.nodes if node.target in _NORMS and not fx.is_annotated(node)]
    for norm in norms:
        if learns(norm):
            raise QuantizationError(
                f"The batch norm at {place(norm.name, module_path(norm))} is in train mode. "
                "Call model.eval() before exporting, or pass qat=True to train."
            )
    folded: dict[tuple[Any, ...], tuple[Node, Node]] = {}
    for norm in norms:
        named = fx.arguments(norm)
        settings = tuple(named[name] for name in ("weight", "bias", "running_mean", "running_var", "eps"))
        if named.get("training"):
            splice(module, norm, Call(_by_batch_statistics, named["input"], *settings[:2], named["eps"]))
        elif can_absorb(named["input"], norm, settings):
            _absorb(module, named["input"], norm, settings, folded)
        else:
            splice(module, norm, Call(as_depthwise_conv, named["input"], *settings))
    return bool(norms)


def affine(gain: Tensor | None, shift: Tensor | None, mean: Tensor, variance: Tensor, eps: float) -> list[Tensor]:
    """Return the factor and the offset, per channel, that a batch norm in eval mode applies."""
    factor = torch.rsqrt(variance + eps) if gain is None else gain * torch.rsqrt(variance + eps)
    return [factor, -mean * factor if shift is None else shift - mean * factor]


def can_absorb(layer: Node, norm: Node, settings: Sequence[Any]) -> bool:
    """Tell whether `norm` can be folded into the weight and bias of `layer`."""
    if layer.target not in LAYERS or fx.readers(layer) != [norm] or fx.is_annotated(layer):
        return False
    named = fx.arguments(layer)
    parameters = [operand for operand in (named["weight"], named["bias"], *settings) if isinstance(operand, Node)]
    # With another rank, the norm's channels are not the layer's.
    return all(map(fx.is_constant, parameters)) and fx.value(layer).dim() == fx.value(named["weight"]).dim()


def _absorb(
    module: GraphModule,
    layer: Node,
    norm: Node,
    settings: tuple[Any, ...],
    folded: dict[tuple[Any, ...], tuple[Node, Node]],
) -> None:
    named = fx.arguments(layer)
    key = (layer.target, named["weight"], named["bias"], named.get("groups"), *settings)
    if key not in folded:
        weight, bias, *statistics = torch.fx.map_arg(
            (named["weight"], named["bias"], *settings), lambda node: fx.stored(node).double()
        )
        factor, offset = affine(*statistics)
        groups = named["groups"] if named.get("transposed", "output_padding" in named) else None
        dtype = fx.value(named["weight"]).dtype
        with module.graph.inserting_before(layer):
            folded[key] = (
                fx.add_constant(module, f"{layer.name}_weight", scaled(weight, factor, groups).to(dtype)),
                fx.add_constant(
                    module, f"{layer.name}_bias", (offset if bias is None else offset + bias * factor).to(dtype)
                ),
            )
    layer.args = (layer.args[0], *folded[key], *layer.args[3:])
    layer.kwargs = {name: setting for name, setting in layer.kwargs.items() if name != "bias"}
    for result in fx.results(norm):
        fx.replace(result, layer)
        if result is not norm:
            module.graph.erase_node(result)
    module.graph.erase_node(norm)


def scaled(weight: Tensor, factor: Tensor, transposed_groups: int | None) -> Tensor:
    """Return `weight` with each output channel times `factor`.

    `transposed_groups` is given only for a transposed conv.
    """
    kernel = [1] * (weight.dim() - 2)
    if transposed_groups is None:
        return weight * factor.view(-1, 1, *kernel)
    # A transposed weight is (inputs, outputs per group, ...): the group is read off the input axis.
    by_group = weight.unflatten(0, (transposed_groups, -1))
    return (by_group * factor.view(transposed_groups, 1, -1, *kernel)).flatten(0, 1)


def as_depthwise_conv(x: Tensor, *settings: Any) -> list[Tensor]:
    """Compute a batch norm with fixed statistics as a depthwise 1x1 conv."""
    factor, offset = affine(*settings)
    image = x if x.dim() == 4 else x.reshape(x.shape[0], x.shape[1], 1, -1)
    result = torch.conv2d(image, factor.reshape(-1, 1, 1, 1), offset, groups=len(factor))
    return [result if x.dim() == 4 else result.reshape(x.shape)]


def _by_batch_statistics(x: Tensor, gain: Tensor | None, shift: Tensor | None, eps: float) -> Tensor:
    others = [0, *range(2, x.dim())]
    shape = [1, -1] + [1] * (x.dim() - 2)
    centred = x - x.mean(others, keepdim=True)
    result = centred * torch.rsqrt((centred * centred).mean(others, keepdim=True) + eps)
    result = result if gain is None else result * gain.reshape(shape)
    return result if shift is None else result + shift.reshape(shape)
