"""Finding Qualcomm's libraries, and keeping the toolchain's side effects from the user's process."""

import contextlib
import ctypes
import importlib.util
import logging
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from opquant.core.errors import QuantizationError
from opquant.core.turns import taking_turns
from opquant.runtimes.edge import keeping_logging

_SDK_ROOT = "QNN_SDK_ROOT"
_HOST = Path("lib", "x86_64-linux-clang")
HTP_LIBRARY = "libQnnHtp.so"
_LIBRARIES = ("libQnnSystem.so", HTP_LIBRARY)


def require(package: str, error: type[QuantizationError] = QuantizationError) -> Path:
    """The folder of a package of the `htp` extra."""
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise error(
            f"Compiling and simulating for HTP needs the package {package.replace('_', '-')}, which is missing. "
            "Install the extra opquant[htp]: in a checkout, pip install '.[htp]'."
        )
    return Path(spec.origin).parent


def library_folder() -> Path:
    """Where the host's libraries lie: in the user's own SDK if there is one, or else in Qualcomm's wheel."""
    own = os.environ.get(_SDK_ROOT)
    folder = Path(own, _HOST) if own else require("onnxruntime_qnn")
    if not all((folder / library).is_file() for library in _LIBRARIES):
        remedy = f"Point {_SDK_ROOT} at a QNN SDK, or unset it" if own else "The toolchain runs on Linux x86-64 only"
        raise QuantizationError(f"{folder} does not hold {' and '.join(_LIBRARIES)}. {remedy}.")
    return folder


@contextlib.contextmanager
def _as_sdk(folder: Path) -> Iterator[str]:
    """A temporary folder that has the SDK's layout and links to the wheel's libraries."""
    with tempfile.TemporaryDirectory(prefix="opquant-qnn-") as root:
        Path(root, _HOST).parent.mkdir()
        Path(root, _HOST).symlink_to(folder, target_is_directory=True)
        yield root


@contextlib.contextmanager
def activated() -> Iterator[None]:
    """Let ExecuTorch find the libraries, which it would otherwise download, and undo what it changes globally."""
    with taking_turns(), keeping_logging(), contextlib.ExitStack() as undo:
        folder = library_folder()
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
def captured_output() -> Iterator[Callable[[], str]]:
    """Divert file descriptors 1 and 2, the only place where the compiler says why it rejects an op."""

    def flush() -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        ctypes.CDLL(None).fflush(None)

    with taking_turns(), tempfile.NamedTemporaryFile("ab") as log, contextlib.ExitStack() as undo:
        flush()
        for descriptor in (1, 2):
            original = os.dup(descriptor)
            undo.callback(os.close, original)
            undo.callback(os.dup2, original, descriptor)
            os.dup2(log.fileno(), descriptor)
        undo.callback(flush)

        def text() -> str:
            flush()
            return Path(log.name).read_text(errors="replace")

        yield text
