"""Losses that the model computes itself. They stay in float in training, and conversion removes them and the labels."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch.fx import GraphModule, Node

from opquant.core import graph as fx
from opquant.core.torch_private import Signature, pytree
from opquant.rewrites.cleanup import same_shape

_IN_LOSS = "opquant_in_loss"


def is_part(node: Node) -> bool:
    """Tell whether `mark` has found that only a loss needs the node."""
    return _IN_LOSS in node.meta


def mark(module: GraphModule) -> list[Node]:
    """Mark the nodes that only a loss needs, and return the losses.

    A loss is a scalar output that has "loss" in its name, comes from one of torch's loss functions, or needs an input
    that the non-scalar outputs do not.
    """
    _skip_idle_broadcasts(module)
    output = module.graph.output_node()
    paths = pytree.tree_leaves_with_path(Signature.of(module).results(output.args[0]))
    scalars = {node: path for path, node in paths if fx.is_float(node) and fx.value(node).dim() == 0}
    others = _ancestors(node for node in output.all_input_nodes if node not in scalars)

    def is_loss(node: Node) -> bool:
        exclusive = _ancestors([node]) - others
        has_labels = bool(others) and any(ancestor.op == "placeholder" for ancestor in exclusive)
        return (
            has_labels or any(map(_is_loss_op, exclusive)) or (bool(others) and "loss" in pytree.keystr(scalars[node]))
        )

    losses = [node for node in scalars if is_loss(node)]
    if not losses:
        return []
    kept = [node for node in output.all_input_nodes if node not in losses]
    if not kept:  # the model returns only losses, so its results are the predictions that they read
        kept = [max(node.all_input_nodes, key=_is_prediction) for node in module.graph.nodes if _is_loss_op(node)]
    for node in _ancestors(losses) - _ancestors(kept):
        node.meta[_IN_LOSS] = True
    return losses


def remove(module: GraphModule) -> None:
    """Erase the marked losses from the graph, and their labels from its signature."""
    graph = module.graph
    if not any(map(is_part, graph.nodes)):
        return
    read_shapes_elsewhere(module)
    results, gone = predictions(module), dependents(module)
    graph.output_node().args = (tuple(pytree.tree_leaves(results)),)
    Signature.of(module).write(module, results, _labels(module))
    for node in reversed([node for node in graph.nodes if node in gone]):
        graph.erase_node(node)


def predictions(module: GraphModule) -> Any:
    """Return the model's results without the losses, nested as the model returns them.

    If the model returns only losses, return the predictions that they read.
    """
    results = _without_losses(Signature.of(module).results(module.graph.output_node().args[0]))
    if pytree.tree_leaves(results):
        return results
    operands = [operand for node in filter(_is_loss_op, module.graph.nodes) for operand in node.all_input_nodes]
    handed = [operand for operand in operands if not is_part(operand)]
    return handed[0] if len(handed) == 1 else tuple(handed)


def dependents(module: GraphModule) -> set[Node]:
    """Return the nodes that are removed with the losses. They include the guard, which takes all inputs by position."""
    parts = (node for node in module.graph.nodes if fx.is_guard(node) or (is_part(node) and node.op != "get_attr"))
    return _descendants(parts) - {module.graph.output_node()}


def label_names(module: GraphModule) -> list[str]:
    """Return the names of the arguments that only the losses need."""
    signature = Signature.of(module)
    args, kwargs = signature.arguments(module.graph.find_nodes(op="placeholder"))
    leaves = map(pytree.tree_leaves, (*args, *kwargs.values()))
    return [name for name, inputs in zip(signature.names, leaves, strict=True) if inputs and all(map(is_part, inputs))]


def read_shapes_elsewhere(module: GraphModule) -> None:
    """Make the graph read dynamic sizes and its device from inputs that are not labels.

    Export reads them from any one input that has them, but a label may be left out.
    """
    labels = _labels(module)
    inputs = [node for node in module.graph.find_nodes(op="placeholder") if fx.is_tensor(node) and node not in labels]
    places = {str(size): (node, axis) for node in inputs for axis, size in enumerate(fx.value(node).shape)}
    for user in [user for label in labels for user in label.users]:
        if user.target is fx.aten.sym_size.int:
            user.args = places.get(str(fx.value(user)), user.args)
        elif user.target is fx.DEVICE_OF:
            user.args = (*inputs, *user.args)[:1]


def _labels(module: GraphModule) -> list[Node]:
    return list(filter(is_part, module.graph.find_nodes(op="placeholder")))


def _is_loss_op(node: Node) -> bool:
    name = getattr(node.target, "__name__", "") if node.op == "call_function" else ""
    return any(part in name for part in ("_loss", "cross_entropy", "kl_div"))


def _is_prediction(operand: Node) -> bool:
    """Tell whether a loss's operand depends on both a parameter and an input, unlike labels and class weights."""
    return {"get_attr", "placeholder"} <= {node.op for node in _ancestors([operand])}


def _skip_idle_broadcasts(module: GraphModule) -> None:
    """Bypass the broadcasts that change no shape.

    A loss broadcasts its operands, and export then treats the prediction itself as a result of that broadcast.
    """
    for node in module.graph.find_nodes(op="call_function", target=fx.aten.broadcast_tensors.default):
        for item in fx.results(node):
            source = fx.arguments(node)["tensors"][fx.result_index(item)]
            if same_shape(fx.value(source), fx.value(item)):
                fx.replace(item, source)


def _without_losses(results: Any) -> Any:
    def is_kept(entry: Any) -> bool:
        return not (isinstance(entry, Node) and is_part(entry))

    if isinstance(results, Mapping):
        return type(results)(**{key: _without_losses(entry) for key, entry in results.items() if is_kept(entry)})
    if type(results) in (tuple, list):
        kept = [_without_losses(entry) for entry in results if is_kept(entry)]
        return kept[0] if len(kept) == 1 < len(results) else type(results)(kept)
    return pytree.tree_map(lambda entry: entry if is_kept(entry) else None, results) if is_kept(results) else ()


def _ancestors(nodes: Iterable[Node]) -> set[Node]:
    """Return `nodes` and all that they depend on. Reading a tensor's size does not count as a dependency."""
    visited, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in visited:
            visited.add(node)
            pending += [] if node.target is fx.aten.sym_size.int else node.all_input_nodes
    return visited


def _descendants(nodes: Iterable[Node]) -> set[Node]:
    visited, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in visited:
            visited.add(node)
            pending += node.users
    return visited
