"""Which ATen operators HTP runs, as which QNN op, and in which shape. Rewrites reduce all others to these."""

from collections.abc import Callable

from torch.fx import Node

from opquant.backend import is_dequantize, read_encoding
from opquant.rules import (
    Demand,
    binary,
    by_name,
    concatenation,
    embedding,
    fixed_output,
    input_only,
    matmul,
    norm,
    padding,
    shared,
    unary,
    weighted,
)
from opquant.validators import Granularity


def _lookup(node: Node) -> Demand:
    """Annotate a lookup, with its table as a weight if that already has a scale per row.

    Only a converted graph shows which of the two forms a table has. Until then, the scheme decides.
    """
    table = node.all_input_nodes[0]
    is_by_row = is_dequantize(table) and read_encoding(table).format.granularity is Granularity.CHANNEL
    return embedding(node).with_table_as_weight() if is_by_row else embedding(node)


_RULES: dict[str, tuple[Callable[[Node], Demand], str]] = {
    "Conv2d": (weighted, "conv1d.default conv2d.default"),
    "Conv3d": (weighted, "conv3d.default"),
    "TransposeConv2d": (weighted, "conv_transpose1d.default conv_transpose2d.input"),
    "TransposeConv3d": (weighted, "conv_transpose3d.input"),
    "FullyConnected": (weighted, "linear.default"),
    "MatMul": (matmul, "matmul.default"),
    "LayerNorm": (norm, "layer_norm.default"),
    "RmsNorm": (norm, "rms_norm.default"),
    "GroupNorm": (norm, "group_norm.default"),
    "ElementWiseAdd": (binary, "add.Tensor"),
    "ElementWiseSubtract": (binary, "sub.Tensor"),
    "ElementWiseMultiply": (binary, "mul.Tensor"),
    "ElementWiseDivide": (binary, "div.Tensor"),
    "ElementWisePower": (binary, "pow.Tensor_Tensor"),
    "ElementWiseMaximum": (binary, "maximum.default"),
    "ElementWiseMinimum": (binary, "minimum.default"),
    "ElementWiseSelect": (binary, "where.self"),
    "Prelu": (binary, "prelu.default"),
    "GridSample": (binary, "grid_sampler.default grid_sampler_2d.default"),
    "ElementWiseEqual": (input_only, "eq.Tensor"),
    "ElementWiseNotEqual": (input_only, "ne.Tensor"),
    "ElementWiseLess": (input_only, "lt.Tensor"),
    "ElementWiseLessEqual": (input_only, "le.Tensor"),
    "ElementWiseGreater": (input_only, "gt.Tensor"),
    "ElementWiseGreaterEqual": (input_only, "ge.Tensor"),
    "ElementWiseAnd": (input_only, "__and__.Tensor bitwise_and.Tensor logical_and.default"),
    "ElementWiseOr": (input_only, "__or__.Tensor bitwise_or.Tensor"),
    "ElementWiseXor": (input_only, "__xor__.Tensor bitwise_xor.Tensor"),
    "ElementWiseNot": (input_only, "logical_not.default"),
    "Argmax": (input_only, "argmax.default"),
    "Argmin": (input_only, "argmin.default"),
    "Relu": (unary, "relu.default"),
    "ReluMinMax": (unary, "clamp.default hardtanh.default"),
    "Elu": (unary, "elu.default"),
    "Gelu": (unary, "gelu.default"),
    "HardSwish": (unary, "hardswish.default"),
    "Sigmoid": (fixed_output(0, 1), "sigmoid.default"),
    "HardSigmoid": (fixed_output(0, 1), "hardsigmoid.default"),
    "Tanh": (unary, "tanh.default"),
    "Softmax": (unary, "softmax.int _softmax.default _safe_softmax.default"),
    "LogSoftmax": (unary, "log_softmax.int _log_softmax.default"),
    "ElementWiseAbs": (unary, "abs.default"),
    "ElementWiseNeg": (unary, "neg.default"),
    "ElementWiseSign": (unary, "sign.default"),
    "ElementWiseCeil": (unary, "ceil.default"),
    "ElementWiseFloor": (unary, "floor.default"),
    "ElementWiseRound": (unary, "round.default"),
    "ElementWiseExp": (unary, "exp.default"),
    "ElementWiseLog": (unary, "log.default"),
    "ElementWiseSquareRoot": (unary, "sqrt.default"),
    "ElementWiseRsqrt": (unary, "rsqrt.default"),
    "ElementWiseSin": (unary, "sin.default"),
    "ElementWiseCos": (unary, "cos.default"),
    "ElementWiseAsin": (unary, "asin.default"),
    "ElementWiseAtan": (unary, "atan.default"),
    "Cast": (unary, "to.dtype"),
    "ReduceSum": (unary, "sum.dim_IntList"),
    "ReduceMean": (unary, "mean.dim"),
    "ReduceMax": (shared, "amax.default"),
    "ReduceMin": (shared, "amin.default"),
    "CumulativeSum": (unary, "cumsum.default"),
    "TopK": (shared, "topk.default sort.default"),
    "PoolAvg2d": (unary, "avg_pool2d.default adaptive_avg_pool2d.default"),
    "PoolMax2d": (shared, "max_pool2d.default"),
    "ResizeNearestNeighbor": (shared, "upsample_nearest2d.vec"),
    "ResizeBilinear": (unary, "upsample_bilinear2d.vec"),
    "Resize": (unary, "upsample_bicubic2d.vec"),
    "Reshape": (
        shared,
        "reshape.default flatten.using_ints unflatten.int unsqueeze.default squeeze.default squeeze.dim squeeze.dims",
    ),
    "Transpose": (shared, "permute.default transpose.int"),
    "StridedSlice": (shared, "slice.Tensor select.int flip.default"),
    "Tile": (shared, "expand.default repeat.default"),
    "DepthToSpace": (shared, "pixel_shuffle.default"),
    "SpaceToDepth": (shared, "pixel_unshuffle.default"),
    "Pad": (padding, "constant_pad_nd.default"),
    "Concat": (concatenation, "cat.default"),
    "Gather": (_lookup, "embedding.default index_select.default"),
    "GatherElements": (shared, "gather.default"),
    "ScatterNd": (padding, "index_put.default"),
    "ScatterElements": (shared, "scatter.src"),
    "RandomUniformLike": (unary, "rand.default"),
    "RandomNormalLike": (unary, "randn.default"),
    # Lowering fixes the sizes, and then these become constants.
    "Constant": (unary, "arange.default arange.start arange.start_step scalar_tensor.default"),
}
RULES = by_name(_RULES)
BACKEND_OPS: dict[object, str] = {op: rule.backend_op for rule in RULES for op in rule.aten_ops}
_MOVING = ("Reshape", "Transpose", "StridedSlice", "Tile", "DepthToSpace", "SpaceToDepth", "Pad", "Gather")
MOVES = {op for op, name in BACKEND_OPS.items() if name in _MOVING}  # these only move their first operand's values
