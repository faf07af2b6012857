"""The formats in which LiteRT runs each op, by its quantization specification and the source of its kernels.

Every op has a row in float. An op under a static scheme that has no other row runs in float too, as a fallback.
"""

from collections.abc import Iterator
from dataclasses import replace

from opquant.targets.litert import conditions, rules
from opquant.targets.litert.schemes import GROUP_SIZES
from opquant.validators import Condition, Format, Granularity, Port, Row, Table

_SOURCE = "LiteRT 2.4's interpreter on x86-64, with the XNNPACK delegate and on the reference kernels"
_WITHOUT_REFERENCE = "LiteRT 2.4's interpreter on x86-64, with and without the delegate; it has no reference kernel"

INT8, INT16 = Format(8, signed=True), Format(16, True, True)
_FLOAT = Port(None)
_CHANNELS = Format(8, True, True, Granularity.CHANNEL)
_BIAS = Port(replace(_CHANNELS, bits=32))  # the file holds it in 64 bits where the activations have 16
_BFLOAT16 = 8  # significant bits; the file holds a group's scale in float16, and XNNPACK cuts that to bfloat16
_GROUPS = [Format(4, True, True, Granularity.BLOCK, block_size=size, scale_bits=_BFLOAT16) for size in GROUP_SIZES]

_LAYERS = ("CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED")
# These ops have an option that clamps their result, and they saturate at its grid's ends.
WITH_ACTIVATION = (*_LAYERS, "ADD", "SUB", "MUL")
# By op and width, the scale and the zero point that the kernel's result must have.
FIXED = {
    **{(op, 8): (1 / 256, -128) for op in ("LOGISTIC", "SOFTMAX")},
    **{(op, 16): (1 / 32768, 0) for op in ("LOGISTIC", "SOFTMAX", "TANH")},
    ("TANH", 8): (1 / 128, 0),
    ("LOG_SOFTMAX", 8): (1 / 16, 127),
}
_RESCALING = "ADD SUB MUL CAST Clamp ABS EXP SQRT GELU HARD_SWISH HardSigmoid LEAKY_RELU LOGISTIC TANH SOFTMAX MEAN SUM"
# At 16 bits, the first two have no kernel. The tables of the others are too coarse near their pole.
_ONLY_AT_8_BITS = "ELU LOG_SOFTMAX LOG RSQRT"
_WITH_EQUAL_ENCODINGS = f"""
    MAXIMUM MINIMUM SELECT_V2 {" ".join(rules.COMPARISONS)} ARG_MAX ARG_MIN TOPK_V2 REDUCE_MAX REDUCE_MIN MAX_POOL_2D
    AVERAGE_POOL_2D RESIZE_NEAREST_NEIGHBOR RESIZE_BILINEAR RESHAPE TRANSPOSE SLICE REVERSE_V2 BROADCAST_TO PAD
    CONCATENATION GATHER EMBEDDING_LOOKUP
"""
_FLOAT_PORTS = {
    **dict.fromkeys((*_LAYERS, "CONV_3D"), ("weight", "bias")),
    **dict.fromkeys(("LayerNorm", "RmsNorm", "GroupNorm"), ("gain", "shift")),
    "BATCH_MATMUL": ("other",),
}


def _row(op: str, ports: dict[str, Port], *limits: Condition, equal: bool = False) -> Row:
    return Row(op, ports, _SOURCE, equal, conditions=(*conditions.ALWAYS.get(op, ()), *limits))


def _static_rows(format: Format) -> Iterator[Row]:
    data = Port(format)
    for op in _LAYERS:
        weight = Port(replace(_CHANNELS, axis=int(op == "TRANSPOSE_CONV")), constant=True)
        yield _row(op, {"input": data, "weight": weight, "bias": _BIAS, "output": data})
    yield _row("EMBEDDING_LOOKUP", {"input": data, "weight": Port(_CHANNELS, constant=True), "output": data})
    if format is INT16:
        yield _row("EMBEDDING_LOOKUP", {"input": data, "weight": Port(INT16, constant=True), "output": data})
    yield _row("BATCH_MATMUL", {"input": data, "other": data, "output": data})
    for op in f"{_RESCALING} {_ONLY_AT_8_BITS if format is INT8 else ''}".split():
        result = Port(format, FIXED.get((op, format.bits)))
        wide = conditions.ON_WIDE_CODES.get(op, ()) if format is INT16 else ()
        yield _row(op, {"input": data, "output": result}, *conditions.ON_CODES.get(op, ()), *wide)
    for op in _WITH_EQUAL_ENCODINGS.split():
        yield _row(op, {"input": data, "output": data}, *conditions.ON_CODES.get(op, ()), equal=True)


def _with_float_result(op: str, data: Format | None, weight: Format, *limits: Condition) -> Row:
    ports = {"input": Port(data), "weight": Port(weight, constant=True), "bias": _FLOAT, "output": _FLOAT}
    return _row(op, ports, *limits)


def _dynamic_rows() -> Iterator[Row]:
    per_token = Format(8, True, False, Granularity.TOKEN, dynamic=True)
    for op, data in (("FULLY_CONNECTED", per_token), ("EMBEDDING_LOOKUP", None)):
        yield _with_float_result(op, data, _CHANNELS)
        for groups in _GROUPS:
            row = _with_float_result(op, data, groups, conditions.SEVERAL_ROWS)
            yield replace(row, source=_WITHOUT_REFERENCE) if data else row
        yield _with_float_result(op, data, replace(_CHANNELS, bits=4), conditions.EVEN_ROWS)
    yield _with_float_result("CONV_2D", replace(INT8, dynamic=True), _CHANNELS, conditions.UNGROUPED)
    # The other convs compute in float, from weights that are stored in 8 bits.
    yield _with_float_result("CONV_2D", None, _CHANNELS)
    yield _with_float_result("TRANSPOSE_CONV", None, replace(_CHANNELS, axis=1))


def _float_rows() -> Iterator[Row]:
    for op in dict.fromkeys(rules.BACKEND_OPS.values()):
        yield _row(op, dict.fromkeys(("input", *_FLOAT_PORTS.get(op, ()), "output"), _FLOAT))
    yield _row("EMBEDDING_LOOKUP", dict.fromkeys(("input", "weight", "output"), _FLOAT))


TABLE = Table([*_static_rows(INT8), *_static_rows(INT16), *_dynamic_rows(), *_float_rows()])


def custom_rows(op: str) -> list[Row]:
    """Return the rows for an op of another rule, such as training's dropout. If it stays, the file has it in float."""
    return [Row(op, {"input": Port(own), "output": Port(own)}, "assumed; not confirmed") for own in (INT8, INT16, None)]
