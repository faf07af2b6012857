"""Finding the cause of a poor output, and a setting that helps in a trial."""

import math
from collections.abc import Iterator, Mapping, Sequence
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
from opquant.planning.plan import Slot, node_of
from opquant.report import suggestions
from opquant.report.data import Output, Standing, Suggestion

ALIKE = 3.0  # decibels; on a few samples, two errors that are this close may differ by the chance of another grid
_CURED = 16.0  # decibels; a remedy that reaches them ends the search, though a wider one might be sound


class Remedy(NamedTuple):
    """A sentence of advice, and the setting that it names."""

    text: str
    suggestion: Suggestion | None = None


_UNSURE = Remedy("Give more bits to the ops that opquant.diagnose names, or leave them in float")


class Blame:
    """Finds why the output at an index is poor, by simulating it with only some points rounded or other schemes."""

    def __init__(self, sim: Simulation, index: int, judged: Sequence[tuple[Sample, Call]]) -> None:
        counted = [(sample, call) for sample, call in judged if any(call.counted)]
        self.sim, self._index = sim, index
        self._samples = sim.context.fit_subset(SMALL_SHARE, [sample for sample, _ in counted])
        self._calls = [call for _, call in counted[: len(self._samples)]]
        self._wanted = self._run(IN_FLOAT)

    def cause(self, levels: Mapping[str, float]) -> tuple[Point | None, Remedy]:
        """Return the point whose rounding alone costs most, found by bisection, and a setting that helps.

        `levels` holds the SQNR at each op in decibels, by the node's name.
        """
        points, position = self.sim.points, self.sim.executor.position
        order = sorted(points, key=lambda slot: (position[node_of(slot)], isinstance(slot, Node)))
        suspects = list(dict.fromkeys(map(points.__getitem__, order)))
        if not suspects:
            return None, Remedy("Nothing is rounded, so check that the model gives the same result on each call")
        if self.sim.executor.is_streaming:
            return self._estimate(levels)
        while len(suspects) > 1:
            halves = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
            early, late = (self._judged(self.sim.quantizing({point.name for point in half})) for half in halves)
            # An outlier ruins the range of each tensor that it passes, and the first of those is the cause.
            suspects = halves[0] if early.part_sqnr < late.part_sqnr + (ALIKE if early.poor else 0) else halves[1]
        return suspects[0], self._remedy(suspects[0])

    def _estimate(self, levels: Mapping[str, float]) -> tuple[Point | None, Remedy]:
        """Estimate the cause for a model that is too large to search.

        This decides between the weights and the activations, and then picks the op at which the error grows most.
        """
        sim = self.sim
        kinds = [
            {slot: point for slot, point in sim.points.items() if isinstance(point, Weight) == side}
            for side in (False, True)
        ]
        # The weights are not rounded again, since the converted graph has taken the memory for that.
        alone = self._judged(sim.quantizing({point.name for point in kinds[0].values()}))
        side = int(bool(kinds[1]) and (not alone.poor or not kinds[0]))

        def growth(slot: Slot) -> float:
            own, *before = (
                10 ** (-levels.get(node.name, math.inf) / 10)
                for node in (node_of(slot), *node_of(slot).all_input_nodes)
            )
            return own - max(before, default=0.0)

        slot = max(kinds[side], key=growth)
        request = sim.plan.requests.get(node_of(slot))
        present = (request and request.scheme) or next(
            filter(None, (each.scheme for each in sim.plan.requests.values()))
        )
        wider = [
            scheme
            for scheme in sim.state.target.schemes
            if _is_wider(scheme, present) and _bits(scheme)[side] > _bits(present)[side]
        ]
        if not wider:
            return kinds[side][slot], _UNSURE
        evidence = f": the activations alone leave {alone.sqnr:.0f} dB" if math.isfinite(alone.sqnr) else ""
        reason = f"the {'weights' if side else 'activations'} cause most of the error"
        suggestion = suggestions.setting("scheme", min(wider, key=_bits).name, reason)
        return kinds[side][slot], Remedy(f"Pass {suggestion.python}{evidence}", suggestion)

    def _remedy(self, point: Point) -> Remedy:
        best: tuple[Output, Suggestion] | None = None
        for tried, schemes in self._settings(point):
            widened = applied(self.sim, Edit(schemes=schemes))
            output = self._judged(widened.quantizing(None))
            if not output.poor and (best is None or output.part_sqnr > best[0].part_sqnr + 1):
                best = output, tried
                if output.standing is Standing.SOUND or output.part_sqnr >= _CURED:
                    break
        if best is None:
            return _UNSURE
        output, setting = best
        outcome = f"gives {output.level}" if math.isfinite(output.sqnr) else "shows no error"
        return Remedy(f"Pass {setting.python}, which {outcome}", replace(setting, reason=f"in a trial, it {outcome}"))

    def _settings(self, point: Point) -> Iterator[tuple[Suggestion, dict[Node, Scheme]]]:
        """Yield the settings to try, cheapest first, each with the schemes that it gives to nodes.

        Each wider scheme is tried on the module at fault alone, and then on all ops that no selector names.
        """
        sim = self.sim
        in_module = [node for node in sim.plan.ops if point.module and module_path(node) == point.module]
        free = [node for node in sim.plan.ops if sim.state.scheme_of(node)]
        present = next(filter(None, (sim.plan.requests[node].scheme for node in (*in_module, *sim.plan.ops))))
        wider = (each for each in sim.state.target.schemes if each != present and _is_wider(each, present))
        for scheme in sorted(wider, key=lambda each: (_bits(each)[1], _bits(each)[0])):
            if in_module and len(in_module) < len(sim.plan.ops):
                yield suggestions.override(point.module, scheme.name), dict.fromkeys(in_module, scheme)
            if free:
                yield suggestions.setting("scheme", scheme.name), dict.fromkeys(free, scheme)

    def _judged(self, hook: Hook) -> Output:
        outline, objective = self.sim.outline, self.sim.context.criterion.name
        return Comparison.of(outline, self._calls, self._wanted, self._run(hook), objective).outputs()[self._index]

    def _run(self, hook: Hook) -> list[list[Tensor]]:
        executor = self.sim.executor.exact
        torch.default_generator.manual_seed(self.sim.context.seed)
        return list(map(executor.outputs, executor.run_all(self._samples, lambda _: hook)))


def _bits(scheme: Scheme) -> tuple[int, int]:
    return scheme.activation_bits or 32, scheme.weight_bits or 32


def _is_wider(scheme: Scheme, than: Scheme) -> bool:
    return all(ours >= theirs for ours, theirs in zip(_bits(scheme), _bits(than), strict=True))
