"""The last step of converting for HTP: edits that need the encodings."""

import torch
from torch.fx import GraphModule, Node
from torch.nn import functional

from opquant.backend import (
    arguments,
    is_constant,
    is_dequantize,
    per_axis,
    quantized_constant,
    read_encoding,
    stored,
    tidy,
    value,
)
from opquant.targets.htp import divisors

aten = torch.ops.aten

_MOST_SCALED_CHANNELS = 256


def finish(module: GraphModule) -> None:
    divisors.raise_epsilons(module)
    if convs := list(filter(_crashes_the_compiler, module.graph.nodes)):
        for conv in convs:
            _widen_kernel(module, conv)
        tidy(module)


def _crashes_the_compiler(node: Node) -> bool:
    """Tell whether `node` is a wide depthwise 1x1 conv at 16a8w, as a batch norm by itself becomes."""
    if node.target not in (aten.conv1d.default, aten.conv2d.default):
        return False
    x, weight, _, stride, *_, groups = arguments(node).values()
    if groups <= _MOST_SCALED_CHANNELS or max(per_axis(stride, 2)) > 1:
        return False
    if not (is_dequantize(x) and is_dequantize(weight) and is_constant(codes := weight.args[0])):
        return False
    return stored(codes).numel() == groups and [read_encoding(own).format.bits for own in (x, weight)] == [16, 8]


def _widen_kernel(module: GraphModule, conv: Node) -> None:
    """Put a zero on each side of the kernel's one weight, which changes no value."""
    x, weight, bias, stride, padding, _, groups = arguments(conv).values()
    *rows, columns = per_axis(padding, axes := value(weight).dim() - 2)
    codes = functional.pad(stored(weight.args[0]), (1, 1))
    with module.graph.inserting_before(conv):
        wide = quantized_constant(module, weight, codes, read_encoding(weight))
    wide.meta["val"] = value(weight).new_empty(codes.shape)
    conv.args, conv.kwargs = (x, wide, bias, stride, [*rows, columns + 1], [1] * axes, groups), {}
