"""Structural re-parameterization: merging the ops around a layer into the layer's own bias, padding and kernel.

A frozen batch norm, as most detectors have, leaves an addition behind each conv once `Absorb` has taken its factor.
RepVGG's blocks add up several convs of one input. Each op that is merged saves a pass over a tensor.
"""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from opquant.algorithms.absorption import (
    add_to,
    channel_constant,
    channel_factors,
    drafted,
    may_merge,
    scale_results,
    stand_in,
    unshared_layers,
)
from opquant.core import graph as fx
from opquant.core.provenance import origin
from opquant.core.traits import Trait, has
from opquant.engine.layers import Layer
from opquant.engine.simulation import Simulation
from opquant.engine.steps import Invalidates, Step, register
from opquant.engine.workbench import Workbench
from opquant.planning.mask_flow import holds_huge

aten = torch.ops.aten


@register
@dataclass(frozen=True)
class Reparameterize(Step):
    """Merge into each layer the constant that is added to its result, and into each conv the zeros that pad its input.

    Attributes:
        branches: whether to also merge convs of one input whose results are added.
    """

    name, invalidates, learns, rough = "reparameterize", Invalidates.STATISTICS, False, True
    branches: bool = False

    @property
    def max_loss_ratio(self) -> float:
        """A sum of kernels has a large centre, and may round far worse than its parts. Nothing else can harm."""
        return 1.1 if self.branches else 2.0

    def apply(self, bench: Workbench) -> str | None:
        sim = bench.simulation
        if sim.state.target.keeps_ops:
            return None
        merger = _Merger(bench)
        counts = Counter(pads=sum(map(merger.take_pad, sim.layers.values())))
        for node in _sums_and_products(sim):
            if node.target is aten.mul.Tensor:
                counts["factors"] += merger.take_factor(node)
            elif merger.take_shift(node):
                counts["shifts"] += 1
            elif self.branches:
                counts["branches"] += merger.take_branch(node)
        return " and ".join(f"{count} {what}" for what, count in counts.items() if count) or None


def _sums_and_products(sim: Simulation) -> Iterator[Node]:
    """Yield the quantized sums and products of two tensors, in the graph's order."""
    for node in filter(sim.plan.ops.__contains__, sim.state.graph.graph.nodes):
        is_binary = node.target in (aten.add.Tensor, aten.mul.Tensor) and len(node.all_input_nodes) == 2
        if is_binary and fx.arguments(node).get("alpha", 1) == 1:
            yield node


