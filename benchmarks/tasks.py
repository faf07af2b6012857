"""The pretrained models, their calibration and evaluation inputs, and how each is scored."""

import csv
import functools
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import timm
import torch
import transformers
from PIL import Image
from scipy.stats import spearmanr
from torch import Tensor, nn
from torchvision.ops import box_convert, box_iou
from torchvision.transforms import v2

from benchmarks import speech

Batch = tuple[Tensor, ...]
Figures = dict[str, float]

CALIBRATION = 128
SENTENCE_LENGTH = 64
WINDOWS, WINDOW_LENGTH = 32, 128
PAIRS = 400
SURE_DETECTION = 0.7
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
IMAGENET_MEAN, IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Task:
    """`keep` reduces one output to what `score` needs; `score` gets those of a model and of the float model."""

    model: nn.Module
    calibration: list[Batch]
    evaluation: list[Batch]
    score: Callable[[Tensor, Tensor], Figures]
    keep: Callable[[Tensor, Batch], Tensor] = lambda output, batch: output


class Text(nn.Module):
    """A `transformers` model that takes ids and a mask and returns its first output, perhaps pooled."""

    def __init__(self, model: nn.Module, pooled: bool = False, **settings: Any) -> None:
        super().__init__()
        self.model, self.pooled, self.settings = model, pooled, settings

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        output = self.model(input_ids=ids, attention_mask=mask, **self.settings)[0]
        return mean_pooled(output, mask) if self.pooled else output


class Vision(nn.Module):
    """A `transformers` model that takes pixels and returns what `pick` takes of its outputs."""

    def __init__(self, model: nn.Module, pick: Callable[[Any], Any]) -> None:
        super().__init__()
        self.model, self.pick = model, pick

    def forward(self, pixels: Tensor) -> Any:
        return self.pick(self.model(pixel_values=pixels))


def with_int32(task: Task) -> Task:
    """Return the task with its integer inputs in 32 bits, which are all that LiteRT's converter takes."""
    calibration, evaluation = (
        [tuple(x if x.is_floating_point() else x.int() for x in batch) for batch in batches]
        for batches in (task.calibration, task.evaluation)
    )
    return replace(task, calibration=calibration, evaluation=evaluation)


def mean_pooled(tokens: Tensor, mask: Tensor) -> Tensor:
    weights = mask.unsqueeze(-1).float()
    return (tokens * weights).sum(1) / weights.sum(1).clamp(min=1e-9)


def shuffled(items: Sequence[Any]) -> list[Any]:
    items = list(items)
    random.Random(0).shuffle(items)
    return items


def rows(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))


def _classification(labels: list[int]) -> Callable[[Tensor, Tensor], Figures]:
    def score(logits: Tensor, reference: Tensor) -> Figures:
        answers = logits.argmax(-1)
        return {
            "top-1": 100 * float((answers == torch.tensor(labels)).float().mean()),
            "agreement": 100 * float((answers == reference.argmax(-1)).float().mean()),
        }

    return score


def encoded(name: str, sentences: list[str] | list[tuple[str, str]]) -> list[Batch]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(
        sentences, padding="max_length", truncation=True, max_length=SENTENCE_LENGTH, return_tensors="pt"
    )
    return list(zip(tokens["input_ids"].split(1), tokens["attention_mask"].split(1), strict=True))


def _photos(data: Path) -> list[Path]:
    return shuffled(sorted((data / "photos").glob("*.jpg")))


def _pixels(
    photos: list[Path],
    mean: Sequence[float] = IMAGENET_MEAN,
    deviation: Sequence[float] = IMAGENET_DEVIATION,
    size: int = 224,
) -> list[Batch]:
    cropped = [v2.ToImage(), v2.CenterCrop(224), v2.ToDtype(torch.float32, scale=True)]
    transform = v2.Compose([*cropped, v2.Resize(size), v2.Normalize(mean, deviation)])
    return [(transform(Image.open(photo).convert("RGB")).as_subclass(Tensor)[None].contiguous(),) for photo in photos]


