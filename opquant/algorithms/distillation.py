"""Knowledge distillation: quantization-aware training of the whole model, with its float self as the teacher.

It trains the weights' codes and scales, the biases and the ranges. The loss is on the outputs and on some layers'
inputs, which tell far more per sample.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from opquant.algorithms.clipping import tunable
from opquant.algorithms.trainer import (
    MOST_OFFSET,
    LearnedBias,
    LearnedConstant,
    LearnedRange,
    LearnedWeight,
    Trainer,
    mean_gradients,
    shuffled,
)
from opquant.analysis.losses import KLDivergence, SquaredError
from opquant.calibration.encodings import Choice, Rounded
from opquant.core.errors import require_number
from opquant.engine.executor import IN_FLOAT, ChainedHook, Hook
from opquant.engine.layers import as_rows, by_weight
from opquant.engine.objective import Objective, Term
from opquant.engine.samples import Sample
from opquant.engine.simulation import Simulation
from opquant.engine.steps import Step, register
from opquant.engine.thresholds import CLEAR_GAIN
from opquant.engine.workbench import Workbench
from opquant.planning.plan import Slot

_EXAMPLES_PER_UPDATE = 8  # with fewer, the gradients' noise moves codes by chance
_FEWEST_UPDATES, _MOST_UPDATES = 100, 2000  # for a code to cross its interval, and to end within an hour on a CPU
_FEATURES = 8  # how many layers, evenly spread, have their inputs compared with the teacher's; more tell little new
# The trainer's rate times the root of the number of updates, at which noise alone moves an 8-bit code by a fifth of a
# step. A code that changes by chance costs so much that only a steady gradient may move it.
_RATE = 0.015


@register
@dataclass(frozen=True)
class Distill(Step):
    """Train all layers at once, with the float model as the teacher.

    Attributes:
        updates: the optimizer's steps. The default makes two passes over the samples, in 100 to 2,000 updates.
        rate: a factor on all learning rates.
        seed: decides the order of the samples.
    """

    name, cost, max_loss_ratio = "distill", 10.0, CLEAR_GAIN
    updates: int | None = None
    rate: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        require_number("updates", 1 if self.updates is None else self.updates, 1, math.inf, whole=True)
        require_number("rate", self.rate, 1e-6, 1e3)
        require_number("seed", self.seed, 0, 2**63 - 1, whole=True)

    def apply(self, bench: Workbench) -> str | None:
        sim = bench.simulation
        if not sim.all_layers:
            return None
        examples = sum(map(_examples, bench.fit))
        per_update = min(max(round(_EXAMPLES_PER_UPDATE * len(bench.fit) / examples), 1), len(bench.fit))
        updates = self.updates or min(max(2 * len(bench.fit) // per_update, _FEWEST_UPDATES), _MOST_UPDATES)
        teacher, judge, generator = _Teacher(sim), _Judge(sim), sim.context.generator(f"distill {self.seed}")
        trainer = _student(sim, teacher.spans, updates, self.rate * _RATE / math.sqrt(updates), generator)
        order, processes = shuffled(bench.fit, generator), sim.context.processes

        def gradients(hook: Hook, tensors: Sequence[Tensor]) -> list[Tensor]:
            samples = list(itertools.islice(order, max(per_update, processes.size)))
            for sample in samples[processes.rank :: processes.size]:
                with torch.enable_grad():
                    if (loss := teacher.loss(sample, hook)).requires_grad:
                        loss.backward()
            return mean_gradients(tensors, processes)

        for update in sim.context.progress.track(range(1, updates + 1)):
            trainer.update(gradients)
            if update in (updates // 2, updates):  # on few samples, the later half may only overfit
                judge.consider(trainer.choices(), update)
        bench.choose(judge.best)
        return f"{judge.best_at} of {updates} updates" if judge.best_at else f"{updates} updates gained nothing"


class _Teacher:
    """The float model, and the loss against it. Each part is a mean noise power over the signal's."""

    def __init__(self, sim: Simulation) -> None:
        self._sim, layers = sim, list(sim.all_layers.values())
        spread = layers[::-1][:: math.ceil(len(layers) / _FEATURES)]
        self._features = {(layer.input, layer.node) for layer in (*spread, *layers[-2:])}
        self._terms = [term for term in sim.objective.terms if term.output < len(sim.outputs)]
        self._limits = list(map(sim.limits, sim.outputs))
        self._powers: dict[Any, float] = {}
        moments: dict[Node, Tensor] = {}
        counts = itertools.accumulate(map(_examples, sim.context.fit), initial=0)
        first = [
            sample for sample, before in zip(sim.context.fit, counts, strict=False) if before < 2 * _EXAMPLES_PER_UPDATE
        ]

        def noting(slot: Slot, value: Any) -> Any:
            if isinstance(slot, Node) and slot in sim.all_layers:
                rows = as_rows(value, sim.all_layers[slot].channel_axis)
                moments[slot] = moments.get(slot, 0) + torch.stack((rows.mean(0), rows.square().mean(0))) / len(first)
            return value

        for sample in first:
            wanted = self._run(sample, ChainedHook(IN_FLOAT, noting))
            for key, _, _, power in self._parts(sample, wanted, wanted):
                self._powers[key] = self._powers.get(key, 0.0) + float(power) / len(first)
        # By layer, the span of each channel of its result: three standard deviations to each side.
        self.spans = {
            node: 6 * (square - mean.square()).clamp_min(0).sqrt() for node, (mean, square) in moments.items()
        }

    def loss(self, sample: Sample, student: Hook) -> Tensor:
        with torch.no_grad():
            wanted = self._run(sample, IN_FLOAT)
        parts = self._parts(sample, wanted, self._run(sample, student))
        return sum((weight * noise / (self._powers.get(key) or 1) for key, weight, noise, _ in parts), torch.zeros(()))

    def _run(self, sample: Sample, hook: Hook) -> dict[Any, Tensor]:
        """Run the sample, and return the features by their edges and the outputs by their indices."""
        seen: dict[Any, Tensor] = {}

        def noting(slot: Slot, value: Any) -> Any:
            return seen.setdefault(slot, value) if slot in self._features else value

        end = self._sim.executor.run(sample, ChainedHook(hook, noting))
        return seen | dict(enumerate(self._sim.executor.outputs(end)))

    def _parts(
        self, sample: Sample, wanted: Mapping[Any, Tensor], got: Mapping[Any, Tensor]
    ) -> Iterator[tuple[Any, float, Tensor, Tensor]]:
        """Yield the key, weight, noise power and signal power of each part of the loss.

        The outputs together weigh as much as the features.
        """
        for edge in (key for key in wanted if key in self._features and wanted[key].shape == got[key].shape):
            yield edge, 1 / len(self._features), *SquaredError().for_training(sample, wanted[edge], got[edge])
        total = sum(term.weight for term in self._terms)
        for place, term in enumerate(self._terms):
            exact, rounded, loss = wanted[term.output], got[term.output], term.loss
            if exact.is_floating_point() and exact.shape == rounded.shape and exact.numel():
                plain = loss if isinstance(loss, SquaredError) else SquaredError(self._limits[term.output])
                yield place, term.weight / total, *plain.for_training(sample, exact, rounded)
                if isinstance(loss, KLDivergence):
                    yield (place, "KL"), term.weight / total, *loss.for_training(sample, exact, rounded)


