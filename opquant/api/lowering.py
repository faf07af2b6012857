"""The calls that take a converted graph to a compiled program."""

import functools
import gc
import inspect
import itertools
from collections.abc import Callable, Collection, Container, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.fx import GraphModule

from opquant.analysis.verification import Trial, has_run
from opquant.api import timing
from opquant.api.result import Result
from opquant.core import memory
from opquant.core.calling import guarded, in_float32, positional_limit, takes_halves, widening
from opquant.core.constants import copy_of, is_very_large
from opquant.core.diagnostics import Diagnostic, Kind, at, departures, summary, warn
from opquant.core.errors import QuantizationError, suggest
from opquant.core.inputs import Inputs
from opquant.core.provenance import is_off_chip
from opquant.core.qdq import is_dequantize
from opquant.core.torch_private import pytree
from opquant.core.traits import Trait, has
from opquant.core.turns import taking_turns
from opquant.engine.isolation import full_precision, keeping_generators
from opquant.observers.observer import is_prepared
from opquant.quantizer import capture
from opquant.quantizer.lowerable import as_graph, for_target
from opquant.quantizer.open_sizes import broken_assumptions
from opquant.report import Report
from opquant.runtimes import Lowering, Program, shapes
from opquant.runtimes.edge import ConstantMethod
from opquant.runtimes.formats import require_known_formats
from opquant.runtimes.lowered import Checks, LoweredProgram, checks_of, with_checks
from opquant.runtimes.methods import InARow, Methods, in_a_row, keep_as_state, shared_buffers, written_buffers
from opquant.runtimes.program import FORWARD, Method, OwnProgram, Reporting, as_lowering
from opquant.runtimes.reference import placeholder_values
from opquant.targets import Target, get_target

EXAMPLE = "the example"  # what a report calls the input on which a program was verified

_Model = nn.Module | ExportedProgram
_CONSTANT = (bool, int, float, str, torch.Tensor)


def lower(
    module: _Model | Mapping[str, tuple[_Model, Any]],
    example: Any = None,
    *,
    target: str | Target,
    dynamic_shapes: Any = None,
    constant_methods: Mapping[str, Any] | None = None,
    verify: bool = True,
    strict: bool = False,
    timed: bool | nn.Module = False,
    **options: Any,
) -> LoweredProgram:
    """Compile `module` for the shapes of `example`. A model that is not quantized runs in float16.

    For several methods in one file, `module` maps each name to a module and its example. `program.methods[name].run`
    runs one. A buffer that one method writes is shared with the others that have a buffer of that name.

    `dynamic_shapes` leaves sizes open, as in `torch.export.export`; for several methods, it maps their names to that.
    `constant_methods` maps more names to the numbers, strings or tensors that the file should hold.

    With `verify`, the program is run on `example` and compared with the graph. An output that departs from it is a
    warning, or with `strict` an error, and stands in the program's `diagnostics`. This call has no float model to
    compare with, which `program.report` says; `Result.lower` has one.

    With `timed=True`, the report gives the program's time on this machine. Pass the float model as `timed` to have
    that lowered and timed too; a program that is no faster then gets a warning.

    For HTP and Arm, `integer_io=True` gives the program integer inputs and outputs. An Ethos-U takes `memory_mode` and
    `system_config`. For HTP, any other option goes by its name to ExecuTorch's `generate_htp_compiler_spec`,
    `generate_qnn_executorch_compiler_spec` or `to_edge_transform_and_lower_to_qnn`.
    """
    settings = {"dynamic_shapes": dynamic_shapes, "constant_methods": constant_methods, "verify": verify}
    if timed is not False:
        require_one_native_method(module, target)
    program, _ = compiled(module, example, target, EXAMPLE, **settings, **options)
    if timed is not False:
        program = profiled(program, None if timed is True else timed, example, target, **settings, **options)
    return reported(program, Report.blank(get_target(target).name), strict)


