"""Opening a saved program so that it can run on this machine, with nothing but its file."""

import importlib.util
import os
from collections.abc import Callable
from pathlib import Path

from opquant.core.errors import QuantizationError, SimulatorError
from opquant.core.files import expanded, require_size
from opquant.core.turns import taking_turns
from opquant.runtimes.pte import MOST_BYTES, PteFile, is_pte
from opquant.runtimes.saved import ProgramFile
from opquant.targets.arm.saved import TosaFile
from opquant.targets.htp.saved import HtpFile
from opquant.targets.litert import lowering as litert
from opquant.targets.onnx.lowering import require_extra
from opquant.targets.xnnpack.saved import XnnpackFile

_HEAD_BYTES = 8  # a flatbuffer's identifier ends here
_ONNX_START = b"\x08"  # protobuf's tag for the first field of an ONNX model, its IR version

# By ExecuTorch's name for the backend of a file's delegates.
_OPENERS: dict[str, Callable[[PteFile], ProgramFile]] = {
    "XnnpackBackend": XnnpackFile,
    "QnnBackend": HtpFile,
    "TOSABackend": TosaFile,
}


@taking_turns()
def open_program(path: str | os.PathLike[str]) -> ProgramFile:
    """Open a `.pte`, `.tflite` or `.onnx` file that a program's `save` wrote. Its contents tell which it is.

    Raises `SimulatorError` if only a device can run the file, and `QuantizationError` if it is no whole program.
    """
    if not isinstance(path, str | os.PathLike):
        raise QuantizationError(f"A program's file is named by a path, not by a {type(path).__name__}.")
    file, origin = expanded(path), os.fspath(path)
    try:
        require_size(path, MOST_BYTES)
        with file.open("rb") as stream:
            head = stream.read(_HEAD_BYTES)
        if is_pte(head):
            return _open_pte(file.read_bytes(), origin)
        if head[4:] == litert.IDENTIFIER:
            return litert.open_file(file.read_bytes(), origin)
    except OSError as error:
        raise QuantizationError(f"{origin} cannot be read: {error.strerror}. Check the path and its rights.") from error
    if head.startswith(_ONNX_START):
        return _open_onnx(file, origin)
    raise QuantizationError(
        f"{origin} is {'neither a .pte, a .tflite nor an ONNX file' if head else 'empty'}. "
        "Name a file that a program's save or opquant.export_onnx wrote."
    )


def _open_pte(buffer: bytes, origin: str) -> ProgramFile:
    if importlib.util.find_spec("executorch") is None:
        raise QuantizationError(f"Running {origin} needs the package executorch, which is missing. Install it.")
    file = PteFile(buffer, origin)
    if not file.backends:  # the runtime's portable kernels run all of it, as they do XNNPACK's fallbacks
        return XnnpackFile(file)
    backend, *others = sorted(file.backends)
    if others or backend not in _OPENERS:
        raise SimulatorError(
            f"{origin} was compiled for {' and '.join(sorted(file.backends))}, and only a device can run it. "
            "Evaluate the program that lower returns, or the result of quantize."
        )
    return _OPENERS[backend](file)


def _open_onnx(file: Path, origin: str) -> ProgramFile:
    require_extra()
    from opquant.targets.onnx.saved import SavedOnnx

    return SavedOnnx(file.resolve(), origin)
