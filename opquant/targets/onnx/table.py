"""What onnxruntime's CPU provider runs on integers. All other ops run in float."""

import itertools
from collections.abc import Iterator

import torch
from torch.fx import Node

from opquant.backend import Scheme, Trait, arguments, has, is_dequantize, is_float, results, value
from opquant.rules import binary, by_name, concatenation, embedding, fixed_output, shared, unary, weighted
from opquant.targets.onnx.operators import is_global_average
from opquant.validators import Condition, Format, Granularity, Port, Row

aten = torch.ops.aten

_RUNTIME = "onnxruntime 1.32 on x86-64"
# Without VNNI, x86 adds two products of a uint8 and an int8 in 16 bits, and saturates. 2 * 255 * 64 still fits.
# uint8 weights would be exact too, but their kernels are three times slower where there is VNNI.
WEIGHT_BITS = 7
_WEIGHT = Port(Format(WEIGHT_BITS, True, True, Granularity.CHANNEL), constant=True)
_BIAS = Port(Format(32, True, True, Granularity.CHANNEL), constant=True)

SCHEMES = (Scheme("8a8w", 8, WEIGHT_BITS), Scheme("8a8w_dynamic", 8, WEIGHT_BITS, dynamic=True))
_LAYERS = by_name(
    {
        "Conv": (weighted, "conv1d.default conv2d.default conv3d.default"),
        "Gemm": (weighted, "linear.default"),
        "Gather": (lambda node: embedding(node).with_table_as_weight(), "embedding.default"),
    }
)
_ON_IMAGES = by_name(
    {
        "Add": (binary, "add.Tensor"),
        "Mul": (binary, "mul.Tensor"),
        "Clip": (unary, "relu.default hardtanh.default"),
        "LeakyRelu": (unary, "leaky_relu.default"),
        "Sigmoid": (unary, "sigmoid.default"),
        "HardSigmoid": (fixed_output(0, 1), "hardsigmoid.default"),
        "MaxPool": (shared, "max_pool2d.default"),
        "AveragePool": (unary, "avg_pool2d.default"),
        "GlobalAveragePool": (unary, "adaptive_avg_pool2d.default mean.dim"),
        "Concat": (concatenation, "cat.default"),
        "Reshape": (shared, "reshape.default flatten.using_ints unflatten.int"),
        "Transpose": (shared, "permute.default transpose.int"),
        "Resize": (shared, "upsample_nearest2d.vec"),
    }
)
RULES = (*_LAYERS, *_ON_IMAGES)
FUSIONS = frozenset((producer, "Clip") for producer in ("Conv", "Add", "Mul"))
_GATES = (aten.sigmoid.default, aten.hardsigmoid.default)  # their results round well, whatever they are made from
_NEAR = 32  # ops; looking no further back keeps planning linear


def is_among_convs(node: Node) -> bool:
    """Tell whether a node's operands come from convs or from input images, through no other kind of layer.

    Elsewhere, as on a transformer's residual stream, rounding costs much accuracy and saves no time.
    """
    pending, seen = [node], {node}
    for reader in itertools.islice(pending, _NEAR):
        for source in filter(_holds_floats, reader.all_input_nodes):
            if not is_dequantize(source) and _starts_other_data(source):
                return False
            if source not in seen and not (has(source, Trait.CONV) or source.target in _GATES or is_dequantize(source)):
                seen.add(source)
                pending.append(source)
    return True


def _holds_floats(node: Node) -> bool:
    return any(map(is_float, results(node)))


def _starts_other_data(node: Node) -> bool:
    if node.op == "placeholder":
        return value(node).dim() < 4
    is_layer = has(node, Trait.LINEAR | Trait.PRODUCT | Trait.ATTENTION | Trait.NORM)
    is_from_integers = node.op == "call_function" and not any(map(_holds_floats, node.all_input_nodes))
    return is_layer or is_from_integers or node.target is aten.embedding.default


def _has_plain_windows(node: Node) -> bool:
    return not arguments(node)["ceil_mode"] and arguments(node)["divisor_override"] is None


_AMONG_CONVS = Condition("operands from convs to gain by integers", is_among_convs)
_BATCHED = Condition("a batch of images", lambda node: value(node).dim() == 4)
_TENSORS = Condition(
    "two float tensors and alpha=1",
    lambda node: all(map(is_float, node.args[:2])) and arguments(node).get("alpha", 1) == 1,
)
_CONDITIONS = {
    "Add": (_TENSORS,),
    "Mul": (_TENSORS,),
    "MaxPool": (_BATCHED,),
    "AveragePool": (_BATCHED, Condition("neither ceil_mode nor divisor_override", _has_plain_windows)),
    "GlobalAveragePool": (Condition("a 4D result of 1x1", is_global_average),),
}


def rows(signed: bool) -> Iterator[Row]:
    """Yield the table's rows, with static activations of int8 if they are `signed` and otherwise of uint8."""
    data = Port(Format(8, signed, symmetric=False))
    yield Row("Conv", {"input": data, "weight": _WEIGHT, "bias": _BIAS, "output": data}, _RUNTIME)
    # The kernels of a linear layer can give floats at no cost, which spares its result a rounding.
    yield Row("Gemm", {"input": data, "weight": _WEIGHT, "bias": _BIAS, "output": Port(None)}, _RUNTIME)
    dynamic = {"input": Port(Format(8, dynamic=True)), "weight": _WEIGHT, "bias": Port(None), "output": Port(None)}
    yield Row("Gemm", dynamic, _RUNTIME)
    table = Port(Format(8, True, True, Granularity.CHANNEL), constant=True)
    yield Row("Gather", {"input": Port(None), "weight": table, "output": Port(None)}, _RUNTIME)
    for rule in _ON_IMAGES:
        op, equal = rule.backend_op, rule.annotate_fn in (shared, concatenation)
        conditions = (*_CONDITIONS.get(op, ()), _AMONG_CONVS)
        yield Row(op, {"input": data, "output": data}, _RUNTIME, equal, conditions=conditions)
