"""Compiling an exported program with ExecuTorch's own lowering function."""

import functools
import inspect
import itertools
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

# ExecuTorch offers no public way to add a pass to its pipeline; its own examples import these names.
from executorch.backends.qualcomm._passes import RecomposeRmsNorm, ResolveDebugHandle
from executorch.backends.qualcomm._passes.qnn_pass_manager import get_qnn_pass_manager_cls
from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset, QnnExecuTorchLogLevel
from executorch.backends.qualcomm.serialization.qc_schema_serialize import flatbuffer_to_option, option_to_flatbuffer
from executorch.backends.qualcomm.utils import constants
from executorch.backends.qualcomm.utils.qnn_manager_lifecycle import QnnManagerContext
from executorch.backends.qualcomm.utils.utils import (
    generate_htp_compiler_spec,
    generate_qnn_executorch_compiler_spec,
    to_edge_transform_and_lower_to_qnn,
    update_spill_fill_size,
)
from executorch.exir.backend.backend_api import to_backend
from executorch.exir.dialects._ops import ops
from executorch.exir.pass_base import ExportPass, PassResult
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node

from opquant.backend import Encoding, QuantizationError, edge, held, is_off_chip, suggest, written
from opquant.runtimes import FORWARD
from opquant.targets.htp import heads
from opquant.targets.htp.shards import BOUNDARY
from opquant.validators import Format

_SET_HERE = {"module", "inputs", "compiler_specs", "soc_model", "backend_options", "dynamic_shapes", "constant_methods"}


@dataclass
class Ports:
    """The encodings of one method's inputs and outputs, where they are integers."""

    inputs: list[Encoding | None] = field(default_factory=list)
    outputs: list[Encoding | None] = field(default_factory=list)


class _Stop(Exception):
    """An exception that ends a lowering which was only started to learn the names of the nodes."""


def compile_programs(
    programs: Mapping[str, ExportedProgram],
    values: Mapping[str, Any],
    soc: str,
    integer_io: bool,
    options: Mapping[str, Any],
) -> tuple[Any, dict[str, Ports]]:
    """Compile `programs`, and return ExecuTorch's `EdgeProgramManager` and each method's ports.

    `values` holds the results of the constant methods.
    """
    ports = {name: Ports() for name in programs}
    changed = {name: {node.name for node in written(program.graph)} for name, program in programs.items()}

    def finish(name: str, graph: Graph) -> None:
        heads.return_rows_before_joining(graph)
        heads.split(graph)
        _cross_as_codes(graph)
        for node in filter(is_off_chip, graph.nodes):
            node.meta[constants.QCOM_FALLBACK_NODE] = True
        signature = programs[name].graph_signature
        writes = edge.input_writes(graph, signature)
        for node in writes:
            node.meta[constants.QCOM_FALLBACK_NODE] = True  # a delegate cannot write to an input
        if len(programs) > 1:
            _keep_unread_buffers(graph, [buffer for buffer in signature.inputs_to_buffers if buffer in changed[name]])
        if integer_io:
            inputs = graph.find_nodes(op="placeholder")[-len(signature.user_inputs) :]
            outputs: Any = graph.output_node().args[0][-len(signature.user_outputs) :]  # type: ignore[index]
            # An input that the model writes stays float, since its new contents have another encoding than its old.
            ports[name].inputs = [
                None if node.name in changed[name] else _make_integer(node, list(node.users)) for node in inputs
            ]
            contents = {*writes, *(write.all_input_nodes[-1] for write in writes)}
            ports[name].outputs = [None if node in contents else _make_integer(node, [node]) for node in outputs]

    lowered = _lower(programs, values, soc, options, finish)
    for name in programs:
        _join_shards(module := lowered.exported_program(name).graph_module)
        for call in () if options.get("debug") else filter(edge.is_delegate, module.graph.nodes):
            # The file holds the compiler's settings, and the device would log as much.
            _set_log_level(held(call.args[0]).compile_specs, QnnExecuTorchLogLevel.kLogLevelError)
    for name in programs if options.get("use_multi_contexts") else ():
        # The contexts of a method share one scratch buffer, and each must be told its size.
        update_spill_fill_size(lowered.exported_program(name))
    return lowered, ports


