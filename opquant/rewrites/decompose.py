"""Reusing torch's own decompositions."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from opquant.core.graph import is_mutable
from opquant.core.torch_private import OpOverload, decomposition_table, without_overrides
from opquant.rewrites.inplace import remove_writes
from opquant.rewrites.splice import Call


@functools.cache
def _table() -> dict[Any, Callable[..., Any]]:
    return torch.export.default_decompositions().materialize()


class _Decomposition(Call):
    """A call to torch's decomposition of a node.

    It is accepted only if it is pure and made of other operators, none of them from `prims`: backends do not know
    torch's primitives.
    """

    def __init__(self, node: Node, function: Callable[..., Any]) -> None:
        def body(*args: Any, **kwargs: Any) -> Any:
            with without_overrides():
                return function(*args, **kwargs)

        super().__init__(body, *node.args, **node.kwargs)
        self._op = node.target

    def accepts(self, traced: GraphModule) -> bool:
        remove_writes(traced)
        ops = {node.target for node in traced.graph.nodes if isinstance(node.target, OpOverload)}
        is_pure = not any(map(is_mutable, traced.graph.nodes))
        return is_pure and self._op not in ops and all(op.namespace != "prims" for op in ops)


def call(node: Node, *, core_too: bool = False) -> Call:
    """Return a call to the decomposition that lowering would apply to `node`. The call declines if there is none.

    With `core_too`, an operator that lowering would keep is also decomposed, if torch knows how.
    """
    assert isinstance(node.target, OpOverload)
    # The table leaves out composite operators that return views, which lowering always takes apart.
    otherwise = decomposition_table.get(node.target) if core_too else None
    return _Decomposition(node, _table().get(node.target, otherwise or node.target.decompose))
