"""Sessions of onnxruntime's QNN provider, which drives Qualcomm's x86 simulator."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnxruntime
import onnxruntime_qnn
from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset

from opquant.targets.htp.toolchain import HTP_LIBRARY, library_folder


def session(model: bytes | Path, soc: str, options: Any) -> Any:
    """Open `model` on the HTP simulator for `soc`. `options` are onnxruntime's `SessionOptions`."""
    settings = {"backend_path": str(library_folder() / HTP_LIBRARY), "soc_model": str(QcomChipset[soc].value)}
    options.add_provider_for_devices(_devices(), {**settings, "offload_graph_io_quantization": "0"})
    return onnxruntime.InferenceSession(model, options, enable_fallback=False)


@functools.cache
def _devices() -> Sequence[Any]:
    onnxruntime.disable_telemetry_events()

    def qnn_devices() -> list[Any]:
        return [device for device in onnxruntime.get_ep_devices() if device.ep_name == onnxruntime_qnn.get_ep_name()]

    if not qnn_devices():
        onnxruntime.register_execution_provider_library(
            onnxruntime_qnn.get_ep_name(), onnxruntime_qnn.get_library_path()
        )
    return qnn_devices()
