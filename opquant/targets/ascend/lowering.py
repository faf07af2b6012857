"""Rewriting each quantized layer to Ascend's operators."""

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from opquant.backend import (
    Inputs,
    OpOverload,
    OwnProgram,
    QuantizationError,
    arguments,
    copy_of,
    held,
    is_state_write,
    module_path,
    own_tensors,
    per_axis,
    pytree,
    rebind,
    save_pt2,
    splice,
    taking_turns,
    tidy,
)
from opquant.rewrites import Call
from opquant.rules import Registry
from opquant.runtimes import Fallback, Lowering, Program
from opquant.targets.ascend import standalone
from opquant.targets.ascend.layer import TRANSFORM, QuantizedLayer
from opquant.targets.ascend.ops import kronecker, packing
from opquant.targets.ascend.ops.library import HALVES
from opquant.validators import Table, fits, shape_violations

ops = torch.ops.opquant


@dataclass(frozen=True)
class AscendLowering(Lowering):
    """The lowering for Ascend. A layer that fits no row of `table` is a fallback."""

    rules: Registry
    table: Table

    def compile(self, module: GraphModule, example: Inputs, options: Mapping[str, Any]) -> Program:
        """Lower `module` to Ascend's operators.

        The only option is `dtype`, the 16-bit float type that layers with dynamic inputs read and write.
        """
        if options.keys() - {"dtype"} or (dtype := options.get("dtype", torch.float16)) not in HALVES:
            raise QuantizationError(f"Lowering for Ascend takes dtype=torch.float16 or bfloat16 alone, not {options}.")
        lowered, fallbacks = copy_of(module), []
        for node in [node for node in lowered.graph.nodes if node.target in self.rules]:
            layer = QuantizedLayer.read(node)
            if reason := self._refusal(node, layer):
                fallbacks.append(Fallback(node.name, str(node.target), module_path(node), reason))
            elif layer is not None:
                splice(lowered, node, _dynamic(layer, dtype) if layer.input.format.dynamic else _static(layer))
        tidy(lowered)
        for node in lowered.graph.find_nodes(op="call_function", target=TRANSFORM):  # before a layer of 8 bits
            splice(lowered, node, Call(kronecker.transform, *node.args))
        lowered.recompile()
        own_tensors(lowered)  # or running it would write the buffers of `module`
        return AscendProgram(lowered, example, fallbacks)

    def _refusal(self, node: Node, layer: QuantizedLayer | None) -> str:
        """Return why no operator can take a layer, or "" if one can, even if the user left the layer in float."""
        rule = self.rules[node.target]
        demand, rows = rule.annotate_fn(node), list(self.table.rows(rule.backend_op))
        if layer is not None:
            given = {"input": layer.input, "weight": layer.weight}
            rows = [row for row in rows if all(fits(row.ports[n].format, e) for n, e in given.items())]
        reasons = [next(shape_violations(row, node, demand), "") for row in rows]
        if layer is not None and not rows:
            return f"{rule.backend_op} takes no {layer.input.format} input with {layer.weight.format} weights"
        return reasons[0] if all(reasons) else ""


def _static(layer: QuantizedLayer) -> Call:
    device = layer.codes.device
    scale, zero_point = layer.input.scale.reshape(1).to(device), torch.tensor([layer.input.zero_point], device=device)
    words = ops.npu_trans_quant_param(layer.accumulator_step.cpu()).to(device)
    named = arguments(layer.node)

    def run(x: Tensor, scale: Tensor, zero_point: Tensor, weight: Tensor, words: Tensor, bias: Tensor) -> Tensor:
        codes = ops.npu_quantize(x, scale, zero_point, torch.qint8, -1)
        if weight.dim() == 2:
            result = ops.npu_quant_matmul(
                codes.reshape(-1, len(weight)), weight, words, bias=bias, output_dtype=torch.float16
            )
            return result.float().reshape(*x.shape[:-1], weight.shape[1])
        settings = (per_axis(named[name], 2) for name in ("stride", "padding", "dilation"))
        return ops.npu_quant_conv2d(
            codes, weight, words, *settings, 1, layer.input.zero_point, "rint", torch.float16, bias
        ).float()

    weight = layer.codes.T if layer.codes.dim() == 2 else layer.codes
    return Call(run, layer.source, scale, zero_point.int(), weight, words, layer.integer_bias)


