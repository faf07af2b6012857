"""Recognising a detector's outputs, and counting the detections that are found again."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from opquant.analysis import intervals, thresholds
from opquant.analysis.intervals import Sums
from opquant.analysis.outline import OutputSpec
from opquant.report.data import Figure, Standing

_CORNERS = 4
_SURE = 0.5  # the score from which a box is a detection
_SAME_PLACE = 0.5  # the intersection over union of two boxes of one object, as in PASCAL VOC
_NEARLY_ALL = 0.99  # of the boxes have their corners in order, if they are given by corners
_MOST_DETECTIONS = 512  # of an image, the surest; their overlaps with all other boxes are held at once
_FEWEST_DETECTIONS = 8  # in all samples; fewer prove nothing


@dataclass(frozen=True)
class DetectorLayout:
    """Where a model's outputs hold boxes and scores, and in which form.

    `boxes` and `scores` are the outputs' indices. If they are equal, `axis` holds four coordinates and then the scores.
    `activation` is "sigmoid", "softmax" with a last class for no object, or "" for probabilities.
    """

    boxes: int
    scores: int
    axis: int = -1
    has_corners: bool = False
    activation: str = ""

    def split(self, outputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the boxes as (images, boxes, 4), and the raw scores as (images, boxes, classes)."""
        boxes, scores = outputs[self.boxes].movedim(self.axis, -1), outputs[self.scores]
        if self.boxes == self.scores:
            boxes, scores = boxes[..., :_CORNERS], boxes[..., _CORNERS:]
        if scores.dim() < boxes.dim():
            scores = scores[..., None]
        return (boxes.float(), scores.float()) if boxes.dim() == 3 else (boxes[None].float(), scores[None].float())

    def decoded(self, outputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the boxes by their corners, and the probability of each class."""
        boxes, scores = self.split(outputs)
        if not self.has_corners:
            boxes = torch.cat([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], -1)
        if self.activation == "softmax":
            return boxes, scores.softmax(-1)[..., :-1]
        return boxes, scores.sigmoid() if self.activation == "sigmoid" else scores


def detector_layout(specs: Sequence[OutputSpec], seen: Sequence[Sequence[Tensor]]) -> DetectorLayout | None:
    """Return the layout of a detector, or `None` for another model. `seen` holds the float outputs of some calls."""
    for layout in _candidates(specs, seen[0]):
        if not all(layout in _candidates(specs, outputs) for outputs in seen[1:]):
            continue
        parts = [layout.split(outputs) for outputs in seen]
        are_probabilities = all(((scores >= 0) & (scores <= 1)).all() for _, scores in parts)
        if len({scores.shape[-1] for _, scores in parts}) > 1 or (
            layout.boxes == layout.scores and not are_probabilities
        ):
            continue
        boxes, scores = (torch.cat([part.flatten(0, 1) for part in own]) for own in zip(*parts, strict=True))
        if not scores.numel() or boxes[:, 2:].min() < 0:
            continue
        has_corners = (boxes[:, 2:] >= boxes[:, :2]).all(1).float().mean() >= _NEARLY_ALL
        has_background = scores.shape[1] > 1 and (scores.argmax(1) == scores.shape[1] - 1).float().mean() > _SURE
        activation = "" if are_probabilities else "softmax" if has_background else "sigmoid"
        return DetectorLayout(layout.boxes, layout.scores, layout.axis, bool(has_corners), activation)
    return None


def _candidates(specs: Sequence[OutputSpec], outputs: Sequence[Tensor]) -> Iterator[DetectorLayout]:
    """Give the layouts that fit the shapes. A batch of four numbers per sample is no list of boxes."""
    floats = [index for index, output in enumerate(outputs) if output.is_floating_point() and output.dim()]
    for index in floats:
        spec, shape = specs[index], outputs[index].shape
        is_list = len(shape) == 3 or (len(shape) == 2 and (spec.is_selection or "box" in spec.name.lower()))
        if is_list and shape[-1] == _CORNERS:
            for other in floats:
                if other != index and shape[:-1] in (outputs[other].shape, outputs[other].shape[:-1]):
                    yield DetectorLayout(index, other)
        for axis in (1, 2) if len(shape) == 3 else ():
            is_joined = spec.join is not None and spec.join[0] == axis and spec.join[1][0] == _CORNERS
            if shape[axis] > _CORNERS and (is_joined or outputs[index].gt(1).any()):
                yield DetectorLayout(index, index, axis)


class Detections:
    """A detection is found again if the other model has an overlapping box with half its score for that class.

    The order of the boxes does not matter. The last figure swaps the models, and so counts invented detections.
    """

    def __init__(self, layout: DetectorLayout) -> None:
        self.layout = layout
        self._found, self._confirmed, self._misplaced = Sums(), Sums(), Sums()
        self._boxes = 0

    @property
    def are_few(self) -> bool:
        """Whether most boxes are no detections. A trained detector's other boxes are arbitrary, and must not count."""
        return bool(self._found) and 2 * float(self._found.parts()[1].sum()) < self._boxes

    def add(self, wanted: Sequence[Tensor], got: Sequence[Tensor], counted: Sequence[bool]) -> None:
        """Take all outputs of one call of each model."""
        ours, theirs = (list(zip(*self.layout.decoded(outputs), strict=True)) for outputs in (wanted, got))
        if len(counted) != len(ours):
            counted = [any(counted)] * len(ours)
        for own, other, is_counted in zip(ours, theirs, counted, strict=False):
            if is_counted:
                forward, backward = _best_overlaps(*own, *other), _best_overlaps(*other, *own)
                found = forward[forward > _SAME_PLACE]
                self._found.add(len(found), len(forward))
                self._confirmed.add((backward > _SAME_PLACE).sum(), len(backward))
                self._misplaced.add((1 - found).sum(), len(found))
                self._boxes += len(own[0])

    def figures(self) -> Iterator[Figure]:
        """Give the figures, or none if the float model has detected nothing."""
        if not self._found or not (count := self._found.parts()[1].sum()):
            return
        found = thresholds.FOUND_AGAIN.figure(intervals.proportion(*self._found.parts()))
        is_doubtful = count < _FEWEST_DETECTIONS and found.standing is not Standing.POOR
        yield replace(found, standing=Standing.UNVERIFIED) if is_doubtful else found
        if self._misplaced.parts()[1].any():
            yield thresholds.BOX_OVERLAP.figure(intervals.error_ratio(*self._misplaced.parts()).map(lambda x: 1 - x))
        if self._confirmed.parts()[1].any():
            yield thresholds.CONFIRMED.figure(intervals.proportion(*self._confirmed.parts()))


def _best_overlaps(boxes: Tensor, scores: Tensor, other_boxes: Tensor, other_scores: Tensor) -> Tensor:
    """Return, for each detection in one image, its largest overlap with a box that the other model scores alike."""
    best, classes = scores.nan_to_num(0).max(1)
    sure = best.topk(min(int((best > _SURE).sum()), _MOST_DETECTIONS)).indices
    is_alike = other_scores.T[classes[sure]] > best[sure, None] / 2
    overlaps = _overlaps(boxes[sure], other_boxes).nan_to_num(0).where(is_alike, 0)
    return torch.nn.functional.pad(overlaps, (0, 1)).amax(1)  # the other model may have no box at all


def _overlaps(boxes: Tensor, others: Tensor) -> Tensor:
    """Return the intersection over union of each box with each other one. Equal boxes of no area have 1."""
    first, second = boxes[:, None], others[None]
    shared = (first[..., 2:].minimum(second[..., 2:]) - first[..., :2].maximum(second[..., :2])).clamp_min(0).prod(-1)
    areas = [(each[..., 2:] - each[..., :2]).clamp_min(0).prod(-1) for each in (first, second)]
    return (shared / (areas[0] + areas[1] - shared)).where((first != second).any(-1), 1.0)
