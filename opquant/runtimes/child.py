"""Running a program in a child process, for a runtime that answers a bad program or bad input by aborting."""

import contextlib
import faulthandler
import gc
import os
import pickle
import signal
import tempfile
import warnings
import weakref
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import IO, Any, NoReturn, TypeVar

import torch

from opquant.core.errors import QuantizationError, SimulatorError, first_line
from opquant.core.turns import taking_turns

Value = TypeVar("Value")

_SECONDS = 3600  # the HTP simulator takes minutes for a large model; this limit only ends a child that hangs
_LOG_LINES = 3  # a runtime names the cause first, and then each caller that gives up


def in_child(function: Callable[[], Value]) -> Value:
    """Call `function` in a forked process and return its result.

    Its side effects are lost. If it raises or crashes, the error's message holds what it printed.
    """
    return Worker(lambda: function, "The program").call("__call__")


class Worker:
    """An object that `load` builds in a child process, where it lives for as long as this `Worker` does.

    A program keeps its buffers and its packed weights there between calls. A call that fails may have written some
    buffers, so it ends the child, and the next call loads the object again.
    """

    def __init__(self, load: Callable[[], Any], origin: str) -> None:
        if not hasattr(os, "fork"):
            raise SimulatorError("This system cannot fork, so a runtime that aborts would end the process.")
        self._load, self._origin = load, origin
        self._child: _Child | None = None

    @taking_turns()
    def call(self, method: str, *arguments: Any) -> Any:
        """Return what the object's `method` returns. The message of a failure quotes the runtime's log."""
        if self._child is None or self._child.parent != os.getpid():
            self._child = _Child(self._load)
        child, self._child = self._child, None
        try:
            kind, answer = child.ask(method, arguments)
        except BaseException:
            child.end()
            raise
        if kind is None:
            self._child = child
            return answer
        log = child.log()
        child.end()
        raise kind(f"{self._origin} does not run: {answer}." + (f" The runtime's log: {log}" if log else ""))


class _Child:
    def __init__(self, load: Callable[[], Any]) -> None:
        self.parent = os.getpid()
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115  (`end` closes it)
        self._pipe, child_end = Pipe()
        # `multiprocessing` would refuse inside a pool's worker, and a fresh interpreter takes seconds to import torch.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child = os.fork()
        if not child:
            self._pipe.close()
            _serve(load, child_end, self._log)
        child_end.close()
        self.end = weakref.finalize(self, _end, self.parent, child, self._pipe, self._log)

    def ask(self, method: str, arguments: tuple[Any, ...]) -> tuple[type[QuantizationError] | None, Any]:
        """Return `None` and the result, or the type and the text of an error."""
        self._log.truncate(0)
        # `Connection.send` would move tensors into shared memory, which containers have little of.
        request = pickle.dumps((method, arguments))
        try:
            self._pipe.send_bytes(request)
            if not self._pipe.poll(_SECONDS):
                return SimulatorError, f"the runtime did not finish within {_SECONDS} seconds"
            return pickle.loads(self._pipe.recv_bytes())
        except (EOFError, OSError):
            return QuantizationError, "the runtime crashed. Check that the file is whole and that indices are in range"

    def log(self) -> str:
        """Return the first lines that the child has printed during the last call."""
        self._log.seek(0)
        lines = [line.strip() for line in self._log.read().decode(errors="replace").splitlines()]
        return " | ".join([line for line in lines if line and "cpuinfo" not in line][:_LOG_LINES])


def _end(parent: int, child: int, pipe: Connection, log: IO[bytes]) -> None:
    pipe.close()
    log.close()
    if os.getpid() == parent:  # a process that was forked later has a copy of this finalizer
        with contextlib.suppress(ProcessLookupError, ChildProcessError):
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


def _serve(load: Callable[[], Any], pipe: Connection, log: IO[bytes]) -> NoReturn:
    try:
        gc.freeze()  # the parent's garbage may own temporary folders, which are not the child's to remove
        faulthandler.disable()
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the parent handles it
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        loaded = None
        while True:
            method, arguments = pickle.loads(pipe.recv_bytes())
            try:
                if loaded is None:
                    loaded = load()
                answer = pickle.dumps((None, getattr(loaded, method)(*arguments)))
            except Exception as error:
                kind = SimulatorError if isinstance(error, SimulatorError) else QuantizationError
                answer = pickle.dumps((kind, first_line(error)))
            pipe.send_bytes(answer)
    finally:
        os._exit(1)
