"""Which ATen operators run on LiteRT, as which op, and in which shape. Rewrites reduce all others to these.

Names in capitals are those of LiteRT's builtin operators. The others stand for one of several, or for a few in a row.
"""

from opquant.rules import (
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

# Each of these is one ATen function and one builtin operator with no options.
FUNCTIONS = {
    **{name.upper(): name for name in "abs ceil cos elu exp floor log round rsqrt sign sin sqrt tanh".split()},  # noqa: SIM905
    "LOGISTIC": "sigmoid",
}
COMPARISONS = {
    "EQUAL": "eq",
    "NOT_EQUAL": "ne",
    "LESS": "lt",
    "LESS_EQUAL": "le",
    "GREATER": "gt",
    "GREATER_EQUAL": "ge",
}
# These stay whole until they are lowered, since the accuracy steps must see a norm and the others have no integer form.
SPELLED_OUT = {
    "LayerNorm": (norm, "layer_norm.default"),
    "RmsNorm": (norm, "rms_norm.default"),
    "GroupNorm": (norm, "group_norm.default"),
    "Erf": (unary, "erf.default"),
    "Asin": (unary, "asin.default"),
    "GridSample": (binary, "grid_sampler.default grid_sampler_2d.default"),
    "Bicubic": (unary, "upsample_bicubic2d.vec"),
    # Lowering fixes the sizes. Then these are unrolled, or become constants.
    "Recurrent": (unary, "lstm.input gru.input rnn_tanh.input rnn_relu.input"),
    "Range": (unary, "arange.default arange.start arange.start_step"),
}

RULES = by_name(
    {
        "CONV_2D": (weighted, "conv1d.default conv2d.default"),  # or DEPTHWISE_CONV_2D
        "CONV_3D": (weighted, "conv3d.default"),
        "TRANSPOSE_CONV": (weighted, "conv_transpose1d.default conv_transpose2d.input"),
        "FULLY_CONNECTED": (weighted, "linear.default"),
        "EMBEDDING_LOOKUP": (lambda node: embedding(node).with_table_as_weight(), "embedding.default"),
        "BATCH_MATMUL": (matmul, "matmul.default"),
        "ADD": (binary, "add.Tensor"),
        "SUB": (binary, "sub.Tensor"),
        "MUL": (binary, "mul.Tensor"),
        "DIV": (binary, "div.Tensor"),
        "POW": (binary, "pow.Tensor_Tensor"),
        "MAXIMUM": (binary, "maximum.default"),
        "MINIMUM": (binary, "minimum.default"),
        "FLOOR_DIV": (binary, "floor_divide.default"),
        "FLOOR_MOD": (binary, "remainder.Tensor remainder.Scalar"),
        "SELECT_V2": (binary, "where.self"),
        **{op: (input_only, f"{name}.Tensor") for op, name in COMPARISONS.items()},
        "LOGICAL_AND": (input_only, "bitwise_and.Tensor __and__.Tensor logical_and.default"),
        "LOGICAL_OR": (input_only, "bitwise_or.Tensor __or__.Tensor"),
        "LOGICAL_NOT": (input_only, "logical_not.default"),
        "CAST": (unary, "to.dtype"),
        "Clamp": (unary, "relu.default hardtanh.default clamp.default"),
        **{op: (unary, f"{name}.default") for op, name in FUNCTIONS.items()},
        "ATAN2": (unary, "atan.default"),
        "GELU": (unary, "gelu.default"),
        "HARD_SWISH": (unary, "hardswish.default"),
        "HardSigmoid": (fixed_output(0, 1), "hardsigmoid.default"),
        "LEAKY_RELU": (unary, "leaky_relu.default"),
        "SOFTMAX": (unary, "softmax.int _softmax.default _safe_softmax.default"),
        "LOG_SOFTMAX": (unary, "log_softmax.int _log_softmax.default"),
        "MEAN": (unary, "mean.dim"),
        "SUM": (unary, "sum.dim_IntList"),
        "REDUCE_MAX": (shared, "amax.default"),
        "REDUCE_MIN": (shared, "amin.default"),
        "REDUCE_PROD": (unary, "prod.dim_int prod.default"),
        "REDUCE_ANY": (input_only, "any.dim any.dims any.default"),
        "CUMSUM": (unary, "cumsum.default"),
        "ARG_MAX": (input_only, "argmax.default"),
        "ARG_MIN": (input_only, "argmin.default"),
        "TOPK_V2": (shared, "topk.default"),
        "AVERAGE_POOL_2D": (unary, "avg_pool2d.default"),
        "MAX_POOL_2D": (shared, "max_pool2d.default"),
        "RESIZE_NEAREST_NEIGHBOR": (shared, "upsample_nearest2d.vec"),
        "RESIZE_BILINEAR": (unary, "upsample_bilinear2d.vec"),
        "RESHAPE": (
            shared,
            "reshape.default flatten.using_ints unflatten.int unsqueeze.default squeeze.default squeeze.dim "
            "squeeze.dims",
        ),
        "TRANSPOSE": (shared, "permute.default transpose.int"),
        "SLICE": (shared, "slice.Tensor select.int"),  # or STRIDED_SLICE
        "REVERSE_V2": (shared, "flip.default"),
        "BROADCAST_TO": (shared, "expand.default repeat.default"),
        "PAD": (padding, "constant_pad_nd.default"),  # or PADV2
        "CONCATENATION": (concatenation, "cat.default"),
        "GATHER": (embedding, "index_select.default"),
        **SPELLED_OUT,
    }
)
BACKEND_OPS: dict[object, str] = {op: rule.backend_op for rule in RULES for op in rule.aten_ops}
