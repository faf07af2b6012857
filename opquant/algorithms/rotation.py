"""QuaRot: a rotation of a residual stream spreads its outliers over all channels, and folds into the weights.

A norm commutes with a rotation once its gain has moved into the layers that read it. A layer norm also needs the
rotation to keep each vector's mean.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from opquant.core import constants
from opquant.core import graph as fx
from opquant.core.traits import Trait, has
from opquant.engine.layers import Layer
from opquant.engine.sharing import Changes, in_step
from opquant.engine.simulation import Simulation
from opquant.engine.steps import Invalidates, Step, register
from opquant.engine.thresholds import LOW_BITS
from opquant.engine.workbench import Workbench
from opquant.planning.plan import Edge
from opquant.planning.points import Dynamic
from opquant.planning.ties import DisjointSets

aten = torch.ops.aten

# Plain rounding of 4-bit weights hides what a rotation gains after GPTQ. So a large model keeps one that multiplies its
# loss by up to the first factor, or by the second with scales per token: there, one that costs DistilGPT2 4 dB at first
# gains it 6 dB in the end.
_HIDDEN_GAINS = (2.0, 8.0)


@dataclass
class Residual:
    """A residual stream: the layers and constants that write it, and the norms and layers that read it."""

    width: int
    writers: list[Layer] = field(default_factory=list)
    constants: list[tuple[Node, Node, int]] = field(default_factory=list)  # the reader, the constant, its axis
    norms: list[Node] = field(default_factory=list)
    readers: list[tuple[Layer, Node | None]] = field(default_factory=list)  # each with the norm before it

    @property
    def layers(self) -> list[Layer]:
        return self.writers + [layer for layer, _ in self.readers]


@register
@dataclass(frozen=True)
class QuaRot(Step):
    """Rotate each residual stream by a random orthogonal matrix, which is folded into the weights."""

    name, invalidates, rough = "quarot", Invalidates.STATISTICS, True

    def is_gain(self, sim: Simulation, before: float, after: float) -> bool:
        narrow = [layer for layer in sim.layers.values() if layer.weight_point.format.bits <= LOW_BITS]
        is_dynamic = any(isinstance(sim.plan.points.get((layer.input, layer.node)), Dynamic) for layer in narrow)
        is_hidden = is_dynamic or (narrow and sim.context.policy.is_large)
        return super().is_gain(sim, before * (_HIDDEN_GAINS[is_dynamic] if is_hidden else 1), after)

    def apply(self, bench: Workbench) -> str | None:
        sim = bench.simulation
        residuals = streams(sim.state.graph, {node: layer for node, layer in bench.layers.items() if layer.groups == 1})
        residuals = [
            stream
            for stream in residuals
            if not any(sim.state.target.keeps_constants(op) for op, *_ in stream.constants)
        ]
        generator = sim.context.generator("rotations")
        groups = [[residuals[index] for index in group] for group in in_step(sim.plan, list(map(_changes, residuals)))]
        for group in sim.context.progress.track(groups, share=0.3 if groups else 0):
            rotation = orthogonal(group[0].width, generator)
            for stream in group:
                turn(bench, stream, rotation)
        widths = [str(stream.width) for group in groups for stream in group]
        return f"streams of width {', '.join(widths)}" if widths else None


def _changes(stream: Residual) -> Changes:
    """Describe what rotating the stream does to each constant. A reader's weight also takes in its norm's gain."""
    changes: dict[Edge, list[Hashable]] = defaultdict(list)
    for layer, norm in stream.readers:
        gain = None if norm is None else tuple(fx.stored(fx.arguments(norm)["weight"]).tolist())
        changes[layer.weight, layer.node].append(("inputs", layer.is_transposed, gain))
    for layer in stream.writers:
        changes[layer.weight, layer.node].append(("outputs", layer.is_transposed))
    for reader, constant, axis in stream.constants:
        changes[constant, reader].append(("axis", axis))
    return {edge: tuple(described) for edge, described in changes.items()}


def streams(graph: GraphModule, foldable: Mapping[Node, Layer], exits: Container[Edge] = ()) -> list[Residual]:
    """Return the residual streams that only norms and the `foldable` layers read, apart from the edges in `exits`."""
    return _Finder(graph, foldable, exits).streams()


def spreading(width: int, generator: torch.Generator) -> Tensor:
    """Return a random rotation whose entries are all small.

    It is Hartley's transform with random signs, which unlike Hadamard's exists for any width.
    """
    angles = torch.outer(*[torch.arange(width, dtype=torch.float64)] * 2) * (2 * math.pi / width)
    signs = torch.randint(2, (width, 1), generator=generator) * 2 - 1
    return signs * (angles.cos() + angles.sin()) / math.sqrt(width)


def orthogonal(width: int, generator: torch.Generator) -> Tensor:
    """Return a random rotation like `spreading`'s that leaves a constant vector unchanged."""
    hartley = spreading(width, generator)
    mirror = torch.nn.functional.normalize(hartley.sum(0) - 1, dim=0)
    return hartley - 2 * torch.outer(hartley @ mirror, mirror)


