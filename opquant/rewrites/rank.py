"""Reshaping around operators whose tensors have more axes than the backend takes.

The reshapes to the high rank and back meet their neighbours and merge, so no tensor of that rank is left.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opquant.core import graph as fx
from opquant.core.schemes import Scheme
from opquant.rewrites.engine import Rewrite
from opquant.rewrites.movement import PERMUTES, axis_order
from opquant.rewrites.splice import Call

aten = torch.ops.aten

_ALONG_ONE_AXIS = {
    *(aten.slice.Tensor, aten.select.int, aten.index_select.default, aten.cat.default, aten.cumsum.default),
    *(aten.softmax.int, aten._softmax.default, aten._safe_softmax.default, aten.log_softmax.int),
    *(aten.argmax.default, aten.argmin.default, aten._log_softmax.default),
}
_ALONG_AXES = {aten.sum.dim_IntList, aten.mean.dim, aten.amax.default, aten.amin.default, aten.flip.default}
_ON_ROWS = {aten.linear.default, aten.layer_norm.default, aten.rms_norm.default}
_POINTWISE = {aten.to.dtype, aten.where.self, aten.hardswish.default, aten.__and__.Tensor, aten.__or__.Tensor}


def within(max_rank: Callable[[Node, Scheme], int]) -> Rewrite:
    """Return a rewrite that reduces an operator's tensors to `max_rank(node, scheme)` axes, where it knows how."""

    def match(node: Node, scheme: Scheme) -> Call | None:
        limit = max_rank(node, scheme)
        tensors = [candidate for candidate in (node, *node.all_input_nodes) if fx.is_tensor(candidate)]
        if not fx.is_tensor(node) or all(fx.value(tensor).dim() <= limit for tensor in tensors):
            return None
        op: Any = node.target
        named = fx.arguments(node)
        if op in PERMUTES:
            return Call(_permuted, node.args[0], axis_order(node), limit)
        if op in _ALONG_ONE_AXIS or op in _ALONG_AXES:
            return Call(_along_axes, op, named)
        if op in _ON_ROWS:
            return Call(_on_rows, op, *node.args)
        if op is aten.matmul.default:
            return Call(_batched, *node.args)
        if op is aten.expand.default:
            return Call(_expanded, *node.args[:2])
        if torch.Tag.pointwise in op.tags or op in _POINTWISE:
            return Call(_pointwise, op, limit, node.args, node.kwargs)
        return None

    return Rewrite((), match)


def _is_one(size: Any) -> bool:
    return statically_known_true(size == 1)


def _on_rows(op: Any, x: Tensor, *rest: Any) -> Tensor:
    return op(x.reshape(-1, x.shape[-1]), *rest).reshape(*x.shape[:-1], -1)


def _batched(a: Tensor, b: Tensor) -> Tensor:
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (x.expand(*batch, *x.shape[-2:]).reshape(-1, *x.shape[-2:]) for x in (a, b))
    return (a @ b).reshape(*batch, a.shape[-2], b.shape[-1])


def _around(x: Tensor, dim: int) -> Tensor:
    """Reshape `x` to have one axis before `dim` and, unless `dim` is the last, one axis after it."""
    inner = [math.prod(x.shape[dim + 1 :])] if dim < x.dim() - 1 else []
    return x.reshape(math.prod(x.shape[:dim]), x.shape[dim], *inner)


def _along_axes(op: Any, named: dict[str, Any]) -> Tensor:
    keywords = {name: named.pop(name) for name in ["dtype"] if name in named}
    shape = op(*named.values(), **keywords).shape
    key = "dims" if "dims" in named else "dim"
    first, operand = next(iter(named.items()))
    parts = operand if op is aten.cat.default else [operand]
    dims = named[key] if op in _ALONG_AXES else [named[key]]
    for dim in (dim % parts[0].dim() for dim in dims):
        flat = [_around(part, dim) for part in parts]
        changed = {first: flat if op is aten.cat.default else flat[0], key: [1] if op in _ALONG_AXES else 1}
        result = op(*(named | changed).values(), **keywords)
        parts = [result.reshape(*parts[0].shape[:dim], -1, *parts[0].shape[dim + 1 :])]
    return parts[0].reshape(shape)


def _expanded(x: Tensor, sizes: list[Any]) -> Tensor:
    for dim, size in enumerate(x.expand(sizes).shape):
        if _is_one(x.shape[dim]) and not _is_one(size):
            flat = _around(x, dim)
            x = flat.expand(-1, size, *flat.shape[2:]).reshape(*x.shape[:dim], size, *x.shape[dim + 1 :])
    return x


def _pointwise(op: Any, limit: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    tensors = [operand for operand in args if isinstance(operand, Tensor)]
    shape = torch.broadcast_shapes(*(tensor.shape for tensor in tensors))
    if any(tensor.dim() != len(shape) for tensor in tensors):
        tensors = [tensor[(None,) * (len(shape) - tensor.dim())] for tensor in tensors]
    # Neighbouring axes merge if the same operands are broadcast along them.
    axes = [axis for axis, size in enumerate(shape) if not _is_one(size)]
    runs = [list(run) for _, run in itertools.groupby(axes, lambda axis: [_is_one(x.shape[axis]) for x in tensors])]
    if len(runs) > limit:
        tensors, runs = [tensor.expand(shape) for tensor in tensors], [axes]
    flat = (x.reshape([math.prod(x.shape[axis] for axis in run) for run in runs] or [1]) for x in tensors)
    return op(*(next(flat) if isinstance(operand, Tensor) else operand for operand in args), **kwargs).reshape(shape)


def _permuted(x: Tensor, order: list[int], limit: int) -> Tensor:
    sizes = x.shape
    # Axes of size 1 can be dropped, and neighbours that stay neighbours move as one.
    current = [axis for axis in range(x.dim()) if not _is_one(sizes[axis])]
    runs: list[list[int]] = []
    for axis in (axis for axis in order if axis in current):
        if runs and current.index(axis) == current.index(runs[-1][-1]) + 1:
            runs[-1].append(axis)
        else:
            runs.append([axis])

    def extent(group: list[list[int]]) -> Any:
        return math.prod(sizes[axis] for run in group for axis in run)

    standing = sorted(runs)
    if len(runs) <= limit:
        x = x.reshape([extent([run]) for run in standing]).permute([standing.index(run) for run in runs])
    else:
        for place, run in enumerate(runs):
            if (position := standing.index(run)) != place:
                blocks = (standing[:place], standing[place:position], [run], standing[position + 1 :])
                x = x.reshape([extent(block) for block in blocks]).transpose(1, 2)
                standing.insert(place, standing.pop(position))
    return x.reshape([sizes[axis] for axis in order])
