"""A saved ONNX file, run by the same program that `opquant.export_onnx` returns."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import to_torch_dtype
from torch import Tensor
from torch.fx import GraphModule, Node

from opquant.backend import Inputs, QuantizationError, first_line, placeholder_values, pytree
from opquant.runtimes import FileInput, FixedInput, TensorInput, checked_inputs, shapes_of
from opquant.targets.onnx.lowering import OnnxLowering
from opquant.targets.onnx.ports import Ports
from opquant.targets.onnx.program import OnnxFile, OnnxProgram
from opquant.targets.onnx.qnn import QnnProgram

_KEY = "opquant"  # in the model's metadata
_VERSION = 1


def describe(model: ir.Model, module: GraphModule, example: Inputs, soc: str | None, optimizes: bool) -> None:
    """Note in the metadata of `model` what its graph does not say and `SavedOnnx` needs.

    That is how to run it, how many flat outputs the model has, and the positions of the flat inputs and outputs that
    are no tensors, which ONNX leaves out.
    """
    inputs = enumerate(placeholder_values(module, example))
    outputs = list(enumerate(pytree.tree_leaves(module.graph.output_node().args[0])))
    description = {
        "version": _VERSION,
        "soc": soc,
        "optimizes": optimizes,
        "result_count": len(outputs),
        "fixed_inputs": [(position, repr(leaf)) for position, leaf in inputs if not isinstance(leaf, Tensor)],
        "fixed_outputs": [(position, leaf) for position, leaf in outputs if not isinstance(leaf, Node)],
    }
    model.metadata_props[_KEY] = json.dumps(description, default=repr)


class SavedOnnx:
    """The `ProgramFile` for ONNX. A file for HTP runs on the simulator, and any other on the CPU provider.

    A file without opquant's description takes tensors only, and runs with onnxruntime's default optimizations.
    """

    def __init__(self, path: Path, origin: str) -> None:
        try:
            # The checker also refuses external data that is missing or lies outside the model's folder.
            onnx.checker.check_model(path)
            model = ir.load(path, "protobuf")
            description = description_of(model, origin)
            ports = _FlatPorts(model, description, origin)
            soc, optimizes = description["soc"], description["optimizes"]
            is_split = any(
                isinstance(initializer.const_value, ir.ExternalTensor)
                for initializer in model.graph.initializers.values()
            )
            file = OnnxFile(model, {}, is_split)
        except QuantizationError:
            raise
        except Exception as error:
            raise QuantizationError(
                f"{origin} is not a whole ONNX file: {first_line(error)}. Copy or save it again, together with its "
                ".data file if it has one."
            ) from error
        self.backend, self.input_shapes = f"htp:{soc}" if soc else "onnxruntime", shapes_of(ports.expected)
        lowering = OnnxLowering(soc)
        self._program = QnnProgram(file, ports, lowering, soc) if soc else OnnxProgram(file, ports, lowering, optimizes)

    def run(self, *flat_inputs: Any) -> list[Any]:
        """Return the model's flat outputs."""
        return self._program.run(*flat_inputs)


class _FlatPorts(Ports):
    """The ports of a file whose model is not at hand, so that arguments and results are flat lists."""

    def __init__(self, model: ir.Model, description: dict[str, Any], origin: str) -> None:
        self._tensors = [port for port in model.graph.inputs if not port.is_initializer()]
        self.inputs = [str(port.name) for port in self._tensors]
        self.outputs = [str(port.name) for port in model.graph.outputs]
        self.open_sizes = []
        self.expected: list[FileInput] = [_tensor_input(port, origin) for port in self._tensors]
        for position, text in description["fixed_inputs"]:
            self.expected.insert(position, FixedInput(text))
        self._fixed_outputs, self._origin = dict(description["fixed_outputs"]), origin
        self._result_count = description["result_count"]

    def feed(self, given: Inputs) -> dict[str, Any]:
        """Return the arrays for the file's inputs, by name."""
        leaves = checked_inputs(given.args, self.expected, self._origin)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        self._require_equal_sizes(tensors)
        return {name: tensor.numpy() for name, tensor in zip(self.inputs, tensors, strict=True)}

    def results(self, given: Inputs, arrays: Sequence[Any]) -> list[Any]:
        """Return the model's flat outputs, from those of the file, which may have more after them."""
        outputs: list[Any] = [torch.from_numpy(array) for array in arrays]
        for position, constant in self._fixed_outputs.items():
            outputs.insert(position, constant)
        return outputs[: self._result_count]

    def _require_equal_sizes(self, tensors: Sequence[Tensor]) -> None:
        """Raise if dynamic sizes of one name differ. onnxruntime would not object, and might broadcast one of them."""
        seen: dict[str, int] = {}
        for port, tensor in zip(self._tensors, tensors, strict=True):
            for size, given in zip(port.shape or (), tensor.shape, strict=True):
                if isinstance(size, ir.SymbolicDim) and size.value and seen.setdefault(str(size), given) != given:
                    raise QuantizationError(
                        f"The size '{size}' of {self._origin} is {given} in the input '{port.name}', and "
                        f"{seen[str(size)]} before that. Pass inputs that agree in this size."
                    )


def description_of(model: ir.Model, origin: str) -> dict[str, Any]:
    """Return what `describe` has noted in a model, or the defaults for a file of another tool."""
    if _KEY not in model.metadata_props:
        return {"soc": None, "optimizes": True, "result_count": None, "fixed_inputs": [], "fixed_outputs": []}
    description = json.loads(model.metadata_props[_KEY])
    if description["version"] != _VERSION:
        raise QuantizationError(f"{origin} was written by a newer release of opquant. Upgrade opquant to open it.")
    return description


def _tensor_input(port: ir.Value, origin: str) -> TensorInput:
    if not isinstance(port.type, ir.TensorType) or port.shape is None:
        raise QuantizationError(
            f"The input '{port.name}' of {origin} is no tensor of a known rank. Open a file that export_onnx wrote."
        )
    shape = tuple(size if isinstance(size, int) else None for size in port.shape)
    return TensorInput(to_torch_dtype(port.type.dtype), shape)
