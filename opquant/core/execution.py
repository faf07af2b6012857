"""Running a graph node by node, with a function that decides how each node is computed.

`run` takes a whole graph from its inputs to its outputs. A caller that runs only some nodes, or keeps the values
between two parts, uses `last_uses` and `walk`.
"""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch.fx import GraphModule, Node

from opquant.core.constants import held, stored


class Reader(Protocol):
    """A node, or a group of nodes that is run as one."""

    @property
    def all_input_nodes(self) -> Sequence[Node]: ...


AnyReader = TypeVar("AnyReader", bound=Reader)


def operands(node: Node, values: Mapping[Node, Any]) -> tuple[Any, Any]:
    """Return the positional and keyword arguments of `node`, with each node among them replaced by its value."""
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
    return args, kwargs


def evaluate(node: Node, values: Mapping[Node, Any], device: torch.device | None = None) -> Any:
    """Compute `node` as its module would, from the `values` of its operands. A placeholder looks up its own value.

    With a `device`, an operator that names a device for its result uses this one instead.
    """
    if node.op == "get_attr":
        return stored(node)
    if node.op == "placeholder":
        return node.args[0] if node.args and node not in values else values[node]  # the argument is a default
    args, kwargs = operands(node, values)
    if node.op == "output":
        return args[0]
    if device is not None and kwargs.get("device") is not None:
        kwargs = {**kwargs, "device": device}
    elif device is not None and node.target is torch.ops.aten.to.device:
        args = (args[0], device, *args[2:])
    if callable(node.target):
        return node.target(*args, **kwargs)
    if node.op == "call_method":
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return held(node)(*args, **kwargs)


def last_uses(nodes: Sequence[AnyReader], kept: Container[Node] = ()) -> dict[AnyReader, list[Any]]:
    """Return, for each of `nodes`, the values that no later one reads, apart from those that are `kept`.

    A result that nothing reads is listed under the node that makes it.
    """
    last_reader = {value: node for node in nodes for value in (node, *node.all_input_nodes)}
    uses: dict[AnyReader, list[Any]] = {node: [] for node in nodes}
    for value, node in last_reader.items():
        if value not in kept:
            uses[node].append(value)
    return uses


def walk(
    nodes: Iterable[AnyReader],
    values: dict[Any, Any],
    compute: Callable[[AnyReader, Any], Any],
    released: Mapping[AnyReader, Iterable[Any]],
) -> None:
    """Store `compute(node, values)` in `values` for each of `nodes` in turn.

    After each node, the values that `released` lists for it are dropped, so that memory follows the live values.
    `last_uses` gives those lists.
    """
    for node in nodes:
        values[node] = compute(node, values)
        for value in released.get(node, ()):
            values.pop(value, None)


def run(module: GraphModule, inputs: Iterable[Any], compute: Callable[[Node, dict[Node, Any]], Any] = evaluate) -> Any:
    """Run a whole graph on the values of its placeholders, and return its flat outputs.

    `compute` is called with each node and the live values. It calls `evaluate` for a node that it leaves as it is.
    """
    nodes, output = list(module.graph.nodes), module.graph.output_node()
    values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=False))
    walk(nodes, values, compute, last_uses(nodes, {output}))
    return values[output]
