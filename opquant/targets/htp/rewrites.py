"""The rewrites that HTP needs: the general ones, and those that steer around its own faults."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from opquant.backend import (
    Scheme,
    arguments,
    is_constant,
    is_float,
    origin,
    per_axis,
    result_index,
    results,
    stored,
    value,
)
from opquant.rewrites import (
    Call,
    Rewrite,
    cleanup,
    elementwise,
    indexing,
    layers,
    movement,
    pattern,
    pooling,
    reductions,
    replaces,
    within_rank,
)
from opquant.targets.htp import clamps, division, integers, labels, layouts, pads, rules, table
from opquant.validators import Granularity

aten = torch.ops.aten

_LOOKUPS = (aten.embedding.default, aten.index_select.default)

_LEAST_EXPONENT = -20.0  # below this, exp(x) is zero in float16


def _pools_correctly(node: Node, scheme: Scheme) -> bool:
    """Tell whether HTP's own average pool can be used. It is wrong for large windows, such as 8x8."""
    return math.prod(pooling.windows(node, 2)["kernel_size"]) <= 9


@replaces(aten.prelu.default, when=lambda node, _: value(node).dim() > 2 and value(node.args[1]).numel() > 1)
def _prelu_on_rows(x: Tensor, slopes: Tensor) -> Tensor:
    """Run a PReLU on a matrix with the channels last, since HTP applies the slopes along the last axis."""
    last = x.movedim(1, -1)
    return torch.prelu(last.reshape(-1, len(slopes)), slopes).reshape(last.shape).movedim(-1, 1)


@replaces(aten.topk.default, when=lambda node, _: is_float(node.args[0]) and not arguments(node)["largest"])
def _smallest_as_largest(x: Tensor, count: int, dim: int, *settings: Any) -> list[Tensor]:
    """Find the smallest values as the largest of `-x`, since HTP's `topk` ignores `largest=False`."""
    values, indices = (-x).topk(count, dim)
    return [-values, indices]


@pattern(aten.topk.default, aten.sort.default)
def _one_result_each(node: Node, scheme: Scheme) -> Call | None:
    """Compute the values and the indices of a `topk` or `sort` with one op each, and cast the indices.

    Where the values and the indices of one op both leave the delegate, they arrive in each other's place. Lowering also
    fails to narrow the indices to 32 bits for their readers, unless a cast comes between.
    """
    op: Any = node.target
    used = {result_index(item): list(item.users) for item in results(node) if item.users}
    if len(used) < 2 and all(reader.target is aten.to.dtype for reader in used.get(1, ())):
        return None
    return Call(lambda *args: [op(*args, **node.kwargs)[0], op(*args, **node.kwargs)[1].int().long()], *node.args)


