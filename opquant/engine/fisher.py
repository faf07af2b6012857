"""Sensitivities: how much an error in each value matters further down the graph.

The outputs are projected on random signs. A value's squared gradient is then an unbiased estimate of what a unit of
squared error in it adds to the loss: the diagonal of the Fisher information. One backward pass gives that for all.
"""

import itertools
import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils.checkpoint import checkpoint

from opquant.core.torch_private import pytree
from opquant.engine.blocks import blocks
from opquant.engine.executor import IN_FLOAT, ChainedHook, Executor, Hook, Values
from opquant.engine.layers import as_rows
from opquant.engine.objective import Objective
from opquant.engine.samples import Sample
from opquant.engine.simulation import Simulation
from opquant.engine.thresholds import MEDIUM_SHARE
from opquant.planning.plan import Slot

_HEAVIEST = 2.0  # caps a position's weight, relative to the mean, so that a few positions do not dominate

OnGradient = Callable[[Slot, Tensor, Tensor], None]
Reduce = Callable[[Slot, Tensor, Tensor], Tensor]


class Importance(NamedTuple):
    """How much each position and each channel of a tensor matters in one sample. Both have a mean of 1.

    `coherence` is the correlation of the gradient between adjacent pixels. It is 1 if a global average pool follows.
    """

    positions: Tensor
    channels: Tensor
    coherence: float


Importances = Mapping[str, Importance]  # by node, for the results of layers and of blocks


def backward(sim: Simulation, sample: Sample, slots: Container[Slot], on_gradient: OnGradient) -> None:
    """Backpropagate a random projection of the float outputs, by the simulation's objective.

    `on_gradient` is called with the values and the gradient at each of `slots`, last slot first. A slot is a node's
    result, or one reader's view of it. The expected square of the gradient is the Fisher information.
    """
    backward_through(sim.executor, sim.objective, sample, slots, on_gradient, IN_FLOAT, must_recompute(sim, sample))


def backward_through(
    executor: Executor,
    objective: Objective,
    sample: Sample,
    slots: Container[Slot],
    on_gradient: OnGradient,
    hook: Hook,
    recomputes: bool,
) -> None:
    """Do what `backward` does for any graph, run under `hook`. If it `recomputes`, it holds one block at a time."""
    anchor = torch.zeros((), requires_grad=True)

    def probing(slot: Slot, value: Any) -> Any:
        if slot not in slots or not value.is_floating_point():
            return value
        probed = _Probe.apply(value, anchor, lambda *pair: on_gradient(slot, *pair))
        return probed.clone() if executor.writes_in_place else probed

    objective.backward(
        sample, outputs_with_gradients(executor, sample, ChainedHook(hook, probing), recomputes), [anchor]
    )


def outputs_with_gradients(executor: Executor, sample: Sample, hook: Hook, recomputes: bool) -> list[Tensor]:
    """Run the graph under autograd. If it `recomputes`, the backward pass holds one block at a time."""
    count, values = len(executor.nodes), Values(sample)
    values.count = sample.count
    cuts = executor.cuts if executor.is_streaming else [*range(0, count, 4 * math.isqrt(count)), count]
    with torch.enable_grad():
        for start, stop in itertools.pairwise(cuts) if recomputes else [(0, count)]:
            stretch = (values, hook, start, stop)
            values = checkpoint(executor.run, *stretch, use_reentrant=False) if recomputes else executor.run(*stretch)
    return executor.outputs(values)


def must_recompute(sim: Simulation, sample: Sample) -> bool:
    """Tell whether a backward pass must recompute block by block, since it cannot hold all activations or weights."""
    held = sum(sim.sizes.values()) * sim.context.relative_size([sample]) * torch.float32.itemsize
    return held > sim.context.budget.backward or sim.executor.is_streaming


def mean_over_samples(sim: Simulation, slots: Container[Slot], reduce: Reduce, share: float) -> dict[Slot, Tensor]:
    """Return, for each slot, the mean of `reduce(slot, values, sensitivities)` over a `share` of the samples.

    A sensitivity is a squared gradient. Times the value's squared error, it is what that error adds to the loss.
    """
    samples, sums = sim.context.fit_subset(share), dict[Slot, Tensor]()

    def of_squares(slot: Slot, values: Tensor, gradient: Tensor) -> Tensor:
        return reduce(slot, values, gradient.square().nan_to_num_(0, 0))

    for outcomes in each_sample(sim, slots, of_squares, samples, share=0.6):
        for slot, outcome in outcomes.items():
            sums[slot] = outcome / len(samples) + sums.get(slot, 0)
    return sums


def each_sample(
    sim: Simulation, slots: Container[Slot], reduce: Reduce, samples: Sequence[Sample], share: float
) -> Iterator[dict[Slot, Tensor]]:
    """Yield, for each sample, `reduce(slot, values, gradient)` by slot. The passes are that `share` of the progress."""
    passes = sim.context.processes.map(lambda sample: _run_backward(sim, sample, slots, reduce), samples)
    tracked = sim.context.progress.track(passes, len(samples), share=share)
    for sample, (outcomes, by_node) in zip(samples, tracked, strict=True):
        # Cache the importances only if no edge was probed. That would change the order in which gradients add up, so a
        # recipe that skips this pass would get slightly other values.
        if all(len(places) == 1 for places in outcomes):
            sim.floats.cache[Importance, sample.key] = by_node
        by_nodes = (([sim.executor.nodes[place] for place in places], outcome) for places, outcome in outcomes.items())
        yield {(nodes[0], nodes[1]) if len(nodes) > 1 else nodes[0]: outcome for nodes, outcome in by_nodes}


