"""What FSDP2 needs of a prepared graph.

It gathers a module's parameters while that module is called. An exported graph calls none: it reads their parameters
itself. So the nodes that read a sharded module's parameters are run as that module's `forward`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, distributed, nn
from torch.fx import GraphModule, Node


@dataclass(frozen=True, eq=False)
class Block:
    """Consecutive nodes and blocks, which run inside a call of `module`."""

    module: nn.Module
    steps: Sequence["Node | Block"]
    all_input_nodes: Sequence[Node]  # named as in a node, so that `execution.last_uses` takes both
    outputs: Sequence[Node]


def is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def whole(tensor: Tensor) -> Tensor:
    """Return the full tensor, gathered if it is sharded. In that case all processes must call this function."""
    if not is_distributed():
        return tensor
    from torch.distributed.tensor import DTensor

    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def sharded_modules(model: nn.Module) -> dict[str, Any]:
    """Return the modules that `fully_shard` was applied to, by path."""
    if not is_distributed():
        return {}
    from torch.distributed.fsdp import FSDPModule

    return {path: module for path, module in model.named_modules() if isinstance(module, FSDPModule)}


def gather(model: nn.Module) -> None:
    """Give a sharded model whole tensors. They go to the CPU, since they may not fit one device."""
    if not (sharded := sharded_modules(model)):
        return
    for module in sharded.values():
        module.reshard()
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, nn.Parameter(whole(parameter.detach()).cpu(), parameter.requires_grad))
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, buffer.cpu())


def in_blocks(model: GraphModule, nodes: Sequence[Node], results: set[Node]) -> list[Node | Block]:
    """Return `nodes` grouped into a block for each sharded submodule, which spans all reads of its parameters."""
    stored = _from_stored_alone(nodes) - results
    order = _as_late_as_can_be(nodes, stored)
    place = {node: index for index, node in enumerate(order)}
    spans: list[tuple[int, int, nn.Module]] = []
    for path, module in (pair for pair in sharded_modules(model).items() if pair[1] is not model):
        names = {f"{path}.{name}" for name, _ in module.named_parameters(remove_duplicate=False)}
        reads = [node for node in order if node.op == "get_attr" and node.target in names]
        for node in reads:  # what comes from parameters alone may be a view of them
            reads += [user for user in node.users if user in place and user not in reads] if node in stored else []
        if reads:
            module.forward = _call
            spans.append((min(map(place.__getitem__, reads)), max(map(place.__getitem__, reads)) + 1, module))
    spans.sort(key=lambda span: (-span[0], span[1]))

    def taken(start: int, stop: int) -> tuple[list[Node | Block], int]:
        """Return the steps from `start` to `stop`, and where they end. A block that begins there is taken whole."""
        steps: list[Node | Block] = []
        while start < stop:
            if spans and spans[-1][0] == start:
                _, end, module = spans.pop()
                inner, end = taken(start, end)
                inputs = {source: None for node in order[start:end] for source in node.all_input_nodes}
                later = results.union(*(node.all_input_nodes for node in order[end:]))
                outputs = [node for node in order[start:end] if node in later]
                steps.append(Block(module, inner, [source for source in inputs if place[source] < start], outputs))
                start = end
            else:
                steps.append(order[start])
                start += 1
        return steps, start

    return taken(0, len(order))[0]


def _call(function: Callable[..., Any], *values: Any) -> Any:
    return function(*values)


def _from_stored_alone(nodes: Sequence[Node]) -> set[Node]:
    """Return the nodes that depend only on stored tensors, such as parameters and views of them."""
    stored: set[Node] = set()
    for node in nodes:
        sources = node.all_input_nodes
        if node.op == "get_attr" or (sources and node.users and stored.issuperset(sources)):
            stored.add(node)
    return stored


def _as_late_as_can_be(nodes: Sequence[Node], stored: set[Node]) -> list[Node]:
    """Return `nodes` with each `stored` one just before its first reader. Export reads all parameters at the start."""
    order: dict[Node, None] = {}

    def add(node: Node) -> None:
        for source in node.all_input_nodes:
            if source not in order:
                add(source)
        order[node] = None

    for node in nodes:
        if node not in stored:
            add(node)
    return list(order)
