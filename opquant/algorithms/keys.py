"""Centering the keys of an attention, as SageAttention does at run time, but in their layer's bias.

A vector that all keys share adds one number to each row of scores. The softmax ignores that number, but the scores'
range has to hold it, and in some heads it is a hundred times the part that counts.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from opquant.calibration.blueprint import Activation
from opquant.core import graph as fx
from opquant.core.traits import Trait, has
from opquant.engine.executor import IN_FLOAT, ChainedHook, evaluate
from opquant.engine.layers import as_rows
from opquant.engine.samples import Sample
from opquant.engine.simulation import Simulation
from opquant.engine.summaries import summaries
from opquant.engine.thresholds import SMALL_SHARE, USUAL_BITS
from opquant.planning.mask_flow import attention_scores
from opquant.planning.plan import Slot

aten = torch.ops.aten


def key_offsets(sim: Simulation) -> dict[Node, Tensor]:
    """Return what to subtract from the bias of each layer that makes keys: the mean of its key channels, and else 0."""
    products = {node for node in attention_scores(sim.state.graph.graph) if _gains_from_centering(sim, node)}
    if not products:
        return {}
    tracker = _Tracker(sim, products)
    sim.executor.run(sim.context.fit[0].members[0], ChainedHook(IN_FLOAT, tracker))
    keys = {layer: free for layer, is_key in tracker.keys.items() if (free := is_key & ~tracker.others[layer]).any()}
    return {node: mean * keys[node] for node, mean in _means(sim, list(keys)).items()}


def _gains_from_centering(sim: Simulation, product: Node) -> bool:
    """Tell whether the scores have few enough bits to gain from a smaller range, and the user has not set that."""
    point = sim.plan.points.get(product)
    is_narrow = product in sim.plan.ops and isinstance(point, Activation) and point.format.bits <= USUAL_BITS
    return is_narrow and not any(map(sim.state.is_given, _up_to_softmaxes(product)))


def _up_to_softmaxes(scores: Node) -> Iterator[Node]:
    if not has(scores, Trait.SOFTMAX):
        yield scores
        for reader in fx.readers(scores):
            yield from _up_to_softmaxes(reader)


def _only_scales(node: Node) -> bool:
    return node.target in (aten.mul.Tensor, aten.div.Tensor) and fx.scalar(node.args[1]) is not None


class _Tracker:
    """A hook that moves each layer's channel numbers along with its values during a run.

    `keys` marks the channels that end as the keys of an attention, and `others` those that end elsewhere.
    """

    def __init__(self, sim: Simulation, products: set[Node]) -> None:
        self._layers, self._is_given, self._products = sim.layers, sim.state.is_given, products
        self._labels: dict[Node, tuple[Node, Tensor]] = {}
        self._operands: dict[Node, Any] = {}
        self.keys: dict[Node, Tensor] = {}
        self.others: dict[Node, Tensor] = {}

    def __call__(self, slot: Slot, value: Any) -> Any:
        if not isinstance(slot, Node):
            self._operands[slot[0]] = value
            return value
        for tensor in (
            operand for operand in self._operands if operand in self._labels and slot in fx.readers(operand)
        ):
            self._follow(tensor, slot)
        if (layer := self._layers.get(slot)) and layer.bias is not None:
            numbers = torch.arange(layer.outputs, device=value.device).view(-1, *[1] * (value.dim() - 1))
            self._labels[slot] = slot, numbers.movedim(0, layer.channel_axis).expand_as(value)
            self.keys[slot], self.others[slot] = torch.zeros(2, layer.outputs, dtype=torch.bool)
        self._operands = {}
        return value

    def _follow(self, tensor: Node, reader: Node) -> None:
        layer, labels = self._labels[tensor]
        if self._is_given(tensor):  # the user's range is for the values as they are
            self.others[layer][labels.flatten().cpu()] = True
        elif has(reader, Trait.MOVE) and fx.float_sources(reader) == [tensor]:
            self._labels[reader] = layer, evaluate(reader, self._operands | {tensor: labels})
        elif _only_scales(reader):
            self._labels[reader] = layer, labels
        else:
            is_key = reader in self._products and reader.args[0] is not tensor and (labels == labels[..., :1]).all()
            (self.keys if is_key else self.others)[layer][labels.flatten().cpu()] = True


def _means(sim: Simulation, nodes: list[Node]) -> dict[Node, Tensor]:
    def mean(sample: Sample, node: Node, value: Tensor) -> Tensor:
        axis = sim.layers[node].channel_axis
        rows, padding = as_rows(value, axis), sample.padding_in(value.movedim(axis, -1).shape[:-1])
        rows = rows if padding is None else rows[~padding.flatten().to(rows.device)]
        return rows.mean(0).nan_to_num(0, 0, 0)

    return {node: means.mean(0) for node, means in summaries(sim, nodes, mean, SMALL_SHARE).items()}
