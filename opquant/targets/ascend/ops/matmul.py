"""Integer matrix products, and the rescaling of their accumulators."""

from typing import Any

import torch
from torch import Tensor

from opquant.targets.ascend.ops import packing
from opquant.targets.ascend.ops.library import HALVES, define, dtype_of, need, need_vector

LONGEST_AXIS = 65535
_MOST_DEQUANTIZED_ROWS = 25000
_WORDS = (torch.int64, torch.uint64)


def product(a: Tensor, b: Tensor) -> Tensor:
    """Return the int32 matrix product of two int8 tensors. Batch axes broadcast."""
    if b.dim() == 2:
        # No other product in torch accumulates int8 in int32.
        return torch.ops.aten._int_mm(a.reshape(-1, a.shape[-1]).contiguous(), _plain(b)).view(
            *a.shape[:-1], b.shape[-1]
        )
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (operand.expand(*batch, -1, -1).flatten(0, -3) for operand in (a, b))
    return torch.stack(list(map(product, a, b))).unflatten(0, batch)


def _plain(matrix: Tensor) -> Tensor:
    """Return `matrix`, copied if the kernel would misread its layout.

    The kernel needs contiguous rows or columns, and misreads the stride of an axis of size 1.
    """
    in_order = min(matrix.shape) > 1 and (matrix.is_contiguous() or matrix.T.is_contiguous())
    return matrix if in_order else matrix.new_empty(matrix.shape).copy_(matrix)


def _result_shape(x1: Tensor, x2: Tensor) -> tuple[Any, ...]:
    need(x1.dtype is x2.dtype and x1.dtype in (torch.int8, torch.int32), "two int8 or two packed int4 operands", x1, x2)
    for operand in (x1, x2):
        need(2 <= operand.dim() <= 6, "operands of rank 2 to 6", operand)
        need(operand.numel() > 0, "operands that are not empty", operand)
        need(operand.shape[-1] <= LONGEST_AXIS, f"a last axis of {LONGEST_AXIS} at most", operand)
    if x1.dtype is torch.int32:
        need(x1.dim() == x2.dim() == 2 and x1.is_contiguous(), "int4 operands of rank 2, the first contiguous", x1, x2)
        if len(x2) == x1.shape[1]:
            need(x2.T.is_contiguous(), "an int4 x2 of (k, n/8), or the transpose of one of (n, k/8)", x2)
        else:
            need(len(x2) == 8 * x1.shape[1], "an int4 x2 of (k, n/8), or the transpose of one of (n, k/8)", x1, x2)
        depth, width = 8 * x1.shape[1], x2.shape[1] * (1 if len(x2) == x1.shape[1] else 8)
        need(width % 8 == 0 and max(depth, width) <= LONGEST_AXIS, f"n a multiple of 8, and k, n <= {LONGEST_AXIS}", x2)
        return x1.shape[0], width
    need(x1.shape[-1] == x2.shape[-2], "as many columns in x1 as rows in x2", x1, x2)
    pairs = zip(reversed(x1.shape[:-2]), reversed(x2.shape[:-2]), strict=False)
    need(all(a == b or 1 in (a, b) for a, b in pairs), "batch axes that broadcast", x1, x2)
    return (*torch.broadcast_shapes(x1.shape[:-2], x2.shape[:-2]), x1.shape[-2], x2.shape[-1])


def _describe_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    offset: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    output_dtype: int | None = None,
    **others: Any,
) -> Tensor:
    need(all(other is None for other in others.values()), "no argument for grouped or 8-bit float formats", *others)
    shape, dtype, is_int4 = _result_shape(x1, x2), dtype_of(output_dtype, torch.int8), x1.dtype is torch.int32
    full = (torch.float32, *([torch.bfloat16] if dtype in (torch.bfloat16, torch.int32) else []))
    biases: tuple[torch.dtype, ...] = (torch.int32,)
    if pertoken_scale is not None:
        outputs, scales, biases = HALVES, full, (torch.int32, torch.float32, dtype)
    elif dtype in (torch.bfloat16, torch.int32) and not is_int4:
        outputs, scales = (torch.bfloat16, torch.int32), full
        biases += (torch.float32, torch.bfloat16) if dtype is torch.bfloat16 else ()
    else:
        outputs, scales = (torch.float16, torch.float16 if is_int4 else torch.int8), (torch.float32, *_WORDS)
    need(dtype in outputs, f"in this mode an output_dtype in {set(outputs)}", dtype)
    need_vector("scale", scale, (1, shape[-1]), *scales)
    need_vector("offset", offset, (1, shape[-1]), torch.float32)
    need(
        offset is None or (dtype is torch.int8 and scale.is_floating_point()),
        "int8 output and a float scale to take an offset",
        dtype,
        scale,
    )
    need_vector("pertoken_scale", pertoken_scale, (shape[-2],), torch.float32)
    if bias is not None and bias.dim() == 3 == len(shape):
        need(bias.shape == (shape[0], 1, shape[-1]) and bias.dtype in biases, f"a bias (batch, 1, n) in {biases}", bias)
    else:
        need_vector("bias", bias, (shape[-1],), *biases)
    return x1.new_empty(shape, dtype=dtype)


