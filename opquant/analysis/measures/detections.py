"""Recognising a detector's outputs, and counting the detections that are found again."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from opquant.analysis import intervals, thresholds
from opquant.analysis.intervals import Sums
from opquant.analysis.outline import OutputSpec
from opquant.report.data import Figure, Standing

_CORNERS = 4
_SURE = 0.5  # the score from which a box is a detection
_SAME_PLACE = 0.5  # the intersection over union of two boxes of one object, as in PASCAL VOC
_NEARLY_ALL = 0.99  # boxes are taken to be given by corners if this share has its corners in order
_MOST_DETECTIONS = 512  # only an image's most confident detections count, since all their overlaps are held at once
_FEWEST_DETECTIONS = 8  # fewer detections in all samples together prove nothing


class Boxes(NamedTuple):
    """The boxes of some images as (images, boxes, 4), their scores as (images, boxes, classes), and their labels.

    Where each class has a score of its own, all labels are 0.
    """

    places: Tensor
    scores: Tensor
    labels: Tensor


@dataclass(frozen=True)
class DetectorLayout:
    """Where a model's outputs hold boxes, scores and labels, and in which form.

    `boxes`, `scores` and `labels` are the outputs' indices. If the first two are equal, `axis` holds four coordinates
    and then the scores, or if all three are, one score and a label. `activation` is "sigmoid", "softmax" with a last
    class for no object, or "" for probabilities.
    """

    boxes: int
    scores: int
    labels: int | None = None
    axis: int = -1
    has_corners: bool = False
    activation: str = ""

    def split(self, outputs: Sequence[Tensor]) -> Boxes:
        """Return the boxes and scores as the model gives them."""
        places, scores = outputs[self.boxes].movedim(self.axis, -1), outputs[self.scores]
        labels = torch.zeros_like(places[..., 0]) if self.labels is None else outputs[self.labels]
        if self.boxes == self.labels:
            places, labels = places[..., :-1], places[..., -1]
        if self.boxes == self.scores:
            places, scores = places[..., :_CORNERS], places[..., _CORNERS:]
        if scores.dim() < places.dim():
            scores = scores[..., None]
        return Boxes(*(part.float() if places.dim() == 3 else part[None].float() for part in (places, scores, labels)))

    def decoded(self, outputs: Sequence[Tensor]) -> list[Boxes]:
        """Return each image's boxes by their corners, with the probability of each class."""
        places, scores, labels = self.split(outputs)
        if not self.has_corners:
            places = torch.cat([places[..., :2] - places[..., 2:] / 2, places[..., :2] + places[..., 2:] / 2], -1)
        if self.activation:
            scores = scores.sigmoid() if self.activation == "sigmoid" else scores.softmax(-1)[..., :-1]
        return list(map(Boxes, places, scores, labels.round()))


def detector_layout(specs: Sequence[OutputSpec], seen: Sequence[Sequence[Tensor]]) -> DetectorLayout | None:
    """Return the layout of a detector, or `None` for another model. `seen` holds the float outputs of some calls."""
    for layout in _candidates(specs, seen[0]):
        if not all(layout in _candidates(specs, outputs) for outputs in seen[1:]):
            continue
        parts = [layout.split(outputs) for outputs in seen]
        are_probabilities = all(((part.scores >= 0) & (part.scores <= 1)).all() for part in parts)
        is_alike = len({part.scores.shape[-1] for part in parts}) == 1
        if not is_alike or (layout.boxes == layout.scores and not are_probabilities):
            continue
        places, scores, labels = (torch.cat([part.flatten(0, 1) for part in own]) for own in zip(*parts, strict=True))
        if not scores.numel() or places[:, 2:].min() < 0 or not labels.equal(labels.round()):
            continue
        has_corners = (places[:, 2:] >= places[:, :2]).all(1).float().mean() >= _NEARLY_ALL
        has_background = scores.shape[1] > 1 and (scores.argmax(1) == scores.shape[1] - 1).float().mean() > _SURE
        activation = "" if are_probabilities else "softmax" if has_background else "sigmoid"
        return replace(layout, has_corners=bool(has_corners), activation=activation)
    return None


