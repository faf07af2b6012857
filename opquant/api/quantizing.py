"""The calls that take a model from float to a converted graph."""

import math
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e, prepare_qat_pt2e

from opquant.algorithms.bit_allocation import Promote
from opquant.api import resuming, tuning
from opquant.api.recipe import Overrides, Recipe, objective_of
from opquant.api.result import Result, quantizer_of, state_of
from opquant.api.settings import (
    default,
    ignored,
    overridden,
    resumed,
    settled,
    values,
    with_nodes_marked,
    working_device,
)
from opquant.calibration import methods
from opquant.calibration.batches import Batches
from opquant.core.diagnostics import departures, summary, warn
from opquant.core.errors import QuantizationError, QuantizationWarning, require_number
from opquant.core.formats import Encoding
from opquant.core.inputs import Inputs
from opquant.core.ownership import restoring
from opquant.core.progress import Progress
from opquant.core.schemes import AUTO
from opquant.core.turns import taking_turns
from opquant.engine import outputs
from opquant.engine.context import Setup
from opquant.engine.isolation import isolated
from opquant.engine.journal import Journal
from opquant.export.joining import PASSED
from opquant.quantizer import OpQuantizer, adapter, capture, reporting
from opquant.quantizer.quantizer import planner_of
from opquant.report import Report, sizes
from opquant.rewrites.norms import fold_norms
from opquant.rules import OpQuantRule, Registry
from opquant.targets import Target, get_target
from opquant.training.migration import fall_back_on
from opquant.training.norms import exportable
from opquant.training.running import equip


def prepare(
    model: nn.Module | ExportedProgram | Result,
    example: Any,
    *,
    target: str | Target,
    scheme: str | None = default(AUTO.name),
    qat: bool = False,
    dynamic_shapes: Any = None,
    rules: Registry | Iterable[OpQuantRule] = (),
    overrides: Overrides | None = None,
    observer: methods.Method = default(methods.LEAST_ERROR),
    strict: bool = default(False),
    learn_scales: bool = False,
    distributed: bool = True,
) -> GraphModule:
    """Export `model`, fold its norms and insert observers. Calibrate or train the result, then call `convert_pt2e`.

    `example` is a tuple of inputs, one tensor or a dict. `overrides` maps a module glob, a module class, a node's
    name or an operator to a scheme, or to `None` for float. The result's `meta["diagnostics"]` holds the plan's
    diagnostics. The other arguments are those of `OpQuantizer` and `torch.export.export`.

    With `qat` and no `dynamic_shapes`, the batch size stays dynamic, and for a dict the length too. `model` may be the
    result of `quantize`, whose weights, ranges and precisions training starts from. Then another `scheme`, or any
    `dynamic_shapes`, is ignored with a warning; other `overrides`, `rules` or another `observer` are an error.
    """
    training = {"qat": qat, "learn_scales": learn_scales, "distributed": distributed}
    settings = {"scheme": scheme, "observer": observer, "strict": strict}
    with taking_turns(), torch.inference_mode(False):
        if isinstance(model, Result):
            if dynamic_shapes is not None:
                ignored("dynamic_shapes=", "a result is exported already, with the sizes that quantize left open")
            quantizer = resumed(
                quantizer_of(model), with_nodes_marked(overrides, state_of(model).graph), rules, settings
            )
            return _resumed(model, quantizer, Inputs.of(example), get_target(target), training)
        overrides = with_nodes_marked(overrides, capture.as_module(model))
        quantizer = overridden(OpQuantizer(target, rules=rules, **values(settings | training)), overrides)
        if not qat:
            graph = capture.export(capture.eval_module(model), Inputs.of(example), dynamic_shapes)
            sizes.note_model_bytes(graph)
            return _switchable(prepare_pt2e(fold_norms(graph), quantizer), quantizer)
        module = capture.as_module(model)
        if not module.training and any(
            "Dropout" in name or "BatchNorm" in name for name in (type(part).__name__ for part in module.modules())
        ):
            advice = "In eval mode the model trains without dropout and with frozen norms. Call model.train() first."
            warnings.warn(advice, QuantizationWarning, stacklevel=2)
        return _to_train(exportable(module), quantizer, Inputs.of(example), dynamic_shapes)


