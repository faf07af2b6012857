"""Running models in float, converted and on the backend, and saying where they differ.

The sweep tests opquant's own comparer, in `opquant.analysis`, for misses and false alarms. So this comparison is an
independent oracle, and stays apart from that one on purpose.
"""

import copy
import enum
import re
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from opquant import api
from opquant.analysis.draws import accumulator_step
from opquant.analysis.metrics import sqnr
from opquant.core import execution
from opquant.core.diagnostics import Diagnostic, Kind, departures
from opquant.core.errors import QuantizationError, first_line
from opquant.core.qdq import is_quantize, read_encoding
from opquant.core.schemes import Scheme
from opquant.report import Report
from opquant.runtimes import Program
from opquant.targets import Target
from opquant.testing._graphs import Graph

_CALLS = 3  # consecutive calls: the third reads state that was computed from state
_DITHERS = 4  # runs, so that a rare flip of a comparison shows in one of them
_FEWEST = 9  # values in a part; the error of fewer says little
_MARGIN = 16.0  # on the squared error: a backend's RMS error may be four times dithering's, about three step sizes
_CEILING = 1e-3  # an SQNR of 30 dB is accepted, since a chip's 16-bit arithmetic is less exact than its grid
_FLOORS = {4: 6.0, 8: 10.0, 16: 20.0}  # decibels from float, by the scheme's narrowest width
_BYTE = 256  # units of its sums, which a 16-bit layer on HTP loses
_FLOAT16_STEP = 2.0**-9  # relative; dithers a graph that has no grids

Calls = list[list[Tensor]]  # per model and output, stacked over the calls


class Fault(enum.StrEnum):
    """The kind of a finding.

    `GRAPH` means that the converted graph differs from the float model, and `BACKEND` that the program differs from
    that graph.
    """

    GRAPH = "graph"
    BACKEND = "backend"
    FORECAST = "forecast"  # `check` and the program disagree on whether an op falls back
    FALSE_ALARM = "false alarm"  # `lower` reports a departure, and there is none
    REFUSAL = "refusal"  # a QuantizationError
    CRASH = "crash"  # any other error, or the end of the process


@dataclass(frozen=True)
class Finding:
    """A fault that was seen. It is `reported` if a diagnostic of the stage at fault, or a refusal, told the user."""

    fault: Fault
    detail: str
    reported: bool = False


class _SideBySide(nn.Module):
    def __init__(self, models: Iterable[nn.Module]) -> None:
        super().__init__()
        self.models = nn.ModuleList(models)

    def forward(self, *inputs: tuple[Tensor, ...]) -> list[list[Tensor]]:
        return [model(*own) for model, own in zip(self.models, inputs, strict=True)]


def compare(target: Target, graphs: Sequence[Graph]) -> list[list[Finding]]:
    """Return the findings of each graph.

    The graphs share one scheme and are compiled together, so a backend fault in one may be caused by another.
    """
    models, own_batches = zip(*(graph.build() for graph in graphs), strict=True)
    with warnings.catch_warnings(action="ignore"):
        try:
            return _compared(target, graphs, _SideBySide(models).eval(), list(zip(*own_batches, strict=True)))
        except QuantizationError as error:
            return [[Finding(Fault.REFUSAL, first_line(error), reported=True)] for _ in graphs]


def _compared(target: Target, graphs: Sequence[Graph], model: nn.Module, batches: list[Any]) -> list[list[Finding]]:
    scheme = target.scheme(graphs[0].scheme)
    result = api.quantize(model, batches, target=target, scheme=scheme.name, effort="low", progress=False)
    exact, converted = (_calls(copy.deepcopy(module), batches) for module in (model, result.module))
    by_graph: list[list[Finding]] = [[] for _ in graphs]
    for index, graph in enumerate(graphs):
        poor = list(_poor(graph, scheme, exact[index], converted[index]))
        if poor and len(graphs) > 1:  # rerun it alone, uncompiled, to attribute the diagnostics
            by_graph[index] += compare(replace(target, lowering=None), [graph])[0]
        else:
            by_graph[index] += [Finding(Fault.GRAPH, text, bool(departures(result.diagnostics))) for text in poor]
    if target.lowering is None:
        return by_graph

    dithered = [_calls(_Dithered(copy.deepcopy(result.module), seed), batches) for seed in range(_DITHERS)]
    forecast = api.check(model, batches[0], target=target, scheme=scheme.name)
    program = api.lower(result.module, batches[0], target=target)
    actual = _calls(program.run, batches)
    with tempfile.TemporaryDirectory() as folder:
        program.save(Path(folder, "program"))
    said: list[Diagnostic] = departures(getattr(program, "diagnostics", []))
    departed = [
        list(_departures(graph, converted[index], [run[index] for run in dithered], actual[index]))
        for index, graph in enumerate(graphs)
    ]
    alarms = [] if any(departed) else [alarm for alarm in said if alarm.kind is Kind.DEPARTURE]
    for index, findings in enumerate(by_graph):
        findings += [Finding(Fault.BACKEND, text, bool(said)) for text in departed[index]]
        findings += [Finding(Fault.FALSE_ALARM, alarm.reason) for alarm in alarms if _concerns(alarm.module, index)]
        findings += [Finding(Fault.FORECAST, text) for text in _misforecast(target, forecast, program, index)]
    return by_graph


def _concerns(module: str, index: int) -> bool:
    """Tell whether a module path may belong to the model at `index`. One that names no model may belong to any."""
    return not module.startswith("models.") or module.split(".")[1] == str(index)


