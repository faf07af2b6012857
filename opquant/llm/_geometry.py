"""Exporting a vision tower for one size of image.

A tower computes its patches' positions, its masks and its splits from tensors, and reads them back as Python numbers,
which export cannot follow. For one size of image they are constants.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opquant.core.torch_private import FakeTensor, outside_tracing, pytree


class FixedGeometry(TorchFunctionMode):
    """A mode for export that computes on real values wherever no weight is involved.

    The traced `pixels` get a real twin, and so does each float tensor that is computed from them without a weight. The
    integers and booleans that follow from twins, such as a mask of the images that are no padding, become constants.
    """

    def __init__(self, pixels: Tensor) -> None:
        super().__init__()
        with outside_tracing():
            self._twins = {id(pixels): (pixels, torch.ones(tuple(pixels.shape), device=pixels.device))}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        traced = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, FakeTensor)]
        if function is Tensor.__getitem__ and traced and _is_constant_mask(args[1]):
            with outside_tracing():
                args = args[0], args[1].nonzero()[:, 0]  # a mask would give the result a size that depends on data
        if any(id(tensor) not in self._twins for tensor in traced):
            return function(*args, **kwargs)
        real_args, real_kwargs = pytree.tree_map_only(FakeTensor, lambda fake: self._twins[id(fake)][1], (args, kwargs))
        with outside_tracing():
            real = function(*real_args, **real_kwargs)
        if not traced or not any(
            isinstance(leaf, Tensor) and leaf.is_floating_point() for leaf in pytree.tree_leaves(real)
        ):
            return real
        result = function(*args, **kwargs)
        for fake, twin in zip(pytree.tree_leaves(result), pytree.tree_leaves(real), strict=True):
            self._twins[id(fake)] = fake, twin
        return result


def _is_constant_mask(index: Any) -> bool:
    return (
        isinstance(index, Tensor)
        and not isinstance(index, FakeTensor)
        and index.dtype == torch.bool
        and index.dim() == 1
    )
