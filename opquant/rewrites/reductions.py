"""Reductions, softmaxes and the norms that compute their own statistics."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from opquant.core import graph as fx
from opquant.core.schemes import Scheme
from opquant.rewrites.engine import pattern, replaces
from opquant.rewrites.norms import as_depthwise_conv
from opquant.rewrites.splice import Call

__all__ = [
    "REWRITES",
    "any_as_maximum",
    "gain_into_norm",
    "index_among_integers",
    "max_with_index",
    "plain_norm",
    "spelled_out_rms_norm",
]

aten = torch.ops.aten

_WITH_AXES: dict[object, Any] = {
    aten.sum.default: aten.sum.dim_IntList,
    aten.mean.default: aten.mean.dim,
    aten.max.default: aten.amax.default,
    aten.min.default: aten.amin.default,
}


def _dims(x: Tensor, dims: Any) -> list[int]:
    """Return the sorted, non-negative axes of a reduction. If `dims` names none, return all axes."""
    return sorted(dim % x.dim() for dim in ([dims] if isinstance(dims, int) else dims or range(x.dim())))


@pattern(aten.sum.dim_IntList, aten.mean.dim, aten.amax.default, aten.amin.default)
def explicit_axes(node: Node, scheme: Scheme) -> Call | Node | None:
    """Rewrite a reduction so that it names its axes, casts beforehand, and never gives rank 0, which backends lack."""
    x, dims, keep, *_ = fx.arguments(node).values()
    op: Any = node.target
    source, result = fx.value(x), fx.value(node)
    if source.dim() == 0:
        return Call(aten.to.dtype, x, result.dtype)
    if dims and result.dim() and source.dtype == result.dtype and not node.kwargs:
        return None

    def reduced(x: Tensor) -> Tensor:
        x = x.to(result.dtype)
        return op(x, _dims(x, dims), True).reshape(op(x, dims, keep).shape)

    return Call(reduced, x)


@pattern(*_WITH_AXES)
def over_all(node: Node, scheme: Scheme) -> Call:
    """Rewrite a reduction of a whole tensor as the overload that takes a list of axes."""
    return Call(_WITH_AXES[node.target], node.args[0], [], **node.kwargs)


@replaces(aten.max.dim, when=lambda node, _: fx.value(node.args[0]).dtype != torch.bool)
def max_with_index(x: Tensor, dim: int, keep: bool) -> list[Tensor]:
    """Rewrite `max` along an axis as `amax` and `argmax`."""
    return [x.amax(dim, keep), x.argmax(dim, keep)]


@replaces(aten.min.dim, when=lambda node, _: fx.value(node.args[0]).dtype != torch.bool)
def min_with_index(x: Tensor, dim: int, keep: bool) -> list[Tensor]:
    return [x.amin(dim, keep), x.argmin(dim, keep)]


@pattern(aten.argmax.default, aten.argmin.default)
def index_over_all(node: Node, scheme: Scheme) -> Call | None:
    """Rewrite an `argmax` or `argmin` that has no axis, or a scalar result, as one along a matrix's only row."""
    x, dim, keep = fx.arguments(node).values()
    op: Any = node.target
    if dim is not None and fx.value(node).dim():
        return None
    return Call(lambda x: op(x.reshape(1, -1), 1, True).reshape([1] * x.dim() if keep else []), x)


@replaces(aten.kthvalue.default)
def kth_smallest(x: Tensor, k: int, dim: int, keep: bool) -> list[Tensor]:
    if not isinstance(x.shape[dim], int):
        return NotImplemented
    largest = x.topk(x.shape[dim] - k + 1, dim)
    return [aten.slice.Tensor(part, dim, -1) if keep else part.select(dim, -1) for part in largest]


