"""Running a converted graph as it is, or with the roundings that a sound backend might make in its place."""

import inspect
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from opquant.core import graph as fx
from opquant.core.constants import is_plain, stores_halves
from opquant.core.inputs import Inputs
from opquant.core.qdq import is_dequantize, is_quantize, read_encoding
from opquant.core.torch_private import OpOverload, flat_arguments, pytree

MASK = -1e9  # a value from here down only says "never", and a backend may put its own lowest in its place

_FLOAT_ERROR = 2**-9  # of a value: bfloat16's rounding, the coarsest that a backend's floats have
_WIDE_ERROR = 2**-7  # of a tensor's mean magnitude: HTP's 16-bit ops, its lookup tables above all, err by many steps
_BYTE = 256
_ON_GRID = 1e-3  # of a step; float32 leaves less on a value that was only moved
_TIE_BREAK = 2**-20  # of a tensor's mean magnitude, which is enough to show in float32
_ORDERING = "argmax argmin argsort cummax cummin kthvalue max median min mode sort topk"


class Reference(Interpreter):
    """One life of the graph: calls share buffers of their own, and change neither the module nor their inputs.

    With a `generator`, each rounding is drawn anew. Values that need none, such as zeros, masks and indices, stay.
    """

    def __init__(self, module: GraphModule, generator: torch.Generator | None = None) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.beyond_float16: Node | None = None  # the first op with such a result
        self._generator = generator
        self._stored: dict[Any, Any] = {}
        graphs = (inner.graph for inner in module.modules() if isinstance(inner, GraphModule))
        self._may_write = any(fx.is_mutable(node) for graph in graphs for node in graph.nodes)
        self._written = set(filter(_may_be_written, module.graph.nodes)) if self._may_write else set()

    @property
    def has_state(self) -> bool:
        """Whether a call has written to a buffer."""
        return any(held._version for held in self._stored.values() if isinstance(held, Tensor))  # counts writes

    def __call__(self, example: Inputs) -> Any:
        with torch.inference_mode(False), torch.no_grad():
            flat = self.run(*placeholder_values(self.module, example.map(torch.clone)), enable_io_processing=False)
            return self.graph.process_outputs(pytree.tree_map_only(Tensor, torch.clone, flat))

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        if not self._may_write:
            return self.fetch_attr(target)
        if target not in self._stored:
            held = self.fetch_attr(target)
            self._stored[target] = held.clone() if isinstance(held, Tensor) else held
        return self._stored[target]

    def run_node(self, n: Node) -> Any:
        if n.op == "get_attr" and stores_halves(fx.owner(n)) and not is_plain(n):
            return fx.stored(n)
        if self._generator is None:
            result = super().run_node(n)
            if self.beyond_float16 is None and n.op == "call_function" and _overflows(result):
                self.beyond_float16 = n
            return result
        if is_quantize(n) and n.all_input_nodes[0].op != "get_attr":
            return self._dithered(n)
        if isinstance(n.target, OpOverload) and n.target.overloadpacket.__name__ in _ORDERING.split():
            (values, *rest), settings = self.fetch_args_kwargs_from_env(n)
            return n.target(self._without_ties(values), *rest, **settings)
        result = super().run_node(n)
        return pytree.tree_map_only(Tensor, self._blurred, result) if _is_rounded_as_float(n, self._written) else result

    def _dithered(self, quantize: Node) -> Tensor:
        """The codes of values that are each off by up to a step."""
        codes = super().run_node(quantize)
        known = {quantize, *self.env}
        readers = (user for user in quantize.users if is_dequantize(user) and known.issuperset(user.all_input_nodes))
        if (dequantize := next(readers, None)) is None:
            return codes

        def applied(node: Any, first: Tensor) -> Tensor:
            rest, settings = torch.fx.map_arg((node.args[1:], node.kwargs), self.env.__getitem__)
            return node.target(first, *rest, **settings)

        values, rounded = self.env[quantize.all_input_nodes[0]], applied(dequantize, codes)
        step = applied(dequantize, torch.ones_like(codes)) - applied(dequantize, torch.zeros_like(codes))
        is_wide = codes.element_size() > 1
        reach = step + _WIDE_ERROR * rounded.abs().mean() if is_wide else step
        reach = reach * ((values - rounded).abs() > _ON_GRID * step)
        reach = reach + dropped_from_sums(quantize.all_input_nodes[0]) if is_wide else reach
        return applied(quantize, values + (self._uniform(values) * reach).to(values.dtype))

    def _blurred(self, values: Tensor) -> Tensor:
        if not values.is_floating_point():
            return values
        return values * (1 + _FLOAT_ERROR * self._uniform(values) * (values != values.half()))

    def _without_ties(self, values: Tensor) -> Tensor:
        """Which of two equal values comes first is the backend's choice."""
        if not values.is_floating_point():
            return values
        typical = values.where(values.isfinite() & (values > MASK), 0).abs().mean()
        return values + _TIE_BREAK * (values.abs().nan_to_num(0, 0) + typical) * self._uniform(values)

    def _uniform(self, like: Tensor) -> Tensor:
        return torch.empty(like.shape).uniform_(-1, 1, generator=self._generator).to(like)


def placeholder_values(module: Any, example: Inputs) -> list[Any]:
    """The leaves of `example` in the graph's order, whatever the order of its keys."""
    given = list(inspect.signature(module.forward).bind(*example.args, **example.kwargs).arguments.values())
    return flat_arguments(module, given) if hasattr(module, "_in_spec") else given


def dropped_from_sums(layer: Node) -> float:
    """HTP's 16-bit layers lose the lowest byte of each sum, which shows where the weights are coarse."""
    data, weight = (*layer.all_input_nodes, None, None)[:2]
    if not (
        is_dequantize(data)
        and is_dequantize(weight)
        and isinstance(layer.target, OpOverload)
        and "weight" in fx.arguments(layer)
    ):
        return 0.0
    return _BYTE * float(read_encoding(data).scale.max() * read_encoding(weight).scale.max())


def _is_rounded_as_float(node: Node, written: set[Node]) -> bool:
    """Whether `node` makes a tensor of its own that the backend holds in float, or weights whose scales it does."""
    if all(is_quantize(user) or is_dequantize(user) for user in fx.readers(node)):
        return False
    if is_dequantize(node):
        return node.all_input_nodes[0].op == "get_attr"
    if node.op in ("get_attr", "placeholder"):
        return node not in written  # a write must reach the tensor itself
    return isinstance(node.target, OpOverload) and not _aliases(node)


def _may_be_written(node: Node) -> bool:
    """Whether it, or a view of it, is an operand of an op that works in place."""
    users = (user for user in node.users if _aliases(user) or user.target is operator.getitem)
    return any(fx.is_mutable(user) or _may_be_written(user) for user in users)


def _aliases(node: Node) -> bool:
    return fx.is_mutable(node) or getattr(node.target, "is_view", False)


def _overflows(result: object) -> bool:
    if not isinstance(result, Tensor) or not result.is_floating_point():
        return False
    return bool(((result.abs() > torch.finfo(torch.float16).max) & (result > MASK) & result.isfinite()).any())
