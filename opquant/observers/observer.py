"""One observer for each point of a blueprint, and the session that they share."""

from collections.abc import Callable, Iterator
from dataclasses import fields
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import FakeQuantizeBase, ObserverBase

from opquant.calibration import histogram, statistics
from opquant.calibration.blueprint import Activation, Blueprint, Point
from opquant.calibration.encodings import Choices, Encodings
from opquant.calibration.findings import findings
from opquant.calibration.masks import Peaks
from opquant.calibration.statistics import Calibration, Statistics
from opquant.core import diagnostics
from opquant.core import graph as fx
from opquant.core.devices import follow_inputs
from opquant.core.diagnostics import Diagnostic
from opquant.core.formats import Format
from opquant.core.process_group import ProcessGroup
from opquant.export import emit

FINDINGS = "opquant_findings"  # in the converted module's meta: the diagnostics that come from the statistics
PLANNED = "opquant_planned"  # in the prepared module's meta: the graph that it was planned from, with its weights

Value = TypeVar("Value", Statistics, Peaks)


class Store:
    """A reader and writer of statistics in a module's buffers, so that a state dict holds them."""

    def register(self, holder: nn.Module, value: Statistics | Peaks, device: torch.device) -> None:
        for field in fields(value):
            entry = getattr(value, field.name)
            dtype = torch.float64 if field.name == "extreme_sums" else None
            holder.register_buffer(field.name, torch.as_tensor(entry, dtype=dtype, device=device))

    def read(self, holder: nn.Module, kind: type[Value]) -> Value:
        def plain(name: str) -> Any:
            buffer = self._buffer(holder, name)
            if name == "counts":
                return buffer.to("cpu", copy=True) if len(buffer) else None
            return tuple(buffer.tolist()) if buffer.dim() else buffer.item()

        return kind(*(plain(field.name) for field in fields(kind)))

    def write(self, holder: nn.Module, value: Statistics | Peaks) -> None:
        for field in fields(value):
            buffer, entry = getattr(holder, field.name), getattr(value, field.name)
            if buffer.numel():
                buffer.copy_(torch.as_tensor(0 if entry is None else entry, dtype=buffer.dtype))

    def _buffer(self, holder: nn.Module, name: str) -> Tensor:
        return holder.get_buffer(name)


class Observer(ObserverBase):
    """The observer at one point. It collects statistics there, and converts to that point's q and dq nodes."""

    def __init__(self, session: "Session", point: Point, device: torch.device, constant: Tensor | None) -> None:
        format = point.format
        super().__init__(format.dtype)
        self.session, self.point = session, point
        self.constant: Tensor | None = None
        if isinstance(format, Format):
            self.quant_min, self.quant_max, self.qscheme = format.qmin, format.qmax, statistics.qscheme(format)
        blueprint, self.delegate = session.blueprint, None
        tie = blueprint.ties[point.tie] if isinstance(point, Activation) else None
        if tie is not None and isinstance(point, Activation):
            self.softmaxes = nn.ModuleList(nn.Module() for _ in point.softmaxes)
            for holder in self.softmaxes:
                session.store.register(holder, Peaks(), device)
            self.delegate = statistics.foreign_observer(tie) if tie.sources[0] == point.name else None
        if self.is_watched:
            bins = histogram.BINS if tie and tie.needs_histogram else 0
            session.store.register(self, Statistics(counts=torch.zeros(bins, dtype=torch.int64)), device)
        if constant is not None:
            self.take(constant)

    @property
    def is_watched(self) -> bool:
        return self.point.name in self.session.blueprint.watched

    @property
    def statistics(self) -> Statistics:
        return self.session.store.read(self, Statistics)

    def forward(self, values: Tensor) -> Tensor:
        if self.constant is not None:
            self.constant = values.detach()
        elif self.is_watched:
            self.observe(values.detach())
        self.observe_scores(values.detach())
        return values

    def observe(self, values: Tensor, earlier: Statistics | None = None) -> None:
        """Add a batch to the `earlier` statistics, by default the observer's own, and store the sum."""
        session, point = self.session, self.point
        first = session.blueprint.ties[point.tie].sources[0] if isinstance(point, Activation) else point.name
        delegate = session.observers.get(first, self).delegate
        if delegate is not None and isinstance(point, Activation) and not point.is_constant:
            session.foreign.pop(point.tie, None)
        seen = statistics.observed(session.blueprint, point, values, delegate)
        session.store.write(self, (earlier or self.statistics) + seen)

    def observe_scores(self, values: Tensor) -> None:
        """Add a batch to the `Peaks` of each softmax that reads this point."""
        store, softmaxes = self.session.store, self.session.blueprint.softmaxes
        for name, holder in self.peak_holders():
            store.write(holder, store.read(holder, Peaks) + Peaks.of(values, softmaxes[name].dim))

    def peak_holders(self) -> Iterator[tuple[str, nn.Module]]:
        """Yield the name of each softmax that reads this point, with the module that holds its `Peaks`."""
        return (
            zip(self.point.softmaxes, self.softmaxes, strict=True) if isinstance(self.point, Activation) else iter(())
        )

    def take(self, constant: Tensor) -> None:
        """Set the constant at this point, and forget the statistics of its earlier values."""
        self.constant = constant.detach()
        if self.is_watched:
            self.observe(self.constant, Statistics())
        else:
            statistics.require_finite(self.point, self.constant)

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        encoding = self.session.encodings()[self.point.name]
        return torch.atleast_1d(encoding.scale), torch.atleast_1d(encoding.zero_points)

    def convert(self, model: GraphModule, node: Node) -> None:
        """Replace `node` by q and dq nodes. torchao calls this hook once for each of this observer's nodes."""
        emit.apply(model, node, self.point, self.session.settle(model))
        self.session.count_converted(model)
        if self.constant is not None:
            # The converted graph's annotations keep the observers alive; they must not keep the float weights too.
            self.constant = torch.empty(0)

    def extra_repr(self) -> str:
        return f"{self.point.name}: {self.point.format}"


