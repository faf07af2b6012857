"""Both quantizers, through the same stock `prepare_pt2e` and `convert_pt2e`."""

import contextlib
import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import Quantizer

import opquant
from opquant.core.graph import add_constant, arguments, stored, tidy
from opquant.core.qdq import holds_constant, is_dequantize, is_quantize, read_encoding

SOC = "SM8650"
TARGET = f"htp:{SOC}"


def activated() -> contextlib.AbstractContextManager[None]:
    """Imported late, since the benchmark of an earlier commit reads this file too."""
    from opquant.targets.htp import toolchain

    return toolchain.activated()


def _baseline(scheme: str, qat: bool = False) -> Quantizer:
    # Without the toolchain in place, making a QnnQuantizer downloads an SDK.
    with activated():
        from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype
        from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset

        quantizer = QnnQuantizer(soc_model=QcomChipset[SOC])
        dtype = QuantDtype[f"use_{scheme}"]
        quantizer.set_default_quant_config(dtype, qat, is_conv_per_channel=True, is_linear_per_channel=True)
    return quantizer


def ethos_u_quantizer(target: str, scheme: str) -> Quantizer:
    """ExecuTorch's, with weights per channel, for a target such as "ethos-u:u85-256"."""
    from executorch.backends.arm.ethosu import EthosUCompileSpec
    from executorch.backends.arm.quantizer import arm_quantizer

    config = {
        "8a8w": arm_quantizer.get_symmetric_quantization_config,
        "16a8w": arm_quantizer.get_symmetric_a16w8_quantization_config,
        "8a4w": arm_quantizer.get_symmetric_a8w4_quantization_config,
    }[scheme](is_per_channel=True, is_qat=False)
    return arm_quantizer.EthosUQuantizer(EthosUCompileSpec(target.replace("u:", ""))).set_global(config)


def xnnpack_quantizer(dynamic: bool) -> Quantizer:
    """ExecuTorch's, with weights per channel."""
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as stock

    config = stock.get_symmetric_quantization_config(is_per_channel=True, is_dynamic=dynamic)
    return stock.XNNPACKQuantizer().set_global(config)


QUANTIZERS: dict[str, Callable[..., Quantizer]] = {
    "opquant": lambda scheme, qat=False: opquant.OpQuantizer(TARGET, scheme, qat=qat),
    "QnnQuantizer": _baseline,
}


def convert(model: nn.Module, calibration: list[tuple[Tensor, ...]], quantizer: Quantizer) -> GraphModule:
    graph = torch.export.export(model, calibration[0]).module(check_guards=False)  # Arm's passes refuse the guards
    with activated() if type(quantizer).__name__ == "QnnQuantizer" else contextlib.nullcontext():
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


@torch.no_grad()
def spending(converted: GraphModule, example: tuple[Tensor, ...]) -> dict[str, float]:
    """The mean bits of conv and linear weights, and the percentage of quantized activations wider than 8 bits."""
    weights, activations = [], []

    class Counter(torch.fx.Interpreter):
        def run_node(self, node: Node) -> object:
            if str(node.target).startswith(("aten.conv", "aten.linear")):
                weight = arguments(node)["weight"]
                bits = read_encoding(weight).format.bits if is_dequantize(weight) else 32
                weights.append((bits, self.env[weight].numel()))
            elif is_quantize(node):
                activations.append((100 * (read_encoding(node).format.bits > 8), self.env[node.args[0]].numel()))
            return super().run_node(node)

    def mean(pairs: list[tuple[int, int]]) -> float:
        return sum(amount * size for amount, size in pairs) / max(sum(size for _, size in pairs), 1)

    Counter(converted).run(*example)
    return {"weight bits": mean(weights), "wide %": mean(activations)}
