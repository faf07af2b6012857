"""The integer convolution."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opquant.targets.ascend.ops import packing
from opquant.targets.ascend.ops.library import define, dtype_of, need, need_vector
from opquant.targets.ascend.ops.matmul import product

LIMITS = {"kernel": (1, 255), "stride": (1, 63), "padding": (0, 255), "dilation": (1, 255)}


def is_within_limits(*settings: Sequence[int]) -> bool:
    """Tell whether a conv's kernel, stride, padding and dilation, in that order, lie within `LIMITS`."""
    return all(
        low <= size <= high for (low, high), sizes in zip(LIMITS.values(), settings, strict=True) for size in sizes
    )


def _describe(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    strides: Sequence[int] = (1, 1),
    pads: Sequence[int] = (0, 0),
    dilations: Sequence[int] = (1, 1),
    groups: int = 1,
    offset_x: int = 0,
    round_mode: str = "rint",
    output_dtype: int | None = None,
    bias: Tensor | None = None,
    *others: Any,
) -> Tensor:
    need(x.dim() == weight.dim() == 4 and x.dtype is weight.dtype is torch.int8, "int8 NCHW operands", x, weight)
    need(groups == 1 and x.shape[1] == weight.shape[1], "groups=1 and a weight for the input's channels", x, weight)
    settings = (weight.shape[2:], strides, pads, dilations)
    need(all(len(pair) == 2 for pair in settings) and is_within_limits(*settings), f"pairs within {LIMITS}", *settings)
    need(-128 <= offset_x <= 127 and round_mode == "rint", "an int8 offset_x and the mode 'rint'", offset_x, round_mode)
    need(dtype_of(output_dtype, torch.float16) is torch.float16, "float16 output", output_dtype)
    need(all(other is None for other in others), "no offset, input_dtype or weight_dtype", *others)
    need_vector("scale", scale, (len(weight),), torch.int64, torch.uint64)
    need_vector("bias", bias, (len(weight),), torch.int32)
    axes = zip(x.shape[2:], *settings, strict=True)
    sizes = [(size + 2 * pad - gap * (taps - 1) - 1) // step + 1 for size, taps, step, pad, gap in axes]
    for size in (x.shape[0], *sizes):
        need(size > 0, "an input that holds the kernel once at least", x, weight)
    return x.new_empty((x.shape[0], len(weight), *sizes), dtype=torch.float16)


@define(
    "npu_quant_conv2d(Tensor input, Tensor weight, Tensor scale, int[2] strides=1, int[2] pads=0, int[2] dilations=1, "
    "int groups=1, int offset_x=0, str round_mode='rint', int? output_dtype=None, Tensor? bias=None, "
    "Tensor? offset=None, int? input_dtype=None, int? weight_dtype=None) -> Tensor",
    _describe,
)
def _conv(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    strides: Sequence[int] = (1, 1),
    pads: Sequence[int] = (0, 0),
    dilations: Sequence[int] = (1, 1),
    groups: int = 1,
    offset_x: int = 0,
    round_mode: str = "rint",
    output_dtype: int | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    # With the channels last, each window is copied in long runs.
    windows = torch.constant_pad_nd(
        x.permute(0, 2, 3, 1), (0, 0, pads[1], pads[1], pads[0], pads[0]), offset_x
    ).contiguous()
    for axis, (taps, step, gap) in enumerate(zip(weight.shape[2:], strides, dilations, strict=True)):
        windows = windows.unfold(1 + axis, gap * (taps - 1) + 1, step)[..., ::gap]
    accumulator = product(windows.movedim(3, -1).flatten(3), weight.movedim(1, -1).flatten(1).T)
    accumulator = accumulator if bias is None else accumulator.add_(bias)
    return packing.through_fixpipe(accumulator, scale, None, torch.float16).movedim(-1, 1)