def quantize(
    model: nn.Module | ExportedProgram,
    batches: Iterable[Any],
    *,
    target: str | Target | None = None,
    scheme: str | None = default(AUTO.name),
    promote: float = default(0.0),
    inputs: Callable[[Any], Any] | None = None,
    dynamic_shapes: Any = None,
    rules: Registry | Iterable[OpQuantRule] = (),
    overrides: Overrides | None = None,
    observer: methods.Method = default(methods.LEAST_ERROR),
    strict: bool = default(False),
    progress: bool = True,
    effort: str = default("default"),
    spare_bits: float | None = default(None),
    metric: Callable[[nn.Module], float] | None = None,
    tolerance: float | None = None,
    seed: int = default(0),
    distributed: bool = True,
    recipe: Recipe | str | os.PathLike[str] | None = None,
    device: torch.device | str | None = None,
    work_dir: str | os.PathLike[str] | None = None,
    encodings: Mapping[str, Encoding] | None = None,
    objective: outputs.ObjectiveSpec = default(None),
    max_bytes: int | None = default(None),
) -> Result:
    """Calibrate on `batches`, keep each step that helps, convert, and measure the result. `model` stays as it is.

    A batch is a tuple of inputs, one tensor or a dict; `inputs` maps anything else, such as `(image, label)`, to one
    of those. Without `dynamic_shapes`, the batch size stays dynamic, and so does any size that differs among the first
    batches. The arguments not named here are those of `prepare`.

    Args:
        promote: the largest share of activation elements that may be widened to 16 bits.
        effort: "low" only calibrates, and "high" also learns the rounding.
        spare_bits: the storage that may be added per weight, to widen weights below 8 bits or for small added
            layers. The default is a quarter of a bit, or none with `strict`. With 0, no step adds an op.
        metric: scores a model; higher is better. As few activations and weights are widened as keep the score within
            `tolerance` of the float model's. A `promote` above 0 and an explicit `spare_bits` limit them.
        seed: with the same seed and the same batches, in any order, the result is the same.
        distributed: share the work among the processes of `torch.distributed`, which must all make this call. They
            pass the same batches or a shard each, and all get the result that one process would.
        recipe: a `Recipe` or its file, in place of the target, scheme, overrides and the algorithms' settings. An
            argument that differs from it is an error.
        device: where to compute, one block at a time. The model and the result stay where they are.
        work_dir: a folder for each finished block. The same call goes on from there, and gives the same model.
        encodings: entries of another result's `encodings`, which the activations or buffers of those names must take.
        objective: what the steps minimize: "mse", "kl", "cosine", or a function of the float outputs and the outputs.
            By default each output gets the one that fits it, and `result.report.objective` says which and why.
        max_bytes: the most that all constants may take. Each weight and embedding table gets the bits that serve the
            outputs best within it, more or fewer than the scheme has. An explicit `spare_bits` still caps the growth.
    """
    outputs.require_objective(spec := values({"objective": objective})["objective"])
    if (metric is None) != (tolerance is None) or not (metric is None or callable(metric)):
        raise QuantizationError("metric and tolerance go together: a function of a model, and the loss you accept.")
    with taking_turns():
        module = capture.eval_module(model)
        settings = {"strict": strict, "promote": promote, "effort": effort, "spare_bits": spare_bits, "seed": seed}
        settings |= {"objective": objective, "max_bytes": max_bytes}
        recipe, quantizer = settled(
            module, recipe, target, overrides, rules, encodings, scheme=scheme, observer=observer, **settings
        )
        if recipe.effort == "low" and recipe.spare_bits and recipe.steps is None and not (recipe.max_bytes or metric):
            ignored("spare_bits=", 'effort="low" only calibrates')
        device, data, until = working_device(device), Batches(batches, inputs, module, distributed), None
        if metric is not None:
            with torch.no_grad(), restoring(module):
                goal = -require_number("tolerance", tolerance, 0, math.inf) + float(metric(module))
            until = Promote(recipe.promote or 1.0, metric, goal, recipe.spare_bits)
        # One summary of the warnings follows for all steps.
        with (
            warnings.catch_warnings(action="ignore", category=QuantizationWarning),
            isolated(recipe.seed),
            Progress(progress and not data.processes.rank) as shown,
        ):
            with torch.enable_grad():
                graph = capture.export_open(module, data.first, dynamic_shapes, borrows=True)
            if isinstance(module, GraphModule) and PASSED in module.meta:  # it comes from `quantize_together`
                graph.meta[PASSED] = module.meta[PASSED]
            journal, spec = Journal(work_dir, data.processes), objective_of(recipe, spec)
            setup = Setup(
                recipe.seed,
                device,
                recipe.effort != "low",
                progress=shown,
                journal=journal,
                objective=spec,
                max_bytes=recipe.max_bytes or math.inf,
                reserves=True,
            )
            setup = replace(setup, budget=setup.budget.for_high_effort()) if recipe.effort == "high" else setup
            result = tuning.run(module, graph, quantizer, data, recipe, setup, until)
        if recipe.strict and departures(result.diagnostics):
            worst_first = departures(result.report.diagnostics)
            raise QuantizationError(f"With strict=True, {summary(worst_first, 'a run without it')}")
        warn(result.report.diagnostics, "result.report")
        return result