def compiled(
    module: _Model | Mapping[str, tuple[_Model, Any]],
    example: Any,
    target: str | Target,
    tried_on: str,
    /,
    dynamic_shapes: Any = None,
    constant_methods: Mapping[str, Any] | None = None,
    verify: bool = True,
    **options: Any,
) -> tuple[LoweredProgram, Trial]:
    """Compile and verify as `lower` does, but warn of nothing yet. Also returns the trial of the last method."""
    given, constants, chip = _given(module, example, dynamic_shapes), dict(constant_methods or {}), get_target(target)
    _require_constants(constants, given)
    with taking_turns(), keeping_generators(), full_precision():
        lowering, methods, shared = _to_lower(given, chip)
        # Another team's lowering may edit what it is given.
        originals = {name: replace(method, module=copy_of(method.module)) for name, method in methods.items()}
        compile = functools.partial(_compiled, lowering, constants, options)
        programs, findings = compile(methods), dict[str, list[Diagnostic]]()
        for name, method in originals.items():
            trial = _trial(programs[name], name, method, compile, chip)
            examples = [method.example, *_other_examples(programs[name], method)]
            findings[name] = [finding for inputs in examples for finding in broken_assumptions(method.module, inputs)]
            findings[name] += _undelegated(programs[name], method.module)
            for inputs in examples if verify else ():
                findings[name] += trial.verify(inputs, remedy_for(method.module, target))
        if verify and shared and not departures([finding for own in findings.values() for finding in own]):
            graph = in_a_row({name: method.module for name, method in originals.items()}, shared)
            in_order: Any = InARow(programs, originals)
            together = _trial(in_order, name, Method(graph, in_order.example), compile, chip)
            findings[name] += together.verify(in_order.example, remedy_for(graph, target))
        lowered = {
            name: _finished(
                programs[name], originals[name], findings[name], Checks(chip.name, options, verify, tried_on)
            )
            for name in methods
        }
        first = next(iter(lowered.values()))
        readers = {name: ConstantMethod(first, name) for name in constants}
        if not isinstance(module, Mapping):
            if readers and isinstance(first, OwnProgram):
                first.constant_methods = readers
            return first, trial
        verified = all(checks_of(program).verified for program in lowered.values())
        return with_checks(Methods(lowered, readers), [], Checks(chip.name, options, verified, tried_on)), trial


@taking_turns()
def methods_of(
    module: _Model | Mapping[str, tuple[_Model, Any]], example: Any, target: Target, dynamic_shapes: Any = None
) -> dict[str, Method]:
    """Return the graphs and examples that `lower` gives the target's lowering for these arguments, by method."""
    return _to_lower(_given(module, example, dynamic_shapes), target)[1]


def require_one_native_method(module: Any, target: str | Target) -> None:
    """Refuse `timed=` before the work of lowering, if there will be no single program to time."""
    timing.require_native(get_target(target))
    if isinstance(module, Mapping):
        raise QuantizationError("timed= times a program of one method. Call program.methods[name].profile() instead.")


def profiled(
    program: LoweredProgram, model: nn.Module | None, example: Any, target: str | Target, **options: Any
) -> LoweredProgram:
    """Return `program` with its time, beside that of the float `model` if one is given, lowered with `options`."""
    options["verify"] = False
    in_float = None if model is None else compiled(model, example, target, EXAMPLE, **options)[0]
    with taking_turns():
        return timing.with_speed(program, in_float, Inputs(*in_float32(tuple(Inputs.of(example)))))


def reported(program: LoweredProgram, report: Report, strict: bool, depth: int = 0) -> LoweredProgram:
    """Give a program the `report` of what came before it, and warn of its findings or, with `strict`, raise.

    The API lies `depth` calls above this function's caller.
    """
    findings = [finding for finding in program.diagnostics if isinstance(finding, Diagnostic)]
    faults = [finding for finding in departures(findings) if finding.kind is not Kind.SLOW]  # which varies by machine
    if strict and faults:
        raise QuantizationError(f"With strict=True, {summary(faults, 'a run without it')}")
    if isinstance(program, Reporting):
        program.report_so_far = report
    else:
        vars(program)["report"] = report.with_program(program)
    with taking_turns():
        warn(findings, "program.diagnostics", depth + 1)
    return program


