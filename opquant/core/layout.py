"""Checking batches against the arguments that a model is exported with, and arranging them alike."""

import inspect
import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from opquant.core.calling import positional_limit, require_named
from opquant.core.errors import QuantizationError, first_line
from opquant.core.inputs import Inputs, type_name
from opquant.core.torch_private import Signature, pytree

# The phrases in which torch's kernels report a wrong dtype. They have no error class for it.
_ABOUT_TYPES = re.compile(r"dtype|scalar ?type|input type \(|not implemented for '|LongTensor|int64", re.IGNORECASE)
_ABSENT = inspect.Parameter.empty
_CONVERT = "Convert it to that dtype, scaling pixels as in training."
_COMPLETE = "A graph has fixed arguments, so all batches need the same. For no mask, pass one that hides nothing."


class Layout:
    """The arguments that all batches must have, since export fixes them.

    They are those of `model` if it is an exported graph, and otherwise those of the `first` batch.
    """

    def __init__(self, model: nn.Module, first: Inputs) -> None:
        self._source = "the first batch has"
        if isinstance(model, GraphModule) and Signature.codegen(model):
            values = [node.meta.get("val") for node in model.graph.find_nodes(op="placeholder")]
            first, self._source = Inputs(*Signature.of(model).arguments(values)), "the graph was exported with"
        self._signature, self._limit = inspect.signature(model.forward), positional_limit(model)
        self._expected = self._named(first)
        leaves, self._spec = pytree.tree_flatten(tuple(first))
        places = self._named(Inputs(*pytree.tree_unflatten(range(len(leaves)), self._spec)))
        self._order = sorted(places, key=places.__getitem__)

    def arranged(self, batch: Inputs) -> Inputs:
        """Return `batch` with the layout's split into positional and keyword arguments, and its order of keys."""
        require_named(list(self._signature.parameters), self._limit, len(batch.args))
        given = self._named(batch)
        for name in given | self._expected:
            has, had = given.get(name, _ABSENT), self._expected.get(name, _ABSENT)
            if _kind(has) != _kind(had):
                remedy = _CONVERT if isinstance(has, Tensor) and isinstance(had, Tensor) else _COMPLETE
                raise QuantizationError(
                    f"The batch has {_described(has)} for {name}, where {self._source} {_described(had)}. {remedy}"
                )
        return Inputs(*pytree.tree_unflatten([given[name] for name in self._order], self._spec))

    def _named(self, batch: Inputs) -> dict[str, Any]:
        """Return the leaves of `batch` by their paths, such as `masks[0]`."""
        return {
            name + pytree.keystr(path): leaf
            for name, argument in bound(self._signature, batch).items()
            for path, leaf in pytree.tree_leaves_with_path(argument)
        }


def bound(signature: inspect.Signature, batch: Inputs) -> dict[str, Any]:
    """Return the arguments of `batch` by the names of the parameters that take them."""
    try:
        return signature.bind(*batch.args, **batch.kwargs).arguments
    except TypeError as error:
        raise QuantizationError(
            f"The model's forward cannot take the batch {batch}: {error}. If a batch also holds labels, pass "
            "a function that picks the model's arguments, such as inputs=lambda batch: batch[0]."
        ) from error


def type_advice(batch: Inputs, error: Exception) -> str:
    """Return the cause and the remedy if the dtypes in `batch` made a model raise `error`, or else ""."""
    odd = dict.fromkeys(tensor.dtype for tensor in batch.tensors() if tensor.dtype != torch.float32)
    suspects = [dtype for dtype in odd if dtype not in (torch.int64, torch.bool)] or list(odd)
    if not suspects or not _ABOUT_TYPES.search(first_line(error)):
        return ""
    return (
        f"The batch holds {' and '.join(map(type_name, suspects))}, and the model takes another dtype. Convert values "
        "with .float(), scaling pixels as in training, and indices with .long()."
    )


def _described(leaf: object) -> str:
    if leaf is _ABSENT:
        return "nothing"
    return f"a tensor of {type_name(leaf.dtype)}" if isinstance(leaf, Tensor) else repr(leaf)[:40]


def _kind(leaf: object) -> tuple[bool, ...]:
    """Return a key that is equal for leaves that differ in precision at most.

    Floats, integers and booleans have different keys, since their values mean different things, as pixels and masks do.
    """
    return (leaf.is_floating_point(), leaf.dtype == torch.bool) if isinstance(leaf, Tensor) else (leaf is _ABSENT,)