@taking_turns()
def check(
    model: nn.Module | ExportedProgram,
    example: Any,
    *,
    target: str | Target | None = None,
    scheme: str | None = default(AUTO.name),
    dynamic_shapes: Any = None,
    rules: Registry | Iterable[OpQuantRule] = (),
    overrides: Overrides | None = None,
    recipe: Recipe | str | os.PathLike[str] | None = None,
) -> Report:
    """Plan the model without data. It will run whole on the target if the report has no `fallbacks`.

    The model is exported as `quantize` would for the one batch `example`, so a batch size above 1 stays dynamic.
    """
    module = capture.eval_module(model)
    recipe, quantizer = settled(module, recipe, target, overrides, rules, scheme=scheme)
    planner = planner_of(quantizer)
    with warnings.catch_warnings(action="ignore", category=QuantizationWarning), torch.inference_mode(False):
        graph = capture.export_open(module, [Inputs.of(example)], dynamic_shapes, borrows=True)
        adapter.transform(graph, planner)
        plan = planner.plan(graph)
    run = reporting.run_of(reporting.name_of(module), (), recipe.effort, recipe.seed)
    return replace(reporting.report(planner, plan, plan.diagnostics), run=run)


def _to_train(model: nn.Module, quantizer: OpQuantizer, example: Inputs, dynamic_shapes: Any) -> GraphModule:
    """Export `model` and prepare it for quantization-aware training.

    Keyword inputs are taken to come from a tokenizer or a collator, which pads each batch to its own length.
    """
    modes, padded = {part: part.training for part in model.modules()}, bool(example.kwargs) and dynamic_shapes is None

    def prepared_from(example: Inputs, padded: bool) -> GraphModule:
        graph = capture.export_to_train(model, example, dynamic_shapes, padded)
        return _switchable(prepare_qat_pt2e(graph, quantizer), quantizer)

    def at_fixed_length() -> GraphModule:
        device = next((parameter.device for parameter in model.parameters()), None)
        with taking_turns(), torch.inference_mode(False), torch.enable_grad(), restoring(model):
            for part, mode in modes.items():
                part.training = mode
            return prepared_from(example.map(lambda tensor: tensor.to(device)), False)

    prepared = prepared_from(example, padded)
    if padded:
        fall_back_on(prepared, at_fixed_length)
    return prepared


def _resumed(
    result: Result, quantizer: OpQuantizer, example: Inputs, target: Target, training: Mapping[str, bool]
) -> GraphModule:
    if not training["qat"] or state_of(result).target.name != target.name:
        raise QuantizationError("A result of quantize is prepared only to train. Pass qat=True and the same target.")
    capture.require_fit(state_of(result).graph, example)
    quantizer.qat, quantizer.learn_scales, quantizer.distributed = training.values()
    return _switchable(prepare_qat_pt2e(resuming.to_train(result), quantizer), quantizer)


def _switchable(prepared: GraphModule, quantizer: OpQuantizer) -> GraphModule:
    """Return the prepared graph with its diagnostics, and with working `train` and `eval` methods."""
    prepared.meta["diagnostics"] = quantizer.diagnostics
    # Norms and dropouts are folded or are modules, so the modes work and torchao's refusal to switch has no purpose.
    del prepared.train, prepared.eval
    if quantizer.qat:
        equip(prepared)
    return prepared.train(quantizer.qat)
