"""Running a saved `.pte` file for TOSA on the reference model."""

import functools
import importlib.util
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from opquant.backend import Encoding, edge
from opquant.runtimes import (
    Instructions,
    PteFile,
    SimulatorError,
    TensorInput,
    Worker,
    checked_inputs,
    register_kernels,
    shapes_of,
)
from opquant.targets.arm.ports import stored_ports
from opquant.targets.arm.program import run_tosa


class TosaFile:
    """The `ProgramFile` for TOSA. Its delegates run on the reference model, and its other operators in torch.

    It takes and returns float32 where `integer_io` has given the file integers.
    """

    def __init__(self, file: PteFile) -> None:
        if importlib.util.find_spec("tosa_reference_model") is None:
            raise SimulatorError(
                f"Running {file.origin} needs the package tosa-tools, which is missing. "
                "Install the extra opquant[arm]: in a checkout, pip install '.[arm]'."
            )
        file.require_kernels()
        register_kernels()
        self.backend, self.input_shapes = "tosa", shapes_of(file.inputs)
        self._origin, self._ports = file.origin, stored_ports(file)
        self._inputs = [
            replace(port, dtype=torch.float32) if encoding and isinstance(port, TensorInput) else port
            for port, encoding in zip(file.inputs, self._ports.inputs, strict=True)
        ]
        delegates = [functools.partial(_call, file.delegate_bytes(delegate)) for delegate in file.plan.delegates]
        self._worker = Worker(functools.partial(Instructions, file, delegates), file.origin)

    def run(self, *flat_inputs: Any) -> list[Any]:
        """Return the model's flat outputs."""
        inputs = checked_inputs(flat_inputs, self._inputs, self._origin)
        outputs = self._worker.call("run", edge.map_ports(inputs, self._ports.inputs, Encoding.quantize))
        return edge.map_ports(outputs, self._ports.outputs, Encoding.dequantize)


def _call(flatbuffer: bytes, arguments: list[Tensor]) -> None:
    """Run one delegate. Its `arguments` are its inputs followed by its outputs."""
    from tosa.TosaGraph import TosaGraph  # type: ignore[import-untyped]

    count = TosaGraph.GetRootAs(flatbuffer).Regions(0).Blocks(0).InputsLength()
    inputs, outputs = arguments[:count], arguments[count:]
    results = run_tosa(flatbuffer, [(tensor, tensor) for tensor in inputs], outputs)
    for output, result in zip(outputs, results, strict=True):
        output.copy_(result)
