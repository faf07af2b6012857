"""Translating a converted graph to an ONNX model. torch's exporter translates all but the quantization."""

import re

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from onnxscript import optimizer
from torch.fx import GraphModule, Node

from opquant.backend import QuantizationError, first_line, module_path
from opquant.targets.onnx import guards, qdq
from opquant.targets.onnx.markers import DOMAIN
from opquant.targets.onnx.marking import marked, source_of
from opquant.targets.onnx.operators import OPSET
from opquant.targets.onnx.ports import OnnxPorts


def translate(module: GraphModule, ports: OnnxPorts, for_cpu: bool) -> tuple[ir.Model, dict[str, Node]]:
    """Return the ONNX model for `module`, and a map from each ONNX node's name to the op that it was made from."""
    arguments, shapes = ports.to_trace()
    checks = guards.size_checks(module, ports, arguments, shapes)
    graph, markers = marked(module, for_cpu)
    guards.insert(graph, checks)
    try:
        exported = torch.export.export(graph, arguments, dynamic_shapes=shapes)
        program = torch.onnx.export(exported, opset_version=OPSET, optimize=False, verbose=False)
    except Exception as error:
        raise _refusal(module, error) from error
    assert program is not None
    ports.note_open_sizes(exported)
    model = program.model
    passes.InlinePass()(model)
    # The exporter's own optimizer would also merge ops across their quantization, and undo the layers' Gemm.
    optimizer.fold_constants(model, onnx_shape_inference=True, should_fold=_may_fold)
    if for_cpu:
        _drop_zero_biases(model)
    ir.passes.Sequential(
        passes.IdentityEliminationPass(),
        passes.RemoveUnusedNodesPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
        passes.OutputFixPass(),
    )(model)
    qdq.expand(model, markers)
    guards.expand(model, checks)
    passes.RemoveUnusedOpsetsPass()(model)
    _name_ports(model, ports)
    by_name = {node.name: node for node in module.graph.nodes}
    names = {str(node.name): source_of(node.meta["node"]) for node in model.graph if "node" in node.meta}
    origins = {name: by_name[source] for name, source in names.items() if source}
    passes.ClearMetadataAndDocStringPass()(model)  # which holds paths and source lines of the user's machine
    model.producer_name, model.producer_version = "opquant", None
    return model, origins


def _may_fold(node: ir.Node) -> bool | None:
    return False if node.domain == DOMAIN else None


def _drop_zero_biases(model: ir.Model) -> None:
    """Remove the float zeros that the exporter gives a conv with no bias. The XNNPACK provider wants int32 or none."""
    for conv in (node for node in model.graph if node.op_type == "Conv" and len(node.inputs) == 3):
        bias = None if conv.inputs[2] is None else ir.convenience.get_const_tensor(conv.inputs[2])
        if bias is not None and not bias.numpy().any():
            conv.resize_inputs(2)


def _name_ports(model: ir.Model, ports: OnnxPorts) -> None:
    """Name the model's inputs and outputs, and also their dynamic sizes, which a user fixes by name."""
    graph = model.graph
    for port, name in zip((*graph.inputs, *graph.outputs), (*ports.inputs, *ports.outputs), strict=True):
        port.name = name
    passes.NameFixPass()(model)  # renames any inner value that has one of these names
    names: dict[object, str] = {}
    for port in graph.inputs:
        for axis, size in enumerate(port.shape or ()):
            if isinstance(size, ir.SymbolicDim) and str(size).isidentifier():
                is_first = not axis and "batch" not in names.values()
                names.setdefault(size, "batch" if is_first else f"{port.name}_axis_{axis}")
    for value in ir.convenience.create_value_mapping(graph).values():
        if value.shape is not None:
            value.shape = ir.Shape([names.get(size, size) for size in value.shape])


def _refusal(module: GraphModule, error: Exception) -> QuantizationError:
    """Turn an exporter's error into one that names the op, if possible.

    The exporter names it only in its error's text.
    """
    causes = [error]
    while isinstance(cause := causes[-1].__cause__, Exception):
        causes.append(cause)
    op_match = re.search(r"target=torch\.ops\.([\w.]+)", " ".join(map(str, causes)))
    if op_match is None:
        return QuantizationError(
            f"The graph cannot be written as ONNX: {first_line(causes[-1])}. "
            "Check that torch.onnx.export accepts the float model."
        )
    paths = (module_path(node) for node in module.graph.nodes if str(node.target) == op_match[1])
    where = f" in the module '{path}'" if (path := next(paths, "")) else ""
    return QuantizationError(
        f"ONNX has no form for {op_match[1]}{where}. Write it with other ops, or compute it outside the model."
    )
