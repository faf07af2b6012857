"""The calls on which two models are compared, and the samples in them."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from opquant.analysis.outline import Outline
from opquant.core.inputs import digest
from opquant.report.data import Source

# A stretch of so many tokens counts as one sample of a language model. Its errors at tokens that lie further apart
# are close to independent.
TOKENS_PER_SAMPLE = 16


@dataclass(frozen=True, eq=False)
class Call:
    """The flat inputs of one call of a model.

    `counted` says of each row of the batch whether it is judged; a repeated row is not, nor one that only fills the
    batch. `padding` marks the (row, position) pairs that the model's attention ignores.
    """

    inputs: Sequence[Any]
    counted: Sequence[bool]
    padding: Tensor | None = None

    def samples(self, outline: Outline) -> int:
        """Return how many samples the counted rows are."""
        if outline.token_input is None:
            return sum(self.counted)
        ids = self.inputs[outline.token_input]
        if len(ids) != len(self.counted):
            return sum(self.counted)
        lengths = [ids.shape[1]] * len(ids)
        if self.padding is not None and self.padding.shape == ids.shape:
            lengths = (~self.padding).sum(1).tolist()
        rows = zip(lengths, self.counted, strict=True)
        return sum(math.ceil(length / TOKENS_PER_SAMPLE) for length, is_counted in rows if is_counted)

    def to(self, device: str) -> "Call":
        """Return the call with its tensors on `device`."""
        return replace(self, inputs=[leaf.to(device) if isinstance(leaf, Tensor) else leaf for leaf in self.inputs])


@dataclass(frozen=True, eq=False)
class SampleSet:
    """The calls on which to judge a model, in their order, and how to read its outputs."""

    outline: Outline
    calls: Sequence[Call]
    source: Source
    objective: str | None = None


def batch_size(inputs: Sequence[Any]) -> int:
    """Return the length of the first axis of the first tensor that has one."""
    return next((len(leaf) for leaf in inputs if isinstance(leaf, Tensor) and leaf.dim()), 1)


def has_rows(leaf: Any, rows: int) -> bool:
    """Tell whether an input or an output has one entry for each of so many rows of a batch."""
    return isinstance(leaf, Tensor) and leaf.dim() > 0 and len(leaf) == rows


def row_digests(inputs: Sequence[Any], outline: Outline) -> list[int]:
    """Return a number for each row of a batch, which is equal for rows with equal contents."""
    rows = batch_size(inputs)
    if not outline.is_batched or not rows:
        return [digest(list(inputs), "")]
    shared = digest([leaf for leaf in inputs if not has_rows(leaf, rows)], "").to_bytes(8)
    own = [leaf.detach().cpu().reshape(rows, -1) for leaf in inputs if has_rows(leaf, rows) and leaf.numel()]
    as_bytes = (leaf.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8) for leaf in own)
    joined = torch.cat([torch.zeros(rows, 1, dtype=torch.uint8), *(leaf.view(rows, -1) for leaf in as_bytes)], 1)
    return [int.from_bytes(hashlib.sha256(shared + row.tobytes()).digest()[:8]) for row in joined.numpy()]


def first_sightings(digests: Sequence[int], seen: set[int]) -> list[bool]:
    """Mark the digests that are new, and add them to `seen`."""
    marks = []
    for number in digests:
        marks.append(number not in seen)
        seen.add(number)
    return marks
