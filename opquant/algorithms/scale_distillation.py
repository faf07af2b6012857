"""Distilling the weights' scales: gradient descent on the whole model's loss, with all codes fixed.

Rounding layer by layer cannot see how the errors of different layers combine. The scales are few, so they can learn
that from some thousand tokens, and the backward pass needs only one block's weights at a time.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from opquant.algorithms.trainer import LearnedScales, Trainer, mean_gradients, shuffled
from opquant.analysis.losses import KLDivergence
from opquant.core.errors import require_number
from opquant.engine import fisher
from opquant.engine.executor import Hook
from opquant.engine.layers import by_weight
from opquant.engine.samples import Sample
from opquant.engine.simulation import Simulation
from opquant.engine.steps import Step, register
from opquant.engine.thresholds import LOW_BITS
from opquant.engine.workbench import Workbench

_PASSES = 2  # over the samples; a third mostly fits their noise
_RATE = 0.1  # times the root of the updates' number; noise alone then moves a scale by about 1%


@register
@dataclass(frozen=True)
class DistillScales(Step):
    """Train the scales of the low-bit weights on the KL divergence from the float model's logits.

    Attributes:
        updates: the optimizer's steps, each on one sample. The default makes two passes over the samples.
    """

    name, cost = "distill_scales", 12.0
    updates: int | None = None

    def __post_init__(self) -> None:
        require_number("updates", 1 if self.updates is None else self.updates, 1, math.inf, whole=True)

    def why_not(self, sim: Simulation, loss: float) -> str | None:
        return None if suits(sim) else "it is for a large model with logits and low-bit linear layers"

    def apply(self, bench: Workbench) -> str | None:
        sim = bench.simulation
        narrow = (calls for calls in by_weight(sim.layers) if calls[0].weight_point.format.bits <= LOW_BITS)
        if not (scales := [LearnedScales(sim, calls) for calls in narrow]) or not _logits(sim):
            return None
        processes, updates = sim.context.processes, self.updates or _PASSES * len(bench.fit)
        trainer = Trainer(sim, [], [], updates, lambda span: _RATE / math.sqrt(span), scales)
        order = shuffled(bench.fit, sim.context.generator("scales"))

        def gradients(hook: Hook, tensors: Sequence[Tensor]) -> list[Tensor]:
            sample = list(itertools.islice(order, processes.size))[processes.rank]
            _backward(sim, sample, hook)
            return mean_gradients(tensors, processes)

        for _ in sim.context.progress.track(range(updates)):
            trainer.update(gradients)
        bench.choose(trainer.choices())
        return f"{len(scales)} weights, {updates} updates"


def suits(sim: Simulation) -> bool:
    """Tell whether the model is like a language model: too large to train whole, with logits and low-bit layers."""
    is_low_bit = any(layer.weight_point.format.bits <= LOW_BITS and layer.taps == 1 for layer in sim.layers.values())
    return sim.executor.is_streaming and is_low_bit and bool(_logits(sim))


def _logits(sim: Simulation) -> dict[int, KLDivergence]:
    return {term.output: term.loss for term in sim.objective.terms if isinstance(term.loss, KLDivergence)}


def _backward(sim: Simulation, sample: Sample, student: Hook) -> None:
    executor = sim.executor
    with torch.no_grad():
        wanted = executor.outputs(executor.run(sample))
    got = fisher.outputs_with_gradients(executor, sample, student, fisher.must_recompute(sim, sample))
    with torch.enable_grad():
        losses = [loss.for_training(sample, wanted[at], got[at])[0] for at, loss in _logits(sim).items()]
        if (total := torch.stack(losses).sum()).requires_grad:
            total.backward()
