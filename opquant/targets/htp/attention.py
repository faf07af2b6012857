"""Giving a converted decoder's attention the form that HTP's compiler fuses, and marking it for the split by head."""

from collections.abc import Sequence

import torch
from torch.fx import GraphModule, Node

from opquant.backend import (
    Encoding,
    add_constant,
    is_dequantize,
    is_off_chip,
    is_quantize,
    range_encoding,
    read_encoding,
    round_trip,
    set_mark,
    value,
)
from opquant.language import Attention, CacheJoin, CacheProduct, calls_within
from opquant.targets.htp.table import UINT16

aten = torch.ops.aten

BY_HEAD, JOIN = "opquant_htp_by_head", "opquant_htp_join"

# The compiler fuses the mask if a hidden score is at least this far below its row's least. Its weight is then 2e-9.
_BELOW_LEAST = -20.0


def prepare(module: GraphModule, layers: Sequence[Attention]) -> None:
    """Rewrite the mask of each self-attention that runs on the chip, in place, and mark it for `heads`.

    Cross-attention keeps its added mask, since the simulator computes it wrongly in the fused form.
    """
    for join in calls_within(module, aten.cat.default, CacheJoin):
        set_mark(join, JOIN, True)
    products = calls_within(module, aten.matmul.default, CacheProduct)
    for first, second, layer in zip(products[::2], products[1::2], layers, strict=True):
        chain = [] if layer.is_cross else _chain(first, second)
        ops = [node.target for node in chain if node.target is not aten.reshape.default]
        if ops == [aten.matmul.default, aten.add.Tensor, aten.softmax.int, aten.matmul.default]:
            _select_scores(module, next(node for node in chain if node.target is aten.add.Tensor))
            set_mark(second, BY_HEAD, True)


def _chain(first: Node, last: Node) -> list[Node]:
    """Return the ops from `first` to `last` along their first operands, if each passes 16-bit codes to the next."""
    chain = [last]
    while chain[0] is not first:
        operand = chain[0].all_input_nodes[0]
        if not is_dequantize(operand) or not is_quantize(codes := operand.all_input_nodes[0]):
            return []
        if read_encoding(operand).format != UINT16:
            return []
        chain.insert(0, codes.all_input_nodes[0])
    return [] if any(map(is_off_chip, chain)) else chain


def _select_scores(module: GraphModule, masked: Node) -> None:
    """Replace `scores + mask` by `where(mask == 0, scores, scores.amin(-1) - 20)`, which fuses with the softmax.

    A row that is hidden throughout then has equal scores, and so finite weights.
    """
    graph, (scores, mask), (rounding,) = module.graph, masked.all_input_nodes, masked.users
    (result,), encoding = rounding.users, read_encoding(scores)
    low, high = encoding.bounds
    wider = range_encoding(encoding.format, low + _BELOW_LEAST, high)

    def call(target: object, *args: object, like: Node = masked) -> Node:
        node = graph.call_function(target, args)  # type: ignore[arg-type]
        node.meta["val"] = value(like)
        return node

    def constant(number: float, encoding: Encoding) -> Node:
        codes = add_constant(module, f"{masked.name}_codes", encoding.quantize(torch.full((1, 1, 1, 1), number)))
        settings = float(encoding.scale), int(encoding.zero_point), encoding.format.qmin, encoding.format.qmax
        return call(scores.target, codes, *settings, encoding.format.dtype)

    with graph.inserting_before(masked):
        # Lowering notes a requantization under one reader's name, so each reader gets a dequantize node of its own.
        least = round_trip(module, call(aten.amin.default, graph.node_copy(scores), [3], True), encoding)
        below = constant(_BELOW_LEAST, range_encoding(encoding.format, _BELOW_LEAST, 0))
        fill = round_trip(module, call(aten.add.Tensor, least, below), wider)
        is_seen = call(aten.eq.Tensor, mask, constant(0.0, read_encoding(mask)))
        result.replace_all_uses_with(round_trip(module, call(aten.where.self, is_seen, scores, fill), wider))
