"""Finding the cause of a poor output, and a setting that helps in a trial."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from opquant.analysis.calls import Call
from opquant.analysis.compare import Comparison
from opquant.calibration.blueprint import Point, Weight
from opquant.core.provenance import module_path
from opquant.core.schemes import Scheme
from opquant.engine.edits import Edit, applied
from opquant.engine.executor import IN_FLOAT, Hook
from opquant.engine.samples import Sample
from opquant.engine.simulation import Simulation
from opquant.engine.thresholds import SMALL_SHARE
from opquant.judging import remedies
from opquant.judging.attribution import Costs
from opquant.judging.remedies import Width, best_trial, wider_schemes
from opquant.planning.plan import node_of
from opquant.report.data import Output, Standing, Suggestion

ALIKE = 3.0  # decibels; on a few samples, two errors that are this close may differ by the chance of another grid
_CURED = 16.0  # decibels; a remedy that reaches them ends the search, though a wider one might be sound


class Remedy(NamedTuple):
    """A sentence of advice, and the setting that it names."""

    text: str
    suggestion: Suggestion | None = None


class _Trial(NamedTuple):
    setting: Suggestion
    output: Output


_UNSURE = Remedy("Give more bits to the ops that opquant.diagnose names, or leave them in float")


class Blame:
    """Finds why the output at an index is poor, by simulating it with only some points rounded or other schemes."""

    def __init__(self, sim: Simulation, index: int, judged: Sequence[tuple[Sample, Call]]) -> None:
        counted = [(sample, call) for sample, call in judged if any(call.counted)]
        self.sim, self._index = sim, index
        self._samples = sim.context.fit_subset(SMALL_SHARE, [sample for sample, _ in counted])
        self._calls = [call for _, call in counted[: len(self._samples)]]
        self._wanted = self._run(IN_FLOAT)

    def cause(self, costs: Costs) -> tuple[Point | None, Remedy]:
        """Return the point whose rounding alone costs most, and a setting that helps.

        The point is found by bisection. The first-order `costs` are for all outputs at once, and fail under the large
        errors that make an output poor, so they serve only for a model that is too large to search.
        """
        points, position = self.sim.points, self.sim.executor.position
        order = sorted(points, key=lambda slot: (position[node_of(slot)], isinstance(slot, Node)))
        suspects = list(dict.fromkeys(map(points.__getitem__, order)))
        if not suspects:
            return None, Remedy("Nothing is rounded, so check that the model gives the same result on each call")
        if self.sim.executor.is_streaming:
            return self._estimated(costs)
        while len(suspects) > 1:
            halves = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
            early, late = (self._judged(self.sim.quantizing({point.name for point in half})) for half in halves)
            # An outlier ruins the range of each tensor that it passes, and the first of those is the cause.
            suspects = halves[0] if early.part_sqnr < late.part_sqnr + (ALIKE if early.poor else 0) else halves[1]
        return suspects[0], self._remedy(suspects[0])

    def _estimated(self, costs: Costs) -> tuple[Point | None, Remedy]:
        """Decide by one run whether the weights or the activations are at fault, and return the costliest of those."""
        sim = self.sim
        weights = {slot for slot, point in sim.points.items() if isinstance(point, Weight)}
        activations = sim.points.keys() - weights
        # The weights are not rounded again, since the converted graph has taken the memory for that.
        alone = self._judged(sim.quantizing({sim.points[slot].name for slot in activations}))
        kind, suspects = "activations", activations
        if weights and not (activations and alone.poor):
            kind, suspects = "weights", weights
        slot = max((slot for slot in costs if slot in suspects), key=costs.__getitem__, default=None)
        point, present = sim.points[slot] if slot else None, self._scheme_among([node_of(slot)] if slot else [])
        for scheme in wider_schemes(sim.state.target, present):
            if getattr(Width.of(scheme), kind) > getattr(Width.of(present), kind):
                evidence = f": the activations alone leave {alone.sqnr:.0f} dB" if math.isfinite(alone.sqnr) else ""
                suggestion = remedies.setting("scheme", scheme.name, f"the {kind} cause most of the error")
                return point, Remedy(f"Pass {suggestion.python}{evidence}", suggestion)
        return point, _UNSURE

    def _remedy(self, point: Point) -> Remedy:
        """Simulate wider schemes, and return the cheapest that cures the output, or else the one that helps most."""
        trials = (
            _Trial(setting, self._judged(applied(self.sim, Edit(schemes=schemes)).quantizing(None)))
            for setting, schemes in self._settings(point)
        )
        best = best_trial(
            (trial for trial in trials if not trial.output.poor),
            decibels=lambda trial: trial.output.part_sqnr,
            is_enough=lambda trial: trial.output.standing is Standing.SOUND or trial.output.part_sqnr >= _CURED,
        )
        if best is None:
            return _UNSURE
        setting, output = best
        outcome = f"gives {output.level}" if math.isfinite(output.sqnr) else "shows no error"
        return Remedy(f"Pass {setting.python}, which {outcome}", replace(setting, reason=f"in a trial, it {outcome}"))

    def _settings(self, point: Point) -> Iterator[tuple[Suggestion, dict[Node, Scheme]]]:
        """Yield the settings to try, cheapest first, each with the schemes that it gives to nodes.

        Each wider scheme is tried on the module at fault alone, and then on all ops that no selector names.
        """
        sim = self.sim
        in_module = [node for node in sim.plan.ops if point.module and module_path(node) == point.module]
        free = [node for node in sim.plan.ops if sim.state.scheme_of(node)]
        for scheme in wider_schemes(sim.state.target, self._scheme_among(in_module)):
            if in_module and len(in_module) < len(sim.plan.ops):
                yield remedies.override(point.module, scheme.name), dict.fromkeys(in_module, scheme)
            if free:
                yield remedies.setting("scheme", scheme.name), dict.fromkeys(free, scheme)

    def _scheme_among(self, nodes: Sequence[Node]) -> Scheme:
        """Return the scheme of the first of `nodes` that has one, or else that of the first quantized op."""
        plan = self.sim.plan
        return next(filter(None, (plan.requests[node].scheme for node in (*nodes, *plan.ops) if node in plan.requests)))

    def _judged(self, hook: Hook) -> Output:
        outline, objective = self.sim.outline, self.sim.context.criterion.name
        return Comparison.of(outline, self._calls, self._wanted, self._run(hook), objective).outputs()[self._index]

    def _run(self, hook: Hook) -> list[list[Tensor]]:
        executor = self.sim.executor.exact
        torch.default_generator.manual_seed(self.sim.context.seed)
        return list(map(executor.outputs, executor.run_all(self._samples, lambda _: hook)))
