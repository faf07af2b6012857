"""Judging the converted graph against the float model, and explaining an output that is poor."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule

from opquant.analysis.calls import Call, SampleSet
from opquant.analysis.compare import Comparison, tensors_of
from opquant.calibration.encodings import Encodings
from opquant.calibration.findings import overflows
from opquant.core import memory
from opquant.core.diagnostics import Diagnostic, Kind, at
from opquant.engine import finishing, samples
from opquant.engine.executor import IN_FLOAT, Executor
from opquant.engine.reserving import call_of
from opquant.engine.samples import Sample
from opquant.engine.simulation import Simulation
from opquant.engine.thresholds import MEDIUM_SHARE
from opquant.judging.attribution import Costs
from opquant.judging.blame import ALIKE, Blame
from opquant.planning.plan import node_of, tensor_of
from opquant.planning.state import State
from opquant.report.data import Evidence, Measurement, Output, Source, Suggestion
from opquant.runtimes.reference import Reference, arguments_for

_MOST_BLAMED = 2  # outputs; the others mostly share their cause


class Judgement(NamedTuple):
    """The graph to ship with its state and encodings, its figures, and the samples on which to judge its program."""

    converted: GraphModule
    state: State
    encodings: Encodings
    measurement: Measurement
    samples: SampleSet
    findings: list[Diagnostic]
    suggestions: list[Suggestion]


def judge(sim: Simulation, exported: GraphModule, costs: Costs, may_recalibrate: bool) -> Judgement:
    """Convert the graph, and compare it with `exported`, the model's graph from before any rewrite.

    Ranges that come from calibration alone then take the reserved samples in too, if that does no harm. After a step,
    a graph has biases and codes that fit its present ranges, so it ships as it was judged, unless those samples
    mend a poor output. `costs` help to explain a poor output.
    """
    chosen = _samples_to_judge(sim)
    compared = _comparer(sim, exported, chosen)
    comparison = compared(converted := finishing.converted(sim))
    outputs, recalibrated = comparison.outputs(), False
    is_poor = any(output.poor for output in outputs)
    if sim.context.reserve.reserved and may_recalibrate and (is_poor or not sim.state.steps):
        del converted  # a large model has no room for two
        converted = finishing.converted(candidate := finishing.with_reserve(sim))
        recalibrated = _is_no_worse(compared(converted).outputs(), outputs)
        if recalibrated and is_poor and not samples.state(sim.state.graph):
            # An outlier among the reserved samples hides what its range does to ordinary ones.
            ordinary = _comparer(sim, exported, _calibration_samples(sim))(converted)
            recalibrated = not any(output.poor for output in ordinary.outputs())
        if recalibrated:
            sim = candidate
        else:
            del converted
            converted = finishing.converted(sim)
    del compared

    source = sim.context.reserve.source if sim.context.reserve.reserved else Source.CALIBRATION
    findings, suggestions = (
        _uncovered(sim, outputs) if is_poor and recalibrated else _explained(sim, chosen, outputs, costs)
    )
    final = finishing.finalized(sim)
    for overflow in itertools.islice(overflows(final.encodings), 1):
        reason = f"the program will compute with infinities at {overflow.node!r}, which the graph does not show"
        findings.append(replace(overflow, kind=Kind.ACCURACY, reason=reason))
    return Judgement(
        converted,
        finishing.final_state(final),
        final.encodings,
        Measurement(outputs, Evidence(comparison.samples, source, recalibrated=recalibrated)),
        SampleSet(sim.outline, [call.to("cpu") for _, call in chosen], source, sim.context.criterion.name),
        findings,
        suggestions,
    )


def _comparer(
    sim: Simulation, exported: GraphModule, chosen: Sequence[tuple[Sample, Call]]
) -> Callable[[GraphModule], Comparison]:
    """Return a function that compares a converted graph with the float model on the `chosen` samples."""
    calls, wanted = [call for _, call in chosen], list(_outputs(sim, exported, chosen))
    return lambda graph: Comparison.of(
        sim.outline, calls, wanted, _outputs(sim, graph, chosen), sim.context.criterion.name
    )


def _is_no_worse(outputs: Sequence[Output], before: Sequence[Output]) -> bool:
    """Tell whether no output is poor, and the standing has not dropped by more than the chance of another grid."""
    standing = min((output.standing.rank for output in before), default=0)
    return not any(
        new.poor or (new.standing.rank < standing and new.sqnr < old.sqnr - ALIKE)
        for new, old in zip(outputs, before, strict=True)
    )


def _samples_to_judge(sim: Simulation) -> list[tuple[Sample, Call]]:
    """Return the samples of the verdict: the reserved ones, or else a few of those that set the ranges.

    A model that keeps state runs on all batches in their order, so that errors can build up. Only the reserved
    ones are scored.
    """
    reserved, seen = sim.context.reserve.reserved, set[int]()
    if samples.state(sim.state.graph):
        ordered = sorted(sim.context.all_samples, key=lambda sample: sample.origin[0] if sample.origin else 0)
        chosen = [(sample, call_of(sample, sim.outline, seen)) for sample in sim.context.fit_subset(1, ordered)]
        if not reserved:
            return chosen
        counted = {id(sample): call.counted for sample, call in reserved}
        return [
            (sample, replace(call, counted=counted.get(id(sample), [False] * len(call.counted))))
            for sample, call in chosen
        ]
    return reserved or _calibration_samples(sim)


def _calibration_samples(sim: Simulation) -> list[tuple[Sample, Call]]:
    """Return a few of the samples that set the ranges. They can only show that a result is poor, and a few do that."""
    seen: set[int] = set()
    singles = sim.context.fit_subset(MEDIUM_SHARE, sim.context.reserve.left)[: sim.room_for_outputs]
    chosen = [(sample, call_of(sample, sim.outline, seen)) for sample in singles]
    return [(sample, call) for sample, call in chosen if any(call.counted)]


def _outputs(sim: Simulation, graph: GraphModule, chosen: Sequence[tuple[Sample, Call]]) -> Iterator[list[Tensor]]:
    """Run `graph` on the `chosen` samples, one at a time, since a language model's outputs are large."""
    memory.release()
    torch.default_generator.manual_seed(sim.context.seed)  # for a model that draws random numbers
    if samples.state(sim.state.graph):
        reference = Reference(graph)
        return (tensors_of(reference(arguments_for(graph, call.inputs))) for _, call in chosen)
    executor, inputs = Executor(graph, sim.context.device, sim.context.budget), graph.graph.find_nodes(op="placeholder")
    starts = [Sample(zip(inputs, call.inputs, strict=True)) for _, call in chosen]
    for start, (sample, _) in zip(starts, chosen, strict=True):
        start.origin = sample.origin  # a reserved batch runs here first, and an error must name it
    return map(executor.outputs, executor.run_all(starts, lambda _: IN_FLOAT, around=Sample.explained))