def _student(
    sim: Simulation, spans: Mapping[Node, Tensor], updates: int, rate: float, generator: torch.Generator
) -> Trainer:
    """Return the trainer of all weights and biases, and of the ranges that no step has chosen or built on."""
    constants: list[LearnedConstant] = []
    for calls in by_weight(sim.layers):
        dither = torch.empty(calls[0].shape).uniform_(-MOST_OFFSET, MOST_OFFSET, generator=generator)
        constants.append(LearnedWeight(sim, calls, dither, least_travel=4))  # with BRECQ's 2, 4-bit codes hardly move
    constants += [LearnedBias(sim, layer, spans[node]) for node, layer in sim.all_layers.items() if layer.bias_point]
    # A range that a step has chosen gains no more. Moving any range would undo the weights that were fitted to it.
    is_fitted = any(isinstance(choice, Rounded) for choice in sim.state.choices.values())
    free = {tie.name: tie for tie in tunable(sim).values() if not (is_fitted or tie.name in sim.state.choices)}
    return Trainer(sim, constants, [LearnedRange(sim, tie) for tie in free.values()], updates, lambda _: rate)


class _Judge:
    """A record of the `best` choices on the validation samples. Choices that raise the squared error are refused."""

    def __init__(self, sim: Simulation) -> None:
        terms = [Term(index, SquaredError(sim.limits(output))) for index, output in enumerate(sim.outputs)]
        plain = Objective(sim.context.validation, terms, sim.context.processes).measured(
            functools.partial(sim.judged, IN_FLOAT)
        )
        self._sim, self._objectives = sim, (sim.objective, plain)
        self.best: Mapping[str, Choice] = {}
        self.best_at = 0
        self._least, self._squared_at_start = self._losses(sim)

    def consider(self, choices: Mapping[str, Choice], update: int) -> None:
        loss, squared = self._losses(self._sim.choosing(choices))
        if loss < self._least and squared <= self._squared_at_start:
            self.best, self.best_at, self._least = choices, update, loss

    def _losses(self, sim: Simulation) -> list[float]:
        return [objective.loss(functools.partial(sim.judged, sim.quantized)) for objective in self._objectives]


def _examples(sample: Sample) -> int:
    """Return the sample's batch size, as far as its inputs show it."""
    sizes = [
        len(value)
        for node, value in sample.items()
        if node.op == "placeholder" and isinstance(value, Tensor) and value.dim()
    ]
    return max(sizes[0] if sizes else 1, sample.count)
