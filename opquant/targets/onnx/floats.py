"""Float ops in an ONNX file: keeping them in float, and spelling those that torch's exporter lacks or gets wrong."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from opquant.backend import (
    SUBSTITUTES,
    Scheme,
    arguments,
    is_dequantize,
    is_float,
    is_off_chip,
    is_quantize,
    makes_tensors,
    splice,
    value,
)
from opquant.rewrites import Call, average_pools
from opquant.targets.onnx.operators import onnx_op

aten = torch.ops.aten

# A score this far below its row's largest has a weight of 1e-26. Lower ones would give subnormal numbers, which make
# onnxruntime's softmax several times slower.
_NEGLIGIBLE = 60.0
_CLAMPS = (aten.clamp.default, aten.clip.default)
_LACKING = ("aten.adaptive_max_pool", "aten.kthvalue", "aten.median")
_AVERAGE_POOLS = average_pools(lambda node, scheme: False)


def _attention(query: Tensor, key: Tensor, values: Tensor, mask: Tensor | None, *settings: Any) -> Tensor:
    """Compute attention so that a row which may attend to nothing gives zeros, as it does in torch.

    The exporter's own form gives such a row the mean of all values.
    """
    _, causal, scale, grouped = settings
    if grouped:
        key, values = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, values))
    scores = query @ key.transpose(-1, -2) * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    if causal:
        mask = torch.arange(scores.shape[-1]) <= torch.arange(scores.shape[-2])[:, None]
    if mask is None:
        return scores.softmax(-1) @ values
    lowest = torch.finfo(scores.dtype).min
    mask = torch.where(mask, 0, -math.inf) if mask.dtype == torch.bool else mask
    scores = scores + mask.clamp(min=lowest)
    weights = scores.maximum(scores.amax(-1, True) - _NEGLIGIBLE).softmax(-1)
    return weights @ values * (mask.amax(-1, True) >= lowest)


def _clamp(x: Tensor, *bounds: Any) -> Tensor:
    """Clamp `x` with float bounds. The exporter fails if one bound is an int and the other a float."""
    return x.clamp(*(float(bound) if isinstance(bound, int) else bound for bound in bounds))


def _distances(a: Tensor, b: Tensor, order: float, mode: Any) -> Tensor:
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), order, -1)


def _substitute(node: Node) -> Call | Node | None:
    op, named = node.target, arguments(node)
    if op is aten.scaled_dot_product_attention.default and not named["dropout_p"]:
        return Call(_attention, *named.values())
    if op in _CLAMPS and is_float(node) and {int, float} <= {*map(type, named.values())}:
        return Call(_clamp, *named.values())
    if op is aten.cdist.default:
        return Call(_distances, *named.values())
    if op in _AVERAGE_POOLS.ops and named.get("divisor_override"):  # which the exporter ignores
        return _AVERAGE_POOLS.match(node, Scheme("float32", None, None))
    return SUBSTITUTES[op](node) if op in SUBSTITUTES and str(op).startswith(_LACKING) else None


def respell(module: GraphModule) -> None:
    """Replace the ops that torch's exporter lacks or gets wrong by others that compute the same."""
    for node in list(module.graph.nodes):
        if str(node.target).startswith("aten.") and isinstance(call := _substitute(node), Call):
            splice(module, node, call)


def fence(graph: Graph) -> None:
    """Put a copy between each op that was left in float and the dequantize nodes that it reads.

    onnxruntime takes an op between DequantizeLinear and QuantizeLinear for a quantized one. It would run that on an
    integer kernel, which may not know all of the op's settings, and would quantize a float weight by itself.
    """
    for node in list(graph.nodes):
        if not is_off_chip(node) or not makes_tensors(node) or is_quantize(node) or is_dequantize(node):
            continue
        for operand in filter(is_dequantize, node.all_input_nodes):
            with graph.inserting_before(node):
                copy = graph.call_function(_lasting_copy, (operand,))
            copy.meta["val"] = value(operand)
            node.replace_input_with(operand, copy)


def _lasting_copy(x: Tensor) -> Tensor:
    """Copy `x` as a Sum of one operand. onnxruntime would remove an Identity, a Cast or a product with 1."""
    return onnx_op("Sum", x, like=x)
