"""Reusing torch's own decompositions."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from opquant.core.torch_private import OpOverload
from opquant.rewrites.splice import Call


@functools.cache
def _table() -> dict[Any, Callable[..., Any]]:
    return torch.export.default_decompositions().materialize()


class _Decomposition(Call):
    """Stands only if it is made of other ATen operators: backends do not know torch's primitives."""

    def __init__(self, node: Node, function: Callable[..., Any]) -> None:
        super().__init__(function, *node.args, **node.kwargs)
        self._op = node.target

    def accepts(self, traced: Graph) -> bool:
        ops = {node.target for node in traced.nodes if isinstance(node.target, OpOverload)}
        return self._op not in ops and all(op.namespace != "prims" for op in ops)


def call(node: Node, function: Callable[..., Any] | None = None) -> Call | None:
    """What lowering would turn `node` into, if anything; or `function`, under the same terms."""
    function = function or _table().get(node.target)
    return None if function is None else _Decomposition(node, function)