def _uncovered(sim: Simulation, outputs: Sequence[Output]) -> tuple[list[Diagnostic], list[Suggestion]]:
    """Explain outputs that are poor only because the reserved samples lie outside the ranges of the others."""
    cause = "The held-out samples lie far outside the ranges of the others, so new inputs may pass the shipped ones too"
    remedy = "Calibrate on more samples, with several of each kind, or remove those that are faults in the data"
    return _for_each_poor(sim, outputs, cause, remedy), []


def _explained(
    sim: Simulation, chosen: Sequence[tuple[Sample, Call]], outputs: Sequence[Output], costs: Costs
) -> tuple[list[Diagnostic], list[Suggestion]]:
    """Return a finding for each poor output, with the rounding that costs it most, and the settings that helped."""
    if sim.context.has_reference:
        return _far_from_reference(sim, outputs), []
    poor = sorted((index for index, output in enumerate(outputs) if output.poor), key=lambda at: outputs[at].urgency())
    causes = [Blame(sim, index, chosen).cause(costs) for index in poor[:_MOST_BLAMED]]
    findings = []
    for place, index in enumerate(poor):
        point, (remedy, _) = causes[min(place, len(causes) - 1)]
        if point is None or place >= len(causes):
            findings.append(at(sim.outputs[index], Kind.ACCURACY, _complaint(outputs[index]), remedy))
        else:
            slot = next(slot for slot, other in sim.points.items() if other is point)
            is_stored = point.name in sim.plan.constant_nodes
            what = f"the constant {point.name!r}" if is_stored else "this tensor"
            cause = f"{_complaint(outputs[index])}. Rounding {what} to {point.format} costs most"
            findings.append(at(node_of(slot) if is_stored else tensor_of(slot), Kind.ACCURACY, cause, remedy))
    by_setting = {setting.python: setting for _, (_, setting) in reversed(causes) if setting}
    return findings, list(by_setting.values())


def _far_from_reference(sim: Simulation, outputs: Sequence[Output]) -> list[Diagnostic]:
    """Return a finding for each poor output. No rounding is blamed, since the reference has other weights."""
    cause = "It is judged against the reference, so training may be the cause as well as rounding"
    remedy = "Leave reference= out to see what rounding alone does, and score the model on labelled data"
    return _for_each_poor(sim, outputs, cause, remedy)


def _for_each_poor(sim: Simulation, outputs: Sequence[Output], cause: str, remedy: str) -> list[Diagnostic]:
    """Return a finding with the same cause and remedy for each poor output."""
    poor = ((node, output) for node, output in zip(sim.outputs, outputs, strict=True) if output.poor)
    return [at(node, Kind.ACCURACY, f"{_complaint(output)}. {cause}", remedy) for node, output in poor]


def _complaint(output: Output) -> str:
    return f"the output {output.name!r} is poor: {output.level}"
