"""Products with weights, attention and recurrent layers."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from opquant.core import graph as fx
from opquant.core.schemes import Scheme
from opquant.core.torch_private import decomposition_table
from opquant.rewrites.engine import pattern, replaces
from opquant.rewrites.splice import Call

__all__ = ["REWRITES", "conv1d_as_conv2d", "has_static_length", "linear_as_conv"]

aten = torch.ops.aten

RECURRENT = (aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)
_CONVS = {1: aten.conv1d.default, 2: aten.conv2d.default, 3: aten.conv3d.default}
_TRANSPOSED = {1: aten.conv_transpose1d.default, 2: aten.conv_transpose2d.input, 3: aten.conv_transpose3d.input}


def _is_matrix(operand: object) -> bool:
    return fx.is_constant(operand) and fx.is_float(operand) and fx.value(operand).dim() == 2


@replaces(aten.matmul.default, aten.mm.default, when=lambda node, _: _is_matrix(node.args[1]))
def product_with_constant(x: Tensor, matrix: Tensor) -> Tensor:
    """Rewrite a product with a constant matrix as `linear`, so that the matrix is quantized as a weight."""
    return functional.linear(x, matrix.T)


@pattern(aten.addmm.default)
def addmm(node: Node, scheme: Scheme) -> Call:
    """Rewrite `addmm` as a linear layer if its weight and bias are constants, or else as a matmul and a sum."""
    addend, first, second, beta, alpha = fx.arguments(node).values()
    if _is_matrix(second) and fx.is_constant(addend) and fx.value(addend).shape == fx.value(second).shape[1:]:
        return Call(lambda b, x, w: functional.linear(x, w.T * alpha, b * beta), addend, first, second)
    return Call(lambda b, x, w: (x @ w) * alpha + b * beta if beta else (x @ w) * alpha, addend, first, second)


@replaces(aten.bmm.default, aten.mm.default)
def one_matmul(a: Tensor, b: Tensor) -> Tensor:
    """Rewrite `mm` and `bmm` as `matmul`."""
    return a @ b


@replaces(
    aten.matmul.default,
    when=lambda node, _: len({fx.value(x).dim() for x in node.args} - {0}) > 1 or fx.value(node).dim() == 0,
)
def matmul_of_equal_ranks(a: Tensor, b: Tensor) -> Tensor:
    shape = aten.matmul.default(a, b).shape
    a, b = a if a.dim() > 1 else a[None], b if b.dim() > 1 else b[:, None]
    rank = max(a.dim(), b.dim())
    return (a[(None,) * (rank - a.dim())] @ b[(None,) * (rank - b.dim())]).reshape(shape)


@replaces(aten.matmul.default, when=lambda node, _: node.args[0] is node.args[1])
def matmul_of_distinct_nodes(a: Tensor, b: Tensor) -> Tensor:
    """Rewrite `x @ x` so that each operand is a node of its own.

    An encoding belongs to the edge between two nodes, and the two operands may need different encodings.
    """
    rows = (-1, *a.shape[-2:]) if a.dim() != 3 else (1, *a.shape)
    return (a.reshape(rows) @ b.reshape(rows)).reshape(a.shape)


@pattern(aten.linear.default)
def plain_linear(node: Node, scheme: Scheme) -> Call | None:
    """Give a linear layer a constant bias or none, and an input of rank 2 or more.

    A layer whose weight is not a constant matrix becomes a matmul.
    """
    x, weight, bias = fx.arguments(node).values()
    if not _is_matrix(weight):
        return Call(lambda x, w, b: x @ w.t() if b is None else x @ w.t() + b, x, weight, bias)
    if bias is not None and not (fx.is_constant(bias) and fx.value(bias).shape == fx.value(weight).shape[:1]):
        return Call(lambda x, w, b: functional.linear(x, w) + b, x, weight, bias)
    if fx.value(x).dim() == 1:
        return Call(lambda x, w, b: functional.linear(x[None], w, b).squeeze(0), x, weight, bias)
    return Call(aten.linear.default, x, weight) if bias is None and len(node.args) > 2 else None


def linear_as_conv(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute a linear layer as a 1x1 conv."""
    return conv_over_rows(x, weight[..., None, None], bias)


