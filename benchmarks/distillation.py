"""What `opquant.distill` adds to `opquant.quantize`. Each model is quantized once, and trained with several seeds."""

import argparse
import time
from pathlib import Path

import torch
from torch import Tensor, nn
from torchvision.transforms import v2

import opquant
from benchmarks.accuracy import show
from benchmarks.quantizers import TARGET, with_weights_dequantized
from benchmarks.tasks import TASKS, Batch, Task, training_sentences
from opquant.analysis.metrics import sqnr

SCHEMES = {"mobilenetv3": "8a8w", "distilbert": "8a4w"}
EXAMPLES, SENTENCES_PER_BATCH = 400, 8


def trimmed(sentences: list[Batch]) -> tuple[list[Batch], Tensor]:
    """Batches of similar lengths with no needless padding, which halves the work, and each sentence's place in them."""
    ids, mask = (torch.cat(column) for column in zip(*sentences, strict=True))
    order = mask.sum(1).argsort(stable=True)
    parts = [(rows, int(mask[rows].sum(1).max())) for rows in order.split(SENTENCES_PER_BATCH)]
    return [(ids[rows, :length], mask[rows, :length]) for rows, length in parts], order.argsort()


def crops(photos: list[Batch]) -> list[Batch]:
    """All other photos are for evaluation, so those for calibration are cropped and mirrored at random."""
    torch.manual_seed(0)
    augment = v2.Compose([v2.RandomResizedCrop(224, scale=(0.4, 1)), v2.RandomHorizontalFlip()])
    return [(augment(photos[index % len(photos)][0]).contiguous(),) for index in range(EXAMPLES)]


def batches_of(name: str, task: Task, data: Path) -> tuple[list[Batch], list[Batch], list[Batch], Tensor]:
    """Those to calibrate, train and evaluate on, and the place of each evaluation sample."""
    if name == "mobilenetv3":
        return task.calibration, crops(task.calibration), task.evaluation, torch.arange(len(task.evaluation))
    calibration, training = (trimmed(each)[0] for each in (task.calibration, training_sentences(data, EXAMPLES)))
    return calibration, training, *trimmed(task.evaluation)


@torch.no_grad()
def outputs_of(model: nn.Module, batches: list[Batch], places: Tensor) -> Tensor:
    return torch.cat([model(*batch) for batch in batches])[places]


def compare(name: str, args: argparse.Namespace) -> None:
    task, folder = TASKS[name](args.data), args.saved / f"{name}-{SCHEMES[name]}"
    calibration, training, *evaluation = batches_of(name, task, args.data)
    reference = outputs_of(task.model, *evaluation)
    show(f"{name} float", task.score(reference, reference))

    def score(label: str, result: opquant.Result, **more: float) -> None:
        outputs = outputs_of(with_weights_dequantized(result.module), *evaluation)
        show(f"{name} {label}", task.score(outputs, reference) | {"dB": sqnr(reference, outputs)} | more)

    settings = {"device": args.device, "progress": False}
    if not folder.exists():
        opquant.quantize(task.model, calibration, target=TARGET, scheme=SCHEMES[name], **settings).save(folder)
    start = opquant.load(folder)
    score(SCHEMES[name], start)
    for seed in args.seeds:
        started = time.process_time()
        result = opquant.distill(start, training, updates=args.updates, seed=seed, **settings)
        score(f"distilled, seed {seed}", result, **{"CPU seconds": time.process_time() - started})
        print(result.report.steps[-1], flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds photos/ and text/")
    parser.add_argument("saved", type=Path, help="a folder for the quantized models, which later runs load")
    parser.add_argument("--models", nargs="+", choices=SCHEMES, default=list(SCHEMES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--updates", type=int, help="by default, as many as distill chooses")
    parser.add_argument("--device", help="where to quantize and train")
    args = parser.parse_args()
    if not all((args.data / part).is_dir() for part in ("photos", "text")):
        parser.error(f"{args.data} must hold the folders photos and text; see docs/benchmarks.md")
    for name in args.models:
        compare(name, args)


if __name__ == "__main__":
    main()
