"""CPU time of stock prepare, calibration and convert, and of a training step, for both quantizers in one process."""

import argparse
import contextlib
import gc
import statistics
import time
import tracemalloc
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor, nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e
from torchao.quantization.pt2e.quantizer import Quantizer

import opquant
from benchmarks.accuracy import show
from benchmarks.quantizers import QUANTIZERS, TARGET
from benchmarks.tasks import TASKS, Batch
from opquant.observers.observer import Observer
from opquant.targets.htp import toolchain
from opquant.training.control import Control

BATCHES = 16
# All of opquant's code that stock prepare and convert call.
OWN = (
    (opquant.OpQuantizer, "transform_for_annotation"),
    (opquant.OpQuantizer, "annotate"),
    (Observer, "convert"),
    (Control, "convert"),
)


@contextlib.contextmanager
def timed(seconds: Counter[str], name: str) -> Iterator[None]:
    started = time.process_time()
    yield
    seconds[name] += time.process_time() - started


def stock(model: nn.Module, batches: list[Batch], quantizer: Quantizer, qat: bool) -> Counter[str]:
    graph, seconds = torch.export.export(model, batches[0]).module(), Counter[str]()
    gc.collect()
    with contextlib.ExitStack() as stack:
        for kind, name in OWN:
            stack.enter_context(mock.patch.object(kind, name, timed(seconds, "own")(getattr(kind, name))))
        with toolchain.activated(), timed(seconds, "prepare"):
            prepared = (prepare_qat_pt2e if qat else prepare_pt2e)(graph, quantizer)
        with torch.no_grad(), timed(seconds, "calibrate"):
            for batch in batches:
                prepared(*batch)
        with timed(seconds, "convert"):
            convert_pt2e(prepared)
    return seconds


def compare(label: str, model: nn.Module, batches: list[Batch], scheme: str, qat: bool = False) -> None:
    ours, theirs = (stock(model, batches, make(scheme, qat), qat) for make in QUANTIZERS.values())
    short = [each["prepare"] + each["convert"] for each in (ours, theirs)]
    show(f"{label} opquant", ours)
    show(f"{label} QnnQuantizer", theirs)
    with_data = (short[1] + theirs["calibrate"]) / (short[0] + ours["calibrate"])
    ratios = {"times faster": short[1] / short[0], "with calibration": with_data}
    show("", ratios | {"torchao's floor in seconds": short[0] - ours["own"]})


def step_seconds(model: nn.Module, images: Tensor) -> float:
    optimizer, times = torch.optim.SGD(model.parameters(), 1e-5), []
    for _ in range(4):
        started = time.process_time()
        optimizer.zero_grad()
        model(images).square().mean().backward()
        optimizer.step()
        times.append(time.process_time() - started)
    return statistics.median(times[1:])


def training(model: nn.Module, batches: list[Batch]) -> None:
    images = torch.cat([image for (image,) in batches])
    steps = {}
    for label, make in QUANTIZERS.items():
        quantizer, graph = make("8a8w", True), torch.export.export(model, (images,)).module()
        with toolchain.activated():
            prepared = prepare_qat_pt2e(graph, quantizer)
        steps[label] = step_seconds(prepared, images)
    show("one step at batch 16, seconds", steps | {"float": step_seconds(model, images)})


def depth() -> None:
    for blocks in (30, 300):
        layers = [layer for _ in range(blocks) for layer in (nn.Linear(16, 16), nn.LayerNorm(16), nn.SiLU())]
        model, batches = nn.Sequential(*layers).eval(), [(torch.randn(4, 16),)]
        seconds = stock(model, batches, opquant.OpQuantizer(TARGET), qat=False)
        graph, quantizer = torch.export.export(model, batches[0]).module(), opquant.OpQuantizer(TARGET)
        tracemalloc.start()
        annotated = quantizer.annotate(quantizer.transform_for_annotation(graph))
        peak = tracemalloc.get_traced_memory()[1] / 2**20
        tracemalloc.stop()
        others = seconds["prepare"] + seconds["convert"] - seconds["own"]
        show(
            f"{len(annotated.graph.nodes)} nodes", {"own seconds": seconds["own"], "torchao's": others, "own MB": peak}
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds photos/ and text/")
    works = ["minilm", "smollm2", "qat", "step", "depth"]
    parser.add_argument("--work", nargs="+", choices=works, default=works)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    for make in QUANTIZERS.values():  # imports and caches
        stock(nn.Sequential(nn.Linear(2, 2), nn.SiLU()), [(torch.ones(1, 2),)], make("16a8w", False), qat=False)

    for work in args.work:
        if work == "depth":
            depth()
            continue
        task = TASKS.get(work, TASKS["resnet18"])(args.data)
        if work == "step":
            training(task.model.train(), task.calibration[:BATCHES])
        elif work == "qat":
            compare("resnet18 QAT", task.model.train(), task.calibration[:BATCHES], "8a8w", qat=True)
        else:
            compare(work, task.model, task.calibration[:BATCHES], "16a8w")


if __name__ == "__main__":
    main()
