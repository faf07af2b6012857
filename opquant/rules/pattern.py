"""Several operators that a backend runs as one."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx

from opquant.core.errors import QuantizationError, first_line
from opquant.core.execution import evaluate
from opquant.core.graph import Composite, arguments
from opquant.core.traits import Trait, has


class Pattern(Composite):
    """Several operators that a rule treats as one, and names where it would name an overload.

    `function` maps tensors like those of `example` to one tensor. Wherever a graph computes the same, only the operands
    and the result are quantized. Numbers in the function must match too, but a conv or linear layer matches with any
    stride, padding, dilation and groups, and with or without a bias. The converted graph keeps the operators, for the
    backend's lowering to fuse.
    """

    def __init__(self, function: Callable[..., Tensor], *example: Tensor) -> None:
        self.function = function
        self.example = example
        self.__name__ = "pattern"

    def __call__(self, *operands: Tensor | None, **settings: Any) -> Tensor:
        """Compute the pattern. `settings` replace arguments of its layers, by the keys of `open_settings`."""
        if not self.layers:
            return self.function(*operands)
        values: dict[Node, Any] = dict(zip(self.operands, operands, strict=True))
        for node in self.traced.graph.nodes:
            if node in self.layers:
                named: Any = torch.fx.map_arg(arguments(node), values.__getitem__)
                overrides = {name: settings[key] for name, key in self.open_settings(node).items() if key in settings}
                values[node] = node.target(*{**named, **overrides}.values())
            elif node.op in ("call_function", "get_attr"):
                values[node] = evaluate(node, values)
        return values[self.result]

    def __repr__(self) -> str:
        return f"Pattern({getattr(self.function, '__name__', self.function)})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("function", "example", "__name__")}

    @cached_property
    def traced(self) -> GraphModule:
        try:
            traced = make_fx(lambda *operands: self.function(*operands), pre_dispatch=True)(*self.example)
        except Exception as error:
            raise QuantizationError(
                f"{self} cannot be traced: {first_line(error)}. Give it one example tensor per argument, "
                "and return one tensor."
            ) from error
        traced.graph.eliminate_dead_code()
        result = traced.graph.output_node().args[0]
        is_computed = isinstance(result, Node) and result.op == "call_function"
        if not is_computed or not all(operand.users for operand in traced.graph.find_nodes(op="placeholder")):
            raise QuantizationError(f"{self} must compute one tensor from all of its arguments.")
        for node in traced.graph.nodes:
            if has(node, Trait.PRODUCT) and "weight" in arguments(node):
                raise QuantizationError(f"{self} holds {node.target}. Write a plain conv, with its padding in numbers.")
            if has(node, Trait.LAYER) and any(operand.op == "get_attr" for operand in node.all_input_nodes):
                raise QuantizationError(
                    f"{self} holds a layer with weights of its own, and would match no other. "
                    "Make them arguments, as in lambda x, w, b: F.hardswish(F.conv2d(x, w, b))."
                )
        return traced

    @cached_property
    def operands(self) -> list[Node]:
        return list(self.traced.graph.find_nodes(op="placeholder"))

    @cached_property
    def layers(self) -> list[Node]:
        return [node for node in self.traced.graph.nodes if has(node, Trait.LAYER)]

    @property
    def result(self) -> Node:
        return self.traced.graph.output_node().all_input_nodes[0]

    def open_settings(self, layer: Node) -> dict[str, str]:
        """Return the arguments of one of the `layers` that match any value, each with its keyword in a match."""
        suffix = f"_{index}" if (index := self.layers.index(layer)) else ""
        return {name: name + suffix for name, given in arguments(layer).items() if not isinstance(given, Node)}

    def arguments(self, node: Node) -> dict[str, Any]:
        """Return a matched node's arguments as those of the first layer, or its operands if there is no layer.

        Where that layer reads a tensor computed inside the pattern, the node's first operand stands for it.
        """
        if not self.layers:
            return {f"operand_{index}": operand for index, operand in enumerate(node.args)}
        given = dict(zip(self.operands, node.args, strict=True))
        return {
            name: given.get(argument, node.args[0]) if isinstance(argument, Node) else node.kwargs.get(name, argument)
            for name, argument in arguments(self.layers[0]).items()
        }
