"""Finding the padding of a batch of sequences: the positions that no query of a self-attention attends to."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from opquant.calibration.masks import MASK_THRESHOLD
from opquant.core import graph as fx
from opquant.core.traits import Trait, has
from opquant.planning.plan import Slot


class PaddingFinder:
    """Finds a batch's padding by watching a run up to the position `stop`.

    Later attentions depend on no further input, and so have no new mask.
    """

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.stop = 0
        self._padding: Tensor | None = None
        self._operands: dict[Node, Tensor] = {}
        inputs: dict[Node, frozenset[Node]] = {}
        seen: set[frozenset[Node]] = set()
        for position, node in enumerate(nodes):
            own = frozenset([node] if node.op == "placeholder" else [])
            inputs[node] = own.union(*map(inputs.__getitem__, node.all_input_nodes))
            if _is_self_attention(node) and inputs[node] not in seen:
                self.stop = position + 1
                seen.add(inputs[node])
        layers = (node for node in nodes if has(node, Trait.LAYER))
        sizes = (fx.value(layer).shape[-1 if has(layer, Trait.LINEAR) else 1] for layer in layers)
        widths = {size for size in sizes if isinstance(size, int)}
        shapes = (fx.value(output).shape for output in nodes[-1].all_input_nodes if fx.is_tensor(output))
        self._vectors = {shape[1] for shape in shapes if len(shape) == 2 and isinstance(shape[1], int)} & widths

    def __call__(self, slot: Slot, value: Any) -> Any:
        if not isinstance(slot, Node):
            self._operands[slot[0]] = value
        else:
            if _is_self_attention(slot) and value.numel():
                ignored, known = self._ignored(slot).cpu(), self._padding
                self._padding = ignored & known if known is not None and known.shape == ignored.shape else ignored
            self._operands.clear()
        return value

    def take(self) -> Tensor | None:
        """Return and clear the padding of the last run, as a mask of the shape (batch, position).

        Return `None` if an output of that shape may hold a pooled vector's channels, since none of those is padding.
        """
        padding, self._padding = self._padding, None
        return None if padding is None or self._vectors.intersection(padding.shape[1:]) else padding

    def _ignored(self, node: Node) -> Tensor:
        first = self._operands.get(node.all_input_nodes[0], torch.zeros(1, 1, 1))
        if has(node, Trait.SOFTMAX):
            return first.flatten(1, -2).amax(1) <= -MASK_THRESHOLD
        mask = self._operands.get(fx.arguments(node)["attn_mask"], torch.zeros(()))
        hidden = ~mask if mask.dtype == torch.bool else mask <= -MASK_THRESHOLD
        return hidden.expand(*first.shape[:-1], first.shape[-2]).flatten(1, -2).all(1)


def _is_self_attention(node: Node) -> bool:
    if not has(node, Trait.SOFTMAX | Trait.ATTENTION) or fx.value(node).dim() < 3:
        return False
    keys = fx.value(node).shape[-1] if has(node, Trait.SOFTMAX) else fx.value(fx.arguments(node)["key"]).shape[-2]
    queries = fx.value(node).shape[-2]
    return str(keys) == str(queries)  # comparing open sizes would put a guard on them
