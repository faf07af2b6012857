"""Computing only the rows that are read. A classifier reads one token, so its last layers need not see the others."""

import operator

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opquant.backend import Trait, arguments, has, is_dequantize, is_float, is_pointwise, is_quantize, is_tensor, value

aten, _decomposed = torch.ops.aten, torch.ops.quantized_decomposed

_CHOOSE = _decomposed.choose_qparams_per_token_asymmetric.default
_PER_TOKEN = (_CHOOSE, _decomposed.quantize_per_token.default, _decomposed.dequantize_per_token.default)


def slice_early(module: GraphModule) -> None:
    """Move each slice of rows before the layers that compute row by row for it alone.

    The graph must be exported next, since the shapes that its nodes record are then out of date.
    """
    # From the end, so that each slice finds the true shapes on the nodes before it.
    for cut in reversed(module.graph.find_nodes(op="call_function", target=aten.slice.Tensor)):
        whole, axis, *limits = arguments(cut).values()
        if not is_float(whole) or value(whole).dim() < 2 or axis not in (-2, value(whole).dim() - 2):
            continue
        region = _computed_for(cut)
        edges = [(source, node) for node in reversed(region) for source in _row_operands(node) if source not in region]
        if any(isinstance(limit, Node) for limit in limits) or not any(has(node, Trait.LINEAR) for node in region):
            continue
        # A slice must not come between the nodes of one quantization.
        if any(_is_quantization(source) for source, _ in edges):
            continue
        parts: dict[Node, Node] = {}
        for source, node in (edge for edge in edges if _has_rows(edge[0], value(whole).shape[-2])):
            if source not in parts:
                with module.graph.inserting_before(node):
                    parts[source] = module.graph.call_function(aten.slice.Tensor, (source, -2, *limits))
                parts[source].meta["val"] = value(source)
            node.replace_input_with(source, parts[source])
        cut.replace_all_uses_with(whole)
        module.graph.erase_node(cut)


def _computed_for(cut: Node) -> dict[Node, None]:
    """Return the ops that work row by row, and whose results reach nothing but `cut`, the last one first."""
    rows, region, node = value(cut.args[0]).shape[-2], dict[Node, None](), cut
    while (node := node.prev).op != "root":
        is_only_for_cut = node.users and all(
            user is cut or (user in region and node in _row_operands(user)) for user in node.users
        )
        if is_only_for_cut and _is_row_by_row(node, rows):
            region[node] = None
    return region


def _is_row_by_row(node: Node, rows: int) -> bool:
    if node.target in _PER_TOKEN or (node.target is operator.getitem and node.all_input_nodes[0].target is _CHOOSE):
        return True
    is_norm = has(node, Trait.NORM) and len(arguments(node)["normalized_shape"]) == 1
    if not (is_pointwise(node) or is_norm or has(node, Trait.LINEAR)) or not _has_rows(node, rows):
        return False
    return all(_has_rows(source, rows) or _is_broadcast(source) for source in _row_operands(node))


def _row_operands(node: Node) -> list[Node]:
    return node.all_input_nodes[:1] if has(node, Trait.LINEAR | Trait.NORM) else node.all_input_nodes


def _has_rows(node: Node, rows: int) -> bool:
    return is_tensor(node) and value(node).dim() > 1 and statically_known_true(value(node).shape[-2] == rows)


def _is_broadcast(node: Node) -> bool:
    return is_tensor(node) and (value(node).dim() < 2 or _has_rows(node, 1))


def _is_quantization(node: Node) -> bool:
    is_choice = _CHOOSE in (node.target, *(source.target for source in node.all_input_nodes))
    return is_choice or is_quantize(node) or is_dequantize(node)
