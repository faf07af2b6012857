"""Finding the tensors that may hold a fill: a mask or a padding value that stands for an infinity.

A fill comes from a huge number in the model, or with an input. It is one only if all that reads it in the end ignores
how huge it is, as a maximum or an exponential does.
"""

from collections.abc import Iterator, Mapping

import torch
from torch.fx import Graph, Node

from opquant.calibration.masks import Fill
from opquant.core import graph as fx
from opquant.core.traits import Trait, has
from opquant.planning.mask_flow import CLAMPS, SUMS, WRITERS, gain, holds_huge, is_all_huge, is_huge_number, packet
from opquant.planning.plan import Group, Slot, tensor_of

aten = torch.ops.aten

_LOW, _HIGH = frozenset({-1}), frozenset({1})
_BOTH = _LOW | _HIGH
_MAKERS = (aten.full, aten.full_like, aten.new_full, aten.scalar_tensor)


class Fills:
    """An analysis of which tensors of a graph may hold a fill, and on which sides."""

    def __init__(self, graph: Graph) -> None:
        self._literal: dict[Slot, bool] = {}  # the slots that a fill may reach, and whether it is a literal one
        self._sides: dict[Slot, frozenset[int]] = {}  # the sides on which all later ops ignore a huge value
        floats = [node for node in graph.nodes if fx.is_float(node) or isinstance(fx.value(node), tuple | list)]
        for node in reversed(floats):
            edges: dict[Slot, frozenset[int]] = {
                (node, reader): self._ignored_by(node, reader) for reader in fx.readers(node)
            }
            self._sides |= {**edges, node: _BOTH.intersection(*edges.values())}
        for node in floats:
            self._spread_to(node)

    def may_hold(self, tensor: Node) -> bool:
        return self._literal.get(tensor, False) or (tensor in self._literal and -1 in self._sides[tensor])

    def of(self, group: Group, groups: Mapping[Slot, Group], names: Mapping[Group, str]) -> Fill | None:
        """Return the description of the fills that `group` may hold, or `None` if it can hold none."""
        reached = [self._literal.get(slot, self._literal.get(tensor_of(slot))) for slot in group.slots]
        sides = (
            _BOTH if any(reached) else _BOTH.intersection(*(self._sides.get(source, ()) for source in group.sources))
        )
        if not sides or all(is_literal is None for is_literal in reached):
            return None
        edges = (slot for slot in group.slots if not isinstance(slot, Node))
        results = (slot for slot in group.slots if isinstance(slot, Node))
        exits = [
            *edges,
            *(
                (tensor, reader)
                for tensor in results
                for reader in fx.readers(tensor)
                if (tensor, reader) not in groups
            ),
        ]
        onward = (hop for edge in exits for hop in _onward(*edge, groups) if hop[0] is not group)
        return Fill(sides, any(reached), tuple(dict.fromkeys((names[to], total, adds) for to, total, adds in onward)))

    def product_of(self, group: Group, groups: Mapping[Slot, Group], names: Mapping[Group, str]) -> str | None:
        """Return the name of the product's tie, if `group` is only a huge constant factor of that product."""
        match group.slots:
            case [(constant, product)] if packet(product) is aten.mul and holds_huge(constant) and product in groups:
                return names[groups[product]]
        return None

    def _ignored_by(self, tensor: Node, reader: Node) -> frozenset[int]:
        """Return the sides on which `reader`, or all that follows it, ignores how huge a value of `tensor` is."""
        if reader.op == "output" or (has(reader, Trait.ATTENTION) and fx.arguments(reader)["attn_mask"] is tensor):
            return _LOW
        sides = {-1} if has(reader, Trait.IGNORES_LOW) else set()
        sides |= {1} if has(reader, Trait.IGNORES_HIGH) else set()
        if packet(reader) in (aten.topk, aten.sort) and not fx.arguments(reader).get("largest", True):
            sides = {1}
        if packet(reader) in CLAMPS:
            bounds = fx.arguments(reader)
            sides = {side for side, name in ((-1, "min"), (1, "max")) if _is_ordinary(bounds.get(name))}
        factor = gain(tensor, reader)
        return frozenset(sides | {side if factor > 0 else -side for side in self._sides.get(reader, ()) if factor})

    def _spread_to(self, node: Node) -> None:
        """Record whether `node` may hold a fill, either one that it makes or one from an operand."""
        if fx.is_constant(node):
            return
        operands = [*node.args, *node.kwargs.values()]
        if node.op != "call_function" or packet(node) is aten.log:
            self._literal[node] = False
        elif packet(node) in (*WRITERS, *_MAKERS) and any(map(is_huge_number, operands)):
            self._literal[node] = True
        elif packet(node) is aten.mul and any(map(is_huge_number, operands)):
            self._literal[node] = False
        for tensor in node.all_input_nodes:
            if not fx.is_float(tensor) and tensor not in self._literal:
                continue
            if not (gain(tensor, node) or has(node, Trait.LOG_SOFTMAX)):
                continue
            if fx.is_constant(tensor) and self._may_be_written(tensor, node):
                self._literal[tensor, node] = is_all_huge(tensor)
            if (literal := self._literal.get((tensor, node), self._literal.get(tensor))) is not None:
                self._literal[node] = literal or self._literal.get(node, False)

    def _may_be_written(self, constant: Node, reader: Node) -> bool:
        """Tell whether `reader` may take a fill from `constant`.

        Outside a `where`, that needs a side on which huge values are ignored. A constant that is huge throughout is no
        mask in a sum or a product.
        """
        if packet(reader) is aten.where or self._sides.get((constant, reader)):
            return holds_huge(constant) and not (is_all_huge(constant) and packet(reader) in (*SUMS, aten.mul))
        return False


def _is_ordinary(bound: object) -> bool:
    return bound is not None and not holds_huge(bound)


def _onward(tensor: Node, reader: Node, groups: Mapping[Slot, Group]) -> Iterator[tuple[Group, float, bool]]:
    """Yield the next groups that a fill reaches, each with the factor on the way and whether a sum lies on it."""
    pending, seen = [(tensor, reader, 1.0, False)], set()
    while pending:
        tensor, reader, total, is_sum = pending.pop()
        if not (factor := gain(tensor, reader)) or reader in seen:
            continue
        seen.add(reader)
        total, is_sum = total * factor, is_sum or packet(reader) in SUMS
        if reader in groups:
            yield groups[reader], total, is_sum
        else:
            pending += [(reader, user, total, is_sum) for user in fx.readers(reader)]
