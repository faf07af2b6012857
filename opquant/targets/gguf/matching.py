"""Finding a model's weights among a template's tensors, by their values alone.

llama.cpp's converter renames tensors, reorders their rows, and cuts or stacks them. So each *piece* of a template's
tensor is looked up among those of the model's weights. A piece is a row of that tensor or, where columns have moved
too, a block. Its key is a hash of its values' signs, which no choice of float type changes.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from opquant.targets.gguf import blocks

_VALUES_AT_ONCE = 2**22
_PROBES = 16  # pieces of a tensor, from which the weights that it holds are found
_TOLERANCE = 2.0**-7  # of a value: it may have been rounded to bfloat16 on either side
_UNDERFLOW = 2.0**-24  # the smallest step of float16


@dataclass(frozen=True)
class Matrix:
    """A tensor whose last axis has `width` values, and a function that reads some of its `height` rows as floats."""

    height: int
    width: int
    rows: Callable[[Tensor], Tensor]

    @property
    def size(self) -> int:
        return self.height * self.width

    def pieces(self, length: int, places: Tensor) -> Tensor:
        """Return the pieces of `length` values at these places, which count through the rows."""
        per_row = self.width // length
        rows, which = (places // per_row).unique(return_inverse=True)
        return self.rows(rows).float().view(-1, per_row, length)[which, places % per_row]


class Part(NamedTuple):
    """The pieces of `length` values at the `places` of a template's tensor, and their `origins` in one weight."""

    weight: str
    length: int
    places: Tensor
    origins: Tensor


def placed(weights: Mapping[str, Matrix], tensors: Mapping[str, Matrix]) -> dict[str, list[Part]]:
    """Return the parts of each of `tensors` that consists of pieces of the `weights`, apart from rows of zeros."""
    found: dict[str, list[Part]] = {}
    for by_blocks in (False, True):
        used = {part.weight for parts in found.values() for part in parts}
        index = _Index({name: weight for name, weight in weights.items() if name not in used})
        for name, tensor in tensors.items():
            if name not in found and (parts := index.parts_of(tensor, blocks.SIZE if by_blocks else tensor.width)):
                found[name] = parts
    return found


def missing(weights: Mapping[str, Matrix], found: Mapping[str, list[Part]]) -> list[str]:
    """Return the names of the weights that no tensor holds."""
    used = {part.weight for parts in found.values() for part in parts}
    return [name for name in weights if name not in used]


def are_close(first: Tensor, second: Tensor) -> Tensor:
    """Tell for each row whether its values are the same but for the rounding of a 16-bit float."""
    return torch.isclose(first, second, _TOLERANCE, _UNDERFLOW).all(-1)


class _Index:
    """The keys of the weights' pieces, in order. Those of each length are computed when it is first asked for."""

    def __init__(self, weights: Mapping[str, Matrix]) -> None:
        self._weights, self._taken = weights, defaultdict[str, int](int)
        self._keys: dict[int, dict[str, tuple[Tensor, Tensor]]] = {}

    def parts_of(self, tensor: Matrix, length: int) -> list[Part]:
        """Return the parts of `tensor`, or none unless they make up all of it."""
        if not (known := self._of_length(length)):
            return []
        count = tensor.size // length
        probes = _keys(tensor.pieces(length, torch.linspace(0, count - 1, _PROBES, dtype=torch.float64).long()))
        hits = {name: int((keys[_place(keys, probes)] == probes).sum()) for name, (keys, _) in known.items()}
        # Of two equal weights, each serves one tensor.
        likeliest = sorted(filter(hits.get, hits), key=lambda name: (-hits[name], self._taken[name]))
        parts, left = [], torch.arange(count)
        for name in likeliest:
            origins = torch.cat([self._origins(name, tensor, length, some) for some in _in_turns(left, length)])
            if (origins >= 0).any():
                parts.append(Part(name, length, left[origins >= 0], origins[origins >= 0]))
            if not len(left := left[origins < 0]):
                break
        if not parts or any(tensor.pieces(length, some).any() for some in _in_turns(left, length)):
            return []
        for part in parts:
            self._taken[part.weight] += 1
        return parts

    def _of_length(self, length: int) -> dict[str, tuple[Tensor, Tensor]]:
        if length not in self._keys:
            self._keys[length] = {}
            for name, weight in self._weights.items():
                if not weight.width % length:
                    turns = _in_turns(torch.arange(weight.height), weight.width)
                    keys = torch.cat([_keys(weight.rows(rows).reshape(-1, length)) for rows in turns])
                    self._keys[length][name] = keys.sort(stable=True)
        return self._keys[length]

    def _origins(self, name: str, tensor: Matrix, length: int, places: Tensor) -> Tensor:
        """Return where the weight has each of the tensor's pieces at `places`, or -1."""
        (keys, order), weight = self._keys[length][name], self._weights[name]
        pieces, origins = tensor.pieces(length, places), torch.full_like(places, -1)
        wanted = _keys(pieces)
        # A piece that has not moved is taken from its own place, even if the weight has it twice.
        open_ = (places < len(keys)).nonzero().flatten()
        origins[open_] = places[open_].where(are_close(weight.pieces(length, places[open_]), pieces[open_]), -1)
        open_, tried = (origins < 0).nonzero().flatten(), torch.searchsorted(keys, wanted)
        while len(open_ := open_[(tried[open_] < len(keys)) & (keys[tried[open_] % len(keys)] == wanted[open_])]):
            is_same = are_close(weight.pieces(length, order[tried[open_]]), pieces[open_])
            origins[open_[is_same]] = order[tried[open_[is_same]]]
            open_, tried = open_[~is_same], tried + 1
        return origins


def _keys(pieces: Tensor) -> Tensor:
    words = numpy.packbits(pieces.signbit().numpy(), 1).view(numpy.uint32).astype(numpy.int64)
    factors = torch.randint(2**62, words.shape[1:], generator=torch.Generator().manual_seed(0)) | 1
    return (torch.from_numpy(words) * factors).sum(1)


def _place(keys: Tensor, wanted: Tensor) -> Tensor:
    return torch.searchsorted(keys, wanted).clamp_max_(len(keys) - 1)


def _in_turns(places: Tensor, length: int) -> tuple[Tensor, ...]:
    return places.split(math.ceil(_VALUES_AT_ONCE / length)) if len(places) else ()
