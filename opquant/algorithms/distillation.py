"""Knowledge distillation: quantization-aware training of the whole model, with its float self as the teacher.

It trains the weights' codes and scales, the biases and the ranges. The loss is on the outputs and on some layers'
inputs, which tell far more per sample.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from opquant.algorithms.clipping import tunable
from opquant.algorithms.reconstruction import LearnedRange, StraightThrough, faded
from opquant.analysis.losses import KLDivergence, SquaredError
from opquant.calibration.encodings import Choice, Rounded
from opquant.core.errors import require_number
from opquant.engine.executor import IN_FLOAT, Then, Treatment
from opquant.engine.layers import Layer, as_rows, by_weight
from opquant.engine.objective import Objective, Term
from opquant.engine.samples import Sample
from opquant.engine.simulation import Simulation
from opquant.engine.steps import Step, register
from opquant.engine.workbench import Workbench
from opquant.planning.plan import Edge, Slot

_EXAMPLES_PER_UPDATE = 8
_PASSES, _FEWEST_UPDATES, _MOST_UPDATES = 2, 100, 2000
_FEATURES = 8  # how many layers, evenly spread, have their inputs compared with the teacher's
_SIZED_ON = 16  # examples from which each tensor's usual magnitude is measured
# Each rate is a learning rate times the root of the number of updates: about how far noise alone would move a value.
# The bias's is a share of its channel's standard deviation. The scales' and ranges' apply to logarithms.
_BIAS_RATE, _SCALE_RATE, _RANGE_RATE = 0.01, 0.003, 0.03
# The codes' rates, in steps. With `_COARSE` bits or fewer, a code that changes by chance costs so much that only a
# steady gradient may move it.
_CODE_RATE, _COARSE_CODE_RATE, _COARSE = 0.15, 0.06, 4
# The noise added to each code at the start, in steps. If all codes began in the middle of their rounding interval, they
# would all change at once, and overshoot.
_DITHER = 0.35
# The share of the updates after which the ranges stop moving. Any move of a range rounds each value anew, so the other
# parameters must settle after the ranges.
_RANGES_REST = 0.6


@register
@dataclass(frozen=True)
class Distill(Step):
    """Train all layers at once. By default it makes two passes over the samples, in 100 to 2,000 updates."""

    name, cost = "distill", 10.0
    worthwhile = 0.95  # training is noisy, and a smaller gain tends to be chance
    updates: int | None = None
    rate: float = 1.0  # a factor on all learning rates
    seed: int = 0

    def __post_init__(self) -> None:
        require_number("updates", 1 if self.updates is None else self.updates, 1, math.inf, whole=True)
        require_number("rate", self.rate, 1e-6, 1e3)
        require_number("seed", self.seed, 0, 2**63 - 1, whole=True)

    def apply(self, bench: Workbench) -> str | None:
        sim = bench.simulation
        if not bench.layers:
            return None
        examples = sum(map(_examples, bench.fit))
        per_update = min(max(round(_EXAMPLES_PER_UPDATE * len(bench.fit) / examples), 1), len(bench.fit))
        updates = self.updates or min(max(_PASSES * len(bench.fit) // per_update, _FEWEST_UPDATES), _MOST_UPDATES)
        teacher, judge, generator = _Teacher(sim), _Judge(sim), sim.context.generator(f"distill {self.seed}")
        student = _Student(sim, teacher.channels, self.rate / math.sqrt(updates), updates, generator)
        order = _shuffled(bench.fit, generator)
        for update in sim.context.progress.track(range(1, updates + 1)):
            samples = list(itertools.islice(order, max(per_update, sim.context.processes.size)))
            student.learn(teacher, samples[sim.context.processes.rank :: sim.context.processes.size])
            if update in (updates // 2, updates):  # on few samples, the later half may only overfit
                judge.consider(student.choices(), update)
        bench.choose(judge.best)
        return f"{judge.best_at} of {updates} updates" if judge.best_at else f"{updates} updates gained nothing"


class _Teacher:
    """The float model, and the loss against it. Each part is a mean noise power over the signal's."""

    def __init__(self, sim: Simulation) -> None:
        self._sim, layers = sim, list(sim.layers.values())
        spread = layers[::-1][:: math.ceil(len(layers) / _FEATURES)]
        self._features = {(layer.input, layer.node) for layer in (*spread, *layers[-2:])}
        self._terms = [term for term in sim.objective.terms if term.output < len(sim.outputs)]
        self._limits = list(map(sim.limits, sim.outputs))
        self._powers: dict[Any, float] = {}
        moments: dict[Node, Tensor] = {}
        counts = itertools.accumulate(map(_examples, sim.context.fit), initial=0)
        first = [sample for sample, before in zip(sim.context.fit, counts, strict=False) if before < _SIZED_ON]

        def noting(slot: Slot, value: Any) -> Any:
            if isinstance(slot, Node) and slot in sim.layers:
                rows = as_rows(value, sim.layers[slot].channel_axis)
                moments[slot] = moments.get(slot, 0) + torch.stack((rows.mean(0), rows.square().mean(0))) / len(first)
            return value

        for sample in first:
            wanted = self._run(sample, Then(IN_FLOAT, noting))
            for key, _, _, power in self._parts(sample, wanted, wanted):
                self._powers[key] = self._powers.get(key, 0.0) + float(power) / len(first)
        # By layer, the standard deviation of each channel of its result.
        self.channels = {node: (square - mean.square()).clamp_min(0).sqrt() for node, (mean, square) in moments.items()}

    def loss(self, sample: Sample, student: Treatment) -> Tensor:
        with torch.no_grad():
            wanted = self._run(sample, IN_FLOAT)
        parts = self._parts(sample, wanted, self._run(sample, student))
        return sum((weight * noise / (self._powers.get(key) or 1) for key, weight, noise, _ in parts), torch.zeros(()))

    def _run(self, sample: Sample, treat: Treatment) -> dict[Any, Tensor]:
        """Run the sample, and return the features by their edges and the outputs by their indices."""
        seen: dict[Any, Tensor] = {}

        def noting(slot: Slot, value: Any) -> Any:
            return seen.setdefault(slot, value) if slot in self._features else value

        end = self._sim.executor.run(sample, Then(treat, noting))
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