def conv_over_rows(x: Tensor, kernel: Tensor, bias: Tensor | None, groups: int = 1) -> Tensor:
    """Apply a conv with a 1x1 `kernel` to the last axis of `x`.

    The transposes cancel against those of a backend that keeps channels last.
    """
    image = x.reshape(1, 1, -1, x.shape[-1]).permute(0, 3, 1, 2)
    return torch.conv2d(image, kernel, bias, groups=groups).permute(0, 2, 3, 1).reshape(*x.shape[:-1], len(kernel))


def conv1d_as_conv2d(
    x: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> Tensor:
    """Compute a 1D conv as a 2D conv on an image of height 1."""
    settings = ([1, *stride], [0, *padding], [1, *dilation], groups)
    return torch.conv2d(x.unsqueeze(2), weight.unsqueeze(2), bias, *settings).squeeze(2)


@replaces(aten.conv1d.padding, aten.conv2d.padding, aten.conv3d.padding)
def named_padding(
    x: Tensor, weight: Tensor, bias: Any, stride: Any, padding: str, dilation: Any, groups: int
) -> Tensor:
    """Rewrite a conv whose padding is "same" or "valid" as one whose padding is given in numbers."""
    rank = weight.dim() - 2
    reach = [
        spacing * (size - 1) if padding == "same" else 0
        for spacing, size in zip(dilation * rank, weight.shape[2:], strict=False)
    ]
    if any(total % 2 for total in reach):
        x = aten.constant_pad_nd.default(x, [side for total in reversed(reach) for side in (0, total % 2)])
    return _CONVS[rank](x, weight, bias, stride, [total // 2 for total in reach], dilation, groups)


@replaces(aten.convolution.default)
def named_conv(x: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, *rest: Any) -> Tensor:
    """Rewrite the general `aten.convolution` as the conv or transposed conv of its rank, such as `conv2d`."""
    transposed, output_padding, groups = rest
    if transposed:
        return _TRANSPOSED[weight.dim() - 2](x, weight, bias, stride, padding, output_padding, groups, dilation)
    return _CONVS[weight.dim() - 2](x, weight, bias, stride, padding, dilation, groups)


@pattern(*_CONVS.values(), *_TRANSPOSED.values())
def plain_conv(node: Node, scheme: Scheme) -> Call | None:
    """Rewrite a conv so that it has a batch axis, and a constant bias or none."""
    x, weight, bias, *settings = fx.arguments(node).values()
    op: Any = node.target
    if fx.value(x).dim() < fx.value(weight).dim():
        return Call(lambda x, w, b: op(x[None], w, b, *settings).squeeze(0), x, weight, bias)
    if bias is not None and not fx.is_constant(bias):
        shape = [-1] + [1] * (fx.value(weight).dim() - 2)
        return Call(lambda x, w, b: op(x, w, None, *settings) + b.reshape(shape), x, weight, bias)
    return None


@replaces(aten.scaled_dot_product_attention.default)
def attention(query: Tensor, key: Tensor, values: Tensor, mask: Tensor | None, *settings: Any) -> Tensor:
    """Compute scaled dot-product attention as two matmuls and a softmax."""
    dropout, causal, scale, grouped = settings
    if grouped:
        key, values = (_repeat_heads(x, query.shape[-3]) for x in (key, values))
    scores = query @ key.transpose(-1, -2) * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    if causal:
        rows, columns = (torch.arange(size, device=query.device) for size in scores.shape[-2:])
        mask = columns[None] <= rows[:, None]
    if mask is not None:
        scores = torch.where(mask, scores, torch.finfo(scores.dtype).min) if mask.dtype == torch.bool else scores + mask
    weights = aten._safe_softmax.default(scores, -1)
    return (torch.dropout(weights, dropout, True) if dropout else weights) @ values


def _repeat_heads(x: Tensor, heads: int) -> Tensor:
    return x.unsqueeze(-3).expand(*x.shape[:-2], heads // x.shape[-3], *x.shape[-2:]).flatten(-4, -3)


@pattern(aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)
def recurrent(node: Node, scheme: Scheme) -> Call | None:
    """Unroll a GRU or a plain RNN over a sequence of fixed length."""
    op: Any = node.target
    named, unrolled = fx.arguments(node), decomposition_table[op]
    if not has_static_length(node):
        return None
    if named["train"] and named["dropout"] and named["num_layers"] > 1:
        return Call(_with_dropout, unrolled, *named.values())
    return Call(unrolled, *node.args)


def _with_dropout(unrolled: Any, x: Tensor, state: Tensor, parameters: list[Tensor], *settings: Any) -> list[Tensor]:
    """Unroll a recurrent op one layer at a time, since torch's decomposition loses the dropout between layers."""
    has_bias, layers, dropout, _, *layout = settings
    per_layer, finals = len(parameters) // layers, []
    for layer, hidden in enumerate(state.chunk(layers)):
        weights = parameters[layer * per_layer : (layer + 1) * per_layer]
        x, final = unrolled(
            torch.dropout(x, dropout, True) if layer else x, hidden, weights, has_bias, 1, 0, False, *layout
        )
        finals.append(final)
    return [x, torch.cat(finals)]


def has_static_length(node: Node) -> bool:
    """Tell whether the sequence of a recurrent op has a fixed length, so that it can be unrolled."""
    named = fx.arguments(node)
    return isinstance(fx.value(named["input"]).shape[named["batch_first"]], int)


@replaces(aten.lstm.input, when=lambda node, _: has_static_length(node))
def lstm(x: Tensor, state: list[Tensor], parameters: list[Tensor], has_bias: bool, *settings: Any) -> list[Tensor]:
    """Unroll an LSTM over its time steps. torch's own decomposition would pick a fused kernel on the CPU."""
    layers, dropout, train, bidirectional, batch_first = settings
    directions = 1 + bidirectional
    per_cell = len(parameters) // (layers * directions)
    x = x.transpose(0, 1) if batch_first else x
    finals = []
    for layer in range(layers):
        sequences = []
        x = torch.dropout(x, dropout, True) if layer and train and dropout else x
        for backwards in range(directions):
            index = layer * directions + backwards
            weights = parameters[index * per_cell : (index + 1) * per_cell]
            projection = weights[-1] if per_cell % 2 else None
            # In training both biases stay parameters, under their own names.
            biases = (None, None) if not has_bias else weights[2:4] if train else (weights[2] + weights[3], None)
            inputs = functional.linear(x, weights[0], biases[0])
            hidden, cell, outputs = state[0][index], state[1][index], {}
            for step in range(len(x))[:: -1 if backwards else 1]:
                gates = inputs[step] + functional.linear(hidden, weights[1], biases[1])
                enter, forget, update, leave = gates.chunk(4, -1)
                cell = forget.sigmoid() * cell + enter.sigmoid() * update.tanh()
                hidden = leave.sigmoid() * cell.tanh()
                outputs[step] = hidden = hidden if projection is None else functional.linear(hidden, projection)
            sequences.append(torch.stack([outputs[step] for step in sorted(outputs)]))
            finals.append((hidden, cell))
        x = torch.cat(sequences, -1)
    return [x.transpose(0, 1) if batch_first else x, *(torch.stack(part) for part in zip(*finals, strict=True))]


# Whatever multiplies by a weight becomes `linear` or a named conv, with constant weight and bias.
PLAIN_LAYERS = (product_with_constant, addmm, plain_linear, named_padding, named_conv, plain_conv, recurrent, lstm)
REWRITES = (*PLAIN_LAYERS, one_matmul, matmul_of_equal_ranks, matmul_of_distinct_nodes, attention)
