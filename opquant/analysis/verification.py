"""Trying a lowered program beside its graph and the float model, and leaving it as it was."""

import inspect
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from opquant.analysis.calls import Call, SampleSet
from opquant.analysis.compare import Comparison, tensors_of
from opquant.analysis.departures import Departure, Expectation, draws, negligible_error
from opquant.analysis.draws import ShiftedDraw
from opquant.analysis.further import further_from_float
from opquant.analysis.outline import nodes_of
from opquant.analysis.running import fitted, within
from opquant.core import diagnostics
from opquant.core import graph as fx
from opquant.core.constants import copy_of
from opquant.core.devices import on_cpu
from opquant.core.diagnostics import Diagnostic, Kind
from opquant.core.errors import QuantizationError, SimulatorError, first_line
from opquant.core.inputs import Inputs
from opquant.core.memory import is_out_of_memory
from opquant.core.provenance import module_path
from opquant.core.qdq import is_dequantize, is_quantize
from opquant.core.torch_private import pytree
from opquant.report.data import Evidence, Measurement, Source
from opquant.runtimes import Tolerance
from opquant.runtimes.program import OwnProgram, Program
from opquant.runtimes.reference import Reference, arguments_for
from opquant.runtimes.shapes import Shapes

_UNVERIFIED = "the program is unverified"


@dataclass(frozen=True)
class Trial:
    """A program with the graph that it was compiled from. `compile` makes another program of such a graph."""

    program: Program
    module: GraphModule
    compile: Callable[[GraphModule], Program]
    tolerance: Tolerance

    def verify(self, example: Inputs, remedy: str) -> list[Diagnostic]:
        """Return a finding for each output that departs from the graph's, or a note if there is no telling."""
        try:
            expectation = Expectation(self.module, example, self.tolerance)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            cause = f"the graph itself fails on the example: {first_line(error)}"
            return [self._unverified(cause, "Pass an example with real values, such as a calibration batch")]
        try:
            departures = self.departures(expectation)
        except SimulatorError as error:
            return [self._unverified(first_line(error), "Compare its outputs on a device with the graph's")]
        return _findings(departures, expectation.reference, remedy)

    def departures(self, expectation: Expectation) -> list[Departure]:
        """Raises `SimulatorError` if only a device can run the program, and `QuantizationError` if nothing can."""
        return expectation.departures(self._results(expectation.calls, expectation.reference.has_state, "its example"))

    def measure(
        self, float_graph: GraphModule, samples: SampleSet, shapes: Shapes, seconds: float, remedy: str
    ) -> tuple[Measurement | None, list[Diagnostic]]:
        """Compare the program with the float model on as many `samples` as fit into so many `seconds`.

        Also returns a departure for each output in which the program is clearly further from float than its graph.
        """
        outline, has_state = samples.outline, any(map(fx.is_state_write, self.module.graph.nodes))
        offered = [part for call in samples.calls for part in fitted(call, shapes, outline.is_batched, may_resize=True)]

        def run(calls: Sequence[Call]) -> list[list[Tensor]]:
            inputs = [arguments_for(self.module, call.inputs) for call in calls]
            return list(map(tensors_of, self._results(inputs, has_state, "a sample")))

        done = list(within(seconds, run, offered, has_state))
        if not done:
            return None, []
        calls, got, source = [call for call, _ in done], [outputs for _, outputs in done], samples.source
        if not any(any(call.counted) for call in calls):  # a run with state has ended before its first held-out sample
            calls, source = [replace(call, counted=[True] * len(call.counted)) for call in calls], Source.CALIBRATION
        inputs = [arguments_for(self.module, call.inputs) for call in calls]
        run_float, run_graph = Reference(on_cpu(float_graph)), Reference(self.module)
        exact, rounded = ([tensors_of(runner(own)) for own in inputs] for runner in (run_float, run_graph))
        comparison = Comparison.of(outline, calls, exact, got, samples.objective)
        evidence = Evidence(comparison.samples, source, of_program=True, was_cut_short=len(done) < len(offered))

        nodes = nodes_of(self.module.graph.output_node())
        drawn = (list(map(tensors_of, results)) for results in draws(ShiftedDraw, self.module, self.tolerance, inputs))
        negligible = [negligible_error(node, self.tolerance) for node in nodes]
        departures = [
            Departure(nodes[index], departure_from_float(outline.outputs[index].name, program, graph))
            for index, program, graph in further_from_float(outline, calls, exact, rounded, got, drawn, negligible)
        ]
        return Measurement(comparison.outputs(), evidence), _findings(departures, run_graph, remedy)

    def _results(self, calls: Sequence[Inputs], has_state: bool, subject: str) -> Sequence[Any]:
        """Return what `calls` in a row give from the program's first state."""
        try:
            with torch.no_grad():
                return self._tried([call.map(torch.clone) for call in calls], has_state)
        except SimulatorError:
            raise
        except (NotImplementedError, ImportError) as error:
            raise SimulatorError(f"there is no runtime for it here ({first_line(error)})") from error
        except Exception as error:
            cause = str(error).rstrip(".") if isinstance(error, QuantizationError) else first_line(error)
            raise QuantizationError(
                f"The lowered program cannot run {subject}. {cause}. To have the program anyway, pass verify=False."
            ) from error

    def _tried(self, calls: Sequence[Inputs], has_state: bool) -> Sequence[Any]:
        program = self.program
        if isinstance(program, OwnProgram):
            return program.trial(calls)
        if has_state:
            # Nothing resets another team's program, and it may write the module's own buffers. A second one is spent.
            fx.own_tensors(spare := copy_of(self.module))
            program = self.compile(spare)
        return [
            pytree.tree_map_only(Tensor, torch.clone, run_by_signature(program, self.module, call)) for call in calls
        ]

    def _unverified(self, cause: str, remedy: str) -> Diagnostic:
        return diagnostics.at(self.module.graph.output_node(), Kind.NOTE, f"{_UNVERIFIED}: {cause}", remedy)


