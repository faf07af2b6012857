"""Quantize DistilBERT to 8-bit activations and 4-bit weights, fine-tune from there, and check on the simulator."""

import argparse
import csv
import random
from pathlib import Path

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional
from tqdm.auto import tqdm

import opquant

MODEL, TARGET = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "htp:SM8650"
BATCH, CALIBRATION = 16, 128


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        return self.model(input_ids=ids, attention_mask=mask).logits


def read(path: Path) -> tuple[Tensor, Tensor, Tensor]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    random.Random(0).shuffle(rows)
    tokenizer, sentences = transformers.AutoTokenizer.from_pretrained(MODEL), [row["sentence"] for row in rows]
    tokens = tokenizer(sentences, padding="max_length", truncation=True, max_length=64, return_tensors="pt")
    return tokens["input_ids"], tokens["attention_mask"], torch.tensor([int(row["label"]) for row in rows])


def batches(tensors: tuple[Tensor, ...], size: int) -> list[tuple[Tensor, ...]]:
    return list(zip(*(tensor.split(size) for tensor in tensors), strict=True))


@torch.no_grad()
def top1(model: nn.Module, data: tuple[Tensor, ...]) -> float:
    right = sum(int((model(ids, mask).argmax(1) == labels).sum()) for ids, mask, labels in batches(data, 32))
    return 100 * right / len(data[0])


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("train", type=Path, help="SST-2's training sentences: a TSV with the columns sentence and label")
parser.add_argument("dev", type=Path, help="its dev sentences")
parser.add_argument("--steps", type=int, default=48)
args = parser.parse_args()

torch.manual_seed(0)
model, train, dev = Classifier().eval(), read(args.train), read(args.dev)
print(f"Float: {top1(model, dev):.1f}", flush=True)

calibration = batches(tuple(tensor[:CALIBRATION] for tensor in train[:2]), 2)
result = opquant.quantize(model, calibration, target=TARGET, scheme="8a4w")
print(f"Before training: {top1(result.module, dev):.1f}", flush=True)

prepared = opquant.prepare(result, calibration[0], target=TARGET, qat=True, learn_scales=True)
optimizer = torch.optim.AdamW(opquant.parameter_groups(prepared, scale_lr=1e-3), 2e-5, weight_decay=0.01)
schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, args.steps)
for ids, mask, labels in tqdm(batches(train, BATCH)[-args.steps :], "Training"):
    with torch.no_grad():
        teacher = model(ids, mask)
    logits = prepared(ids, mask)
    optimizer.zero_grad()
    (functional.cross_entropy(logits, labels) + functional.mse_loss(logits, teacher)).backward()
    optimizer.step()
    schedule.step()
trained = opquant.convert(prepared, batches(dev[:2], BATCH), reference=model)
print(f"After training: {top1(trained.module, dev):.1f}", trained.report, sep="\n", flush=True)

samples = batches(dev[:2], 1)[:8]
print(trained.lower(samples[0], batches=samples).report)
