"""Next to a conv or a pool, lowering moves the channels last. Some ops get that layout and cannot work in it.

A reshape ends its reach, and a matrix is the same in both layouts.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from opquant.core import graph as fx
from opquant.core.schemes import Scheme
from opquant.rewrites.engine import pattern, replaces
from opquant.rewrites.splice import Call

aten = torch.ops.aten


@replaces(aten.amin.default, when=lambda node, _: fx.value(node).dim() < fx.value(node.args[0]).dim())
def _minimum_keeps_its_axes(x: Tensor, dims: list[int], keep: bool) -> Tensor:
    return x.amin(dims, True).reshape(x.amin(dims).shape)


@pattern(aten.repeat.default)
def _repeat_on_rows(node: Node, scheme: Scheme) -> Call | None:
    """Lowering does not reorder the counts."""

    def repeated(x: Tensor, counts: list[int]) -> Tensor:
        for axis, count in enumerate(counts):
            if not isinstance(count, int) or count != 1:
                rows = x.reshape(-1, math.prod(x.shape[axis:])).repeat(1, count)
                x = rows.reshape(*x.shape[:axis], x.shape[axis] * count, *x.shape[axis + 1 :])
        return x

    source = fx.value(node.args[0])
    return Call(repeated, *node.args) if source.dim() == fx.value(node).dim() > 2 else None


@pattern(aten.topk.default, aten.sort.default)
def _ranking_on_rows(node: Node, scheme: Scheme) -> Call | None:
    """HTP ranks along its own last axis only."""
    named = fx.arguments(node)
    x, op = named.pop("self"), node.target
    if (rank := fx.value(x).dim()) < 3 or named["dim"] not in (-1, rank - 1):
        return None

    def ranked(x: Tensor, *settings: Any) -> list[Tensor]:
        parts = op(x.reshape(-1, x.shape[-1]), *settings)  # type: ignore[operator]
        return [part.reshape(*x.shape[:-1], part.shape[-1]) for part in parts]

    return Call(ranked, x, *(named | {"dim": -1}).values())


REWRITES = (_minimum_keeps_its_axes, _repeat_on_rows, _ranking_on_rows)
