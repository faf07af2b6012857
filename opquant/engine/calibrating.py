"""Collecting the statistics that a plan still lacks. The graph runs only as far as they require."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from opquant.calibration import statistics
from opquant.calibration.blueprint import Activation, Bias, Point
from opquant.calibration.encodings import Encodings
from opquant.calibration.masks import Peaks
from opquant.calibration.statistics import Calibration, Statistics
from opquant.core import constants
from opquant.core import graph as fx
from opquant.core.errors import QuantizationError
from opquant.core.process_group import ProcessGroup
from opquant.core.progress import Progress
from opquant.engine.context import Context
from opquant.engine.executor import IN_FLOAT, ChainedHook, Executor
from opquant.engine.float_model import FloatModel
from opquant.engine.samples import Sample
from opquant.planning.plan import Plan, Slot, tensor_of
from opquant.planning.state import State


class Calibrator:
    """Completes a state's statistics when its encodings are first needed. `known` holds those collected so far."""

    def __init__(self, context: Context, state: State, floats: FloatModel) -> None:
        self._context, self._plan, self._floats = context, state.plan, floats
        self.known = state.calibration

    @functools.cached_property
    def encodings(self) -> Encodings:
        """The encodings that follow from calibration alone. All processes must read this together."""
        context, processes = self._context, self._context.processes
        collector = Collector(self._plan, self.known)
        own = context.calibration_samples[processes.rank :: processes.size]
        collector.collect(self._floats.executor, own, context.progress)
        seen, of_constants = collector.total(processes)
        if not context.policy.is_quick:
            seen += self._floats.unheld.only(seen.tensors, seen.peaks)
        self.known |= seen | of_constants
        return Encodings(self._plan.blueprint, self.known, self.constant, fitted=self._floats.scales)

    @property
    def constant(self) -> Callable[[str], Tensor]:
        """A function that returns the float values at a point. It does not keep this calibrator alive."""
        return functools.partial(_constant, self._plan, self._context.device)


def _constant(plan: Plan, device: torch.device, name: str) -> Tensor:
    node, is_bias = plan.constant_nodes[name], isinstance(plan.blueprint.points[name], Bias)
    return fx.stored(node).detach() if is_bias else constants.compact(node, device)


class Collector:
    """Accumulates statistics at the points of a plan, except for those that are already `known`."""

    def __init__(self, plan: Plan, known: Calibration) -> None:
        self._blueprint = blueprint = plan.blueprint
        self._foreign = {
            name: observer for name, tie in blueprint.ties.items() if (observer := statistics.foreign_observer(tie))
        }
        self._tensors: dict[str, Statistics] = {}
        self._peaks: dict[str, Peaks] = {}
        watched = {point.name: (tensor_of(slot), point) for slot, point in plan.points.items()}
        # Of several points with one key, one with a histogram serves all. A foreign observer must see each.
        chosen = {
            name if self._foreign else key: watched[name]
            for name, key in sorted(
                blueprint.watched.items(), key=lambda pair: self._needs_histogram(watched[pair[0]][1])
            )
            if self._foreign or not self._is_known(watched[name][1], known.tensors.get(key))
        }
        self._wanted: dict[Node, list[Point]] = {}
        for tensor, point in chosen.values():
            if fx.is_constant(tensor):
                self._observe(point, fx.stored(tensor).detach())
            else:
                self._wanted.setdefault(tensor, []).append(point)
        self._softmaxes = {
            (node.all_input_nodes[0], node): node.name
            for node in plan.ops
            if node.name in blueprint.softmaxes and node.name not in known.peaks
        }
        self._constants, self._tensors = self._tensors, {}

    def collect(self, executor: Executor, samples: Sequence[Sample], progress: Progress | None = None) -> None:
        """Run the float graph on `samples`, and add their values to the statistics."""
        last = [executor.position[node] for node in (*self._wanted, *(edge[1] for edge in self._softmaxes))]
        samples = [member for sample in samples for member in sample.members] if self._foreign else samples
        ordered = sorted(samples, key=lambda sample: sample.origin[0] if self._foreign and sample.origin else 0)
        stop = max(last, default=-1) + 1

        def watching(sample: Sample) -> ChainedHook:
            return ChainedHook(IN_FLOAT, functools.partial(self._seen, sample.count))

        runs = executor.run_all(ordered, watching, 0, stop, Sample.explained)
        try:
            for _ in progress.track(runs, len(samples), share=0.3) if progress and last else runs:
                pass
        except QuantizationError:
            if any(sample.packed for sample in samples):  # to name the batch
                self.collect(executor, [member for sample in samples for member in sample.members])
            raise

    def total(self, processes: ProcessGroup) -> tuple[Calibration, Calibration]:
        """Return the statistics of the samples, summed over all processes, and the statistics of the constants."""
        sources = (self._blueprint.ties[name].sources[0] for name in self._foreign)
        seen = [name for name in sources if self._blueprint.watched[name] in self._tensors | self._constants]
        ties = (self._blueprint.activations[name].tie for name in seen) if self._tensors else ()
        own = Calibration(self._tensors, self._peaks, {tie: statistics.calculated(self._foreign[tie]) for tie in ties})
        return sum(processes.gather(own), Calibration()), Calibration(self._constants)

    def _seen(self, count: int, slot: Slot, value: Any) -> Any:
        if isinstance(slot, Node):
            for point in self._wanted.get(slot, ()):
                self._observe(point, value, count)
        elif name := self._softmaxes.get(slot):
            self._peaks[name] = self._peaks.get(name, Peaks()) + Peaks.of(value, self._blueprint.softmaxes[name].dim)
        return value

    def _observe(self, point: Point, values: Any, count: int = 1) -> None:
        key, foreign = self._blueprint.watched[point.name], self._foreign.get(getattr(point, "tie", ""))
        self._tensors[key] = self._tensors.get(key, Statistics()) + statistics.observed(
            self._blueprint, point, values, foreign, count
        )

    def _needs_histogram(self, point: Point) -> bool:
        return isinstance(point, Activation) and self._blueprint.ties[point.tie].needs_histogram

    def _is_known(self, point: Point, known: Statistics | None) -> bool:
        return known is not None and (known.counts is not None or not self._needs_histogram(point))