def importances(sim: Simulation, samples: Sequence[Sample]) -> list[Importances]:
    """Return the importances of each sample. They are cached until the constants change."""
    missing = [sample for sample in samples if (Importance, sample.key) not in sim.floats.cache]
    passes = sim.context.processes.map(
        lambda sample: _run_backward(sim, sample, (), lambda *_: torch.zeros(()))[1], missing
    )
    for sample, by_node in zip(
        missing, sim.context.progress.track(passes, len(missing), share=0.2 if missing else 0), strict=True
    ):
        sim.floats.cache[Importance, sample.key] = by_node
    return [sim.floats.cache[Importance, sample.key] for sample in samples]


class Positions:
    """The weights of a tensor's positions in a layer's statistics.

    Errors matter little at padding, or at a token whose huge activations a later norm shrinks, so neither must steer
    those statistics. The weights are `measured` on only some samples. The others take their mean, position by position.
    """

    def __init__(self, sim: Simulation, measured: Sequence[Sample] = ()) -> None:
        self._sim, self._samples = sim, measured or sim.context.fit_subset(MEDIUM_SHARE)

    def prepare(self) -> None:
        """Measure the weights. All processes must call this together."""
        importances(self._sim, self._samples)

    def coherence(self, tensor: Node) -> float:
        """Return the mean `Importance.coherence` of `tensor` over the measured samples, and at least 0."""
        coherences = [
            by_name[tensor.name].coherence if tensor.name in by_name else 0.0 for by_name in self._importances()
        ]
        return max(sum(coherences) / len(coherences), 0.0)

    def of(self, sample: Sample, tensor: Node, positions: torch.Size) -> Tensor:
        """Return the weights of the `positions` of `tensor` in `sample`, flattened."""
        known = [
            (other, by_name[tensor.name].positions)
            for other, by_name in zip(self._samples, self._importances(), strict=True)
            if tensor.name in by_name
        ]
        for other, measured in known:
            if other.key == sample.key and len(measured) == positions.numel():
                return measured.clamp_max(_HEAVIEST).to(self._sim.context.device)
        per_member = positions.numel() // sample.count
        alike = [
            measured.view(other.count, -1) for other, measured in known if len(measured) == other.count * per_member
        ]
        mean = torch.cat(alike).clamp_max(_HEAVIEST).mean(0) if alike else torch.ones(per_member)
        weights, padding = mean.repeat(sample.count), sample.padding_in(positions)
        return (weights if padding is None else weights * ~padding.flatten()).to(self._sim.context.device)

    def _importances(self) -> list[Importances]:
        return [self._sim.floats.cache[Importance, sample.key] for sample in self._samples]


def _run_backward(
    sim: Simulation, sample: Sample, slots: Container[Slot], reduce: Reduce
) -> tuple[dict[tuple[int, ...], Tensor], Importances]:
    """Run one backward pass, and return the results of `reduce` and the sample's importances.

    The results are keyed by the graph positions of their slots, since a node cannot be sent to another process.
    """
    axes, outcomes, by_node = sim.floats.cached(_channel_axes, lambda: _channel_axes(sim)), {}, {}

    def on_gradient(slot: Slot, values: Tensor, gradient: Tensor) -> None:
        if slot in slots:
            outcomes[tuple(map(sim.executor.position.__getitem__, pytree.tree_leaves(slot)))] = reduce(
                slot, values, gradient
            ).cpu()
        if isinstance(slot, Node) and slot in axes:
            rows = as_rows(gradient.square().nan_to_num_(0, 0), axes[slot])
            positions, channels = ((sums / sums.mean()).nan_to_num_(1.0).cpu() for sums in (rows.sum(1), rows.sum(0)))
            has_taps = slot in sim.layers and sim.layers[slot].taps > 1
            by_node[slot.name] = Importance(positions, channels, _neighbours_correlation(gradient) if has_taps else 0.0)

    backward(sim, sample, _Either(slots, axes), on_gradient)
    return outcomes, by_node


def _channel_axes(sim: Simulation) -> dict[Node, int]:
    """Return the channel axis of each layer's result and each block's."""
    of_blocks = {node: axis for block in blocks(sim, sim.layers) for node, axis in block.axes.items()}
    return of_blocks | {node: layer.channel_axis for node, layer in sim.layers.items()}


@dataclass(frozen=True)
class _Either:
    first: Container[Slot]
    second: Container[Slot]

    def __contains__(self, slot: object) -> bool:
        return slot in self.first or slot in self.second


class _Probe(torch.autograd.Function):
    """An identity that reports its values and their gradient in the backward pass.

    The anchor makes the result require a gradient. The values are kept as a saved tensor, which a checkpoint drops,
    whereas a hook would keep them alive.
    """

    @staticmethod
    def forward(ctx: Any, values: Tensor, anchor: Tensor, on_gradient: Callable[[Tensor, Tensor], None]) -> Tensor:
        ctx.save_for_backward(values)
        ctx.on_gradient = on_gradient
        return values.view_as(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ctx.on_gradient(*ctx.saved_tensors, gradient)
        return gradient, None, None


def _neighbours_correlation(maps: Tensor) -> float:
    pairs = [maps.unfold(axis, 2, 1).unbind(-1) for axis in range(2, maps.dim()) if maps.shape[axis] > 1]
    correlations = [((one * next_).sum() / (one.norm() * next_.norm())).nan_to_num(0, 0, 0) for one, next_ in pairs]
    return min(float(sum(correlations)) / max(len(correlations), 1), 1.0)
