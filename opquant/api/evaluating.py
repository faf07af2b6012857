"""`evaluate`: judging a converted module, a program or a saved file on the user's own test data."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import GraphModule

from opquant.analysis.calls import Call
from opquant.analysis.compare import Comparison, tensors_of
from opquant.analysis.outline import Outline
from opquant.analysis.running import fitted, within
from opquant.api.candidates import Candidate, candidate_for
from opquant.calibration.batches import Batches
from opquant.core import constants
from opquant.core.diagnostics import Diagnostic, Kind
from opquant.core.errors import QuantizationError, QuantizationWarning, first_line, require_number
from opquant.core.memory import is_out_of_memory
from opquant.core.ownership import restoring
from opquant.core.progress import Progress
from opquant.core.turns import taking_turns
from opquant.engine import outputs, samples
from opquant.engine.isolation import isolated
from opquant.engine.reading import calls_of, outline_for, source_of
from opquant.quantizer import capture, reporting
from opquant.report import Report
from opquant.report.data import Evidence, Measurement, Score
from opquant.runtimes.reference import Reference, arguments_for


def evaluate(
    model: nn.Module | ExportedProgram,
    quantized: Any,
    batches: Iterable[Any],
    *,
    inputs: Callable[[Any], Any] | None,
    metric: Callable[[nn.Module], float] | None,
    tolerance: float | None,
    objective: str | None,
    time_limit: float,
    progress: bool,
) -> Report:
    """Do the work of `opquant.evaluate` for a model whose inputs and outputs are those of one call."""
    with taking_turns(), isolated(0):
        module = capture.eval_module(model)
        data = Batches(batches, inputs, module, False)
        with warnings.catch_warnings(action="ignore", category=QuantizationWarning), torch.enable_grad():
            graph = capture.export_open(module, data.first, None, borrows=True)
        candidate, outline = candidate_for(quantized, graph), outline_for(graph, data)
        with Progress(progress) as shown:
            shown.stage("evaluate", 1)
            measurement = _measured(module, graph, outline, candidate, data, objective, time_limit, shown)
        run = reporting.run_of(reporting.name_of(module), (), "", 0)
        report = replace(candidate.report, run=run).with_measurement(measurement)
        if metric is None:
            return report
        with _keeping_state(module, graph):
            float_score = float(metric(module))
        with _keeping_state(candidate.module, graph):
            return scored(
                report, Score(float_score, float(metric(candidate.for_any_batch_size(graph, outline)))), tolerance
            )


def scored(report: Report, score: Score, tolerance: float | None) -> Report:
    """Return the report with the user's score, and with a finding if that has fallen by more than `tolerance`."""
    if tolerance is None or score.quantized >= score.float_model - tolerance:
        return replace(report, score=score)
    reason = f"your metric gives {score}, which is more than {tolerance:g} apart"
    remedy = "Pass this metric= and tolerance= to quantize, on validation data, and it widens what it must"
    missed = Diagnostic("output", "", reason, remedy, Kind.ACCURACY)
    return replace(report, score=score, diagnostics=(missed, *report.diagnostics))


def require_settings(metric: object, tolerance: float | None, objective: object, time_limit: float) -> None:
    """Refuse arguments of `opquant.evaluate` that make no sense."""
    if not (metric is None or callable(metric)) or (metric is None and tolerance is not None):
        raise QuantizationError("metric= takes a function that scores a model, and tolerance= needs one.")
    if callable(objective):
        raise QuantizationError('Here objective= takes "kl", "cosine" or "mse". Pass a score of your own as metric=.')
    outputs.require_objective(objective)
    require_number("tolerance", 0 if tolerance is None else tolerance, 0, math.inf)
    require_number("time_limit", time_limit, 0, math.inf)


def _measured(
    model: nn.Module,
    graph: GraphModule,
    outline: Outline,
    candidate: Candidate,
    data: Batches,
    objective: str | None,
    seconds: float,
    progress: Progress,
) -> Measurement:
    has_state = bool(samples.state(graph))
    comparison, reference = Comparison(outline, objective), Reference(graph)

    def offered() -> Iterator[Call]:
        for call in calls_of(graph, outline, data, progress):
            # A call that cannot be made to fit goes on as it is, and the program says what is wrong with it.
            parts = fitted(call, candidate.shapes, outline.is_batched) if candidate.shapes else []
            yield from (part for part in parts or [call] if has_state or any(part.counted))

    def in_float(call: Call) -> list[Tensor]:
        arguments = arguments_for(graph, call.inputs).map(torch.clone)
        with _explained("float model", graph, [call]):
            # The graph of a bfloat16 model computes in float32, as the quantized one does.
            returned = reference(arguments) if constants.is_half(model) else model(*arguments.args, **arguments.kwargs)
        return [tensor.clone() for tensor in tensors_of(returned)]

    def run(calls: Sequence[Call]) -> list[list[Tensor]]:
        with _explained("quantized model", graph, calls):
            return candidate.run([arguments_for(graph, call.inputs).map(torch.clone) for call in calls])

    remaining = offered()
    with _keeping_state(model, graph), _keeping_state(candidate.module, graph):
        for call, got in within(seconds, run, remaining, has_state and candidate.restarts):
            wanted = in_float(call)
            _require_same_shapes(outline, wanted, got)
            comparison.add(call, wanted, got)
    was_cut_short = next(remaining, None) is not None
    evidence = Evidence(
        comparison.samples,
        source_of(graph, outline, data, candidate.spent),
        candidate.is_program,
        was_cut_short=was_cut_short,
    )
    return Measurement(comparison.outputs(), evidence)


def _require_same_shapes(outline: Outline, wanted: Sequence[Tensor], got: Sequence[Tensor]) -> None:
    for spec, exact, other in zip(outline.outputs, wanted, got, strict=False):
        if exact.shape != other.shape and not spec.is_selection:
            raise QuantizationError(
                f"The float model's {spec.name!r} has the shape {list(exact.shape)}, and the quantized one's "
                f"{list(other.shape)}. Pass the model that it was made from."
            )


def _keeping_state(module: nn.Module, graph: GraphModule) -> contextlib.AbstractContextManager[None]:
    """Put a module's buffers back afterwards, if the model writes any."""
    return restoring(module) if samples.state(graph) else contextlib.nullcontext()


@contextlib.contextmanager
def _explained(subject: str, graph: GraphModule, calls: Sequence[Call]) -> Iterator[None]:
    try:
        yield
    except (AssertionError, IndexError, RuntimeError, TypeError, ValueError) as error:
        if isinstance(error, QuantizationError) or is_out_of_memory(error):
            raise
        shapes = " or ".join(dict.fromkeys(str(arguments_for(graph, call.inputs)) for call in calls))
        raise QuantizationError(
            f"The {subject} cannot take a batch of {shapes}: {first_line(error)}. "
            "Pass batches like those that it was quantized with."
        ) from error
