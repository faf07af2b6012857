"""The process group that shares one job."""

import datetime
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, distributed

from opquant.core.errors import QuantizationWarning
from opquant.core.torch_private import pytree

_ARRIVALS = "opquant/arrivals"
_PATIENCE = datetime.timedelta(minutes=2)

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


@dataclass(frozen=True)
class ProcessGroup:
    """This process's rank among those that share a job. A group of one needs no `torch.distributed`."""

    rank: int = 0
    size: int = 1

    @classmethod
    def assembled(cls) -> "ProcessGroup":
        """Return the default group if all its processes call this in time, or else a group of this one alone."""
        if not (distributed.is_available() and distributed.is_initialized()) or distributed.get_world_size() == 1:
            return cls()
        size, store = distributed.get_world_size(), distributed.group.WORLD.get_group_store()  # type: ignore[union-attr]
        # Not a barrier, which would pair up with whatever the others are waiting in.
        meeting, place = divmod(store.add(_ARRIVALS, 1) - 1, size)
        if place == size - 1:
            store.set(f"{_ARRIVALS}/{meeting}", "complete")
        try:
            store.wait([f"{_ARRIVALS}/{meeting}"], _PATIENCE)
        except RuntimeError:
            store.add(_ARRIVALS, -1)
            advice = "Make the same call in every process, or pass distributed=False."
            warnings.warn(
                f"The other processes have not joined, so this one works alone. {advice}",
                QuantizationWarning,
                stacklevel=2,
            )
            return cls()
        return cls(distributed.get_rank(), size)

    def average(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its mean over all processes, in place and unseen by autograd."""
        if self.size > 1 and tensors:
            flat = torch.cat([tensor.flatten() for tensor in tensors]) / self.size
            distributed.all_reduce(flat)
            for tensor, mean in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.data.copy_(mean.view_as(tensor))

    def gather(self, own: Item) -> list[Item]:
        """Return the item that each process passes as `own`, in the order of their ranks."""
        items = [own] * self.size
        if self.size == 1:
            return items
        distributed.all_gather_object(items, own)
        return pytree.tree_map_only(Tensor, _brought_here, items)

    def owns(self, index: int) -> bool:
        """Tell whether the item at `index` is this process's to compute."""
        return index % self.size == self.rank

    def spread(self, function: Callable[[Sequence[Item]], Iterable[Outcome]], items: Sequence[Item]) -> list[Outcome]:
        """Return the outcomes of all items in order. Each process calls `function` once, on all that it `owns`."""
        parts = self.gather(list(function(items[self.rank :: self.size])))
        return [parts[index % self.size][index // self.size] for index in range(len(items))]

    def pick(self, function: Callable[[int], Outcome], indices: Sequence[int]) -> list[Outcome]:
        """Return `function` of each of `indices`, in order. Each process computes the indices that it `owns`."""
        parts = self.gather({index: function(index) for index in indices if self.owns(index)})
        return [parts[index % self.size][index] for index in indices]

    def map(self, function: Callable[[Item], Outcome], items: Sequence[Item]) -> Iterator[Outcome]:
        """Yield `function` of each item, which the process that `owns` the item computes.

        All processes get all outcomes in the same order, so their sums match to the last bit.
        """
        for start in range(0, len(items), self.size):
            local_items = items[start + self.rank : start + self.rank + 1]
            for outcomes in self.gather([function(item) for item in local_items]):
                yield from outcomes


def _brought_here(tensor: Tensor) -> Tensor:
    """Move a tensor from the sender's accelerator to this process's own. A CPU or meta tensor stays as it is."""
    return (
        tensor
        if tensor.is_cpu or tensor.is_meta
        else tensor.to(torch.device(tensor.device.type, torch.accelerator.current_device_index()))
    )