class _Finder:
    """A search that groups the tensors of each stream. `_axes` says where their channels lie, counted from the end."""

    def __init__(self, graph: GraphModule, foldable: Mapping[Node, Layer], exits: Container[Edge]) -> None:
        self._layers = foldable
        self._sets = DisjointSets(graph.graph.nodes)
        self._axes: dict[Node, int] = {}
        self._behind: dict[Node, Node] = {}  # the norm whose gain a tensor holds
        self._spoiled: list[Node] = []
        for node in graph.graph.nodes:
            members = [tensor for tensor in node.all_input_nodes if tensor in self._axes and node in fx.readers(tensor)]
            members = [tensor for tensor in members if (tensor, node) not in exits]
            if members and not self._takes(node, members):
                self._spoiled += members
            if node in self._layers:
                self._axes[node] = _from_end(node, self._layers[node].channel_axis)
            elif node.target in (aten.embedding.default, aten.expand.default) and _is_table(node):
                self._axes[node] = -1

    def streams(self) -> list[Residual]:
        by_root: dict[object, Residual] = {}
        for tensor, axis in self._axes.items():
            stream = by_root.setdefault(self._sets.find(tensor), Residual(fx.value(tensor).shape[axis]))
            if tensor in self._layers:
                stream.writers.append(self._layers[tensor])
            elif has(tensor, Trait.NORM):
                stream.norms.append(tensor)
            elif tensor.target is not aten.mul.Tensor:
                stream.constants += [
                    (tensor, operand, axis) for operand in tensor.all_input_nodes if _is_float_constant(operand)
                ]
            stream.readers += [
                (self._layers[user], self._behind.get(tensor)) for user in tensor.users if user in self._layers
            ]
        spoiled = set(map(self._sets.find, self._spoiled))
        return [stream for root, stream in by_root.items() if root not in spoiled and stream.norms and stream.readers]

    def _takes(self, node: Node, members: list[Node]) -> bool:
        """Tell whether a rotation of the operands in `members` can pass through `node` or fold into it.

        If it passes through, add the node to their stream.
        """
        first = members[0]
        axis, norm = self._axes[first], self._behind.get(first)
        if layer := self._layers.get(node):
            return axis == _from_end(first, layer.channel_axis)
        if node.target in (aten.add.Tensor, aten.sub.Tensor, aten.cat.default):
            moved = axis if self._joins(node, members, axis) else None
        elif has(node, Trait.NORM):
            constant = all(operand is first or fx.is_constant(operand) for operand in node.all_input_nodes)
            gain = fx.arguments(node)["weight"]
            is_plain = constant and gain and fx.value(gain).dim() == 1 and fx.stored(gain).all()
            moved = axis if is_plain and axis == -1 and norm is None else None
            norm = node
        elif node.target is aten.mul.Tensor:
            moved = axis if norm is None and any(fx.scalar(operand) is not None for operand in node.args) else None
        else:
            moved = moved_axis(node, axis) if members == [node.args[0]] else None
        if moved is None:
            return False
        self._axes[node] = moved
        self._sets.unite(node, *members)
        if norm is not None:
            self._behind[node] = norm
        return True

    def _joins(self, node: Node, members: list[Node], axis: int) -> bool:
        """Tell whether a sum or concatenation joins only stream tensors and constants, and keeps their channels."""
        named = fx.arguments(node)
        parts = named.get("tensors", node.args[:2])
        return (
            ("tensors" not in named or _from_end(node, named["dim"]) != axis)
            and all(self._axes[member] == axis and member not in self._behind for member in members)
            and all(part in members or _is_float_constant(part) for part in parts)
            and all(fx.value(part).shape[axis:][:1] == fx.value(node).shape[axis:][:1] for part in parts)
            and all(fx.value(part).dim() >= -axis for part in parts)
        )


def _is_float_constant(operand: object) -> bool:
    return fx.is_constant(operand) and fx.is_float(operand)


def _is_table(node: Node) -> bool:
    return _is_float_constant(node.args[0]) and fx.value(node.args[0]).shape[-1:] == fx.value(node).shape[-1:]


