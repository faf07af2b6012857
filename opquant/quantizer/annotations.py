"""Writing a plan as torchao's annotations."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from torch.fx import Node
from torchao.quantization.pt2e import ObserverBase
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation, QuantizationSpec, SharedQuantizationSpec

from opquant.calibration.blueprint import Point
from opquant.calibration.statistics import qscheme
from opquant.core.formats import Format, Granularity
from opquant.core.graph import ANNOTATION, is_annotated
from opquant.export.emit import mark_off_chip
from opquant.planning.plan import Plan


class _Ready:
    """An observer factory that hands torchao an existing observer.

    Observers share a session, so they must not be copied when torchao deep-copies their specs.
    """

    __name__ = "Ready"

    def __init__(self, observer: ObserverBase | None, on_use: Callable[[], None]) -> None:
        self._observer, self._on_use = observer, on_use

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Ready":
        return self

    def with_args(self, **settings: Any) -> "_Ready":
        return self

    def __call__(self) -> ObserverBase | None:
        self._on_use()
        return self._observer


@dataclass(frozen=True)
class _EdgeSpec(QuantizationSpec):
    """The spec of an edge, with one attribute that other quantizers' specs lack.

    torchao merges an edge with another quantizer's look-alike unless their specs differ in such an attribute.
    """

    scale: ClassVar[None] = None


def write(plan: Plan, observers: Mapping[str, ObserverBase], on_use: Callable[[], None] = lambda: None) -> None:
    """Annotate the plan's nodes so that torchao inserts `observers`, which are keyed by the points' names.

    A float point that has no observer is not watched. `on_use` is called when torchao takes an observer, by which time
    all quantizers have annotated the graph.
    """

    def spec_of(kind: type[QuantizationSpec], point: Point) -> QuantizationSpec:
        format, ready = point.format, _Ready(observers.get(point.name), on_use)
        if not isinstance(format, Format):
            return kind(format.dtype, ready)
        axis = None if format.granularity is Granularity.TENSOR or format.dynamic else format.axis
        return kind(format.dtype, ready, format.qmin, format.qmax, qscheme(format), axis)

    def annotation(node: Node) -> QuantizationAnnotation:
        if not is_annotated(node):
            node.meta[ANNOTATION] = QuantizationAnnotation(allow_implicit_sharing=False, _annotated=True)
        return node.meta[ANNOTATION]

    for slot, point in plan.points.items():
        if not isinstance(slot, Node):
            tensor, reader = slot
            repeated = point is plan.points.get(tensor) and plan.is_own_result(tensor)
            spec = SharedQuantizationSpec(tensor) if repeated else spec_of(_EdgeSpec, point)
            annotation(reader).input_qspec_map[tensor] = spec
        elif slot in plan.applied and (isinstance(point.format, Format) or point.name in observers):
            annotation(slot).output_qspec = spec_of(QuantizationSpec, point)
    mark_off_chip(plan.off_chip)
