"""Running a graph without changing it or its inputs."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from opquant.core import execution
from opquant.core import graph as fx
from opquant.core.inputs import Inputs
from opquant.core.torch_private import Signature, flat_arguments, pytree

# A value at or below this is a mask in any tensor, and a backend may replace it by its own lowest value. One between
# this and `-MASK_THRESHOLD` may be a real number, unless the graph or the other values show that it is a mask.
MASK = -1e9


class Reference:
    """Runs a graph without changing the module or the inputs. Its calls share private copies of the buffers."""

    def __init__(self, module: GraphModule) -> None:
        self.module = module
        self.beyond_float16: Node | None = None  # the first op whose result would overflow float16
        self._stored: dict[object, Tensor] = {}
        graphs = (inner.graph for inner in module.modules() if isinstance(inner, GraphModule))
        self.may_write = any(fx.is_mutable(node) for graph in graphs for node in graph.nodes)

    @property
    def has_state(self) -> bool:
        """Whether a call has written to a buffer."""
        return any(held._version for held in self._stored.values())  # counts writes

    def __call__(self, example: Inputs) -> Any:
        with torch.inference_mode(False), torch.no_grad():
            flat = execution.run(self.module, placeholder_values(self.module, example.map(torch.clone)), self.compute)
            return self.module.graph.process_outputs(pytree.tree_map_only(Tensor, torch.clone, flat))

    def compute(self, node: Node, values: dict[Node, Any]) -> Any:
        """Return the result of `node`, given the live `values`. A subclass may change that result."""
        result = execution.evaluate(node, values)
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


def _overflows(result: object) -> bool:
    if not isinstance(result, Tensor) or not result.is_floating_point():
        return False
    return bool(((result.abs() > torch.finfo(torch.float16).max) & (result > MASK) & result.isfinite()).any())
