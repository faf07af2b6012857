"""The calls that take a model from float to a compiled program."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e

from opquant.core.diagnostics import Diagnostic, departures, summary, warn
from opquant.core.errors import QuantizationError, QuantizationWarning
from opquant.core.inputs import Inputs
from opquant.core.provenance import is_off_chip
from opquant.core.qdq import is_dequantize
from opquant.observers import dropout, methods
from opquant.observers.base import is_prepared
from opquant.quantizer import OpQuantizer, capture
from opquant.quantizer.calibration import Batches, calibrate
from opquant.quantizer.validation import validate
from opquant.rewrites.norms import fold_norms
from opquant.rules import OpQuantRule, Registry
from opquant.runtimes import Lowering, Program
from opquant.targets import Target, get_target

Overrides = Mapping[Any, str | None]


@dataclass(frozen=True)
class Result:
    """An ordinary converted graph, with the diagnostics of its plan and of its scales."""

    module: GraphModule
    diagnostics: list[Diagnostic]


def prepare(
    model: nn.Module | ExportedProgram,
    example: Any,
    *,
    target: str | Target,
    scheme: str | None = "8a8w",
    qat: bool = False,
    dynamic_shapes: Any = None,
    rules: Registry | Iterable[OpQuantRule] = (),
    overrides: Overrides | None = None,
    observer: methods.Method = methods.LEAST_ERROR,
    strict: bool = False,
) -> GraphModule:
    """Export `model`, fold its norms and insert observers. Calibrate the result, then call `convert_pt2e`.

    `example` is a tuple of inputs, one tensor or a dict. `overrides` maps a module glob, a module class or an
    operator to a scheme, or to `None` for float. The result's `meta["diagnostics"]` holds the plan's diagnostics.
    The other arguments are those of `OpQuantizer` and `torch.export.export`.
    """
    quantizer = OpQuantizer(target, scheme, qat=qat, rules=rules, strict=strict, observer=observer)
    module = capture.as_module(model) if qat else _eval_module(model)
    return _prepare(module, Inputs.of(example), dynamic_shapes, _overridden(quantizer, overrides))


def quantize(
    model: nn.Module | ExportedProgram,
    batches: Iterable[Any],
    *,
    target: str | Target,
    scheme: str | None = "8a8w",
    promote: float = 0.0,
    inputs: Callable[[Any], Any] | None = None,
    dynamic_shapes: Any = None,
    rules: Registry | Iterable[OpQuantRule] = (),
    overrides: Overrides | None = None,
    observer: methods.Method = methods.LEAST_ERROR,
    strict: bool = False,
    progress: bool = True,
) -> Result:
    """Prepare, calibrate on `batches`, convert and validate. `model` stays as it is.

    A batch is a tuple of inputs, one tensor or a dict; `inputs` maps anything else, such as `(image, label)`, to one
    of those. Without `dynamic_shapes`, the batch size stays open, and so does any size that differs among the first
    batches. `promote`, the share of activations that may be widened, must be 0. The other arguments are those
    of `prepare`.
    """
    if promote != 0:
        raise QuantizationError("This release widens no activations by itself. Use promote=0, and overrides= by hand.")
    quantizer = _overridden(OpQuantizer(target, scheme, rules=rules, strict=strict, observer=observer), overrides)
    module = _eval_module(model)
    data = Batches(batches, inputs, next((parameter.device for parameter in module.parameters()), None))
    example, open_sizes = capture.varying_shapes(module, data.first)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", QuantizationWarning)  # one summary follows for all steps
        prepared = _prepare(module, example, open_sizes if dynamic_shapes is None else dynamic_shapes, quantizer)
        calibrate(prepared, data, progress)
        converted = convert_pt2e(prepared)
    found = quantizer.diagnostics + validate(converted, quantizer.target, rules=quantizer.rules)
    if strict and departures(found):
        raise QuantizationError(f"With strict=True, {summary(departures(found), 'a run without it')}")
    warn(found, "result.diagnostics")
    return Result(converted, found)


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
    return lowering.hand_over(graph, inputs)


def _to_lower(model: nn.Module | ExportedProgram, example: Any, target: Target) -> tuple[Lowering, GraphModule, Inputs]:
    if target.lowering is None:
        raise QuantizationError(f"{target.name} has no lowering. Give the Target one, or lower the graph yourself.")
    if isinstance(model, Result):
        raise QuantizationError("Lowering takes a module. Pass result.module.")
    module, inputs = _eval_module(model), Inputs.of(example)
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


def _eval_module(model: nn.Module | ExportedProgram) -> nn.Module:
    module = capture.as_module(model)
    capture.require_eval(module)
    return module


def _overridden(quantizer: OpQuantizer, overrides: Overrides | None) -> OpQuantizer:
    for key, scheme in (overrides or {}).items():
        if isinstance(key, str):
            quantizer.set_module_name(key, scheme)
        elif isinstance(key, type):
            quantizer.set_module_type(key, scheme)
        else:
            quantizer.set_op(key, scheme)
    return quantizer


def _prepare(model: nn.Module, example: Inputs, dynamic_shapes: Any, quantizer: OpQuantizer) -> GraphModule:
    graph = capture.export(model, example, dynamic_shapes)
    prepared = prepare_qat_pt2e(graph, quantizer) if quantizer.qat else prepare_pt2e(fold_norms(graph), quantizer)
    prepared.meta["diagnostics"] = quantizer.diagnostics
    # Norms are folded and dropouts are modules, so the modes work and torchao's refusal to switch has no purpose.
    dropout.as_modules(prepared)
    del prepared.train, prepared.eval
    return prepared.train(quantizer.qat)
