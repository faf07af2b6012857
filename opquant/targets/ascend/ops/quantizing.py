"""Operators that quantize floats to codes, with given scales or with scales computed for each token."""

from typing import Any

import torch
from torch import Tensor

from opquant.targets.ascend.ops import packing
from opquant.targets.ascend.ops.library import HALVES, define, dtype_of, need, need_vector

_STORAGE = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32}
_DYNAMIC = "(Tensor input, *, Tensor? smooth_scales=None, Tensor? group_index=None, int? dst_type=None, "
_DYNAMIC += 'str quant_mode="pertoken", float dst_type_max=0.0)'


def _codes_like(x: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype is not torch.quint4x2:
        return x.new_empty(x.shape, dtype=_STORAGE.get(dtype, dtype))
    need(x.shape[-1] % 8 == 0, "for int4 a last axis that is a multiple of 8", x)
    return x.new_empty((*x.shape[:-1], x.shape[-1] // 8), dtype=torch.int32)


def _codes(steps: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype is torch.quint4x2:
        return packing.pack(steps.round().clamp_(-8, 7))
    limits = torch.iinfo(_STORAGE.get(dtype, dtype))
    return (steps.double() if limits.bits > 8 else steps).round().clamp_(limits.min, limits.max)


def _describe_static(
    x: Tensor, scales: Tensor, zero_points: Tensor | None, dtype: int, axis: int = 1, div_mode: bool = True
) -> Tensor:
    wanted = dtype_of(dtype, torch.int8)
    need(x.dtype in (torch.float32, *HALVES) and x.dim() > 0, "a float32, float16 or bfloat16 tensor", x)
    is_shared = scales.numel() == 1 and axis == 1
    need(is_shared or -x.dim() <= axis < x.dim(), "an axis that the tensor has", axis, x)
    lengths = (1, x.shape[axis % x.dim()])
    if div_mode:
        need(_STORAGE.get(wanted, wanted) in _STORAGE.values(), "with div_mode int8, uint8 or int32 output", wanted)
        need_vector("scale", scales, lengths, torch.float32, *HALVES)
        need_vector("zero point", zero_points, lengths, torch.int8, torch.uint8, torch.int32, torch.bfloat16)
    else:
        need(wanted in (torch.int8, torch.qint8, torch.quint4x2), "without div_mode int8 or int4 output", wanted)
        need(is_shared or axis % x.dim() >= x.dim() - 2, "without div_mode one of the last two axes", axis)
        need_vector("scale", scales, lengths, x.dtype)
        need_vector("zero point", zero_points, lengths, x.dtype)
    return _codes_like(x, wanted)


@define(
    "npu_quantize(Tensor self, Tensor scales, Tensor? zero_points, int dtype, int axis=1, "
    "bool div_mode=True) -> Tensor",
    _describe_static,
)
def _static(
    x: Tensor, scales: Tensor, zero_points: Tensor | None, dtype: int, axis: int = 1, div_mode: bool = True
) -> Tensor:
    shape = (-1, *[1] * (x.dim() - 1 - axis % x.dim()))
    steps = (torch.div if div_mode else torch.mul)(x.float(), scales.float().view(shape))
    return _codes(
        steps if zero_points is None else steps + zero_points.float().view(shape), dtype_of(dtype, torch.int8)
    )


def _describe_dynamic(
    x: Tensor,
    *,
    smooth_scales: Tensor | None = None,
    group_index: Tensor | None = None,
    dst_type: int | None = None,
    quant_mode: str = "pertoken",
    dst_type_max: float = 0.0,
) -> tuple[Tensor, Tensor]:
    wanted = dtype_of(dst_type, torch.int8)
    need(x.dtype in HALVES and x.dim() >= 2, "a float16 or bfloat16 tensor of rank 2 or more", x)
    need(wanted in (torch.int8, torch.qint8, torch.quint4x2), "int8 or int4 output", wanted)
    need(quant_mode == "pertoken" and not dst_type_max, "the mode 'pertoken' and no dst_type_max", quant_mode)
    if group_index is None:
        need_vector("smooth_scales", smooth_scales, (x.shape[-1],), x.dtype)
    else:
        need_vector("group_index", group_index, (group_index.numel(),), torch.int32)
        fits = smooth_scales is not None and smooth_scales.shape == (len(group_index), x.shape[-1])
        need(fits, "with group_index one row of smooth_scales per group", smooth_scales)
    return _codes_like(x, wanted), x.new_empty(x.shape[:-1], dtype=torch.float32)


def _smoothed(x: Tensor, smooth_scales: Tensor | None = None, group_index: Tensor | None = None, **rest: Any) -> Tensor:
    """Return `x` in float32, times its smoothing scales if any.

    `group_index` holds the row at which each group ends.
    """
    if smooth_scales is not None and group_index is not None:
        rows = x.shape[:-1].numel()
        need(group_index[-1] == rows and (group_index.diff() >= 0).all(), "groups that end with the rows", group_index)
        smooth_scales = smooth_scales[torch.bucketize(torch.arange(rows), group_index, right=True)].view(x.shape)
    return x.float() if smooth_scales is None else x.float() * smooth_scales.float()


@define(f"npu_dynamic_quant{_DYNAMIC} -> (Tensor, Tensor)", _describe_dynamic)
def _dynamic(x: Tensor, **named: Any) -> tuple[Tensor, Tensor]:
    values, dtype = _smoothed(x, **named), dtype_of(named.get("dst_type"), torch.int8)
    reach, top = values.abs().amax(-1, keepdim=True), torch.tensor(7.0 if dtype is torch.quint4x2 else 127.0)
    return _codes(values * torch.where(reach > 0, top / reach, 0), dtype), (reach * (1 / top)).squeeze(-1)


def _describe_asymmetric(x: Tensor, **named: Any) -> tuple[Tensor, Tensor, Tensor]:
    codes, scale = _describe_dynamic(x, **named)
    return codes, scale, torch.empty_like(scale)


@define(f"npu_dynamic_quant_asymmetric{_DYNAMIC} -> (Tensor, Tensor, Tensor)", _describe_asymmetric)
def _asymmetric(x: Tensor, **named: Any) -> tuple[Tensor, Tensor, Tensor]:
    values, dtype = _smoothed(x, **named), dtype_of(named.get("dst_type"), torch.int8)
    (low, high), top = values.aminmax(dim=-1, keepdim=True), 7 if dtype is torch.quint4x2 else 127
    scale = ((high - low) / (2 * top + 1)).clamp_min(1e-12)
    offset = top - high / scale
    return _codes(values / scale + offset, dtype), scale.squeeze(-1), offset.squeeze(-1)
