"""The traits of ATen operators: what each does, whichever backend runs it. All passes and algorithms use them."""

import enum
import operator
from typing import Any

import torch
from torch.fx import Node


class Trait(enum.Flag):
    """A kind of computation that an ATen operator does. `has` tests a node for one, or for a union of them."""

    RESHAPE = enum.auto()  # keeps all values in their order
    PERMUTE = enum.auto()
    REARRANGE = enum.auto()  # slices, joins or repeats, in a way that the shapes alone decide
    PICK = enum.auto()  # any other op whose results hold only values of its operands, or a padding value
    CAST = enum.auto()
    LINEAR = enum.auto()
    CONV = enum.auto()
    TRANSPOSED_CONV = enum.auto()
    PRODUCT = enum.auto()  # any other sum of products
    ATTENTION = enum.auto()
    NORM = enum.auto()  # over the last axes
    SOFTMAX = enum.auto()
    LOG_SOFTMAX = enum.auto()
    CLAMP = enum.auto()
    ROUNDING = enum.auto()  # gives whole numbers
    PERIODIC = enum.auto()
    HOMOGENEOUS = enum.auto()  # elementwise, and commutes with a positive factor
    SPATIAL = enum.auto()  # works on each channel's map alone, and commutes with a positive factor
    REDUCTION = enum.auto()  # commutes with a positive factor
    IGNORES_LOW = enum.auto()  # how far a value lies below the others makes no difference
    IGNORES_HIGH = enum.auto()

    MOVE = RESHAPE | PERMUTE | REARRANGE
    LAYER = LINEAR | CONV | TRANSPOSED_CONV


_SATURATING = "sigmoid tanh hardsigmoid hardtanh relu6 eq ne lt le gt ge isinf isfinite"

# A name without an overload stands for all of them.
_TABLE = {
    Trait.RESHAPE: "reshape.default flatten.using_ints unflatten.int unsqueeze.default squeeze.default squeeze.dim "
    "squeeze.dims",
    Trait.PERMUTE: "permute.default transpose.int",
    Trait.REARRANGE: "slice.Tensor select.int flip.default expand.default repeat.default cat.default "
    "upsample_nearest2d.vec pixel_shuffle.default pixel_unshuffle.default",
    Trait.PICK: "index index_select gather embedding index_put index_copy scatter.src slice_scatter select_scatter "
    "split split_with_sizes chunk unbind stack narrow t mT numpy_T movedim expand_as reshape_as view_as "
    "repeat_interleave.self_int roll triu tril constant_pad_nd pad clone copy",
    Trait.CAST: "to.dtype to.device to.dtype_layout to.other _to_copy.default type_as.default",
    Trait.LINEAR: "linear.default",
    Trait.CONV: "conv1d.default conv2d.default conv3d.default",
    Trait.TRANSPOSED_CONV: "conv_transpose1d.default conv_transpose2d.input conv_transpose3d.input",
    Trait.PRODUCT: "matmul mm bmm addmm baddbmm addbmm mv einsum tensordot bilinear _grouped_mm convolution "
    "conv1d.padding conv2d.padding conv3d.padding lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell "
    "rnn_relu_cell",
    Trait.ATTENTION: "scaled_dot_product_attention.default",
    Trait.NORM: "layer_norm.default rms_norm.default",
    Trait.SOFTMAX: "softmax.int _softmax.default _safe_softmax.default",
    Trait.LOG_SOFTMAX: "log_softmax.int _log_softmax.default",
    Trait.CLAMP: "relu.default relu_.default hardtanh.default hardtanh_.default clamp.default",
    Trait.ROUNDING: "floor ceil round.default trunc sign floor_divide div.Tensor_mode",
    Trait.PERIODIC: "sin cos",
    Trait.HOMOGENEOUS: "relu.default prelu.default leaky_relu.default neg.default",
    Trait.SPATIAL: "avg_pool2d.default adaptive_avg_pool2d.default max_pool2d.default upsample_bilinear2d.vec "
    "upsample_bicubic2d.vec",
    Trait.REDUCTION: "mean.dim sum.dim_IntList amax.default amin.default",
    Trait.IGNORES_LOW: f"{_SATURATING} softmax _softmax _safe_softmax log_softmax _log_softmax logsumexp exp relu "
    "amax max maximum argmax topk sort max_pool1d max_pool2d max_pool3d",
    Trait.IGNORES_HIGH: f"{_SATURATING} amin min minimum argmin",
}


def _by_op() -> dict[object, Trait]:
    traits: dict[object, Trait] = {}
    for trait, names in _TABLE.items():
        for name in names.split():
            named = operator.attrgetter(name)(torch.ops.aten)
            for op in [named] if "." in name else [getattr(named, overload) for overload in named.overloads()]:
                traits[op] = traits.get(op, Trait(0)) | trait
    return traits


_TRAITS = _by_op()


def has(node: Node, traits: Trait) -> bool:
    """Tell whether the operator of `node` has one of `traits`."""
    return node.target in _TRAITS and bool(_TRAITS[node.target] & traits)


def ops(traits: Trait) -> tuple[Any, ...]:
    """Return the operators that have one of `traits`."""
    return tuple(op for op, op_traits in _TRAITS.items() if op_traits & traits)


def passes_values(node: Node) -> bool:
    """Tell whether the results of `node` hold only values of its operands, or a padding value."""
    return node.target is operator.getitem or has(node, Trait.MOVE | Trait.PICK)


def is_pointwise(node: Node) -> bool:
    """Tell whether the operator of `node` works on each element alone."""
    return torch.Tag.pointwise in getattr(node.target, "tags", ())
