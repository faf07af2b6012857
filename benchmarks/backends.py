"""Ascend, scored on the outputs of the lowered program."""

import argparse
import functools
import time
from pathlib import Path

import torch
from torch import nn

import opquant
from benchmarks.accuracy import outputs_of, show
from benchmarks.quantizers import spending
from benchmarks.tasks import TASKS, Task
from opquant.runtimes import in_turns


def _quantized(task: Task, **settings: object) -> nn.Module:
    started = time.perf_counter()
    result = opquant.quantize(task.model, task.calibration, progress=False, **settings)
    print(*result.report.steps, sep="\n")
    show("", spending(result.module, task.evaluation[0]) | {"seconds": time.perf_counter() - started})
    return result.module


def ascend(name: str, task: Task, scheme: str, effort: str) -> None:
    head = {"model.lm_head": None} if hasattr(getattr(task.model, "model", None), "lm_head") else {}
    converted = _quantized(task, target="ascend:910B", scheme=scheme, effort=effort, overrides=head)
    program = opquant.lower(converted, task.evaluation[0], target="ascend:910B")
    scores = task.score(outputs_of(program.run, task), outputs_of(task.model, task))
    show(f"{name} {scheme} {effort}", scores | {"fallbacks": len(program.fallbacks)})
    with torch.no_grad():
        lowered, in_float = in_turns([functools.partial(run, *task.evaluation[0]) for run in (program.run, task.model)])
    show("milliseconds", {"lowered": lowered, "float": in_float})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds photos/ and text/")
    parser.add_argument("backend", choices=["ascend"])
    parser.add_argument("model", choices=TASKS)
    parser.add_argument("--scheme", default="8a8w")
    parser.add_argument("--effort", default="default")
    args = parser.parse_args()
    task = TASKS[args.model](args.data)
    ascend(args.model, task, args.scheme, args.effort)


if __name__ == "__main__":
    main()
