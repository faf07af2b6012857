"""Running one compiled HTP graph on Qualcomm's x86 simulator, which onnxruntime's QNN provider drives."""

import os
import weakref
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
import torch
from executorch.backends.qualcomm.python import PyQnnManagerAdaptor as qnn
from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
from executorch.backends.qualcomm.utils.utils import generate_htp_compiler_spec, generate_qnn_executorch_compiler_spec
from torch import Tensor

from opquant.backend import Encoding, first_line
from opquant.runtimes import SimulatorError
from opquant.targets.htp import provider
from opquant.validators import Format

_ONLY_FATAL = 4
_STATE = "mutbuf_"  # ExecuTorch's mark on the ports of a buffer that the delegate keeps between calls
_NUMPY_TYPES = {"BOOL": "bool", "FLOAT": "float", "INT": "int", "UINT": "uint", "SFIXED": "int", "UFIXED": "uint"}


class _Port(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    shape: list[int]
    encoding: Encoding | None

    @classmethod
    def of(cls, tensor: Any) -> "_Port":
        kind, *_, bits = tensor.GetDataType().name.removeprefix("QNN_DATATYPE_").split("_")
        dtype = np.dtype(_NUMPY_TYPES[kind] + ("" if kind == "BOOL" else bits))
        encoding = None
        if kind.endswith("FIXED"):
            grid = tensor.GetEncodings().data  # QNN's offset is the zero point with the other sign
            format = Format(int(bits), signed=kind == "SFIXED")
            encoding = Encoding(format, torch.tensor(grid["scale"].item()), -grid["offset"].item())
        return cls(tensor.GetName(), dtype, [int(size) for size in tensor.GetDims()], encoding)

    @property
    def state_index(self) -> str | None:
        return self.name.partition(_STATE)[2].partition("_")[0] or None

    def onnx(self) -> onnx.ValueInfoProto:
        return onnx.helper.make_tensor_value_info(
            self.name, onnx.helper.np_dtype_to_tensor_dtype(self.dtype), self.shape
        )


class Simulator:
    """One delegate, called as ExecuTorch's runtime calls it: by position, with its buffers starting at zero.

    `input_encodings` and `output_encodings` have one entry for each tensor of a call: `None` unless it holds codes.
    """

    def __init__(self, delegate: bytes, soc: str) -> None:
        graph, self._inputs, self._outputs = _describe(delegate, soc)
        self.input_encodings = [port.encoding for port in self._inputs if port.state_index is None]
        self.output_encodings = [port.encoding for port in self._outputs if port.state_index is None]
        context = onnx.helper.make_node(
            "EPContext",
            [port.name for port in self._inputs],
            [port.name for port in self._outputs],
            name=graph,
            domain="com.microsoft",
            embed_mode=1,
            source="QNN",
            ep_cache_context=bytes(qnn.StripProtocol(delegate)),
        )
        inputs, outputs = ([port.onnx() for port in side] for side in (self._inputs, self._outputs))
        model = onnx.helper.make_model(
            onnx.helper.make_graph([context], graph, inputs, outputs),
            opset_imports=[onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid("com.microsoft", 1)],
            ir_version=10,
        )
        self._model, self._soc = model.SerializeToString(), soc
        self._session: Any = None
        self._loaded()

    def unload(self) -> None:
        self._session = None

    def _loaded(self) -> Any:
        if self._session is not None:
            return self._session
        options, soc = onnxruntime.SessionOptions(), self._soc
        options.log_severity_level = _ONLY_FATAL
        try:
            self._session = provider.session(self._model, soc, options)
        except Exception as error:
            raise SimulatorError(
                f"The simulator cannot load this program for {soc}: {first_line(error)}. Run it on a device instead."
            ) from error
        _LOADED.add(self)
        return self._session

    def __call__(self, state: dict[str, Any], *tensors: Tensor) -> list[Tensor]:
        """Run the delegate on `tensors`.

        `state` holds its buffers between calls, and is empty before the first call.
        """
        plain = [port for port in self._inputs if port.state_index is None]
        feed = {
            port.name: state.get(port.state_index, np.zeros(port.shape, port.dtype))
            for port in self._inputs
            if port.state_index
        }
        for port, tensor in zip(plain, tensors, strict=True):
            feed[port.name] = np.ascontiguousarray(tensor.numpy(force=True), port.dtype).reshape(port.shape)
        returned = []
        for port, array in zip(self._outputs, self._loaded().run(None, feed), strict=True):
            if port.state_index:
                state[port.state_index] = array
            else:
                returned.append(torch.from_numpy(array))
        return returned


def _unload_all() -> None:
    """Unload all simulators before a fork. The child would lack their threads, and wait for them for ever."""
    for simulator in list(_LOADED):
        simulator.unload()


_LOADED: weakref.WeakSet[Simulator] = weakref.WeakSet()
os.register_at_fork(before=_unload_all)


def _describe(delegate: bytes, soc: str) -> tuple[str, list[_Port], list[_Port]]:
    """Return the graph's name, inputs and outputs. The ports are in the order in which the runtime binds them."""
    backend = generate_htp_compiler_spec(use_fp16=False)
    (spec,) = generate_qnn_executorch_compiler_spec(QcomChipset[soc], backend, is_from_context_binary=True)
    manager = qnn.QnnManager(spec.value, delegate)
    if manager.Init() != qnn.Error.Ok:
        raise SimulatorError(f"The simulator cannot load this program for {soc}. Run it on a device instead.")
    try:
        (graph,) = manager.GetGraphNames()
        manager.AllocateTensor(graph)
        # The binary has its own order of inputs; ExecuTorch writes each one's position into its name.
        inputs = sorted(manager.GetGraphInputs(graph), key=lambda tensor: int(tensor.GetName().split("_")[1]))
        outputs = manager.GetGraphOutputs(graph)
        return graph, [_Port.of(tensor) for tensor in inputs], [_Port.of(tensor) for tensor in outputs]
    finally:
        manager.Destroy()