def remedy_for(graph: GraphModule, target: str | Target) -> str:
    """Say what to do about a program that departs from `graph`."""
    second = "converted" if any(map(is_dequantize, graph.graph.nodes)) else "model"
    named = repr(target) if isinstance(target, str) else "target"
    return (
        f"opquant.diagnose(model, {second}, [example], target={named}, program=program) names the first wrong op; "
        "leave that one in float with overrides="
    )


@taking_turns()
def for_lowering(module: nn.Module, example: Any, *, target: str | Target) -> tuple[ExportedProgram, set[str]]:
    """Return the exported program and the `skip_node_id_set` for a script that calls ExecuTorch itself.

    Such a script needs them if the graph has ops in float. The names hold for ExecuTorch's default passes.
    """
    lowering, methods, _ = _to_lower({FORWARD: (module, example, None)}, get_target(target))
    graph, inputs = methods[FORWARD].module, methods[FORWARD].example
    handed = lowering.hand_over(graph, inputs)
    warn(broken_assumptions(graph, inputs), "opquant.lower")
    return handed


def _given(module: Any, example: Any, dynamic_shapes: Any) -> dict[str, tuple[Any, Any, Any]]:
    """Return each method's model, example and dynamic shapes, by the method's name."""
    if not isinstance(module, Mapping):
        return {FORWARD: (module, example, dynamic_shapes)}
    are_pairs = all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in module.values())
    if not module or not are_pairs or example is not None or not all(isinstance(name, str) for name in module):
        raise QuantizationError(
            'Pass several methods as {"name": (module, example), ...}, at least one, and no other example.'
        )
    by_name = dynamic_shapes or {}
    if not isinstance(by_name, Mapping) or by_name.keys() - module.keys():
        raise QuantizationError(
            f"For several methods, dynamic_shapes maps their names to their shapes. {suggest('', module)}"
        )
    return {name: (pair[0], pair[1], by_name.get(name)) for name, pair in module.items()}


def _require_constants(constants: Mapping[str, Any], methods: Container[str]) -> None:
    for name, constant in constants.items():
        if not isinstance(name, str) or name in methods:
            raise QuantizationError(f"The constant method {name!r} needs a name of its own, as a string.")
        if not all(isinstance(leaf, _CONSTANT) for leaf in pytree.tree_leaves(constant)):
            raise QuantizationError(
                f"The constant method {name!r} holds {constant!r}. Pass a number, a string, a tensor or a list of them."
            )


def _to_lower(
    given: Mapping[str, tuple[Any, Any, Any]], target: Target
) -> tuple[Lowering, dict[str, Method], set[str]]:
    """Return the target's lowering, the methods prepared for it, and the paths of the buffers that they share."""
    if target.lowering is None:
        raise QuantizationError(f"{target.name} has no lowering. Give the Target one, or lower the graph yourself.")
    graphs = capture.export_methods(
        given,
        lambda name, state: _graph(*given[name], state),
        lambda _, graphs: set().union(*map(written_buffers, graphs.values())),
    )
    shared, methods = _shared_state(graphs), {}
    rows = [*target.table, *(row for rule in target.rules.values() for row in target.rows(rule.backend_op))]
    for name, graph in graphs.items():
        if shared:
            keep_as_state(graph := copy_of(graph), shared)
        graph, inputs = for_target(graph, target), Inputs.of(given[name][1])
        inputs = Inputs(*in_float32(tuple(inputs)) if takes_halves(graph) else inputs).map(torch.Tensor.cpu)
        require_known_formats(graph, target.name, rows)
        methods[name] = Method(graph, inputs, given[name][2])
    return as_lowering(target.lowering), methods, shared


