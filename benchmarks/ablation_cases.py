"""The pretrained models of the ablation, each with its scheme, its samples and the measure of its error.

The presets are chosen by the ablation, so it uses none of the accuracy benchmark's evaluation data. Each model is
calibrated on one half of its calibration samples, and scored on the other half.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from torch import Tensor, nn

from benchmarks import speech, tasks
from benchmarks.tasks import Batch, Task, Text

SPEECH_FRAMES = 400  # of 10 ms; Whisper's full 3,000 would take ten times as long, and mostly hold silence

Error = Callable[[Tensor, Tensor, Batch], Tensor]


def kl_divergence(logits: Tensor, reference: Tensor, batch: Batch) -> Tensor:
    return nn.functional.kl_div(
        logits.log_softmax(-1), reference.log_softmax(-1), reduction="none", log_target=True
    ).sum(-1)


def cosine_distance(vectors: Tensor, reference: Tensor, batch: Batch) -> Tensor:
    return 1 - torch.cosine_similarity(vectors, reference, dim=-1)


def pooled_distance(tokens: Tensor, reference: Tensor, batch: Batch) -> Tensor:
    return cosine_distance(tasks.mean_pooled(tokens, batch[1]), tasks.mean_pooled(reference, batch[1]), batch)


def squared_error(scores: Tensor, reference: Tensor, batch: Batch) -> Tensor:
    return (scores - reference).square()


@dataclass(frozen=True)
class Case:
    load: Callable[[Path], tuple[nn.Module, list[Batch]]]
    scheme: str
    error: Error
    target: str = "htp:SM8650"
    promote: float = 0.0
    scored: int = 64  # the most batches to score on; a window of text holds hundreds of tokens, so a few will do


def _of(task: Callable[[Path], Task]) -> Callable[[Path], tuple[nn.Module, list[Batch]]]:
    def load(data: Path) -> tuple[nn.Module, list[Batch]]:
        loaded = task(data)
        return loaded.model, loaded.calibration

    return load


def _classifier(name: str) -> Callable[[Path], tuple[nn.Module, list[Batch]]]:
    return _of(lambda data: tasks.classifier(name, data))


def _pairs(data: Path) -> list[dict[str, str]]:
    return tasks.shuffled(tasks.rows(data / "text/stsb_dev.tsv"))[: tasks.CALIBRATION]


def _reranker(data: Path) -> tuple[nn.Module, list[Batch]]:
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    batches = tasks.encoded(name, [(row["sentence1"], row["sentence2"]) for row in _pairs(data)])
    return Text(transformers.AutoModelForSequenceClassification.from_pretrained(name)).eval(), batches


def _t5_encoder(data: Path) -> tuple[nn.Module, list[Batch]]:
    name = "google-t5/t5-small"
    batches = tasks.encoded(name, [row["sentence1"] for row in _pairs(data)])
    return Text(transformers.T5EncoderModel.from_pretrained(name)).eval(), batches


def _whisper_encoder(data: Path) -> tuple[nn.Module, list[Batch]]:
    sentences = [row["sentence1"] for row in _pairs(data)[:64]]
    return speech.whisper_encoder(SPEECH_FRAMES), speech.spoken(sentences, SPEECH_FRAMES)


CASES = {
    # These six models are in the accuracy benchmark too.
    "resnet18": Case(_of(tasks.TASKS["resnet18"]), "8a4w", kl_divergence),
    "mobilenetv3": Case(_of(tasks.TASKS["mobilenetv3"]), "8a8w", kl_divergence),
    "deit": Case(_of(tasks.TASKS["deit"]), "8a8w", kl_divergence),
    "dinov2": Case(_of(tasks.dinov2), "8a8w", cosine_distance),
    "minilm": Case(_of(tasks.minilm), "8a8w", pooled_distance),
    "smollm2": Case(_of(tasks.smollm2), "16a4w", kl_divergence, scored=6),
    "smollm2-blocks": Case(_of(tasks.smollm2), "16a4w_block", kl_divergence, scored=6),
    "minilm-ascend": Case(_of(tasks.minilm), "4a4w", pooled_distance, "ascend:910B"),
    # These six are not.
    "convnext": Case(_classifier("convnext_atto.d2_in1k"), "8a8w", kl_divergence),
    "regnety": Case(_classifier("regnety_002.pycls_in1k"), "8a8w", kl_divergence),
    "reranker": Case(_reranker, "8a8w", squared_error),
    "t5-encoder": Case(_t5_encoder, "16a4w", pooled_distance),
    "whisper-encoder": Case(_whisper_encoder, "8a8w", cosine_distance),
    "whisper-promoted": Case(_whisper_encoder, "8a8w", cosine_distance, promote=0.15),
    "distilgpt2": Case(
        _of(lambda data: tasks.language_model("distilbert/distilgpt2", data)),
        "8a4w_dynamic",
        kl_divergence,
        "xnnpack",
        scored=6,
    ),
}
