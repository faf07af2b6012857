"""Applying rewrites: one walk over the graph, one recompile."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from opquant.core import constants
from opquant.core import graph as fx
from opquant.core.provenance import inherit, origin
from opquant.core.schemes import Scheme
from opquant.core.torch_private import OpOverload, pytree
from opquant.core.traits import Trait, has
from opquant.rewrites import decompose
from opquant.rewrites.splice import Call, splice

_DEEPEST = 32  # rewrites that nest deeper than this are taken to be in a loop


@dataclass(frozen=True)
class Rewrite:
    """A replacement for the nodes of some operators.

    `match` returns what should replace a node: a call to trace in its place, another node, or `None` to keep it. It is
    called for the nodes of `ops`, or for all nodes if `ops` is empty.
    """

    ops: tuple[Any, ...]
    match: Callable[[Node, Scheme], Call | Node | None]


def pattern(*ops: Any) -> Callable[[Callable[[Node, Scheme], Call | Node | None]], Rewrite]:
    """Make a rewrite from a function that inspects the graph."""
    return lambda match: Rewrite(ops, match)


def replaces(*ops: Any, when: Callable[[Node, Scheme], bool] | None = None) -> Callable[[Callable[..., Any]], Rewrite]:
    """Make a rewrite from a torch function that takes all of the operator's arguments, in the schema's order.

    The function returns `NotImplemented` to leave a node as it is.
    """

    def decorate(function: Callable[..., Any]) -> Rewrite:
        def match(node: Node, scheme: Scheme) -> Call | None:
            return Call(function, *fx.arguments(node).values()) if when is None or when(node, scheme) else None

        return Rewrite(ops, match)

    return decorate


def walk(module: GraphModule, visit: Callable[[Node], Iterable[Call | Node | None]], folds: bool = True) -> None:
    """Fold constants if it `folds`, and replace each other node by the first candidate of `visit` that applies.

    What a replacement adds is visited next, so rewrites compose.
    """
    pending = [(node, 0) for node in reversed(module.graph.nodes)]
    views: dict[str, Node] = {}
    while pending:
        node, depth = pending.pop()
        if depth > _DEEPEST:
            raise RuntimeError(f"The rewrites of {origin(node).target} do not end: they keep producing {node.target}.")
        if node.op != "call_function" or fx.is_annotated(node) or not node.users or _is_written(node):
            continue
        if folds and _folded(module, node, views):
            continue
        for candidate in visit(node):
            if isinstance(candidate, Node):
                fx.replace(node, candidate)
                module.graph.erase_node(node)
                break
            if candidate is not None and (added := splice(module, node, candidate)) is not None:
                pending += [(new, depth + 1) for new in reversed(added)]
                break
    fx.tidy(module)


def apply(
    module: GraphModule,
    everywhere: Sequence[Rewrite],
    on_chip: Sequence[Rewrite],
    decomposes: Callable[[object], bool],
    scheme_of: Callable[[Node], Scheme | None],
) -> None:
    """Apply the rewrites in `everywhere` to all nodes.

    Nodes that have a scheme also get the rewrites in `on_chip`, and are decomposed if none applies and `decomposes`
    allows it.
    """
    general, specific = _ByOp(everywhere), _ByOp(on_chip)
    no_scheme = Scheme("float", None, None)

    def visit(node: Node) -> Iterable[Call | Node | None]:
        if not fx.makes_tensors(node) or not isinstance(node.target, OpOverload):
            return
        yield from (rewrite.match(node, no_scheme) for rewrite in general[node.target])
        if (scheme := scheme_of(node)) is not None:
            yield from (rewrite.match(node, scheme) for rewrite in specific[node.target])
            if decomposes(node.target):
                yield decompose.call(node)

    walk(module, visit)


class _ByOp:
    def __init__(self, rewrites: Sequence[Rewrite]) -> None:
        self._any = [rewrite for rewrite in rewrites if not rewrite.ops]
        self._named = defaultdict(list)
        for rewrite in rewrites:
            for op in rewrite.ops:
                self._named[op].append(rewrite)

    def __getitem__(self, op: object) -> list[Rewrite]:
        return [*self._named.get(op, ()), *self._any]


def _is_written(node: Node) -> bool:
    """Tell whether `node` or one of its readers writes in place, other than to update a buffer or an input.

    Such a write has no pure form, and must keep the very tensor that it writes to.
    """
    writes = (op for op in (node, *node.users) if fx.is_mutable(op) and not fx.is_state_write(op))
    return any(write.target is not torch.ops.aten.detach_.default for write in writes)


def _folded(module: GraphModule, node: Node, views: dict[str, Node]) -> bool:
    """Replace `node` by its value if that does not depend on the model's inputs, and tell whether it was replaced.

    `views` caches the constants that were only rearranged, so that a weight which several ops read stays one weight.
    """
    if not isinstance(node.target, OpOverload) or not fx.makes_tensors(node) or not _is_foldable(node):
        return False
    # A graph that is trained has a parameter for each reader, and stored checkpoints count on that.
    is_view = (
        has(node, Trait.RESHAPE | Trait.PERMUTE | Trait.PICK) and fx.is_tensor(node) and constants.is_borrowing(module)
    )
    if is_view and (key := str((node.target, node.args, node.kwargs))) in views:
        fx.replace(node, views[key])
        return True
    stays_half = has(node, Trait.RESHAPE) and constants.stores_halves(module)  # as a view, which takes no memory
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), constants.held if stays_half else fx.stored)
    computed = node.target(*args, **kwargs)
    for result in fx.results(node):
        tensor = computed[result.args[1]] if result.target is operator.getitem else computed
        with module.graph.inserting_before(node):
            constant = fx.add_constant(module, f"{result.name}_value", tensor, as_it_is=stays_half)
        inherit(constant, node)
        fx.replace(result, constant)
        views |= {key: constant} if is_view else {}
    return True


def _is_foldable(node: Node) -> bool:
    return (
        all(map(fx.is_constant, node.all_input_nodes))
        and not node.is_impure()
        and str(getattr(node.target, "namespace", "")) not in ("quantized_decomposed", "torchao")
        and all(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(fx.value(node)))
    )
