"""Calling a function in a child process, for a runtime that answers a bad program by aborting."""

import faulthandler
import os
import pickle
import signal
import tempfile
import warnings
from collections.abc import Callable
from typing import IO, Any, NoReturn, TypeVar

import torch

from opquant.core.errors import QuantizationError, SimulatorError, first_line

Value = TypeVar("Value")

_SECONDS = 600  # far beyond one call of any model for a phone; it only ends a child that hangs
_LOG_LINES = 3  # the runtime names the cause first, and then each caller that gives up


def in_child(function: Callable[[], Value]) -> Value:
    """What `function` returns. Whatever else it does is lost, and a failure's message holds what it printed."""
    if not hasattr(os, "fork"):
        raise SimulatorError("this system cannot fork, so a runtime that aborts would end the process")
    with tempfile.TemporaryFile() as answer, tempfile.TemporaryFile() as log:
        # `multiprocessing` would refuse inside a pool's worker, and a fresh interpreter takes seconds to import torch.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child = os.fork()
        if not child:
            _serve(function, answer, log)
        try:
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        except KeyboardInterrupt:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
            raise
        answer.seek(0)
        log.seek(0)
        if status == -signal.SIGALRM:
            raise SimulatorError(f"the runtime did not finish within {_SECONDS} seconds")
        failure, value = (f"The runtime crashed with status {status}", None) if status else pickle.load(answer)
        if failure:
            lines = log.read().decode(errors="replace").splitlines()
            said = " | ".join([line.strip() for line in lines if "cpuinfo" not in line][:_LOG_LINES])
            raise QuantizationError(f"{failure}. Its log: {said}" if said else failure)
        return value  # type: ignore[return-value]


def _serve(function: Callable[[], Any], answer: IO[bytes], log: IO[bytes]) -> NoReturn:
    try:
        faulthandler.disable()
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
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
