"""Compiling an exported program with ExecuTorch's own lowering function."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

# ExecuTorch offers no public way to add a pass to its pipeline; its own examples import these names.
from executorch.backends.qualcomm._passes import ResolveDebugHandle
from executorch.backends.qualcomm._passes.qnn_pass_manager import get_qnn_pass_manager_cls
from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
from executorch.backends.qualcomm.utils import constants
from executorch.backends.qualcomm.utils.utils import (
    generate_htp_compiler_spec,
    generate_qnn_executorch_compiler_spec,
    to_edge_transform_and_lower_to_qnn,
)
from executorch.exir.pass_base import ExportPass, PassResult
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node

from opquant.core.errors import QuantizationError, suggest
from opquant.core.formats import Encoding, Format
from opquant.core.provenance import is_off_chip

_SET_HERE = {"module", "inputs", "compiler_specs", "soc_model", "backend_options", "dynamic_shapes"}


@dataclass
class Compiled:
    """ExecuTorch's edge program, and the encodings of the user's inputs and outputs where they are integers."""

    edge: Any
    input_encodings: list[Encoding | None]
    output_encodings: list[Encoding | None]


class _Stop(Exception):
    """Ends a lowering that was only started to learn the names of the nodes."""


def compile_program(program: ExportedProgram, soc: str, integer_io: bool, options: Mapping[str, Any]) -> Compiled:
    compiled = Compiled(None, [], [])

    def finish(graph: Graph) -> None:
        for node in filter(is_off_chip, graph.nodes):
            node.meta[constants.QCOM_FALLBACK_NODE] = True
        if integer_io:
            signature = program.graph_signature
            inputs = graph.find_nodes(op="placeholder")[-len(signature.user_inputs) :]
            outputs = graph.output_node().args[0][-len(signature.user_outputs) :]  # type: ignore[index]
            compiled.input_encodings = [_make_integer(node, list(node.users)) for node in inputs]
            compiled.output_encodings = [_make_integer(node, [node]) for node in outputs]  # type: ignore[arg-type, list-item, union-attr]

    compiled.edge = _lower(program, soc, options, finish)
    return compiled


def off_chip_names(program: ExportedProgram, soc: str) -> set[str]:
    """The names that the partitioner will see on the float nodes."""
    names: set[str] = set()

    def collect(graph: Graph) -> None:
        names.update(node.name for node in graph.nodes if node.op == "call_function" and is_off_chip(node))
        raise _Stop

    try:
        _lower(program, soc, {"use_fp16": False}, collect)
    except Exception as error:
        if not isinstance(error.__cause__, _Stop):  # the pass manager wraps what a pass raises
            raise
    return names


def _lower(program: ExportedProgram, soc: str, options: Mapping[str, Any], last_edit: Callable[[Graph], None]) -> Any:
    htp, qnn, lowering = _split(options)
    specs = generate_qnn_executorch_compiler_spec(QcomChipset[soc], generate_htp_compiler_spec(**htp), **qnn)
    manager = get_qnn_pass_manager_cls()
    passes = OrderedDict(lowering.pop("passes_job", None) or manager.get_capture_program_passes())
    order = dict(lowering.pop("dep_table", None) or manager.get_passes_dependency_for_capture_program())
    order[_LastEdit] = [step for step in passes if step is not ResolveDebugHandle]
    order[ResolveDebugHandle] = [_LastEdit]
    settings = {"edit": last_edit}
    passes[_LastEdit] = {constants.QCOM_PASS_ACTIVATE_KEY: True, constants.QCOM_PASS_ARGS_KWARGS_DEFAULTS_KEY: settings}
    return to_edge_transform_and_lower_to_qnn(program, None, specs, passes_job=passes, dep_table=order, **lowering)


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
    """Runs a function on the edge graph just before it is partitioned."""

    def __init__(self, edit: Callable[[Graph], None]) -> None:
        super().__init__()
        self._edit = edit

    def call(self, graph_module: GraphModule) -> PassResult:
        self._edit(graph_module.graph)
        return PassResult(graph_module, True)


def _make_integer(port: Node, neighbours: list[Node]) -> Encoding | None:
    attributes = port.meta.get(constants.QCOM_QUANT_ATTRS) if isinstance(port, Node) else None
    if not attributes or any(is_off_chip(node) or node.op != "call_function" for node in neighbours):
        return None
    qmin, qmax = attributes[constants.QCOM_QUANT_MIN], attributes[constants.QCOM_QUANT_MAX]
    format = Format((qmax - qmin).bit_length(), signed=qmin < 0)
    port.meta[constants.QCOM_QUANTIZED_IO] = getattr(torch, str(format))
    return Encoding(format, torch.tensor(attributes[constants.QCOM_SCALE]), attributes[constants.QCOM_ZERO_POINT])
