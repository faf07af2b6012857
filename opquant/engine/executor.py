"""Running a graph, whole or a block at a time, with a hook that can inspect or replace each value."""

import contextlib
import copy
import functools
import itertools
import math
import re
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from opquant.core import execution, memory
from opquant.core import graph as fx
from opquant.core.in_parts import LinearInParts, Rows
from opquant.core.qdq import holds_constant, is_dequantize
from opquant.core.torch_private import pytree
from opquant.core.traits import Trait, has
from opquant.engine import packs
from opquant.engine.budget import Budget
from opquant.engine.weights import WeightStore
from opquant.planning.plan import Edge, Slot

aten = torch.ops.aten

# How torch says that an op cannot be differentiated; it has no class for this error.
_NO_DERIVATIVE = re.compile(
    "derivative|differentiab|automatic differentiation|autograd formula|modified by an inplace operation"
    "|(backward|autograd).*(not (yet )?(implemented|supported))|(not support|not implement).*(backward|autograd)"
    "|could not run '\\S*backward|backward\\S* does not have a deterministic",
    re.IGNORECASE,
)
_BLOCKS = 16  # of a model whose weights do not fit the budget, the store holds about one part in this many
_SAMPLES_PER_LOAD = 8  # samples that pass through a block each time that its weights are loaded


class Values(dict[Node, Any]):
    """The live values at one position of the graph. At the start, they are the inputs and the written buffers.

    A pack of `count` samples holds their tensors joined along the first axis.
    """

    count = 1


Start = TypeVar("Start", bound=Values)


class Hook:
    """A hook that may replace each value of a run. This base class leaves all values in float."""

    def __call__(self, slot: Slot, value: Any) -> Any:
        """Return the value to use at `slot`. It is called for each result, and each operand that is no constant."""
        return value

    def constant(self, edge: Edge) -> Tensor | None:
        """Return the tensor to use for the constant at `edge`, or `None` to use the graph's own."""
        return None

    def rows(self, edge: Edge) -> Rows | None:
        """Return a function that gives some rows of `constant(edge)` without making all of it, if there is one."""
        return None


class ChainedHook(Hook):
    """A hook that applies `first`, and then a function that may inspect or replace each value."""

    def __init__(self, first: Hook, function: Callable[[Slot, Any], Any]) -> None:
        self._first, self._function = first, function

    def __call__(self, slot: Slot, value: Any) -> Any:
        return self._function(slot, self._first(slot, value))

    def constant(self, edge: Edge) -> Tensor | None:
        return self._first.constant(edge)

    def rows(self, edge: Edge) -> Rows | None:
        return self._first.rows(edge)


IN_FLOAT = Hook()


