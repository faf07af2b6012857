"""Accuracy of both quantizers on pretrained models, and what their graphs do on the simulator."""

import argparse
import itertools
import resource
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import opquant
from benchmarks.quantizers import QUANTIZERS, TARGET, convert, spending, with_weights_dequantized
from benchmarks.tasks import TASKS, Batch, Task
from opquant.analysis.metrics import sqnr

TUNED = "quantize"


@torch.no_grad()
def outputs_of(model: Callable[..., Tensor], task: Task) -> Tensor:
    return torch.cat([task.keep(model(*batch), batch) for batch in task.evaluation])


@torch.no_grad()
def on_simulator(model: nn.Module, converted: nn.Module, samples: list[Batch]) -> dict[str, float]:
    program = opquant.lower(converted, samples[0], target=TARGET)
    reference, graph, simulated = (
        torch.cat([each.flatten() for batch in samples for each in tree_leaves(run(*batch))])
        for run in (model, converted, program.run)
    )
    return {
        "delegates": program.delegates,
        "CPU ops": len(program.fallbacks),
        "graph dB": sqnr(reference, graph),
        "simulator dB": sqnr(reference, simulated),
    }


def show(label: str, figures: dict[str, float]) -> None:
    print(f"{label:<36}", "  ".join(f"{name} {figure:.5g}" for name, figure in figures.items()), flush=True)


def _tuned(task: Task, scheme: str, args: argparse.Namespace) -> opquant.Result:
    # Rolled copies stand for more data: they cost the same, and no two are alike.
    data = (tuple(x.roll(turn, -1) for x in batch) for turn in range(args.data_times) for batch in task.calibration)
    started = time.process_time()
    settings = {"promote": args.promote, "effort": args.effort, "seed": args.seed, "progress": False}
    result = opquant.quantize(task.model, data, target=TARGET, scheme=scheme, **settings)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(*str(result.report).splitlines()[:2], result.report.evidence, sep="\n")
    print(result.report.objective, *result.report.steps, sep="\n")
    show("", {"seconds": time.process_time() - started, "peak GB so far": peak, "threads": torch.get_num_threads()})
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds photos/ and text/")
    parser.add_argument("--models", nargs="+", choices=TASKS, default=["resnet18"])
    parser.add_argument("--schemes", nargs="+", default=["8a8w"])
    parser.add_argument("--quantizers", nargs="+", choices=[TUNED, *QUANTIZERS], default=[TUNED, *QUANTIZERS])
    parser.add_argument("--promote", type=float, default=0.0)
    parser.add_argument("--effort", default="default")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--data-times", type=int, default=1, metavar="N", help="give quantize N times the data")
    parser.add_argument("--simulate", type=int, default=4, metavar="N", help="samples to simulate (default 4)")
    parser.add_argument("--judge", action="store_true", help="also give the verdict on the program")
    parser.add_argument("--no-score", action="store_true", help="only lower and simulate")
    args = parser.parse_args()
    if not all((args.data / part).is_dir() for part in ("photos", "text")):
        parser.error(f"{args.data} must hold the folders photos and text; see docs/benchmarks.md")

    for name in args.models:
        task = TASKS[name](args.data)
        if not args.no_score:
            reference = outputs_of(task.model, task)
            show(f"{name} float", task.score(reference, reference))
        for scheme, label in itertools.product(args.schemes, args.quantizers):
            if label == TUNED:
                converted = (result := _tuned(task, scheme, args)).module
            else:
                converted = convert(task.model, task.calibration, QUANTIZERS[label](scheme))
            scores = (
                {} if args.no_score else task.score(outputs_of(with_weights_dequantized(converted), task), reference)
            )
            show(f"{name} {scheme} {label}", scores | spending(converted, task.evaluation[0]))
            if args.judge and label == TUNED:
                report = result.lower().report
                print(*str(report).splitlines()[:2], report.evidence, sep="\n", flush=True)
            if args.simulate:
                show("", on_simulator(task.model, converted, task.evaluation[: args.simulate]))


if __name__ == "__main__":
    main()
