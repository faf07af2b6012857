"""The version of each operator, by which a runtime that is too old for a file refuses it instead of misreading it."""

import torch

from opquant.targets.litert.graph import Operator

# The versions that brought an operator for int8 codes and for int16 codes. All others have had theirs since version 1.
_ON_CODES = {
    "CONV_2D": (3, 4),
    "DEPTHWISE_CONV_2D": (3, 5),
    "FULLY_CONNECTED": (4, 7),
    "TRANSPOSE_CONV": (2, 2),
    "SUB": (2, 5),
    "TRANSPOSE": (2, 5),
    "BROADCAST_TO": (3, 3),
    "REVERSE_V2": (3, 1),
    "LEAKY_RELU": (1, 2),
    **dict.fromkeys(("MUL", "MAXIMUM", "MINIMUM", "GATHER", "SLICE", "RESIZE_BILINEAR"), (2, 4)),
    "RESIZE_NEAREST_NEIGHBOR": (2, 4),
    **dict.fromkeys(("ADD", "ABS", "RELU", "RELU6", "LOGISTIC", "TANH", "SOFTMAX", "MEAN", "RSQRT", "TOPK_V2"), (2, 3)),
    **dict.fromkeys(("REDUCE_MAX", "REDUCE_MIN", "MAX_POOL_2D", "AVERAGE_POOL_2D", "PAD", "PADV2"), (2, 3)),
    **dict.fromkeys(("BATCH_MATMUL", "CONCATENATION", "DEQUANTIZE"), (2, 3)),
    **dict.fromkeys(
        ("EXP", "LOG", "SQRT", "GELU", "SUM", "LOG_SOFTMAX", "STRIDED_SLICE", "ARG_MAX", "ARG_MIN"), (2, 2)
    ),
}
_ON_INT64 = {"ADD": 4, "SUB": 4, "MUL": 5}


def version_of(op: Operator) -> int:
    """Return the least version of an operator that has all the features which `op` uses."""
    data, other, *_ = (*op.inputs, None, None)
    if data is None:
        return 1
    data = op.inputs[2] or data if op.code == "TRANSPOSE_CONV" else data
    bits = data.encoding.format.bits if data.encoding else None
    is_hybrid = data.dtype == torch.float32 and other is not None and other.encoding is not None
    features = {
        "CONV_2D": {5: is_hybrid, 6: other is not None and other.shape[-1:] != data.shape[-1:]},
        "DEPTHWISE_CONV_2D": {2: max(op.options.get(f"dilation{side}Factor", 1) for side in "HW") > 1},
        "FULLY_CONNECTED": {5: True, 12: is_hybrid},
        "TRANSPOSE_CONV": {3: True, 4: op.options.get("fusedActivationFunction", "NONE") != "NONE"},
        "EMBEDDING_LOOKUP": {4: other is not None and other.encoding is not None},
        "DEQUANTIZE": {5: data.data is not None},
        "QUANTIZE": {2: op.outputs[0].dtype == torch.int16 if op.outputs else False},
        "TRANSPOSE": {4: len(data.shape) > 4, 6: len(data.shape) > 5, 8: len(data.shape) > 6},
        "BROADCAST_TO": {2: True},
        "CAST": {3: data.dtype == torch.int8},
        **{f"RESIZE_{kind}": {3: any(op.options.values())} for kind in ("BILINEAR", "NEAREST_NEIGHBOR")},
    }
    by_type = _ON_CODES.get(op.code, (1, 1))[bits == 16] if bits else 1
    wide = _ON_INT64.get(op.code, 1) if data.dtype == torch.int64 else 1
    return max(by_type, wide, *(version for version, is_used in features.get(op.code, {}).items() if is_used), 1)
