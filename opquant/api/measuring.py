"""Lowering a result, and judging its program against the float model."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from torch import nn

from opquant.analysis.calls import SampleSet
from opquant.analysis.outline import nodes_of
from opquant.analysis.running import fitted
from opquant.analysis.verification import Trial, findings_on
from opquant.api import lowering
from opquant.api.result import Result, samples_of, state_of, with_first_state
from opquant.api.resuming import float_model
from opquant.calibration.batches import Batches
from opquant.core.errors import QuantizationError, require_number
from opquant.core.turns import taking_turns
from opquant.engine.isolation import isolated
from opquant.engine.reading import calls_of, outline_for, source_of
from opquant.report.data import Source
from opquant.runtimes.lowered import LoweredProgram, checks_of, with_checks
from opquant.runtimes.reference import arguments_for, placeholder_values
from opquant.runtimes.shapes import accepted
from opquant.targets import Target

_MOST_GIVEN = 256  # batches of the user's data that are held for a program; `evaluate` takes any number


def lower_result(
    result: Result,
    example: Any,
    batches: Iterable[Any] | None,
    inputs: Callable[[Any], Any] | None,
    time_limit: float,
    *,
    target: str | Target | None = None,
    strict: bool | None = None,
    timed: bool | nn.Module = False,
    **options: Any,
) -> LoweredProgram:
    """Do the work of `Result.lower`."""
    require_number("time_limit", time_limit, 0, math.inf)
    graph, tried_on, chip = state_of(result).graph, lowering.EXAMPLE, target or state_of(result).target
    if timed is not False:
        lowering.require_one_native_method(result.module, chip)
    with taking_turns():
        with isolated(result.recipe.seed):
            judged = (
                samples_of(result).judged if batches is None else _given(result, Batches(batches, inputs, graph, False))
            )
        if example is None:
            example, tried_on = _own_example(result, None if batches is None else judged)
        module = with_first_state(result.module, graph)
        program, trial = lowering.compiled(module, example, chip, tried_on, **options)
        if judged is not None and checks_of(program).verified:
            remedy = lowering.remedy_for(module, target or result.recipe.target)
            with isolated(result.recipe.seed):
                program = _measured(result, program, trial, judged, time_limit, remedy)
        if timed is not False:
            model = with_first_state(float_model(result), graph) if timed is True else timed
            program = lowering.profiled(program, model, example, chip, **options)
    return lowering.reported(program, result.report, result.recipe.strict if strict is None else strict, depth=1)


def _measured(
    result: Result, program: LoweredProgram, trial: Trial, judged: SampleSet, seconds: float, remedy: str
) -> LoweredProgram:
    checks = checks_of(program)
    measurement, departed = trial.measure(state_of(result).graph, judged, checks.shapes or (), seconds, remedy)
    if measurement is None or measurement.evidence is None:
        return program
    if judged.source is Source.HELD_OUT and result.report.evidence and result.report.evidence.recalibrated:
        measurement = replace(measurement, evidence=replace(measurement.evidence, recalibrated=True))
    known = {output.name for output in result.report.outputs if output.poor}
    findings = findings_on(
        measurement, departed, program.diagnostics, nodes_of(result.module.graph.output_node()), known
    )
    return with_checks(program, findings, replace(checks, measurement=measurement))


def _given(result: Result, data: Batches) -> SampleSet:
    graph, objective = state_of(result).graph, result.recipe.objective
    outline = outline_for(graph, data) if (own := samples_of(result).judged) is None else own.outline
    calls = [call.to("cpu") for call in itertools.islice(calls_of(graph, outline, data), _MOST_GIVEN)]
    source = source_of(graph, outline, data, samples_of(result).spent)
    return SampleSet(outline, calls, source, objective if objective in ("mse", "kl", "cosine") else None)


def _own_example(result: Result, given: SampleSet | None) -> tuple[Any, str]:
    """Return the example that the result holds, and what to call it. The user's data replaces its values."""
    graph, samples = state_of(result).graph, samples_of(result)
    if given is not None:
        shapes = accepted(placeholder_values(graph, samples.example), ()) if samples.example else ()
        call, *_ = fitted(given.calls[0], shapes, given.outline.is_batched, may_resize=True) or given.calls
        return arguments_for(graph, call.inputs), "your data"
    if samples.example is None:
        raise QuantizationError("This result holds no example of its inputs. Pass one, or some data as batches=.")
    return samples.example, "a made-up input within its ranges" if samples.example_is_made_up else lowering.EXAMPLE
