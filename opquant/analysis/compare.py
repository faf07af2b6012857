"""The comparer: each output of a model against the float model's, in the terms of that output's task."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy
import torch
from torch import Tensor

from opquant.analysis import thresholds
from opquant.analysis.calls import TOKENS_PER_SAMPLE, Call
from opquant.analysis.intervals import Estimate
from opquant.analysis.losses import padding_in
from opquant.analysis.measures.base import Measure, Pair
from opquant.analysis.measures.classes import Decisions, Divergence, Flags, Labels, Ranking, Winners
from opquant.analysis.measures.detections import Detections, detector_layout
from opquant.analysis.measures.embeddings import Embeddings
from opquant.analysis.measures.selections import Selection
from opquant.analysis.measures.values import ExplainedVariance, Noise, SmallParts
from opquant.analysis.metrics import decibels
from opquant.analysis.outline import Outline, OutputSpec
from opquant.analysis.tasks import FEW_CLASSES, ROWS_TO_TELL, Task, identify
from opquant.calibration.masks import MASK_GAP, MASK_THRESHOLD
from opquant.core.errors import QuantizationError
from opquant.core.torch_private import pytree
from opquant.core.traits import Trait
from opquant.report.data import Figure, Output, Standing
from opquant.runtimes.reference import MASK

_WHOLE = {"dB": "", "%": "about its mean"}  # what a figure without a part is of, by its unit
_MOST_PIECES = 32  # into which one call is cut; more would take time and hardly change an interval
_MOST_WAITING = 2**22  # values that are held back to tell the tasks from
_FILL_SPREAD = 0.01  # scores that are added to a mask's fill change it by at most this share


def tensors_of(returned: Any) -> list[Tensor]:
    """Return the tensors in what a model or a program returned. Another team's program may return NumPy's arrays."""
    leaves = pytree.tree_leaves(returned)
    return [torch.as_tensor(leaf).detach() for leaf in leaves if isinstance(leaf, Tensor | numpy.ndarray)]


class Comparison:
    """Takes the outputs of both models call by call, and holds only sums of them.

    `objective` is the user's own word on what the outputs are: "kl", "cosine" or "mse". With `only_noise`, it
    saves the time of all measures but the plain error.
    """

    def __init__(self, outline: Outline, objective: str | None = None, only_noise: bool = False) -> None:
        self.samples = 0
        self._outline, self._objective, self._only_noise = outline, objective, only_noise
        self._waiting: list[tuple[Call, Sequence[Tensor], Sequence[Tensor]]] = []
        self._tallies: list[_Tally] | None = None
        self._detections: Detections | None = None

    @classmethod
    def of(
        cls,
        outline: Outline,
        calls: Iterable[Call],
        wanted: Iterable[Sequence[Tensor]],
        got: Iterable[Sequence[Tensor]],
        objective: str | None = None,
        only_noise: bool = False,
    ) -> "Comparison":
        """Compare the outputs of several calls."""
        comparison = cls(outline, objective, only_noise)
        for call, exact, other in zip(calls, wanted, got, strict=True):
            comparison.add(call, exact, other)
        return comparison

    def add(self, call: Call, wanted: Sequence[Tensor], got: Sequence[Tensor]) -> None:
        """Take what the float model and the other returned for one call."""
        if not len(wanted) == len(got) == len(self._outline.outputs):
            raise QuantizationError(
                f"The float model returns {len(wanted)} tensor(s), and the quantized one {len(got)}. "
                "Pass the model that it was made from."
            )
        if not any(call.counted):
            return
        self.samples += call.samples(self._outline)
        self._waiting.append((call, wanted, got))
        seen = [outputs for _, outputs, _ in self._waiting]
        rows = sum(sum(waiting.counted) for waiting, _, _ in self._waiting)
        values = sum(output.numel() for outputs in seen for output in outputs)
        if self._tallies is not None or rows >= ROWS_TO_TELL or values >= _MOST_WAITING:
            self._flush()

    def outputs(self) -> tuple[Output, ...]:
        """Return the figures of each output."""
        tallies, detections = self._flush(), self._detections
        if detections is None:
            return tuple(tally.output() for tally in tallies)
        layout, detected = detections.layout, tuple(detections.figures())
        return tuple(
            tally.output(detected, detections.are_few)
            if index in (layout.boxes, layout.scores, layout.labels)
            else tally.output()
            for index, tally in enumerate(tallies)
        )

    def noises(self) -> list[Noise]:
        """Return each output's plain error, which is comparable between two models whatever its task."""
        return [tally.noise for tally in self._flush()]

    def _flush(self) -> list["_Tally"]:
        if self._tallies is None and self._waiting:
            seen, specs = [wanted for _, wanted, _ in self._waiting], self._outline.outputs
            self._tallies = [
                _Tally(self._outline, spec, [outputs[index] for outputs in seen], self._objective, self._only_noise)
                for index, spec in enumerate(specs)
            ]
            if not self._only_noise and (layout := detector_layout(specs, seen)) is not None:
                self._detections = Detections(layout)
        for call, wanted, got in self._waiting:
            got = [tally.aligned(*both) for tally, *both in zip(self._tallies or (), wanted, got, strict=True)]
            for tally, exact, other in zip(self._tallies or (), wanted, got, strict=True):
                tally.add(call, exact, other)
            if self._detections:
                self._detections.add(wanted, got, call.counted)
        self._waiting.clear()
        return self._tallies or []