def has_run(findings: Sequence[Diagnostic]) -> bool:
    """Tell whether `Trial.verify` could run the program for which it found these."""
    return not any(finding.reason.startswith(_UNVERIFIED) for finding in findings)


def findings_on(
    measurement: Measurement,
    departed: Sequence[Diagnostic],
    earlier: Sequence[Diagnostic],
    nodes: Sequence[Node],
    known_poor: Container[str],
) -> list[Diagnostic]:
    """Return what a program's figures add to the `earlier` findings: a departure, or else its newly poor outputs."""
    if any(getattr(finding, "kind", None) is Kind.DEPARTURE for finding in earlier):
        return []
    remedy = "Calibrate on more data of this kind, or run opquant.diagnose on it"
    return list(departed) or [
        diagnostics.at(
            producer(node), Kind.ACCURACY, f"the program's output {output.name!r} is poor: {output.level}", remedy
        )
        for node, output in zip(nodes, measurement.outputs, strict=True)
        if output.poor and output.name not in known_poor
    ]


def departure_from_float(output: str, program: float, graph: float) -> str:
    """Say that a program's output has a far lower SQNR against the float model than its graph's."""
    return f"the program's output {output!r} has {program:.0f} dB against the float model, and its graph's {graph:.0f}"


def run_by_signature(program: Program, module: torch.nn.Module, call: Inputs) -> Any:
    """Run a program on the arguments of `module`. One that takes no keywords gets them by position."""
    try:
        inspect.signature(program.run).bind(*call.args, **call.kwargs)
    except (TypeError, ValueError):
        return program.run(*inspect.signature(module.forward).bind(*call.args, **call.kwargs).args)
    return program.run(*call.args, **call.kwargs)


def producer(node: Node) -> Node:
    """Return the op whose result `node` is, before any quantize and dequantize ops."""
    while is_quantize(node) or is_dequantize(node):
        node = node.all_input_nodes[0]
    return node


def _findings(departures: Sequence[Departure], reference: Reference, remedy: str) -> list[Diagnostic]:
    if (overflowing := reference.beyond_float16) is not None:
        remedy = (
            f"The result of {diagnostics.place(overflowing.name, module_path(overflowing))} exceeds 65504, "
            f"so if the backend holds it in float16, scale it down or give it another format. {remedy}"
        )
    return [
        diagnostics.at(producer(departure.node), Kind.DEPARTURE, departure.reason, remedy) for departure in departures
    ]
