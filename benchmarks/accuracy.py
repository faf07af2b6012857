"""Accuracy of both quantizers on pretrained models, and what their graphs do on the simulator."""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn

import opquant
from benchmarks.quantizers import QUANTIZERS, TARGET, convert, spending, with_weights_dequantized
from benchmarks.tasks import TASKS, Batch, Task
from opquant.core.metrics import sqnr


@torch.no_grad()
def _outputs(model: nn.Module, task: Task) -> Tensor:
    return torch.cat([task.keep(model(*batch), batch) for batch in task.evaluation])


@torch.no_grad()
def on_simulator(model: nn.Module, converted: nn.Module, samples: list[Batch]) -> dict[str, float]:
    program = opquant.lower(converted, samples[0], target=TARGET)
    reference, graph, simulated = (
        torch.cat([run(*batch) for batch in samples]) for run in (model, converted, program.run)
    )
    return {
        "delegates": program.delegates,
        "CPU ops": len(program.fallbacks),
        "graph dB": sqnr(reference, graph),
        "simulator dB": sqnr(reference, simulated),
    }


def show(label: str, figures: dict[str, float]) -> None:
    print(f"{label:<36}", "  ".join(f"{name} {figure:.5g}" for name, figure in figures.items()), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds photos/ and text/")
    parser.add_argument("--models", nargs="+", choices=TASKS, default=["resnet18"])
    parser.add_argument("--schemes", nargs="+", default=["8a8w"])
    parser.add_argument("--quantizers", nargs="+", choices=QUANTIZERS, default=list(QUANTIZERS))
    parser.add_argument("--simulate", type=int, default=4, metavar="N", help="samples to simulate (default 4)")
    parser.add_argument("--no-score", action="store_true", help="only lower and simulate")
    args = parser.parse_args()
    if not all((args.data / part).is_dir() for part in ("photos", "text")):
        parser.error(f"{args.data} must hold the folders photos and text; see docs/benchmarks.md")

    for name in args.models:
        task = TASKS[name](args.data)
        if not args.no_score:
            reference = _outputs(task.model, task)
            show(f"{name} float", task.score(reference, reference))
        for scheme in args.schemes:
            for label in args.quantizers:
                converted = convert(task.model, task.calibration, QUANTIZERS[label](scheme))
                scores = (
                    {} if args.no_score else task.score(_outputs(with_weights_dequantized(converted), task), reference)
                )
                show(f"{name} {scheme} {label}", scores | spending(converted))
                if args.simulate:
                    show("", on_simulator(task.model, converted, task.evaluation[: args.simulate]))


if __name__ == "__main__":
    main()
