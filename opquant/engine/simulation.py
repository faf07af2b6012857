"""The simulation: a state's float graph, run so that it computes what the converted graph will."""

import functools
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from opquant.analysis.outline import Outline, as_returned, nodes_of
from opquant.calibration.blueprint import Activation, Point
from opquant.calibration.encodings import Choices, Encodings
from opquant.core.torch_private import pytree
from opquant.engine.calibrating import Calibrator
from opquant.engine.context import Context
from opquant.engine.executor import IN_FLOAT, Executor, Hook, Values
from opquant.engine.fake_quantizer import FakeQuantizer, rounding_points, uncalibrated
from opquant.engine.float_model import FloatModel
from opquant.engine.held import held
from opquant.engine.layers import Layer, layers
from opquant.engine.listening import listened
from opquant.engine.objective import Objective, OwnObjective, Term
from opquant.engine.samples import Sample
from opquant.engine.thresholds import WIDE_BITS
from opquant.planning.plan import Plan, Slot
from opquant.planning.state import State


@dataclass(frozen=True, eq=False)
class Simulation:
    """A read-only view of a state on a context's samples: its layers, its encodings and its loss.

    Statistics and float outputs are measured when they are first needed. `points` holds the places at which rounding
    changes values. `layers` are those of `all_layers` whose weights a step may change: the others lie on the grid of
    their format already.
    """

    context: Context
    state: State
    floats: FloatModel
    calibrator: Calibrator
    layers: Mapping[Node, Layer]
    all_layers: Mapping[Node, Layer]
    points: Mapping[Slot, Point]

    @classmethod
    def of(cls, context: Context, state: State, floats: FloatModel) -> "Simulation":
        calibrator = Calibrator(context, state, floats)
        kept, every = held(state.plan, floats), layers(state.plan, context.device)
        free = {node: layer for node, layer in every.items() if (layer.weight, node) not in kept}
        return cls(context, state, floats, calibrator, free, every, rounding_points(state.plan))

    def choosing(self, choices: Choices) -> "Simulation":
        """Return the simulation with these further choices, at almost no cost."""
        return replace(self, state=replace(self.state, choices={**self.state.choices, **choices}))

    @property
    def plan(self) -> Plan:
        return self.state.plan

    @property
    def executor(self) -> Executor:
        return self.floats.executor

    @property
    def sizes(self) -> Mapping[Node, int]:
        """The number of elements of each tensor, for the first sample."""
        return self.floats.sizes

    @property
    def outputs(self) -> list[Node]:
        return nodes_of(self.executor.output)

    @property
    def room_for_outputs(self) -> int:
        """The number of samples whose outputs fit into the memory budget, and at least one."""
        size = sum(self.sizes.get(output, 0) for output in self.outputs) * torch.float32.itemsize
        return max(self.context.budget.outputs // max(size, 1), 1)

    @functools.cached_property
    def encodings(self) -> Encodings:
        """The encoding of each point. Reading it first calibrates whatever lacks statistics."""
        return self.calibrator.encodings.choosing(self.state.choices)

    @functools.cached_property
    def quantized(self) -> FakeQuantizer:
        """The hook with which the executor simulates the quantized model, with the policy's shortcuts."""
        policy, weights = self.context.policy, self.executor.weights
        points = {slot: point for slot, point in self.points.items() if not (policy.skips_wide and _is_wide(point))}
        if policy.skips_wide and policy.is_quick and not self.needs_ranges:
            return uncalibrated(points, self.calibrator.constant, self.state.choices, self.floats.scales, weights)
        return FakeQuantizer(points, self.encodings, weights)

    @property
    def needs_ranges(self) -> bool:
        """Whether `quantized` rounds any activation to a calibrated range."""
        static = (point for point in self.points.values() if isinstance(point, Activation))
        return any(not (self.context.policy.skips_wide and _is_wide(point)) for point in static)

    def quantizing(self, only: Container[str] | None) -> FakeQuantizer:
        """Return a hook that rounds only at the points with these names, or at all points for `None`."""
        return FakeQuantizer(self.points, self.encodings, self.executor.weights, only)

    @property
    def outline(self) -> Outline:
        """What the graph says about its outputs, with the `limits` that calibration has found for them."""
        return self.context.outline.with_limits(map(self.limits, self.outputs))

    def limits(self, tensor: Node) -> tuple[float, float]:
        """Return the bounds beyond which calibration has taken the values of `tensor` for masks."""
        point, unbounded = self.plan.points.get(tensor), (-torch.inf, torch.inf)
        tie = self.plan.blueprint.ties[point.tie] if isinstance(point, Activation) else None
        return tie.limits if tie and tie.fill and any(self.encodings.ranges.pooled(tie).beyond) else unbounded

    @property
    def head(self) -> list[Layer]:
        """The layers whose inputs are judged beside the outputs. Most models have none."""
        return [layer for node, layer in self.all_layers.items() if node.name in self.context.criterion.head]

    @property
    def objective(self) -> Objective:
        """The objective on the validation samples."""

        def measure() -> Objective:
            if (inherited := self.floats.inherited) is None:
                return self.objective_on(self.context.validation)
            # An edit that keeps the outputs may still rotate the inputs of the head.
            run = functools.partial(self.judged, IN_FLOAT)
            return inherited.measured(run, keep=len(self.outputs)) if self.head else inherited

        return self.floats.cached(Objective, measure)

    def objective_on(self, samples: Sequence[Sample]) -> Objective:
        """Run the float graph on `samples`, and return an objective that compares with those results."""
        criterion, processes = self.context.criterion, self.context.processes
        terms = [*criterion.terms, *(Term(len(self.outputs) + place) for place in range(len(self.head)))]
        objective = Objective(samples, terms, processes)
        if callable(function := criterion.spec):
            structure = as_returned(self.state.graph, range(len(self.outputs)))

            def on_flat_outputs(*both: Sequence[Tensor]) -> Any:
                return function(*(pytree.tree_map_only(int, side.__getitem__, structure) for side in both))

            objective = OwnObjective(samples, terms, processes, function=on_flat_outputs)
        return objective.measured(functools.partial(self.judged, IN_FLOAT))

    def loss(self, hook: Hook | None = None) -> float:
        """Return the loss on the validation samples under `hook`, which by default simulates the quantized model."""
        return self.objective.loss(functools.partial(self.judged, hook or self.quantized))

    def judged(self, hook: Hook, samples: Sequence[Values], start: int = 0) -> Iterator[list[Tensor]]:
        """Run the graph from the position `start`. Yield each sample's outputs, followed by the inputs of the head."""
        return listened(self.executor.exact if hook is IN_FLOAT else self.executor, self.head, hook, samples, start)


def _is_wide(point: Point) -> bool:
    return isinstance(point, Activation) and point.format.bits >= WIDE_BITS
