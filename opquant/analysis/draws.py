"""Running a converted graph with other roundings than its own. Each such run is a *draw*."""

import operator
from collections import ChainMap
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from opquant.core import execution
from opquant.core import graph as fx
from opquant.core.qdq import is_dequantize, is_quantize, read_encoding
from opquant.core.torch_private import OpOverload, pytree
from opquant.runtimes.reference import MASK, Reference
from opquant.runtimes.tolerance import Tolerance

_ON_GRID = 1e-3  # a value within this many step sizes of a grid value was only copied, and is not rounded again
_TIE_BREAK = 2**-20  # the noise that breaks ties, as a share of a value's size; float32 still resolves it
_ORDERING = "argmax argmin argsort cummax cummin kthvalue max median min mode sort topk"


class _Draw(Reference):
    """Floats move as far as the `tolerance` allows, and ties break at random. Exact values, such as zeros, stay."""

    def __init__(self, module: GraphModule, tolerance: Tolerance, generator: torch.Generator) -> None:
        super().__init__(module)
        self._tolerance, self._generator = tolerance, generator
        self._written = set(filter(_may_be_written, module.graph.nodes)) if self.may_write else set()

    def compute(self, node: Node, live: dict[Node, Any]) -> Any:
        if isinstance(node.target, OpOverload) and node.target.overloadpacket.__name__ in _ORDERING.split():
            (values, *rest), settings = execution.operands(node, live)
            return node.target(self._without_ties(values), *rest, **settings)
        result = super().compute(node, live)
        if not self.in_parts.isdisjoint(node.all_input_nodes):  # the errors of its weights, as they add up
            result = result + self._tolerance.float_error * self._uniform(result) * result.square().mean().sqrt()
        if _is_rounded_as_float(node, self._written):
            return pytree.tree_map_only(Tensor, self._blurred, result)
        return result

    def _blurred(self, values: Tensor) -> Tensor:
        if not values.is_floating_point():
            return values
        return values * (1 + self._tolerance.float_error * self._uniform(values) * (values != values.half()))

    def _without_ties(self, values: Tensor) -> Tensor:
        if not values.is_floating_point():
            return values
        typical = values.where(values.isfinite() & (values > MASK), 0).abs().mean()
        return values + _TIE_BREAK * (values.abs().nan_to_num(0, 0) + typical) * self._uniform(values)

    def _uniform(self, like: Tensor) -> Tensor:
        return torch.empty(like.shape).uniform_(-1, 1, generator=self._generator).to(like)


class BackendDraw(_Draw):
    """Makes the errors that a correct backend may make: each activation moves a little before it is rounded."""

    def compute(self, node: Node, live: dict[Node, Any]) -> Any:
        result = super().compute(node, live)
        return self._dithered(node, result, live) if _rounds_activation(node) else result

    def _dithered(self, quantize: Node, codes: Tensor, live: dict[Node, Any]) -> Tensor:
        known, source = {quantize, *live}, quantize.all_input_nodes[0]
        readers = (user for user in quantize.users if is_dequantize(user) and known.issuperset(user.all_input_nodes))
        if (dequantize := next(readers, None)) is None:
            return codes
        values, rounded, step = live[source], _applied(dequantize, codes, live), _step_size(dequantize, codes, live)
        is_wide = codes.element_size() > 1
        # A runtime chooses a dynamic scale by its own rule, and so rounds on another grid.
        is_dynamic = len(quantize.all_input_nodes) > 1
        reach = step * (1.0 if is_dynamic else self._tolerance.steps)
        if is_wide:
            reach = reach + self._tolerance.wide_error * rounded.abs().mean()
        # XNNPACK gives each image of a batch a scale of its own, so pixels on the whole batch's grid are rounded too.
        has_own_grids = (
            is_dynamic and values.dim() == 4 and len(values) > 1 and live[quantize.all_input_nodes[1]].numel() == 1
        )
        reach = reach * (values != 0 if has_own_grids else (values - rounded).abs() > _ON_GRID * step)
        if is_wide:
            reach = reach + self._tolerance.dropped_from_sums * accumulator_step(source)
        return _applied(quantize, values + (self._uniform(values) * reach).to(values.dtype), live)


