"""Rotating the residual stream of a model that has its norms behind the sums, as BERT does.

There a norm's gain lies on the shortcut, and no rotation commutes with a gain. A small layer on each shortcut takes
the gain in, which cuts the stream into pieces that `rotation` can turn. The rotations mix channels only within
groups, so that layer is a grouped convolution, with a few hundredths of a block's weights. A model with its norms
before the layers needs just one such layer, to turn back what it returns.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.fx import Node

from opquant.algorithms import rotation
from opquant.algorithms.weight_options import SPARE_BITS, with_8_bit_weights
from opquant.core import graph as fx
from opquant.core.errors import require_number
from opquant.core.traits import Trait, has
from opquant.engine.layers import by_weight
from opquant.engine.simulation import Simulation
from opquant.engine.steps import Invalidates, Step, register
from opquant.engine.thresholds import USUAL_BITS
from opquant.engine.workbench import Workbench
from opquant.rewrites.layers import conv_over_rows
from opquant.rewrites.splice import Call, emit

aten = torch.ops.aten

_SMALLEST_GROUP = 8  # channels; a rotation within smaller groups would hardly spread an outlier


class _Cut(NamedTuple):
    """The edge from a norm to a reader into which the norm's gain cannot be folded."""

    norm: Node
    reader: Node

    @property
    def width(self) -> int:
        return fx.value(self.norm).shape[-1]


@register
@dataclass(frozen=True)
class RotateShortcuts(Step):
    """Add a grouped conv on each shortcut behind a norm, and rotate the pieces of the stream between them.

    The added layers take at most `spare_bits` per weight of the model.
    """

    name, invalidates, adds_ops, rough = "rotate_shortcuts", Invalidates.STATISTICS, True, True
    spare_bits: float = SPARE_BITS

    def __post_init__(self) -> None:
        require_number("spare_bits", self.spare_bits, 0, 8)

    def apply(self, bench: Workbench) -> str | None:
        return _rotate_shortcuts(bench, self.spare_bits)


def _rotate_shortcuts(bench: Workbench, spare_bits: float) -> str | None:
    sim = bench.simulation
    weights = by_weight(bench.layers)
    # A weight with several calls would need a copy for each.
    dense = {layer.node for layer, *others in weights if layer.groups == 1 and not others}
    cuts, total = _cuts(sim, dense), sum(calls[0].shape.numel() for calls in weights)
    largest = int(spare_bits * total / USUAL_BITS / max(sum(cut.width for cut in cuts), 1))
    convs = {_insert(bench, cut, size): size for cut in cuts if (size := _group_size(cut.width, largest))}
    if not convs:
        return None
    bench.widen(with_8_bit_weights(sim.state, convs))  # the whole stream passes them
    added = {node.name: size for node, size in convs.items()}
    cut_up, generator = bench.preview(), sim.context.generator("rotations")
    names = {node.name for node in dense} | added.keys()
    foldable = {node: layer for node, layer in cut_up.layers.items() if node.name in names}
    streams = [
        (stream, sizes[0])
        for stream in rotation.streams(cut_up.state.graph, foldable)
        if (sizes := [added[layer.node.name] for layer in stream.layers if layer.node.name in added])
    ]
    if not streams:
        return None
    for stream, size in streams:
        blocks = [rotation.orthogonal(size, generator) for _ in range(stream.width // size)]
        rotation.turn(bench, stream, torch.block_diag(*blocks))
    share = sum(fx.value(fx.arguments(node)["weight"]).numel() for node in convs) / total
    return f"{len(added)} layers added, with {share:.1%} more weights"


def _cuts(sim: Simulation, dense: Collection[Node]) -> list[_Cut]:
    """Return the edges that need an added layer.

    They lie behind the norms at both ends of each shortcut that is added to a layer's result in 8 bits or fewer. Under
    a narrow scheme a sum that the user has widened counts too, since the layer's result may still be narrow.
    """
    plan, selection = sim.plan, sim.state.planner.selection
    narrow = selection.default is not None and (selection.default.activation_bits or math.inf) <= USUAL_BITS
    norms = [
        node
        for node in plan.ops
        if has(node, Trait.NORM) and len(fx.arguments(node)["normalized_shape"]) == 1 and selection.request(node).scheme
    ]
    sums = {end for layer in dense for end in _ends(fx.readers(layer)) if end.target is aten.add.Tensor}
    chained = set()
    for norm in norms:
        for end in sums.intersection(_ends(fx.readers(norm))):
            following, group = list(_ends(fx.readers(end))), plan.groups.get(end)
            if len(following) == 1 and following[0] in norms and group and (narrow or group.format.bits <= USUAL_BITS):
                chained |= {norm, following[0]}
    edges = (_Cut(norm, reader) for norm in norms for reader in fx.readers(norm))
    cuts = [cut for cut in edges if any(end not in dense for end in _ends([cut.reader]))]
    if narrow and not chained:
        # With the norms before the layers, only the last one stands in the way, if no layer reads it.
        streams = rotation.streams(sim.state.graph, {node: sim.layers[node] for node in dense}, set(cuts))
        chained = {norm for stream in streams if len(stream.writers) > 1 for norm in stream.norms}
    return [cut for cut in cuts if cut.norm in chained]


def _ends(readers: list[Node], axis: int = -1) -> Iterator[Node]:
    """Yield the ops that compute with a tensor: its `readers`, looking through those that only move it."""
    for node in readers:
        moved = rotation.moved_axis(node, axis)
        yield from [node] if moved is None else _ends(fx.readers(node), moved)


def _group_size(width: int, largest: int) -> int | None:
    """Return the largest divisor of `width` from `_SMALLEST_GROUP` to `largest`, or `None` if there is none."""
    return next((size for size in range(min(largest, width), _SMALLEST_GROUP - 1, -1) if not width % size), None)


def _insert(bench: Workbench, cut: _Cut, size: int) -> Node:
    """Put an identity conv with groups of `size` channels on the edge, and return that conv."""
    groups, norm, reader = cut.width // size, bench.draft(cut.norm), bench.draft(cut.reader)
    kernel = torch.eye(size, device=fx.value(norm).device).repeat(groups, 1)[..., None, None]
    call = Call(conv_over_rows, norm, kernel, kernel.new_zeros(cut.width), groups)
    with norm.graph.inserting_before(norm.next):
        results = emit(fx.owner(norm), call, norm)
    assert results is not None
    reader.replace_input_with(norm, node := results[0])
    while node.target is not aten.conv2d.default:
        node = node.args[0]
    return node
