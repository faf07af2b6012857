"""Shapes as XNNPACK's partitioner wants them."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true


def spelled_sizes(shape: Sequence[Any]) -> list[Any]:
    """Return a reshape's sizes with the only dynamic one as -1, which is the form that XNNPACK takes."""
    sizes = [size if isinstance(size, int) else -1 for size in shape]
    return sizes if sizes.count(-1) == 1 and 0 not in sizes else list(shape)


def reshaped(x: Tensor, shape: Sequence[Any]) -> Tensor:
    """Return `x` in this shape. XNNPACK copies for a reshape, so one that changes nothing is left out."""
    is_idle = x.dim() == len(shape) and all(statically_known_true(a == b) for a, b in zip(x.shape, shape, strict=True))
    return x if is_idle else x.reshape(spelled_sizes(shape))
