"""Running a program in a child process, for a runtime that answers a bad program or bad input by aborting.

On Linux the child is forked. Elsewhere it is a new interpreter, which never imports the user's script.
"""

import abc
import contextlib
import faulthandler
import functools
import gc
import operator
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import warnings
import weakref
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import IO, Any, NoReturn, TypeVar

import cloudpickle
import torch

from opquant.core.errors import QuantizationError, SimulatorError, first_line
from opquant.core.turns import taking_turns

Value = TypeVar("Value")

_SECONDS = 3600  # the HTP simulator takes minutes for a large model; this limit only ends a child that hangs
_LOG_LINES = 3  # a runtime names the cause first, and then each caller that gives up
# The answers get a descriptor of their own before any import can print.
_START = f"import os; answers = os.dup(1); os.dup2(2, 1); import {__name__} as child; child.serve_pipes(answers)"

_is_spawned = False  # then this process is a child itself, and starts no other


def _can_fork() -> bool:
    """Tell whether children are forked. macOS has the call, but its own libraries crash in a forked process."""
    return sys.platform == "linux" and hasattr(os, "fork")


def in_child(function: Callable[[], Value]) -> Value:
    """Call `function` in another process and return its result.

    Its side effects do not reach this process. If it raises or crashes, the error's message holds what it printed.
    Without `fork`, `function` is pickled with what it refers to, and must import the kernels that it needs.
    """
    if _can_fork():
        return Worker(lambda: function, "The program").call("__call__")
    return function() if _is_spawned else _standing_worker().call("call", function)


@functools.cache
def _standing_worker() -> "Worker":
    """Return one worker for all calls of `in_child`, since a new interpreter takes seconds to import torch."""
    return Worker(lambda: operator, "The program")


class Worker:
    """An object that `load` builds in a child process, where it lives for as long as this `Worker` does.

    A program keeps its buffers and its packed weights there between calls. A call that fails may have written some
    buffers, so it ends the child, and the next call loads the object again. Without `fork`, `load` is pickled.
    """

    def __init__(self, load: Callable[[], Any], origin: str) -> None:
        self._load, self._origin = load, origin
        self._child: _Child | None = None

    @taking_turns()
    def call(self, method: str, *arguments: Any) -> Any:
        """Return what the object's `method` returns. The message of a failure quotes the runtime's log."""
        if self._child is None or self._child.parent != os.getpid():
            self._child = _Forked(self._load) if _can_fork() else _Spawned(self._load)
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


class _Child(abc.ABC):
    end: Callable[[], object]

    def __init__(self) -> None:
        self.parent = os.getpid()
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115  (`end` closes it)

    @abc.abstractmethod
    def _exchange(self, method: str, arguments: tuple[Any, ...]) -> bytes:
        """Send a request and return the pickled answer, or raise `TimeoutError`."""

    def ask(self, method: str, arguments: tuple[Any, ...]) -> tuple[type[QuantizationError] | None, Any]:
        """Return `None` and the result, or the type and the text of an error."""
        try:
            return pickle.loads(self._exchange(method, arguments))
        except TimeoutError:
            return SimulatorError, f"the runtime did not finish within {_SECONDS} seconds"
        except (EOFError, OSError, pickle.UnpicklingError):
            return QuantizationError, "the runtime crashed. Check that the file is whole and that indices are in range"

    def log(self) -> str:
        """Return the first lines that the child has printed during the last call."""
        self._log.seek(0)
        lines = [line.strip() for line in self._log.read().decode(errors="replace").splitlines()]
        return " | ".join([line for line in lines if line and "cpuinfo" not in line][:_LOG_LINES])


