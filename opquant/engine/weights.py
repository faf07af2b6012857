"""The weight store: constants in float32 on the working device, made on demand and kept while there is room."""

from collections import OrderedDict
from collections.abc import Callable, Hashable

import torch
from torch import Tensor
from torch.fx import Node

from opquant.core import constants, memory, spill
from opquant.core.qdq import is_dequantize, read_encoding

_LARGE_TENSOR = 2**25  # bytes; the C library takes new memory for such a tensor, whatever it has free


class WeightStore:
    """A cache of float32 constants on `device`, which drops the least recently used beyond `capacity` bytes.

    With `channels_last`, conv kernels get that layout, in which a CPU runs a conv net about twice as fast.
    """

    def __init__(self, device: torch.device, capacity: int, channels_last: bool) -> None:
        self.device, self.capacity, self.channels_last = device, capacity, channels_last
        self._kept: OrderedDict[Hashable, tuple[object, Tensor]] = OrderedDict()
        self._bytes = 0

    def load(self, node: Node) -> Tensor:
        """Return a constant of a float graph, or the values of one that a converted graph dequantizes."""
        if is_dequantize(node):
            codes = node.all_input_nodes[0]
            return self.made(node, None, lambda: read_encoding(node).dequantize(constants.held(codes).to(self.device)))
        held = constants.held(node)
        if constants.is_plain(node) and held.device == self.device and not self._is_restrided(held):
            spill.note_read(held)
            return held.detach()
        return self.made(node, None, lambda: constants.stored(node, device=self.device).detach())

    def rows(self, table: Node, ids: Tensor) -> Tensor:
        """Return the rows of `table` at `ids`, as an embedding would, without loading the other rows."""
        held = constants.held(table.all_input_nodes[0] if is_dequantize(table) else table)
        flat = torch.arange(len(held), device=held.device).index_select(0, ids.flatten().to(held.device))
        if is_dequantize(table):
            spill.note_read(held)
            picked = read_encoding(table).of_rows(flat).dequantize(held[flat].to(self.device))
        else:
            picked = constants.stored(table, flat, self.device).detach()
        return picked.reshape(*ids.shape, *held.shape[1:])

    def made(self, key: Hashable, version: object, make: Callable[[], Tensor]) -> Tensor:
        """Return the tensor that is cached for `key` and this very `version` object, or else `make` and cache it.

        The newest tensor stays in the cache, however large it is.
        """
        if key in self._kept and self._kept[key][0] is version:
            self._kept.move_to_end(key)
            return self._kept[key][1]
        self._bytes -= self._kept.pop(key)[1].nbytes if key in self._kept else 0
        self._shrink(0)
        tensor = make()
        tensor = tensor.to(memory_format=torch.channels_last) if self._is_restrided(tensor) else tensor
        self._shrink(tensor.nbytes)
        self._kept[key], self._bytes = (version, tensor), self._bytes + tensor.nbytes
        return tensor

    def clear(self) -> None:
        self._kept.clear()
        self._bytes = 0

    def _shrink(self, room: int) -> None:
        if room > min(self.capacity // 4, _LARGE_TENSOR):  # or freed memory would add up with the new tensor
            memory.release()
        while self._kept and self._bytes + room > self.capacity:
            self._bytes -= self._kept.popitem(last=False)[1][1].nbytes

    def _is_restrided(self, tensor: Tensor) -> bool:
        return self.channels_last and tensor.dim() == 4 and tensor.shape[2:].numel() > 1
