"""Edits of a converted decoder after which each call reads fewer constants."""

import torch
from torch.fx import GraphModule, Node

from opquant.backend import (
    add_constant,
    arguments,
    holds_constant,
    is_dequantize,
    is_off_chip,
    is_quantize,
    read_encoding,
    readers,
    replace,
    round_trip,
    stored,
    value,
)
from opquant.targets.htp.rules import MOVES
from opquant.targets.htp.table import UINT16

aten = torch.ops.aten

_MIDDLE = 2**15


def halve_rotary_tables(module: GraphModule) -> None:
    """Store only one half of each table whose rows repeat themselves, as a rope's do, and repeat the looked-up rows."""
    graph = module.graph
    for lookup in graph.find_nodes(op="call_function", target=aten.index_select.default):
        table, axis, _ = lookup.args
        if axis or not (is_dequantize(table) and holds_constant(table)) or is_off_chip(lookup) or len(table.users) > 1:
            continue
        codes, encoding = stored(table.all_input_nodes[0]), read_encoding(table)
        if codes.dim() != 2 or codes.shape[1] < 2 or encoding.scale.dim() or not torch.equal(*codes.chunk(2, 1)):
            continue
        half = codes.chunk(2, 1)[0]
        with graph.inserting_before(table):
            # HTP misreads the last row of some narrow tables, so that is a spare one.
            table.update_arg(0, add_constant(module, f"{lookup.name}_half", torch.cat([half, half[:1]])))
        with graph.inserting_before(lookup):
            rows = round_trip(module, graph.node_copy(lookup), encoding)
            whole = graph.call_function(aten.cat.default, ([rows, rows], 1))
        whole.meta["val"] = value(lookup)
        replace(lookup, whole)


def centre_norms(module: GraphModule) -> None:
    """Give the 16-bit results of RMS norms one zero point, where only layers without a bias read them.

    The compiler makes a constant of some kilobytes from a norm's zero point, and shares equal constants. The range only
    grows, by less than one bit of the 16.
    """
    for norm in module.graph.find_nodes(op="call_function", target=aten.rms_norm.default):
        rounding = _rounding_up_to_layers(norm)
        if len(encodings := set(map(read_encoding, rounding or ()))) != 1 or is_off_chip(norm):
            continue
        if (encoding := encodings.pop()).format == UINT16:
            low, high = encoding.bounds
            for node in rounding or ():
                node.args = (node.args[0], max(-low, high) / (_MIDDLE - 1), _MIDDLE, *node.args[3:])


def _rounding_up_to_layers(node: Node) -> list[Node] | None:
    """Return the q and dq nodes between `node` and the layers that read it, or `None` if anything else does.

    A layer with a bias counts as something else, since the bias's scale follows from the input's.
    """
    found: list[Node] = []
    for reader in readers(node):
        if reader.target in (aten.linear.default, aten.conv2d.default) and arguments(reader)["bias"] is None:
            continue
        rounds = is_quantize(reader) or is_dequantize(reader)
        if not (rounds or reader.target in MOVES) or (later := _rounding_up_to_layers(reader)) is None:
            return None
        found += [reader, *later] if rounds else later
    return found
