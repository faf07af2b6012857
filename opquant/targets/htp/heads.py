"""Splitting marked attention by head in the edge graph.

The scores of all heads at once do not fit the chip's own memory, and those of one head do. The split comes after
ExecuTorch's passes, since their time grows with the number of nodes. There each node holds its encoding in its meta.
"""

import functools
from typing import Any

from executorch.backends.qualcomm.utils.constants import QCOM_QUANT_ATTRS, QCOM_REQUANTIZE
from executorch.exir.dialects._ops import ops
from torch.fx import Graph, Node, map_arg

from opquant.backend import inherit, is_off_chip, value
from opquant.targets.htp.attention import BY_HEAD, JOIN

_aten = ops.edge.aten
_VIEW, _SLICE, _CAT, _CONVERT = (
    _aten.view_copy.default,
    _aten.slice_copy.Tensor,
    _aten.cat.default,
    _aten._to_copy.default,
)


def marked(graph: Graph, mark: str) -> list[Node]:
    """Return the nodes that have this mark of `set_mark`."""
    return [node for node in graph.nodes if node.op == "call_function" and mark in node.meta.get("custom", {})]


def return_rows_before_joining(graph: Graph) -> None:
    """Return each layer's new keys and values as they enter the concatenation with the cache, not as a slice of it.

    The whole concatenation then has no reader but its attention, so it is split with that and stays in its shard.
    """
    end = graph.output_node()
    for join in marked(graph, JOIN):
        if join.target is _CAT and not is_off_chip(join):
            for rows in [user for user in join.users if user.target is _SLICE and end in user.users]:
                _convert_operands(join)
                end.replace_input_with(rows, join.all_input_nodes[1])
                graph.erase_node(rows)


def split(graph: Graph) -> None:
    """Compute each marked attention once for each query head, from its first product to its second."""
    products = [node for node in marked(graph, BY_HEAD) if node.target is _aten.matmul.default]
    for product in products:
        _split(product)
    if products:
        graph.eliminate_dead_code()


def _split(second: Node) -> None:
    softmax = _behind_views(second.all_input_nodes[0])
    (selected,) = softmax.all_input_nodes
    _, scores, fill = selected.all_input_nodes
    least, first = fill.all_input_nodes[0], _behind_views(scores)
    _convert_operands(first)
    _convert_operands(second)
    (queries, keys), values = first.all_input_nodes, second.all_input_nodes[1]
    heads, length = value(softmax).shape[1:3]
    group, results = heads // value(keys).shape[1], []
    with second.graph.inserting_before(second):
        queries, cached = _viewed(queries, [1, heads, length, -1]), functools.cache(_cache_head)
        for head in range(heads):
            own = {scores: _like(first, first.target, _head(queries, head), cached(keys, head // group))}
            for node in (least, fill, selected, softmax):
                own[node] = _like(node, node.target, *_with(node.args, own))
            results.append(_like(second, second.target, own[softmax], cached(values, head // group)))
        joined = _like(second, _CAT, results, 1)
        whole = _viewed(joined, list(value(second).shape))
    for reader in list(second.users):
        _convert_operands(reader)
    for reader in list(second.users):
        reader.replace_input_with(second, joined if reader.target is _VIEW else whole)


def _cache_head(node: Node, head: int) -> Node:
    """Return one head of the keys or values. It is cut from the past rows and the new ones before they are joined."""
    if node.target is _CONVERT and node.all_input_nodes[0].target is _CAT:
        return _like(node, _CONVERT, _cache_head(node.all_input_nodes[0], head))
    if node.target is not _CAT or is_off_chip(node):
        return _head(node, head)
    _convert_operands(node)
    return _like(node, _CAT, [_head(part, head) for part in node.all_input_nodes], *node.args[1:])


def _head(node: Node, head: int) -> Node:
    return node if value(node).shape[1] == 1 else _like(node, _SLICE, node, 1, head, head + 1)


def _viewed(node: Node, shape: list[int]) -> Node:
    """Return `node` in this shape, without a view where it, or what it is a view of, has that shape."""
    shape = list(value(node).reshape(shape).shape)
    for source in (node, _behind_views(node)):
        if list(value(source).shape) == shape and source.meta.get(QCOM_QUANT_ATTRS) == node.meta[QCOM_QUANT_ATTRS]:
            return source
    return _like(node, _VIEW, node, shape)


def _behind_views(node: Node) -> Node:
    return _behind_views(node.all_input_nodes[0]) if node.target is _VIEW else node


def _with(args: Any, own: dict[Node, Node]) -> Any:
    return map_arg(args, lambda operand: own.get(operand, operand))


def _convert_operands(reader: Node) -> None:
    """Turn each requantization for `reader` into a node. ExecuTorch notes it on the operand, by the reader's name."""
    for operand in reader.all_input_nodes:
        if (encoding := operand.meta.get(QCOM_REQUANTIZE, {}).pop(reader.name, None)) is not None:
            with reader.graph.inserting_before(reader):
                converted = _like(operand, _CONVERT, operand)
            converted.meta[QCOM_QUANT_ATTRS] = encoding
            reader.replace_input_with(operand, converted)


def _like(model: Node, target: Any, *args: Any) -> Node:
    """Add a call of `target` at the insertion point, with the encoding and the origin of `model`."""
    node = model.graph.call_function(target, args)
    inherit(node, model)
    node.meta["val"] = target(*map_arg(args, value))
    node.meta[QCOM_QUANT_ATTRS] = dict(model.meta[QCOM_QUANT_ATTRS])
    return node
