"""How a mask moves through a graph: which constants hold one, which ops preserve it, and which softmaxes it reaches.

A mask is a number of `MASK_THRESHOLD` or more in magnitude that stands for an infinity.
"""

from collections.abc import Callable, Mapping

import torch
from torch.fx import Graph, Node

from opquant.calibration.masks import MASK_THRESHOLD
from opquant.core import graph as fx
from opquant.core.traits import Trait, has, passes_values
from opquant.planning.plan import Slot

aten = torch.ops.aten

SUMS = (aten.add, aten.sub, aten.rsub)
WRITERS = (aten.where, aten.masked_fill, aten.constant_pad_nd, aten.pad, aten.index_fill, aten.fill)
CLAMPS = (aten.clamp, aten.clamp_min, aten.clamp_max)

Gains = Mapping[Node, float]  # per softmax, the factor between a tensor and that softmax's input


def packet(node: Node) -> object:
    """Return the operator of `node` without its overload, such as `aten.add`, or `None` if it calls no operator."""
    return getattr(node.target, "overloadpacket", None)


def holds_huge(operand: object) -> bool:
    """Tell whether `operand` is a number as large as a mask, or a constant with one."""
    if fx.is_constant(operand) and fx.is_float(operand) and fx.value(operand).numel():
        return max(abs(float(extreme)) for extreme in fx.stored(operand).detach().aminmax()) >= MASK_THRESHOLD
    return isinstance(operand, int | float) and abs(operand) >= MASK_THRESHOLD


def is_huge_number(operand: object) -> bool:
    """Tell whether `operand` is a literal or a one-element constant that is as large as a mask."""
    return holds_huge(fx.scalar(operand))


def is_all_huge(constant: Node) -> bool:
    """Tell whether every value of a constant is as large as a mask."""
    return bool((fx.stored(constant).abs() >= MASK_THRESHOLD).all())


def gain(tensor: Node, reader: Node) -> float:
    """Return the factor by which `reader` multiplies a mask in `tensor`, or 0 if the mask ends there."""
    op, is_first = packet(reader), bool(reader.args) and reader.args[0] is tensor
    keeps_values = passes_values(reader) or has(reader, Trait.CAST)
    if keeps_values or op in (aten.add, aten.maximum, aten.minimum, *WRITERS, *CLAMPS):
        return 1.0
    if op in (aten.neg, aten.sub, aten.rsub):
        return 1.0 if op is not aten.neg and is_first == (op is aten.sub) else -1.0
    scales = op is aten.mul or (op is aten.div and is_first)
    if scales and (factor := fx.scalar(reader.args[1 if is_first else 0])) and not holds_huge(factor):
        return factor if op is aten.mul else 1 / factor
    return 0.0


def toward_softmaxes(
    graph: Graph, is_end: Callable[[Node, Node], bool], factor: Callable[[Node, Node], float]
) -> dict[Slot, Gains]:
    """Return the tensors and edges that lead only to softmaxes, with the factor on the way to each softmax.

    Both functions take a tensor and one of its readers. `is_end` tells whether the reader counts as a softmax of that
    tensor. For any other reader, `factor` returns what it multiplies the tensor by, or 0 if the way stops there. A
    tensor that reaches the softmaxes with both signs is left out.
    """
    gains: dict[Slot, Gains] = {}
    for node in reversed(graph.nodes):
        edges = [(node, reader) for reader in fx.readers(node)]
        if edges and all(edge in gains for edge in edges):
            reached = [pair for edge in edges for pair in gains[edge].items()]
            if len({total > 0 for _, total in reached}) == 1:
                gains[node] = dict(reached)
        for tensor in node.all_input_nodes:
            if is_end(tensor, node):
                gains[tensor, node] = {node: 1.0}
            elif node in gains and (own := factor(tensor, node)):
                gains[tensor, node] = {softmax: total * own for softmax, total in gains[node].items()}
    return gains


def attention_scores(graph: Graph) -> set[Node]:
    """Return the matmuls whose results are only scaled and masked before softmaxes over their rows.

    Adding one number to a whole row of such a result does not change what the softmaxes return.
    """

    def is_over_rows(tensor: Node, reader: Node) -> bool:
        return has(reader, Trait.SOFTMAX) and (fx.arguments(reader)["dim"] + 1) % max(fx.value(reader).dim(), 1) == 0

    def scales_or_masks(tensor: Node, reader: Node) -> float:
        if packet(reader) is aten.where:  # any other value that it puts in would not move with the row
            return float(all(operand is tensor or _is_mask(operand) for operand in reader.args[1:]))
        return gain(tensor, reader) if packet(reader) in (aten.mul, aten.div, aten.add) else 0.0

    gains = toward_softmaxes(graph, is_over_rows, scales_or_masks)
    return {node for node in graph.find_nodes(op="call_function", target=aten.matmul.default) if node in gains}


def _is_mask(operand: object) -> bool:
    """Tell whether `operand` holds nothing but masks: as a number, as a constant, or as a tensor filled with one."""
    if not isinstance(operand, Node):
        return is_huge_number(operand)
    if packet(operand) in (aten.full, aten.full_like, aten.scalar_tensor):
        return any(map(is_huge_number, operand.args))
    return is_all_huge(operand) if fx.is_constant(operand) else False