class Session:
    """The observers of one prepared graph. `choices` are those of the accuracy algorithms or of training."""

    def __init__(
        self,
        blueprint: Blueprint,
        tensors: Callable[[str], Node],
        choices: Choices,
        finish: Callable[[GraphModule], None] | None = None,
    ) -> None:
        self.blueprint, self.choices, self.store = blueprint, choices, Store()
        self._finish, self._unconverted = finish, 0
        self.findings: list[Diagnostic] = []
        self.observers: dict[str, Observer] = {}
        self.foreign: dict[str, tuple[float, int]] = {}  # loaded, until the observer of such a tie sees data itself
        self._settled: Encodings | None = None
        for name, point in blueprint.points.items():
            tensor = tensors(name)
            constant = fx.stored(tensor) if fx.is_constant(tensor) else None
            self.observers[name] = Observer(self, point, fx.value(tensor).device, constant)

    @property
    def calibration(self) -> Calibration:
        watched = [(key, self.observers[name].statistics) for name, key in self.blueprint.watched.items()]
        tensors = dict(sorted(watched, key=lambda pair: pair[1].counts is not None))  # of two, the one with a histogram
        holders = (pair for observer in self.observers.values() for pair in observer.peak_holders())
        peaks = {name: self.store.read(holder, Peaks) for name, holder in holders}
        foreign = {
            observer.point.tie: statistics.calculated(observer.delegate)
            for observer in self.observers.values()
            if observer.delegate is not None and observer.statistics.batches and isinstance(observer.point, Activation)
            if observer.point.tie not in self.foreign
        }
        return Calibration(tensors, peaks, foreign | self.foreign)

    def load(self, calibration: Calibration) -> None:
        """Replace all collected statistics by those of `calibration`, except for the constants'."""
        self.foreign = dict(calibration.foreign)
        for name, observer in self.observers.items():
            if observer.is_watched and observer.constant is None:
                self.store.write(observer, calibration.tensors.get(self.blueprint.watched[name], Statistics()))
            for softmax, holder in observer.peak_holders():
                self.store.write(holder, calibration.peaks.get(softmax, Peaks()))

    def merge(self, processes: ProcessGroup, *, peaks_only: bool = False) -> None:
        """Combine the statistics of all processes, so that each has those of all their batches.

        With `peaks_only`, only the softmaxes' peaks are combined.
        """
        if processes.size > 1:
            local = self.calibration
            first, *others = processes.gather(Calibration(peaks=local.peaks) if peaks_only else local)
            self.load(Calibration(local.tensors) | sum(others, first))

    def encodings(self) -> Encodings:
        """Return the encodings for the data seen so far, or the settled ones once converting has begun."""
        return self._settled or Encodings(self.blueprint, self.calibration, self._constant, self.choices)

    def settle(self, model: GraphModule) -> Encodings:
        """Fix every encoding before the first edit, so that an error leaves the prepared model usable."""
        if self._settled is None:
            self._unconverted = 0
            for node in model.graph.find_nodes(op="call_module"):
                observer = getattr(fx.held(node), "observer", fx.held(node))
                if isinstance(observer, Observer) and observer.session is self:
                    self._unconverted += 1
                    if fx.is_constant(node.args[0]):
                        observer.take(fx.stored(node.args[0]))
            encodings = self.encodings()
            encodings.static()
            self._settled, self.findings = encodings, findings(encodings, forecasts=True)
            follow_inputs(model)
            model.meta[FINDINGS] = self.findings
            model.meta.pop(PLANNED, None)
            diagnostics.warn(self.findings, "opquant.validate")
        return self._settled

    def count_converted(self, model: GraphModule) -> None:
        """Count one observer node as converted, and call the target's `finish` after the last.

        torchao has no hook at the end of converting, so the last observer stands in for one.
        """
        self._unconverted -= 1
        if not self._unconverted and self._finish is not None:
            self._finish(model)

    def _constant(self, name: str) -> Tensor:
        constant = self.observers[name].constant
        assert constant is not None
        return constant


def sessions(prepared: nn.Module) -> list[Session]:
    """Return each distinct session that the observers in `prepared` belong to."""
    return list(dict.fromkeys(module.session for module in prepared.modules() if isinstance(module, Observer)))


def is_prepared(module: nn.Module) -> bool:
    """Tell whether any quantizer's observers are in `module`."""
    return any(isinstance(inner, ObserverBase | FakeQuantizeBase) for inner in module.modules())
