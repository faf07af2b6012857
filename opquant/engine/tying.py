"""Keeping a language model's table and head on one stored tensor, on a target that `ties_tables`.

A rotation or a scaling changes the two in different ways, but both stay linear functions of the same rows. So after
such an edit the lookup reads the head's weight, and a small map turns that row into the one which the table had. The
map stands after the lookup and not before the head, since an error there costs far less than an error in the logits.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.fx import Graph, Node

from opquant.core import graph as fx
from opquant.core.formats import Format
from opquant.core.scales import weight_encoding
from opquant.core.traits import Trait, has
from opquant.planning.plan import Plan
from opquant.rewrites.splice import Call, emit

aten = torch.ops.aten

_ROWS_PER_COLUMN = 4  # the map is exact, so a few rows more than it has columns determine it
_TOLERANCE = 0.01  # of the table's norm: above the error of 16-bit storage, and about that of 8 bits


def tied(plan: Plan) -> Iterator[tuple[Node, Node]]:
    """Yield each lookup whose table is quantized as one tensor with a layer's weight, and that layer."""
    for lookup in (node for node in plan.ops if node.target is aten.embedding.default):
        table = lookup.all_input_nodes[0]
        heads = (reader for reader in table.users if has(reader, Trait.LINEAR) and (table, reader) in plan.points)
        for head in heads:
            if plan.points[table, head] == plan.points.get((table, lookup)):
                yield lookup, head
                break


def retie(before: Plan, graph: Graph) -> None:
    """Make each tied lookup read its head's weight again. `graph` is an edited copy of that of `before`.

    A lookup stays apart if no linear map gives its rows, or if the map would be as large as the table.
    """
    twins = {node.name: node for node in graph.nodes}
    for old_lookup, old_head in tied(before):
        if old_lookup.name not in twins or old_head.name not in twins:
            continue
        lookup, format = twins[old_lookup.name], before.points[old_lookup.all_input_nodes[0], old_lookup].format
        table, weight = lookup.all_input_nodes[0], fx.arguments(twins[old_head.name])["weight"]
        assert isinstance(format, Format)
        if table is not weight and (mapping := _mapping(table, weight, format)) is not None:
            if weight > lookup:
                lookup.prepend(weight)
            lookup.replace_input_with(table, weight)
            _append(lookup, mapping)


def _mapping(table: Node, weight: Node, format: Format) -> Tensor | None:
    """Return the factor for each column, or else the matrix, that turns a row of `weight` into that of `table`."""
    count, width = fx.value(table).shape
    if fx.value(weight).shape != (count, width):
        return None
    every = slice(None, None, max(count // (_ROWS_PER_COLUMN * width), 1))
    wanted, rows = (fx.stored(node, every, torch.device("cpu")).detach().double() for node in (table, weight))
    most = _TOLERANCE * wanted.norm()
    factors = ((rows * wanted).sum(0) / rows.square().sum(0)).nan_to_num(1)
    if (rows * factors - wanted).norm() <= most:
        return factors.float()
    if count < 2 * width:
        return None
    # A Wiener filter: a direction that the head has almost removed, as behind a gain near 0, holds only rounding noise.
    encoding = weight_encoding(format, rows)
    noise = (encoding.dequantize(encoding.quantize(rows)) - rows).square().sum() / width
    gram, cross, identity = rows.T @ rows, rows.T @ wanted, torch.eye(width, dtype=torch.float64)
    exact, filtered = (torch.linalg.solve(gram + (noise * share + 1e-30) * identity, cross) for share in (1e-6, 1))
    return filtered.float() if (rows @ exact - wanted).norm() <= most else None


def _append(lookup: Node, mapping: Tensor) -> None:
    """Apply the factors or the matrix to the lookup's result, unless that would change nothing."""
    if mapping.dim() == 1 and torch.allclose(mapping, torch.ones(()), atol=1e-3):
        return
    users, mapping = list(lookup.users), mapping.to(fx.value(lookup).device)
    call = (
        Call(aten.mul.Tensor, lookup, mapping) if mapping.dim() == 1 else Call(aten.linear.default, lookup, mapping.T)
    )
    with lookup.graph.inserting_before(lookup.next):
        results = emit(fx.owner(lookup), call, lookup)
    assert results is not None
    for user in users:
        user.replace_input_with(lookup, results[0])