def _graph(model: Any, example: Any, dynamic_shapes: Any, state: Collection[str]) -> GraphModule:
    if isinstance(model, Result):
        raise QuantizationError("opquant.lower takes a module. Call result.lower(), or pass result.module.")
    module, inputs = capture.eval_module(model), Inputs.of(example)
    if is_prepared(module):
        raise QuantizationError("This graph is prepared but not converted. Calibrate it and call convert_pt2e first.")
    return as_graph(module, inputs, dynamic_shapes, state)


def _shared_state(graphs: Mapping[str, GraphModule]) -> set[str]:
    for (writer, writing), (reader, reading) in itertools.permutations(graphs.items(), 2):
        kept = {node.target for node in reading.graph.find_nodes(op="get_attr")}
        for path in (written_buffers(writing) & reading.meta.get(capture.READ_BUFFERS, set())) - kept:
            raise QuantizationError(
                f"The method {writer!r} writes the buffer {path!r}, and {reader!r} was quantized with it as a "
                "constant. Quantize both in one call of opquant.quantize_together."
            )
    return shared_buffers(graphs) if len(graphs) > 1 else set()


def _compiled(
    lowering: Lowering, constants: Mapping[str, Any], options: Mapping[str, Any], methods: Mapping[str, Method]
) -> Mapping[str, Program]:
    methods = {name: replace(method, example=method.example.map(torch.clone)) for name, method in methods.items()}
    programs = lowering.compile_methods(methods, constants, dict(options))
    if any(is_very_large(method.module) for method in methods.values()):
        gc.collect()  # a toolchain's copies of the weights hang in its graphs, which are reference cycles
        memory.release()
    return programs


def _undelegated(program: Program, graph: GraphModule) -> list[Diagnostic]:
    """Return a finding if the graph has quantized layers and the backend took no op at all."""
    if not isinstance(program, OwnProgram) or program.delegates != 0:
        return []
    layers = (node for node in graph.graph.nodes if has(node, Trait.LAYER) and not is_off_chip(node))
    reason, remedy = "the backend took no op, so all run on the CPU", "Lower for the target that it was quantized for"
    return [
        at(node, Kind.FALLBACK, reason, remedy) for node in layers if any(map(is_dequantize, node.all_input_nodes))
    ][:1]


def _other_examples(program: Program, method: Method) -> list[Inputs]:
    """Return the further inputs to verify on: for a program with dynamic sizes, the example at its smallest."""
    if not isinstance(program, OwnProgram) or not program.open_sizes:
        return []
    named = inspect.signature(method.module.forward).bind(*method.example.args, **method.example.kwargs).arguments
    least = shapes.smallest(program.open_sizes, Inputs(tuple(named.values()), {}))
    return [] if least is None else [least]


def _trial(
    program: Program, name: str, method: Method, compile: Callable[..., Mapping[str, Program]], target: Target
) -> Trial:
    def again(graph: GraphModule) -> Program:
        return compile({name: replace(method, module=graph)})[name]

    return Trial(program, method.module, again, target.tolerance)


def _finished(program: Program, method: Method, findings: list[Diagnostic], checks: Checks) -> LoweredProgram:
    """Return the program with its findings, taking its arguments as the graph does."""
    graph, sizes = method.module, program.open_sizes if isinstance(program, OwnProgram) else ()
    accepted = shapes.accepted(placeholder_values(graph, method.example), sizes)
    checks = replace(checks, verified=checks.verified and has_run(findings), shapes=accepted)
    lowered = with_checks(program, list(dict.fromkeys(findings)), checks)
    if positional_limit(graph) is not None:
        vars(lowered)["run"] = guarded(program.run, graph)
    if takes_halves(graph):
        for name in ("run", "profile") if isinstance(program, OwnProgram) else ("run",):
            vars(lowered)[name] = widening(getattr(lowered, name))
    return lowered
