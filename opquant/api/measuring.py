"""Lowering a result, and judging its program against the float model."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from opquant.analysis.calls import SampleSet
from opquant.analysis.outline import Outline, nodes_of
from opquant.analysis.running import fitted
from opquant.analysis.verification import producer
from opquant.api import lowering
from opquant.api.result import Result, tuned_of
from opquant.calibration.batches import Batches
from opquant.core.diagnostics import Diagnostic, Kind, at
from opquant.core.errors import QuantizationError, require_number
from opquant.core.turns import taking_turns
from opquant.engine.reading import calls_of
from opquant.engine.runner import isolated
from opquant.report.data import Measurement, Source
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
    **options: Any,
) -> LoweredProgram:
    """Do the work of `Result.lower`."""
    require_number("time_limit", time_limit, 0, math.inf)
    tuned, tried_on = tuned_of(result), lowering.EXAMPLE
    with taking_turns(), isolated(result.recipe.seed):
        judged = tuned.judged if batches is None else _given(result, Batches(batches, inputs, tuned.graph, False))
        if example is None:
            example, tried_on = _own_example(result, judged if batches is not None else None)
        program, trial = lowering.compiled(
            result.module, example, target or tuned.quantizer.target, tried_on, **options
        )
        checks = checks_of(program)
        if judged is not None and checks.verified and checks.shapes is not None:
            remedy = lowering.remedy_for(trial.module, target or result.recipe.target)
            measurement, found = trial.measure(tuned.graph, judged, checks.shapes, time_limit, remedy)
            if measurement is not None and measurement.evidence is not None:
                earlier = result.report.evidence
                recalibrated = batches is None and earlier is not None and earlier.recalibrated
                measurement = replace(measurement, evidence=replace(measurement.evidence, recalibrated=recalibrated))
                if any(finding.kind is Kind.DEPARTURE for finding in program.diagnostics):
                    found = []
                found = found or list(_newly_poor(result, measurement))
                program = with_checks(program, found, replace(checks, measurement=measurement))
    return lowering.reported(program, result.report, result.recipe.strict if strict is None else strict)


def _given(result: Result, data: Batches) -> SampleSet:
    graph, objective = tuned_of(result).graph, result.recipe.objective
    outline = Outline.of(graph) if (own := tuned_of(result).judged) is None else own.outline
    calls = [call.to("cpu") for call in itertools.islice(calls_of(graph, outline, data), _MOST_GIVEN)]
    return SampleSet(outline, calls, Source.GIVEN, objective if objective in ("mse", "kl", "cosine") else None)


def _own_example(result: Result, given: SampleSet | None) -> tuple[Any, str]:
    """Return the example that the result holds, and what to call it. The user's data replaces made-up values."""
    tuned = tuned_of(result)
    if tuned.example is None:
        raise QuantizationError("This result holds no example of its inputs. Pass one, as in result.lower(example).")
    if not tuned.example_is_made_up:
        return tuned.example, lowering.EXAMPLE
    if given is not None:
        shapes = accepted(placeholder_values(tuned.graph, tuned.example), ())
        for call in fitted(given.calls[0], shapes, given.outline.is_batched, may_resize=True):
            return arguments_for(tuned.graph, call.inputs), "your data"
    return tuned.example, "a made-up input within its ranges"


def _newly_poor(result: Result, measurement: Measurement) -> Iterator[Diagnostic]:
    known = {output.name for output in result.report.outputs if output.poor}
    remedy = "Calibrate on more data of this kind, or run opquant.diagnose on it"
    for node, output in zip(nodes_of(result.module.graph.output_node()), measurement.outputs, strict=True):
        if output.poor and output.name not in known:
            yield at(
                producer(node), Kind.ACCURACY, f"the program's output {output.name!r} is poor: {output.level}", remedy
            )