class Executor:
    """Runs a graph as a pure function. It skips writes to buffers, since each sample brings their contents.

    Constants are loaded when an op reads them. Everything runs on `device`, wherever the graph's own tensors are.
    """

    def __init__(
        self, module: GraphModule, device: torch.device | None = None, budget: Budget = Budget(), fast: bool = False
    ) -> None:
        """Set up the executor. Without `fast`, it computes what the module would, to the last bit."""
        self.output = module.graph.output_node()
        self.nodes = list(module.graph.nodes)
        self._by_name = {node.name: node for node in self.nodes}
        self.position = {node: index for index, node in enumerate(self.nodes)}
        self.released = execution.last_uses(self.nodes, {self.output})
        self.constants = {node for node in self.nodes if holds_constant(node)}
        self.writes_in_place = any(fx.is_mutable(node) and not fx.is_state_write(node) for node in self.nodes)
        loaded = [self._bytes_read(node) for node in self.nodes]
        fits = sum(loaded) <= budget.weights
        capacity = budget.weights if fits else max(budget.weights // 4, sum(loaded) // _BLOCKS)
        self.weights = WeightStore(device or fx.device_of(module), capacity, fast)
        self.cuts = [0, len(self.nodes)] if fits else _cuts(loaded, capacity // 2)
        self.in_bfloat16: Container[Node] = ()  # linear layers that may use bfloat16; see `has_fast_bfloat16`
        self._oversized = {node for node, size in zip(self.nodes, loaded, strict=True) if size > capacity}
        self._most_bytes = budget.weights
        self._scalings = set(filter(_is_scaling, self.nodes)) if fast else set()
        self._packing: packs.Packing | None = None
        self._has_derivative: dict[object, bool] = {}

    def run(self, values: Values, hook: Hook = IN_FLOAT, start: int = 0, stop: int | None = None) -> Values:
        """Run the nodes from `start` up to `stop`, and return the values that are then alive.

        At the end of the graph, only the output node's list is alive.
        """
        # A sample serves every copy of the graph, since the inputs and buffers keep their names.
        alive = Values(values if start else {self._by_name[node.name]: value for node, value in values.items()})
        alive.count, device = values.count, self.weights.device
        if self.writes_in_place or not start:
            alive |= pytree.tree_map_only(Tensor, lambda x: x.to(device, copy=self.writes_in_place), dict(alive))

        def compute(node: Node, alive: Values) -> Any:
            return hook(node, alive[node] if node in alive else self.result(node, alive, hook))

        nodes = (node for node in self.nodes[start:stop] if node not in self.constants)
        execution.walk(nodes, alive, compute, self.released)
        return alive

    def run_all(
        self,
        samples: Sequence[Start],
        hook: Callable[[Start], Hook],
        start: int = 0,
        stop: int | None = None,
        around: Callable[[Start], contextlib.AbstractContextManager[None]] = lambda _: contextlib.nullcontext(),
    ) -> Iterator[Values]:
        """Yield the result of `run` for each sample.

        If the weights do not fit the store, several samples pass through each block while it is loaded.
        """
        stop = len(self.nodes) if stop is None else stop
        cuts = [start, *(cut for cut in self.cuts if start < cut < stop), stop]
        at_once = _SAMPLES_PER_LOAD if len(cuts) > 2 else 1
        for group in (samples[first : first + at_once] for first in range(0, len(samples), at_once)):
            alive, hooks = list[Values](group), list(map(hook, group))
            for begin, end in itertools.pairwise(cuts):
                for index, sample in enumerate(group):
                    with around(sample):
                        alive[index] = self.run(alive[index], hooks[index], begin, end)
                    if end == cuts[-1]:
                        yield alive[index]
                        alive[index] = Values()

    @property
    def is_streaming(self) -> bool:
        """Whether the weights do not fit the store, and pass through it a block at a time."""
        return len(self.cuts) > 2

    @property
    def passed_all_gradients(self) -> bool:
        """Whether each op has had a derivative so far."""
        return all(self._has_derivative.values())

    @property
    def exact(self) -> "Executor":
        """A copy of this executor that multiplies in float32 only."""
        other = copy.copy(self)
        other.in_bfloat16 = ()
        return other

    def outputs(self, end: Values) -> list[Tensor]:
        return [leaf for leaf in end[self.output] if isinstance(leaf, Tensor)]

    def result(self, node: Node, alive: Values, hook: Hook) -> Any:
        """Compute one node, and return its result before `hook` is applied to that result."""
        if (table := self._table(node)) is not None and (rows := self._rows((table, node), hook)):
            source = node.all_input_nodes[1]
            ids = self.weights.load(source) if source in self.constants else alive[source]
            return rows(ids.flatten()).reshape(*ids.shape, *fx.value(table).shape[1:])
        if self._is_huge(node) and (rows := self._rows((node.all_input_nodes[1], node), hook)):
            return self._in_parts(node, self.operand((node.all_input_nodes[0], node), alive, hook), rows)
        operands = {tensor: self.operand((tensor, node), alive, hook) for tensor in node.all_input_nodes}
        if alive.count == 1:
            return self._evaluate(node, operands)
        self._packing = self._packing or packs.Packing(self.nodes)
        return self._packing.evaluate(node, operands, alive.count, self._evaluate)

    def operand(self, edge: Edge, alive: Values, hook: Hook) -> Any:
        if edge[0] not in self.constants:
            return hook(edge, alive[edge[0]])
        replaced = hook.constant(edge)
        return self.weights.load(edge[0]) if replaced is None else replaced

    def _evaluate(self, node: Node, operands: dict[Node, Any]) -> Any:
        if node.op == "get_attr" and fx.is_tensor(node):
            return self.weights.load(node)
        if node in self.in_bfloat16:
            x, weight, *bias = (operands[arg] for arg in node.args if isinstance(arg, Node))
            product = torch.nn.functional.linear(x.bfloat16(), self._in_halves(node, weight)).float()
            return product.add_(*bias) if bias else product
        if node in self._scalings:
            x, weight, bias = (operands[fx.arguments(node)[name]] for name in ("input", "weight", "bias"))
            return torch.addcmul(bias.view(-1, 1, 1), x, weight[:, 0])
        if torch.is_grad_enabled() and not self._is_differentiable(node, operands):
            operands = pytree.tree_map_only(Tensor, Tensor.detach, operands)
        return evaluate(node, operands, self.weights.device)

    def _in_halves(self, layer: Node, weight: Tensor) -> Tensor:
        if weight.requires_grad or layer in self._oversized:
            return weight.bfloat16()
        return self.weights.made((layer, torch.bfloat16), weight, weight.bfloat16)

    def _is_huge(self, node: Node) -> bool:
        """Tell whether `node` is a layer without a bias, such as an LLM's head, that must be computed in parts.

        That is the case if its weight would not fit the store.
        """
        if node not in self._oversized:
            return False
        is_beyond_budget = has(node, Trait.LINEAR) and self._bytes_read(node) > self._most_bytes
        if not is_beyond_budget and (node in self.in_bfloat16 or torch.is_grad_enabled()):
            return False
        is_plain = has(node, Trait.LINEAR | Trait.CONV) and fx.arguments(node).get("groups", 1) == 1
        return is_plain and [operand in self.constants for operand in node.all_input_nodes] == [False, True]

    def _rows(self, edge: Edge, hook: Hook) -> Rows | None:
        """Return the function that gives some rows of a weight or table under `hook`, or `None` if it needs all."""
        if fx.value(edge[0]).numel() * torch.float32.itemsize > self._most_bytes and (rows := hook.rows(edge)):
            return rows
        return functools.partial(self.weights.rows, edge[0]) if hook.constant(edge) is None else None

    def _in_parts(self, node: Node, x: Tensor, rows: Rows) -> Tensor:
        source, weight = node.all_input_nodes
        self.weights.clear()
        memory.release()
        count = math.ceil(self._bytes_read(node) / (self.weights.capacity / 4))  # to leave room for temporaries
        parts = torch.arange(len(fx.held(weight.all_input_nodes[0] if is_dequantize(weight) else weight))).chunk(count)
        if has(node, Trait.LINEAR):
            return LinearInParts.apply(x, rows, parts, torch.bfloat16 if node in self.in_bfloat16 else x.dtype)
        return torch.cat([evaluate(node, {source: x, weight: rows(part)}) for part in parts], 1)

    def _table(self, node: Node) -> Node | None:
        """Return the constant table that `node` looks up, or `None` if it is no such embedding."""
        is_lookup = node.target is aten.embedding.default and node.args[0] in self.constants
        return node.all_input_nodes[0] if is_lookup else None

    def _bytes_read(self, node: Node) -> int:
        if self._table(node) is not None or node in self.constants:
            return 0
        read = (
            operand.all_input_nodes[0] if is_dequantize(operand) else operand
            for operand in node.all_input_nodes
            if operand in self.constants
        )
        return sum(fx.held(operand).numel() for operand in read) * torch.float32.itemsize

    def _is_differentiable(self, node: Node, operands: dict[Node, Any]) -> bool:
        """Tell whether `node` has a derivative, which is tested once per operator.

        An op without one, such as a custom op, then stops the gradient instead of raising.
        """
        if node.op == "call_function" and node.target not in self._has_derivative:
            tensors = (leaf for leaf in pytree.tree_leaves(operands) if isinstance(leaf, Tensor))
            if any(tensor.requires_grad for tensor in tensors):
                self._has_derivative[node.target] = _has_derivative(node, operands, self.weights.device)
        return self._has_derivative.get(node.target, True)


def has_fast_bfloat16(device: torch.device) -> bool:
    """Tell whether `device` is a CPU with bfloat16 instructions.

    Such a CPU multiplies two to three times as fast in bfloat16, with errors some 12 dB below those of 8 bits.
    """
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def evaluate(node: Node, operands: dict[Node, Any], device: torch.device | None = None) -> Any:
    """Compute `node` as `execution.evaluate` does, but skip a write to a buffer, and give a constant no gradient."""
    if fx.is_state_write(node):
        (_, contents, *_), _ = execution.operands(node, operands)
        return contents
    result = execution.evaluate(node, operands, device)
    return result.detach() if node.op == "get_attr" and isinstance(result, Tensor) else result


def _is_scaling(node: Node) -> bool:
    """Tell whether `node` is a depthwise 1x1 conv with a bias, which torch would compute one channel at a time."""
    if node.target is not aten.conv2d.default or (named := fx.arguments(node))["bias"] is None:
        return False
    is_plain = fx.per_axis(named["stride"], 2) == [1, 1] and not any(fx.per_axis(named["padding"], 2))
    return is_plain and fx.value(named["weight"]).shape == (named["groups"], 1, 1, 1)


def _has_derivative(node: Node, operands: dict[Node, Any], device: torch.device) -> bool:
    if has(node, Trait.LAYER):
        return True
    leaves = pytree.tree_map_only(Tensor, lambda x: x.detach().requires_grad_(x.requires_grad).clone(), operands)
    # Outside any activation checkpoint, which would count these tensors as saved.
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor), torch.random.fork_rng([]):
        try:
            results = pytree.tree_leaves(evaluate(node, leaves, device))
            for result in [leaf for leaf in results if isinstance(leaf, Tensor) and leaf.requires_grad][:1]:
                result.sum().abs().backward()
        except RuntimeError as error:
            if not _NO_DERIVATIVE.search(str(error)):
                raise
            return False
    return True


def _cuts(loaded: list[int], most: int) -> list[int]:
    """Return the bounds of blocks that each read at most `most` bytes of weights, or a single larger weight."""
    cuts, held = [0], 0
    for position, size in enumerate(loaded):
        if held and size and held + size > most:
            cuts, held = [*cuts, position], 0
        held += size
    return [*cuts, len(loaded)]
