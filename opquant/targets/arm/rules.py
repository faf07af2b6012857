"""Which ATen operators run on TOSA, as which op, and in which shape. Rewrites reduce all others to these.

Names in capitals are TOSA's. The others are expanded into TOSA's ops when a graph is converted.
"""

from opquant.rules import (
    binary,
    by_name,
    concatenation,
    embedding,
    input_only,
    matmul,
    norm,
    padding,
    shared,
    unary,
    weighted,
)

_TABLES = """
    acos acosh asin asinh atan atanh ceil cos cosh elu erf erfinv exp expm1 floor gelu hardsigmoid hardswish leaky_relu
    log log10 log1p reciprocal round rsqrt sigmoid silu sin sinh softplus tan tanh
"""
# Each function has its own rule, so that the conformance check tries all of them.
TABLE_OPS = {f"TABLE:{name}": f"{name}.default" for name in _TABLES.split()} | {"TABLE:pow": "pow.Tensor_Scalar"}

RULES = by_name(
    {
        "CONV2D": (weighted, "conv1d.default conv2d.default"),
        "CONV3D": (weighted, "conv3d.default"),
        "TRANSPOSE_CONV2D": (weighted, "conv_transpose2d.input"),
        "Linear": (weighted, "linear.default"),
        "MATMUL": (matmul, "matmul.default bmm.default"),
        "LayerNorm": (norm, "layer_norm.default"),
        "RmsNorm": (norm, "rms_norm.default"),
        "Softmax": (unary, "softmax.int _softmax.default _safe_softmax.default"),
        "LogSoftmax": (unary, "log_softmax.int _log_softmax.default"),
        "Mean": (unary, "mean.dim"),
        "Divide": (binary, "div.Tensor"),
        "ADD": (binary, "add.Tensor"),
        "SUB": (binary, "sub.Tensor"),
        "MUL": (matmul, "mul.Tensor"),  # its operands may differ in width
        "INTDIV": (input_only, "div.Tensor_mode"),
        "ABS": (unary, "abs.default"),
        "MAXIMUM": (binary, "maximum.default"),
        "MINIMUM": (binary, "minimum.default"),
        "SELECT": (binary, "where.self"),
        "CLAMP": (unary, "relu.default hardtanh.default clamp.default"),
        **{op: (unary, overload) for op, overload in TABLE_OPS.items()},
        "EQUAL": (input_only, "eq.Tensor"),
        "GREATER": (input_only, "gt.Tensor lt.Tensor"),
        "GREATER_EQUAL": (input_only, "ge.Tensor le.Tensor"),
        "LOGICAL_AND": (input_only, "bitwise_and.Tensor __and__.Tensor logical_and.default"),
        "LOGICAL_OR": (input_only, "bitwise_or.Tensor __or__.Tensor"),
        "LOGICAL_XOR": (input_only, "bitwise_xor.Tensor __xor__.Tensor"),
        "LOGICAL_NOT": (input_only, "logical_not.default"),
        "ARGMAX": (input_only, "argmax.default"),
        "CAST": (unary, "to.dtype"),
        "REDUCE_SUM": (unary, "sum.dim_IntList"),
        "REDUCE_MAX": (shared, "amax.default"),
        "REDUCE_MIN": (shared, "amin.default"),
        "AVG_POOL2D": (unary, "avg_pool2d.default"),
        "MAX_POOL2D": (shared, "max_pool2d.default"),
        "RESIZE:nearest": (shared, "upsample_nearest2d.vec"),
        "RESIZE:bilinear": (unary, "upsample_bilinear2d.vec"),
        "RESHAPE": (
            shared,
            "reshape.default flatten.using_ints unflatten.int unsqueeze.default squeeze.default squeeze.dim "
            "squeeze.dims",
        ),
        "TRANSPOSE": (shared, "permute.default transpose.int"),
        "SLICE": (shared, "slice.Tensor select.int"),
        "REVERSE": (shared, "flip.default"),
        "TILE": (shared, "expand.default repeat.default"),
        "PAD": (padding, "constant_pad_nd.default"),
        "CONCAT": (concatenation, "cat.default"),
        "GATHER": (embedding, "embedding.default index_select.default"),
        "SCATTER": (padding, "index_put.default"),
        # Lowering fixes the sizes, and then these become constants.
        "CONST": (unary, "arange.default arange.start arange.start_step"),
    }
)
BACKEND_OPS: dict[object, str] = {op: rule.backend_op for rule in RULES for op in rule.aten_ops}
