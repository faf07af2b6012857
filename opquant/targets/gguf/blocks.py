"""The block formats of GGUF that opquant writes: their rows in the table, and their bytes.

A block is 32 neighbours in a row. It is stored as a float16 scale, which may be negative, and then its codes.
"""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy
import torch
from torch import Tensor

from opquant.backend import Scheme, imported
from opquant.validators import Format, Granularity, Port, Row

SIZE = 32
TYPES = {4: "Q4_0", 5: "Q5_0", 8: "Q8_0"}  # by their bits
SCHEMES = tuple(Scheme(name.lower(), None, bits, Granularity.BLOCK, SIZE) for bits, name in TYPES.items())

_SOURCE = "the gguf package's reader, and llama.cpp on x86-64"
_SCALE_BYTES = 2


def package() -> ModuleType:
    """Import gguf, or raise an error that says how to install it."""
    return imported("gguf", "gguf", "GGUF files need")


def rows() -> Iterator[Row]:
    """Yield the supported formats of a linear layer and of an embedding table."""
    for bits in TYPES:
        weight = Port(Format(bits, True, True, Granularity.BLOCK, block_size=SIZE, half_scales=True), constant=True)
        ports = {"input": Port(None), "weight": weight, "output": Port(None)}
        yield Row("MUL_MAT", ports | {"bias": Port(None)}, _SOURCE)
        yield Row("GET_ROWS", ports, _SOURCE)


def kind_of(bits: int) -> Any:
    """Return gguf's type for codes of so many bits."""
    return package().GGMLQuantizationType[TYPES[bits]]


def packed(codes: Tensor, scales: Tensor, bits: int) -> Tensor:
    """Return the bytes of each block, with one row for each scale."""
    codes, parts = codes.reshape(-1, SIZE), [scales.reshape(-1, 1).half().view(torch.uint8)]
    if bits == 8:
        return torch.cat([*parts, codes.view(torch.uint8)], 1)
    unsigned = (codes + 2 ** (bits - 1)).view(torch.uint8)
    if bits == 5:  # the fifth bits of all codes come first
        parts.append(torch.from_numpy(numpy.packbits((unsigned >> 4).numpy(), 1, "little")))
    first, second = (unsigned & 15).chunk(2, 1)
    return torch.cat([*parts, first | second << 4], 1)


def unpacked(data: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Return the codes and the scale of each block, as the gguf package reads its bytes."""
    scales = data[:, :_SCALE_BYTES].contiguous().view(torch.float16).float()
    values = torch.from_numpy(package().dequantize(data.numpy(), kind_of(bits)))
    return (values / scales).nan_to_num_(0).round_().to(torch.int8), scales[:, 0]
