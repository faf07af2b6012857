"""Telling what an output is for, from its graph and some of its float values."""

import enum
import math
from collections.abc import Container, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from opquant.analysis.outline import OutputSpec
from opquant.core.traits import Trait

ROWS_TO_TELL = 16  # with fewer rows of an output, logits may not show two different winners
FEW_CLASSES = 16  # below this, the highest and the lowest logit say too little about the shape of a row

_MOST_ROWS = 128  # more would not change the answer
_SURE = 0.15  # the winner's mean probability, as a share of the way from chance to certainty
_LOPSIDED = 1.2  # how much further the highest logit lies from the mean than the lowest
_BALANCED = 0.25  # the variance of a row's sum, as a share of what independent values would give
_FEWEST_FEATURES = 8  # a shorter unit vector is a direction or a rotation, and no embedding
_UNIT = 1e-2  # how far the length of a normalized vector may lie from 1, which allows for bfloat16


class Task(enum.StrEnum):
    """What an output holds."""

    LOGITS = "logits"
    TOKENS = "token logits"
    PROBABILITIES = "probabilities"
    EMBEDDINGS = "embeddings"
    LABELS = "labels"
    RANKING = "ranking"
    DETECTIONS = "detections"
    SELECTION = "selection"
    VALUES = "values"
    STATE = "state"


class Identified(NamedTuple):
    """An output's task, and the reason for it."""

    task: Task
    reason: str


def identify(
    spec: OutputSpec, seen: Sequence[Tensor], vocabularies: Container[int], objective: str | None
) -> Identified:
    """Tell an output's task from the float values `seen`. `objective` is the user's, if it is a name."""
    first = seen[0]
    if spec.is_state:
        return Identified(Task.STATE, "the model goes on with it")
    if spec.is_selection:
        return Identified(Task.SELECTION, "its size depends on the values")
    if not (first.is_floating_point() or first.is_complex() or spec.is_amount):
        return Identified(Task.RANKING if spec.is_ranking else Task.LABELS, "it holds indices or flags")
    if objective == "mse":
        return Identified(Task.VALUES, "as asked")
    if not first.is_floating_point() or not first.dim() or first.shape[spec.axis] < 2 or not first.numel():
        return Identified(Task.VALUES, "it has no axis of classes or features")
    if objective == "cosine":
        return Identified(Task.EMBEDDINGS, "as asked")
    if objective is None and spec.source & Trait.NORM:
        return Identified(Task.EMBEDDINGS, "it comes from a norm, as embeddings do")
    if spec.source & Trait.SOFTMAX:
        return Identified(Task.PROBABILITIES, "it holds probabilities, not logits")
    rows, is_scored = sampled_rows(spec, seen), spec.source & (Trait.LAYER | Trait.PRODUCT)
    scores_tokens = is_scored and rows.shape[1] in vocabularies
    if objective == "kl":
        return Identified(Task.TOKENS if scores_tokens else Task.LOGITS, "as asked")
    if spec.source & Trait.LOG_SOFTMAX:
        return Identified(Task.LOGITS, "it holds log-probabilities")
    if scores_tokens:
        return Identified(Task.TOKENS, "it scores each token of the vocabulary")
    if is_scored and _are_logits(rows):
        return Identified(Task.LOGITS, "its rows have clear winners, as logits do")
    if rows.shape[1] >= _FEWEST_FEATURES and (rows.norm(dim=1) - 1).abs().max() < _UNIT:
        return Identified(Task.EMBEDDINGS, "its rows are unit vectors, as embeddings are")
    return Identified(Task.VALUES, "it looks like neither logits nor embeddings")


def sampled_rows(spec: OutputSpec, seen: Sequence[Tensor]) -> Tensor:
    """Return evenly spread vectors along the output's axis of classes, as the rows of a matrix."""
    width = seen[0].shape[spec.axis]
    alike = [values for values in seen if values.shape[spec.axis] == width]
    rows = torch.cat([_spread(values.movedim(spec.axis, -1).reshape(-1, width)) for values in alike])
    return _spread(rows).nan_to_num(0).clamp(*spec.limits or (-math.inf, math.inf)).cpu().float()


def _spread(rows: Tensor) -> Tensor:
    return rows[:: len(rows) // _MOST_ROWS or 1]


def _are_logits(rows: Tensor) -> bool:
    """Logits have a winner that varies by row. Among many classes it stands out; among few, the rest give way."""
    shares, winners = rows.softmax(1).max(1)
    classes, mean = rows.shape[1], rows.mean(1)
    if len(winners.unique()) < 2 or shares.mean() < 1 / classes + _SURE * (1 - 1 / classes):
        return False
    if classes >= FEW_CLASSES:
        return bool((rows.amax(1) - mean).mean() > _LOPSIDED * (mean - rows.amin(1)).mean())
    return bool(classes * mean.var() < _BALANCED * (rows - rows.mean(0)).var(1).mean())
