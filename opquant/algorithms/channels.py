"""Following each channel from the op that makes it to the layers that read it.

Every value is labelled with the number of its channel, and these labels move through the graph as the values do. A
channel is free if scaling it at its source only scales what those layers read.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from opquant.core import graph as fx
from opquant.core.traits import Trait, has
from opquant.engine.executor import IN_FLOAT, ChainedHook, evaluate
from opquant.engine.layers import Layer
from opquant.engine.simulation import Simulation
from opquant.planning.plan import Slot

aten = torch.ops.aten

_NO_LABEL = 0


@dataclass
class Site:
    """A layer or norm whose output channels can be rescaled, and the layers that read them.

    `free` marks the free channels. `readers` gives, for each input channel of a reader, the source's channel that it
    comes from, or -1 if it comes from elsewhere.
    """

    source: Node
    free: Tensor
    readers: dict[Layer, Tensor] = field(default_factory=dict)


def sites(sim: Simulation) -> list[Site]:
    """Return the sites that have a reader and more than one free channel."""
    tracker = _Tracker(sim)
    sim.executor.run(sim.context.fit[0].members[0], ChainedHook(IN_FLOAT, tracker))
    owners = [source for source, span in tracker.spans.items() for _ in span]
    by_source = {
        source: Site(source, ~tracker.blocked[span.start : span.stop]) for source, span in tracker.spans.items()
    }
    for layer, labels in tracker.read.items():
        for source in dict.fromkeys(owners[label - 1] for label in labels.unique().tolist() if label > _NO_LABEL):
            span = tracker.spans[source]
            by_source[source].readers[layer] = torch.where(
                (labels >= span.start) & (labels < span.stop), labels - span.start, -1
            )
    return [site for site in by_source.values() if site.readers and site.free.sum() > 1]


class _Tracker:
    """A hook that propagates the channel labels during a run. To save memory, an axis with equal labels has size 1."""

    def __init__(self, sim: Simulation) -> None:
        self._layers = sim.layers
        self._labels: dict[Node, Tensor] = {}
        self._operands: dict[Node, Any] = {}
        self.spans: dict[Node, range] = {}
        self.blocked = torch.ones(1, dtype=torch.bool)
        self.read: dict[Layer, Tensor] = {}

    def __call__(self, slot: Slot, value: Any) -> Any:
        if isinstance(slot, Node):
            self._visit(slot, value)
            self._operands = {}
        else:
            self._operands[slot[0]] = value
        return value

    def _visit(self, node: Node, result: Any) -> None:
        live = {tensor: self._live(tensor) for tensor in self._operands if tensor in self._labels}
        live = {tensor: labels for tensor, labels in live.items() if node in fx.readers(tensor) and labels.max() > 0}
        passed: list[Node] = []
        if (layer := self._layers.get(node)) and layer.input in live:
            if live[layer.input].numel() == live[layer.input].shape[layer.channel_axis] > 1:
                self.read[layer], passed = live[layer.input].flatten(), [layer.input]
        elif live and fx.is_float(node) and result.numel():
            labels, passed = self._through(node, live)
            if labels is not None:
                self._labels[node] = _compact(labels.reshape((1,) * (result.dim() - labels.dim()) + labels.shape))
        for tensor in live.keys() - passed:
            self.blocked[live[tensor]] = True
        if layer or (has(node, Trait.NORM) and _has_own_gain(node)):
            self._open(node, result, layer.channel_axis if layer else -1)

    def _open(self, source: Node, result: Tensor, axis: int) -> None:
        """Give new labels to the channels of the source's result."""
        self.spans[source] = span = range(len(self.blocked), len(self.blocked) + result.shape[axis])
        self.blocked = torch.cat((self.blocked, self.blocked.new_zeros(len(span))))
        self._labels[source] = torch.tensor(span).reshape(-1, *[1] * (result.dim() - 1)).movedim(0, axis)

    def _live(self, tensor: Node) -> Tensor:
        """Return the tensor's labels, without those of the channels that are known not to be free."""
        labels = self._labels[tensor]
        return labels.masked_fill(self.blocked[labels], _NO_LABEL)

    def _through(self, node: Node, live: dict[Node, Tensor]) -> tuple[Tensor | None, list[Node]]:
        """Return the labels of the node's result, and the operands whose scaling the node passes on."""
        first, *others = node.args
        if node.target is aten.mul.Tensor and first is not others[0]:
            tensor = next(iter(live))
            return live[tensor], [tensor]
        if node.target is aten.matmul.default and isinstance(right := others[0], Node) and right is not first:
            return (live[right], [right]) if right in live and _agree(live[right], [-2]) else (None, [])
        if has(node, Trait.ATTENTION):
            values = fx.arguments(node)["value"]
            if values not in live or not _agree(live[values], [-2]) or node.args.count(values) > 1:
                return None, []
            repeats = fx.value(node).shape[-3] // live[values].shape[-3] if live[values].shape[-3:-2] > (1,) else 1
            return live[values].repeat_interleave(repeats, -3) if repeats > 1 else live[values], [values]
        if isinstance(first, Node) and first in live:
            if has(node, Trait.HOMOGENEOUS) or node.target is aten.div.Tensor:
                return (live[first], [first]) if first not in others else (None, [])
            if has(node, Trait.SPATIAL):
                return (live[first], [first]) if _agree(live[first], [-2, -1]) else (None, [])
            if has(node, Trait.REDUCTION):
                axes, keep = (fx.arguments(node)[name] for name in ("dim", "keepdim"))
                return (live[first].amax(axes, keep), [first]) if axes and _agree(live[first], axes) else (None, [])
            if node.target is aten.constant_pad_nd.default:
                axes = [-1 - index // 2 for index, width in enumerate(fx.arguments(node)["pad"]) if width != 0]
                return (
                    (live[first], [first])
                    if not fx.arguments(node)["value"] and _agree(live[first], axes)
                    else (None, [])
                )
        if has(node, Trait.MOVE):
            blank = torch.tensor(_NO_LABEL)
            shapes = {t: self._operands.get(t, fx.value(t)).shape for t in node.all_input_nodes if fx.is_float(t)}
            floats = {tensor: live.get(tensor, blank).double().expand(shape) for tensor, shape in shapes.items()}
            return evaluate(node, self._operands | floats).long(), list(live)
        return None, []


def _has_own_gain(norm: Node) -> bool:
    gain, shift = (fx.arguments(norm).get(name) for name in ("weight", "bias"))
    return fx.is_constant(gain) and fx.value(gain).dim() == 1 and (shift is None or fx.is_constant(shift))


def _agree(labels: Tensor, axes: list[int]) -> bool:
    """Tell whether the compacted `labels` are constant along all `axes`."""
    return labels.dim() >= len(axes) and labels.dim() > 1 and all(labels.shape[axis] == 1 for axis in axes)


def _compact(labels: Tensor) -> Tensor:
    """Return `labels` with size 1 on each axis along which they are equal."""
    for axis in range(labels.dim()):
        if (labels == (first := labels.narrow(axis, 0, 1))).all():
            labels = first
    return labels.clone()
