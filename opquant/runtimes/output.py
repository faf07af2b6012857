"""Keeping what a toolchain prints from the user's terminal."""

import contextlib
import ctypes
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from opquant.core.turns import taking_turns


@contextlib.contextmanager
def captured_output() -> Iterator[Callable[[], str]]:
    """Divert file descriptors 1 and 2, to which native code writes. Yield a function that returns the text so far."""

    def flush() -> None:
        for stream in (sys.stdout, sys.stderr):
            if stream is not None and not getattr(stream, "closed", False):  # a service may run without them
                stream.flush()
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
