"""Running a graph without changing it or its inputs."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from opquant.core import execution
from opquant.core import graph as fx
from opquant.core.in_parts import linear_in_parts
from opquant.core.inputs import Inputs
from opquant.core.qdq import holds_constant, is_dequantize, read_encoding
from opquant.core.torch_private import Signature, flat_arguments, pytree

# A value at or below this is a mask in any tensor, and a backend may replace it by its own lowest value. One between
# this and `-MASK_THRESHOLD` may be a real number, unless the graph or the other values show that it is a mask.
MASK = -1e9

_BY_ROWS = (torch.ops.aten.linear.default, torch.ops.aten.embedding.default)
_LARGE_WEIGHT = 2**22  # values; a language model's head may take a gigabyte in float32


class Reference:
    """Runs a graph without changing the module or the inputs. Its calls share private copies of the buffers."""

    def __init__(self, module: GraphModule) -> None:
        self.module = module
        self.beyond_float16: Node | None = None  # the first op whose result would overflow float16
        self._stored: dict[object, Tensor] = {}
        graphs = (inner.graph for inner in module.modules() if isinstance(inner, GraphModule))
        self.may_write = any(fx.is_mutable(node) for graph in graphs for node in graph.nodes)
        self.in_parts = set(filter(_is_large_weight, module.graph.nodes))

    @property
    def has_state(self) -> bool:
        """Whether a call has written to a buffer."""
        return any(held._version for held in self._stored.values())  # counts writes

    def __call__(self, example: Inputs) -> Any:
        with torch.inference_mode(False), torch.no_grad():
            flat = execution.run(self.module, placeholder_values(self.module, example.map(torch.clone)), self.compute)
            return self.module.graph.process_outputs(pytree.tree_map_only(Tensor, torch.clone, flat))

    def compute(self, node: Node, values: dict[Node, Any]) -> Any:
        """Return the result of `node`, given the live `values`. A subclass may change that result.

        A very large weight has the value `None`, and its readers take it a part at a time.
        """
        if node in self.in_parts:
            return None
        is_large = not self.in_parts.isdisjoint(node.all_input_nodes)
        result = _from_parts(node, values) if is_large else execution.evaluate(node, values)
        if node.op == "get_attr" and self.may_write and isinstance(result, Tensor) and result is fx.held(node):
            if node.target not in self._stored:
                self._stored[node.target] = result.clone()
            return self._stored[node.target]
        if self.beyond_float16 is None and node.op == "call_function" and _overflows(result):
            self.beyond_float16 = node
        return result


def placeholder_values(module: Any, example: Inputs) -> list[Any]:
    """Return the leaves of `example` in the graph's order, whatever the order of its keys."""
    given = list(inspect.signature(module.forward).bind(*example.args, **example.kwargs).arguments.values())
    return flat_arguments(module, given) if hasattr(module, "_in_spec") else given


def arguments_for(module: GraphModule, flat: Sequence[Any]) -> Inputs:
    """Return the arguments whose leaves are `flat`, which undoes `placeholder_values`."""
    return Inputs(*Signature.of(module).arguments(flat)) if Signature.codegen(module) else Inputs(tuple(flat), {})


def _is_large_weight(node: Node) -> bool:
    """Tell whether `node` is a large matrix, in float or as codes, that only linear layers and lookups read."""
    if not holds_constant(node) or not fx.is_float(node) or fx.value(node).dim() != 2:
        return False
    are_layers = all(user.target in _BY_ROWS and fx.arguments(user)["weight"] is node for user in node.users)
    is_large = are_layers and fx.value(node).numel() >= _LARGE_WEIGHT
    return is_large and not (is_dequantize(node) and read_encoding(node).format.axis)


def _from_parts(layer: Node, values: dict[Node, Any]) -> Tensor:
    """Compute a linear layer or a lookup without holding all of its weight in float32."""
    named = fx.arguments(layer)
    source = named["weight"].all_input_nodes[0] if is_dequantize(named["weight"]) else named["weight"]
    encoding = read_encoding(named["weight"]) if source is not named["weight"] else None

    def rows(places: Tensor) -> Tensor:
        stored = fx.stored(source, places)
        return stored if encoding is None else encoding.of_rows(places).dequantize(stored)

    if layer.target is torch.ops.aten.embedding.default:
        ids = values[named["indices"]]
        every = torch.arange(len(fx.held(source)), device=ids.device)  # so that an id out of range raises
        return rows(every.index_select(0, ids.flatten())).view(*ids.shape, -1)
    return linear_in_parts(values[named["input"]], rows, fx.held(source).shape, values.get(named["bias"]))


def _overflows(result: object) -> bool:
    if not isinstance(result, Tensor) or not result.is_floating_point():
        return False
    return bool(((result.abs() > torch.finfo(torch.float16).max) & (result > MASK) & result.isfinite()).any())
