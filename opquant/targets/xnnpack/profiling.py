"""Timing a `.pte` file on ExecuTorch's runtime, which records each kernel and each of XNNPACK's operators."""

import collections
import contextlib
import re
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from opquant.backend import edge, in_child
from opquant.runtimes import Fallback, OpTime, Profile, cpu_name, in_turns
from opquant.targets.xnnpack.kernels import register_for

DELEGATE, OPTIMIZED, PORTABLE = "XNNPACK", "optimized", "portable"  # the values of `OpTime.kernel`

_TRACED_CALLS = 7  # the first is left out, since it allocates
_KERNEL_EVENT = "native_call_"
# ExecuTorch's library of optimized kernels has these. An app that does not link it runs them on portable ones.
_OPTIMIZED_OPS = """
    _fft_c2r _fft_r2c _log_softmax add bmm div elu exp gelu grid_sampler_2d le linear mm mul native_layer_norm sub sum
    where embedding_byte embedding_4bit custom_sdpa custom_quantized_sdpa update_cache
"""


def timed_call(buffer: bytes, method: str, inputs: Sequence[Any]) -> Callable[[], object]:
    """Return a function that runs a method of the file once, and limits its process's runtime to one thread.

    The calls go on from each other's state. If one fails, as when a cache is full, the file is loaded anew.
    """
    program: Any = None

    def call() -> object:
        nonlocal program
        program = program or _on_one_thread(buffer, traced=False)
        try:
            return program.load_method(method).execute(inputs, clone_outputs=False)
        except RuntimeError:
            program = _on_one_thread(buffer, traced=False)
            return program.load_method(method).execute(inputs, clone_outputs=False)

    return call


def profile(buffer: bytes, method: str, inputs: Sequence[Any], fallbacks: Sequence[Fallback] = ()) -> Profile:
    """Time a method of the file on flat `inputs`, in a child process. The `fallbacks` name the kernels' modules."""

    def measure() -> tuple[float, list[list[tuple[str, float]]]]:
        (whole,) = in_turns([timed_call(buffer, method, inputs)])
        return whole, _traced(buffer, method, inputs)

    whole, calls = in_child(measure)
    # A call in which the process had to wait makes only some ops long, so each op takes its own median.
    medians = [(times[0][0], statistics.median(time for _, time in times)) for times in zip(*calls, strict=False)]
    return Profile(whole, tuple(_op_times(medians, fallbacks)), cpu_name())


def _on_one_thread(buffer: bytes, traced: bool) -> Any:
    runtime = edge.runtime()
    register_for(buffer)
    from executorch.extension.pybindings import portable_lib

    if portable_lib._threadpool_get_thread_count() != 1:
        portable_lib._unsafe_reset_threadpool(1)  # ExecuTorch has no public way to set the threads
    return runtime.load_program(buffer, enable_etdump=traced)


def _traced(buffer: bytes, method: str, inputs: Sequence[Any]) -> list[list[tuple[str, float]]]:
    """Return the name and the milliseconds of each innermost event, for several calls."""
    from executorch.devtools.etdump.serialize import deserialize_from_etdump_flatcc

    program, finished = _on_one_thread(buffer, traced=True), 0
    with contextlib.suppress(RuntimeError):  # its state may not last for so many calls
        while finished < _TRACED_CALLS:
            program.load_method(method).execute(inputs)
            finished += 1
    with tempfile.TemporaryDirectory() as folder:
        program.write_etdump_result_to_file(str(path := Path(folder, "etdump")), None)
        blocks = deserialize_from_etdump_flatcc(path.read_bytes()).run_data
    calls = [[event.profile_event for event in block.events] for block in blocks if block.name == "Execute"]
    return [list(_innermost([event for event in events if event])) for events in calls[1:finished] or calls[:1]]


def _innermost(events: Sequence[Any]) -> Iterator[tuple[str, float]]:
    """Yield the kernels and XNNPACK's operators. What a delegate takes beyond its operators is its "call"."""
    inside = 0.0
    for event in events:  # in the order in which they end
        milliseconds = (event.end_time - event.start_time) / 1e6
        if event.delegate_debug_id_str:
            inside += milliseconds
            # The runtime has no name for a function that it computes as a table.
            yield re.sub(r" #\d+$", "", event.delegate_debug_id_str).replace("Invalid Unary Op", "Table"), milliseconds
        elif event.name == "DELEGATE_CALL":
            yield "call", max(milliseconds - inside, 0.0)
            inside = 0.0
        elif event.name.startswith(_KERNEL_EVENT):
            yield event.name, milliseconds


def _op_times(medians: Sequence[tuple[str, float]], fallbacks: Sequence[Fallback]) -> Iterator[OpTime]:
    modules = collections.defaultdict[str, collections.deque[str]](collections.deque)
    for fallback in fallbacks:
        modules[fallback.op.split(".")[-2 if "." in fallback.op else 0]].append(fallback.module)
    for name, milliseconds in medians:
        if not name.startswith(_KERNEL_EVENT):
            yield OpTime(f"XNNPACK delegate: {name}", milliseconds, kernel=DELEGATE)
            continue
        op = name.removeprefix(_KERNEL_EVENT).partition(".")[0]
        module = modules[op].popleft() if modules[op] else ""
        yield OpTime(op, milliseconds, module, OPTIMIZED if op in _OPTIMIZED_OPS.split() else PORTABLE)
