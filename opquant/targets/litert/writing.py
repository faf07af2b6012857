"""Writing the methods of a model into one `.tflite` file, with a signature for each."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from torch.fx import GraphModule, Node

from opquant.backend import (
    QuantizationError,
    first_line,
    is_dequantize,
    is_off_chip,
    is_quantize,
    is_tensor,
    makes_tensors,
    module_path,
    placeholder_values,
    pytree,
    readers,
    refuse_ops,
    suggest,
    value,
    written_inputs,
)
from opquant.runtimes import FORWARD, Fallback, Lowering, Method, NamedPorts
from opquant.targets.litert import plain
from opquant.targets.litert.flatbuffer import serialized
from opquant.targets.litert.program import File, LitertProgram
from opquant.targets.litert.rules import BACKEND_OPS
from opquant.targets.litert.saved import DEFAULT_SIGNATURE, METADATA, VERSION
from opquant.targets.litert.translation import PortOptions, Translation
from opquant.targets.litert.variables import Variables


def programs(
    methods: Mapping[str, Method], lowering: Lowering, integer_io: bool, channels_last: Any, kernels: str
) -> dict[str, LitertProgram]:
    """Return a program for each method. The other arguments are the options of `opquant.lower`."""
    ports = {name: NamedPorts(method.module, method.example) for name, method in methods.items()}
    graphs = {name: _reduced(method) for name, method in methods.items()}
    images = _images(graphs, ports, channels_last)
    variables, translations, described = Variables(graphs.values(), len(graphs)), {}, {}
    for name, graph in graphs.items():
        signature = DEFAULT_SIGNATURE if name == FORWARD else name
        translations[name] = Translation(
            graph, ports[name], signature, variables, PortOptions(integer_io, images[name])
        )
        described[signature] = ports[name].description() | {"channels_last": images[name]}
    if len(described) < len(methods):
        raise QuantizationError(f"The method {FORWARD!r} has the signature {DEFAULT_SIGNATURE!r}. Rename the other.")
    subgraphs = [*(translation.subgraph for translation in translations.values()), *variables.initializer]
    metadata = {METADATA: json.dumps({"version": VERSION, "signatures": described}).encode()}
    file = File(serialized(subgraphs, metadata), kernels, [op for own in subgraphs for op in own.operators])
    return {
        name: LitertProgram(
            file,
            own.subgraph,
            ports[name],
            images[name],
            [*_left_in_float(methods[name].module), *own.in_float],
            methods[name].example,
            lowering,
        )
        for name, own in translations.items()
    }


def _reduced(method: Method) -> GraphModule:
    try:
        graph = plain.reduced(method.module, placeholder_values(method.module, method.example))
    except RuntimeError as error:
        raise QuantizationError(
            f"The model cannot take the example {method.example}: {first_line(error)}. Pass an example like the "
            "calibration batches."
        ) from error
    plain.require_ports(method.module)
    refuse_ops("litert", plain.unwritable(graph))
    return graph


def _images(graphs: Mapping[str, GraphModule], ports: Mapping[str, NamedPorts], wanted: Any) -> dict[str, list[str]]:
    """Return the names of each method's ports that are to be channels-last: all that have four axes, or those named."""
    ranks = {name: _ranks(graph, ports[name]) for name, graph in graphs.items()}
    if isinstance(wanted, bool):
        return {name: [port for port, rank in own.items() if wanted and rank == 4] for name, own in ranks.items()}
    known: Collection[str] = [port for own in ranks.values() for port, rank in own.items() if rank >= 3]
    for port in sorted({*wanted} - {*known}):
        raise QuantizationError(
            f"channels_last names {port!r}, which is no input or output of three axes or more. {suggest(port, known)}"
        )
    return {name: [port for port, rank in own.items() if port in wanted and rank >= 3] for name, own in ranks.items()}


def _ranks(graph: GraphModule, ports: NamedPorts) -> dict[str, int]:
    placeholders = graph.graph.find_nodes(op="placeholder")
    returned = [node for node in pytree.tree_leaves(graph.graph.output_node().args[0]) if isinstance(node, Node)]
    nodes = [*(placeholders[position] for position in ports.names), *returned, *written_inputs(graph.graph).values()]
    pairs = zip([*ports.inputs, *ports.outputs], nodes, strict=True)
    return {name: value(node).dim() for name, node in pairs if is_tensor(node)}


def _left_in_float(module: GraphModule) -> list[Fallback]:
    """Return the ops that the quantizer has left in float, and those that it has quantized by a rule of the user's."""

    def has_no_kernel(node: Node) -> bool:
        is_known = node.target in BACKEND_OPS or is_quantize(node) or is_dequantize(node)
        return not is_known and any(map(is_dequantize, node.all_input_nodes)) and all(map(is_quantize, readers(node)))

    ops = (node for node in module.graph.nodes if makes_tensors(node) and (is_off_chip(node) or has_no_kernel(node)))
    return [Fallback(node.name, str(node.target), module_path(node), "it runs in float") for node in ops]
