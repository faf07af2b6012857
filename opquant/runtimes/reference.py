"""Running a graph without changing it or its inputs."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from opquant.core import graph as fx
from opquant.core.constants import is_plain, stores_halves
from opquant.core.inputs import Inputs
from opquant.core.torch_private import Signature, flat_arguments, pytree

MASK = -1e9  # a value at or below this is a mask, which a backend may replace by its own lowest value


class Reference(Interpreter):
    """Runs a graph without changing the module or the inputs. Its calls share private copies of the buffers."""

    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.beyond_float16: Node | None = None  # the first op whose result would overflow float16
        self._stored: dict[Any, Any] = {}
        graphs = (inner.graph for inner in module.modules() if isinstance(inner, GraphModule))
        self.may_write = any(fx.is_mutable(node) for graph in graphs for node in graph.nodes)

    @property
    def has_state(self) -> bool:
        """Whether a call has written to a buffer."""
        return any(held._version for held in self._stored.values() if isinstance(held, Tensor))  # counts writes

    def __call__(self, example: Inputs) -> Any:
        with torch.inference_mode(False), torch.no_grad():
            flat = self.run(*placeholder_values(self.module, example.map(torch.clone)), enable_io_processing=False)
            return self.graph.process_outputs(pytree.tree_map_only(Tensor, torch.clone, flat))

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        if not self.may_write:
            return self.fetch_attr(target)
        if target not in self._stored:
            held = self.fetch_attr(target)
            self._stored[target] = held.clone() if isinstance(held, Tensor) else held
        return self._stored[target]

    def run_node(self, n: Node) -> Any:
        if n.op == "get_attr" and stores_halves(fx.owner(n)) and not is_plain(n):
            return fx.stored(n)
        result = super().run_node(n)
        if self.beyond_float16 is None and n.op == "call_function" and _overflows(result):
            self.beyond_float16 = n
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