def without_shared_weights(delegate: Any) -> bytes:
    """Compile one delegate's graph again, alone. The simulator cannot load a binary whose graphs share weights."""
    (spec,) = delegate.compile_specs
    options = flatbuffer_to_option(spec.value)
    options.backend_options.htp_options.use_weight_sharing = False
    specs = [type(spec)(spec.key, option_to_flatbuffer(options))]
    with QnnManagerContext({FORWARD: specs}):
        return to_backend(delegate.backend_id, delegate.original_module, specs).processed_bytes


def declare_as_halves(lowered: Any) -> None:
    """Declare the 16-bit integer ports as float16. The backend reads and writes their bytes, whatever their type."""
    for node in (node for name in lowered.methods for node in lowered.exported_program(name).graph.nodes):
        if node.meta.get(constants.QCOM_QUANTIZED_IO) in (torch.uint16, torch.int16):
            node.meta[constants.QCOM_QUANTIZED_IO] = torch.float16


def off_chip_names(program: ExportedProgram, soc: str) -> set[str]:
    """Return the names that the partitioner will see on the nodes that must stay on the CPU."""
    names: set[str] = set()

    def collect(_: str, graph: Graph) -> None:
        names.update(node.name for node in graph.nodes if node.op == "call_function" and is_off_chip(node))
        raise _Stop

    try:
        _lower({FORWARD: program}, {}, soc, {"use_fp16": False}, collect)
    except Exception as error:
        if not isinstance(error.__cause__, _Stop):  # the pass manager wraps what a pass raises
            raise
    return names


def _lower(
    programs: Mapping[str, ExportedProgram],
    values: Mapping[str, Any],
    soc: str,
    options: Mapping[str, Any],
    last_edit: Callable[[str, Graph], None],
) -> Any:
    htp, qnn, lowering = _split(options)
    specs = generate_qnn_executorch_compiler_spec(QcomChipset[soc], generate_htp_compiler_spec(**htp), **qnn)
    if not qnn.get("debug"):
        _set_log_level(specs, QnnExecuTorchLogLevel.kLogLevelInfo)  # the least at which the byte counts are printed
    manager = get_qnn_pass_manager_cls()
    passes = OrderedDict(lowering.pop("passes_job", None) or manager.get_capture_program_passes())
    order = dict(lowering.pop("dep_table", None) or manager.get_passes_dependency_for_capture_program())
    order[_LastEdit] = [step for step in passes if step is not ResolveDebugHandle]
    order[ResolveDebugHandle] = [_LastEdit]

    def job(name: str) -> dict[Any, Any]:
        settings = {"edit": functools.partial(last_edit, name)}
        edit = {constants.QCOM_PASS_ACTIVATE_KEY: True, constants.QCOM_PASS_ARGS_KWARGS_DEFAULTS_KEY: settings}
        own = passes | {_LastEdit: edit}
        roots = programs[name].graph.find_nodes(op="call_function", target=torch.ops.aten.rsqrt.default)
        if RecomposeRmsNorm in own and any(map(is_off_chip, roots)):
            # It would join the parts of a norm in float into an op that may not run on the CPU.
            own[RecomposeRmsNorm] = own[RecomposeRmsNorm] | {constants.QCOM_PASS_ACTIVATE_KEY: False}
        return own

    jobs = {name: job(name) for name in programs}
    return to_edge_transform_and_lower_to_qnn(
        dict(programs), None, specs, dict(values) or None, passes_job=jobs, dep_table=order, **lowering
    )


