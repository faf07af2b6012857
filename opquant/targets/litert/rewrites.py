"""The rewrites that LiteRT needs before quantization: a few of its own, and the general ones."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from opquant.backend import AUTO, Scheme, arguments, is_float, per_axis, value
from opquant.rewrites import (
    PLAIN_OPS,
    average_pools,
    indexing,
    only_where,
    pooling,
    replaces,
    upsampling_by_lookups,
)
from opquant.rewrites.movement import is_static
from opquant.targets.litert import conditions

aten = torch.ops.aten

_MOST_BITS = 64  # a higher power overflows for all but 0 and 1
_CONVS = {1: torch.conv1d, 2: torch.conv2d, 3: torch.conv3d}


def _is_irregular(conv: Node, scheme: Scheme) -> bool:
    named = arguments(conv)
    is_batched = value(conv).dim() == value(named["weight"]).dim()
    return is_batched and (named["groups"] > 1 or max(named["dilation"]) > 1 or value(conv).dim() == 5)


@replaces(aten.conv_transpose1d.default, aten.conv_transpose2d.input, aten.conv_transpose3d.input, when=_is_irregular)
def _transposed_as_conv(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    """Compute a transposed conv as a conv with the mirrored kernel, over the input with zeros between its pixels."""
    *geometry, groups, dilation = settings
    rank, sides = weight.dim() - 2, list[int]()
    axes = zip(*(per_axis(setting, rank) for setting in (*geometry, dilation)), weight.shape[2:], strict=True)
    for axis, (stride, padding, spare, spacing, size) in enumerate(axes, 2):
        if stride > 1:
            zeros = [0, 0] * (x.dim() - axis - 1) + [0, stride - 1]
            x = functional.pad(x.unsqueeze(axis + 1), zeros).flatten(axis, axis + 1)
        before = spacing * (size - 1) - padding
        sides = [before, before + spare - (stride - 1), *sides]
    kernel = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(list(range(2, weight.dim())))
    return _CONVS[rank](functional.pad(x, sides), kernel, bias, 1, 0, dilation, groups)


@replaces(aten.prelu.default)
def _prelu(x: Tensor, slopes: Tensor) -> Tensor:
    return x.relu() + x.clamp(max=0) * slopes.reshape([-1, *[1] * (x.dim() - 2)][: x.dim()])


@replaces(aten.elu.default, when=lambda node, _: list(arguments(node).values())[1:] != [1, 1, 1])
def _scaled_elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    if input_scale <= 0:
        return NotImplemented
    return x.relu() * scale + functional.elu(x.clamp(max=0) * input_scale) * (alpha * scale)


@replaces(aten.topk.default, when=lambda node, _: not arguments(node)["largest"])
def _smallest(x: Tensor, count: int, dim: int, *settings: Any) -> list[Tensor]:
    values, indices = (-x).topk(count, dim)
    return [-values, indices]


@replaces(aten.sort.default)
def _sorted(x: Tensor, dim: int, descending: bool) -> list[Tensor]:
    return list(x.topk(x.shape[dim], dim, descending)) if x.dim() else NotImplemented


@replaces(aten.div.Tensor_mode, aten.div.Scalar_mode, when=lambda node, _: not is_float(node))
def _integer_division(x: Tensor, y: Any, mode: str) -> Tensor:
    y = y if isinstance(y, Tensor) else torch.full((), y, dtype=x.dtype, device=x.device)
    if mode == "floor":
        return aten.floor_divide.default(x, y)
    return aten.floor_divide.default(x.abs(), y.abs()) * x.sign() * y.sign()


@replaces(aten.matmul.default, when=lambda node, _: not is_float(node))
def _integer_matmul(a: Tensor, b: Tensor) -> Tensor:
    products = a.unsqueeze(-1) * b.unsqueeze(-3) if min(a.dim(), b.dim()) > 1 else None
    return NotImplemented if products is None else products.sum(-2, dtype=a.dtype)


@replaces(aten.pow.Tensor_Scalar, when=lambda node, _: not is_float(node))
def _integer_power(x: Tensor, exponent: int) -> Tensor:
    return math.prod([x] * (exponent - 1), start=x) if 0 < exponent < _MOST_BITS else NotImplemented


@replaces(aten.bitwise_and.Scalar, aten.__and__.Scalar)
def _low_bits(x: Tensor, mask: int) -> Tensor:
    fits = x.dtype != torch.bool and 0 <= mask < torch.iinfo(x.dtype).max and not mask & (mask + 1)
    return x.remainder(mask + 1) if fits else NotImplemented


@replaces(aten.scatter.src)
def _scatter_as_lookup(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """Compute `scatter` by comparing every index with every position, and looking up the value that matches."""
    if not x.dim() or any(index.shape[axis] != x.shape[axis] for axis in range(x.dim()) if axis != dim % x.dim()):
        return NotImplemented
    matches = index.movedim(dim, -1).unsqueeze(-2) == torch.arange(x.shape[dim], device=x.device)[:, None]
    is_hit, places = (tensor.movedim(-1, dim) for tensor in (matches.any(-1), matches.int().argmax(-1)))
    return torch.where(is_hit, source.gather(dim, places), x)


@replaces(aten.index_put.default)
def _put_as_lookup(x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool) -> Tensor:
    """Compute an `index_put` along one axis, as for a cache, in the same way."""
    *skipped, index = indices
    if index is None or index.dtype in (torch.bool, torch.uint8) or any(i is not None for i in skipped):
        return NotImplemented
    dim, size = len(skipped), x.shape[len(skipped)]
    rows = values.to(x.dtype).expand(*x.shape[:dim], *index.shape, *x.shape[dim + 1 :])
    rows = rows.reshape(*x.shape[:dim], -1, *x.shape[dim + 1 :])
    matches = index.reshape(1, -1).remainder(size) == torch.arange(size, device=x.device)[:, None]
    inner = [1] * (x.dim() - dim - 1)
    if accumulate:
        return x + torch.where(matches.reshape(*matches.shape, *inner), rows.unsqueeze(dim), 0).sum(
            dim + 1, dtype=x.dtype
        )
    is_hit = matches.any(1).reshape(-1, *inner)
    return torch.where(is_hit, rows.index_select(dim, matches.int().argmax(1)), x)


def _samples_elsewhere(node: Node, scheme: Scheme) -> bool:
    """Tell whether `node` is a bilinear upsampling that must run on codes, whose kernel would miss its positions."""
    is_static_scheme = bool(scheme.activation_bits) and not scheme.dynamic and scheme != AUTO
    if node.target is not aten.upsample_bilinear2d.vec or not is_static(*value(node).shape[2:]):
        return False
    return is_static_scheme and not conditions.has_exact_positions(node)


REWRITES = (
    *(_transposed_as_conv, pooling.global_average, _prelu, _scaled_elu, _smallest, _sorted, _integer_division),
    *(_integer_matmul, _integer_power, _low_bits),
    replaces(aten.__rshift__.Scalar)(lambda x, bits: x // 2**bits),
    replaces(aten.__lshift__.Scalar)(lambda x, bits: x * 2**bits),
    replaces(aten.neg.default)(lambda x: x * -1),
    replaces(aten.bitwise_xor.Tensor, aten.__xor__.Tensor, when=lambda node, _: value(node).dtype == torch.bool)(
        lambda x, y: x != y
    ),
    *(only_where(lambda node, _: node.target is not aten.leaky_relu.default, rewrite) for rewrite in PLAIN_OPS),
    *(indexing.gather_as_lookup, _scatter_as_lookup, _put_as_lookup),
    average_pools(lambda node, _: True),
    only_where(_samples_elsewhere, upsampling_by_lookups),
)
