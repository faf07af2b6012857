"""The calls that take a model from float to a converted graph."""

import math
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e

from opquant.accuracy import plans
from opquant.accuracy.tuned import FLOAT_GRAPH, FloatGraph, Tuned
from opquant.accuracy.tuner import Tuner
from opquant.api.settings import default, ignored, overridden, resumed, settled, values
from opquant.core.diagnostics import Diagnostic, departures, summary, warn
from opquant.core.errors import QuantizationError, QuantizationWarning, require_number
from opquant.core.inputs import Inputs
from opquant.core.turns import taking_turns
from opquant.observers import methods
from opquant.quantizer import OpQuantizer, capture
from opquant.quantizer.calibration import Batches
from opquant.quantizer.recipe import Overrides, Recipe
from opquant.quantizer.validation import validate
from opquant.report import Report
from opquant.rewrites.norms import fold_norms
from opquant.rules import OpQuantRule, Registry
from opquant.targets import Target, get_target
from opquant.training.control import switch_together


@dataclass(frozen=True)
class Result:
    """An ordinary converted graph, with what was found on the way and the recipe that makes it again."""

    module: GraphModule
    diagnostics: list[Diagnostic]
    report: Report
    recipe: Recipe
    _tuned: Tuned = field(repr=False, compare=False)


