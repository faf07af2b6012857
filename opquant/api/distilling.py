"""`distill`: training a result of `quantize` on its float model's outputs."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch

from opquant.algorithms.distillation import Distill
from opquant.api import resuming, tuning
from opquant.api.recipe import objective_of
from opquant.api.result import Result, quantizer_of, samples_of
from opquant.api.settings import values, working_device
from opquant.calibration.batches import Batches
from opquant.core.diagnostics import warn
from opquant.core.errors import QuantizationError, QuantizationWarning
from opquant.core.progress import Progress
from opquant.core.turns import taking_turns
from opquant.engine.context import Setup
from opquant.engine.isolation import isolated
from opquant.engine.runner import Runner
from opquant.engine.starting import resume


def distill(
    result: Result,
    batches: Iterable[Any],
    *,
    inputs: Callable[[Any], Any] | None = None,
    updates: int | None = None,
    rate: float = 1.0,
    seed: int = 0,
    objective: Callable[..., Any] | None = None,
    progress: bool = True,
    distributed: bool = True,
    device: torch.device | str | None = None,
) -> Result:
    """Train the quantized model to give the float model's results on `batches`, which need no labels.

    Returns a new result with the same formats. A fifth of the batches is the validation set, and training that gains
    nothing on it is dropped with a warning. The arguments not named here are those of `quantize`.

    Args:
        updates: optimizer steps, each on about 8 examples or one batch. The default makes two passes over the data,
            in 100 to 2,000 steps.
        rate: a factor on all learning rates.
        seed: decides the order of the batches. The validation set is the same with any seed.
        objective: if `quantize` had a function as its objective, that function again.
    """
    if not isinstance(result, Result):
        raise QuantizationError(
            f"distill takes the result of opquant.quantize or opquant.load, not {type(result).__name__}."
        )
    step, recipe = Distill(**values({"updates": updates, "rate": rate, "seed": seed})), result.recipe
    if objective is not None and recipe.objective != "own":
        raise QuantizationError("distill keeps the result's objective. To change that, pass objective= to quantize.")
    spec, device = objective_of(recipe, objective), working_device(device)
    with (
        taking_turns(),
        warnings.catch_warnings(action="ignore", category=QuantizationWarning),
        isolated(recipe.seed),
    ):
        state = resuming.state_to_resume(result)
        data = Batches(batches, inputs, state.graph, distributed)
        with Progress(progress and not data.processes.rank) as shown:
            setup = Setup(
                recipe.seed, device, progress=shown, objective=spec, reserves=True, spent=samples_of(result).spent
            )
            runner = Runner(resume(state, data, setup))
            if not runner.simulation.context.all_validation:
                raise QuantizationError("distill needs a second batch, to check its training on. Pass more batches.")
            shown.expect(step.cost)
            outcome = runner.run(step)
            name = result.report.run.model if result.report.run else ""
            distilled = tuning.finish(runner, state.graph, quantizer_of(result), data, recipe, name, False)
    if not outcome.kept:
        message = (
            f"Distillation gained nothing on the validation batches ({outcome.detail}), so the model is as it was."
        )
        warnings.warn(f"{message} More batches or a lower rate= may help.", QuantizationWarning, stacklevel=2)
    warn(distilled.report.diagnostics, "result.report")
    steps = [*(recipe.steps or ()), *(distilled.recipe.steps or ())]
    return replace(
        distilled,
        report=replace(distilled.report, steps=(*result.report.steps, outcome), float_bytes=result.report.float_bytes),
        recipe=distilled.recipe.model_copy(update={"steps": steps}),
    )
