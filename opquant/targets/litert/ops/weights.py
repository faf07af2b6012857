"""The constants of layers and lookups, in the layouts and formats of LiteRT's kernels."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch.fx import Node

from opquant.backend import Encoding, is_dequantize, read_encoding, stored
from opquant.targets.litert.conditions import SEVERAL_ROWS
from opquant.targets.litert.graph import Tensor
from opquant.targets.litert.schemes import GROUP_SIZES
from opquant.targets.litert.site import Site
from opquant.targets.litert.views import View
from opquant.validators import Format, Granularity

_HALF = torch.finfo(torch.float16)


def codes_of(site: Site, weight: Node, order: Sequence[int], takes_4_bits: bool = False) -> Tensor:
    """Return a quantized weight with its axes in `order`, and with a scale for each output channel or group.

    The kernel of a 1D conv gets a height of 1.
    """
    encoding, codes = read_encoding(weight), stored(weight.all_input_nodes[0])
    codes = codes.unsqueeze(2) if codes.dim() < len(order) else codes
    bits = 4 if takes_4_bits and encoding.format.bits <= 4 and codes.shape[1] % 2 == 0 else 8
    if encoding.format.block_size:
        return site.builder.constant(codes, encoding).tensor
    axis = int(site.op == "TRANSPOSE_CONV")
    format = Format(bits, True, True, Granularity.CHANNEL, order.index(axis))
    scales = encoding.scale.expand(codes.shape[axis]).contiguous()
    return site.builder.constant(codes.permute(*order), Encoding(format, scales)).tensor


def has_kernel(site: Site, weight: Node) -> bool:
    """Tell whether a kernel with a float result can read the codes of `weight`. Any other weight is stored in float."""
    format = read_encoding(weight).format if site.has_codes(weight) else None
    if format is None or format.block_size is None:
        return format is not None and format.bits <= 8
    takes_groups = site.op in ("FULLY_CONNECTED", "EMBEDDING_LOOKUP") and SEVERAL_ROWS.holds(site.node)
    return takes_groups and format.bits == 4 and format.block_size % min(GROUP_SIZES) == 0


def within_float16(weight: Tensor) -> tuple[Tensor, float]:
    """Return `weight` with its groups' scales in the range of float16, and the power of two that undoes this."""
    if weight.encoding is None or weight.encoding.format.block_size is None:
        return weight, 1.0
    largest = float(weight.encoding.scale.max())
    # Smaller groups then lose bits of their scales, but no more than a thousandth of the largest step.
    factor = 1.0 if _HALF.smallest_normal <= largest <= _HALF.max else 2.0 ** math.floor(math.log2(largest))
    scales = (weight.encoding.scale / factor).clamp_min(_HALF.smallest_normal * _HALF.eps)
    return replace(weight, encoding=Encoding(weight.encoding.format, scales)), factor


def scaled(site: Site, x: View, factor: float) -> View:
    if factor == 1:
        return x
    return site.builder.pointwise("MUL", [x, site.operand(factor)], torch.float32, fusedActivationFunction="NONE")


def bias_of(site: Site, x: View, weight: Tensor, channels: int, factor: float = 1.0) -> Tensor:
    """Return a layer's bias over `factor`: in float, or else in steps of its accumulator. No bias gives zeros."""
    bias, values = site.named["bias"], torch.zeros(channels, dtype=torch.float64)
    if is_dequantize(bias):
        values = stored(bias.all_input_nodes[0]).double() * read_encoding(bias).scale.double()
    elif bias is not None:
        values = stored(bias).detach().double().expand(channels)
    if x.encoding is None or weight.encoding is None:
        return site.builder.constant((values / factor).float()).tensor
    steps, dtype = x.encoding.scale * weight.encoding.scale, torch.int32 if site.bits == 8 else torch.int64
    limits = torch.iinfo(dtype)
    codes = (values / steps.double()).round().clamp(limits.min, limits.max).to(dtype)
    return site.builder.constant(codes, Encoding(Format(32, True, True, Granularity.CHANNEL), steps)).tensor
