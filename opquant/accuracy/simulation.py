"""Running a drafted graph, in float or as it will be once converted, whole or a stretch at a time."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from opquant.core import graph as fx
from opquant.core.torch_private import pytree
from opquant.observers.activation import ActivationObserver
from opquant.observers.base import EncodingObserver
from opquant.observers.dynamic import DynamicObserver
from opquant.observers.weight import WeightObserver
from opquant.quantizer.draft import Draft
from opquant.quantizer.plan import Slot, tensor_of

# What is alive at one position of the graph. At the start: the inputs, and the buffers that the graph writes.
Values = dict[Node, Any]
# Called on each result, and on each operand as its reader gets it. Returns what stands in its place.
Treatment = Callable[[Slot, Any], Any]


def in_float(slot: Slot, value: Any) -> Any:
    return value


class Simulation:
    """A pure function of its values: writes to buffers are left out, since each sample brings their contents."""

    def __init__(self, module: GraphModule, draft: Draft) -> None:
        self.draft = draft
        self.output = module.graph.output_node()
        self.nodes = list(module.graph.nodes)
        self.position = {node: index for index, node in enumerate(self.nodes)}
        self.points = {slot: observer for slot, observer in draft.observers.items() if _rounds_at(draft, slot)}
        self.released: dict[Node, list[Node]] = {node: [] for node in self.nodes}  # the values that each reads last
        for tensor, last in {tensor: node for node in self.nodes for tensor in (node, *node.all_input_nodes)}.items():
            self.released[last] += [] if tensor is self.output else [tensor]
        self._writes_in_place = any(fx.is_mutable(node) and not fx.is_state_write(node) for node in self.nodes)
        self._grids: dict[EncodingObserver, tuple[float, int, int]] = {}
        self._constants: dict[EncodingObserver, Tensor] = {}
        self._weights: dict[EncodingObserver, Tensor] = {}
        self._constant_points = {slot for slot in self.points if fx.is_constant(tensor_of(slot))}

    def run(self, values: Values, treat: Treatment, start: int = 0, stop: int | None = None) -> Values:
        """What is alive after the nodes from `start` up to `stop`. At the end, that is the output node's list."""
        values = pytree.tree_map_only(Tensor, torch.clone, values) if self._writes_in_place else dict(values)
        for node in self.nodes[start:stop]:
            result = values[node] if node in values else evaluate(node, operands(node, values, treat))
            values[node] = treat(node, result)
            for tensor in self.released[node]:
                del values[tensor]
        return values

    def outputs(self, values: Values, treat: Treatment, start: int = 0) -> list[Tensor]:
        return [leaf for leaf in self.run(values, treat, start)[self.output] if isinstance(leaf, Tensor)]

    def quantized(self, slot: Slot, value: Any) -> Any:
        """The treatment under which the graph computes what its converted form will."""
        observer = self.points.get(slot)
        if observer is None:
            return value
        if isinstance(observer, DynamicObserver):
            return observer.rounded(value)
        if slot in self._constant_points:
            return self.constant(observer, value)
        if not isinstance(observer, ActivationObserver):
            return value  # on its grid already, or rounded by the clamp that follows
        scale, lowest, highest = self.grid(observer)
        return (value * (1 / scale)).round_().clamp_(lowest, highest).mul_(scale)

    def grid(self, observer: EncodingObserver) -> tuple[float, int, int]:
        """An activation's step, and its lowest and highest value in steps."""
        if observer not in self._grids:
            encoding, format = observer.choose(), observer.format
            self._grids[observer] = (
                float(encoding.scale),
                format.qmin - encoding.zero_point,
                format.qmax - encoding.zero_point,
            )
        return self._grids[observer]

    def constant(self, observer: EncodingObserver, value: Tensor) -> Tensor:
        known = self._weights if isinstance(observer, WeightObserver) else self._constants
        if observer not in known:
            encoding = observer.choose()
            known[observer] = encoding.dequantize(observer.codes(encoding, value))
        return known[observer]

    def forget(self, observers: Iterable[EncodingObserver]) -> None:
        """Take note that these observers were tuned. Biases and other grids may hang on them, and are cheap."""
        self._grids.clear()
        self._constants.clear()
        for observer in observers:
            self._weights.pop(observer, None)


def operands(node: Node, values: Values, treat: Treatment) -> Values:
    return {tensor: treat((tensor, node), values[tensor]) for tensor in node.all_input_nodes}


def evaluate(node: Node, operands: Values) -> Any:
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), operands.__getitem__)
    if node.op == "get_attr":
        held = fx.stored(node)
        return held.detach() if isinstance(held, Tensor) else held
    if node.op == "output":
        return args[0]
    if fx.is_state_write(node):
        return args[1]
    return (fx.stored(node) if node.op == "call_module" else node.target)(*args, **kwargs)  # type: ignore[operator]


def is_rounded_shift(observer: EncodingObserver) -> bool:
    """Such a constant stays float here, since the biases will absorb its rounding."""
    return isinstance(observer, ActivationObserver) and observer.shared.steps_of is not None


def _rounds_at(draft: Draft, slot: Slot) -> bool:
    if is_rounded_shift(draft.observers[slot]):
        return False
    if isinstance(slot, Node):
        return draft.rounds_result(slot)
    return draft.observers.get(slot[0]) is not draft.observers[slot] or not draft.rounds_result(slot[0])
