"""The last step of converting, after which Arm's own partitioner takes the graph."""

import math
import sys

import torch
from torch.fx import GraphModule, Node

from opquant.backend import (
    arguments,
    is_dequantize,
    is_float,
    is_off_chip,
    is_quantize,
    makes_tensors,
    read_encoding,
    readers,
    set_mark,
    splice,
    tidy,
)
from opquant.targets.arm.expansions import expansion

_QUANTIZE = torch.ops.quantized_decomposed.quantize_per_tensor.default
_MARK = "_arm_annotation_info"  # the partitioner skips each float op that this mark does not call quantized


def finish(module: GraphModule) -> None:
    """Expand and mark the ops that have no mark yet. A mean over a dynamic size is left for a later call."""
    for node in [node for node in module.graph.nodes if is_unfinished(node)]:
        is_quantized = not is_off_chip(node) and _is_between_codes(node)
        call = expansion(node) if is_quantized else None
        if call is None and is_quantized and node.target is torch.ops.aten.mean.dim:
            continue
        for part in [node] if call is None else splice(module, node, call) or ():
            if part.op == "call_function":
                set_mark(part, _MARK, {"quantized": is_quantized})
    _spell_out_slices(module)
    _keep_twins_apart(module)
    _give_each_reader_a_dequantize(module)
    tidy(module)


def is_unfinished(node: Node) -> bool:
    """Tell whether `node` is an op that still lacks the mark that Arm's partitioner reads."""
    is_op = makes_tensors(node) and not is_quantize(node) and not is_dequantize(node)
    return is_op and _MARK not in node.meta.get("custom", {})


def _is_between_codes(node: Node) -> bool:
    """Tell whether each float operand of `node` is dequantized, and its result, if it is float, is quantized again."""
    has_codes = all(map(is_dequantize, filter(is_float, node.all_input_nodes)))
    return has_codes and (not is_float(node) or (bool(readers(node)) and all(map(is_quantize, readers(node)))))


def _spell_out_slices(module: GraphModule) -> None:
    """Give each slice all its arguments, since the partitioner refuses one that leaves its end to the default."""
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.slice.Tensor):
        x, dim, start, end, step = arguments(node).values()
        node.args, node.kwargs = (x, dim, start or 0, sys.maxsize if end is None else end, step), {}


def _keep_twins_apart(module: GraphModule) -> None:
    """Give an op its own copy of its input codes if an equal op reads the same codes with other encodings.

    Lowering would merge the two ops, even though their encodings differ.
    """
    merged: dict[Node, Node] = {}  # what each node will be, once q and dq are folded in and equal ops are merged
    first_of: dict[tuple[object, str], Node] = {}
    copies: dict[Node, Node] = {}  # from a tensor of codes to its latest copy
    for node in [node for node in module.graph.nodes if node.op == "call_function"]:
        source = next(iter(node.all_input_nodes), node)
        if is_dequantize(node) or (is_quantize(node) and not is_dequantize(source) and source in merged):
            merged[node] = merged.get(source, source)
            continue
        operands = torch.fx.map_arg((node.args, node.kwargs), lambda arg: merged.get(arg, arg))
        twin = first_of.setdefault((node.target, str(operands)), node)
        operand = next(filter(is_dequantize, node.all_input_nodes), None)
        if operand is not None and _encodings(twin) != _encodings(node):
            twin, codes = node, merged[operand]
            with module.graph.inserting_before(node):
                values = _reading(operand, copies.get(codes, operand.all_input_nodes[0]))
                # ExecuTorch drops a dq and q with equal arguments. In float32 this scale is the same.
                scale = math.nextafter(float(read_encoding(operand).scale), math.inf)
                copies[codes] = module.graph.call_function(_QUANTIZE, (values, scale, *operand.args[2:]))
                node.replace_input_with(operand, _reading(operand, copies[codes]))
        merged[node] = twin


def _encodings(node: Node) -> list[object]:
    around = [*filter(is_dequantize, node.all_input_nodes), *filter(is_quantize, node.users)]
    return [neighbour.args[1:] for neighbour in around]


def _reading(dequantize: Node, codes: Node) -> Node:
    return dequantize.graph.node_copy(dequantize, lambda _: codes)


def _give_each_reader_a_dequantize(module: GraphModule) -> None:
    """Copy each dequantize node, so that no two ops read the same one.

    The partitioner leaves a dequantize on the CPU if any of its readers is there, and then all its other readers too.
    """
    for node in [node for node in module.graph.nodes if is_dequantize(node)]:
        for reader in readers(node)[1:]:
            with module.graph.inserting_after(node):
                reader.replace_input_with(node, module.graph.node_copy(node))