class _Conv(NamedTuple):
    """The shape of a conv's weight, and its settings with one entry per axis."""

    shape: tuple[int, ...]
    groups: int
    stride: list[int]
    padding: list[int]
    dilation: list[int]

    @classmethod
    def of(cls, node: Node) -> "_Conv":
        named = fx.arguments(node)
        shape = tuple(fx.value(named["weight"]).shape)
        settings = (fx.per_axis(named[name], len(shape) - 2) for name in ("stride", "padding", "dilation"))
        return cls(shape, named["groups"], *settings)

    @property
    def reach(self) -> list[int]:
        """The distance from a window's first position to its last, per axis."""
        return [step * (size - 1) for step, size in zip(self.dilation, self.shape[2:], strict=True)]

    def contains(self, other: "_Conv") -> bool:
        """Tell whether each window of `other` is the centre of this conv's, and reads only channels that it reads."""
        if other.shape[0] != self.shape[0] or other.groups % self.groups or other.stride != self.stride:
            return False
        for axis, size in enumerate(other.shape[2:]):
            margin, step = self.padding[axis] - other.padding[axis], self.dilation[axis]
            is_on_taps = margin % step == 0 and (size == 1 or other.dilation[axis] == step)
            if margin < 0 or self.reach[axis] - other.reach[axis] != 2 * margin or not is_on_taps:
                return False
        return True

    def spread(self, weight: Tensor, groups: int) -> Tensor:
        """Return the `weight` of a conv with `groups`, which this one contains, filled up with zeros to this shape."""
        parts = groups // self.groups
        own_part = functional.one_hot(torch.arange(len(weight)) // (len(weight) // groups) % parts, parts)
        wide = torch.einsum("op,oi...->opi...", own_part.to(weight), weight).flatten(1, 2)
        margins = [(whole - size) // 2 for whole, size in zip(self.shape[2:], weight.shape[2:], strict=True)]
        return functional.pad(wide, _on_both_sides(margins))


def _on_both_sides(margins: list[int]) -> list[int]:
    """Return a margin per axis as the amounts of a pad, which begin at the last axis."""
    return [margin for margin in reversed(margins) for _ in range(2)]


def _margins(pad: Node, axes: int) -> list[int] | None:
    """Return how many zeros `pad` adds on each side of the last `axes` axes, or `None` if it does anything else."""
    if pad.target not in (aten.constant_pad_nd.default, aten.pad.default):
        return None
    named = fx.arguments(pad)
    amounts = [*named["pad"], *[0] * (2 * axes - len(named["pad"]))]
    adds_zeros = named.get("mode", "constant") == "constant" and not named["value"]
    if not adds_zeros or not all(isinstance(amount, int) and amount >= 0 for amount in amounts):
        return None
    margins = amounts[-2::-2]
    return margins if len(margins) == axes and amounts == _on_both_sides(margins) else None


class _Merger:
    """Edits the proposed graph. Each `take_` method tells whether it has merged an op."""

    def __init__(self, bench: Workbench) -> None:
        self._bench, self._state = bench, bench.simulation.state
        # The layer that computes each node by now.
        self._layers = {layer.node: layer for layer in unshared_layers(bench.simulation)}

    def take_pad(self, layer: Layer) -> bool:
        """Merge a pad that adds the same zeros on both sides, if that leaves the result no larger than the input."""
        pad = layer.input
        if not _is_conv(layer) or origin(pad) == origin(layer.node):  # the target has parted such a pad from its conv
            return False
        conv = _Conv.of(layer.node)
        if (margins := _margins(pad, len(conv.padding))) is None or not may_merge(self._state, layer.node, pad):
            return False
        padding = [own + more for own, more in zip(conv.padding, margins, strict=True)]
        if any(2 * side > reach for side, reach in zip(padding, conv.reach, strict=True)):
            return False  # backends are less reliable with more padding than that
        twin = self._bench.draft(layer.node)
        before = twin.args, twin.kwargs
        fx.set_argument(twin, "input", self._bench.draft(pad.all_input_nodes[0]))
        fx.set_argument(twin, "padding", padding)
        if not (is_supported := self._state.planner.meets_conditions(twin)):
            twin.args, twin.kwargs = before
        return is_supported

    def take_factor(self, node: Node) -> bool:
        """Merge a factor that stands behind an op which was merged. One right behind a layer is left to `Absorb`."""
        for layer, constant in self._sides(node):
            if layer.node not in node.all_input_nodes and (factors := channel_factors(layer, constant)) is not None:
                scale_results(self._bench, layer, factors)
                self._stand_in(layer, node)
                return True
        return False

    def take_shift(self, node: Node) -> bool:
        for layer, constant in self._sides(node):
            if (shift := channel_constant(layer, constant)) is not None and not holds_huge(constant):
                add_to(self._bench, layer.node, "bias", shift)
                self._stand_in(layer, node)
                return True
        return False

    def take_branch(self, node: Node) -> bool:
        for host, other in self._sides(node):
            if _is_conv(host) and (self._take_conv(host, node, other) or self._take_input(host, other)):
                self._stand_in(host, node)
                return True
        return False

    def _take_conv(self, host: Layer, node: Node, operand: Node) -> bool:
        guest = self._only_for(node, operand)
        if guest is None or not _is_conv(guest) or guest.input is not host.input:
            return False
        if self._state.scheme_of(guest.node) is None or guest.weight_point.format != host.weight_point.format:
            return False
        if guest in self._bench.simulation.head:  # the objective reads its input, so it has to stay
            return False
        if not (conv := _Conv.of(self._now(host))).contains(_Conv.of(self._now(guest))):
            return False
        if self._now(guest).args[0] is not self._now(host).args[0]:  # only one of them has taken the pad before both
            return False
        weight, bias = (drafted(self._bench, guest.node, name) for name in ("weight", "bias"))
        assert weight is not None
        add_to(self._bench, host.node, "weight", conv.spread(weight, guest.groups))
        if bias is not None:
            add_to(self._bench, host.node, "bias", bias)
        return True

    def _take_input(self, host: Layer, operand: Node) -> bool:
        """Merge the shortcut around a depthwise conv. In any other kernel, too many small weights would be lost."""
        conv, axes = _Conv.of(host.node), len(host.shape) - 2
        identity = _Conv((host.groups, 1, *[1] * axes), host.groups, [1] * axes, [0] * axes, [1] * axes)
        if operand is not host.input or host.shape[1] != 1 or not conv.contains(identity):
            return False
        add_to(self._bench, host.node, "weight", conv.spread(torch.ones(identity.shape), host.groups))
        return True

    def _sides(self, node: Node) -> Iterator[tuple[Layer, Node]]:
        """Yield each layer that could take over the sum or product `node`, together with that op's other operand."""
        for operand, other in itertools.permutations(node.all_input_nodes):
            if layer := self._only_for(node, operand):
                yield layer, other

    def _only_for(self, node: Node, operand: Node) -> Layer | None:
        """Return the layer that computes `operand`, if nothing but `node` reads that and the two may be merged."""
        layer = self._layers.get(operand)
        return layer if layer and fx.readers(operand) == [node] and may_merge(self._state, layer.node, node) else None

    def _now(self, layer: Layer) -> Node:
        """Return the layer's node with the edits so far, and without copying the graph if there are none."""
        return layer.node if self._bench.edit.graph is None else self._bench.draft(layer.node)

    def _stand_in(self, layer: Layer, node: Node) -> None:
        stand_in(self._bench, layer, node)
        self._layers[node] = layer


def _is_conv(layer: Layer) -> bool:
    return has(layer.node, Trait.CONV)
