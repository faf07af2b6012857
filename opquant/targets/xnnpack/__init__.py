"""XNNPACK, as ExecuTorch 1.6 reaches it."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch.fx import Node

from opquant.backend import Scheme, Target, arguments, is_tensor, value
from opquant.rules import Registry, binary, by_name, concatenation, embedding, padding, shared, unary, weighted
from opquant.runtimes import FLOAT32_CPU
from opquant.targets.xnnpack import choice, forecast, rewrites, tables
from opquant.targets.xnnpack.conditions import has_no_gaps, is_image_mean, is_plain_elu
from opquant.targets.xnnpack.language import XnnpackLanguage
from opquant.targets.xnnpack.lowering import XnnpackLowering
from opquant.validators import Condition, Format, Granularity, Port, Row, Table

_RUNTIME = "ExecuTorch 1.6 runtime on x86-64"
_USER = "assumed for a user's rule; not confirmed"
_INT8 = Format(8, signed=True)
_DATA = Port(_INT8, max_rank=6)
_GROUP_SIZES = (192, 128, 64, 32)  # the largest that fits, as small groups slow the kernels
_BFLOAT16 = 8  # significant bits of a group's scale

_SCHEMES = (
    choice.STATIC,
    choice.DYNAMIC,
    Scheme("8a4w_dynamic", 8, 4, Granularity.BLOCK, dynamic=True),
    *(Scheme(f"8a4w_dynamic_g{size}", 8, 4, Granularity.BLOCK, size, dynamic=True) for size in (32, 64, 128)),
)
_RULES = by_name(
    {
        "Convolution": (weighted, "conv1d.default conv2d.default"),
        "Deconvolution": (weighted, "conv_transpose1d.default conv_transpose2d.input"),
        "FullyConnected": (weighted, "linear.default"),
        "Add": (binary, "add.Tensor"),
        "Subtract": (binary, "sub.Tensor"),
        "Multiply": (binary, "mul.Tensor"),
        "Clamp": (unary, "relu.default hardtanh.default"),
        "Elu": (unary, "elu.default"),
        "Embedding": (lambda node: embedding(node).with_table_as_weight(), "embedding.default"),
        "MaxPool": (shared, "max_pool2d.default"),
        "GlobalAveragePool": (unary, "adaptive_avg_pool2d.default"),
        "Mean": (unary, "mean.dim"),
        "Concatenate": (concatenation, "cat.default"),
        "Reshape": (shared, "reshape.default flatten.using_ints unflatten.int"),
        "Transpose": (shared, "permute.default transpose.int"),
        "Slice": (shared, "slice.Tensor"),
        # Lowering quantizes a pad with zeros after any quantized op, and the program loads only if the graph does too.
        "Pad": (padding, "constant_pad_nd.default"),
    }
)


def _weight(node: Node) -> torch.Size:
    return value(arguments(node)["weight"]).shape


_UNGROUPED = Condition("groups=1 for these formats", lambda node: arguments(node).get("groups", 1) == 1)
_TWO_AXES = Condition("a 2D kernel for these formats", lambda node: len(_weight(node)) == 4)
_EVEN = Condition("an even number of input channels at 4 bits", lambda node: _weight(node)[1] % 2 == 0)
_TENSORS = Condition(
    "two tensors and alpha=1", lambda node: all(map(is_tensor, node.args[:2])) and arguments(node).get("alpha", 1) == 1
)
_CONDITIONS = {
    **dict.fromkeys(("Add", "Subtract", "Multiply"), (_TENSORS,)),
    "Elu": (Condition("a positive alpha and no other factor", is_plain_elu),),
    "MaxPool": (Condition("a stride no larger than the kernel", has_no_gaps),),
    "GlobalAveragePool": (Condition("a 4D result of 1x1", lambda node: value(node).shape[2:] == (1, 1)),),
    "Mean": (Condition("the last two of four axes, with keepdim", is_image_mean),),
    "Slice": (Condition("a step of 1", lambda node: arguments(node)["step"] == 1),),
    "Pad": (Condition("a fill of 0", lambda node: arguments(node)["value"] == 0),),
}


def _plain(op: str, equal: bool) -> Row:
    return Row(op, {"input": _DATA, "output": _DATA}, _RUNTIME, equal, conditions=_CONDITIONS.get(op, ()))


def _layer(op: str, activation: Format, weight: Format, *conditions: Condition) -> Row:
    # The backend takes a float bias. Under a static input it rounds that to int32 itself.
    scales = Granularity.TENSOR if weight.granularity is Granularity.TENSOR else Granularity.CHANNEL
    bias = None if activation.dynamic else Format(32, True, True, scales, stays_float=True)
    ports = {"input": replace(_DATA, format=activation), "weight": Port(weight), "bias": Port(bias)}
    return Row(op, ports | {"output": Port(None) if activation.dynamic else _DATA}, _RUNTIME, conditions=conditions)


def _rows() -> Iterator[Row]:
    per_channel, per_token = (
        Format(8, True, True, Granularity.CHANNEL),
        Format(8, True, False, Granularity.TOKEN, dynamic=True),
    )
    yield _layer("Convolution", _INT8, per_channel)
    yield _layer("Convolution", replace(_INT8, dynamic=True), per_channel, _UNGROUPED, _TWO_AXES)
    yield _layer("Deconvolution", _INT8, replace(per_channel, axis=1), _UNGROUPED)
    yield _layer("Deconvolution", _INT8, Format(8, True, True))
    yield _layer("FullyConnected", _INT8, per_channel)
    yield _layer("FullyConnected", per_token, per_channel)
    for size in _GROUP_SIZES:
        groups = Format(4, True, True, Granularity.BLOCK, block_size=size, scale_bits=_BFLOAT16)
        yield _layer("FullyConnected", per_token, groups)
    yield _layer("FullyConnected", per_token, replace(per_channel, bits=4), _EVEN)
    yield from (_plain(op, equal=False) for op in ("Add", "Subtract", "Multiply", "GlobalAveragePool", "Mean"))
    yield _plain("Elu", equal=False)
    yield from tables.rows(_RUNTIME)
    for op in ("Clamp", "MaxPool", "Concatenate", "Reshape", "Transpose", "Slice", "Pad"):
        yield _plain(op, equal=True)


def _custom_rows(op: str) -> list[Row]:
    layers = (row for row in _rows() if row.op == "FullyConnected")
    return [replace(row, op=op, source=_USER) for row in (_plain(op, equal=False), *layers)]


def target() -> Target:
    """Return the target for XNNPACK."""
    producers = ("Convolution", "Deconvolution", "FullyConnected", "Add", "Subtract", "Multiply")
    return Target(
        name="xnnpack",
        schemes=_SCHEMES,
        rules=Registry(_RULES),
        table=Table(_rows()),
        custom_rows=_custom_rows,
        fusions=frozenset((producer, "Clamp") for producer in producers),
        marks_fused=False,
        runs_float=True,
        is_portable=forecast.portable_ops,
        choose_schemes=choice.choose,
        floats_gates=True,
        rewrites=rewrites.REWRITES,
        lowering=XnnpackLowering(),
        tolerance=FLOAT32_CPU,
        language=XnnpackLanguage,
    )
