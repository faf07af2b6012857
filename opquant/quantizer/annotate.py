"""The one place that writes torchao's annotations."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from torch.fx import Node
from torchao.quantization.pt2e import ObserverBase
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation, QuantizationSpec, SharedQuantizationSpec

from opquant.core.formats import Granularity
from opquant.core.graph import ANNOTATION, is_annotated, results
from opquant.core.provenance import keep_off_chip
from opquant.observers.base import EncodingObserver
from opquant.quantizer.draft import Draft


class _Ready:
    """Hands torchao an observer that exists already. Observers refer to each other, and specs are deep-copied."""

    __name__ = "Ready"

    def __init__(self, observer: ObserverBase) -> None:
        self._observer = observer

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Ready":
        return self

    def with_args(self, **settings: Any) -> "_Ready":
        return self

    def __call__(self) -> ObserverBase:
        return self._observer


@dataclass(frozen=True)
class _EdgeSpec(QuantizationSpec):
    """torchao merges an edge with another quantizer's look-alike unless they differ in an attribute such as this."""

    scale: ClassVar[None] = None


def write(draft: Draft, standins: Mapping[EncodingObserver, ObserverBase]) -> None:
    """torchao gets each observer itself, or its stand-in if it has one."""

    def spec_of(kind: type[QuantizationSpec], observer: EncodingObserver) -> QuantizationSpec:
        format, ready = observer.format, _Ready(standins.get(observer, observer))
        axis = None if format.granularity is Granularity.TENSOR or format.dynamic else format.axis
        return kind(format.dtype, ready, format.qmin, format.qmax, observer.qscheme, axis)

    def annotation(node: Node) -> QuantizationAnnotation:
        if not is_annotated(node):
            node.meta[ANNOTATION] = QuantizationAnnotation(allow_implicit_sharing=False, _annotated=True)
        return node.meta[ANNOTATION]

    for slot, observer in draft.observers.items():
        if not isinstance(slot, Node):
            tensor, reader = slot
            repeated = observer is draft.observers.get(tensor) and draft.is_own_result(tensor)
            spec = SharedQuantizationSpec(tensor) if repeated else spec_of(_EdgeSpec, observer)
            annotation(reader).input_qspec_map[tensor] = spec
        elif draft.rounds_result(slot):
            annotation(slot).output_qspec = spec_of(QuantizationSpec, observer)
    for node in draft.plan.off_chip:
        for part in (node, *results(node)):
            keep_off_chip(part)
