"""The one place that writes torchao's annotations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation, QuantizationSpec, SharedQuantizationSpec

from opquant.core.demand import PlannedOp, Role
from opquant.core.formats import Format, Granularity
from opquant.core.graph import ANNOTATION, is_annotated, readers, results
from opquant.core.provenance import keep_off_chip
from opquant.observers.activation import ActivationObserver, FollowingObserver
from opquant.observers.base import EncodingObserver
from opquant.observers.methods import Method
from opquant.observers.shared_range import SharedRange
from opquant.observers.weight import BiasObserver, WeightObserver
from opquant.quantizer import masks
from opquant.quantizer.plan import Group, Plan, Slot, tensor_of
from opquant.targets import Target


class _Ready:
    """Hands torchao an observer that exists already. Observers refer to each other, and specs are deep-copied."""

    __name__ = "Ready"

    def __init__(self, observer: EncodingObserver) -> None:
        self._observer = observer

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Ready":
        return self

    def with_args(self, **settings: Any) -> "_Ready":
        return self

    def __call__(self) -> EncodingObserver:
        return self._observer


@dataclass(frozen=True)
class _EdgeSpec(QuantizationSpec):
    """torchao merges an edge with another quantizer's look-alike unless they differ in an attribute such as this."""

    scale: ClassVar[None] = None


def write(module: GraphModule, plan: Plan, target: Target, method_of: Callable[[Node], Method], qat: bool) -> None:
    observers = _activation_observers(module, plan, target, method_of)
    weights: dict[tuple[Node, str, Format], WeightObserver] = {}
    for op in plan.ops.values():
        observers |= _constant_observers(op, observers, weights)

    def annotation(node: Node) -> QuantizationAnnotation:
        if not is_annotated(node):
            node.meta[ANNOTATION] = QuantizationAnnotation(allow_implicit_sharing=False, _annotated=True)
        return node.meta[ANNOTATION]

    for slot, observer in observers.items():
        observer.qat = qat
        if not isinstance(slot, Node):
            tensor, reader = slot
            repeated = observer is observers.get(tensor) and _is_own_result(tensor, plan)
            spec = SharedQuantizationSpec(tensor) if repeated else _spec(_EdgeSpec, observer)
            annotation(reader).input_qspec_map[tensor] = spec
        elif _is_own_result(slot, plan) or _is_requantized(slot, observers):
            annotation(slot).output_qspec = _spec(QuantizationSpec, observer)
    for node in plan.off_chip:
        for part in (node, *results(node)):
            keep_off_chip(part)


def _is_own_result(tensor: Node, plan: Plan) -> bool:
    return any(
        tensor in plan.ops[node].demand.outputs for node in (tensor, *tensor.all_input_nodes) if node in plan.ops
    )


def _is_requantized(tensor: Node, observers: dict[Slot, EncodingObserver]) -> bool:
    """If not, a tensor from outside is quantized on its edges alone, and float readers get it untouched."""
    own = observers[tensor]
    return any(observers.get((tensor, reader), own) is not own for reader in readers(tensor))


def _spec(kind: type[QuantizationSpec], observer: EncodingObserver) -> QuantizationSpec:
    format = observer.format
    axis = None if format.granularity is Granularity.TENSOR else format.axis
    return kind(format.dtype, _Ready(observer), format.qmin, format.qmax, observer.qscheme, axis)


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
    if data is not None and bias is not None and (format := op.formats[bias.port]) is not None:
        source = activations[data.node, op.node]
        observers[bias.node, op.node] = BiasObserver(format, bias.node, op.node, source, weights[key])
    return observers
