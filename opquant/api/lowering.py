"""The calls that take a converted graph to a compiled program."""

from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.fx import GraphModule

from opquant.api.result import Result
from opquant.core.calling import guarded, in_float32, positional_limit, takes_halves, widening
from opquant.core.constants import copy_of
from opquant.core.diagnostics import Diagnostic, departures, summary, warn
from opquant.core.errors import QuantizationError
from opquant.core.inputs import Inputs
from opquant.core.qdq import is_dequantize
from opquant.core.turns import taking_turns
from opquant.observers.observer import is_prepared
from opquant.quantizer import capture
from opquant.quantizer.lowerable import lowerable
from opquant.quantizer.open_sizes import broken_assumptions
from opquant.runtimes import Lowering, Program, verification
from opquant.runtimes.formats import require_known_formats
from opquant.runtimes.lowered import LoweredProgram, with_findings
from opquant.targets import Target, get_target


def lower(
    module: nn.Module | ExportedProgram,
    example: Any,
    *,
    target: str | Target,
    verify: bool = True,
    strict: bool = False,
    **options: Any,
) -> LoweredProgram:
    """Compile `module` for the shapes of `example`. A model that is not quantized runs in float16.

    With `verify`, the program is run on `example` and compared with the graph. An output that departs from it is a
    warning, or with `strict` an error, and stands in the program's `diagnostics`.

    For HTP, `integer_io=True` gives the program integer inputs and outputs. Any other option goes by its name to
    ExecuTorch's `generate_htp_compiler_spec`, `generate_qnn_executorch_compiler_spec` or
    `to_edge_transform_and_lower_to_qnn`.
    """
    with taking_turns(), torch.random.fork_rng():
        lowering, graph, inputs = _to_lower(module, example, get_target(target))

        def compile(graph: GraphModule) -> Program:
            return lowering.compile(graph, inputs.map(torch.clone), dict(options))

        original = copy_of(graph)  # another team's lowering may edit what it is given
        program, found = compile(graph), broken_assumptions(original, inputs)
        if verify:
            found += verification.verify(program, original, inputs, compile, _remedy(original, target))
        lowered = with_findings(program, found, options)
        if positional_limit(graph) is not None:
            vars(lowered)["run"] = guarded(program.run, graph)
        if takes_halves(graph):
            vars(lowered)["run"] = widening(lowered.run)
        found = [each for each in lowered.diagnostics if isinstance(each, Diagnostic)]
        if strict and departures(found):
            raise QuantizationError(f"With strict=True, {summary(departures(found), 'a run without it')}")
        warn(found, "program.diagnostics")
    return lowered


def _remedy(graph: GraphModule, target: str | Target) -> str:
    second = "converted" if any(map(is_dequantize, graph.graph.nodes)) else "model"
    named = repr(target) if isinstance(target, str) else "target"
    return (
        f"opquant.diagnose(model, {second}, [example], target={named}, program=program) names the first wrong op; "
        "leave that one in float with overrides="
    )


@taking_turns()
def for_lowering(module: nn.Module, example: Any, *, target: str | Target) -> tuple[ExportedProgram, set[str]]:
    """For a script that calls ExecuTorch itself and has ops in float: the program and the `skip_node_id_set` to pass.

    The names hold for ExecuTorch's default passes.
    """
    lowering, graph, inputs = _to_lower(module, example, get_target(target))
    if not hasattr(lowering, "hand_over"):
        raise QuantizationError("This target does not lower through ExecuTorch. Call opquant.lower.")
    handed = lowering.hand_over(graph, inputs)
    warn(broken_assumptions(graph, inputs), "opquant.lower")
    return handed


def _to_lower(model: nn.Module | ExportedProgram, example: Any, target: Target) -> tuple[Lowering, GraphModule, Inputs]:
    if target.lowering is None:
        raise QuantizationError(f"{target.name} has no lowering. Give the Target one, or lower the graph yourself.")
    if isinstance(model, Result):
        raise QuantizationError("Lowering takes a module. Pass result.module.")
    module, inputs = capture.eval_module(model), Inputs.of(example)
    if is_prepared(module):
        raise QuantizationError("This graph is prepared but not converted. Calibrate it and call convert_pt2e first.")
    graph = lowerable(module, inputs, target)
    inputs = Inputs(*in_float32(tuple(inputs)) if takes_halves(graph) else inputs).map(torch.Tensor.cpu)
    rows = (row for rule in target.rules.values() for row in target.rows(rule.backend_op))
    require_known_formats(graph, target.name, [*target.table, *rows])
    return target.lowering, graph, inputs
