"""A plan with its observers, before torchao knows of either."""

from collections.abc import Callable
from dataclasses import dataclass

from torch.fx import GraphModule, Node

from opquant.core.demand import PlannedOp, Role
from opquant.core.formats import Format
from opquant.core.graph import is_constant, readers
from opquant.observers.activation import ActivationObserver, FollowingObserver
from opquant.observers.base import EncodingObserver
from opquant.observers.dynamic import DynamicObserver
from opquant.observers.methods import Method
from opquant.observers.shared_range import SharedRange
from opquant.observers.weight import AccumulatorBias, BiasObserver, WeightObserver
from opquant.quantizer import masks
from opquant.quantizer.plan import Group, Plan, Slot, tensor_of
from opquant.targets import Target


@dataclass(frozen=True)
class Draft:
    """An edge that keeps its tensor's encoding has that tensor's observer."""

    plan: Plan
    observers: dict[Slot, EncodingObserver]

    @classmethod
    def of(cls, module: GraphModule, plan: Plan, target: Target, method_of: Callable[[Node], Method]) -> "Draft":
        observers = _activation_observers(module, plan, target, method_of)
        weights: dict[tuple[Node, str, Format], WeightObserver] = {}
        for op in plan.ops.values():
            for operand in op.demand.inputs:
                if (format := op.formats[operand.port]) is not None and format.dynamic:
                    observers[operand.node, op.node] = DynamicObserver(format, operand.node, op.node)
            observers |= _constant_observers(op, observers, weights)
        return cls(plan, observers)

    def is_own_result(self, tensor: Node) -> bool:
        ops = self.plan.ops
        return any(tensor in ops[node].demand.outputs for node in (tensor, *tensor.all_input_nodes) if node in ops)

    def rounds_result(self, tensor: Node) -> bool:
        """If not, a tensor from outside is quantized on its edges alone, and float readers get it untouched."""
        own = self.observers[tensor]
        requantized = any(self.observers.get((tensor, reader), own) is not own for reader in readers(tensor))
        return requantized or self.is_own_result(tensor)


def _speaker(group: Group, plan: Plan) -> Node:
    """The op whose settings hold for a group: a producer if there is one, or else a reader."""
    producers = [slot for slot in group.slots if isinstance(slot, Node) and slot in plan.ops]
    users = (reader for slot in group.slots for reader in (readers(slot) if isinstance(slot, Node) else slot[1:]))
    return min(producers or users, key=str, default=tensor_of(group.slots[0]))


def _activation_observers(
    module: GraphModule, plan: Plan, target: Target, method_of: Callable[[Node], Method]
) -> dict[Slot, EncodingObserver]:
    ranges = {
        group: SharedRange(
            group.format,
            method_of(_speaker(group, plan)),
            fixed=group.fixed,
            min_scale=group.min_scale,
            exact=group.exact,
        )
        for group in dict.fromkeys(plan.groups.values())
    }
    for group, shared in ranges.items():
        shared.floors = [(ranges[other], factor) for other, factor in group.floors]
        shared.steps_of = ranges[group.steps_of] if group.steps_of else None
    softmaxes = masks.attach(module.graph, plan, ranges)
    observers: dict[Slot, FollowingObserver] = {}
    for slot in sorted(plan.groups, key=lambda slot: not isinstance(slot, Node)):
        group = plan.groups[slot]
        tensor, reader = (slot, None) if isinstance(slot, Node) else slot
        if reader is not None and plan.groups.get(tensor) is group:
            observers[slot] = observers[tensor]
        else:
            kind = ActivationObserver if slot in group.sources else FollowingObserver
            observers[slot] = kind(ranges[group], tensor, reader)
            observers[slot].needs_cast = reader is not None and not target.keeps_requantizing(tensor, reader)
    for edge, tracker in softmaxes.items():
        observers[edge].softmaxes.append(tracker)
    return dict(observers)


def _constant_observers(
    op: PlannedOp, activations: dict[Slot, EncodingObserver], weights: dict[tuple[Node, str, Format], WeightObserver]
) -> dict[Slot, EncodingObserver]:
    """Calls of one layer share its weight's observer, and each has a bias of its own."""
    data, weight, bias = (op.demand.with_role(role) for role in (Role.ACTIVATION, Role.WEIGHT, Role.BIAS))
    if weight is None or (format := op.formats[weight.port]) is None:
        return {}
    key = (weight.node, op.backend_op, format)
    if key not in weights:
        weights[key] = WeightObserver(format, weight.node, op.node)
    observers: dict[Slot, EncodingObserver] = {(weight.node, op.node): weights[key]}
    if bias is None or not is_constant(bias.node):
        return observers
    source = activations.get((data.node, op.node)) if data else None
    if (format := op.formats[bias.port]) is not None and isinstance(source, FollowingObserver):
        return observers | {(bias.node, op.node): AccumulatorBias(format, bias.node, op.node, source, weights[key])}
    return observers | {(bias.node, op.node): BiasObserver(bias.node, op.node)}
