"""Reducing a graph to the ops that the file can hold, and finding those that it cannot."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from opquant.backend import (
    DROPOUTS,
    QuantizationError,
    arguments,
    copy_of,
    example_shape,
    is_dequantize,
    is_quantize,
    is_tensor,
    makes_tensors,
    read_encoding,
    reduced_to,
    set_mark,
    tidy,
    value,
)
from opquant.rewrites import replaces
from opquant.targets.litert import conditions, rewrites, rules
from opquant.targets.litert.graph import DTYPES

aten = torch.ops.aten

_DYNAMIC = "litert_dynamic"
# Formula 7.1.26 of Abramowitz and Stegun, whose error is below 1.5e-7.
_ERF_RATE, _ERF_TERMS = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def _normalized(x: Tensor, axes: list[int], eps: float, centres: bool = True) -> Tensor:
    x = x - x.mean(axes, True) if centres else x
    return x * ((x * x).mean(axes, True) + eps).rsqrt()


def _affine(x: Tensor, gain: Tensor | None, shift: Tensor | None = None) -> Tensor:
    x = x if gain is None else x * gain
    return x if shift is None else x + shift


@replaces(aten.layer_norm.default)
def _layer_norm(x: Tensor, shape: list[int], gain: Tensor | None, shift: Tensor | None, eps: float, *_: Any) -> Tensor:
    return _affine(_normalized(x, list(range(-len(shape), 0)), eps), gain, shift)


@replaces(aten.rms_norm.default)
def _rms_norm(x: Tensor, shape: list[int], gain: Tensor | None, eps: float | None) -> Tensor:
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    return _affine(_normalized(x, list(range(-len(shape), 0)), eps, centres=False), gain)


@replaces(aten.group_norm.default)
def _group_norm(x: Tensor, groups: int, gain: Tensor | None, shift: Tensor | None, eps: float, *_: Any) -> Tensor:
    rows = _normalized(x.reshape(len(x), groups, x.shape[1] // groups, -1), [2, 3], eps).reshape(x.shape)
    return _affine(rows, *(None if part is None else part.reshape(-1, *[1] * (x.dim() - 2)) for part in (gain, shift)))


@replaces(aten.conv3d.default, when=lambda node, _: arguments(node)["groups"] > 1)
def _conv_by_groups(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    *geometry, groups = settings
    parts = zip(
        x.chunk(groups, -4), weight.chunk(groups), [None] * groups if bias is None else bias.chunk(groups), strict=True
    )
    return torch.cat([torch.conv3d(*part, *geometry) for part in parts], -4)


@replaces(aten.erf.default)
def _erf(x: Tensor) -> Tensor:
    t = 1 / (x.abs() * _ERF_RATE + 1)
    series = t * _ERF_TERMS[0]
    for term in _ERF_TERMS[1:]:
        series = (series + term) * t
    return x.sign() * (1 - series * (-x * x).exp())


_REWRITES = (
    *(_layer_norm, _rms_norm, _group_norm, _conv_by_groups, _erf),
    replaces(aten.asin.default)(lambda x: 2 * (x / (1 + (1 - x * x).sqrt())).atan()),
    replaces(aten.isnan.default)(lambda x: x != x),
    replaces(aten.isinf.default)(lambda x: x.abs() == math.inf),
    replaces(aten._unsafe_index.Tensor)(aten.index.Tensor),
    *rewrites.REWRITES,
)


def _is_written_as_it_is(node: Node) -> bool:
    """Tell whether the file can hold `node`, in some format. An operand that is a number must be a constant."""
    if is_quantize(node) or is_dequantize(node):
        return True
    op = rules.BACKEND_OPS.get(node.target)
    return op not in rules.SPELLED_OUT and all(map(is_tensor, node.all_input_nodes)) and _has_a_row(node)


def _has_a_row(node: Node) -> bool:
    op = rules.BACKEND_OPS.get(node.target)
    return op is not None and all(condition.holds(node) for condition in conditions.ALWAYS.get(op, ()))


def reduced(module: GraphModule, leaves: Sequence[Any] | None = None) -> GraphModule:
    """Return a copy of `module` with the sizes of the flat inputs `leaves`, in ops that the file can hold if it can.

    The nodes that round dynamic activations are left out, since a layer that `is_dynamic` does that itself.
    """
    module = copy_of(module)
    for rounded in [node for node in module.graph.nodes if is_dequantize(node) and read_encoding(node).format.dynamic]:
        for layer in rounded.users:
            set_mark(layer, _DYNAMIC, True)
        rounded.replace_all_uses_with(rounded.all_input_nodes[0].all_input_nodes[0])
    tidy(module)
    return reduced_to(module, _is_written_as_it_is, _REWRITES, leaves)


def is_dynamic(layer: Node) -> bool:
    """Tell whether a layer of a `reduced` graph quantizes its input at run time."""
    return _DYNAMIC in layer.meta.get("custom", {})


def unwritable(module: GraphModule) -> list[Node]:
    """Return the ops of a `reduced` graph that the file cannot hold."""
    return [node for node in module.graph.nodes if makes_tensors(node) and not _is_written_as_it_is(node)]


def require_ports(module: GraphModule) -> None:
    """Raise if the graph has an input or output that a `.tflite` file cannot have."""
    for node in (
        *filter(is_tensor, module.graph.find_nodes(op="placeholder")),
        *module.graph.output_node().all_input_nodes,
    ):
        if not is_tensor(node) or value(node).dtype not in DTYPES or 0 in example_shape(node):
            found = (
                f"a {value(node).dtype} tensor of the shape {example_shape(node)}" if is_tensor(node) else "no tensor"
            )
            raise QuantizationError(
                f"The input or output '{node.name}' is {found}, which a .tflite file cannot have. Leave it out of the "
                "model, or make it a float32 tensor that is not empty."
            )


def lacking(module: GraphModule) -> list[Node]:
    """Return what is left of the ops of a float graph that LiteRT cannot run in any format. Raise for a bad port."""
    require_ports(module)

    def will_run(node: Node) -> bool:
        is_gone = node.target in DROPOUTS  # once a trained graph is converted
        is_spelled_out = rules.BACKEND_OPS.get(node.target) in rules.SPELLED_OUT and _has_a_row(node)
        return is_gone or is_spelled_out or _is_written_as_it_is(node)

    if all(map(will_run, unwritable(module))):
        return []
    return [node for node in unwritable(reduced_to(module, will_run, _REWRITES)) if not will_run(node)]