def _set_log_level(specs: list[Any], level: QnnExecuTorchLogLevel) -> None:
    (spec,) = specs
    options = flatbuffer_to_option(spec.value)
    options.log_level = level
    spec.value = option_to_flatbuffer(options)


def _split(options: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Hand each option to the ExecuTorch function that has a parameter of its name."""
    functions = (generate_htp_compiler_spec, generate_qnn_executorch_compiler_spec, to_edge_transform_and_lower_to_qnn)
    accepted = [set(inspect.signature(function).parameters) - _SET_HERE for function in functions]
    known = sorted(set().union(*accepted))
    for name in options:
        if name not in known:
            raise QuantizationError(f"The HTP compiler has no option {name!r}. {suggest(name, known)}")
    return [{name: setting for name, setting in options.items() if name in names} for names in accepted]


class _LastEdit(ExportPass):
    """A pass that runs a function on the edge graph just before it is partitioned."""

    def __init__(self, edit: Callable[[Graph], None]) -> None:
        super().__init__()
        self._edit = edit

    def call(self, graph_module: GraphModule) -> PassResult:
        self._edit(graph_module.graph)
        return PassResult(graph_module, True)


def _keep_unread_buffers(graph: Graph, buffers: list[str]) -> None:
    """Add an explicit write for each of the written `buffers` that has no reader.

    The partitioner would drop such a buffer together with its write, but another method may read it. The new contents
    of `buffers` are the graph's first results.
    """
    placeholders, end = {node.name: node for node in graph.find_nodes(op="placeholder")}, graph.output_node()
    results = list(end.args[0])  # type: ignore[arg-type]
    for index, name in enumerate(buffers):
        if not (holder := placeholders[name]).users:
            with graph.inserting_before(end):
                results[index] = write = graph.call_function(ops.edge.aten.copy.default, (holder, results[index]))
            write.meta |= {"val": holder.meta["val"], constants.QCOM_FALLBACK_NODE: True}
    end.args = (tuple(results),)


def _cross_as_codes(graph: Graph) -> None:
    """Keep the quantized tensors that pass a boundary between shards as integers, where only the chip touches them."""
    boundaries = set(heads.marked(graph, BOUNDARY))
    shard = dict(zip(graph.nodes, itertools.accumulate(node in boundaries for node in graph.nodes), strict=True))

    def chip_readers(node: Node) -> list[Node]:
        return [reader for user in node.users for reader in (user.users if user in boundaries else [user])]

    for node in graph.nodes:
        later = (user for user in node.users if user.op != "output" and shard[user] > shard[node])
        if node.op == "call_function" and any(later) and _make_integer(node, [node, *chip_readers(node)]):
            for boundary in boundaries.intersection(node.users):
                boundary.meta[constants.QCOM_QUANTIZED_IO] = node.meta[constants.QCOM_QUANTIZED_IO]


def _join_shards(module: GraphModule) -> None:
    """Remove the ops that kept the shards apart, so that each delegate reads what the one before has written."""
    for boundary in heads.marked(module.graph, BOUNDARY):
        boundary.replace_all_uses_with(boundary.all_input_nodes[0])
        module.graph.erase_node(boundary)
        module.recompile()


def _make_integer(port: Node, neighbours: list[Node]) -> Encoding | None:
    attributes = port.meta.get(constants.QCOM_QUANT_ATTRS) if isinstance(port, Node) else None
    if not attributes or any(is_off_chip(node) or node.op != "call_function" for node in neighbours):
        return None
    qmin, qmax = attributes[constants.QCOM_QUANT_MIN], attributes[constants.QCOM_QUANT_MAX]
    format = Format((qmax - qmin).bit_length(), signed=qmin < 0)
    port.meta[constants.QCOM_QUANTIZED_IO] = getattr(torch, str(format))
    return Encoding(format, torch.tensor(attributes[constants.QCOM_SCALE]), attributes[constants.QCOM_ZERO_POINT])
