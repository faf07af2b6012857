"""Finding the tensors that only softmaxes read, where a huge value is a mask and not a number."""

from collections.abc import Mapping

import torch
from torch.fx import Graph, Node

from opquant.core.graph import arguments, is_constant, readers, scalar, stored, value
from opquant.observers.masks import MASK_THRESHOLD, MaskPath, SoftmaxInput
from opquant.observers.shared_range import SharedRange
from opquant.quantizer.plan import Group, Plan, Slot

aten = torch.ops.aten

SOFTMAXES = (aten.softmax.int, aten._softmax.default, aten._safe_softmax.default)
_MONOTONE = (aten.add.Tensor, aten.clamp.default, aten.where.self, aten.maximum.default, aten.minimum.default)
_KEEP_FILLS = (*_MONOTONE, aten.sub.Tensor, aten.mul.Tensor, aten.log_softmax.int, aten._log_softmax.default)

Gains = Mapping[Node, float]  # per softmax, the factor between a tensor and that softmax's input


def attach(graph: Graph, plan: Plan, ranges: Mapping[Group, SharedRange]) -> dict[Slot, SoftmaxInput]:
    """Give each range on the way to a softmax its `MaskPath`. Returns the trackers, by the edge that they watch."""
    gains = _gains(graph, plan)
    trackers = {
        node: SoftmaxInput(arguments(node)["dim"], plan.groups[edge].format.bits, value(node).device)
        for node in plan.ops
        if node.target in SOFTMAXES and (edge := (node.all_input_nodes[0], node)) in plan.groups
    }
    carriers, filled = _carriers(graph, gains), _filled(plan)
    for group, shared in ranges.items():
        shared.holds_fill = any(slot in filled for slot in group.slots)
        if group.fixed is not None or not all(slot in gains for slot in group.slots):
            continue
        reached = {softmax: gain for slot in group.slots for softmax, gain in gains[slot].items()}
        if len({gain > 0 for gain in reached.values()}) != 1:
            continue
        direct = all(plan.groups[softmax.all_input_nodes[0], softmax] is group for softmax in reached)
        shared.mask = MaskPath(
            [(trackers[softmax], gain) for softmax, gain in reached.items()],
            is_input=direct,
            carries_mask=any(slot in carriers for slot in group.slots),
        )
        for softmax, gain in reached.items():
            trackers[softmax].upstream.append((shared, gain))
        match group.slots:
            case [(constant, product)] if product.target is aten.mul.Tensor:
                (flags,) = set(product.all_input_nodes) - {constant} or {constant}
                if (number := scalar(constant)) is not None:
                    shared.mask.gate, shared.mask.constant = ranges[plan.groups[flags, product]], number
    return {(softmax.all_input_nodes[0], softmax): tracker for softmax, tracker in trackers.items()}


def _gains(graph: Graph, plan: Plan) -> dict[Slot, Gains]:
    gains: dict[Slot, Gains] = {}
    for node in reversed(graph.nodes):
        edges = [(node, reader) for reader in readers(node)]
        if edges and all(edge in gains for edge in edges):
            reached = [pair for edge in edges for pair in gains[edge].items()]
            if len({gain > 0 for _, gain in reached}) == 1:
                gains[node] = dict(reached)
        for tensor in node.all_input_nodes:
            if (tensor, node) not in plan.groups:
                continue
            if node.target in SOFTMAXES:
                gains[tensor, node] = {node: 1.0}
            elif node in gains and (factor := _factor(node, tensor, plan)):
                gains[tensor, node] = {softmax: gain * factor for softmax, gain in gains[node].items()}
    return gains


def _factor(node: Node, tensor: Node, plan: Plan) -> float | None:
    """What `node` multiplies a mask in `tensor` by, if it passes one on."""
    if node.target in _MONOTONE or plan.ops[node].demand.shared:
        return 1.0
    if node.target is aten.sub.Tensor:
        return 1.0 if tensor is node.args[0] else -1.0
    if node.target is aten.mul.Tensor:
        first, second = node.args
        own, other = scalar(tensor), scalar(second if tensor is first else first)
        if own is not None:
            return 1.0 if abs(own) >= MASK_THRESHOLD else None
        return other if other is not None and abs(other) < MASK_THRESHOLD else None
    return None


def _carriers(graph: Graph, gains: Mapping[Slot, Gains]) -> set[Slot]:
    """The slots that a huge constant flows through."""
    carriers: set[Slot] = set()
    for node in graph.nodes:
        for tensor in node.all_input_nodes:
            if (tensor, node) in gains and (tensor in carriers or _is_huge(tensor)):
                carriers.update([(tensor, node), node])
    return carriers


def _filled(plan: Plan) -> set[Slot]:
    """The slots that may hold a huge fill value of a `where`, which stands for an infinity wherever it goes."""
    filled: set[Slot] = set()
    for node, op in plan.ops.items():
        if node.target in _KEEP_FILLS or op.demand.shared:
            for tensor in node.all_input_nodes:
                if tensor in filled or (node.target is aten.where.self and abs(scalar(tensor) or 0) >= MASK_THRESHOLD):
                    filled.update([(tensor, node), node])
    return filled


def _is_huge(tensor: Node) -> bool:
    return is_constant(tensor) and bool((stored(tensor).abs() >= MASK_THRESHOLD).any())
