"""The calls that take a converted graph to a compiled program."""

from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.fx import GraphModule

from opquant.api.quantizing import Result
from opquant.core.errors import QuantizationError
from opquant.core.inputs import Inputs
from opquant.core.provenance import is_off_chip
from opquant.core.qdq import is_dequantize
from opquant.observers.base import is_prepared
from opquant.quantizer import OpQuantizer, capture
from opquant.runtimes import Lowering, Program
from opquant.targets import Target, get_target


def lower(module: nn.Module | ExportedProgram, example: Any, *, target: str | Target, **options: Any) -> Program:
    """Compile `module` for the shapes of `example`. A model that is not quantized runs in float16.

    For HTP, `integer_io=True` gives the program integer inputs and outputs. Any other option goes by its name to
    ExecuTorch's `generate_htp_compiler_spec`, `generate_qnn_executorch_compiler_spec` or
    `to_edge_transform_and_lower_to_qnn`.
    """
    lowering, graph, inputs = _to_lower(module, example, get_target(target))
    return lowering.compile(graph, inputs, options)


def for_lowering(module: nn.Module, example: Any, *, target: str | Target) -> tuple[ExportedProgram, set[str]]:
    """For a script that calls ExecuTorch itself and has ops in float: the program and the `skip_node_id_set` to pass.

    The names hold for ExecuTorch's default passes.
    """
    lowering, graph, inputs = _to_lower(module, example, get_target(target))
    if not hasattr(lowering, "hand_over"):
        raise QuantizationError("This target does not lower through ExecuTorch. Call opquant.lower.")
    return lowering.hand_over(graph, inputs)


def _to_lower(model: nn.Module | ExportedProgram, example: Any, target: Target) -> tuple[Lowering, GraphModule, Inputs]:
    if target.lowering is None:
        raise QuantizationError(f"{target.name} has no lowering. Give the Target one, or lower the graph yourself.")
    if isinstance(model, Result):
        raise QuantizationError("Lowering takes a module. Pass result.module.")
    module, inputs = capture.eval_module(model), Inputs.of(example)
    if is_prepared(module):
        raise QuantizationError("This graph is prepared but not converted. Calibrate it and call convert_pt2e first.")
    return target.lowering, _planned(module, inputs, target), inputs


def _planned(module: nn.Module, example: Inputs, target: Target) -> GraphModule:
    """`module` if it is converted, or else its graph, rewritten for the target's own floating point."""
    graphs = [inner for inner in module.modules() if isinstance(inner, GraphModule)]
    if any(is_dequantize(node) or is_off_chip(node) for graph in graphs for node in graph.graph.nodes):
        return module if isinstance(module, GraphModule) else torch.export.export(module, *example).module()
    floats = [scheme.name for scheme in target.schemes if not (scheme.activation_bits or scheme.weight_bits)]
    quantizer = OpQuantizer(target, next(iter(floats), None))
    return quantizer.annotate(quantizer.transform_for_annotation(capture.export(module, example, None)))
