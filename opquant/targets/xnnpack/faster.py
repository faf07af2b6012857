"""The rewrites that make a quantized model faster on XNNPACK, by giving its integer kernels more to do."""

import math

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from opquant.backend import AUTO, Scheme, Trait, arguments, has, is_constant, is_float, per_axis, value
from opquant.rewrites import Call, movement, only_where, pattern, replaces
from opquant.targets.xnnpack import choice

aten = torch.ops.aten

_LANES = 8  # the input channels that an integer conv reads at once, whether or not it has so many
_WORTHWHILE = 0.8  # the share of a conv's work that must be left at most, to pay for rearranging its input


def _moves_floats(node: Node, scheme: Scheme) -> bool:
    return is_float(node.all_input_nodes[0])


@replaces(aten.select.int, when=lambda node, _: is_float(node) and value(node).dim() > 0)
def _select_as_slice(x: Tensor, dim: int, index: int) -> Tensor:
    return (
        aten.slice.Tensor(x, dim, index, index + 1 or None).squeeze(dim) if isinstance(index, int) else NotImplemented
    )


@replaces(aten.silu.default, when=lambda node, scheme: not scheme.dynamic and has(node.all_input_nodes[0], Trait.CONV))
def _silu_on_integers(x: Tensor) -> Tensor:
    """Write the SiLU of a conv as a product. XNNPACK then takes the sigmoid as a table, and multiplies integers."""
    return x * torch.sigmoid(x)


@pattern(aten.conv1d.default)
def _lone_conv_in_2d(node: Node, scheme: Scheme) -> Call | None:
    """Give a second axis to a 1D conv among float ops, since only a 2D conv can have dynamic activations."""
    x, weight, bias, *settings, groups = arguments(node).values()
    if (
        scheme != AUTO
        or groups != 1
        or value(node).dim() != 3
        or _is_shared(weight)
        or node in choice.in_chains(node.graph)
    ):
        return None
    stride, padding, dilation = (
        [plain, *per_axis(setting, 1)] for plain, setting in zip((1, 0, 1), settings, strict=True)
    )

    def conv(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return functional.conv2d(x.unsqueeze(2), weight.unsqueeze(2), bias, stride, padding, dilation).squeeze(2)

    return Call(conv, x, weight, bias)


@pattern(aten.conv2d.default)
def _space_to_depth(node: Node, scheme: Scheme) -> Call | None:
    """Move each stride of a first conv into its channels, where that fills the kernel's lanes.

    A 7x7 conv with a stride of 2 on 3 channels becomes a 4x4 conv on 12, and a patch embedding becomes a 1x1 conv.
    """
    x, weight, bias, *settings, groups = arguments(node).values()
    stride, padding, dilation = (per_axis(setting, 2) for setting in settings)
    if scheme != AUTO or groups != 1 or value(node).dim() != 4 or max(dilation) > 1 or not is_constant(weight):
        return None
    (_, channels, *kernel), sizes = value(weight).shape, value(x).shape[2:]
    if channels > choice.FEW_CHANNELS or _is_shared(weight) or not movement.is_static(*sizes):
        return None
    image_pads, kernel_pads, taps = list[int](), list[int](), 1
    for size, result, length, step, pad in zip(sizes, value(node).shape[2:], kernel, stride, padding, strict=True):
        before = math.ceil(pad / step)  # like `blocks`, in units of the stride
        blocks = math.ceil((before * step - pad + length) / step)
        if size % step or (after := result + blocks - 1 - before - size // step) < 0:
            return None
        image_pads[:0] = before, after
        kernel_pads[:0] = before * step - pad, (blocks - before) * step + pad - length
        taps *= blocks
    if taps * _in_lanes(channels * math.prod(stride)) > _WORTHWHILE * math.prod(kernel) * _in_lanes(channels):
        return None

    def deepened(x: Tensor) -> Tensor:
        rows, columns = (size // step for size, step in zip(x.shape[2:], stride, strict=True))
        cut = x.reshape(-1, channels, rows, stride[0], columns, stride[1])
        return cut.permute(0, 1, 3, 5, 2, 4).reshape(-1, channels * math.prod(stride), rows, columns)

    def conv(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x = functional.pad(deepened(x), image_pads) if any(image_pads) else deepened(x)
        return functional.conv2d(x, deepened(functional.pad(weight, kernel_pads)), bias)

    return Call(conv, x, weight, bias)


def _is_shared(weight: Node) -> bool:
    """Tell whether several ops read a weight, so that each would get a rearranged copy of its own."""
    return sum(len(holder.users) for holder in weight.graph.nodes if holder.target == weight.target) > 1


def _in_lanes(channels: int) -> int:
    return math.ceil(channels / _LANES) * _LANES


_MOVES = (
    movement.roll,
    movement.split_as_slices,
    movement.unbind_as_selects,
    movement.stack_as_cat,
    movement.merged_reshapes,
)

REWRITES = (
    *(only_where(_moves_floats, rewrite) for rewrite in _MOVES),
    *(_select_as_slice, _silu_on_integers, _lone_conv_in_2d, _space_to_depth),
)
