"""Integer inputs and outputs: removing the CPU's conversions from a program, and keeping their encodings in its file.

The file holds each encoding in constant methods such as `input0_scale`, under the names that Arm's own flow uses.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind, TensorArgument
from torch.fx import Node

from opquant.backend import Encoding, edge, value
from opquant.runtimes import LoadedFile, PteFile
from opquant.validators import Format

_STORED = ("scale", "zp", "quant_min", "quant_max")


@dataclass(frozen=True)
class Ports:
    """The encoding of each flat input and output, or `None` where it keeps its type. Empty without `integer_io`."""

    inputs: list[Encoding | None] = field(default_factory=list)
    outputs: list[Encoding | None] = field(default_factory=list)

    def constant_methods(self) -> dict[str, float]:
        """Return the values that state these encodings in a file, by the names of their methods."""
        from executorch.exir.tensor import scalar_type_enum

        methods: dict[str, float] = {}
        for side, encodings in (("input", self.inputs), ("output", self.outputs)):
            for index, encoding in enumerate(encodings):
                if encoding is not None:
                    format = encoding.format
                    numbers = float(encoding.scale), int(encoding.zero_point), format.qmin, format.qmax
                    methods |= {f"{side}{index}_{key}": number for key, number in zip(_STORED, numbers, strict=True)}
                    methods[f"{side}{index}_dtype"] = int(scalar_type_enum(format.dtype))
        return methods


def stored_ports(file: PteFile) -> Ports:
    """Return the encodings that a file's constant methods state."""
    loaded = LoadedFile(file.buffer, file.origin)

    def stored(port: str) -> Encoding | None:
        names = [f"{port}_{key}" for key in _STORED]
        return _encoding(*(loaded.run(name)[0] for name in names)) if loaded.names.issuperset(names) else None

    inputs = [stored(f"input{index}") for index in range(len(file.inputs))]
    return Ports(inputs, [stored(f"output{index}") for index in range(file.result_count)])


def make_integer(program: ExportedProgram) -> Ports:
    """Remove the ops that quantize the inputs of a lowered program and dequantize its outputs, in place."""
    graph, signature = program.graph, program.graph_signature
    if not any(map(edge.is_delegate, graph.nodes)):  # such a file is a plain CPU program, and is opened as one
        return Ports([None] * len(signature.user_inputs), [None] * len(signature.user_outputs))
    written = {*signature.user_inputs_to_mutate.values()}  # their new contents have another encoding than their old
    placeholders = graph.find_nodes(op="placeholder")
    given = placeholders[len(placeholders) - len(signature.user_inputs) :]
    ports = Ports([None if node.name in written else _take_codes(node) for node in given])

    results: list[Any] = list(graph.output_node().args[0])
    for index, (result, spec) in enumerate(zip(results, signature.output_specs, strict=True)):
        if spec.kind is OutputKind.USER_OUTPUT:
            ports.outputs.append(encoding := _applied(result, "dequantize"))
            if encoding is not None:
                results[index] = codes = result.args[0]
                signature.output_specs[index] = replace(spec, arg=TensorArgument(codes.name))
    graph.output_node().args = (tuple(results),)
    graph.eliminate_dead_code()
    program.graph_module.recompile()
    return ports


def _take_codes(placeholder: Node) -> Encoding | None:
    """Make an input integer and return its encoding, if all that reads it quantizes it, and in one way."""
    readers = list(placeholder.users)
    encodings = [_applied(reader, "quantize") for reader in readers]
    if len(set(encodings)) != 1 or encodings[0] is None:
        return None
    placeholder.meta["val"] = value(readers[0])
    placeholder.meta.pop("tensor_meta", None)
    for reader in readers:
        reader.replace_all_uses_with(placeholder)
    return encodings[0]


def _applied(node: Any, op: str) -> Encoding | None:
    """Return the encoding that `node` applies if it is `op`, which is "quantize" or "dequantize"."""
    name = getattr(getattr(node, "target", None), "__name__", "")
    return _encoding(*node.args[1:5]) if name == f"quantized_decomposed.{op}_per_tensor.default" else None


def _encoding(scale: float, zero_point: int, qmin: int, qmax: int) -> Encoding:
    format = Format((qmax - qmin).bit_length(), signed=qmin < 0, symmetric=qmin == -qmax)
    return Encoding(format, torch.tensor(scale, dtype=torch.float32), zero_point)