class ShiftedDraw(_Draw):
    """Rounds each activation on a grid that is shifted at random: another sample of the graph's own noise."""

    def __init__(self, module: GraphModule, tolerance: Tolerance, generator: torch.Generator) -> None:
        super().__init__(module, tolerance, generator)
        self._unrounded: dict[Node, Tensor] = {}
        self._shifts: dict[float, float] = {}  # by step size, so that a value which is only moved is not rounded again

    def compute(self, node: Node, live: dict[Node, Any]) -> Any:
        result = super().compute(node, live)
        if _rounds_activation(node):
            self._unrounded[node] = live[node.all_input_nodes[0]]
        elif is_dequantize(node) and (quantize := node.all_input_nodes[0]) in self._unrounded:
            values, step = self._unrounded[quantize].to(result.dtype), _step_size(node, live[quantize], live)
            if node is max(quantize.users):
                del self._unrounded[quantize]
            distance = (values - result).abs()
            is_rounded = (distance > _ON_GRID * step) & (distance <= (0.5 + _ON_GRID) * step)  # and not clipped
            return self._moved(values, step).where(is_rounded, result) if values.numel() else result
        return result

    def _moved(self, values: Tensor, step: Tensor) -> Tensor:
        shift = self._shifts.setdefault(float(step.max()), float(self._uniform(torch.zeros(()))) / 2)
        return ((values / step + shift).round() - shift) * step


class FloatGuess(ShiftedDraw):
    """Stands in for a float model that is not at hand, at about its distance from the graph.

    No activation is rounded, and each weight lies somewhere within half a step of its code. A channel's largest
    weight stays, since it has set the scale.
    """

    def compute(self, node: Node, live: dict[Node, Any]) -> Any:
        result = super().compute(node, live)
        if node in self.in_parts:
            return result
        for weight in filter(is_dequantize, self.in_parts.intersection(node.all_input_nodes)):
            return result + self._uniform(result) / 2 * _summed_steps(node, read_encoding(weight).scale, live)
        if is_dequantize(node) and node.all_input_nodes[0].op == "get_attr" and result.dim() > 1 and result.numel():
            step, sizes = _step_size(node, live[node.all_input_nodes[0]], live), result.abs()
            is_rounded = (sizes > 0) & (sizes < sizes.flatten(1).amax(1).view(-1, *[1] * (result.dim() - 1)))
            return step.mul_(self._uniform(result)).mul_(is_rounded).div_(2).add_(result)
        return result

    def _moved(self, values: Tensor, step: Tensor) -> Tensor:
        return values


def _summed_steps(reader: Node, scale: Tensor, live: dict[Node, Any]) -> Tensor:
    """Return, for each result of a linear layer or a lookup, the root of the summed squares of its weights' steps."""
    named = fx.arguments(reader)
    outputs, columns = fx.value(named["weight"]).shape
    squares = scale.square().reshape(len(scale) if scale.dim() else 1, -1).expand(outputs, -1)
    if "indices" in named:
        return squares[live[named["indices"]]].sqrt().repeat_interleave(columns // squares.shape[1], -1)
    return (live[named["input"]].square().unflatten(-1, (squares.shape[1], -1)).sum(-1) @ squares.T).sqrt()


def _applied(node: Node, first: Tensor, live: dict[Node, Any]) -> Tensor:
    """Return what a quantize or dequantize node makes of another first operand."""
    return execution.evaluate(node, ChainMap({node.all_input_nodes[0]: first}, live))


def _step_size(dequantize: Node, codes: Tensor, live: dict[Node, Any]) -> Tensor:
    """Return the scale that a dequantize node applies to each of `codes`."""
    return _applied(dequantize, torch.ones_like(codes), live) - _applied(dequantize, torch.zeros_like(codes), live)


def accumulator_step(layer: Node) -> float:
    """Return the value of one unit of a quantized layer's integer sums, or 0 for another op."""
    data, weight = (*layer.all_input_nodes, None, None)[:2]
    if not (is_dequantize(data) and is_dequantize(weight) and isinstance(layer.target, OpOverload)):
        return 0.0
    if "weight" not in fx.arguments(layer):
        return 0.0
    return float(read_encoding(data).scale.max() * read_encoding(weight).scale.max())


def _rounds_activation(node: Node) -> bool:
    return is_quantize(node) and node.all_input_nodes[0].op != "get_attr"


def _is_rounded_as_float(node: Node, written: set[Node]) -> bool:
    """Tell whether `node` makes a new tensor that the backend holds in float, or weights whose scales it does."""
    if all(is_quantize(user) or is_dequantize(user) for user in fx.readers(node)):
        return False
    if is_dequantize(node):
        return node.all_input_nodes[0].op == "get_attr"
    if node.op in ("get_attr", "placeholder"):
        return node not in written  # a write must reach the tensor itself
    return isinstance(node.target, OpOverload) and not _aliases(node)


def _may_be_written(node: Node) -> bool:
    """Tell whether a tensor, or a view of it, is an operand of an op that works in place."""
    users = (user for user in node.users if _aliases(user) or user.target is operator.getitem)
    return any(fx.is_mutable(user) or _may_be_written(user) for user in users)


def _aliases(node: Node) -> bool:
    return fx.is_mutable(node) or getattr(node.target, "is_view", False)
