"""Activations whose scales are computed at run time, in standard ONNX ops. These functions run only under export."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opquant.targets.onnx.operators import OPSET, onnx_op

_LEAST_SCALE = torch.finfo(torch.float32).eps


def _bytes_with_grid(x: Tensor) -> Sequence[Tensor]:
    """Return the uint8 codes of `x`, and the one scale and zero point that span all of `x`."""
    dtypes, shapes = (torch.uint8, torch.float32, torch.uint8), (x.shape, (), ())
    return torch.onnx.ops.symbolic_multi_out("DynamicQuantizeLinear", [x], dtypes=dtypes, shapes=shapes, version=OPSET)


def per_tensor(x: Tensor) -> Tensor:
    """Round `x` to an asymmetric 8-bit grid with one scale.

    The codes are uint8. int8 codes would be these less 128, and stand for the same values.
    """
    return onnx_op("DequantizeLinear", *_bytes_with_grid(x), like=x)


def per_token(x: Tensor) -> Tensor:
    """Round `x` to an asymmetric int8 grid, with a scale for each vector along the last axis."""
    low, high = x.amin(-1, True).clamp(max=0), x.amax(-1, True).clamp(min=0)
    scale = ((high - low) / 255).clamp(min=_LEAST_SCALE)
    return with_scales(x, scale, (-128 - low / scale).round().clamp(-128, 127), -128, 127, torch.int8)


def with_scales(x: Tensor, scale: Tensor, zero: Tensor, qmin: int, qmax: int, dtype: torch.dtype) -> Tensor:
    """Round `x` to a grid that the graph computes itself, for the whole tensor or for each token."""
    rows = x.reshape(-1, x.shape[-1]) if scale.dim() == x.dim() else x.reshape(1, -1)
    scale, zero = scale.float().reshape(-1), zero.reshape(-1).to(dtype)
    codes = onnx_op("QuantizeLinear", rows, scale, zero, like=rows, dtype=dtype, axis=0)
    if (qmin, qmax) != (torch.iinfo(dtype).min, torch.iinfo(dtype).max):
        codes = codes.clamp(qmin, qmax)
    return onnx_op("DequantizeLinear", codes, scale, zero, like=rows, axis=0).reshape(x.shape)


def integer_linear(x: Tensor, columns: Tensor, weight_scale: Tensor, bias: Tensor | None) -> Tensor:
    """Compute a linear layer on `per_tensor` inputs, in the only form that onnxruntime runs on integers."""
    codes, scale, zero = _bytes_with_grid(x)
    result = x.new_empty(*x.shape[:-1], columns.shape[1])
    sums = onnx_op("MatMulInteger", codes, columns, zero, like=result, dtype=torch.int32)
    product = sums.float() * (scale * weight_scale)
    return product if bias is None else product + bias
