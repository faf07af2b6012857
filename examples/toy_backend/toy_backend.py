"""A backend for a chip with no multiplier to rescale with: every scale is a power of two, so a shift does it."""

import copy
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from opquant import QuantizationError, Scheme, Target
from opquant.language import ExplicitCache
from opquant.rewrites import PLAIN_LAYERS
from opquant.rules import OpQuantRule, Registry, binary, shared, unary, weighted
from opquant.runtimes import Fallback, Lowering
from opquant.validators import Format, Granularity, Port, Row, Table

aten, qd = torch.ops.aten, torch.ops.quantized_decomposed

RULES = [
    OpQuantRule([aten.linear.default], "Dense", weighted),
    OpQuantRule([aten.conv2d.default], "Conv", weighted),
    OpQuantRule([aten.add.Tensor], "Add", binary),
    OpQuantRule([aten.relu.default], "Relu", unary),
    OpQuantRule([aten.reshape.default, aten.flatten.using_ints], "Reshape", shared),
]

# A scale with one significant bit is a power of two.
DATA = Port(Format(8, signed=True, symmetric=True, scale_bits=1), max_rank=4)
WEIGHT = Port(Format(8, True, True, Granularity.CHANNEL, scale_bits=1))
BIAS = Port(Format(32, True, True, Granularity.CHANNEL))
SOURCE = "the integer model in this file"
TABLE = Table(
    [
        *(Row(op, {"input": DATA, "weight": WEIGHT, "bias": BIAS, "output": DATA}, SOURCE) for op in ("Dense", "Conv")),
        *(Row(op, {"input": DATA, "output": DATA}, SOURCE) for op in ("Add", "Relu")),
        Row("Reshape", {"input": DATA, "output": DATA}, SOURCE, equal=True),
    ]
)


def shifted(scale: Tensor | float) -> Tensor:
    """What the chip makes of a scale: it keeps the exponent alone."""
    return torch.as_tensor(scale).log2().floor().exp2()


def on_chip(module: GraphModule) -> GraphModule:
    """Stands for the vendor's compiler and simulator."""
    for node in module.graph.nodes:
        if node.target in (qd.quantize_per_tensor.default, qd.dequantize_per_tensor.default):
            node.update_arg(1, float(shifted(node.args[1])))
        elif node.target is qd.dequantize_per_channel.default:
            scales = module.get_buffer(node.args[1].target)
            scales.copy_(shifted(scales))
    module.recompile()
    return module


class Program:
    delegates = 1

    def __init__(self, module: GraphModule, example: Any) -> None:
        self._exported = torch.export.export(module, example.args, example.kwargs)
        self._module = on_chip(copy.deepcopy(module))
        unknown = [node for node in module.graph.nodes if _is_unknown(node)]
        self.fallbacks = [Fallback(node.name, str(node.target), "", "the chip lacks it") for node in unknown]

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return self._module(*args, **kwargs)

    def save(self, path: str | os.PathLike[str]) -> None:
        torch.export.save(self._exported, path)


def _is_unknown(node: Node) -> bool:
    is_tensor_op = str(node.target).startswith("aten.") and isinstance(node.meta.get("val"), Tensor)
    return is_tensor_op and node.target not in TARGET.rules


class ToyLowering(Lowering):
    def compile(self, module: GraphModule, example: Any, options: Mapping[str, Any]) -> Program:
        if options:
            raise QuantizationError(f"The toy's lowering has no options. Leave out {', '.join(options)}.")
        return Program(module, example)


TARGET = Target(
    name="toy",
    schemes=[Scheme("8a8w", activation_bits=8, weight_bits=8)],
    rules=Registry(RULES),
    table=TABLE,
    fusions=frozenset((op, "Relu") for op in ("Dense", "Conv", "Add")),
    rewrites=PLAIN_LAYERS,
    lowering=ToyLowering(),
    language=ExplicitCache,  # for opquant.llm: the app holds the cache, and the program takes one token at a time
)
