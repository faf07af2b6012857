"""BRECQ, or block reconstruction: gradient descent on the parameters of one block at a time.

A block's quantized result is fitted to the float one, on inputs from the blocks that are already quantized. Each
position and channel of that result counts by its effect on the model's outputs.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from opquant.algorithms.clipping import FisherClipping, Lapq, tunable
from opquant.algorithms.trainer import MOST_OFFSET, LearnedBias, LearnedConstant, LearnedRange, LearnedWeight, Trainer
from opquant.analysis.losses import Cosine, as_if_pooled, without_padding
from opquant.calibration.blueprint import Tie
from opquant.calibration.encodings import Choices
from opquant.core import memory
from opquant.core.errors import require_number
from opquant.engine import fisher
from opquant.engine.blocks import Block, blocks
from opquant.engine.executor import IN_FLOAT, Hook
from opquant.engine.layers import Layer, as_rows, by_weight
from opquant.engine.simulation import Simulation
from opquant.engine.steps import Step, register
from opquant.engine.streams import Stream, cacheable
from opquant.engine.thresholds import LARGE_SHARE, ONE_CHECK_IN, USUAL_BITS
from opquant.engine.workbench import Workbench
from opquant.planning.plan import node_of

FEW_UPDATES, MANY_UPDATES = 50, 200  # ranges and biases settle in the first; codes or a whole model need the second
_PER_ELEMENT = 100  # this many multiplications take about as long as one element of an activation, with its rounding


@register
@dataclass(frozen=True)
class Brecq(Step):
    """Train the ranges and biases block by block, and then those of all blocks together.

    Attributes:
        updates: for each block. The default is 50, or 20 if the whole model is trained afterwards.
        whole_updates: for the whole model. The default is as many as the budget pays for, from 50 to 200, or else none.
        weights: whether the weights' codes and scales are trained too, which takes several times as long.
    """

    name, cost = "brecq", 12.0
    updates: int | None = None
    whole_updates: int | None = None
    weights: bool = False

    def __post_init__(self) -> None:
        require_number("updates", self.updates or 0, 0, math.inf, whole=True)
        require_number("whole_updates", self.whole_updates or 0, 0, math.inf, whole=True)

    def why_not(self, sim: Simulation, loss: float) -> str | None:
        is_free = (
            not sim.context.policy.is_large and sum(sim.sizes.values()) * FEW_UPDATES <= sim.context.budget.free_work
        )
        if Lapq.name in sim.state.steps or (is_free and FisherClipping.name in sim.state.steps):
            return None
        if sim.context.policy.is_large and sim.head:  # in a few pooled scores, noise averages out and a bias remains
            return None
        return "narrower ranges have not helped, so training them would not either"

    def apply(self, bench: Workbench) -> str | None:
        sim = bench.simulation
        if not (parts := _blocks(sim)):
            return None
        whole = Block(
            [layer for part in parts for layer in part.layers], parts[0].start, parts[-1].stop, parts[-1].results
        )
        whole_updates = _affordable_updates(sim, whole) if self.whole_updates is None else self.whole_updates
        if fisher.must_recompute(sim, sim.context.reserve.left[0]):
            whole_updates = 0
        usual = FEW_UPDATES * 2 // 5 if whole_updates else FEW_UPDATES  # the whole model makes up for the rest
        updates = usual if self.updates is None else self.updates
        done = []
        if improved := self._train(bench, "block", parts, updates, share=0.3 if whole_updates else 1):
            done.append(f"{improved} of {len(parts)} blocks")
        if self._train(bench, "whole", [whole], whole_updates, share=1):
            done.append("the whole model")
        return ", and ".join(done) or None

    def _train(self, bench: Workbench, stage: str, parts: Sequence[Block], updates: int, share: float) -> int:
        """Train each of `parts` in turn, as that `share` of the progress. Return how many have improved."""
        parts = [part for part in parts if updates and (self.weights or _ties_within(bench.simulation, part))]
        if not parts:
            return 0
        memory.release()  # the samples that an earlier stage has cached
        reconstruction = _Reconstruction(bench, parts, updates, self.weights)
        return sum(
            bool(bench.decide(f"{stage}-{part.layers[0].node.name}", functools.partial(reconstruction.trained, part)))
            for part in bench.simulation.context.progress.track(parts, share=share)
        )


class _Reconstruction:
    """The training of some blocks in the graph's order. It caches each sample's float and quantized values."""

    def __init__(self, bench: Workbench, parts: Sequence[Block], updates: int, with_weights: bool) -> None:
        self._bench, self._updates, self._with_weights, sim = bench, updates, with_weights, bench.simulation
        # Ranges and biases are few numbers to fit, so two thirds of the samples do as well as all.
        self._samples = cacheable(sim, 1 if with_weights else 2 * LARGE_SHARE, (part.start for part in parts))
        self._inputs = Stream(sim, self._samples, lambda: bench.simulation.quantized)
        self._targets = Stream(sim, self._samples, lambda: IN_FLOAT)

    def trained(self, block: Block) -> Choices:
        """Train one block. Return its new parameters, or none unless they do better on samples that are kept back."""
        sim, indices = self._bench.simulation, range(len(self._samples))
        checks, loss, processes = indices[::ONE_CHECK_IN], self._loss_of(block), sim.context.processes
        fits = [index for index in indices if index not in checks] or list(checks)
        generator = sim.context.generator(f"updates {block.layers[0].node.name} {self._updates}")
        ranges = [LearnedRange(sim, tie) for tie in _ties_within(sim, block)]
        constants = [constant for layer in block.layers for constant in _learned(sim, layer, self._with_weights)]
        trainer = Trainer(sim, constants, ranges, self._updates, lambda span: 2 / span)  # twice the mean rate

        def checked() -> float:
            hook = trainer.hook()
            return sum(processes.pick(lambda index: float(loss(index, hook)), checks))

        def gradients(hook: Hook, tensors: Sequence[Tensor]) -> list[Tensor]:
            @torch.enable_grad()
            def of_sample(index: int) -> tuple[Tensor, ...]:
                if not (error := loss(index, hook)).requires_grad:
                    return tuple(map(torch.zeros_like, tensors))
                return torch.autograd.grad(error, tensors, materialize_grads=True)

            picks = torch.randperm(len(fits), generator=generator)[: _samples_per_update(sim, block)]
            by_sample = processes.pick(of_sample, [fits[pick] for pick in picks])
            return [functools.reduce(torch.add, parts).contiguous() for parts in zip(*by_sample, strict=True)]

        before = checked()
        for _ in range(self._updates):
            trainer.update(gradients)
        return trainer.choices() if checked() < before else {}

    def _loss_of(self, block: Block) -> Callable[[int, Hook], Tensor]:
        """Return a function that gives the block's weighted squared error, for the sample at an index under a hook."""
        sim = self._bench.simulation
        pooled = {sim.outputs[term.output] for term in sim.objective.terms if isinstance(term.loss, Cosine)}
        importances = [] if pooled.issuperset(block.results) else fisher.importances(sim, self._samples)

        def weighted(index: int, result: Node, errors: Tensor) -> Tensor:
            if result in pooled:
                return as_if_pooled(self._samples[index], errors).square().sum()
            if (importance := importances[index].get(result.name)) is None:
                return without_padding(self._samples[index], errors).square().sum()
            squares = as_rows(errors.square(), block.axes[result])
            return importance.positions.to(errors) @ squares @ importance.channels.to(errors)

        def loss(index: int, hook: Hook) -> Tensor:
            got = sim.executor.run(self._inputs.at(index, block.start), hook, block.start, block.stop)
            wanted = self._targets.at(index, block.stop)
            errors = {node: (got[node] - wanted[node]).where(wanted[node].isfinite(), 0) for node in block.results}
            return torch.stack([weighted(index, node, error) for node, error in errors.items()]).sum()

        return loss


