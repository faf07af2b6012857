"""The hook under which a float graph computes what its converted form will."""

from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from opquant.calibration.blueprint import Activation, Bias, Blueprint, Dynamic, Floating, Point, Weight
from opquant.calibration.encodings import Choices, Encodings, Fitted, Rounded
from opquant.calibration.statistics import Calibration
from opquant.core import dynamic
from opquant.core import graph as fx
from opquant.core.fake_quant import fake_quantize
from opquant.core.in_parts import Rows
from opquant.core.scales import weight_codes
from opquant.core.spill import note_read
from opquant.engine.executor import Hook
from opquant.engine.shifts import is_rounded_shift
from opquant.engine.weights import WeightStore
from opquant.planning.floats import guards_a_pole
from opquant.planning.plan import Edge, Plan, Slot

aten = torch.ops.aten


def rounding_points(plan: Plan) -> dict[Slot, Point]:
    """Return the points at which rounding changes values, by slot.

    Other tensors lie on their grid already, or the clamp that follows rounds them. A table with one scale is rounded in
    the rows that are read. A norm's shift stays float; see `shifts`.
    """
    points: dict[Slot, Point] = {}
    for slot, point in plan.applied.items():
        is_idle = isinstance(point, Floating) or (isinstance(point, Activation) and not point.is_source)
        if not is_idle and not is_rounded_shift(plan, point):
            is_lookup = not isinstance(slot, Node) and slot[1].target is aten.embedding.default
            points[slot[1] if is_lookup and isinstance(point, Activation) else slot] = point  # type: ignore[index]
    return points


class FakeQuantizer(Hook):
    """A hook that rounds values at `points`, which come from `rounding_points`.

    With `only`, it rounds just at the points with those names.
    """

    def __init__(
        self,
        points: Mapping[Slot, Point],
        encodings: Encodings,
        weights: WeightStore,
        only: Container[str] | None = None,
    ) -> None:
        self.points = points if only is None else {slot: point for slot, point in points.items() if point.name in only}
        self._encodings, self._weights = encodings, weights
        self._grids: dict[str, tuple[float, int, int]] = {}
        self._constants: dict[str, Tensor] = {}

    def __call__(self, slot: Slot, value: Any) -> Any:
        point = self.points.get(slot)
        if point is None:
            return value
        if isinstance(point, Dynamic):
            return dynamic.rounded(value, point.format, self._encodings.clip(point.name))
        step, low, high = self.grid(point.name)
        # A target keeps a guarded divisor above zero once it is converted. 0 / 0 would leave no loss to improve.
        return fake_quantize(value, step, int(_is_guarded_divisor(slot)) if low == 0 else low, high)

    def constant(self, edge: Edge) -> Tensor | None:
        point = self.points.get(edge)
        if isinstance(point, Dynamic):
            return self(edge, self._weights.load(edge[0]))
        return None if point is None else self.rounded_constant(point)

    def rows(self, edge: Edge) -> Rows | None:
        point, device = self.points.get(edge), self._weights.device
        if not isinstance(point, Weight) or point.format.axis:
            return None
        encodings = self._encodings
        encoding, chosen = encodings[point.name], encodings.choices.get(point.name)

        def rows(places: Tensor) -> Tensor:
            own = encoding.of_rows(torch.arange(len(fx.value(edge[0]))).index_select(0, places.cpu()))
            if isinstance(chosen, Rounded):
                note_read(chosen.codes)
                return own.dequantize(chosen.codes[places.to(chosen.codes.device)].to(device))
            return own.dequantize(weight_codes(own, self._weights.rows(edge[0], places)))

        return rows if not isinstance(chosen, Rounded) or chosen.encoding is encoding else None

    def rounded_constant(self, point: Point) -> Tensor:
        name, encodings = point.name, self._encodings

        def make() -> Tensor:
            return encodings[name].dequantize(encodings.codes(name).to(self._weights.device))

        if isinstance(point, Weight):
            return self._weights.made(name, encodings[name], make)
        if name not in self._constants:
            self._constants[name] = make()
        return self._constants[name]

    def grid(self, name: str) -> tuple[float, int, int]:
        """Return an activation's step, and its lowest and highest value in steps."""
        if name not in self._grids:
            encoding = self._encodings[name]
            format, zero_point = encoding.format, int(encoding.zero_point)
            self._grids[name] = (float(encoding.scale), format.qmin - zero_point, format.qmax - zero_point)
        return self._grids[name]


def _is_guarded_divisor(slot: Slot) -> bool:
    return (
        isinstance(slot, Node) and guards_a_pole(slot) and all(op.target is aten.div.Tensor for op in fx.readers(slot))
    )


def uncalibrated(
    points: dict[Slot, Point], load: Callable[[str], Tensor], choices: Choices, fitted: Fitted, weights: WeightStore
) -> FakeQuantizer:
    """Return a fake quantizer that needs no calibration, for `points` that include no static activation.

    The biases stay float, since their scales follow from the activations' ranges.
    """
    points = {slot: point for slot, point in points.items() if not isinstance(point, Bias)}
    named = {point.name: replace(point, biases=()) if isinstance(point, Weight) else point for point in points.values()}
    return FakeQuantizer(points, Encodings(Blueprint(named, {}, {}), Calibration(), load, choices, fitted), weights)
