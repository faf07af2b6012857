"""A saved ONNX file, run by the same program that `opquant.export_onnx` returns."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.tensor_adapters import to_torch_dtype

from opquant.backend import Inputs, QuantizationError, first_line
from opquant.runtimes import FlatPorts, NamedPorts, TensorInput, shapes_of
from opquant.targets.onnx.lowering import OnnxLowering
from opquant.targets.onnx.program import OnnxFile, OnnxProgram
from opquant.targets.onnx.qnn import QnnProgram

_KEY = "opquant"  # in the model's metadata
_VERSION = 1


def describe(model: ir.Model, ports: NamedPorts, soc: str | None, optimizes: bool) -> None:
    """Note in the metadata of `model` what its graph does not say: how to run it, and the ports that are no tensors."""
    description = {"version": _VERSION, "soc": soc, "optimizes": optimizes, **ports.description()}
    model.metadata_props[_KEY] = json.dumps(description)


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


class _FlatPorts(FlatPorts):
    """The ports of a saved ONNX file, whose dynamic sizes have names."""

    def __init__(self, model: ir.Model, description: dict[str, Any], origin: str) -> None:
        self._tensors = [port for port in model.graph.inputs if not port.is_initializer()]
        inputs = {str(port.name): _tensor_input(port, origin) for port in self._tensors}
        super().__init__(inputs, [str(port.name) for port in model.graph.outputs], description, origin)

    def feed(self, given: Inputs) -> dict[str, Any]:
        arrays = super().feed(given)
        self._require_equal_sizes(list(arrays.values()))
        return arrays

    def _require_equal_sizes(self, tensors: Sequence[Any]) -> None:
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
        return {"soc": None, "optimizes": True}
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
