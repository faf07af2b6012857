"""A model's arguments, however the user spells them."""

import hashlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from opquant.core.errors import QuantizationError
from opquant.core.torch_private import flat_arguments, pytree


class Inputs(NamedTuple):
    """The positional and keyword arguments of one call of a model."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, batch: object) -> "Inputs":
        """Return a batch as a model's arguments.

        A tensor is the only argument, a tuple or list holds positional arguments, and a mapping holds keywords.
        """
        if isinstance(batch, cls):
            return batch
        if isinstance(batch, Tensor):
            return cls((batch,), {})
        if isinstance(batch, Mapping):
            return cls((), dict(batch))
        if isinstance(batch, tuple | list):
            return cls(tuple(batch), {})
        raise QuantizationError(
            f"The model's inputs must be a tensor, a tuple or a dict, not {type(batch).__name__}. "
            "Convert them first, for example with torch.as_tensor."
        )

    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in pytree.tree_leaves((self.args, self.kwargs)) if isinstance(leaf, Tensor)]

    def map(self, function: Callable[[Tensor], Tensor]) -> "Inputs":
        return Inputs(*pytree.tree_map_only(Tensor, function, (self.args, self.kwargs)))

    def open_axes(self, module: nn.Module) -> dict[Tensor, list[int]]:
        """Return, for each tensor, its axes longer than 1 whose size the exported graph `module` leaves dynamic."""
        if not isinstance(module, GraphModule) or not hasattr(module, "_in_spec"):
            return {}
        given = inspect.signature(module.forward).bind(*self.args, **self.kwargs).arguments.values()
        pairs = zip(flat_arguments(module, list(given)), module.graph.find_nodes(op="placeholder"), strict=True)
        return {
            tensor: [
                axis
                for axis, size in enumerate(node.meta["val"].shape)
                if not isinstance(size, int) and tensor.shape[axis] > 1
            ]
            for tensor, node in pairs
            if isinstance(tensor, Tensor)
            and isinstance(node.meta.get("val"), Tensor)
            and tensor.dim() == node.meta["val"].dim()
        }

    def digest(self) -> int:
        return digest((self.args, sorted(self.kwargs.items())), "")

    def __str__(self) -> str:
        described = (f"{type_name(t.dtype)}{list(t.shape)}" for t in self.tensors())
        return f"({', '.join(described)})"


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def digest(values: Any, salt: object) -> int:
    """Return a hash that depends only on the contents of `values` and on `salt`."""
    hashed = hashlib.sha256(str(salt).encode())
    for leaf in pytree.tree_leaves(values):
        flat = (
            leaf.detach().flatten().clone(memory_format=torch.contiguous_format) if isinstance(leaf, Tensor) else None
        )
        hashed.update(repr(leaf).encode() if flat is None else flat.view(torch.uint8).numpy(force=True).data)
    return int.from_bytes(hashed.digest()[:7])
