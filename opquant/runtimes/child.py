"""Calling a function in a child process, for a runtime that answers a bad program by aborting."""

import contextlib
import faulthandler
import os
import pickle
import signal
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import IO, Any, NoReturn, TypeVar

import torch

from opquant.core.errors import QuantizationError, SimulatorError, first_line

Value = TypeVar("Value")

_SECONDS = 600  # far beyond one call of any model for a phone; it only ends a child that hangs
_LOG_LINES = 3  # the runtime names the cause first, and then each caller that gives up


def in_child(function: Callable[[], Value]) -> Value:
    """Call `function` in a forked process and return its result.

    Its side effects are lost. If it raises or crashes, the error's message holds what it printed.
    """
    if not hasattr(os, "fork"):
        raise SimulatorError("this system cannot fork, so a runtime that aborts would end the process")
    with tempfile.TemporaryFile() as answer, tempfile.TemporaryFile() as log:
        # `multiprocessing` would refuse inside a pool's worker, and a fresh interpreter takes seconds to import torch.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child = os.fork()
        if not child:
            _serve(function, answer, log)
        started = time.monotonic()
        try:
            status = _wait(child)
        except BaseException:  # an interrupt, or whatever one of the user's signal handlers raises
            with contextlib.suppress(ProcessLookupError):
                os.kill(child, signal.SIGKILL)
            _wait(child)
            raise
        answer.seek(0)
        log.seek(0)
        try:
            failure, value = pickle.load(answer)
        except (EOFError, pickle.UnpicklingError):  # the child ended before its answer was whole
            if status == -signal.SIGALRM or (status is None and time.monotonic() - started >= _SECONDS - 1):
                raise SimulatorError(f"the runtime did not finish within {_SECONDS} seconds") from None
            failure = "The runtime crashed" if status is None else f"The runtime crashed with status {status}"
        if failure:
            lines = log.read().decode(errors="replace").splitlines()
            said = " | ".join([line.strip() for line in lines if "cpuinfo" not in line][:_LOG_LINES])
            raise QuantizationError(f"{failure}. Its log: {said}" if said else failure)
        return value


def _wait(child: int) -> int | None:
    """Wait until the child process has ended, and return its exit status.

    The status is lost, and `None` is returned, if this process ignores SIGCHLD or has a handler that reaps children.
    """
    try:
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    except ChildProcessError:
        return None


def _serve(function: Callable[[], Any], answer: IO[bytes], log: IO[bytes]) -> NoReturn:
    try:
        faulthandler.disable()
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
        signal.alarm(_SECONDS)
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        try:
            outcome = ("", function())
        except Exception as error:
            outcome = (first_line(error), None)
        pickle.dump(outcome, answer)
        answer.flush()
        os._exit(0)
    finally:
        os._exit(1)
