"""How much an error in each value matters further down the graph.

The outputs are projected on random signs. A value's squared gradient is then an unbiased estimate of what a unit of
squared error in it adds to the outputs' error, so one backward pass weighs all tensors at once.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.fx import Node

from opquant.accuracy.samples import Sample
from opquant.accuracy.simulation import Values, in_float
from opquant.accuracy.workbench import Workbench
from opquant.core.graph import is_constant
from opquant.core.torch_private import pytree
from opquant.quantizer.plan import Slot, tensor_of

Outcome = TypeVar("Outcome")


def weigh(
    bench: Workbench, sample: Sample, slots: Container[Slot], reduce: Callable[[Slot, Tensor, Tensor], Outcome]
) -> dict[Slot, Outcome]:
    """Reduce each slot's values and their weights, the last slot first. Weight times squared error is `bench.error`."""
    return _backward(bench, sample, slots, lambda slot, values, gradient: reduce(slot, values, _squared(gradient)))


def _squared(gradient: Tensor) -> Tensor:
    return gradient.square().nan_to_num_(0, 0)


def _backward(
    bench: Workbench, sample: Sample, slots: Container[Slot], reduce: Callable[[Slot, Tensor, Tensor], Outcome]
) -> dict[Slot, Outcome]:
    """Reduce each slot's values and their gradient.

    The graph runs again stretch by stretch, from the end, so that only one stretch's tensors are held at a time.
    """
    simulation, outcomes = bench.simulation, {}
    cuts = [*range(0, len(simulation.nodes), 4 * math.isqrt(len(simulation.nodes))), len(simulation.nodes)]

    def watching(slot: Slot, value: Any) -> Any:
        if slot not in slots or is_constant(tensor_of(slot)):
            return value
        value = value.view_as(value) if value.requires_grad else value.detach().requires_grad_()
        seen = value.detach()

        def note(gradient: Tensor | None) -> None:
            if gradient is not None:
                outcomes[slot] = reduce(slot, seen, gradient)

        value.register_hook(note)
        return value

    starts: list[Values] = [sample]
    for start, stop in itertools.pairwise(cuts):
        starts.append(simulation.run(starts[-1], in_float, start, stop))
    gradients = _projection(bench, sample, starts.pop())
    # An operator with no derivative, such as a custom one, leaves the tensors before it without a weight.
    with torch.enable_grad(), contextlib.suppress(RuntimeError):
        for start, stop in reversed(list(itertools.pairwise(cuts))):
            leaves = {node: pytree.tree_map(_leaf(node), held) for node, held in starts.pop().items()}
            ends = pytree.tree_leaves(simulation.run(leaves, watching, start, stop))
            pairs = [(end, g) for end, g in zip(ends, gradients, strict=True) if g is not None and end.requires_grad]
            if pairs:
                torch.autograd.backward(*zip(*pairs, strict=True))
            gradients = [getattr(leaf, "grad", None) for leaf in pytree.tree_leaves(leaves)]
    return outcomes


def summed(
    bench: Workbench, slots: Container[Slot], reduce: Callable[[Slot, Tensor, Tensor], Tensor], elements: float
) -> dict[Slot, Tensor]:
    """The mean of `weigh` over as many samples as make about so many activation elements."""
    samples, position = bench.affordable(elements), bench.simulation.position

    def by_name(sample: Sample) -> dict[tuple[int, ...], Tensor]:  # a node cannot be sent to another process
        found = weigh(bench, sample, slots, reduce)
        return {tuple(map(position.__getitem__, pytree.tree_leaves(slot))): each for slot, each in found.items()}

    sums: dict[Slot, Tensor] = {}
    for outcomes in bench.progress(bench.team.map(by_name, samples), "Weighing", len(samples)):
        for places, outcome in outcomes.items():
            nodes = [bench.simulation.nodes[place] for place in places]
            slot = (nodes[0], nodes[1]) if len(nodes) > 1 else nodes[0]
            sums[slot] = outcome.cpu() / len(samples) + sums.get(slot, 0)
    return sums


class Emphasis(NamedTuple):
    """How much each position and each channel of a tensor matters in one sample. Both have a mean of 1.

    `coherence` is how alike the effects of errors at neighbouring places of a feature map are: 1 before a global mean.
    """

    positions: Tensor
    channels: Tensor
    coherence: float


def emphasis(bench: Workbench, sample: Sample, axes: Mapping[Node, int]) -> dict[Slot, Emphasis]:
    """For the tensors of `axes`, which says where the channels of each lie."""

    def reduce(slot: Slot, values: Tensor, gradient: Tensor) -> Emphasis:
        axis = axes[tensor_of(slot)]
        rows = as_rows(_squared(gradient), axis)
        positions, channels = ((sums / sums.mean()).nan_to_num_(1.0) for sums in (rows.sum(1), rows.sum(0)))
        return Emphasis(positions, channels, _neighbours_correlation(gradient) if axis == 1 else 0.0)

    return _backward(bench, sample, axes, reduce)


def _neighbours_correlation(maps: Tensor) -> float:
    pairs = [maps.unfold(axis, 2, 1).unbind(-1) for axis in range(2, maps.dim()) if maps.shape[axis] > 1]
    each = [((one * next_).sum() / (one.norm() * next_.norm())).nan_to_num(0, 0, 0) for one, next_ in pairs]
    return min(float(sum(each)) / max(len(each), 1), 1.0)


def as_rows(values: Tensor, channel_axis: int) -> Tensor:
    """One row per position."""
    return values[None, None].movedim(channel_axis + 2 * (channel_axis >= 0), -1).flatten(0, -2)


def _leaf(node: Node) -> Callable[[Any], Any]:
    def leaf(held: Any) -> Any:
        varies = isinstance(held, Tensor) and held.is_floating_point() and not is_constant(node)
        return held.detach().requires_grad_() if varies else held

    return leaf


def _projection(bench: Workbench, sample: Sample, end: Values) -> list[Tensor | None]:
    leaves = pytree.tree_leaves(end)
    directions = iter(bench.reference.projection(sample, [leaf for leaf in leaves if isinstance(leaf, Tensor)]))
    return [next(directions) if isinstance(leaf, Tensor) else None for leaf in leaves]
