"""Running several samples at once through a graph that was exported for one.

Their tensors are joined along the first axis. An op that treats the entries along that axis alike takes the whole
pack, and any other takes the members one by one.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from opquant.core import graph as fx
from opquant.core.torch_private import pytree
from opquant.core.traits import Trait, has, is_pointwise

aten = torch.ops.aten

Evaluate = Callable[[Node, dict[Node, Any]], Any]

_ALONG_AN_AXIS = (aten.slice.Tensor, aten.select.int, aten.transpose.int, aten.cat.default)


def can_pack(nodes: Sequence[Node]) -> bool:
    """Tell whether all sizes are fixed, and no sample depends on the one before."""

    def is_fixed(leaf: object) -> bool:
        sizes = leaf.shape if isinstance(leaf, Tensor) else [leaf]
        return not any(isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool) for size in sizes)

    leaves = (leaf for node in nodes for leaf in pytree.tree_leaves(fx.value(node)))
    return all(map(is_fixed, leaves)) and not any(map(fx.is_mutable, nodes))


def joined(members: Sequence[Any]) -> Any:
    def join(*leaves: Any) -> Any:
        return torch.cat(torch.atleast_1d(leaves)) if isinstance(leaves[0], Tensor) else leaves[0]

    return pytree.tree_map(join, *members)


class Packing:
    """Evaluates a graph's nodes on a pack of samples: all at once where an op allows it, or else one by one."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._packed = {node for node in nodes if node.op == "placeholder" and fx.is_tensor(node)}
        for node in nodes:
            self._packed |= {node} if not self._packed.isdisjoint(node.all_input_nodes) else set()
        self._whole = {node for node in self._packed if self._takes_whole(node)}

    def evaluate(self, node: Node, operands: dict[Node, Any], count: int, evaluate: Evaluate) -> Any:
        if node not in self._packed or node in self._whole:
            return evaluate(node, operands)
        if has(node, Trait.RESHAPE) and (shape := fx.value(node).shape):
            return operands[node.all_input_nodes[0]].reshape(count * shape[0], *shape[1:])
        return joined([evaluate(node, self._member(operands, index, count)) for index in range(count)])

    def _member(self, operands: dict[Node, Any], index: int, count: int) -> dict[Node, Any]:
        def part(leaf: Any, fake: Any) -> Any:
            return leaf.reshape(count, *fake.shape)[index] if isinstance(leaf, Tensor) else leaf

        return {
            tensor: _matched(part, value, fx.value(tensor)) if tensor in self._packed else value
            for tensor, value in operands.items()
        }

    def _takes_whole(self, node: Node) -> bool:
        if node.op == "output" or node.target is operator.getitem:
            return True
        operands = node.all_input_nodes
        if not fx.is_tensor(node) or not all(map(fx.is_tensor, operands)) or not operands or not fx.value(node).dim():
            return False
        result, first = fx.value(node).shape, fx.value(operands[0])
        only_first = [operand for operand in operands if operand in self._packed] == operands[:1]
        if has(node, Trait.LAYER | Trait.NORM | Trait.SPATIAL):
            named = fx.arguments(node)
            inner = len(named["normalized_shape"]) if has(node, Trait.NORM) else 3 if has(node, Trait.SPATIAL) else 1
            is_conv = has(node, Trait.CONV | Trait.TRANSPOSED_CONV)
            return only_first and first.dim() > (fx.value(named["weight"]).dim() - 1 if is_conv else inner)
        if has(node, Trait.SOFTMAX | Trait.LOG_SOFTMAX) or node.target in _ALONG_AN_AXIS:
            axes = [axis for name, axis in fx.arguments(node).items() if name.startswith("dim")]
            return self._packed.issuperset(operands) and all(axis % max(first.dim(), 1) for axis in axes)
        if node.target is aten.permute.default:
            return fx.arguments(node)["dims"][0] % first.dim() == 0
        if node.target is aten.matmul.default or has(node, Trait.ATTENTION):
            is_batched = len(result) > (2 if node.target is aten.matmul.default else 3)
            return is_batched and all(
                fx.value(operand).dim() > 1 and self._broadcasts(operand, result) for operand in operands
            )
        return is_pointwise(node) and all(self._broadcasts(operand, result) for operand in operands)

    def _broadcasts(self, operand: Node, result: torch.Size) -> bool:
        shape = fx.value(operand).shape
        if operand in self._packed:
            return len(shape) == len(result) and shape[0] == result[0]
        return len(shape) < len(result) or shape[0] == 1


def _matched(function: Callable[[Any, Any], Any], value: Any, fake: Any) -> Any:
    return list(map(function, value, fake)) if isinstance(value, list | tuple) else function(value, fake)