class _Forked(_Child):
    def __init__(self, load: Callable[[], Any]) -> None:
        super().__init__()
        self._pipe, child_end = Pipe()
        # `multiprocessing` would refuse inside a pool's worker.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child = os.fork()
        if not child:
            try:
                self._pipe.close()
                gc.freeze()  # the parent's garbage may own temporary folders, which are not the child's to remove
                for descriptor in (1, 2):
                    os.dup2(self._log.fileno(), descriptor)
                _serve(load, child_end.recv_bytes, child_end.send_bytes)
            finally:
                os._exit(1)
        child_end.close()
        self.end = weakref.finalize(self, _end_forked, self.parent, child, self._pipe, self._log)

    def _exchange(self, method: str, arguments: tuple[Any, ...]) -> bytes:
        # `Connection.send` would move tensors into shared memory, which containers have little of.
        self._pipe.send_bytes(pickle.dumps((method, arguments)))
        if not self._pipe.poll(_SECONDS):
            raise TimeoutError
        return self._pipe.recv_bytes()


def _end_forked(parent: int, child: int, pipe: Connection, log: IO[bytes]) -> None:
    pipe.close()
    log.close()
    if os.getpid() == parent:  # a process that was forked later has a copy of this finalizer
        with contextlib.suppress(ProcessLookupError, ChildProcessError):
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


class _Spawned(_Child):
    """A new interpreter. `multiprocessing` would run a user's script again in it, unless that has a guard."""

    def __init__(self, load: Callable[[], Any]) -> None:
        self._unsent = [_pickled(load)]
        super().__init__()
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-W", "ignore", "-c", _START],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment,
        )
        self.end = weakref.finalize(self, _end_spawned, self.parent, self._process, self._log)

    def _exchange(self, method: str, arguments: tuple[Any, ...]) -> bytes:
        assert self._process.stdin is not None and self._process.stdout is not None
        messages, self._unsent = [*self._unsent, _pickled((method, arguments))], []
        late = threading.Event()

        def stop() -> None:
            late.set()
            self._process.kill()

        timer = threading.Timer(_SECONDS, stop)  # Windows cannot wait on a pipe for a limited time
        timer.start()
        try:
            for message in messages:
                _send(self._process.stdin, message)
            return pickle.load(self._process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            if late.is_set():
                raise TimeoutError from None
            raise
        finally:
            timer.cancel()


def _end_spawned(parent: int, process: "subprocess.Popen[bytes]", log: IO[bytes]) -> None:
    if os.getpid() == parent:
        with contextlib.suppress(OSError), process:  # which closes the pipes, and waits
            process.kill()
    log.close()


def _pickled(thing: Any) -> bytes:
    try:
        return cloudpickle.dumps(thing)
    except Exception as error:  # an object's own `__reduce__` raises what it likes
        raise SimulatorError(
            f"This system runs a program in a new process, and the call cannot be sent there: {first_line(error)}. "
            "Pass `in_child` or `Worker` a function that holds the program's bytes, and loads them when it is called."
        ) from error


def _send(pipe: IO[bytes], message: bytes) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def serve_pipes(answers: int) -> NoReturn:
    """Be the new interpreter of a `Worker`, until the parent closes the standard input."""
    global _is_spawned
    _is_spawned = True
    try:
        load = functools.partial(pickle.loads, pickle.load(sys.stdin.buffer))
        with open(answers, "wb") as pipe:
            _serve(lambda: load()(), lambda: pickle.load(sys.stdin.buffer), functools.partial(_send, pipe))
    finally:
        os._exit(1)


def _serve(load: Callable[[], Any], receive: Callable[[], bytes], send: Callable[[bytes], None]) -> NoReturn:
    faulthandler.disable()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the parent handles it
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    loaded = functools.cache(load)
    while True:
        send(_answer(loaded, receive()))


def _answer(loaded: Callable[[], Any], request: bytes) -> bytes:
    try:
        method, arguments = pickle.loads(request)
        os.ftruncate(2, os.lseek(2, 0, os.SEEK_SET))  # the log is that of this call, without what imports have printed
        return pickle.dumps((None, getattr(loaded(), method)(*arguments)))
    except Exception as error:
        kind = SimulatorError if isinstance(error, SimulatorError) else QuantizationError
        return pickle.dumps((kind, first_line(error)))