class _Tally:
    """The measures of one output."""

    def __init__(
        self, outline: Outline, spec: OutputSpec, seen: Sequence[Tensor], objective: str | None, only_noise: bool
    ) -> None:
        self._outline, self._spec = outline, replace(spec, limits=spec.limits or _fill_limits(seen))
        self._task = identify(self._spec, seen, outline.vocabularies, objective).task
        if self._task is Task.VALUES and _are_flags(seen):
            self._task = Task.LABELS
        self.noise, self._measures = _measures(self._task, spec, seen[0], outline.is_batched, objective is None)
        self._is_empty = True
        if only_noise and self._task is not Task.SELECTION:
            self._measures = []

    def aligned(self, wanted: Tensor, got: Tensor) -> Tensor:
        """Return `got` beside `wanted`. A result of another shape is wrong everywhere, unless sizes may differ."""
        if got.shape != wanted.shape and self._task is not Task.SELECTION:
            return torch.full_like(wanted, math.nan) if wanted.is_floating_point() else ~wanted
        return got.to(wanted.device)

    def add(self, call: Call, wanted: Tensor, got: Tensor) -> None:
        wanted, got = (self._numbers(values) for values in (wanted, got))
        valid = torch.ones_like(wanted, dtype=torch.bool)
        self._is_empty &= not wanted.numel()
        if self._task is Task.SELECTION:
            self._measures[0].add(Pair(wanted, got, valid))
            return
        if wanted.is_floating_point():
            low, high = self._spec.limits or (-math.inf, math.inf)
            valid = (wanted > max(low, MASK)) & (wanted < high)
        if wanted.dim() > 1 and (padding := padding_in(call.padding, wanted.shape[:2])) is not None:
            valid &= ~padding.reshape(*padding.shape, *[1] * (wanted.dim() - 2)).to(wanted.device)
        for pair in self._samples(call, Pair(wanted, got, valid, self._labels(call, wanted, valid))):
            if pair.valid.any():
                for measure in dict.fromkeys((self.noise, *self._measures)):
                    measure.add(pair)

    def output(self, detected: Sequence[Figure] = (), are_few: bool = False) -> Output:
        """Return the output's figures. Those of its detections replace its own if they `are_few` or may swap places."""
        own = [figure for measure in self._measures for figure in measure.figures()]
        if self._is_empty and self._task is not Task.SELECTION:
            own = [thresholds.SQNR.figure(Estimate(math.inf, math.inf, math.inf))]
        if detected and detected[0].standing is Standing.UNVERIFIED and _are_sound(own):
            detected = ()  # a few detections leave open what all the boxes and scores together settle
        if detected and (are_few or self._spec.is_reordered or self._spec.is_selection):
            own = []
        figures, sqnr = (*detected, *own), decibels(self.noise.relative().value)
        parts = [(figure.sqnr, figure.part or _WHOLE[figure.unit]) for figure in own if figure.sqnr is not None]
        # A ruined part says more than the worst column in it.
        ruined = [
            (figure.value, figure.part)
            for figure in own
            if figure.unit == "dB" and figure.part and figure.standing is Standing.POOR
        ]
        part_sqnr, part = min(ruined or [(sqnr, ""), *parts])
        is_poor = any(figure.standing is Standing.POOR for figure in figures)
        task = Task.DETECTIONS if detected else self._task
        return Output(self._spec.name, sqnr, is_poor, part, part_sqnr, task.value, figures)

    def _numbers(self, values: Tensor) -> Tensor:
        if values.is_complex():
            return torch.view_as_real(values.resolve_conj())
        if self._task in (Task.LABELS, Task.RANKING):
            return values.nan_to_num(-1).round().long() if values.is_floating_point() else values
        return values.float() if self._spec.is_amount else values

    def _labels(self, call: Call, logits: Tensor, valid: Tensor) -> Tensor | None:
        """Return the token that follows each position of a language model's input, or -1."""
        if self._task is not Task.TOKENS or self._outline.token_input is None:
            return None
        ids = call.inputs[self._outline.token_input].to(logits.device)
        if ids.shape != logits.shape[:-1]:
            return None
        return torch.nn.functional.pad(ids.long().where(valid.any(-1), -1)[:, 1:], (0, 1), value=-1)

    def _batch_axis(self, shape: torch.Size, rows: int) -> int | None:
        """Return the axis along which an output holds the rows of a batch, alone or flattened with a later axis."""
        if not self._outline.is_batched or not shape.numel() or not shape:
            return None
        others = (axis for axis, size in enumerate(shape) if size == rows and axis != self._spec.axis % len(shape))
        if shape[0] == rows:
            return 0
        return next(others, 0 if shape[0] % rows == 0 else None)

    def _samples(self, call: Call, whole: Pair) -> Iterator[Pair]:
        """Cut one call's output into its counted rows, and a language model's rows into stretches."""
        if (axis := self._batch_axis(whole.wanted.shape, len(call.counted))) is None:
            yield whole
            return
        counted = torch.tensor(call.counted).repeat_interleave(whole.wanted.shape[axis] // len(call.counted))
        pieces = min(sum(call.counted), _MOST_PIECES)
        for rows in counted.nonzero().flatten().to(whole.wanted.device).tensor_split(pieces):
            if whole.labels is None or axis:
                yield Pair(*(part.index_select(axis, rows) for part in whole[:3]))
                continue
            for start in range(0, whole.labels.shape[1], TOKENS_PER_SAMPLE):
                at = rows, slice(start, start + TOKENS_PER_SAMPLE)
                yield Pair(whole.wanted[at], whole.got[at], whole.valid[at], whole.labels[at])


def _measures(
    task: Task, spec: OutputSpec, example: Tensor, is_batched: bool, is_guessed: bool
) -> tuple[Noise, list[Measure]]:
    """Return the plain error of an output, and the measures that decide its standing."""
    noise = Noise(thresholds.STATE_SQNR if task is Task.STATE else thresholds.SQNR)
    is_map = example.dim() > 2
    match task:
        case Task.LOGITS if is_guessed and example.shape[spec.axis] < FEW_CLASSES:
            # A few columns that look like logits may be a regressor's, so none may be lost.
            columns = ExplainedVariance(spec.axis, None, by_column=True, is_head=True)
            return noise, [Winners(spec.axis, is_map), Divergence(spec.axis), columns]
        case Task.LOGITS | Task.TOKENS:
            return noise, [Winners(spec.axis, is_map and task is Task.LOGITS), Divergence(spec.axis)]
        case Task.PROBABILITIES:
            return noise, [Winners(spec.axis, is_map), noise, ExplainedVariance(spec.axis, thresholds.VECTOR_VARIANCE)]
        case Task.EMBEDDINGS:
            return noise, [Embeddings(spec.axis), ExplainedVariance(spec.axis, thresholds.VECTOR_VARIANCE)]
        case Task.LABELS:
            labels, axis = Decisions() if spec.is_decision else Labels(), _flag_axis(spec, example)
            return noise, [labels] if axis is None else [labels, Flags(axis)]
        case Task.RANKING:
            return noise, [Ranking()]
        case Task.SELECTION:
            selection = Selection()
            return selection.noise, [selection]
        case Task.STATE:
            return noise, [noise]
    columns_axis = spec.join[0] if spec.join and spec.join[0] else spec.axis
    has_columns = example.dim() > int(is_batched) and not example.is_complex()
    is_head = bool(spec.source & (Trait.LAYER | Trait.PRODUCT))
    variance = ExplainedVariance(columns_axis if has_columns else None, thresholds.VARIANCE, True, is_head)
    return noise, [variance, noise, SmallParts(spec.join, int(is_batched))]


def _are_sound(figures: Sequence[Figure]) -> bool:
    return bool(figures) and all(figure.standing is Standing.SOUND for figure in figures)


def _flag_axis(spec: OutputSpec, example: Tensor) -> int | None:
    """Return the axis of an output that holds several flags for each sample, token or pixel."""
    if example.dim() < 2 or not (example.dtype == torch.bool or example.is_floating_point()):
        return None
    axis = 1 if example.dim() > 3 else spec.axis
    is_image = example.dim() == 3 and axis == -1 and example.shape[2] >= example.shape[1]
    return None if is_image or example.shape[axis] < 2 else axis


def _are_flags(seen: Sequence[Tensor]) -> bool:
    """Tell whether a float output is a mask: it holds zeros and ones, and nothing else."""
    if not seen[0].is_floating_point():
        return False
    return all(((values == 0) | (values == 1)).all() for values in seen) and any(values.any() for values in seen)


def _fill_limits(seen: Sequence[Tensor]) -> tuple[float, float] | None:
    """Find a mask's fill in an output whose calibration is not at hand: one very low value, far below all others."""
    if not seen[0].is_floating_point():
        return None
    lows = torch.cat([values[(values <= -MASK_THRESHOLD) & (values > MASK)] for values in seen])
    if not len(lows) or len(lows) == sum(values.numel() for values in seen):
        return None
    if any(((values > -MASK_THRESHOLD) & (values < lows.max() / MASK_GAP)).any() for values in seen):
        return None
    return (float(lows.max()) / 2, math.inf) if lows.max() - lows.min() < -_FILL_SPREAD * lows.max() else None
