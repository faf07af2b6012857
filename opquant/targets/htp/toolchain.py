"""Finding Qualcomm's libraries, and keeping the toolchain's side effects from the user's process."""

import contextlib
import ctypes
import importlib.util
import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from opquant.backend import QuantizationError, captured_output, edge, first_line, taking_turns
from opquant.runtimes import SimulatorError

_SDK_ROOT = "QNN_SDK_ROOT"
_HOST = Path("lib", "x86_64-linux-clang")
HTP_LIBRARY = "libQnnHtp.so"
_LIBRARIES = ("libQnnSystem.so", HTP_LIBRARY)


def _require_linux(error: type[QuantizationError]) -> None:
    if sys.platform != "linux":
        raise error(
            "Qualcomm's compiler and simulator for HTP run on Linux x86-64 only. Quantize here and save the result, "
            "then load and lower it on Linux, for example in a container or in WSL."
        )


def require(package: str, error: type[QuantizationError] = QuantizationError) -> Path:
    """Return the folder of a package of the `htp` extra, or raise `error` if the package is missing."""
    _require_linux(error)
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise error(
            f"Compiling and simulating for HTP needs the package {package.replace('_', '-')}, which is missing. "
            "Install the extra opquant[htp]: in a checkout, pip install '.[htp]'."
        )
    return Path(spec.origin).parent


def library_folder() -> Path:
    """Return the folder of the host's libraries: in the user's own SDK if there is one, or else in Qualcomm's wheel."""
    _require_linux(QuantizationError)
    sdk = os.environ.get(_SDK_ROOT)
    folder = Path(sdk, _HOST) if sdk else require("onnxruntime_qnn")
    if not all((folder / library).is_file() for library in _LIBRARIES):
        remedy = f"Point {_SDK_ROOT} at a QNN SDK, or unset it" if sdk else "The toolchain runs on Linux x86-64 only"
        raise QuantizationError(f"{folder} does not hold {' and '.join(_LIBRARIES)}. {remedy}.")
    return folder


@contextlib.contextmanager
def _as_sdk(folder: Path) -> Iterator[str]:
    """Yield a temporary folder that has the SDK's layout and links to the wheel's libraries."""
    with tempfile.TemporaryDirectory(prefix="opquant-qnn-") as root:
        Path(root, _HOST).parent.mkdir()
        Path(root, _HOST).symlink_to(folder, target_is_directory=True)
        yield root


@contextlib.contextmanager
def activated() -> Iterator[None]:
    """Let ExecuTorch find the libraries, which it would otherwise download, and undo what it changes globally.

    The toolchain's own warnings are ignored, since they would stop it in a process that turns warnings into errors.
    """
    with (
        taking_turns(),
        edge.keeping_logging(),
        warnings.catch_warnings(action="ignore"),
        contextlib.ExitStack() as undo,
    ):
        folder = library_folder()
        with captured_output():
            for library in _LIBRARIES:
                ctypes.CDLL(str(folder / library))
        if not os.environ.get(_SDK_ROOT):
            os.environ[_SDK_ROOT] = undo.enter_context(_as_sdk(folder))
            undo.callback(os.environ.pop, _SDK_ROOT)
        undo.callback(setattr, torch.backends.mkldnn, "enabled", torch.backends.mkldnn.enabled)
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.INFO)
        yield


@contextlib.contextmanager
def onnx_session(path: Path, soc: str, options: Any) -> Iterator[Any]:
    """Yield a session of onnxruntime that runs an ONNX file on the simulator for `soc`, with these `SessionOptions`."""
    require("onnxruntime_qnn", SimulatorError)
    with activated(), captured_output():
        from opquant.targets.htp import provider

        try:
            session = provider.session(path, soc, options)
        except Exception as error:
            raise QuantizationError(f"The QNN provider cannot load the file: {first_line(error)}.") from error
        yield session
