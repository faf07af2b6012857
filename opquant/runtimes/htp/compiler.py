"""Compiling an exported program with ExecuTorch's own lowering function."""

import inspect
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

# ExecuTorch offers no public way to add a pass to its pipeline or to ask for integer ports; its own
# examples import these names.
from executorch.backends.qualcomm._passes import ResolveDebugHandle, TagQuantIO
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
from torch.fx import GraphModule, Node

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


def compile_program(program: ExportedProgram, soc: str, integer_io: bool, options: Mapping[str, Any]) -> Compiled:
    htp, qnn, lowering = _split(options)
    specs = generate_qnn_executorch_compiler_spec(QcomChipset[soc], generate_htp_compiler_spec(**htp), **qnn)
    manager = get_qnn_pass_manager_cls()
    passes = OrderedDict(lowering.pop("passes_job", None) or manager.get_capture_program_passes())
    order = dict(lowering.pop("dep_table", None) or manager.get_passes_dependency_for_capture_program())
    encodings: dict[str, list[Encoding | None]] = {"inputs": [], "outputs": []}
    settings = {"integer_ports": program.graph_signature if integer_io else None, "encodings": encodings}
    passes[_Finish] = {constants.QCOM_PASS_ACTIVATE_KEY: True, constants.QCOM_PASS_ARGS_KWARGS_DEFAULTS_KEY: settings}
    order[_Finish] = [TagQuantIO, *(step for step in passes if step not in (_Finish, ResolveDebugHandle))]
    order[ResolveDebugHandle] = [_Finish]
    edge = to_edge_transform_and_lower_to_qnn(program, None, specs, passes_job=passes, dep_table=order, **lowering)
    return Compiled(edge, encodings["inputs"], encodings["outputs"])


def _split(options: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Hand each option to the ExecuTorch function that has a parameter of its name."""
    functions = (generate_htp_compiler_spec, generate_qnn_executorch_compiler_spec, to_edge_transform_and_lower_to_qnn)
    accepted = [set(inspect.signature(function).parameters) - _SET_HERE for function in functions]
    known = sorted(set().union(*accepted))
    for name in options:
        if name not in known:
            raise QuantizationError(f"The HTP compiler has no option {name!r}. {suggest(name, known)}")
    return [{name: setting for name, setting in options.items() if name in names} for names in accepted]


class _Finish(ExportPass):
    """The last edit before partitioning: keep float nodes off the chip, and make the ports integer if asked."""

    def __init__(self, integer_ports: Any, encodings: dict[str, list[Encoding | None]]) -> None:
        super().__init__()
        self._signature = integer_ports
        self._encodings = encodings

    def call(self, graph_module: GraphModule) -> PassResult:
        graph = graph_module.graph
        for node in filter(is_off_chip, graph.nodes):
            node.meta[constants.QCOM_FALLBACK_NODE] = True
        if self._signature is not None:
            inputs = [node for node in graph.find_nodes(op="placeholder") if node.name in self._signature.user_inputs]
            outputs = graph.output_node().args[0][-len(self._signature.user_outputs) :]
            self._encodings["inputs"] = [_make_integer(node, list(node.users)) for node in inputs]
            self._encodings["outputs"] = [_make_integer(node, [node]) for node in outputs]
        return PassResult(graph_module, True)


def _make_integer(port: Node, neighbours: list[Node]) -> Encoding | None:
    attributes = port.meta.get(constants.QCOM_QUANT_ATTRS) if isinstance(port, Node) else None
    if not attributes or any(is_off_chip(node) or node.op != "call_function" for node in neighbours):
        return None
    qmin, qmax = attributes[constants.QCOM_QUANT_MIN], attributes[constants.QCOM_QUANT_MAX]
    format = Format((qmax - qmin).bit_length(), signed=qmin < 0)
    port.meta[constants.QCOM_QUANTIZED_IO] = getattr(torch, str(format))
    return Encoding(format, torch.tensor(attributes[constants.QCOM_SCALE]), attributes[constants.QCOM_ZERO_POINT])
