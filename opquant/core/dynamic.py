"""Activations whose scales are computed at run time, per tensor or per token."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from opquant.core.fake_quant import round_codes
from opquant.core.formats import Format, Granularity
from opquant.core.graph import value

aten, _ops = torch.ops.aten, torch.ops.quantized_decomposed

_LEAST_SCALE = torch.finfo(torch.float32).eps


def rounded(values: Tensor, format: Format, clip: Tensor | float = 1.0) -> Tensor:
    """Return what the nodes of `round_trip` compute, with a straight-through gradient.

    `clip` shrinks a symmetric range.
    """
    if not values.numel():
        return values
    values = values.float()
    axes = [-1] if format.granularity is Granularity.TOKEN else list(range(values.dim()))
    low, high = values.amin(axes, True).clamp_max(0), values.amax(axes, True).clamp_min(0)
    span = torch.maximum(-low, high) * clip / format.qmax if format.symmetric else (high - low) / (2**format.bits - 1)
    scale = span.clamp_min(_LEAST_SCALE)
    zero = 0 if format.symmetric else (format.qmin - low / scale).round().detach()
    return (round_codes(values / scale + zero, format.qmin, format.qmax) - zero) * scale


def round_trip(module: GraphModule, source: Node, format: Format, clip: float = 1.0) -> Node:
    """Add nodes that choose the scales of `source`, quantize and dequantize it, and return the last one.

    They go at the graph's insertion point.
    """
    call, limits = module.graph.call_function, (format.qmin, format.qmax, format.dtype)
    per_token = format.granularity is Granularity.TOKEN
    if format.symmetric:
        reach = call(aten.amax.default, (call(aten.abs.default, (source,)), [-1] if per_token else [], per_token))
        scale = call(aten.clamp_min.default, (call(aten.mul.Tensor, (reach, clip / format.qmax)), _LEAST_SCALE))
        zero = call(aten.zeros_like.default, (scale,), {"dtype": torch.int64})
    else:
        chosen = (
            call(_ops.choose_qparams_per_token_asymmetric.default, (source, format.dtype))
            if per_token
            else call(_ops.choose_qparams.tensor, (source, *limits[:2], _LEAST_SCALE, format.dtype))
        )
        scale, zero = (call(operator.getitem, (chosen, index)) for index in range(2))
    if per_token:
        codes = call(_ops.quantize_per_token.default, (source, scale, zero, *limits))
        result = call(_ops.dequantize_per_token.default, (codes, scale, zero, *limits, torch.float32))
    else:
        codes = call(_ops.quantize_per_tensor.tensor, (source, scale, zero, *limits))
        result = call(_ops.dequantize_per_tensor.tensor, (codes, scale, zero, *limits))
    result.meta["val"] = value(source)
    return result


def clip_of(quantize: Node, format: Format) -> float:
    """Return the `clip` with which `round_trip` wrote a quantize node."""
    if not (format.dynamic and format.symmetric):
        return 1.0
    factor: Any = quantize.all_input_nodes[1].all_input_nodes[0].args[1]
    return min(factor * format.qmax, 1.0)