@define(
    "npu_quant_matmul(Tensor x1, Tensor x2, Tensor scale, *, Tensor? offset=None, Tensor? pertoken_scale=None, "
    "Tensor? bias=None, int? output_dtype=None, int? x1_dtype=None, int? x2_dtype=None, "
    "int? pertoken_scale_dtype=None, int? scale_dtype=None, int[]? group_sizes=None, Tensor? y_scale=None) -> Tensor",
    _describe_matmul,
)
def _matmul(x1: Tensor, x2: Tensor, scale: Tensor, **named: Any) -> Tensor:
    dtype, bias, per_token = (
        dtype_of(named.get("output_dtype"), torch.int8),
        named.get("bias"),
        named.get("pertoken_scale"),
    )
    if x1.dtype is torch.int32:
        x1, x2 = packing.unpack(x1), packing.unpack(x2.T).T if len(x2) == x1.shape[1] else packing.unpack(x2)
    accumulator = product(x1, x2)
    if per_token is not None or dtype is torch.bfloat16:
        return _dequantized(accumulator, scale, per_token, bias)
    accumulator = accumulator if bias is None else accumulator + bias
    return (
        accumulator if dtype is torch.int32 else packing.through_fixpipe(accumulator, scale, named.get("offset"), dtype)
    )


def _describe_dequantized(
    x: Tensor, weight_scale: Tensor, activation_scale: Tensor | None, bias: Tensor | None, *, output_dtype: Any = None
) -> Tensor:
    dtype = output_dtype or torch.float16
    need(x.dtype is torch.int32 and x.dim() == 2, "an int32 matrix", x)
    need(x.shape[0] <= _MOST_DEQUANTIZED_ROWS, f"{_MOST_DEQUANTIZED_ROWS} rows at most", x)
    need(dtype in HALVES, "float16 or bfloat16 output", dtype)
    need_vector("weight_scale", weight_scale, (x.shape[1],), torch.float32 if dtype is torch.float16 else dtype)
    need_vector("activation_scale", activation_scale, (x.shape[0],), torch.float32)
    need_vector("bias", bias, (x.shape[1],), torch.int32, torch.float32, *HALVES)
    return x.new_empty(x.shape, dtype=dtype)


@define(
    "npu_dequant_bias(Tensor x, Tensor weight_scale, Tensor? activation_scale, Tensor? bias, *, "
    "ScalarType? output_dtype=None) -> Tensor",
    _describe_dequantized,
)
def _dequantized(x: Tensor, scale: Tensor, per_token: Tensor | None, bias: Tensor | None, **named: Any) -> Tensor:
    """Rescale an accumulator to float32. An integer bias is added before the scales, and a float one after them."""
    result = (x if bias is None or bias.is_floating_point() else x + bias).float().mul_(scale.float())
    result = result if per_token is None else result.mul_(per_token[:, None])
    return result.add_(bias.float()) if bias is not None and bias.is_floating_point() else result


def _describe_pypto(
    a: Tensor,
    b: Tensor,
    out_dtype: torch.dtype,
    *,
    a_trans: bool = False,
    b_trans: bool = False,
    scale: float | None = None,
    scale_tensor: Tensor | None = None,
    bias_tensor: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    need(a.dtype is b.dtype and a.dtype in (torch.int8, torch.float32, *HALVES), "two operands of one type", a, b)
    need(a.dim() == b.dim() and 2 <= a.dim() <= 4, "operands of one rank, from 2 to 4", a, b)
    a, b = a.mT if a_trans else a, b.mT if b_trans else b
    shape = _result_shape(*(operand.new_empty(operand.shape, dtype=torch.int8) for operand in (a, b)))
    need((scale is None) != (scale_tensor is None), "one of scale and scale_tensor", scale, scale_tensor)
    outputs = (torch.int8, torch.float16) if a.dtype is torch.int8 else (torch.int8,)
    need(out_dtype in outputs, f"for {a.dtype} operands an out_dtype in {outputs}", out_dtype)
    biases = {torch.int8: [torch.int32], torch.float16: [torch.float16, torch.float32]}.get(a.dtype, [torch.float32])
    for name, row, dtypes in (("scale_tensor", scale_tensor, _WORDS), ("bias_tensor", bias_tensor, biases)):
        need_vector(name, row[0] if row is not None and row.shape[:-1] == (1,) else row, (shape[-1],), *dtypes)
    return a.new_empty(shape, dtype=out_dtype)


@define(
    "pypto_matmul(Tensor a, Tensor b, ScalarType out_dtype, *, bool a_trans=False, bool b_trans=False, "
    "float? scale=None, Tensor? scale_tensor=None, Tensor? bias_tensor=None, bool relu=False) -> Tensor",
    _describe_pypto,
)
def _pypto(a: Tensor, b: Tensor, out_dtype: torch.dtype, **named: Any) -> Tensor:
    a, b = a.mT if named.get("a_trans") else a, b.mT if named.get("b_trans") else b
    accumulator = product(a, b) if a.dtype is torch.int8 else a.float() @ b.float()
    if (bias := named.get("bias_tensor")) is not None:
        accumulator = accumulator + bias
    scale = named["scale_tensor"] if named.get("scale") is None else torch.tensor(named["scale"])
    return packing.through_fixpipe(accumulator.relu() if named.get("relu") else accumulator, scale, None, out_dtype)
