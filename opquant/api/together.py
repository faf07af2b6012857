"""Quantizing the methods of one program together, as one graph that is cut apart afterwards."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.fx import GraphModule

from opquant.api import calls as orders
from opquant.api.quantizing import quantize
from opquant.calibration.batches import Batches
from opquant.core.diagnostics import Diagnostic
from opquant.core.errors import QuantizationError, suggest
from opquant.core.turns import taking_turns
from opquant.export.joining import PASSED, Joined
from opquant.quantizer import capture, reporting
from opquant.report import Report, sizes
from opquant.report.data import Measurement, Source
from opquant.runtimes.methods import written_buffers
from opquant.runtimes.reference import placeholder_values

_ONLY_FOR_ONE = ("inputs", "metric", "tolerance", "encodings")


@dataclass(frozen=True)
class JointResult:
    """A converted graph for each method, and one report for all."""

    modules: Mapping[str, GraphModule]
    diagnostics: list[Diagnostic]
    report: Report


def quantize_together(
    methods: Mapping[str, tuple[nn.Module | ExportedProgram, Iterable[Any]]],
    *,
    calls: orders.Calls | None = None,
    dynamic_shapes: Mapping[str, Any] | None = None,
    **settings: Any,
) -> JointResult:
    """Quantize several modules, each with its batches, as the methods of one program.

    A weight that several modules share gets one set of codes. A buffer that one writes and another reads gets one
    encoding, and so does an output whose values appear in another method's first batch. The `settings` are those of
    `quantize`.

    Args:
        calls: the names of the methods in the order in which an app calls them, such as `["reset"] + ["step"] * 20`,
            or a list of such sequences. A sequence starts from the buffers' present contents, and each call takes its
            method's next batch. The sequences are repeated until all batches are used. By default there is one call
            for each batch, and a method with fewer batches is spread evenly among the others: with 2 batches to reset
            and 40 to step, each reset is followed by 20 steps.
        dynamic_shapes: maps a method's name to that method's dynamic shapes.
    """
    shapes = dynamic_shapes or {}
    _require_methods(methods, shapes, settings)
    sequences = None if calls is None else orders.checked(calls, list(methods))
    with taking_turns(), torch.inference_mode(False):
        models = {name: capture.eval_module(model) for name, (model, _) in methods.items()}
        data = {name: Batches(methods[name][1], None, model, False) for name, model in models.items()}
        graphs = capture.export_methods(
            models,
            lambda name, state: capture.export_open(models[name], data[name].first, shapes.get(name), state=state),
            functools.partial(_state_of, models),
        )
        batches = {
            name: [placeholder_values(graph, batch) for _, batch in data[name].numbered()]
            for name, graph in graphs.items()
        }
        float_bytes, joined = sizes.model_bytes(*graphs.values()), Joined(graphs, models)
        counts = {name: len(method_batches) for name, method_batches in batches.items()}
        sequences = orders.repeated(sequences or [orders.spread(counts, joined.starters)], counts)
        rounds, joined.graph.meta[PASSED] = joined.rounds(batches, sequences)
        result = quantize(joined.graph, rounds, dynamic_shapes=joined.open_sizes, **settings)
        names = ", ".join(dict.fromkeys(map(reporting.name_of, models.values())))
        report = replace(reporting.renamed(result.report, names), float_bytes=float_bytes)
        if len(set(counts.values())) > 1 and report.evidence is not None:
            # A rarer method's batches stand in several rounds, and so in the held-out ones and the others alike.
            evidence = replace(report.evidence, source=Source.CALIBRATION)
            report = report.with_measurement(Measurement(report.outputs, evidence))
        return JointResult(joined.parts(result.module), result.diagnostics, report)


def _state_of(models: Mapping[str, nn.Module], name: str, graphs: Mapping[str, GraphModule]) -> list[str]:
    """Return the paths, in the method `name`, of the buffers that any method writes."""
    buffers = {method: dict(model.named_buffers(remove_duplicate=False)) for method, model in models.items()}
    written = {id(buffers[method].get(path)) for method, graph in graphs.items() for path in written_buffers(graph)}
    return [path for path, buffer in buffers[name].items() if id(buffer) in written]


def _require_methods(methods: Any, shapes: Any, settings: Mapping[str, Any]) -> None:
    pairs = methods.values() if isinstance(methods, Mapping) else ()
    if not pairs or not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise QuantizationError('Pass the methods as {"name": (module, batches), ...}, at least one.')
    if not isinstance(shapes, Mapping) or shapes.keys() - methods.keys():
        raise QuantizationError(f"dynamic_shapes maps the methods' names to their shapes. {suggest('', methods)}")
    if refused := [name for name in _ONLY_FOR_ONE if name in settings]:
        raise QuantizationError(f"quantize_together takes no {refused[0]}=, which speaks of one model. Leave it out.")