@replaces(aten.median.dim, when=lambda node, _: fx.value(node.args[0]).dim() > 0)
def median(x: Tensor, dim: int, keep: bool) -> list[Tensor]:
    return list(x.kthvalue((x.shape[dim] + 1) // 2, dim, keep)) if isinstance(x.shape[dim], int) else NotImplemented


@replaces(aten.median.default)
def median_of_all(x: Tensor) -> Tensor:
    return x.reshape(1, -1).median(1).values.reshape(()) if isinstance(x.numel(), int) else NotImplemented


@replaces(aten.var.correction)
def variance(x: Tensor, dims: Any, correction: float | None, keep: bool) -> Tensor:
    dims = _dims(x, dims)
    count = math.prod(x.shape[dim] for dim in dims)
    centred = x - x.mean(dims, keepdim=True)
    return (centred * centred).mean(dims, keep) * (count / (count - (1 if correction is None else correction)))


@replaces(aten.linalg_vector_norm.default)
def vector_norm(x: Tensor, order: float, dims: Any, keep: bool, dtype: torch.dtype | None) -> Tensor:
    return NotImplemented if dtype else _norm(x, order, _dims(x, dims), keep)


def _norm(x: Tensor, order: float, dims: list[int], keep: bool = False) -> Tensor:
    if math.isinf(order):
        return x.abs().amax(dims, keep) if order > 0 else x.abs().amin(dims, keep)
    if order == 0:
        return (x != 0).float().sum(dims, keep)
    return ((x if order == 2 else x.abs()) ** order).sum(dims, keep) ** (1 / order)


@replaces(aten.cdist.default, aten._cdist_forward.default)
def distances(a: Tensor, b: Tensor, order: float, mode: Any) -> Tensor:
    """Rewrite `cdist` as the norm of broadcast differences."""
    return _norm(a.unsqueeze(-2) - b.unsqueeze(-3), order, [-1])


@pattern(
    aten.softmax.int, aten._softmax.default, aten._safe_softmax.default, aten.log_softmax.int, aten._log_softmax.default
)
def softmax_on_last_axis(node: Node, scheme: Scheme) -> Call | None:
    x, dim, option = fx.arguments(node).values()
    op: Any = node.target
    if fx.value(x).dtype != fx.value(node).dtype:
        return Call(lambda x: op(x.to(fx.value(node).dtype), dim, option), x)
    if dim in (-1, fx.value(x).dim() - 1):
        return None if option in (None, False) else Call(op, x, dim)
    return Call(lambda x: op(x.transpose(dim, -1), -1, option).transpose(dim, -1), x)


@pattern(aten.topk.default, aten.sort.default)
def ranking_on_last_axis(node: Node, scheme: Scheme) -> Call | None:
    """Transpose around an op that ranks values, such as `topk`, so that it works on the last axis."""
    named = fx.arguments(node)
    x, dim = named.pop("self"), named["dim"]
    op: Any = node.target
    if dim in (-1, fx.value(x).dim() - 1):
        return None
    settings = (named | {"dim": -1}).values()
    return Call(lambda x: [part.transpose(dim, -1) for part in op(x.transpose(dim, -1), *settings)], x)


@pattern(aten.layer_norm.default, aten.rms_norm.default)
def plain_norm(node: Node, scheme: Scheme) -> Call | None:
    """Rewrite a layer norm or RMS norm to cover only the last axis, with an explicit constant gain and epsilon."""
    named = fx.arguments(node)
    x, shape, gain, shift, eps = (named.get(name) for name in ("input", "normalized_shape", "weight", "bias", "eps"))
    assert isinstance(x, Node) and isinstance(shape, list)
    constant = all(fx.is_constant(operand) for operand in (gain, shift) if operand is not None)
    if len(shape) == 1 and gain is not None and constant and eps is not None:
        return None

    def normalized(x: Tensor, gain: Tensor | None, shift: Tensor | None) -> Tensor:
        rows = x.flatten(-len(shape))
        affine = [None if part is None or not constant else part.flatten() for part in (gain, shift)]
        affine[0] = torch.ones(rows.shape[-1], device=x.device) if affine[0] is None else affine[0]
        if node.target is aten.rms_norm.default:
            rows = torch.rms_norm(rows, rows.shape[-1:], affine[0], torch.finfo(x.dtype).eps if eps is None else eps)
        else:
            rows = torch.layer_norm(rows, rows.shape[-1:], affine[0], affine[1], named["eps"])
        result = rows.reshape(x.shape)
        result = result if constant or gain is None else result * gain
        return result if constant or shift is None else result + shift

    return Call(normalized, x, gain, shift) if all(isinstance(size, int) for size in shape) else None


@pattern(aten.native_layer_norm.default)
def layer_norm_without_statistics(node: Node, scheme: Scheme) -> Call | None:
    unused = all(item.args[1] == 0 or not item.users for item in fx.results(node))
    return Call(lambda *args: [torch.layer_norm(*args)] * 3, *node.args) if unused else None


@replaces(aten.instance_norm.default)
def instance_norm(
    x: Tensor, gain: Any, shift: Any, mean: Any, variance: Any, own_statistics: bool, *rest: Any
) -> Tensor:
    _, eps, _ = rest
    if own_statistics:
        return torch.group_norm(x, x.shape[1], gain, shift, eps) if mean is None else NotImplemented
    return as_depthwise_conv(x, gain, shift, mean, variance, eps)[0]


@pattern(aten.group_norm.default)
def group_norm_on_images(node: Node, scheme: Scheme) -> Call | None:
    """Give a group norm a 4D input and an explicit gain and shift."""
    x, groups, gain, shift, eps, _ = fx.arguments(node).values()
    if fx.value(x).dim() == 4 and gain is not None and shift is not None:
        return None

    def normalized(x: Tensor, gain: Tensor | None, shift: Tensor | None) -> Tensor:
        gain = torch.ones(x.shape[1], device=x.device) if gain is None else gain
        shift = torch.zeros(x.shape[1], device=x.device) if shift is None else shift
        image = x if x.dim() == 4 else x.reshape(*x.shape[:2], 1, -1)
        return torch.group_norm(image, groups, gain, shift, eps).reshape(x.shape)

    return Call(normalized, x, gain, shift)


@pattern(aten.mul.Tensor)
def spelled_out_rms_norm(node: Node, scheme: Scheme) -> Call | None:
    """Fuse `x * rsqrt(mean(x * x) + eps)`, perhaps times a gain, into `rms_norm`, so the squares are never rounded."""
    for scaled, gain in (node.args, node.args[::-1]):
        if fx.is_constant(gain) and (parts := _rms_parts(scaled)) and _fits_last_axis(gain, parts[0]):
            return Call(aten.rms_norm.default, parts[0], [fx.stored(gain).numel()], fx.stored(gain).flatten(), parts[1])
    if parts := _rms_parts(node):
        # With a gain, the product that applies it comes next and takes the whole pattern.
        match fx.readers(node):
            case [user] if user.target is aten.mul.Tensor and any(_fits_last_axis(x, parts[0]) for x in user.args):
                return None
        return Call(aten.rms_norm.default, parts[0], [fx.value(parts[0]).shape[-1]], None, parts[1])
    return None


@pattern(aten.mul.Tensor)
def gain_into_norm(node: Node, scheme: Scheme) -> Call | None:
    """Fold a product with a constant gain into the RMS norm before it.

    Models apply the gain after casting back to their own type, which hides it from `spelled_out_rms_norm`.
    """
    for norm, gain in (node.args, node.args[::-1]):
        if isinstance(norm, Node) and norm.target is aten.rms_norm.default and fx.readers(norm) == [node]:
            x, shape, norm_gain, eps = fx.arguments(norm).values()
            if fx.is_constant(norm_gain) and isinstance(gain, Node) and _fits_last_axis(gain, x) and len(shape) == 1:
                return Call(aten.rms_norm.default, x, shape, fx.stored(norm_gain) * fx.stored(gain).flatten(), eps)
    return None


def _fits_last_axis(gain: object, x: Node) -> bool:
    if not fx.is_constant(gain) or not 0 < fx.value(gain).dim() <= fx.value(x).dim():
        return False
    return fx.value(gain).numel() == fx.value(gain).shape[-1] == fx.value(x).shape[-1]


def _rms_parts(node: object) -> tuple[Node, float] | None:
    """Return the input and epsilon if `node` is an RMS norm without its gain, or else `None`."""

    def operands(node: object, op: Any) -> tuple[Any, ...]:
        return node.args if isinstance(node, Node) and node.target is op else ()

    def is_square(node: object, x: Node) -> bool:
        return operands(node, aten.mul.Tensor) == (x, x) or operands(node, aten.pow.Tensor_Scalar) == (x, 2)

    pair = operands(node, aten.mul.Tensor)
    for x, factor in (pair, pair[::-1]) if pair else ():
        for shifted in operands(factor, aten.rsqrt.default):
            mean, eps = operands(shifted, aten.add.Tensor) or (None, None)
            match operands(mean, aten.mean.dim), fx.scalar(eps):
                case (squares, [axis], True), float(eps) if is_square(squares, x):
                    if axis in (-1, fx.value(x).dim() - 1) and isinstance(fx.value(x).shape[-1], int):
                        return x, eps
    return None


@pattern(aten.argmax.default, aten.argmin.default)
def index_among_integers(node: Node, scheme: Scheme) -> Call | None:
    """Rewrite an `argmax` or `argmin` of integers, as of a text's end token, as the first place of the extreme."""
    x, dim, keep = fx.arguments(node).values()
    if fx.is_float(x) or dim is None or not fx.value(x).dim():
        return None

    def first(x: Tensor) -> Tensor:
        x, count = x.long(), x.shape[dim]
        extreme = x.amax(dim, True) if node.target is aten.argmax.default else x.amin(dim, True)
        places = torch.arange(count, device=x.device).reshape(-1, *[1] * (x.dim() - 1 - dim % x.dim()))
        return torch.where(x == extreme, places, places[-1:]).amin(dim, keep)

    return Call(first, x)


@replaces(aten.any.dim, when=lambda node, _: fx.value(node.args[0]).dtype == torch.bool and fx.value(node).dim() > 0)
def any_as_maximum(flags: Tensor, dim: int, keep: bool) -> Tensor:
    """Rewrite an `any`, into which `all` decomposes too, as the maximum of ones and zeros."""
    return torch.where(flags, 1, 0).amax(dim, keep) > 0


REWRITES = (
    *(explicit_axes, over_all, max_with_index, min_with_index, index_over_all, variance, vector_norm, distances),
    *(softmax_on_last_axis, ranking_on_last_axis, plain_norm, layer_norm_without_statistics, instance_norm),
    *(kth_smallest, median, median_of_all, group_norm_on_images, spelled_out_rms_norm, gain_into_norm),
)