def _from_end(tensor: Node, axis: int) -> int:
    return axis % fx.value(tensor).dim() - fx.value(tensor).dim()


def moved_axis(node: Node, axis: int) -> int | None:
    """Return the channel axis after an op that treats each position's vector as a whole, or `None` for other ops."""
    source = node.all_input_nodes[0]
    if has(node, Trait.RESHAPE):
        before, after = (tuple(map(str, fx.value(tensor).shape)) for tensor in (source, node))
        if before[axis:] == after[axis:]:
            return axis
        leading = len(before) + axis + 1  # as when a conv's map is flattened into tokens
        return leading - 1 - len(after) if before[:leading] == after[:leading] else None
    if node.target is aten.permute.default:
        return _from_end(node, [_from_end(source, dim) for dim in fx.arguments(node)["dims"]].index(axis))
    if node.target is aten.transpose.int:
        first, second = (_from_end(source, fx.arguments(node)[name]) for name in ("dim0", "dim1"))
        return {first: second, second: first}.get(axis, axis)
    if node.target in (aten.slice.Tensor, aten.select.int, aten.index_select.default, aten.mean.dim):
        dims = fx.arguments(node)["dim"]
        along = [_from_end(source, dim) for dim in (dims if isinstance(dims, list) else [dims or 0])]
        dropped = fx.value(node).dim() < fx.value(source).dim()
        return None if axis in along or not along else axis + dropped * sum(dim > axis for dim in along)
    return None


def turn(bench: Workbench, stream: Residual, rotation: Tensor) -> None:
    """Fold `rotation` into the stream's weights, biases, norms and constants.

    The rotation must not mix channels that one of the layers has in different groups.
    """

    device = bench.simulation.context.device
    rotation = rotation.to(device, torch.float32)

    def turned(values: Tensor, axis: int) -> Tensor:
        return (values.movedim(axis, -1) @ rotation).movedim(-1, axis)

    def turned_groups(matrices: Tensor, axis: int) -> Tensor:
        joined = torch.cat(tuple(matrices), axis - 1)
        return torch.stack(turned(joined, axis - 1).chunk(len(matrices), axis - 1))

    def current(node: Node, name: str) -> Tensor:
        return fx.stored(fx.arguments(bench.draft(node))[name], device=device).detach()

    def mapped(constant: Node, function: Callable[[Tensor], Tensor], is_by_row: bool) -> Tensor:
        if is_by_row:
            return constants.by_rows(constant, function, device)
        return function(fx.stored(constant, device=device).detach())

    # A norm's shift moves into its readers' biases, unless one has none or may pad.
    shifted = {norm for norm in stream.norms if fx.arguments(norm).get("bias") is not None}
    stays = {norm for layer, norm in stream.readers if layer.bias is None or not layer.is_pointwise}
    for layer, norm in stream.readers:
        if norm in shifted - stays:
            matrices = layer.by_input(current(layer.node, "weight"))[..., 0]
            shift = (matrices @ current(norm, "bias").view(layer.groups, -1, 1)).flatten()
            bench.replace_constant(layer.node, "bias", current(layer.node, "bias") + shift)
        gain = 1 if norm is None else current(norm, "weight").view(layer.groups, 1, -1, 1)

        def reading(weight: Tensor, layer: Layer = layer, gain: Tensor | int = gain) -> Tensor:
            return layer.from_matrices(turned_groups(layer.by_input(weight) * gain, 2).flatten(2))

        weight, is_by_row = (
            fx.arguments(bench.draft(layer.node))["weight"],
            layer.groups == 1 and not layer.is_transposed,
        )
        bench.replace_constant(layer.node, "weight", mapped(weight, reading, is_by_row))
    for layer in stream.writers:
        matrices = turned_groups(layer.matrices(current(layer.node, "weight")), 1)
        bench.replace_constant(layer.node, "weight", layer.from_matrices(matrices))
        if layer.bias is not None:
            bench.replace_constant(layer.node, "bias", turned(current(layer.node, "bias"), 0))
    for norm in stream.norms:
        gain = current(norm, "weight")
        if norm in shifted:
            bench.replace_constant(norm, "bias", turned(current(norm, "bias") / gain, 0) * (norm in stays))
        bench.replace_constant(norm, "weight", torch.ones_like(gain))
    for reader, constant, axis in stream.constants:
        is_by_row = fx.value(constant).dim() > -axis
        bench.replace_constant(reader, constant, mapped(constant, functools.partial(turned, axis=axis), is_by_row))
