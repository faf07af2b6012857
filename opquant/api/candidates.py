"""One way to run whatever `evaluate` is given: a converted module, a program or a saved file."""

import functools
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import GraphModule

from opquant.analysis.calls import Call, batch_size, has_rows
from opquant.analysis.compare import tensors_of
from opquant.analysis.outline import Outline, as_returned, nodes_of
from opquant.analysis.running import fitted
from opquant.analysis.verification import run_by_signature
from opquant.api.program_files import open_program
from opquant.api.result import Result, load, samples_of
from opquant.core.diagnostics import Kind
from opquant.core.errors import QuantizationError
from opquant.core.files import expanded
from opquant.core.graph import is_tensor, value
from opquant.core.inputs import Inputs
from opquant.core.layout import Layout
from opquant.core.torch_private import pytree
from opquant.observers.observer import is_prepared
from opquant.quantizer import capture
from opquant.report import Report
from opquant.runtimes.lowered import checks_of
from opquant.runtimes.methods import Methods
from opquant.runtimes.program import FORWARD, OwnProgram
from opquant.runtimes.reference import arguments_for, placeholder_values
from opquant.runtimes.shapes import Shapes

_ANY_SIZE = range(1, sys.maxsize)


@dataclass(frozen=True)
class Candidate:
    """A quantized model to evaluate. `module` is called like the float model, and `report` holds what is known so far.

    `shapes` are the input shapes that it takes, if they are known. `trial`, if there is one, makes consecutive calls
    from the model's initial state.
    """

    module: nn.Module
    report: Report
    shapes: Shapes | None
    is_program: bool
    trial: Callable[[Sequence[Inputs]], list[Any]] | None = None
    spent: frozenset[int] = frozenset()  # the digests of the rows that it was calibrated on, if they are known

    @property
    def restarts(self) -> bool:
        """Whether each `run` begins from the initial state. Otherwise it continues from the last call's state."""
        return self.trial is not None

    def run(self, calls: Sequence[Inputs]) -> list[list[Tensor]]:
        """Make these calls in order, and return the outputs of each."""
        results = self.trial(calls) if self.trial else (self.module(*args, **kwargs) for args, kwargs in calls)
        return [[tensor.clone() for tensor in tensors_of(result)] for result in results]

    def for_any_batch_size(self, graph: GraphModule, outline: Outline) -> nn.Module:
        """Return `module` in a wrapper that cuts or fills each batch to the size that it takes."""
        layout = Layout(graph, Inputs((), {}))

        def call(given: Inputs) -> Any:
            flat = placeholder_values(graph, layout.arranged(given))
            whole = Call(flat, [True] * batch_size(flat))
            parts = fitted(whole, self.shapes or (), outline.is_batched)
            if parts in ([], [whole]):
                return self.module(*given.args, **given.kwargs)
            results = []
            for part in parts:
                args, kwargs = arguments_for(graph, part.inputs)
                results.append(pytree.tree_map_only(Tensor, Tensor.clone, self.module(*args, **kwargs)))
            return pytree.tree_map(functools.partial(_joined, parts), *results)

        return _Calling(call) if self.is_program else self.module


def _joined(parts: Sequence[Call], *leaves: Any) -> Any:
    """Join the counted rows of one output over the parts of a batch."""
    if not isinstance(leaves[0], Tensor):
        return leaves[0]
    if not all(has_rows(leaf, len(part.counted)) for leaf, part in zip(leaves, parts, strict=True)):
        raise QuantizationError("An output has no row for each sample. Call the program with its own batch size.")
    return torch.cat([leaf[: sum(part.counted)] for leaf, part in zip(leaves, parts, strict=True)])


class _Calling(nn.Module):
    """A module around a function of the arguments, for a `metric` that expects one."""

    def __init__(self, function: Callable[[Inputs], Any]) -> None:
        super().__init__()
        self._function = function
        self.eval()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(Inputs(args, kwargs))


def candidate_for(quantized: Any, graph: GraphModule) -> Candidate:
    """Return how to run `quantized`. `graph` is the float model's, which gives the order of its inputs and outputs."""
    if isinstance(quantized, str | os.PathLike):
        path = expanded(quantized)
        if path.suffix.lower() == ".pt2" and not path.is_dir():
            raise QuantizationError(f"{path} can run code when it is loaded. Pass torch.export.load(path) instead.")
        return candidate_for(load(path), graph) if path.is_dir() else _of_file(path, graph)
    if isinstance(quantized, Result):
        return replace(
            _of_module(quantized.module),
            report=Report.blank(quantized.report.target),
            spent=samples_of(quantized).spent,
        )
    if isinstance(quantized, nn.Module | ExportedProgram):
        return _of_module(capture.eval_module(quantized))
    if isinstance(quantized, Methods):
        if FORWARD not in quantized.methods:
            raise QuantizationError("This program has several methods. Pass program.methods[name] with its model.")
        quantized = quantized.methods[FORWARD]
    if not callable(getattr(quantized, "run", None)):
        raise QuantizationError(
            f"evaluate takes a converted module, a result, a program or a path, not {type(quantized).__name__}."
        )
    return _of_program(quantized, graph)


def findings_of(program: Any) -> Report:
    """Return a report of what `lower` has found in a program, such as a departure, without its earlier figures."""
    if not (target := checks_of(program).target):
        return Report.blank("")
    report = Report.blank(target).with_program(program)
    findings = tuple(finding for finding in report.diagnostics if finding.kind is not Kind.ACCURACY)
    return replace(report, diagnostics=findings, outputs=(), evidence=None)


def _of_module(module: nn.Module) -> Candidate:
    if is_prepared(module):
        raise QuantizationError("This graph is prepared but not converted. Calibrate it and call convert_pt2e first.")
    shapes = None
    if isinstance(module, GraphModule):
        inputs = module.graph.find_nodes(op="placeholder")
        shapes = [_sizes(value(node).shape) if is_tensor(node) else None for node in inputs]
    return Candidate(module, Report.blank(""), shapes, is_program=False)


def _of_program(program: Any, graph: GraphModule) -> Candidate:
    checks, report = checks_of(program), findings_of(program)
    if not isinstance(program, OwnProgram):
        return Candidate(_Calling(lambda call: run_by_signature(program, graph, call)), report, checks.shapes, True)

    def in_floats(call: Inputs) -> Any:
        return program.trial([call])[0] if program.takes_codes else run_by_signature(program, graph, call)  # type: ignore[arg-type]

    return Candidate(_Calling(in_floats), report, checks.shapes, True, program.trial)


def _of_file(path: os.PathLike[str], graph: GraphModule) -> Candidate:
    file, layout = open_program(path), Layout(graph, Inputs((), {}))

    def run(call: Inputs) -> Any:
        outputs = tensors_of(file.run(*placeholder_values(graph, layout.arranged(call))))
        expected = len(nodes_of(graph.graph.output_node()))
        return as_returned(graph, outputs) if len(outputs) == expected else outputs

    shapes = [None if shape is None else _sizes(shape) for shape in file.input_shapes]
    return Candidate(_Calling(run), Report.blank(file.backend), shapes, is_program=True)


def _sizes(shape: Sequence[Any]) -> list[range]:
    return [range(size, size + 1) if isinstance(size, int) else _ANY_SIZE for size in shape]
