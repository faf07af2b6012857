"""Keeping what a toolchain prints from the user's terminal."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import TextIO

from opquant.core import c_library
from opquant.core.turns import taking_turns


@contextlib.contextmanager
def captured_output() -> Iterator[Callable[[], str]]:
    """Divert file descriptors 1 and 2, to which native code writes. Yield a function that returns the text so far."""

    def flush() -> None:
        for stream in (sys.stdout, sys.stderr):
            if stream is not None and not getattr(stream, "closed", False):  # a service may run without them
                stream.flush()
        c_library.call("fflush", None)

    with taking_turns(), tempfile.TemporaryFile("a+b", buffering=0) as log, contextlib.ExitStack() as undo:
        flush()
        for descriptor in (1, 2):
            original = os.dup(descriptor)
            undo.callback(os.close, original)
            undo.callback(os.dup2, original, descriptor)
            os.dup2(log.fileno(), descriptor)
        if sys.platform == "win32":  # its console streams raise once their descriptors lead to a file
            undo.enter_context(contextlib.redirect_stdout(_writer(1)))
            undo.enter_context(contextlib.redirect_stderr(_writer(2)))
        undo.callback(flush)

        def text() -> str:
            flush()
            log.seek(0)
            return log.read().decode(errors="replace")

        yield text


def _writer(descriptor: int) -> TextIO:
    """Return a stream that stays open, since a toolchain may hand it to a logger."""
    return open(descriptor, "w", buffering=1, encoding="utf-8", errors="replace", closefd=False)
