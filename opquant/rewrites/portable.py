"""Substitutes for the float ops that ExecuTorch's runtime has no kernel for, written with ops that it has."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from opquant.core import graph as fx
from opquant.core.schemes import Scheme
from opquant.rewrites import pooling
from opquant.rewrites.splice import Call

aten = torch.ops.aten

_MEAN, _MAX = 1, 2  # modes of an embedding bag; 0 is the sum


def _embedding_bag(node: Node) -> Call:
    named = fx.arguments(node)
    mode, padding = named["mode"], named.get("padding_idx")

    def run(table: Tensor, indices: Tensor, offsets: Tensor, weights: Tensor | None) -> Any:
        if any(fx.result_index(result) for result in fx.results(node) if result.users):
            return NotImplemented  # the other results serve the backward pass
        indices, places = indices.long(), torch.arange(len(indices), device=indices.device)
        ends = offsets[1:] if named["include_last_offset"] else functional.pad(offsets[1:], (0, 1), value=len(indices))
        member = (places >= offsets[: len(ends), None]) & (places < ends[:, None])  # per bag and index
        if padding is not None and (padding >= 0 or node.target is aten.embedding_bag.padding_idx):
            member = member & (indices != padding % len(table))
        rows, shares = functional.embedding(indices, table), member.to(table.dtype)
        if mode == _MAX:
            largest = rows.where(member[..., None], -torch.inf).amax(1)
            return [largest.where(member.any(1, keepdim=True), 0)] * 4
        sums = shares @ (rows if weights is None else rows * weights[:, None])
        return [sums / shares.sum(1, keepdim=True).clamp_min(1) if mode == _MEAN else sums] * 4

    return Call(run, *(named[name] for name in ("weight", "indices", "offsets", "per_sample_weights")))


def _sorted(x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = False) -> Any:
    return NotImplemented if stable or not x.dim() else tuple(x.topk(x.shape[dim], dim, descending))


def _argsort(x: Tensor, **settings: Any) -> Any:
    return NotImplemented if (both := _sorted(x, **settings)) is NotImplemented else both[1]


def _kthvalue(x: Tensor, k: int, dim: int, keepdim: bool) -> Any:
    if not x.dim():
        return NotImplemented
    return [part.narrow(dim, k - 1, 1) if keepdim else part.select(dim, k - 1) for part in x.topk(k, dim, False)]


def _median(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return _median(x.flatten(), 0)[0]
    return _kthvalue(x, (x.shape[dim] + 1) // 2, dim, keepdim) if x.dim() else NotImplemented


def _cummax(x: Tensor, dim: int) -> Any:
    if not x.is_floating_point():
        return NotImplemented
    values, indices = (-x).cummin(dim)
    return -values, indices


def _by_name(function: Callable[..., Any]) -> Callable[[Node], Call]:
    """Return a substitute that calls `function` with a node's first operand, and its other arguments by name."""
    return lambda node: Call(function, node.args[0], **dict(list(fx.arguments(node).items())[1:]))


def _pool(match: Callable[[Node, Scheme], Any]) -> Callable[[Node], Call | None]:
    return lambda node: match(node, Scheme("float", None, None))


_GROUPS: dict[str, Callable[[Node], Call | None]] = {
    "embedding_bag.default embedding_bag.padding_idx _embedding_bag.default": _embedding_bag,
    "_embedding_bag_forward_only.default": _embedding_bag,
    "sort.default sort.stable": _by_name(_sorted),
    "argsort.default argsort.stable": _by_name(_argsort),
    "kthvalue.default": _by_name(_kthvalue),
    "median.default median.dim": _by_name(_median),
    "cummax.default": _by_name(_cummax),
    "adaptive_max_pool1d.default adaptive_max_pool2d.default adaptive_max_pool3d.default": _pool(
        pooling.adaptive_max_pool.match
    ),
    "max_pool3d.default": _pool(pooling.max_pool.match),
    "adaptive_avg_pool3d.default": _pool(pooling.adaptive_average_pool.match),
    "avg_pool3d.default": _pool(pooling.average_pool(lambda node, scheme: False)),
}
SUBSTITUTES = {operator.attrgetter(name)(aten): how for names, how in _GROUPS.items() for name in names.split()}
