"""Judging what is added to a language model after quantizing: the rounding of its cache, and its program."""

from dataclasses import replace

import torch
from torch.fx import GraphModule

from opquant.analysis.verification import departure_from_float
from opquant.api import Result
from opquant.api.result import samples_of, state_of
from opquant.core.devices import on_cpu
from opquant.core.diagnostics import Diagnostic, Kind
from opquant.core.inputs import Inputs, digest
from opquant.core.torch_private import pytree
from opquant.language import LanguageBackend, Sessions, Window
from opquant.llm import _judging
from opquant.llm._saving import Parts
from opquant.report.data import Evidence, Measurement, Output
from opquant.runtimes.lowered import LoweredProgram, checks_of, with_checks
from opquant.runtimes.reference import Reference


def as_cached(parts: Parts) -> tuple[Measurement, list[Diagnostic]] | None:
    """Judge the graph again as it will run: with its cache's rounding, and on no row that belongs to an image.

    Return the measurement, and a finding if the logits are poor only now. Return `None` if neither makes a difference.
    """
    result, backend = parts.result, parts.backend
    graph, earlier = backend.rounding_as_cached(result.module), result.report.evidence
    if (graph is result.module and not backend.shape.images) or earlier is None or not (windows := _windows(parts)):
        return None
    passages = [_judging.Passage(window, window.prompt - 1, window.tokens.shape[1]) for window in windows]
    rows = (_judging.at_once(_logits(module, backend), passages) for module in (state_of(result).graph, graph))
    comparison = _judging.compared(backend.shape.vocabulary, zip(passages, *rows, strict=True))
    outputs = comparison.outputs()
    where, remedy = f"with a cache of {backend.cache_bits} bits", f"Pass cache_bits={backend.CACHE_BITS[0]}"
    if graph is result.module:
        where, remedy = "on the text after an image", "Try a scheme with more bits"
    return Measurement(
        outputs, replace(earlier, samples=comparison.samples) if backend.shape.images else earlier
    ), _newly_poor(result, outputs[0], where, remedy)


def judged(program: LoweredProgram, sessions: Sessions, parts: Parts, seconds: float) -> LoweredProgram:
    """Return the program with its figures against the float model, from cached steps on the held-out text."""
    result, target, backend, *_ = parts
    earlier, checks = result.report.evidence, checks_of(program)
    if earlier is None or not checks.verified or not parts.windows or not (windows := _windows(parts)):
        return program
    offered = _judging.spread(windows)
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


def _windows(parts: Parts) -> list[Window]:
    """Return the windows on which `quantize` judged the graph, with positions that skip nothing."""
    samples = samples_of(parts.result).judged
    assert samples is not None
    calls, shape = [call for call in samples.calls if any(call.counted)], parts.backend.shape
    if shape.encoder or shape.images:  # another process may have given some of the samples, and holds their source
        known = {digest(pytree.tree_leaves(parts.backend.batch(window)), ""): window for window in parts.windows}
        windows = [window for call in calls if (window := known.get(digest(list(call.inputs), "")))]
    else:
        windows = [Window(call.inputs[0].long(), call.inputs[0]) for call in calls]
    return [window._replace(positions=torch.arange(window.tokens.shape[1])[None]) for window in windows]


def _logits(graph: GraphModule, backend: LanguageBackend) -> _judging.Logits:
    reference = Reference(on_cpu(graph))
    return lambda window: reference(Inputs.of(backend.batch(window)))


def _newly_poor(result: Result, output: Output, where: str, remedy: str) -> list[Diagnostic]:
    if not output.poor or any(earlier.poor for earlier in result.report.outputs):
        return []
    return [Diagnostic(_judging.NAME, "", f"the logits are poor {where}: {output.level}", remedy, Kind.ACCURACY)]
