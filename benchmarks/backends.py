"""XNNPACK and Ascend, scored on the outputs of the lowered program."""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

import opquant
from benchmarks.accuracy import outputs_of, show
from benchmarks.quantizers import convert, spending
from benchmarks.tasks import TASKS, Task

XNNPACK = {"resnet18": "8a8w", "minilm": "8a8w_dynamic", "smollm2": "8a4w_dynamic"}
ROUNDS = 25


def _baseline(task: Task, scheme: str) -> nn.Module:
    """`XNNPACKQuantizer` has no groups, so its 4-bit weights are per channel."""
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer

    limits = {"weight_qmin": -8, "weight_qmax": 7} if "4w" in scheme else {}
    dynamic = scheme.endswith("dynamic")
    config = xnnpack_quantizer.get_symmetric_quantization_config(is_per_channel=True, is_dynamic=dynamic, **limits)
    calibration = task.calibration[:1] if dynamic else task.calibration
    return convert(task.model, calibration, xnnpack_quantizer.XNNPACKQuantizer().set_global(config))


def milliseconds(runs: dict[str, Callable[..., object]], task: Task, rounds: int) -> dict[str, float]:
    """Median CPU time. The programs take turns, so that they meet the same load."""
    times: dict[str, list[float]] = {label: [] for label in runs}
    with torch.no_grad():
        for _ in range(rounds):
            for label, run in runs.items():
                started = time.process_time()
                run(*task.evaluation[0])
                times[label].append(1000 * (time.process_time() - started))
    return {label: statistics.median(each) for label, each in times.items()}


def _quantized(task: Task, **settings: object) -> nn.Module:
    started = time.perf_counter()
    result = opquant.quantize(task.model, task.calibration, progress=False, **settings)
    print(*result.report.steps, sep="\n")
    show("", spending(result.module, task.evaluation[0]) | {"seconds": time.perf_counter() - started})
    return result.module


def xnnpack(name: str, task: Task, effort: str) -> None:
    from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool

    _unsafe_reset_threadpool(torch.get_num_threads())
    reference, scheme, runs = outputs_of(task.model, task), XNNPACK[name], {}
    for label, make in (
        ("opquant", lambda: _quantized(task, target="xnnpack", scheme=scheme, effort=effort)),
        ("XNNPACKQuantizer", lambda: _baseline(task, scheme)),
        ("float", lambda: task.model),
    ):
        program = opquant.lower(make(), task.evaluation[0], target="xnnpack")
        scores = task.score(reference if label == "float" else outputs_of(program.run, task), reference)
        show(f"{name} {scheme} {label}", scores | {"MB": len(program.buffer) / 1e6, "CPU ops": len(program.fallbacks)})
        runs[label] = program.run
    show("milliseconds", milliseconds(runs, task, ROUNDS))


def ascend(name: str, task: Task, scheme: str, effort: str) -> None:
    head = {"model.lm_head": None} if hasattr(getattr(task.model, "model", None), "lm_head") else {}
    converted = _quantized(task, target="ascend:910B", scheme=scheme, effort=effort, overrides=head)
    program = opquant.lower(converted, task.evaluation[0], target="ascend:910B")
    scores = task.score(outputs_of(program.run, task), outputs_of(task.model, task))
    show(f"{name} {scheme} {effort}", scores | {"fallbacks": len(program.fallbacks)})
    show("milliseconds", milliseconds({"lowered": program.run, "float": task.model}, task, 5))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds photos/ and text/")
    parser.add_argument("backend", choices=["xnnpack", "ascend"])
    parser.add_argument("model", choices=XNNPACK)
    parser.add_argument("--scheme", default="8a8w", help="for Ascend")
    parser.add_argument("--effort", default="default")
    args = parser.parse_args()
    task = TASKS[args.model](args.data)
    if args.backend == "xnnpack":
        xnnpack(args.model, task, args.effort)
    else:
        ascend(args.model, task, args.scheme, args.effort)


if __name__ == "__main__":
    main()
