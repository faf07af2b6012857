"""Finding the tensors that only softmaxes read, where a huge value is a mask and not a number."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch.fx import Graph, Node

from opquant.calibration.masks import MaskPath, Softmax
from opquant.core.graph import arguments, is_constant, scalar
from opquant.core.traits import Trait, has
from opquant.planning import mask_flow
from opquant.planning.mask_flow import Gains
from opquant.planning.plan import Group, Slot, Solution, tensor_of

aten = torch.ops.aten


def paths(graph: Graph, plan: Solution, names: Mapping[Group, str]) -> tuple[dict[Group, MaskPath], dict[str, Softmax]]:
    """Return the path of each group on the way to softmaxes, and the quantized softmaxes by name.

    `names` holds the name of each group's tie.
    """
    gains = _gains(graph, plan)
    carriers, entries = _carriers(graph, gains), _entries(graph, plan, gains)
    summed = _summed(graph, gains)
    inputs = {
        node: plan.groups[edge]
        for node in plan.ops
        if has(node, Trait.SOFTMAX) and (edge := (node.all_input_nodes[0], node)) in plan.groups
    }
    upstream: dict[Node, list[tuple[str, float]]] = {node: [] for node in inputs}
    by_group = {}
    for group, name in names.items():
        if group.fixed is not None or not all(slot in gains for slot in group.slots):
            continue
        reached = {softmax: gain for slot in group.slots for softmax, gain in gains[slot].items()}
        if len({gain > 0 for gain in reached.values()}) != 1:
            continue
        by_group[group] = MaskPath(
            tuple((softmax.name, gain) for softmax, gain in reached.items()),
            is_input=all(inputs[softmax] is group for softmax in reached),
            carries_mask=any(slot in carriers for slot in group.slots),
            entries=tuple(sorted({names[entry] for slot in group.slots for entry in entries.get(slot, ())})),
            is_added_to=any(tensor_of(slot) in summed for slot in group.slots),
        )
        for softmax, gain in reached.items():
            upstream[softmax].append((name, gain))
        match group.slots:
            case [(constant, product)] if product.target is aten.mul.Tensor:
                (flags,) = set(product.all_input_nodes) - {constant} or {constant}
                if (number := scalar(constant)) is not None:
                    by_group[group] = replace(by_group[group], gate=names[plan.groups[flags, product]], constant=number)
    return by_group, {
        node.name: Softmax(arguments(node)["dim"], group.format.bits, tuple(upstream[node]))
        for node, group in inputs.items()
    }


def _gains(graph: Graph, plan: Solution) -> dict[Slot, Gains]:
    """Return, for each slot that leads only to quantized softmaxes, the factor on the way to each of them."""

    def is_quantized_softmax(tensor: Node, reader: Node) -> bool:
        return (tensor, reader) in plan.groups and has(reader, Trait.SOFTMAX)

    def factor(tensor: Node, reader: Node) -> float:
        if (tensor, reader) not in plan.groups:
            return 0.0
        if reader.target is aten.mul.Tensor and scalar(tensor) is not None:
            return 1.0 if mask_flow.is_huge_number(tensor) else 0.0  # a huge number times flags makes a mask
        return mask_flow.gain(tensor, reader) or (1.0 if plan.ops[reader].demand.shared else 0.0)

    return mask_flow.toward_softmaxes(graph, is_quantized_softmax, factor)


def _summed(graph: Graph, gains: Mapping[Slot, Gains]) -> set[Node]:
    """Return the tensors that meet a sum or a difference on their way to a softmax."""
    summed: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in summed or mask_flow.packet(node) in mask_flow.SUMS:
            summed.update(tensor for tensor in node.all_input_nodes if (tensor, node) in gains)
    return summed


def _carriers(graph: Graph, gains: Mapping[Slot, Gains]) -> set[Slot]:
    """Return the slots that a huge constant flows through on its way to a softmax."""
    carriers: set[Slot] = set()
    for node in graph.nodes:
        for tensor in node.all_input_nodes:
            if (tensor, node) in gains and (tensor in carriers or mask_flow.holds_huge(tensor)):
                carriers.update([(tensor, node), node])
    return carriers


def _entries(graph: Graph, plan: Solution, gains: Mapping[Slot, Gains]) -> dict[Slot, set[Group]]:
    """Return, for each slot on a path, the groups from which values other than constants have entered it."""
    entries: dict[Slot, set[Group]] = {}
    for node in graph.nodes:
        for tensor in node.all_input_nodes:
            if (edge := (tensor, node)) in gains and not is_constant(tensor):
                entries[edge] = entries.get(tensor) or {plan.groups[edge]}
                entries[node] = entries.get(node, set()) | entries[edge]
                entries.setdefault(tensor, entries[edge])
    return entries
