"""Running a saved `.pte` file for HTP on the simulator."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from opquant.backend import Encoding, QuantizationError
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
from opquant.targets.htp import toolchain


class HtpFile:
    """The `ProgramFile` for HTP. It takes and returns float32 where `integer_io` has given the file integers."""

    def __init__(self, file: PteFile) -> None:
        if len(file.methods) > 1:
            raise SimulatorError(
                f"{file.origin} has the methods {', '.join(map(repr, file.methods))}, and the HTP simulator cannot "
                "load graphs that share a binary. Evaluate the program that lower returns, or save one method alone."
            )
        for package in ("onnx", "onnxruntime_qnn"):
            toolchain.require(package, SimulatorError)
        file.require_kernels()
        with toolchain.activated(), toolchain.captured_output():
            import opquant.targets.htp.simulator  # noqa: F401  (the child inherits it)

            register_kernels()
            soc = _soc(file)
        self.backend, self.input_shapes = f"htp:{soc}", shapes_of(file.inputs)
        self._origin = file.origin
        self._worker = Worker(functools.partial(_Loaded, file, soc), file.origin)
        self._inputs = list(file.inputs)
        for position in self._worker.call("encoded_inputs"):
            if isinstance(codes := self._inputs[position], TensorInput):
                self._inputs[position] = replace(codes, dtype=torch.float32)

    def run(self, *flat_inputs: Any) -> list[Any]:
        """Return the model's flat outputs."""
        return self._worker.call("run", checked_inputs(flat_inputs, self._inputs, self._origin))


class _Delegate:
    """One delegate on the simulator, with the buffers that it keeps between calls."""

    def __init__(self, binary: bytes, soc: str) -> None:
        from opquant.targets.htp.simulator import Simulator

        self._simulator, self._state = Simulator(binary, soc), dict[str, Any]()
        self._input_count = len(self._simulator.input_encodings)
        self.encodings = [*self._simulator.input_encodings, *self._simulator.output_encodings]

    def __call__(self, arguments: list[Tensor]) -> None:
        tensors = [_as_codes(tensor, encoding) for tensor, encoding in zip(arguments, self.encodings, strict=False)]
        results = self._simulator(self._state, *tensors[: self._input_count])
        for output, result in zip(tensors[self._input_count :], results, strict=True):
            output.copy_(result.reshape(output.shape))  # the binary has no rank 0


class _Loaded:
    """The file's method and its delegates, loaded in the child process."""

    def __init__(self, file: PteFile, soc: str) -> None:
        with toolchain.activated():
            delegates = [_Delegate(file.delegate_bytes(delegate), soc) for delegate in file.plan.delegates]
        self._instructions, self._inputs = Instructions(file, delegates), file.inputs
        encodings: dict[int, Encoding | None] = {}
        for instruction in file.plan.chains[0].instructions:
            if hasattr(call := instruction.instr_args, "delegate_index"):
                encodings.update(zip(call.args, delegates[call.delegate_index].encodings, strict=False))
        self._input_encodings = [encodings.get(index) for index in file.plan.inputs]
        self._output_encodings = [encodings.get(index) for index in file.results(file.plan.outputs)]

    def encoded_inputs(self) -> list[int]:
        """Return the positions of the inputs that the file takes as integer codes."""
        return [position for position, encoding in enumerate(self._input_encodings) if encoding]

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        declared = list(inputs)
        for position, encoding in enumerate(self._input_encodings):
            if encoding and isinstance(port := self._inputs[position], TensorInput):
                declared[position] = encoding.quantize(inputs[position]).to(_code_type(encoding)).view(port.dtype)
        with toolchain.activated():
            outputs = self._instructions.run(declared)
        return [
            output if encoding is None else encoding.dequantize(_as_codes(output, encoding))
            for output, encoding in zip(outputs, self._output_encodings, strict=True)
        ]


def _code_type(encoding: Encoding) -> torch.dtype:
    return getattr(torch, str(encoding.format))


def _as_codes(tensor: Tensor, encoding: Encoding | None) -> Tensor:
    """Return `tensor` in the type of its codes. A file for Java declares 16-bit codes as float16."""
    return tensor if encoding is None else tensor.view(_code_type(encoding))


def _soc(file: PteFile) -> str:
    from executorch.backends.qualcomm.serialization.qc_schema import QnnExecuTorchBackendType
    from executorch.backends.qualcomm.serialization.qc_schema_serialize import flatbuffer_to_option

    try:
        options = flatbuffer_to_option(file.plan.delegates[0].compile_specs[0].value)
    except Exception as error:
        raise QuantizationError(
            f"The compiler's settings in {file.origin} cannot be read: the file is damaged, or from another release of "
            "ExecuTorch. Lower and save it again."
        ) from error
    if options.backend_options.backend_type != QnnExecuTorchBackendType.kHtpBackend:
        raise SimulatorError(
            f"{file.origin} is for another of Qualcomm's processors than HTP, and only a device can run it. "
            "Evaluate the result of quantize instead."
        )
    return options.soc_info.soc_model.name
