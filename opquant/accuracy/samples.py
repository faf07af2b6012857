"""From the user's batches to the values that a simulation starts with, and which of them are held out."""

import bisect
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from opquant.accuracy.simulation import Values
from opquant.core import graph as fx
from opquant.core.inputs import Inputs, digest
from opquant.core.team import Team
from opquant.core.torch_private import flat_arguments, pytree
from opquant.observers.masks import MASK_THRESHOLD

_ONE_IN = 5  # is held out
_MOST_BYTES = 2**30


class Sample(dict[Node, Any]):
    """The values at the start of the graph. `padding` marks the (batch, position) pairs that all attention ignores."""

    padding: Tensor | None = None
    key = 0  # random, but decided by the seed and the contents alone, so that the order of the batches does not matter

    def generator(self, purpose: str) -> torch.Generator:
        return torch.Generator().manual_seed(digest([], f"{self.key} {purpose}"))

    def note_scores(self, scores: Tensor) -> None:
        """Take in the input of a softmax."""
        if scores.dim() < 3 or scores.shape[-1] != scores.shape[-2] or not scores.numel():
            return
        ignored = scores.flatten(1, -2).amax(1) <= -MASK_THRESHOLD
        known = self.padding
        self.padding = ignored & known if known is not None and known.shape == ignored.shape else ignored

    def padding_in(self, positions: torch.Size) -> Tensor | None:
        """The padding in the layout of a tensor's leading axes, if they hold just those pairs."""
        if self.padding is None or positions.numel() != self.padding.numel() or self.padding.all():
            return None
        swapped = positions != self.padding.shape and positions == self.padding.T.shape
        return (self.padding.T if swapped else self.padding).reshape(positions)


def state(module: GraphModule) -> Values:
    """The contents of the buffers that the graph writes."""
    written = (write.all_input_nodes[0] for write in module.graph.nodes if fx.is_state_write(write))
    return {holder: fx.stored(holder).detach() for holder in written if holder.op == "get_attr"}


def arguments(module: GraphModule, batch: Inputs) -> Values:
    given = inspect.signature(module.forward).bind(*batch.args, **batch.kwargs).arguments.values()
    flat = pytree.tree_map_only(Tensor, _plain, flat_arguments(module, list(given)))
    return dict(zip(module.graph.find_nodes(op="placeholder"), flat, strict=True))


def _plain(tensor: Tensor) -> Tensor:
    """Gradients can flow neither into the user's tensor nor through one that was made in inference mode."""
    return tensor.clone() if tensor.is_inference() else tensor.detach()


def size_in_bytes(values: Any) -> int:
    return sum(leaf.nbytes for leaf in pytree.tree_leaves(values) if isinstance(leaf, Tensor))


def drawn(samples: Iterable[Sample]) -> list[Sample]:
    """Those with the lowest keys, as many as fit the memory limit and at least two."""
    held: list[Sample] = []
    size = 0
    for sample in samples:
        bisect.insort(held, sample, key=lambda each: each.key)
        size += size_in_bytes(list(sample.values()))
        while size > _MOST_BYTES and len(held) > 2:
            size -= size_in_bytes(list(held.pop().values()))
    return held


def pooled(own: list[Sample], start: list[Node], team: Team) -> list[Sample]:
    """What `drawn` gives for the samples of all members. `start` lists a sample's nodes, which cannot be sent."""

    def received(values: list[Any], padding: Tensor | None, key: int) -> Sample:
        sample = Sample(zip(start, values, strict=True))
        sample.padding, sample.key = padding, key
        return sample

    everyone = team.gather([([sample[node] for node in start], sample.padding, sample.key) for sample in own])
    return drawn(received(*each) for member in everyone for each in member)


def split(samples: Sequence[Sample], runs: Callable[[Sample], bool]) -> tuple[list[Sample], list[Sample]]:
    """Those to fit on and those held out. A few large batches are cut up first, if the graph `runs` on the pieces."""
    if len(samples) < _ONE_IN:
        pieces = [piece for sample in samples for piece in _pieces(sample)]
        samples = pieces if len(pieces) > len(samples) and all(map(runs, pieces)) else samples
    shuffled = sorted(samples, key=lambda sample: sample.key)
    held_out = max(len(samples) // _ONE_IN, len(samples) > 1)
    return shuffled[held_out:], shuffled[:held_out]


def _pieces(sample: Sample) -> Iterator[Sample]:
    """The sample in parts, if the graph leaves open one size that is the first of every input."""
    tensors: list[Node] = [node for node in sample if fx.is_tensor(node)]
    sizes = {str(fx.value(node).shape[0]) if fx.value(node).dim() else "" for node in tensors}
    if len(sizes) != 1 or not sizes.pop().isidentifier() or len(sample[tensors[0]]) < 4:
        yield sample
        return
    count = min(_ONE_IN, len(sample[tensors[0]]) // 2)  # export assumes that an open size is 2 or more
    for index in range(count):
        piece = Sample(sample | {node: sample[node].tensor_split(count)[index] for node in tensors})
        piece.key = digest([index], sample.key)
        if sample.padding is not None and len(sample.padding) == len(sample[tensors[0]]):
            piece.padding = sample.padding.tensor_split(count)[index]
        yield piece