def classifier(name: str, data: Path) -> Task:
    model, photos = timm.create_model(name, pretrained=True).eval(), _photos(data)
    batches = _pixels(photos, model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    labels = [int(photo.name.split("_")[0]) for photo in photos[CALIBRATION:]]
    return Task(model, batches[:CALIBRATION], batches[CALIBRATION:], _classification(labels))


def dinov2(data: Path) -> Task:
    def score(vectors: Tensor, reference: Tensor) -> Figures:
        return {"cosine": float(torch.cosine_similarity(vectors, reference).mean())}

    model = Vision(transformers.AutoModel.from_pretrained("facebook/dinov2-small"), lambda output: output.pooler_output)
    batches = _pixels(_photos(data)[:264], size=126)
    return Task(model.eval(), batches[:64], batches[64:], score)


def detr(data: Path) -> Task:
    """A detection is found again if the other model has one of its class, at half its score, that overlaps by half."""

    def found_again(rows: Tensor, others: Tensor) -> float:
        (scores, classes), other_scores = rows[..., 4:].softmax(-1)[..., :-1].max(-1), others[..., 4:].softmax(-1)
        overlaps = torch.stack(
            [
                box_iou(*(box_convert(x[:, :4], "cxcywh", "xyxy") for x in pair))
                for pair in zip(rows, others, strict=True)
            ]
        )
        alike = other_scores.mT.take_along_dim(classes[..., None], 1) > scores[..., None] / 2
        return 100 * float((alike & (overlaps > 0.5)).any(-1)[scores > SURE_DETECTION].float().mean())

    def score(rows: Tensor, reference: Tensor) -> Figures:
        return {"recall": found_again(reference, rows), "precision": found_again(rows, reference)}

    inner = transformers.AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    model, batches = Vision(inner, lambda output: (output.pred_boxes, output.logits)), _pixels(_photos(data)[:164])
    return Task(model.eval(), batches[:64], batches[64:], score, lambda output, batch: torch.cat(output, -1))


def training_sentences(data: Path, count: int) -> list[Batch]:
    """Of SST-2, without their labels."""
    chosen = shuffled(rows(data / "text/sst2_train_4000.tsv"))[:count]
    return encoded(DISTILBERT, [row["sentence"] for row in chosen])


def distilbert(data: Path) -> Task:
    dev = rows(data / "text/sst2_dev.tsv")
    model = Text(transformers.AutoModelForSequenceClassification.from_pretrained(DISTILBERT)).eval()
    calibration, evaluation = (
        training_sentences(data, CALIBRATION),
        encoded(DISTILBERT, [row["sentence"] for row in dev]),
    )
    return Task(model, calibration, evaluation, _classification([int(row["label"]) for row in dev]))


def minilm(data: Path, pooled: bool = False) -> Task:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    dev = shuffled(rows(data / "text/stsb_dev.tsv"))[:CALIBRATION]
    test = shuffled(rows(data / "text/stsb_test.tsv"))[:PAIRS]

    def score(vectors: Tensor, reference: Tensor) -> Figures:
        similarity = torch.cosine_similarity(*vectors.chunk(2))
        return {
            "Spearman": 100 * spearmanr(similarity, [float(row["score"]) for row in test]).statistic,
            "cosine": float(torch.cosine_similarity(vectors, reference).mean()),
        }

    return Task(
        Text(transformers.AutoModel.from_pretrained(name), pooled).eval(),
        encoded(name, [row["sentence1"] for row in dev]),
        encoded(name, [row[side] for side in ("sentence1", "sentence2") for row in test]),
        score,
        lambda output, batch: output if pooled else mean_pooled(output, batch[1]),
    )


def whisper(data: Path) -> Task:
    """Whisper's encoder on 30 seconds. Each clip is as many spoken sentences as fill a half of that, on average."""

    def clips(split: str, count: int) -> list[Batch]:
        sentences = [row["sentence1"] for row in shuffled(rows(data / f"text/stsb_{split}.tsv"))]
        return speech.spoken([" ".join(sentences[index::count][: 1 + index % 8]) for index in range(count)])

    def score(frames: Tensor, reference: Tensor) -> Figures:
        return {"cosine": float(torch.cosine_similarity(frames, reference, dim=-1).mean())}

    return Task(speech.whisper_encoder(), clips("dev", 16), clips("test", 16), score)


def smollm2(data: Path) -> Task:
    return language_model("HuggingFaceTB/SmolLM2-135M-Instruct", data)


def language_model(name: str, data: Path) -> Task:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def windows(split: str) -> list[Batch]:
        text = (data / f"text/wikitext2_{split}.txt").read_text(encoding="utf-8-sig")
        whole = tokenizer(text, return_tensors="pt", verbose=False)["input_ids"].split(WINDOW_LENGTH, 1)
        chosen = shuffled([ids for ids in whole if ids.shape[1] == WINDOW_LENGTH])[:WINDOWS]
        return [(ids.clone(), torch.ones_like(ids)) for ids in chosen]

    def score(losses: Tensor, reference: Tensor) -> Figures:
        return {"perplexity": math.exp(losses.mean()), "ratio": math.exp(losses.mean() - reference.mean())}

    model = Text(transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), use_cache=False).eval()
    return Task(
        model,
        windows("valid"),
        windows("test"),
        score,
        lambda logits, batch: nn.functional.cross_entropy(logits[0, :-1], batch[0][0, 1:])[None],
    )


TASKS: dict[str, Callable[[Path], Task]] = {
    "resnet18": functools.partial(classifier, "resnet18.a1_in1k"),
    "mobilenetv3": functools.partial(classifier, "mobilenetv3_small_100.lamb_in1k"),
    "mobilenetv3-large": functools.partial(classifier, "mobilenetv3_large_100.ra_in1k"),
    "mobilenetv2": functools.partial(classifier, "mobilenetv2_100.ra_in1k"),
    "efficientnet": functools.partial(classifier, "efficientnet_b0.ra_in1k"),
    "deit": functools.partial(classifier, "deit_tiny_patch16_224.fb_in1k"),
    "dinov2": dinov2,
    "detr": detr,
    "distilbert": distilbert,
    "minilm": minilm,
    "minilm-pooled": lambda data: minilm(data, pooled=True),
    "smollm2": smollm2,
    "whisper": whisper,
}