def _dense(weight: Tensor, groups: int, dilation: list[int], spare: Sequence[int] = (0, 0, 0)) -> Tensor:
    """Return a 3D weight with its groups and dilation spelled out in zeros, and `spare` more zeros after each axis."""
    if groups > 1:
        in_group = torch.eye(groups, device=weight.device).repeat_interleave(len(weight) // groups, 0)
        weight = (in_group[:, :, None, None, None, None] * weight[:, None]).flatten(1, 2)
    steps = per_axis(dilation, 3)
    ends = [(size - 1) * step + 1 for size, step in zip(weight.shape[2:], steps, strict=True)]
    spread = weight.new_zeros(*weight.shape[:2], *map(operator.add, ends, spare))
    depth, height, width = map(slice, (0, 0, 0), ends, steps)
    spread[..., depth, height, width] = weight
    return spread


@pattern(aten.conv3d.default)
def _dense_conv3d(node: Node, scheme: Scheme) -> Call | None:
    """Rewrite a depthwise or dilated 3D conv, which HTP lacks, as a plain one with zeros in its weight."""
    x, weight, bias, stride, padding, dilation, groups = arguments(node).values()
    merged = groups if value(weight).shape[1] == 1 else 1
    if not is_constant(weight) or max(merged, *dilation) == 1:
        return None
    dense = _dense(stored(weight), merged, dilation)
    return Call(aten.conv3d.default, x, dense, bias, stride, padding, [1, 1, 1], groups // merged)


@pattern(aten.conv1d.default, aten.conv2d.default)
def _dense_on_few_channels(node: Node, scheme: Scheme) -> Call | None:
    """Rewrite a small strided depthwise conv as an ungrouped one with zeros in its weight.

    At 8 bits, HTP gets such a conv wrong if it has up to four channels and its kernel is within 2x2.
    """
    x, weight, bias, stride, padding, dilation, groups = arguments(node).values()
    _, width, *kernel = value(weight).shape
    is_wrong = scheme.activation_bits == 8 and 1 < groups <= 4 and width == 1 and max(stride) > 1 and max(kernel) <= 2
    if not is_wrong or not is_constant(weight):
        return None
    spread = _dense(stored(weight).reshape(-1, 1, *[1] * (3 - len(kernel)), *kernel), groups, [1])
    return Call(node.target, x, spread.reshape(-1, groups, *kernel), bias, stride, padding, dilation, 1)  # type: ignore[arg-type]


@pattern(aten.conv1d.default, aten.conv2d.default)
def _stride_apart_from_dilation(node: Node, scheme: Scheme) -> Call | None:
    """Rewrite a depthwise conv that has both a stride and dilation as an unstrided conv and a strided slice.

    HTP takes both together only on integers, and only with one stride for height and width.
    """
    x, weight, bias, stride, padding, dilation, groups = arguments(node).values()
    op, (_, width, *kernel) = node.target, value(weight).shape
    steps = per_axis(stride, len(kernel))
    is_taken = scheme.activation_bits is not None and len(kernel) == 2 and len(set(steps)) == 1
    if is_taken or width > 1 or min(groups, max(steps), max(dilation)) == 1:
        return None

    def thinned(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        whole = op(x, weight, bias, [1] * len(steps), padding, dilation, groups)  # type: ignore[operator]
        return whole[(..., *(slice(None, None, step) for step in steps))]

    return Call(thinned, x, weight, bias)


def _misread_rows(node: Node, bits: int | None) -> tuple[int, int] | None:
    """Return the axis and the row width of a lookup that HTP would get wrong, or `None` if the lookup is safe.

    At 16 bits, with many indices and rows of 4, 8 or 16 values, a lookup gets a table's last row wrong. Along an inner
    axis there are several tables, and it gets all but the first wrong.
    """
    named = arguments(node)
    table, *rest = named.values()
    if bits != 16 or not is_float(table) or not value(table).dim():
        return None
    dim = named.get("dim", 0) % value(table).dim()
    row, count = math.prod(value(table).shape[dim + 1 :]), value(named.get("index") or rest[0]).numel()
    is_safe = not isinstance(row, int) or row not in (4, 8, 16) or (isinstance(count, int) and count < 32)
    return None if is_safe else (dim, row)


def needs_spare_row(lookup: Node, bits: int) -> bool:
    """Tell whether the table of `lookup` needs an extra last row, since HTP would misread the last one.

    A constant table gets that row only when it is converted, so that training sees the model's own parameter.
    """
    return lookup.target in _LOOKUPS and _misread_rows(lookup, bits) is not None


@pattern(*_LOOKUPS)
def _lookup_with_a_spare_row(node: Node, scheme: Scheme) -> Call | None:
    op, (table, *rest) = node.target, arguments(node).values()
    if (misread := _misread_rows(node, scheme.activation_bits)) is None:
        return None
    dim, row = misread
    if not dim and (is_constant(table) or (origin(table) == origin(node) and table.target is aten.cat.default)):
        return None

    def with_a_spare(table: Tensor, *rest: Any) -> Tensor:
        return op(torch.cat([table, table[:1]]), *rest)  # type: ignore[operator]

    def in_one_table(x: Tensor, _: int, index: Tensor) -> Tensor:
        rows = x.reshape(-1, row)
        starts = torch.arange(0, rows.shape[0], x.shape[dim], dtype=index.dtype, device=x.device)
        picked = with_a_spare(rows, 0, (starts[:, None] + index).flatten())
        return picked.reshape(*x.shape[:dim], -1, *x.shape[dim + 1 :])

    return Call(in_one_table if dim else with_a_spare, table, *rest)


def _has_scales_per_row(lookup: Node, scheme: Scheme) -> bool:
    return scheme.activation_bits == 16 and (scheme.weight_bits or 16) < 16 and is_constant(lookup.args[0])


@replaces(
    aten.embedding.default,
    when=lambda node, scheme: _has_scales_per_row(node, scheme) and not table.looks_up_one_list(node),
)
def _lookup_of_one_list(rows: Tensor, ids: Tensor, *settings: Any) -> Tensor:
    return aten.embedding.default(rows, ids.flatten(), *settings).reshape(*ids.shape, -1)


@pattern(aten.conv_transpose3d.input)
def _plain_transposed_conv3d(node: Node, scheme: Scheme) -> Call | None:
    """Rewrite a 3D transposed conv as one without groups, dilation or padding, and crop its result.

    With groups or padding, this op compiles but is wrong.
    """
    x, weight, bias, stride, padding, spare, groups, dilation = arguments(node).values()
    if not is_constant(weight) or (max(groups, *dilation) == 1 and not any((*padding, *spare))):
        return None

    def cropped(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        whole = torch.conv_transpose3d(x, weight, bias, stride)
        depth, height, width = (slice(side, -side or None) for side in per_axis(padding, 3))
        return whole[..., depth, height, width]

    return Call(cropped, x, _dense(stored(weight), groups, dilation, per_axis(spare, 3)), bias)


def _between_transpose_and_rank_5(node: Node, scheme: Scheme) -> bool:
    """Tell whether a linear layer reads a transpose and gives a result of rank 5 or more, perhaps through reshapes.

    Such a layer compiles but is wrong. As a conv it is right.
    """
    source = node.all_input_nodes[0]
    source = source.all_input_nodes[0] if source.target in cleanup.RESHAPES else source
    reshaped = [node, *(reader for reader in node.users if reader.target in cleanup.RESHAPES)]
    return source.target in movement.PERMUTES and any(value(result).dim() > 4 for result in reshaped)


def _has_several_planes(node: Node, scheme: Scheme) -> bool:
    planes = math.prod(value(node).shape[:-2])
    return (
        scheme.activation_bits == 8
        and len(arguments(node)["normalized_shape"]) == 1
        and not (isinstance(planes, int) and planes == 1)
    )


@replaces(aten.rms_norm.default, when=_has_several_planes)
def _rms_norm_on_one_plane(x: Tensor, *settings: Any) -> Tensor:
    """Run an RMS norm with all its rows in one plane.

    At 8 bits this op otherwise compiles, but gives zeros beyond the eighth entry of the first of three axes.
    """
    return torch.rms_norm(x.reshape(1, -1, x.shape[-1]), *settings).reshape(x.shape)


@replaces(aten.log_softmax.int, aten._log_softmax.default, when=lambda _, scheme: scheme.activation_bits is None)
def _log_softmax_without_underflow(x: Tensor, dim: int, option: Any) -> Tensor:
    """Compute a float16 log-softmax from shifted scores.

    HTP's op takes the logarithm of a softmax, which in float16 is zero far below the largest score.
    """
    if option or not x.dim():
        return NotImplemented
    shifted = x - x.amax(dim, True)
    return shifted - shifted.clamp(min=_LEAST_EXPONENT).exp().sum(dim, True).log()


def _may_have_16_rows(node: Node, scheme: Scheme) -> bool:
    pairs = zip(reversed([1, 1, *value(node).shape][:-1]), itertools.chain([16], itertools.repeat(1)), strict=False)
    return scheme.activation_bits == 16 and all(not isinstance(size, int) or size == wrong for size, wrong in pairs)


@replaces(aten.tanh.default, when=_may_have_16_rows)
def _tanh_on_one_row(x: Tensor) -> Tensor:
    """Flatten around a 16-bit tanh on one matrix of 16 rows. Behind a linear layer or a matmul, it mixes them up."""
    return x.flatten().tanh().reshape(x.shape)


def _max_rank(node: Node, scheme: Scheme) -> int:
    if node.target is aten.expand.default:
        return table.MAX_RANK - 1  # at rank 5 it compiles, but can be wrong behind a linear layer
    rows = table.TABLE.rows(rules.BACKEND_OPS.get(node.target, ""))
    return min((row.ports["input"].max_rank or table.MAX_RANK for row in rows), default=table.MAX_RANK)


def for_version(version: int) -> tuple[Rewrite, ...]:
    """Return the rewrites for one version of HTP."""

    def takes_blocks(node: Node, scheme: Scheme) -> bool:
        """Tell whether a layer can have its weights in blocks, and so should become a 2D conv.

        The compiler sometimes gets a blockwise linear layer wrong, but never the same layer as a conv.
        """
        if scheme.granularity is not Granularity.BLOCK or version < table.BLOCKS_SINCE:
            return False
        _, width, *kernel = value(arguments(node)["weight"]).shape
        return kernel in ([], [1]) and any(width % size == 0 for size in table.BLOCK_SIZES)

    return (
        *(_prelu_on_rows, _smallest_as_largest, _one_result_each, _dense_conv3d, _plain_transposed_conv3d),
        *(_dense_on_few_channels, _stride_apart_from_dilation, _lookup_with_a_spare_row, _lookup_of_one_list),
        *layouts.REWRITES,
        *division.REWRITES,
        *labels.REWRITES,
        *integers.REWRITES,
        _log_softmax_without_underflow,
        *reductions.REWRITES,
        *(_rms_norm_on_one_plane, _tanh_on_one_row),
        *elementwise.REWRITES,
        *layers.REWRITES,
        *movement.REWRITES,
        *indexing.REWRITES,
        *pooling.REWRITES,
        *clamps.REWRITES,
        *pads.REWRITES,
        pattern(*pooling.AVERAGE)(pooling.average_pool(_pools_correctly)),
        replaces(aten.linear.default, when=takes_blocks)(layers.linear_as_conv),
        replaces(aten.linear.default, when=_between_transpose_and_rank_5)(layers.linear_as_conv),
        replaces(aten.conv1d.default, when=takes_blocks)(layers.conv1d_as_conv2d),
        within_rank(_max_rank),
    )
