"""Running a saved `.pte` file for TOSA on the reference model."""

import functools
import importlib.util
from typing import Any

from torch import Tensor

from opquant.runtimes import Instructions, PteFile, SimulatorError, Worker, checked_inputs, register_kernels, shapes_of
from opquant.targets.arm.program import run_tosa


class TosaFile:
    """The `ProgramFile` for TOSA. Its delegates run on the reference model, and its other operators in torch."""

    def __init__(self, file: PteFile) -> None:
        if importlib.util.find_spec("tosa_reference_model") is None:
            raise SimulatorError(
                f"Running {file.origin} needs the package tosa-tools, which is missing. "
                "Install the extra opquant[arm]: in a checkout, pip install '.[arm]'."
            )
        file.require_kernels()
        register_kernels()
        self.backend, self.input_shapes = "tosa", shapes_of(file.inputs)
        self._file = file
        delegates = [functools.partial(_call, file.delegate_bytes(delegate)) for delegate in file.plan.delegates]
        self._worker = Worker(functools.partial(Instructions, file, delegates), file.origin)

    def run(self, *flat_inputs: Any) -> list[Any]:
        """Return the model's flat outputs."""
        return self._worker.call("run", checked_inputs(flat_inputs, self._file.inputs, self._file.origin))


def _call(flatbuffer: bytes, arguments: list[Tensor]) -> None:
    """Run one delegate. Its `arguments` are its inputs followed by its outputs."""
    from tosa.TosaGraph import TosaGraph  # type: ignore[import-untyped]

    count = TosaGraph.GetRootAs(flatbuffer).Regions(0).Blocks(0).InputsLength()
    inputs, outputs = arguments[:count], arguments[count:]
    results = run_tosa(flatbuffer, [(tensor, tensor) for tensor in inputs], outputs)
    for output, result in zip(outputs, results, strict=True):
        output.copy_(result)