@torch.no_grad()
def _calls(run: Callable[..., Any], batches: list[Any]) -> Calls:
    calls = [[[output.clone() for output in own] for own in run(*copy.deepcopy(batch))] for batch in batches[:_CALLS]]
    return [[torch.stack(output).double() for output in zip(*own, strict=True)] for own in zip(*calls, strict=True)]


def _poor(graph: Graph, scheme: Scheme, exact: list[Tensor], converted: list[Tensor]) -> Iterator[str]:
    """Yield a description of each output of the converted graph whose SQNR is below the scheme's floor.

    Rounding alone leaves a graph of a few ops far above these floors, unless its ranges do not suit the scheme.
    """
    floor = _FLOORS.get(min(scheme.weight_bits or 16, scheme.activation_bits or 16), 0.0)
    for name, want, got in zip(graph.outputs, exact, converted, strict=True):
        if want.shape != got.shape:
            yield f"{name} has the shape {list(got.shape[1:])}, not {list(want.shape[1:])}"
            continue
        scores = {part: sqnr(want[where], got[where]) for part, where in _pieces(graph, name)}
        if not scores[worst := min(scores, key=scores.__getitem__)] >= floor:
            yield f"{worst} is {scores[worst]:.0f} dB from float"


def _pieces(graph: Graph, output: str) -> Iterator[tuple[str, Any]]:
    """Yield a name and an index for the whole output and, if it is a concatenation, for each of its two parts."""
    yield output, ...
    (code,) = (step.code for step in graph.steps if step.name == output)
    if joined := re.fullmatch(r"torch\.cat\(\[(t\d+), .*\], (-?\d)\)", code):
        first, axis = graph.values()[joined[1]][0], int(joined[2])
        before = (slice(None),) * (1 + axis % first.dim())
        yield f"the first part of {output}", (*before, slice(first.shape[axis]))
        yield f"the last part of {output}", (*before, slice(first.shape[axis], None))


class _Dithered:
    """The converted graph, with each tensor off by up to a step size before rounding, as on a sound chip."""

    def __init__(self, module: GraphModule, seed: int) -> None:
        self._module, self._generator = module, torch.Generator().manual_seed(seed)

    def __call__(self, *inputs: Any) -> Any:
        graph = self._module.graph
        return graph.process_outputs(execution.run(self._module, graph.process_inputs(*inputs), self._compute))

    def _compute(self, node: Node, live: dict[Node, Any]) -> Any:
        if is_quantize(node):
            (values, step, *rest), kwargs = execution.operands(node, live)
            is_wide = read_encoding(node).format.bits > 8
            reach = step + _BYTE * accumulator_step(node.all_input_nodes[0]) if is_wide else step
            moved = (values + self._noise(values) * reach).to(values.dtype)
            return node.target(moved, step, *rest, **kwargs)  # type: ignore[operator]
        result = execution.evaluate(node, live)
        is_ranked = any(user.target is torch.ops.aten.argmax.default for user in node.users)  # a tie may go either way
        is_float = isinstance(result, Tensor) and result.is_floating_point()
        is_rounded = is_float and (node.op == "placeholder" or is_ranked)
        return result * (1 + self._noise(result) * _FLOAT16_STEP) if is_rounded else result

    def _noise(self, like: Tensor) -> Tensor:
        return torch.rand(like.shape, generator=self._generator) * 2 - 1


def _departures(
    graph: Graph, converted: list[Tensor], dithered: list[list[Tensor]], actual: list[Tensor]
) -> Iterator[str]:
    """Yield a description of each output in which the program differs from the converted graph.

    Each slice along each axis, including the axis of the calls, is judged by how far rounding can move that slice.
    """
    for name, want, got, *others in zip(graph.outputs, converted, actual, *dithered, strict=True):
        if want.shape != got.shape:
            yield f"{name} has the shape {list(got.shape[1:])}, not {list(want.shape[1:])}"
            continue
        # Where rounding can make a value infinite, as in a division, there is nothing to compare.
        is_finite = torch.stack([want, *others]).isfinite().all(0)
        want, got, *others = (values.where(is_finite, 0) for values in (want, got, *others))
        error, noise = (got - want).square(), (torch.stack(others) - want).square().mean(0)
        # A slice that dithering leaves at zero, as after a ReLU, may still be one code off.
        allowed = _MARGIN * (noise + noise.median()) / 2 + _CEILING * want.square()
        for axis in (axis for axis in range(want.dim()) if want.numel() >= _FEWEST * want.shape[axis]):
            sums = [values.movedim(axis, 0).flatten(1).sum(1) for values in (error, allowed)]
            if not (within := sums[0] <= sums[1]).all():
                place = int(within.int().argmin())
                part = f"call {place}" if axis == 0 else f"index {place} of axis {axis - 1}"
                score = sqnr(want.select(axis, place), got.select(axis, place))
                yield f"{name} is {sqnr(want, got):.0f} dB from the converted graph, and {score:.0f} dB at {part}"
                break


def _misforecast(target: Target, forecast: Report, program: Program, index: int) -> Iterator[str]:
    """Yield a description if `check` and the program disagree on whether the model runs whole on the backend.

    One op may become several in lowering, so the two need not agree on anything more.
    """
    real = [
        fallback.op
        for fallback in program.fallbacks
        if _concerns(fallback.module, index) and "quantize" not in fallback.op
    ]
    planned = [op for op in forecast.ops if _concerns(op.module, index)]
    # A backend that runs float as well promises nothing for a float op.
    expected = [op.op for op in planned if op.on_cpu or (target.runs_float and not op.formats)]
    if real and not expected:
        yield f"{', '.join(dict.fromkeys(real))} fell back, which check did not foresee"
    elif expected and not real and not target.runs_float:
        yield f"check foresaw {', '.join(dict.fromkeys(expected))} on the CPU, and nothing fell back"
