"""Reading the user's batches."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import torch
from torch import Tensor, nn

from opquant.core.calling import takes_halves
from opquant.core.constants import HALVES, is_half
from opquant.core.errors import QuantizationError, first_line
from opquant.core.inputs import Inputs
from opquant.core.layout import Layout, type_advice
from opquant.core.memory import is_out_of_memory
from opquant.core.process_group import ProcessGroup
from opquant.core.progress import Progress
from opquant.core.torch_private import pytree

_LOOK_AHEAD = 8  # how many of each process's first batches are kept for export
# The most batches to take from an iterator with no length, which may be endless. Calibration usually takes tens to
# hundreds of batches.
MOST_UNCOUNTED = 10_000
_USUAL_COUNT = 256  # later batches are read ahead, which reaches `MOST_UNCOUNTED` far sooner than running them does
_READ_AHEAD_BYTES = 2**27  # small compared with the samples that tuning holds


class Batches:
    """This process's share of the calibration data, which is read once.

    `first` keeps the first few batches, to export the model with. If all processes pass the same batches, they take
    turns on them. Otherwise each process has its own shard, which may be empty.
    """

    def __init__(
        self, batches: Iterable[Any], inputs: Callable[[Any], Any] | None, model: nn.Module, distributed: bool
    ) -> None:
        if isinstance(batches, Tensor | Mapping) or not isinstance(batches, Iterable):
            raise QuantizationError(
                f"batches must be an iterable of batches, not {type(batches).__name__}. Pass one batch as [batch]."
            )
        self.processes = processes = ProcessGroup.assembled() if distributed else ProcessGroup()
        device = next((parameter.device for parameter in model.parameters()), None)
        picked = (Inputs.of(inputs(batch) if inputs else batch) for batch in batches)
        # The tensors are copied, since a loader may refill its tensors and a model may write to them.
        types = dict.fromkeys(HALVES if is_half(model) or takes_halves(model) else (), torch.float32)
        rest = (batch.map(lambda x: x.detach().to(device, types.get(x.dtype), copy=True)) for batch in picked)
        local_first = list(itertools.islice(rest, _LOOK_AHEAD))
        first_by_rank = processes.gather(local_first)
        if not any(first_by_rank):
            raise QuantizationError(
                "There is no calibration data: batches is empty, or is an iterator that was used up. "
                "Pass at least one batch of real inputs."
            )
        self._layout = Layout(model, next(itertools.chain(*first_by_rank)))
        self.first = [self._arranged(index, batch) for member in first_by_rank for index, batch in enumerate(member)]
        self._takes_turns = (
            processes.size > 1 and len({tuple(map(Inputs.digest, member)) for member in first_by_rank}) == 1
        )
        self._own = itertools.chain(local_first, rest)
        try:
            self._count = len(batches) if isinstance(batches, Sized) else None
        except TypeError:  # a DataLoader over a stream
            self._count = None

    def numbered(self, progress: Progress | None = None) -> Iterator[tuple[int, Inputs]]:
        """Yield each batch that this process should run, with its index."""
        batches = _not_endless(self._own) if self._count is None else self._own
        for index, batch in enumerate(progress.track(batches, self._count) if progress else batches):
            if not self._takes_turns or self.processes.owns(index):
                yield index, self._arranged(index, batch)

    def _arranged(self, index: int, batch: Inputs) -> Inputs:
        with explaining(index, batch, batch):
            return self._layout.arranged(batch)


def _not_endless(batches: Iterator[Inputs]) -> Iterator[Inputs]:
    """Yield `batches`, and raise an error if there are more than `MOST_UNCOUNTED`."""
    waiting: collections.deque[Inputs] = collections.deque()
    size = 0
    for index, batch in enumerate(batches):
        if index == MOST_UNCOUNTED:
            raise QuantizationError(
                f"batches has no length and gave more than {MOST_UNCOUNTED:,} batches, which is the limit, since it "
                "may be endless. Take some with itertools.islice(batches, 100), or pass a list or a DataLoader with "
                "a length to use more."
            )
        waiting.append(batch)
        size += sum(tensor.nbytes for tensor in batch.tensors())
        while waiting and (index < _USUAL_COUNT or size > _READ_AHEAD_BYTES):
            size -= sum(tensor.nbytes for tensor in waiting[0].tensors())
            yield waiting.popleft()
    yield from waiting


@contextlib.contextmanager
def explaining(index: int, batch: Inputs, first: Inputs) -> Iterator[None]:
    """Name the batch in any error that running it causes."""
    try:
        yield
    except QuantizationError as error:
        raise QuantizationError(f"Calibration batch {index}: {error}") from None
    except (AssertionError, IndexError, RuntimeError, TypeError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        raise QuantizationError(
            f"The model cannot take calibration batch {index}, of shape {batch}: {first_line(error)}. "
            + _advice(batch, first, error)
        ) from error


def _advice(batch: Inputs, first: Inputs, error: Exception) -> str:
    """Return the likely reason why `batch` raised `error`, and a remedy."""
    for leaf, first_leaf in zip(pytree.tree_leaves(batch), pytree.tree_leaves(first), strict=False):
        if isinstance(leaf, Tensor) and isinstance(first_leaf, Tensor) and leaf.dtype != first_leaf.dtype:
            return f"It holds {leaf.dtype} where the first batch holds {first_leaf.dtype}. Give all batches one dtype."
        if isinstance(leaf, int | float | str) and leaf != first_leaf:
            return (
                f"It has {leaf!r} where the first batch has {first_leaf!r}, and export fixes that. Pass it as a tensor."
            )
    return type_advice(batch, error) or (
        f"The first batch has the shape {first}. Give all batches that shape, or name the sizes that vary in "
        "dynamic_shapes=. A model that reads len(x) instead of x.shape[0] fixes its batch size."
    )