def _dynamic(layer: QuantizedLayer, dtype: torch.dtype) -> Call:
    is_int4, (outputs, inputs) = layer.input.format.bits == 4, layer.codes.shape

    def run(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, *factors: Tensor) -> Tensor:
        if factors:
            tokens = x.to(dtype).reshape(-1, *map(len, factors))
            codes, per_token = ops.npu_kronecker_quant(tokens, *factors, layer.clip, torch.int32)
        else:
            kind = torch.quint4x2 if is_int4 else torch.int8
            codes, per_token = ops.npu_dynamic_quant(x.to(dtype).reshape(-1, inputs), dst_type=kind)
        result = ops.npu_quant_matmul(
            codes.flatten(1), weight.t(), scale, pertoken_scale=per_token, bias=bias, output_dtype=dtype
        )
        return result.float().reshape(*x.shape[:-1], outputs)

    weight, factors = packing.pack(layer.codes) if is_int4 else layer.codes, layer.factors or ()
    return Call(run, layer.source, weight, layer.weight_scale, layer.bias, *(factor.to(dtype) for factor in factors))


class AscendProgram(OwnProgram):
    """The result of `opquant.lower` for Ascend. `module` calls `torch.ops.opquant`; dynamic sizes stay dynamic."""

    delegates = 1

    def __init__(self, module: GraphModule, example: Inputs, fallbacks: list[Fallback]) -> None:
        self.module, self.fallbacks, self._example = module, fallbacks, example
        self.diagnostics = []
        written = {str(write.all_input_nodes[0].target) for write in module.graph.nodes if is_state_write(write)}
        self._first = {name: buffer.clone() for name, buffer in module.named_buffers() if name in written}

    @torch.no_grad()
    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Run the model, on `torch_npu`'s operators if `module` is on an NPU and otherwise on the reference ones."""
        outputs = self._runnable(*args, **kwargs)
        if any(isinstance(leaf, Tensor) and leaf.isnan().any() for leaf in pytree.tree_leaves(outputs)):
            raise QuantizationError(
                "The result holds NaN. If the float model's does not, a layer has exceeded float16's limit of 65504: "
                "lower a dynamic scheme with dtype=torch.bfloat16, or leave that layer in float."
            )
        return outputs

    def trial(self, calls: Sequence[Inputs]) -> list[Any]:
        now = dict(self.module.named_buffers())
        buffers = {name: self._first.get(name, buffer).to(buffer.device, copy=True) for name, buffer in now.items()}
        results = (torch.func.functional_call(self._runnable, buffers, *call.map(torch.clone)) for call in calls)
        return [pytree.tree_map_only(Tensor, torch.clone, result) for result in results]

    @taking_turns()
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.pt2` file, atomically. Loading it takes `import opquant.ops`."""
        module = self._with_first_state()
        example, shapes = self._example.map(torch.clone), torch.export.ShapesCollection()
        for tensor, axes in example.open_axes(module).items():
            shapes[tensor] = dict.fromkeys(axes, torch.export.Dim.AUTO)
        open_sizes = shapes.dynamic_shapes(module, *example)
        save_pt2(torch.export.export(module, *example, dynamic_shapes=open_sizes), path)

    def save_for_npu(self, folder: str | os.PathLike[str]) -> None:
        """Write `model.py` and `model.safetensors`, which need only torch, `torch_npu` and safetensors to run."""
        standalone.write(self._with_first_state(), folder)

    def _with_first_state(self) -> GraphModule:
        """Return the graph without what `run` has left in its buffers, which is the user's data."""
        module = copy_of(self.module)
        for node in module.graph.find_nodes(op="get_attr"):
            if node.target in self._first:
                rebind(node, self._first[node.target].to(held(node).device))
        return module

    @property
    def _runnable(self) -> GraphModule:
        return self._for_npu if _is_on_npu(self.module) else self.module

    @functools.cached_property
    def _for_npu(self) -> GraphModule:
        module = copy_of(self.module)
        for node in module.graph.nodes:
            if isinstance(node.target, OpOverload) and node.target.__name__.startswith("npu_"):
                node.target = getattr(torch.ops.npu, node.target.overloadpacket.__name__).default
        module.recompile()
        return module


def _is_on_npu(module: GraphModule) -> bool:
    return any(buffer.device.type == "npu" for buffer in module.buffers())
