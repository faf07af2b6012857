"""Judging what is added to a language model after quantizing: the rounding of its cache, and its program."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.fx import GraphModule

from opquant.analysis.verification import departure_from_float
from opquant.api import Result
from opquant.api.result import samples_of, state_of
from opquant.core.devices import on_cpu
from opquant.core.diagnostics import Diagnostic, Kind
from opquant.core.inputs import Inputs
from opquant.language import LanguageBackend, Sessions, Window
from opquant.llm import _judging
from opquant.report.data import Evidence, Measurement, Output
from opquant.runtimes.lowered import LoweredProgram, checks_of, with_checks
from opquant.runtimes.reference import Reference
from opquant.targets import Target


def with_cache(result: Result, backend: LanguageBackend) -> tuple[Measurement, list[Diagnostic]] | None:
    """Judge the graph again with its cache's rounding, or return `None` if the cache adds none.

    Return the measurement, and a finding if that rounding makes the logits poor.
    """
    graph, earlier = backend.rounding_as_cached(result.module), result.report.evidence
    if graph is result.module or earlier is None:
        return None
    passages = [_judging.Passage(window, 0, window.shape[1]) for window in _windows(result)]
    rows = (_judging.at_once(_logits(module, backend), passages) for module in (state_of(result).graph, graph))
    outputs = _judging.compared(backend.shape.vocabulary, zip(passages, *rows, strict=True)).outputs()
    remedy = f"Pass cache_bits={backend.CACHE_BITS[0]}"
    return Measurement(outputs, earlier), _newly_poor(
        result, outputs[0], f"with a cache of {backend.cache_bits} bits", remedy
    )


def judged(
    program: LoweredProgram,
    sessions: Sessions,
    result: Result,
    target: Target,
    backend: LanguageBackend,
    seconds: float,
) -> LoweredProgram:
    """Return the program with its figures against the float model, from cached steps on the held-out text."""
    earlier, checks = result.report.evidence, checks_of(program)
    if earlier is None or not checks.verified:
        return program
    offered = _judging.spread(_windows(result))
    with torch.no_grad():
        passages, got = zip(*_judging.stepped(sessions, offered, seconds), strict=True)
    graphs = state_of(result).graph, backend.rounding_as_cached(result.module)
    exact, rounded = (list(_judging.at_once(_logits(graph, backend), passages)) for graph in graphs)
    comparison = _judging.compared(backend.shape.vocabulary, zip(passages, exact, got, strict=True))
    was_cut_short = _judging.is_cut_short(passages, offered)
    evidence = Evidence(comparison.samples, earlier.source, True, earlier.recalibrated, was_cut_short)
    measurement = Measurement(comparison.outputs(), evidence)

    remedy = "Try a scheme or a cache with more bits, and compare model.logits with program.logits on a text"
    findings = _newly_poor(result, measurement.outputs[0], "in the program", remedy)
    if levels := _judging.departure(passages, exact, rounded, got, target.tolerance.negligible):
        findings = [Diagnostic(_judging.NAME, "", departure_from_float(_judging.NAME, *levels), remedy, Kind.DEPARTURE)]
    return with_checks(program, findings, replace(checks, measurement=measurement))


def _windows(result: Result) -> list[Tensor]:
    """Return the ids of the windows on which `quantize` judged the graph. Every decoder takes them first."""
    samples = samples_of(result).judged
    assert samples is not None
    return [call.inputs[0].long() for call in samples.calls if any(call.counted)]


def _logits(graph: GraphModule, backend: LanguageBackend) -> _judging.Logits:
    reference = Reference(on_cpu(graph))
    return lambda ids: reference(Inputs.of(backend.batch(Window(ids, torch.arange(ids.shape[1])[None]))))


def _newly_poor(result: Result, output: Output, where: str, remedy: str) -> list[Diagnostic]:
    if not output.poor or any(earlier.poor for earlier in result.report.outputs):
        return []
    return [Diagnostic(_judging.NAME, "", f"the logits are poor {where}: {output.level}", remedy, Kind.ACCURACY)]
