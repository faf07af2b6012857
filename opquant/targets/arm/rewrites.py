"""The rewrites that TOSA needs: some of its own, and the general ones except where it has a lookup table for the op."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from opquant.backend import Scheme, arguments, is_constant, is_float, per_axis, scalar, stored, value
from opquant.rewrites import (
    PLAIN_OPS,
    Call,
    Rewrite,
    average_pools,
    indexing,
    only_where,
    pattern,
    pooling,
    replaces,
    upsampling_by_lookups,
    within_rank,
)
from opquant.targets.arm import integers, table
from opquant.targets.arm.rules import BACKEND_OPS, TABLE_OPS
from opquant.targets.arm.table import Family

aten = torch.ops.aten

_SWALLOWS = 1e30  # in float32, adding an activation to such a number leaves it as it is
_POWERS_WITH_AN_OP = (0, 1, 2, -1, -0.5)  # a square may be part of a norm, and the others have better forms


def _on_floats(node: Node, scheme: Scheme) -> bool:
    return is_float(node)


def _is_static(*sizes: Any) -> bool:
    return all(isinstance(size, int) for size in sizes)


def _needs_general_form(node: Node, scheme: Scheme) -> bool:
    if node.target is aten.pow.Tensor_Scalar:
        return not is_float(node.args[0]) or node.args[1] in _POWERS_WITH_AN_OP
    is_integer_sum = node.target is aten.sum.dim_IntList and node.kwargs.get("dtype") == torch.int32
    return BACKEND_OPS.get(node.target) not in TABLE_OPS and not is_integer_sum


@pattern(aten.pow.Tensor_Tensor)
def _power_by_a_number(node: Node, scheme: Scheme) -> Call | None:
    base, exponent = node.args[0], scalar(node.args[1])
    fits = exponent is not None and is_float(base) and value(base).dim() == value(node).dim()
    return Call(aten.pow.Tensor_Scalar, base, exponent) if fits else None


@pattern(aten.prelu.default)
def _prelu(node: Node, scheme: Scheme) -> Call:
    def both_sides(x: Tensor, slopes: Tensor) -> Tensor:
        return x.relu() + x.clamp(max=0) * slopes.reshape(-1, *[1] * max(x.dim() - 2, 0))

    return Call(both_sides, *node.args)


@replaces(aten.group_norm.default, when=lambda node, _: _is_static(*value(node).shape[1:]))
def _group_norm(x: Tensor, groups: int, gain: Tensor | None, shift: Tensor | None, eps: float, *_: Any) -> Tensor:
    rows = x.reshape(x.shape[0], groups, -1)
    result = functional.layer_norm(rows, rows.shape[-1:], eps=eps).reshape(x.shape)
    per_channel = (-1, *[1] * (x.dim() - 2))
    result = result if gain is None else result * gain.reshape(per_channel)
    return result if shift is None else result + shift.reshape(per_channel)


@replaces(aten.cumsum.default, when=_on_floats)
def _running_sum(x: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
    """Compute `cumsum` as a linear layer. Its weights are 0 and 1, which any grid holds exactly."""
    if dtype or not x.dim() or not _is_static(x.shape[dim]):
        return NotImplemented
    ones = torch.ones(x.shape[dim], x.shape[dim], device=x.device).tril()
    return functional.linear(x.transpose(dim, -1), ones).transpose(dim, -1)


@replaces(aten.conv_transpose1d.default)
def _transposed_conv_on_images(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    stride, padding, spare, groups, dilation = settings
    geometry = ([1, *stride], [0, *padding], [0, *spare], groups, [1, *dilation])
    return torch.conv_transpose2d(x.unsqueeze(-2), weight.unsqueeze(2), bias, *geometry).squeeze(-2)


@pattern(aten.conv_transpose2d.input)
def _undilated(node: Node, scheme: Scheme) -> Call | None:
    x, weight, *settings, dilation = arguments(node).values()
    rows, columns = per_axis(dilation, 2)
    if max(rows, columns) == 1 or not is_constant(weight):
        return None
    *channels, height, width = value(weight).shape
    spread = stored(weight).new_zeros(*channels, (height - 1) * rows + 1, (width - 1) * columns + 1)
    spread[..., ::rows, ::columns] = stored(weight)
    return Call(aten.conv_transpose2d.input, x, spread, *settings, [1, 1])


@replaces(aten.flip.default)
def _flip_as_lookups(x: Tensor, dims: list[int]) -> Tensor:
    if not _is_static(*(x.shape[dim] for dim in dims)):
        return NotImplemented
    for dim in dims:
        x = x.index_select(dim, torch.arange(x.shape[dim] - 1, -1, -1, device=x.device))
    return x


@pattern(aten.conv1d.default, aten.conv2d.default)
def _padded_first(node: Node, scheme: Scheme) -> Call | None:
    """Move the padding of a conv with a stride above 3 into a separate pad.

    U55 takes such a stride only without padding.
    """
    op: Any = node.target
    x, weight, bias, stride, padding, dilation, groups = arguments(node).values()
    if table.has_plain_strides(node) or max(dilation) > 1:
        return None
    sides = [side for amount in reversed(per_axis(padding, value(weight).dim() - 2)) for side in (amount, amount)]
    return Call(
        lambda x, w, b: op(functional.pad(x, sides), w, b, stride, [0] * len(padding), dilation, groups),
        x,
        weight,
        bias,
    )


@pattern(aten.conv1d.default, aten.conv2d.default)
def _thinned_afterwards(node: Node, scheme: Scheme) -> Call | None:
    """Rewrite a depthwise conv with a stride above 3, which U55 refuses, as a conv and a strided slice.

    The conv's new stride is a divisor of the old one, and the slice drops the extra results.
    """
    op: Any = node.target
    x, weight, bias, _, *settings = arguments(node).values()
    if not table.has_long_depthwise_strides(node):
        return None
    short = [max(divisor for divisor in (1, 2, 3) if stride % divisor == 0) for stride in table.strides(node)]
    kept = [slice(None, None, stride // reduced) for stride, reduced in zip(table.strides(node), short, strict=True)]
    return Call(lambda x, w, b: op(x, w, b, short, *settings)[..., *kept], x, weight, bias)


@pattern(aten.index_select.default)
def _lookup_as_slices(node: Node, scheme: Scheme) -> Call | None:
    """Rewrite an `index_select` of constant runs of indices, as in a reflecting pad, as concatenated slices.

    Lowering would make one slice per index, and then fail if a 1D conv or pool follows.
    """
    x, dim, index = arguments(node).values()
    if not is_constant(index) or not is_float(x) or value(index).dim() != 1:
        return None
    _, lengths = (stored(index).cpu() - torch.arange(len(stored(index)))).unique_consecutive(return_counts=True)
    if not (lengths > 1).any():
        return None
    runs = [(int(run[0]), len(run)) for run in stored(index).split(lengths.tolist())]
    return Call(lambda x: torch.cat([x.narrow(dim, *run) for run in runs], dim), x)


@pattern(aten.where.self)
def _constant_choice(node: Node, scheme: Scheme) -> Call | None:
    """Rewrite a `where` with a constant mask, such as a causal one, as arithmetic. U55 has no boolean tensors."""
    flags, x, fill = arguments(node).values()
    if not is_float(node) or not is_constant(flags) or is_constant(x) == is_constant(fill):
        return None
    kept, x, fill = (~stored(flags), fill, x) if is_constant(x) else (stored(flags), x, fill)
    others = torch.where(kept, 0, stored(fill))
    if (stored(fill) <= -_SWALLOWS).all():
        return Call(aten.add.Tensor, x, others)
    return Call(lambda x, kept, others: x * kept + others, x, kept.float(), others)


def _is_native_on_u55(upsampling: Node) -> bool:
    return upsampling.target is aten.upsample_nearest2d.vec and table.doubles_evenly(upsampling)


_OWN = (
    *(
        _power_by_a_number,
        _prelu,
        _group_norm,
        _running_sum,
        pooling.global_average,
        _transposed_conv_on_images,
        _undilated,
    ),
    _lookup_as_slices,
    replaces(aten.sqrt.default, when=_on_floats)(lambda x: x**0.5),
    replaces(aten.neg.default)(lambda x: x * -1),
    replaces(aten.mish.default)(lambda x: x * functional.softplus(x).tanh()),
    replaces(aten.log_sigmoid.default)(lambda x: -functional.softplus(-x)),
)
_WITH_FLAGS = (
    indexing.gather_as_lookup,
    replaces(aten.ne.Tensor)(lambda x, y: (x == y).logical_not()),
    replaces(aten.sign.default, when=_on_floats)(lambda x: torch.where(x > 0, 1.0, torch.where(x < 0, -1.0, 0.0))),
    replaces(aten.argmin.default, when=lambda node, _: is_float(node.args[0]))(lambda x, *rest: (-x).argmax(*rest)),
)


def for_family(family: Family) -> tuple[Rewrite, ...]:
    """Return the rewrites for one family of Arm targets."""
    is_u55, lacking = family is Family.U55, table.LACKS.get(family, set())
    apart = (aten.to.dtype, aten.argmax.default, aten.div.Tensor_mode)  # a time or a hash is divided in 64 bits
    return (
        *_OWN,
        *(() if is_u55 else integers.WITH_FLAGS),
        *(only_where(_needs_general_form, rewrite) for rewrite in PLAIN_OPS),
        *((_flip_as_lookups, _thinned_afterwards, _padded_first, _constant_choice) if is_u55 else _WITH_FLAGS),
        average_pools(lambda node, _: not is_u55 or table.is_small_pool(node)),
        only_where(
            lambda node, _: not (_is_native_on_u55 if is_u55 else table.fits_resize)(node), upsampling_by_lookups
        ),
        *integers.REWRITES,
        integers.narrowed(*(op for op, name in BACKEND_OPS.items() if name not in lacking and op not in apart)),
        within_rank(lambda node, _: table.MAX_RANK),
    )
