"""The rewrites that XNNPACK needs. Most steer around faults of ExecuTorch's lowering."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from opquant.backend import AUTO, Scheme, arguments, is_constant, is_float, result_index, results, value
from opquant.rewrites import (
    PLAIN_LAYERS,
    Call,
    Rewrite,
    cleanup,
    elementwise,
    movement,
    pattern,
    pooling,
    reductions,
    replaces,
)
from opquant.targets.xnnpack import faster

aten = torch.ops.aten

_CHANNELS_LAST = ("conv", "pool", "upsample", "mean", "amax", "prelu")  # in the names of the ops that need it
_CHANNELS_FIRST = (*cleanup.RESHAPES, aten.linear.default, aten.matmul.default)
_NO_BOUNDS = {"min": torch.finfo(torch.float32).min, "max": torch.finfo(torch.float32).max}


def _for_static_floats(rewrite: Rewrite) -> Rewrite:
    """Restrict `rewrite` to float additions, subtractions and products under a static scheme.

    A scalar operand needs an encoding only where the op is quantized.
    """
    ops = tuple(op for op in rewrite.ops if op.overloadpacket in (aten.add, aten.sub, aten.rsub, aten.mul))
    return Rewrite(
        ops, lambda node, scheme: None if scheme.dynamic or not is_float(node) else rewrite.match(node, scheme)
    )


@pattern(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.unsqueeze.default)
def _squeeze_as_reshape(node: Node, scheme: Scheme) -> Call:
    op: Any = node.target
    return Call(lambda x: x.reshape(op(x, *node.args[1:]).shape), node.args[0])


@replaces(aten.concat.default, aten.concatenate.default)
def _cat_by_another_name(tensors: list[Tensor], dim: int) -> Tensor:
    return torch.cat(tensors, dim)


@replaces(aten.pad.default, when=lambda node, _: arguments(node)["mode"] == "constant")
def _constant_pad(x: Tensor, amounts: list[int], mode: str, fill: float | None) -> Tensor:
    return aten.constant_pad_nd.default(x, amounts, fill or 0.0)


@replaces(aten.prelu.default, when=lambda node, _: value(node).dim() != 4)
def _prelu_on_images(x: Tensor, slopes: Tensor) -> Tensor:
    """Run a PReLU on four axes. The partitioner takes any rank, but lowering then fails on all others."""
    lead = (*x.shape, 1, 1)[:2]
    return torch.prelu(x.reshape(*lead, -1, 1), slopes).reshape(x.shape)


@pattern(aten.max.dim)
def _max_without_indices(node: Node, scheme: Scheme) -> Call | Node | None:
    """Rewrite a `max` whose indices are not read as `amax`.

    The partitioner would take the op, and lowering then fails on most axes.
    """
    is_taken = is_float(node.args[0]) and not any(item.users for item in results(node) if result_index(item))
    return reductions.max_with_index.match(node, scheme) if is_taken else None


@pattern(aten.upsample_bilinear2d.vec)
def _bilinear_by_lookups(node: Node, scheme: Scheme) -> Call | Node | None:
    """Rewrite a bilinear upsampling as lookups unless its sizes determine it.

    XNNPACK knows only the sizes, and a fractional factor may sample elsewhere.
    """
    return pooling.linear_upsampling.match(node, scheme)


def _may_have_channels_last(tensor: Node) -> bool:
    """Tell whether lowering may give `tensor` the channels-last layout.

    Lowering keeps an image in that layout from a conv or a pool up to the next reshape or matrix product.
    """
    pending = [tensor]
    for node in pending:
        is_image = any(is_float(result) and value(result).dim() == 4 for result in results(node))
        if is_image and node.target not in _CHANNELS_FIRST:
            if node.op == "call_function" and any(name in str(node.target) for name in _CHANNELS_LAST):
                return True
            pending += [source for source in node.all_input_nodes if source not in pending]
    return False


@replaces(
    aten.linear.default,
    when=lambda node, scheme: (scheme.dynamic or scheme == AUTO) and _may_have_channels_last(node.all_input_nodes[0]),
)
def _linear_behind_a_reshape(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Put a reshape before a dynamic linear layer whose input may have its channels last.

    Lowering would restore the layout between the dynamic quantization and the layer, and then fail.
    """
    return torch.nn.functional.linear(x.flatten(0, 1), weight, bias).unflatten(0, x.shape[:2])