def _candidates(specs: Sequence[OutputSpec], outputs: Sequence[Tensor]) -> Iterator[DetectorLayout]:
    """Yield the layouts that fit the shapes. A batch of four numbers per sample is no list of boxes."""
    floats = [index for index, output in enumerate(outputs) if output.is_floating_point() and output.dim()]
    for index in floats:
        spec, shape = specs[index], outputs[index].shape
        is_list = len(shape) == 3 or (len(shape) == 2 and (spec.is_selection or "box" in spec.name.lower()))
        if is_list and shape[-1] == _CORNERS:
            alike = (at for at, output in enumerate(outputs) if at not in floats and output.shape == shape[:-1])
            labels = next((at for at in alike if outputs[at].dtype != torch.bool), None)
            for other in floats:
                if other != index and shape[:-1] in (outputs[other].shape, outputs[other].shape[:-1]):
                    yield DetectorLayout(index, other, labels)
        for axis in (1, 2) if len(shape) == 3 else ():
            is_joined = spec.join is not None and spec.join[0] == axis and spec.join[1][0] == _CORNERS
            if shape[axis] > _CORNERS and (is_joined or outputs[index].gt(1).any()):
                if shape[axis] == _CORNERS + 2:
                    yield DetectorLayout(index, index, index, axis)
                yield DetectorLayout(index, index, None, axis)


class Detections:
    """A detection is found again if the other model has an overlapping box with half its score for that class.

    The order of the boxes does not matter. The last figure swaps the models, and so counts invented detections.
    """

    def __init__(self, layout: DetectorLayout) -> None:
        self.layout = layout
        self._recalled, self._confirmed, self._misplaced = Sums(), Sums(), Sums()
        self._boxes = 0

    @property
    def are_few(self) -> bool:
        """Whether most boxes are no detections. A trained detector's other boxes are arbitrary, and must not count."""
        return bool(self._recalled) and 2 * float(self._recalled.parts()[1].sum()) < self._boxes

    def add(self, wanted: Sequence[Tensor], got: Sequence[Tensor], counted: Sequence[bool]) -> None:
        """Take all outputs of one call of each model."""
        references, candidates = self.layout.decoded(wanted), self.layout.decoded(got)
        if len(counted) != len(references):
            counted = [any(counted)] * len(references)
        for reference, candidate, is_counted in zip(references, candidates, counted, strict=False):
            if is_counted:
                forward, backward = _best_overlaps(reference, candidate), _best_overlaps(candidate, reference)
                overlaps = forward[forward > _SAME_PLACE]
                self._recalled.add(len(overlaps), len(forward))
                self._confirmed.add((backward > _SAME_PLACE).sum(), len(backward))
                self._misplaced.add((1 - overlaps).sum(), len(overlaps))
                self._boxes += len(reference.places)

    def figures(self) -> Iterator[Figure]:
        """Yield the figures, or none if the float model has detected nothing."""
        if not self._recalled or not (count := self._recalled.parts()[1].sum()):
            return
        recall = thresholds.FOUND_AGAIN.figure(intervals.proportion(*self._recalled.parts()))
        is_doubtful = count < _FEWEST_DETECTIONS and recall.standing is not Standing.POOR
        yield replace(recall, standing=Standing.UNVERIFIED) if is_doubtful else recall
        if self._misplaced.parts()[1].any():
            yield thresholds.BOX_OVERLAP.figure(intervals.error_ratio(*self._misplaced.parts()).map(lambda x: 1 - x))
        if self._confirmed.parts()[1].any():
            yield thresholds.CONFIRMED.figure(intervals.proportion(*self._confirmed.parts()))


def _best_overlaps(own: Boxes, other: Boxes) -> Tensor:
    """Return, for each detection in one image, its largest overlap with a box that the other model scores alike."""
    best, classes = own.scores.nan_to_num(0).max(1)
    sure = best.topk(min(int((best > _SURE).sum()), _MOST_DETECTIONS)).indices
    is_alike = (other.scores.T[classes[sure]] > best[sure, None] / 2) & (other.labels == own.labels[sure, None])
    overlaps = _overlaps(own.places[sure], other.places).nan_to_num(0).where(is_alike, 0)
    return torch.nn.functional.pad(overlaps, (0, 1)).amax(1)  # the other model may have no box at all


def _overlaps(boxes: Tensor, others: Tensor) -> Tensor:
    """Return the intersection over union of each box with each other one. Equal boxes of no area have 1."""
    first, second = boxes[:, None], others[None]
    shared = (first[..., 2:].minimum(second[..., 2:]) - first[..., :2].maximum(second[..., :2])).clamp_min(0).prod(-1)
    areas = [(boxes[..., 2:] - boxes[..., :2]).clamp_min(0).prod(-1) for boxes in (first, second)]
    return (shared / (areas[0] + areas[1] - shared)).where((first != second).any(-1), 1.0)