class _Weight:
    """A weight's codes as real numbers, and the logarithm of a factor on each channel's scales.

    It is rounded once per update, outside autograd, which would keep several copies of it for each sample.
    """

    def __init__(self, sim: Simulation, calls: Sequence[Layer], generator: torch.Generator) -> None:
        self.name, self.edges = calls[0].weight_point.name, [(call.weight, call.node) for call in calls]
        self._encoding = sim.encodings[self.name].to(sim.context.device)
        codes = sim.encodings.codes(self.name)
        self.codes = (
            torch.empty(codes.shape)
            .uniform_(-_DITHER, _DITHER, generator=generator)
            .add_(codes.cpu())
            .to(sim.context.device)
        )
        self.rate = _COARSE_CODE_RATE if self._encoding.format.bits <= _COARSE else _CODE_RATE
        self.stretch = torch.zeros_like(self._encoding.channel_scale)

    def values(self) -> Tensor:
        return self._encoding.stretched(self.stretch.exp()).dequantize(self._rounded())

    def take_gradient(self, values: Tensor) -> None:
        """Set the gradients of the codes and scales from that of `values`, by the straight-through estimator.

        The codes' gradient omits their scale as a factor, since Adam would divide it out.
        """
        self.codes.grad = gradient = torch.zeros_like(values) if values.grad is None else values.grad
        rows = (
            tensor.movedim(self._encoding.format.axis, 0).reshape(self.stretch.numel(), -1)
            for tensor in (gradient, values)
        )
        self.stretch.grad = torch.linalg.vecdot(*rows).view_as(self.stretch)

    def choice(self) -> Rounded:
        encoding = self._encoding.stretched(self.stretch.exp()).to("cpu")
        return Rounded(encoding, self._rounded().to("cpu", encoding.format.dtype))

    def _rounded(self) -> Tensor:
        return self.codes.round().clamp_(self._encoding.format.qmin, self._encoding.format.qmax)