def _learned(sim: Simulation, layer: Layer, with_weight: bool) -> list[LearnedConstant]:
    """Return the layer's trainable constants. Each code starts on the side of its integer where the float weight is."""
    constants: list[LearnedConstant] = [LearnedBias(sim, layer)] if layer.bias_point else []
    if with_weight:
        name = layer.weight_point.name
        exact = sim.encodings[name].to(layer.device).exact_codes(layer.values())
        offsets = (exact - sim.encodings.codes(name).to(exact)).clamp_(-MOST_OFFSET, MOST_OFFSET)
        constants.append(LearnedWeight(sim, [layer], offsets, least_travel=2))  # enough to pass either neighbour
    return constants


def _affordable_updates(sim: Simulation, whole: Block) -> int:
    """Return how many updates of the whole model the budget pays for, or 0 if such training would not help."""
    if sim.head:  # fitted to a few confident scores, a whole model loses on the inputs that are hard to decide
        return 0
    products = sum(sim.sizes[layer.node] * layer.columns for layer in whole.layers)
    samples = sim.context.fit[0].count * _samples_per_update(sim, whole)
    updates = int(sim.context.budget.training / ((products + _PER_ELEMENT * sum(sim.sizes.values())) * samples))
    return min(updates, MANY_UPDATES) if updates >= FEW_UPDATES else 0


def _samples_per_update(sim: Simulation, block: Block) -> int:
    rows = max(sim.sizes[layer.node] // layer.outputs for layer in block.layers) * sim.context.fit[0].count
    return max(sim.context.budget.rows // max(rows, 1), 1)


def _blocks(sim: Simulation) -> list[Block]:
    """Return the blocks to train. A weight with several calls is left out, since it would change other blocks too."""
    single = (first for first, *others in by_weight(sim.layers) if not others)
    return list(blocks(sim, {layer.node for layer in single if layer.weight_point.format.bits <= USUAL_BITS}))


def _ties_within(sim: Simulation, block: Block) -> list[Tie]:
    """Return the ties that may be tuned and whose tensors are all made in the block."""
    ties, position = tunable(sim), sim.executor.position
    outside = {tie.name for slot, tie in ties.items() if not block.start <= position[node_of(slot)] < block.stop}
    return list({tie.name: tie for tie in ties.values() if tie.name not in outside}.values())
