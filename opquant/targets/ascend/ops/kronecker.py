"""FlatQuant's transform, which reshapes each token to a matrix and multiplies it by a small factor on each side."""

import math
from typing import Any

import torch
from torch import Tensor

from opquant.targets.ascend.ops import packing
from opquant.targets.ascend.ops.library import HALVES, LIBRARY, define, dtype_of, need

LARGEST_FACTOR, MOST_TOKENS = 256, 262144


def factor_sizes(width: int) -> tuple[int, int] | None:
    """Return the two factor sizes for a token of `width` channels, or `None` if the operator takes none.

    The sizes that vllm-ascend expects are preferred, and after them those nearest to a square.
    """
    pairs = [(rows, width // rows) for rows in range(1, LARGEST_FACTOR + 1) if width % rows == 0]
    usable = [(rows, columns) for rows, columns in pairs if columns % 8 == 0 and columns <= LARGEST_FACTOR]
    return min(usable, key=lambda pair: (pair != loader_sizes(width), abs(pair[0] - pair[1]), pair), default=None)


def loader_sizes(width: int) -> tuple[int, int] | None:
    """Return the factor sizes that vllm-ascend expects: those nearest to a square that are both odd or both even."""
    pairs = ((rows, width // rows) for rows in range(math.isqrt(width), 0, -1) if width % rows == 0)
    return next((pair for pair in pairs if sum(pair) % 2 == 0), None)


def transform(x: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """View the last axis of `x` as a matrix `m`, and replace it by `left @ m @ right`."""
    return (left @ (x.unflatten(-1, (len(left), len(right))) @ right)).flatten(-2)


# A converted graph holds this float form of the transform. Lowering fuses it with the quantization that follows.
LIBRARY.define("kronecker_transform(Tensor x, Tensor left, Tensor right) -> Tensor")
LIBRARY.impl("kronecker_transform", transform, "CompositeImplicitAutograd")


def _describe(
    x: Tensor,
    left: Tensor,
    right: Tensor,
    clip_ratio: float | None = None,
    dst_dtype: int | None = None,
    dst_type_max: float | None = None,
) -> tuple[Tensor, Tensor]:
    need(x.dim() == 3 and x.dtype in HALVES, "a float16 or bfloat16 tensor (K, M, N)", x)
    tokens, rows, columns = x.shape
    fit = (left.shape, right.shape) == ((rows, rows), (columns, columns)) and left.dtype is right.dtype is x.dtype
    need(fit, "factors (M, M) and (N, N) of the tensor's type", x, left, right)
    need(tokens <= MOST_TOKENS, f"{MOST_TOKENS} tokens at most", x)
    need(rows > 0 and columns > 0 and max(rows, columns) <= LARGEST_FACTOR, f"M and N from 1 to {LARGEST_FACTOR}", x)
    need(columns % 8 == 0, "N a multiple of 8", x)
    need(clip_ratio is None or 0 < clip_ratio <= 1, "a clip_ratio above 0 and at most 1", clip_ratio)
    need(dtype_of(dst_dtype, torch.int32) in (torch.int32, torch.quint4x2), "packed int4 output", dst_dtype)
    need(not dst_type_max or 6 <= dst_type_max <= 12, "a dst_type_max of 0, or from 6 to 12", dst_type_max)
    return x.new_empty((tokens, rows, columns // 8), dtype=torch.int32), x.new_empty((tokens,), dtype=torch.float32)


@define(
    "npu_kronecker_quant(Tensor x, Tensor kronecker_p1, Tensor kronecker_p2, float? clip_ratio=None, "
    "int? dst_dtype=None, float? dst_type_max=None) -> (Tensor out, Tensor quant_scale)",
    _describe,
)
def _quantized(
    x: Tensor, left: Tensor, right: Tensor, clip_ratio: float | None = None, *rest: Any
) -> tuple[Tensor, Tensor]:
    inner = (x.float() @ right.float()).to(x.dtype)
    values = (left.float() @ inner.float()).half().float()
    reach, clip = values.abs().amax((1, 2), keepdim=True), torch.tensor(clip_ratio or 1.0)
    steps = (values * torch.where(reach > 0, (7 / clip) / reach, 0)).half()
    return packing.pack(steps.round().clamp(-8, 7)), (reach * clip / 7).flatten()
