"""Every private name of torch that opquant uses, each with its reason."""

from typing import Any

import torch

# Export removes most decompositions from its public table, among them those of LSTM and GRU.
from torch._decomp import decomposition_table

# Without it, some C++ shape functions fix every dynamic size that they meet.
from torch._dispatch.python import enable_python_dispatcher

# The types of an FX node's target have no public alias.
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket

# Nodes carry fake tensors, and new nodes need theirs from the same mode.
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

# Export flattens inputs and outputs with this module; there is no public twin.
from torch.utils import _pytree as pytree

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "decomposition_table",
    "enable_python_dispatcher",
    "pytree",
    "same_storage",
    "schema",
    "without_overrides",
]


def without_overrides() -> Any:
    """A context in which a composite operator runs its own C++ body, where a tracer would record it whole."""
    return torch._C.DisableTorchFunction()


def schema(op: OpOverload) -> Any:
    """The operator's signature: the only source of its argument names, defaults and writes."""
    return op._schema


def same_storage(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors alias. Fake tensors have no data pointer to compare."""
    return torch._C._is_alias_of(a, b)  # type: ignore[attr-defined]