class _Student:
    """The trained parameters of the quantized model, and their optimizer."""

    def __init__(
        self, sim: Simulation, channels: Mapping[Node, Tensor], rate: float, updates: int, generator: torch.Generator
    ) -> None:
        self._processes, self._start, self._quantized = sim.context.processes, sim.encodings, sim.quantized
        self._weights = [_Weight(sim, calls, generator) for calls in by_weight(sim.layers)]
        # A range that a step has chosen gains no more, and moving it would undo the biases that were fitted to it.
        free = (tie for tie in tunable(sim).values() if tie.name not in sim.state.choices)
        self._ranges = {tie.name: LearnedRange(sim, tie) for tie in free}
        self._sizes = {layer: channels[node] for node, layer in sim.layers.items() if layer.bias_point}
        self._shifts = {layer: torch.zeros_like(size) for layer, size in self._sizes.items()}
        stretches = [learned.stretch for learned in self._ranges.values()]
        self._learned_by_autograd = [tensor.requires_grad_() for tensor in (*self._shifts.values(), *stretches)]
        groups = [
            *(([weight.codes], weight.rate, updates) for weight in self._weights),
            ([weight.stretch for weight in self._weights], _SCALE_RATE, updates),
            (list(self._shifts.values()), _BIAS_RATE, updates),
            (stretches, _RANGE_RATE, updates * _RANGES_REST),
        ]
        settings = [{"params": tensors, "lr": group_rate * rate} for tensors, group_rate, _ in groups]
        self._optimizer = torch.optim.Adam(settings, betas=(0.9, 0.99), eps=1e-20, fused=True)
        fading: list[Callable[[int], float]] = [functools.partial(faded, span) for _, _, span in groups]
        self._schedule = torch.optim.lr_scheduler.LambdaLR(self._optimizer, fading)

    def learn(self, teacher: _Teacher, samples: Sequence[Sample]) -> None:
        """Make one update, from this process's share of the update's samples."""
        values = {weight: weight.values().requires_grad_() for weight in self._weights}
        for tensor in self._learned_by_autograd:
            tensor.grad = torch.zeros_like(tensor)
        for sample in samples:
            with torch.enable_grad():
                operands: dict[Edge, Tensor] = {
                    edge: rounded for weight, rounded in values.items() for edge in weight.edges
                }
                for layer, shift in self._shifts.items():
                    assert layer.bias is not None and layer.bias_point is not None
                    bias = self._quantized.rounded_constant(layer.bias_point)
                    operands[layer.bias, layer.node] = bias + shift * self._sizes[layer]
                loss = teacher.loss(sample, StraightThrough(self._quantized, operands, self._ranges))
                if loss.requires_grad:
                    loss.backward()
        for weight, rounded in values.items():
            weight.take_gradient(rounded)
        gradients = [
            parameter.grad.nan_to_num_(0, 0, 0)
            for group in self._optimizer.param_groups
            for parameter in group["params"]
        ]
        self._processes.average(gradients)
        self._optimizer.step()
        self._schedule.step()
        self._optimizer.zero_grad()

    def choices(self) -> dict[str, Choice]:
        chosen: dict[str, Choice] = {name: learned.bounds() for name, learned in self._ranges.items()}
        for layer, shift in self._shifts.items():
            assert layer.bias_point is not None
            chosen[layer.bias_point.name] = (
                self._start.offset(layer.bias_point.name) + (shift * self._sizes[layer]).cpu()
            )
        return chosen | {weight.name: weight.choice() for weight in self._weights}


class _Judge:
    """A record of the `best` choices on the held-out samples. Choices that raise the squared error are refused."""

    def __init__(self, sim: Simulation) -> None:
        terms = [Term(index, SquaredError(sim.limits(output))) for index, output in enumerate(sim.outputs)]
        plain = Objective(sim.context.held_out, terms, sim.context.processes).measured(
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


def _shuffled(samples: Sequence[Sample], generator: torch.Generator) -> Iterator[Sample]:
    while True:
        yield from (samples[index] for index in torch.randperm(len(samples), generator=generator))