@pattern(aten.softmax.int, aten._softmax.default, aten._safe_softmax.default)
def _softmax_behind_a_reshape(node: Node, scheme: Scheme) -> Call | None:
    """Put a reshape before a softmax over the width. With the channels last, it would run over the channels."""
    x, dim, option = arguments(node).values()
    op: Any = node.target
    if dim not in (-1, 3) or not _may_have_channels_last(x):
        return None
    return Call(lambda x: op(x.flatten(0, 1), -1, option).unflatten(0, x.shape[:2]), x)


@pattern(aten.avg_pool1d.default, aten.avg_pool2d.default, aten.max_pool1d.default, aten.max_pool2d.default)
def _pool_with_a_batch(node: Node, scheme: Scheme) -> Call | None:
    """Give a pool a batch axis. The partitioner takes a pool without one, and lowering then fails."""
    op: Any = node.target
    if value(node).dim() != (2 if op in (aten.avg_pool1d.default, aten.max_pool1d.default) else 3):
        return None
    return Call(lambda x, *settings: op(x[None], *settings, **node.kwargs).squeeze(0), *node.args)


@pattern(aten.clamp.default, aten.clamp_min.default, aten.clamp_max.default, aten.relu6.default)
def _clamp_as_hardtanh(node: Node, scheme: Scheme) -> Call | None:
    """Rewrite a clamp as a hardtanh. Of the ops that clamp, only hardtanh and ReLU fuse with the op before them."""
    named = {"min": 0, "max": 6} if node.target is aten.relu6.default else arguments(node)
    low, high = (default if named.get(name) is None else named[name] for name, default in _NO_BOUNDS.items())
    if scheme.dynamic or not is_float(node.args[0]) or isinstance(low, Node) or isinstance(high, Node) or low >= high:
        return None
    return Call(aten.hardtanh.default, node.args[0], max(low, _NO_BOUNDS["min"]), min(high, _NO_BOUNDS["max"]))


@pattern(aten.hardtanh.default)
def _both_bounds_spelled_out(node: Node, scheme: Scheme) -> Call | None:
    """Raise a hardtanh's upper bound of 1 to the next double, which in float32 is still 1.

    Export leaves out an upper bound of exactly 1, and lowering needs both bounds or none.
    """
    x, low, high = arguments(node).values()
    return (
        Call(aten.hardtanh.default, x, low, math.nextafter(1, 2)) if high == 1 and low != -1 and is_float(x) else None
    )


@replaces(
    aten.matmul.default,
    when=lambda node, scheme: (
        scheme.dynamic and is_constant(node.args[0]) and value(node.args[0]).dim() == 2 < value(node).dim()
    ),
)
def _weight_times_columns(weight: Tensor, x: Tensor) -> Tensor:
    """Rewrite `weight @ x` as a linear layer on the columns of `x`, so that the weight is quantized."""
    return torch.nn.functional.linear(x.mT, weight).mT


@pattern(aten.conv3d.default)
def _conv_of_whole_patches(node: Node, scheme: Scheme) -> Call | None:
    """Rewrite a 3D conv whose kernel covers its whole input as a linear layer. XNNPACK has no such conv."""
    x, weight, bias, _, pads, _, groups = arguments(node).values()
    sizes = [str(size) for size in value(x).shape[1:]]
    if groups != 1 or any(pads) or sizes != [str(size) for size in value(weight).shape[1:]]:
        return None

    def layer(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return torch.nn.functional.linear(x.flatten(1), weight.flatten(1), bias).reshape(-1, len(weight), 1, 1, 1)

    return Call(layer, x, weight, bias)


@pattern(*movement.PERMUTES)
def _idle_permute(node: Node, scheme: Scheme) -> Node | None:
    order = movement.axis_order(node)
    return node.all_input_nodes[0] if order == sorted(order) else None


REWRITES = (
    _weight_times_columns,
    *PLAIN_LAYERS,
    # As one op with a gain, an RMS norm lets the residual stream be rotated.
    Rewrite((aten.rms_norm.default,), reductions.plain_norm.match),
    *(reductions.spelled_out_rms_norm, reductions.gain_into_norm),
    *map(_for_static_floats, (elementwise.without_alpha, elementwise.uniform_operands)),
    *(_squeeze_as_reshape, _idle_permute, _constant_pad, movement.plain_pad, movement.overwritten),
    *(_prelu_on_images, _max_without_indices, _bilinear_by_lookups, _pool_with_a_batch, _both_bounds_spelled_out),
    *(_cat_by_another_name, _conv_of_whole_patches, *faster.REWRITES),
    *(_linear_behind_a_reshape, _softmax_behind_a_reshape, _clamp_as_hardtanh),
)
