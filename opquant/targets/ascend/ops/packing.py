"""Packing eight int4 values into an int32, and modelling the fixpipe, the unit that rescales an accumulator.

The fixpipe reads its scale and offset from one 64-bit integer, the *scale word*.
"""

import torch
from torch import Tensor

from opquant.targets.ascend.ops.library import define, need

_MULTIPLIER = -(2**13)  # the top 19 bits of a float32
_OFFSET_AT, _SIGNED_AT = 37, 46
_OFFSETS = (-256, 255)


def pack(codes: Tensor) -> Tensor:
    """Pack each eight int4 codes along the last axis into an int32, the first in the lowest bits."""
    low, high = codes.to(torch.int8).unflatten(-1, (-1, 2)).unbind(-1)
    return ((low & 15) | (high << 4)).contiguous().view(torch.int32)


def unpack(words: Tensor) -> Tensor:
    pairs = words.clone(memory_format=torch.contiguous_format).view(torch.int8)
    return torch.stack((pairs << 4 >> 4, pairs >> 4), -1).flatten(-2)


def multiplier(scale: Tensor) -> Tensor:
    """Return the number that the fixpipe multiplies by, given a float scale or a scale word."""
    bits = scale.view(torch.int64).int() if not scale.is_floating_point() else scale.float().view(torch.int32)
    return (bits & _MULTIPLIER).view(torch.float32)


def offset_of(scale: Tensor, offset: Tensor | None) -> Tensor:
    """Return the offset that the fixpipe adds: the one in a scale word, or `offset` if the scale is a float."""
    if scale.is_floating_point():
        return torch.zeros(()) if offset is None else offset.round().clamp(*_OFFSETS)
    return (scale.view(torch.int64) << (55 - _OFFSET_AT) >> 55).float()


def through_fixpipe(accumulator: Tensor, scale: Tensor, offset: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Rescale `accumulator` to `dtype` as the fixpipe does."""
    scaled = accumulator.float() * multiplier(scale)
    if dtype is not torch.int8:
        return scaled.to(dtype)
    return (scaled.round().clamp(*_OFFSETS) + offset_of(scale, offset)).clamp(-128, 127).to(dtype)


def _describe_packed(weight: Tensor, inner_k_tiles: int = 0) -> Tensor:
    need(weight.dtype is torch.int32 and weight.dim() in (2, 3), "an int32 weight of rank 2 or 3", weight)
    need(weight.shape[-1] % 8 == 0, "a last axis that is a multiple of 8", weight)
    return weight.new_empty((*weight.shape[:-1], weight.shape[-1] // 8))


@define("npu_convert_weight_to_int4pack(Tensor weight, int inner_k_tiles=0) -> Tensor", _describe_packed)
def _packed(weight: Tensor, inner_k_tiles: int = 0) -> Tensor:
    need(((weight >= -8) & (weight <= 7)).all(), "values from -8 to 7 to pack", weight)
    return pack(weight)


def _describe_unpacked(packed: Tensor) -> Tensor:
    need(packed.dtype is torch.int32 and packed.dim() > 0, "an int32 tensor of rank 1 or more", packed)
    return packed.new_empty((*packed.shape[:-1], packed.shape[-1] * 8), dtype=torch.int8)


define("unpack_int4(Tensor packed) -> Tensor", _describe_unpacked)(unpack)


def _describe_words(scale: Tensor, offset: Tensor | None = None, round_mode: int | None = 0) -> Tensor:
    need(round_mode in (None, 0, 1), "round_mode 0 or 1", round_mode)
    for row in (scale, *([] if offset is None else [offset])):
        is_row = row.dim() == 1 or (row.dim() == 2 and len(row) == 1)
        need(row.dtype is torch.float32 and is_row and row.numel() > 0, "float32 of shape (n,) or (1, n)", row)
    if offset is None or offset.shape == (1,):
        return scale.new_empty(scale.shape, dtype=torch.int64)
    need(scale.shape in ((1,), offset.shape), "a scale and an offset of one shape, or (1,)", scale, offset)
    return scale.new_empty(offset.shape, dtype=torch.int64)


@define("npu_trans_quant_param(Tensor scale, Tensor? offset=None, int? round_mode=0) -> Tensor", _describe_words)
def _words(scale: Tensor, offset: Tensor | None = None, round_mode: int | None = 0) -> Tensor:
    bits = scale.contiguous().view(torch.int32)
    if round_mode == 1:
        nearest = bits + (2**12 - 1) + (bits >> 13 & 1)
        bits = torch.where(scale.abs() < torch.finfo(torch.float32).tiny, bits & -(2**31), nearest)
    offsets = offset_of(scale, offset).long() & 511
    return (bits & _MULTIPLIER).long() & (2**32 - 1) | offsets << _OFFSET_AT | 1 << _SIGNED_AT
