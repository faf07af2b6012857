"""Both quantizers, through the same stock `prepare_pt2e` and `convert_pt2e`."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import Quantizer

import opquant
from opquant.core.graph import add_constant, arguments, stored, tidy, value
from opquant.core.qdq import holds_constant, is_dequantize, is_quantize, read_encoding
from opquant.runtimes.htp import toolchain

SOC = "SM8650"
TARGET = f"htp:{SOC}"


def _baseline(scheme: str) -> Quantizer:
    # Without the toolchain in place, making a QnnQuantizer downloads an SDK.
    with toolchain.activated():
        from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype
        from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset

        quantizer = QnnQuantizer(soc_model=QcomChipset[SOC])
        dtype = QuantDtype[f"use_{scheme}"]
        quantizer.set_default_quant_config(dtype, is_conv_per_channel=True, is_linear_per_channel=True)
    return quantizer


QUANTIZERS: dict[str, Callable[[str], Quantizer]] = {
    "opquant": lambda scheme: opquant.OpQuantizer(TARGET, scheme),
    "QnnQuantizer": _baseline,
}


def convert(model: nn.Module, calibration: list[tuple[Tensor, ...]], quantizer: Quantizer) -> GraphModule:
    graph = torch.export.export(model, calibration[0]).module()
    with contextlib.nullcontext() if isinstance(quantizer, opquant.OpQuantizer) else toolchain.activated():
        prepared = prepare_pt2e(graph, quantizer)
    with torch.no_grad():
        for batch in calibration:
            prepared(*batch)
    return convert_pt2e(prepared)


def with_weights_dequantized(converted: GraphModule) -> GraphModule:
    """The same function, without dequantizing every weight again for each sample."""
    module = GraphModule(converted, copy.deepcopy(converted.graph))
    for node in [node for node in module.graph.nodes if is_dequantize(node) and holds_constant(node)]:
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), stored)
        with module.graph.inserting_before(node):
            node.replace_all_uses_with(add_constant(module, node.name, node.target(*args, **kwargs)))
    tidy(module)
    return module


def spending(converted: GraphModule) -> dict[str, float]:
    """The mean bits of conv and linear weights, and the percentage of quantized activations wider than 8 bits."""

    def bits_and_size(node: Node) -> tuple[int, int]:
        source = node
        while is_quantize(source) or is_dequantize(source):
            source = source.all_input_nodes[0]
        shape = (stored(source) if source.op == "get_attr" else value(source)).shape
        return 32 if source is node else read_encoding(node).format.bits, math.prod(shape)

    def mean(pairs: Iterable[tuple[float, int]]) -> float:
        amounts, sizes = torch.tensor(list(pairs) or [(0, 1)], dtype=torch.float64).T
        return float(amounts @ sizes / sizes.sum())

    nodes = converted.graph.nodes
    layers = [node for node in nodes if str(node.target).startswith(("aten.conv", "aten.linear"))]
    activations = map(bits_and_size, filter(is_quantize, nodes))
    return {
        "weight bits": mean(bits_and_size(arguments(layer)["weight"]) for layer in layers),
        "wide %": mean((100 * (bits > 8), size) for bits, size in activations),
    }