def prepare(
    model: nn.Module | ExportedProgram | Result,
    example: Any,
    *,
    target: str | Target,
    scheme: str | None = default("8a8w"),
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

    `example` is a tuple of inputs, one tensor or a dict. `overrides` maps a module glob, a module class or an
    operator to a scheme, or to `None` for float. The result's `meta["diagnostics"]` holds the plan's diagnostics.
    The other arguments are those of `OpQuantizer` and `torch.export.export`.

    With `qat`, the batch size stays open unless `dynamic_shapes` is given, and `model` may be the result of
    `quantize`. Training then starts from that result's weights, ranges and precisions. Another `scheme`, or any
    `dynamic_shapes`, is ignored with a warning; other `overrides`, `rules` or another `observer` are an error.
    """
    training = {"qat": qat, "learn_scales": learn_scales, "distributed": distributed}
    settings = {"scheme": scheme, "observer": observer, "strict": strict}
    with taking_turns(), torch.inference_mode(False):
        if isinstance(model, Result):
            if dynamic_shapes is not None:
                ignored("dynamic_shapes=", "a result is exported already, with the sizes that quantize left open")
            quantizer = resumed(model._tuned.quantizer, overrides, rules, settings)
            return _resumed(model._tuned, quantizer, Inputs.of(example), get_target(target), training)
        quantizer = overridden(OpQuantizer(target, rules=rules, **values(settings | training)), overrides)
        if not qat:
            graph = fold_norms(capture.export(capture.eval_module(model), Inputs.of(example), dynamic_shapes))
            return _switchable(prepare_pt2e(graph, quantizer), quantizer)
        module = capture.as_module(model)
        if not module.training and any(
            "Dropout" in name or "BatchNorm" in name for name in (type(part).__name__ for part in module.modules())
        ):
            advice = "In eval mode the model trains without dropout and with frozen norms. Call model.train() first."
            warnings.warn(advice, QuantizationWarning, stacklevel=2)
        graph = capture.export_to_train(module, Inputs.of(example), dynamic_shapes)
        return _switchable(prepare_qat_pt2e(graph, quantizer), quantizer)


def quantize(
    model: nn.Module | ExportedProgram,
    batches: Iterable[Any],
    *,
    target: str | Target | None = None,
    scheme: str | None = default("8a8w"),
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
) -> Result:
    """Calibrate on `batches`, keep each of `Tuner`'s steps that helps, convert and validate. `model` stays as it is.

    A batch is a tuple of inputs, one tensor or a dict; `inputs` maps anything else, such as `(image, label)`, to one
    of those. Without `dynamic_shapes`, the batch size stays open, and so does any size that differs among the first
    batches. The arguments not named here are those of `prepare`.

    Args:
        promote: the largest share of activation elements that may be widened to 16 bits.
        effort: "low" only calibrates, and "high" also learns the rounding.
        spare_bits: the storage that may be added per weight, to widen weights below 8 bits or for small layers on a
            transformer's shortcuts. The default is a quarter of a bit, or none with `strict`.
        metric: scores a model; higher is better. As few activations are widened as keep the score within `tolerance`
            of the float model's. A `promote` above 0 limits their share.
        seed: with the same seed and the same batches, in any order, the result is the same.
        distributed: share the work among the processes of `torch.distributed`, which must all make this call. They
            pass the same batches or a shard each, and all get the result that one process would.
        recipe: a `Recipe` or its file, in place of the target, scheme, overrides and the algorithms' settings. An
            argument that differs from it is an error.
    """
    if (metric is None) != (tolerance is None) or not (metric is None or callable(metric)):
        raise QuantizationError("metric and tolerance go together: a function of a model, and the loss you accept.")
    with taking_turns():
        module = capture.eval_module(model)
        settings = {"strict": strict, "promote": promote, "effort": effort, "spare_bits": spare_bits, "seed": seed}
        recipe, quantizer = settled(
            module, recipe, target, overrides, rules, scheme=scheme, observer=observer, **settings
        )
        if recipe.effort == "low" and recipe.spare_bits and recipe.steps is None:
            ignored("spare_bits=", 'effort="low" only calibrates')
        data = Batches(batches, inputs, module, distributed)
        if metric is not None:
            with torch.no_grad():
                goal = -require_number("tolerance", tolerance, 0, math.inf) + float(metric(module))
        # One summary of the warnings follows for all steps.
        with (
            warnings.catch_warnings(action="ignore", category=QuantizationWarning),
            torch.inference_mode(False),
            torch.random.fork_rng(),
        ):
            graph = capture.export_open(module, data.first, dynamic_shapes)
            tuner = Tuner(graph, quantizer, data, seed=recipe.seed, progress=progress)
            plans.tune(tuner, recipe, promotes=metric is None)
            if metric is not None:
                tuner.promote_until(metric, goal, recipe.promote or 1)
            steps, measured, tuned = tuple(tuner.steps), tuner._measured(), tuner._bench.tuned
            recipe = recipe.model_copy(update={"steps": tuner._decisions})
            del tuner  # and its samples
            converted = convert_pt2e(_switchable(prepare_pt2e(tuned.copy(), quantizer), quantizer))
        converted.meta[FLOAT_GRAPH] = FloatGraph(tuned.graph)
        found = quantizer.diagnostics + validate(converted, quantizer.target, rules=quantizer.rules)
        if recipe.strict and departures(found):
            raise QuantizationError(f"With strict=True, {summary(departures(found), 'a run without it')}")
        warn(found, "result.report")
        return Result(converted, found, replace(quantizer._report(found, measured), steps=steps), recipe, tuned)


@taking_turns()
def check(
    model: nn.Module | ExportedProgram,
    example: Any,
    *,
    target: str | Target | None = None,
    scheme: str | None = default("8a8w"),
    dynamic_shapes: Any = None,
    rules: Registry | Iterable[OpQuantRule] = (),
    overrides: Overrides | None = None,
    recipe: Recipe | str | os.PathLike[str] | None = None,
) -> Report:
    """Plan the model without data. It will run whole on the target if the report has no `fallbacks`.

    The model is exported as `quantize` would for the one batch `example`, so a batch size above 1 stays open.
    """
    module = capture.eval_module(model)
    _, quantizer = settled(module, recipe, target, overrides, rules, scheme=scheme)
    quantizer.strict = False
    with warnings.catch_warnings(action="ignore", category=QuantizationWarning), torch.inference_mode(False):
        graph = capture.export_open(module, [Inputs.of(example)], dynamic_shapes)
        quantizer.annotate(quantizer.transform_for_annotation(graph))
    return quantizer.report


def _resumed(
    tuned: Tuned, quantizer: OpQuantizer, example: Inputs, target: Target, training: Mapping[str, bool]
) -> GraphModule:
    if not training["qat"] or tuned.quantizer.target.name != target.name:
        raise QuantizationError("A result of quantize is prepared only to train. Pass qat=True and the same target.")
    capture.require_fit(tuned.graph, example)
    quantizer.qat, quantizer.learn_scales, quantizer.distributed = training.values()
    return _switchable(prepare_qat_pt2e(tuned.copy_to_train(), quantizer), quantizer)


def _switchable(prepared: GraphModule, quantizer: OpQuantizer) -> GraphModule:
    prepared.meta["diagnostics"] = quantizer.diagnostics
    # Norms and dropouts are folded or are modules, so the modes work and torchao's refusal to switch has no purpose.
    del prepared.train, prepared.eval
    if quantizer.qat:
        switch_together(prepared)
    return prepared.train(quantizer.qat)
