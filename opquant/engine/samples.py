"""From the user's batches to the values that a run starts with, and which of them validate the steps."""

import bisect
import contextlib
import copy
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from opquant.analysis.calls import batch_size
from opquant.analysis.losses import padding_in
from opquant.calibration.batches import Batches, explaining
from opquant.core import graph as fx
from opquant.core.inputs import Inputs, digest
from opquant.core.process_group import ProcessGroup
from opquant.core.progress import Progress
from opquant.core.torch_private import flat_arguments, pytree
from opquant.engine import packs
from opquant.engine.executor import IN_FLOAT, ChainedHook, Executor, Values
from opquant.engine.padding import PaddingFinder
from opquant.engine.thresholds import ONE_CHECK_IN
from opquant.planning.plan import Slot


class Sample(Values):
    """One of the user's batches, or a pack of several, as the values that a run of the graph starts with.

    `padding` marks the (example, position) pairs that all attention ignores.
    """

    padding: Tensor | None = None
    key = 0  # a hash of the seed and the contents, for random choices that do not depend on the batches' order
    origin: tuple[int, Inputs, Inputs] | None = None  # the batch's number, its shapes, and those of the first batch
    packed: Sequence["Sample"] = ()
    digests: list[int] | None = None  # of its rows, once they are needed

    @property
    def members(self) -> Sequence["Sample"]:
        return self.packed or [self]

    @property
    def elements(self) -> int:
        return sum(value.numel() for value in self.values() if isinstance(value, Tensor))

    @property
    def rows(self) -> int:
        """The length of the first input's first axis."""
        return batch_size(list(self.values()))

    def generator(self, purpose: str) -> torch.Generator:
        return torch.Generator().manual_seed(digest([], f"{self.key} {purpose}"))

    def explained(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which an error names the user's batch that this sample came from."""
        return explaining(*self.origin) if self.origin else contextlib.nullcontext()

    def padding_in(self, positions: torch.Size) -> Tensor | None:
        """Return the padding in the layout of a tensor's leading axes, if they hold just those pairs."""
        return padding_in(self.padding, positions, may_be_swapped=not self.packed)


def state(module: GraphModule) -> Values:
    """Return the contents of the buffers that the graph writes."""
    written = (write.all_input_nodes[0] for write in module.graph.nodes if fx.is_state_write(write))
    return Values({holder: fx.stored(holder).detach() for holder in written if holder.op == "get_attr"})


def arguments(module: GraphModule, batch: Inputs) -> Values:
    given = inspect.signature(module.forward).bind(*batch.args, **batch.kwargs).arguments.values()
    flat = pytree.tree_map_only(Tensor, _plain, flat_arguments(module, list(given)))
    return Values(zip(module.graph.find_nodes(op="placeholder"), flat, strict=True))


def _plain(tensor: Tensor) -> Tensor:
    """Return `tensor` detached, or a copy if it was made in inference mode.

    Gradients must not flow into the user's tensor, and cannot flow through an inference tensor.
    """
    return tensor.clone() if tensor.is_inference() else tensor.detach()


def keeping(contents: Values) -> ChainedHook:
    """Return a hook that updates `contents` with what the graph writes to those buffers."""

    def noting(slot: Slot, value: Any) -> Any:
        if isinstance(slot, Node) and fx.is_state_write(slot) and (holder := slot.all_input_nodes[0]) in contents:
            contents[holder] = value.to(contents[holder]).expand_as(contents[holder])
        return value

    return ChainedHook(IN_FLOAT, noting)


def read(module: GraphModule, executor: Executor, batches: Batches, seed: int, progress: Progress) -> Iterator[Sample]:
    """Yield a sample for each batch, with the buffers as the earlier batches left them.

    The graph runs only as far as it takes to update the buffers, check the guards and find the padding.
    """
    contents, finder = state(module), PaddingFinder(executor.nodes)
    checked = max((index + 1 for index, node in enumerate(executor.nodes) if fx.is_guard(node)), default=0)
    shapes = batches.first[0].map(lambda tensor: tensor.to("meta"))
    for index, batch in batches.numbered(progress):
        with explaining(index, batch, shapes):
            sample = Sample(arguments(module, batch) | contents)
            executor.run(
                sample, ChainedHook(keeping(contents), finder), stop=None if contents else max(checked, finder.stop)
            )
        sample.padding, sample.key = finder.take(), digest(list(sample.values()), seed)
        sample.origin = (index, batch.map(lambda tensor: tensor.to("meta")), shapes)
        yield sample


def drawn(samples: Iterable[Sample], most_bytes: int, dropped: Callable[[Sample], None]) -> list[Sample]:
    """Return the samples with the lowest keys: as many as fit in `most_bytes`, and at least two.

    Each other sample is passed to `dropped`.
    """

    def size_of(sample: Sample) -> int:
        return sum(leaf.nbytes for leaf in sample.values() if isinstance(leaf, Tensor))

    held: list[Sample] = []
    size = 0
    for sample in samples:
        bisect.insort(held, sample, key=lambda other: other.key)
        size += size_of(sample)
        while size > most_bytes and len(held) > 2:
            size -= size_of(held[-1])
            dropped(held.pop())
    return held


def pooled(own: list[Sample], module: GraphModule, processes: ProcessGroup) -> Iterator[Sample]:
    """Yield the samples of all processes.

    Their keys are copies of the graph's nodes that belong to no module, so a sample keeps no old weights alive.
    """
    detached = {node.name: node for node in copy.deepcopy(module.graph).nodes}
    by_name = [({node.name: value for node, value in sample.items()}, vars(sample)) for sample in own]
    for values, attributes in itertools.chain.from_iterable(processes.gather(by_name)):
        sample = Sample({detached[name]: value for name, value in values.items()})
        vars(sample).update(attributes)
        yield sample


def split(samples: Sequence[Sample], runs: Callable[[Sample], bool]) -> tuple[list[Sample], list[Sample]]:
    """Return the samples to fit on and the samples to validate on.

    A few large batches are cut up first, if the graph `runs` on the pieces.
    """
    if len(samples) < ONE_CHECK_IN:
        pieces = [piece for sample in samples for piece in _pieces(sample)]
        samples = pieces if len(pieces) > len(samples) and all(map(runs, pieces)) else samples
    shuffled = sorted(samples, key=lambda sample: sample.key)
    validation = max(len(samples) // ONE_CHECK_IN, len(samples) > 1)
    return shuffled[validation:], shuffled[:validation]


def packed(samples: Sequence[Sample], count: int) -> list[Sample]:
    """Return the samples in packs of `count` if they are single sequences or have no padding, or else unchanged.

    The graph must be one that `can_pack` accepts.
    """
    paddings = [sample.padding for sample in samples if sample.padding is not None]
    kinds = {tuple(getattr(value, "dtype", None) for value in sample.values()) for sample in samples}
    if count == 1 or len(kinds) > 1 or any(len(padding) > 1 for padding in paddings):
        return list(samples)
    result = []
    for members in (samples[start : start + count] for start in range(0, len(samples), count)):
        pack = Sample({node: packs.joined([member[node] for member in members]) for node in members[0]})
        pack.count, pack.key, pack.packed = len(members), members[0].key, members
        pack.padding = packs.joined([member.padding for member in members])
        result.append(pack if len(members) > 1 else members[0])
    return result


def can_cut(sample: Sample, fewest_rows: int = 4) -> bool:
    """Tell whether a sample has at least `fewest_rows` rows, and all inputs share one open size as their first."""
    sizes = {str(fx.value(node).shape[0]) if fx.value(node).dim() else "" for node in sample if fx.is_tensor(node)}
    return len(sizes) == 1 and sizes.pop().isidentifier() and sample.rows >= fewest_rows


def rows_of(sample: Sample, rows: Tensor) -> Sample:
    """Return a sample with only the rows at these indices. `sample` must be one that `can_cut` accepts."""
    part = Sample(
        {node: value[rows.to(value.device)] if fx.is_tensor(node) else value for node, value in sample.items()}
    )
    part.key, part.origin = digest([rows], sample.key), sample.origin
    if sample.padding is not None and len(sample.padding) == sample.rows:
        part.padding = sample.padding[rows]
    return part


def _pieces(sample: Sample) -> Iterator[Sample]:
    if not can_cut(sample):
        yield sample
        return
    count = min(ONE_CHECK_IN, sample.rows // 2)  # export assumes that an open size is 2 or more
    for index, rows in enumerate(torch.arange(sample.rows).tensor_split(count)):
        piece = rows_of(sample, rows)
        piece.key = digest([index], sample.key)
        yield piece
