"""Running jobs in processes of their own, because the compiler can crash or hang."""

import atexit
import gc
import multiprocessing
import os
import signal
import warnings
from collections.abc import Callable, Hashable, Iterator, MutableSequence
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import torch
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

from opquant import api
from opquant.core.errors import QuantizationError, first_line
from opquant.core.inputs import Inputs
from opquant.targets import Target, get_target

Job = TypeVar("Job", bound=Hashable)


class Crash(Exception):
    """A job raised, or its process died."""


def warm_up(target: str | Target) -> None:
    """Quantize and compile a tiny model, so that forked processes inherit the toolchain's imports and caches."""
    target = get_target(target)
    model, example = nn.Sequential(nn.Linear(2, 2), nn.SiLU()).eval(), (torch.ones(1, 2),)
    with warnings.catch_warnings(action="ignore"):
        # `quantize` would run autograd, whose threads do not survive a fork.
        prepared = api.prepare(model, example, target=target, scheme=target.schemes[0].name)
        prepared(*example)
        converted = convert_pt2e(prepared)
        if target.lowering is not None:
            program = target.lowering.compile(converted, Inputs.of(example), {})
            if target.name.startswith("htp:"):  # another runtime may start threads, which would not survive the fork
                program.run(*example)
    gc.freeze()  # or each child's collector would copy the whole heap
    atexit.register(gc.unfreeze)


def isolated(
    function: Callable[[Job], Any], queue: MutableSequence[Job], workers: int, seconds: int = 180
) -> Iterator[tuple[Job, Any]]:
    """Yield each job with its result, or with a `Crash`. The caller may add to `queue` meanwhile."""
    if not hasattr(os, "fork"):
        raise QuantizationError(
            "The sweep and the conformance check fork a process for each model, and this system cannot fork. "
            "Run them on Linux, for example in WSL."
        )
    context = multiprocessing.get_context("fork")
    running: dict[Any, tuple[Job, Any]] = {}
    try:
        while queue or running:
            while queue and len(running) < workers:
                job = queue.pop(0)
                receiver, sender = context.Pipe(duplex=False)
                process = context.Process(target=_work, args=(function, job, sender, seconds))
                process.start()
                sender.close()
                running[receiver] = (job, process)
            for ready in wait(list(running)):
                assert isinstance(ready, Connection)
                job, process = running.pop(ready)
                try:
                    result = ready.recv()
                    process.join()
                except EOFError:
                    process.join()
                    result = Crash(f"the process ended with status {process.exitcode}")
                ready.close()
                yield job, result
    finally:
        for _, process in running.values():
            process.kill()


def _work(function: Callable[[Job], Any], job: Job, sender: Connection, seconds: int) -> None:
    signal.alarm(seconds)
    gc.disable()  # the process is short-lived, and tracing makes so many objects that collecting them is slow
    torch.set_num_threads(1)  # a thread pool does not survive a fork
    try:
        result = function(job)
    except Exception as error:
        result = Crash(f"{type(error).__name__}: {first_line(error)}")
    sender.send(result)
    os._exit(0)  # the toolchain's own clean-up is slow and noisy
