"""Quantized ops, spelled as the runtimes need them. The functions on tensors run only under export.

A runtime computes a node on integers only if it stands alone between DequantizeLinear and QuantizeLinear.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from opquant.backend import arguments, per_axis, value
from opquant.targets.onnx.markers import rounded

aten = torch.ops.aten

OPSET = 21  # the first with 16-bit, 4-bit and blocked quantization


def onnx_op(name: str, *inputs: Any, like: Tensor, dtype: torch.dtype | None = None, **attributes: Any) -> Tensor:
    """Emit one standard ONNX node, whose result has the shape of `like`."""
    return torch.onnx.ops.symbolic(name, inputs, attributes, dtype=dtype or like.dtype, shape=like.shape, version=OPSET)


def linear_on_rows(x: Tensor, weight: Tensor, bias: Tensor | None, before: int, after: int | None) -> Tensor:
    """Compute a linear layer on `x` reshaped to a matrix. Gemm adds its bias on integers, but takes only matrices.

    `before` and `after` are the indices of the markers around the layer, which are repeated between the reshapes and
    the Gemm.
    """
    rows = functional.linear(rounded(x.reshape(-1, x.shape[-1]), before), weight, bias)
    return (rows if after is None else rounded(rows, after)).reshape(*x.shape[:-1], len(weight))


def product(x: Tensor, columns: Tensor, bias: Tensor | None) -> Tensor:
    """Compute a linear layer as a MatMul, where runtimes look for blocks and for weights under float inputs."""
    return x @ columns if bias is None else x @ columns + bias


def lookup(codes: Tensor, scale: Tensor, ids: Tensor) -> Tensor:
    """Look up rows of codes, and dequantize only those.

    A runtime would otherwise dequantize the whole table on each call.
    """
    rows, scales = functional.embedding(ids, codes), functional.embedding(ids, scale)
    return onnx_op("DequantizeLinear", rows, scales, like=rows, dtype=scale.dtype, axis=-1, block_size=codes.shape[1])


def joint_padding(pad: Node, conv: Node) -> list[int] | None:
    """Return the padding of `pad` and `conv` together, or `None` if the conv cannot absorb the pad.

    The amounts are in ONNX's order: the starts of all axes, then their ends.
    """
    (_, amounts, fill), named = arguments(pad).values(), arguments(conv)
    kernel = value(named["weight"]).shape[2:]
    rank = len(kernel)
    if fill != 0 or len(amounts) > 2 * rank or not all(isinstance(amount, int) and amount >= 0 for amount in amounts):
        return None
    sides = [*amounts, *[0] * (2 * rank - len(amounts))]  # both sides of each axis, from the last axis
    pads = list(map(operator.add, [*sides[-2::-2], *sides[::-2]], per_axis(named["padding"], rank) * 2))
    reach = [step * (size - 1) for step, size in zip(per_axis(named["dilation"], rank), kernel, strict=True)]
    is_within = all(map(operator.le, pads, reach * 2))  # HTP gets windows wrong that hold only padding
    return pads if is_within and value(conv).dim() == rank + 2 else None


def conv(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, _: Any, dilation: Any, *rest: Any) -> Tensor:
    """Emit a Conv whose sides may be padded unequally.

    The last two arguments are the groups and the `joint_padding`.
    """
    (groups, pads), rank = rest, weight.dim() - 2
    padded = functional.pad(x, [pads[axis + side] for axis in reversed(range(rank)) for side in (0, rank)])
    like = (torch.conv1d if rank == 1 else torch.conv2d)(padded, weight, bias, stride, 0, dilation, groups)
    steps: dict[str, Any] = {"strides": per_axis(stride, rank), "dilations": per_axis(dilation, rank)}
    operands = (x, weight) if bias is None else (x, weight, bias)
    return onnx_op("Conv", *operands, like=like, pads=pads, group=groups, **steps)


def is_global_average(node: Node) -> bool:
    """Tell whether a mean or an adaptive average pool reduces a batch of images to 1x1, without changing the type."""
    source, result = value(node.all_input_nodes[0]), value(node)
    if source.dim() != 4 or result.dim() != 4 or source.dtype != result.dtype:
        return False
    if node.target is aten.mean.dim:
        return sorted(axis % 4 for axis in arguments(node)["dim"] or ()) == [2, 3]
    return list(arguments(node)["output_size"]) == [1, 1]


def _global_average(x: Tensor, *settings: Any) -> Tensor:
    return onnx_op("GlobalAveragePool", x, like=x[..., :1, :1])


def _softmax(x: Tensor, axis: int, *settings: Any) -> Tensor:
    """Compute a plain softmax. The safe softmax guards against a row of all -inf, which a quantized row cannot be."""
    return x.softmax(axis)


def as_one_node(node: Node) -> Callable[..., Tensor] | None:
    """Return a function that exports better than `node`, an op with a quantized operand, or `None` if there is none.

    The function takes all of the op's arguments.
    """
    if node.target in (aten.mean.dim, aten.adaptive_avg_pool2d.default) and is_global_average(node):
        return _global_average
    return _softmax if node.target is aten._safe_softmax.default else None
