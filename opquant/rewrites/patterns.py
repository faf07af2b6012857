"""Collapsing each match of a rule's pattern into one node for the solver, and spelling it out again afterwards."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantizer import SharedQuantizationSpec

from opquant.core import graph as fx
from opquant.core.provenance import inherit, is_off_chip, keep_off_chip, record_of
from opquant.core.qdq import is_dequantize
from opquant.core.schemes import Scheme
from opquant.core.traits import Trait, has
from opquant.rewrites import layers
from opquant.rewrites.splice import Call, emit, splice
from opquant.rules import Pattern

aten = torch.ops.aten

_LAYER_RECORDS = "opquant_layer_records"  # in a collapsed node's meta: where each of its layers came from
_COMMUTATIVE = (aten.add.Tensor, aten.mul.Tensor, aten.maximum.default, aten.minimum.default)

Match = dict[Node, Any]  # from the nodes of a pattern to those of a graph; a missing bias is None


def collapse(module: GraphModule, ops: Iterable[object], takes: Callable[[Node], bool] = lambda whole: True) -> None:
    """Replace each match of the patterns among `ops` by one node, trying the largest patterns first.

    A match stays as it is if `takes` says that the backend refuses that node.
    """
    patterns = [op for op in ops if isinstance(op, Pattern)]
    if any(pattern.layers for pattern in patterns):
        _name_convs(module)
    for pattern in sorted(patterns, key=lambda pattern: -len(pattern.traced.graph.nodes)):
        for last in list(module.graph.find_nodes(op="call_function", target=pattern.result.target)):
            match = _matched(pattern, pattern.result, last, {}) if last.users else None
            if match is None:
                continue
            parts = {graph_node for pattern_node, graph_node in match.items() if pattern_node.op == "call_function"}
            if not all(parts.issuperset(part.users) for part in parts - {last}):
                continue
            if takes(whole := _whole(module, pattern, match)):
                fx.replace(last, whole)
                for part in sorted(parts, reverse=True):
                    module.graph.erase_node(part)
            else:
                module.graph.erase_node(whole)


def _name_convs(module: GraphModule) -> None:
    """Bring each conv into the one overload that a pattern has for it."""
    for rewrite in (layers.named_padding, layers.named_conv):
        for node in [node for node in module.graph.nodes if node.target in rewrite.ops and not fx.is_annotated(node)]:
            call = rewrite.match(node, Scheme("float", None, None))
            assert isinstance(call, Call)
            splice(module, node, call)


def _matched(pattern: Pattern, own: Any, candidate: Any, match: Match) -> Match | None:
    """Return `match`, extended so that `own` maps to `found`, or `None` if the two do not match.

    `own` is a node or another argument in the pattern, and `found` is its counterpart in the graph.
    """
    if isinstance(own, list | tuple):
        is_alike = isinstance(candidate, list | tuple) and len(candidate) == len(own)
        extended: Match | None = match if is_alike else None
        for pair in zip(own, candidate, strict=True) if is_alike else ():
            extended = None if extended is None else _matched(pattern, *pair, extended)
        return extended
    if not isinstance(own, Node):
        return match if not isinstance(candidate, Node) and own == candidate else None
    if own in match:
        return match if _are_one_tensor(match[own], candidate) else None
    if own.op == "placeholder":
        is_bias = all(user in pattern.layers and fx.arguments(user)["bias"] is own for user in own.users)
        return match | {own: candidate} if fx.is_tensor(candidate) or (candidate is None and is_bias) else None
    if own.op == "get_attr":
        return match if fx.is_constant(candidate) and torch.equal(fx.stored(own), fx.stored(candidate).cpu()) else None
    if not isinstance(candidate, Node) or candidate.target != own.target:
        return None
    left_open = pattern.open_settings(own) if own in pattern.layers else {}
    wanted, given = ([arg for name, arg in _named(node).items() if name not in left_open] for node in (own, candidate))
    orders = [given, [*given[1::-1], *given[2:]]] if own.target in _COMMUTATIVE and given[2:] in ([], [1]) else [given]
    tries = (_matched(pattern, wanted, order, match | {own: candidate}) for order in orders)
    return next((attempt for attempt in tries if attempt is not None), None)


def _named(node: Node) -> dict[Any, Any]:
    return dict(enumerate(node.args)) if node.target is operator.getitem else fx.arguments(node)


def _are_one_tensor(first: Any, second: Any) -> bool:
    """Tell whether two nodes hold the same tensor. In a converted graph, each reader has its own dequantize node."""
    return first is second or (is_dequantize(first) and is_dequantize(second) and first.args == second.args)


def _whole(module: GraphModule, pattern: Pattern, match: Match) -> Node:
    """Add the node that stands for `match`, and return it.

    The node inherits the origin of the pattern's first layer, if it has one, so that selectors and the names of the
    weights are the same as without the pattern.
    """
    last = match[pattern.result]
    settings = {
        key: fx.arguments(match[layer])[name]
        for layer in pattern.layers
        for name, key in pattern.open_settings(layer).items()
    }
    operands = tuple(match[operand] for operand in pattern.operands)
    with module.graph.inserting_before(last):
        whole = module.graph.create_node("call_function", pattern, operands, settings, name=last.name)
    whole.meta |= {"val": fx.value(last), _LAYER_RECORDS: [record_of(match[layer]) for layer in pattern.layers]}
    inherit(whole, match[pattern.layers[0]] if pattern.layers else last)
    return whole


def spell_out(module: GraphModule) -> dict[Any, tuple[Node, Node]]:
    """Replace each collapsed node by the operators of its pattern.

    The operands' annotations go to the operators that read them, and the result's annotation to the last operator.
    Return a map from each edge into a collapsed node to the edge into its layer that replaces it.
    """
    edges: dict[Any, tuple[Node, Node]] = {}
    for whole in [node for node in module.graph.nodes if isinstance(node.target, Pattern)]:
        part, annotation = whole.prev, whole.meta.get(fx.ANNOTATION)
        records = iter(whole.meta.get(_LAYER_RECORDS, ()))
        with module.graph.inserting_before(whole):
            last = (emit(module, Call(whole.target, *whole.args, **whole.kwargs), whole) or [])[0]
        while (part := part.next) is not whole:
            if has(part, Trait.LAYER):
                part.meta |= next(records, {})
                edges |= {(tensor, whole): (tensor, part) for tensor in part.all_input_nodes}
            if is_off_chip(whole):
                keep_off_chip(part)
            elif annotation is not None:
                specs = {tensor: spec for tensor, spec in annotation.input_qspec_map.items() if part in tensor.users}
                result = annotation.output_qspec if part is last else None
                part.meta[fx.ANNOTATION] = replace(annotation, input_qspec_map=specs, output_qspec=result)
        hand_over(whole, last)
        module.graph.erase_node(whole)
    return edges


def hand_over(old: Node, new: Node) -> None:
    """Replace `old` by `new` in an annotated graph. Readers that shared `old`'s encoding then share `new`'s."""
    fx.replace(old, new)
    for user in new.users:
        specs = getattr(user.meta.get(fx.ANNOTATION), "input_qspec_map", {})
        if isinstance(specs.get(new), SharedQuantizationSpec):
            specs[new] = SharedQuantizationSpec(new)
