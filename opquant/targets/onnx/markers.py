"""Markers: nodes of a domain of their own, which torch's exporter passes through untouched.

Each carries an index into a list that says what it stands for. The functions here run only under export.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from opquant.backend import Encoding

DOMAIN = "opquant"


@dataclass(frozen=True)
class Rounding:
    """A marker that quantizes an activation to the codes from `qmin` to `qmax`, and dequantizes it.

    `clip` holds the lowest and highest code of a clamp that is applied to the codes in between. The operand is
    divided by `divisor` first, which costs nothing, as it joins the scale of the QuantizeLinear.
    """

    name: str = field(compare=False)
    encoding: Encoding
    qmin: int
    qmax: int
    clip: tuple[int, int] | None = None
    divisor: float = 1.0


@dataclass(frozen=True, eq=False)
class Constant:
    """A marker that dequantizes stored codes. With `transposed`, a matrix is written as its transpose."""

    name: str
    encoding: Encoding
    codes: Tensor
    transposed: bool = False


Marker = Rounding | Constant


def rounded(x: Tensor, index: int) -> Tensor:
    """Emit a marker that stands for quantizing and dequantizing `x`."""
    return _marker([x.float()], x.shape, index)


def constant(shape: list[int], index: int) -> Tensor:
    """Emit a marker that stands for a quantized constant."""
    return _marker([], shape, index)


def _marker(inputs: list[Tensor], shape: Any, index: int) -> Tensor:
    name = f"{DOMAIN}::Marker"
    return torch.onnx.ops.symbolic(name, inputs, {"index": index}, dtype=torch.float32, shape=shape, version=1)
