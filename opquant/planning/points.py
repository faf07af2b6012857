"""Building the blueprint of a solution: a named point for each place that is quantized.

A result has its node's name, a written buffer its path, and a requantized operand is "tensor->reader". A constant is
named after its reader, as in "fc.weight", so that the name outlasts any algorithm that replaces its values.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import torch
from torch.fx import Graph, Node

from opquant.calibration.blueprint import Activation, Bias, Blueprint, Dynamic, Floating, Point, Tie, Weight
from opquant.calibration.methods import Adjusted, Method
from opquant.core import graph as fx
from opquant.core.demand import OUTPUT, PlannedOp, Role
from opquant.core.errors import QuantizationError
from opquant.core.formats import Encoding, Float, Format
from opquant.core.provenance import module_path, result_name
from opquant.core.traits import Trait, has
from opquant.planning import masks
from opquant.planning.fills import Fills
from opquant.planning.plan import Group, Plan, Slot, Solution, tensor_of
from opquant.planning.saturation import what_matters
from opquant.planning.target import Target

_AS_FINE_AS_FLOAT = Format(32, signed=True, symmetric=True, stays_float=True)


def edge_name(tensor: Node, reader: Node) -> str:
    """Return the name of the point at which `reader` reads `tensor`."""
    return f"{result_name(tensor)}->{reader.name}"


def planned(
    graph: Graph, solution: Solution, target: Target, method_of: Callable[[Node], Method], given: Mapping[str, Encoding]
) -> Plan:
    """Return the plan that adds a blueprint to `solution`.

    `given` holds encodings that are fixed elsewhere, each by the name of any point of its tie.
    """
    builder, fills = _Builder(solution), Fills(graph)
    names = builder.add_activations(target)
    for op in solution.ops.values():
        builder.add_operands(op, target)
    if target.float_type != torch.float32:
        builder.add_floats(Float(target.float_type), fills)
    paths, softmaxes = masks.paths(graph, solution, names)

    def tie(group: Group) -> Tie:
        method, points = method_of(_owning_op(group, solution)), [builder.points[slot] for slot in group.slots]
        adjusted = method if isinstance(method, Adjusted) else Adjusted(method)
        fixed = _given(group, [point.name for point in points], given) or group.fixed
        mask = None if fixed else paths.get(group)
        return Tie(
            names[group],
            group.format,
            adjusted,
            tuple(point.name for slot, point in zip(group.slots, points, strict=True) if slot in group.sources),
            fixed,
            max(group.min_scale, adjusted.min_scale),
            group.exact,
            any(has(slot[1], Trait.PERIODIC) for slot in group.slots if not isinstance(slot, Node)),
            tuple((names[other], factor) for other, factor in group.floors),
            names[group.steps_of] if group.steps_of else None,
            mask,
            None if mask else fills.of(group, solution.groups, names),
            fills.product_of(group, solution.groups, names),
            _bounds(group),
            what_matters(group),
        )

    ties = {name: tie(group) for group, name in names.items()}
    blueprint = Blueprint({point.name: point for point in builder.points.values()}, ties, softmaxes)
    return Plan(**vars(solution), blueprint=blueprint, points=builder.points, finish=target.finish)


def _bounds(group: Group) -> tuple[float, float]:
    """Return the bounds of the clamps that produce the group's values. They are infinite for any other source.

    A written buffer is left out: it adds no values but its first, which calibration sees.
    """
    sources = (source for source in group.sources if tensor_of(source).op != "get_attr")
    made = [bounds for source in sources for bounds in _bounds_of_own_values(source)]
    return min((low for low, _ in made), default=-math.inf), max((high for _, high in made), default=math.inf)


def _bounds_of_own_values(source: Slot) -> list[tuple[float, float]]:
    """Return the bounds of the values that `source` adds to its group. An op that joins operands adds only its fill."""
    if isinstance(source, Node) and source.target is torch.ops.aten.constant_pad_nd.default:
        fill = fx.arguments(source)["value"]
        return [(fill, fill) if isinstance(fill, int | float) else (-math.inf, math.inf)]
    is_put = isinstance(source, Node) and source.target is torch.ops.aten.index_put.default
    return [] if is_put and not fx.arguments(source)["accumulate"] else [fx.clamp_bounds(tensor_of(source))]  # type: ignore[arg-type]


def _given(group: Group, names: list[str], given: Mapping[str, Encoding]) -> Encoding | None:
    """Return the encoding that `given` sets for any of the group's points, and refuse those that conflict."""
    encodings = {name: given[name] for name in names if name in given}
    for name, encoding in encodings.items():
        if encoding.format != group.format:
            raise QuantizationError(
                f"encodings= gives {name!r} the format {encoding.format}, and here it has {group.format}. "
                "Quantize both graphs with the same scheme for it."
            )
        if encoding != (group.fixed or next(iter(encodings.values()))):
            raise QuantizationError(
                f"encodings= cannot set {name!r}: the backend fixes its encoding, or ties it to another that is given. "
                "Leave it out."
            )
    return next(iter(encodings.values()), None)


def _owning_op(group: Group, solution: Solution) -> Node:
    """Return the op whose settings hold for a group: a producer if there is one, or else a reader."""
    producers = [slot for slot in group.slots if isinstance(slot, Node) and slot in solution.ops]
    users = (reader for slot in group.slots for reader in (fx.readers(slot) if isinstance(slot, Node) else slot[1:]))
    return min(producers or users, key=str, default=tensor_of(group.slots[0]))


class _Builder:
    def __init__(self, solution: Solution) -> None:
        self._solution = solution
        self._taken: set[str] = set()
        self._weights: dict[tuple[Node, str, Format], list[Slot]] = {}
        self.points: dict[Slot, Point] = {}

    def add_activations(self, target: Target) -> dict[Group, str]:
        """Add the points of all activations, and return the name of each tie, which is that of its first point."""
        groups, names = self._solution.groups, dict[Group, str]()
        for slot in sorted(groups, key=lambda slot: not isinstance(slot, Node)):
            group, tensor = groups[slot], tensor_of(slot)
            if not isinstance(slot, Node) and groups.get(tensor) is group:
                self.points[slot] = self.points[tensor]
                continue
            place = self._place(slot)
            readers = fx.readers(tensor) if isinstance(slot, Node) else [slot[1]]
            self.points[slot] = Activation(
                *place,
                group.format,
                self._role(slot),
                names.setdefault(group, place[0]),
                is_source=slot in group.sources,
                is_constant=fx.is_constant(tensor),
                is_input=tensor.op == "placeholder",
                needs_cast=not isinstance(slot, Node) and not target.keeps_requantizing(*slot),
                needs_spare_row=fx.is_constant(tensor) and target.needs_spare_row(readers[0], group.format.bits),
                softmaxes=tuple(
                    reader.name
                    for reader in readers
                    if has(reader, Trait.SOFTMAX) and groups.get((tensor, reader)) is group
                ),
            )
        return names

    def add_operands(self, op: PlannedOp, target: Target) -> None:
        """Add the points of an op's dynamic operands, weights and biases."""
        for operand in op.demand.inputs:
            edge, format = (operand.node, op.node), op.formats[operand.port]
            if format is not None and format.dynamic:
                self.points[edge] = Dynamic(*self._place(edge), format)
            elif format is not None and operand.role is not Role.BIAS and not op.demand.is_activation(operand):
                is_tied = format.bits in target.tied_bits and (operand.role is Role.TABLE or has(op.node, Trait.LINEAR))
                calls = self._weights.setdefault((operand.node, "" if is_tied else op.backend_op, format), [])
                self.points[edge] = self.points[calls[0]] if calls else Weight(*self._place(edge), format, operand.role)
                calls.append(edge)
                if not target.takes_only_codes:
                    self._add_bias(op, calls)

    def add_floats(self, format: Float, fills: Fills) -> None:
        """Add a point for each tensor that a planned op reads or writes in the backend's own floating point."""
        for tensor in (node for op in self._solution.ops.values() for node in _in_float(op)):
            if tensor not in self.points and not fx.is_constant(tensor) and not fx.is_annotated(tensor):
                self.points[tensor] = Floating(*self._place(tensor), format, fills.may_hold(tensor))

    def _add_bias(self, op: PlannedOp, calls: list[Slot]) -> None:
        data, bias = op.demand.with_role(Role.ACTIVATION), op.demand.with_role(Role.BIAS)
        if bias is None or not fx.is_constant(bias.node):
            return
        edge, format, weight = (bias.node, op.node), op.formats[bias.port], self.points[calls[0]]
        source = self.points.get((data.node, op.node)) if data else None
        assert isinstance(weight, Weight)
        if format is not None and format.own_scale:
            self.points[edge] = Bias(*self._place(edge), format)
            return
        if format is None or not isinstance(source, Activation):
            self.points[edge] = Bias(*self._place(edge), _AS_FINE_AS_FLOAT)
            return
        self.points[edge] = point = Bias(*self._place(edge), format, source.name, weight.name)
        self.points |= dict.fromkeys(calls, replace(weight, biases=(*weight.biases, point.name)))

    def _role(self, slot: Slot) -> Role:
        tensor = tensor_of(slot)
        if tensor.op == "get_attr" and not fx.is_constant(tensor):
            return Role.CACHE
        operands = () if isinstance(slot, Node) else self._solution.ops[slot[1]].demand.inputs
        return next((operand.role for operand in operands if operand.node is tensor), Role.ACTIVATION)

    def _place(self, slot: Slot) -> tuple[str, str, str]:
        """Reserve a name for a new point at `slot`, and return it with the point's node and module."""
        tensor = tensor_of(slot)
        if isinstance(slot, Node):
            name = str(slot.target) if slot.op == "get_attr" else result_name(slot)
        elif fx.is_constant(tensor):
            operand = next(
                candidate for candidate in self._solution.ops[slot[1]].demand.inputs if candidate.node is tensor
            )
            port = "weight" if operand.role is Role.TABLE else "constant" if operand.port == "input" else operand.port
            in_module = f"{module_path(slot[1])}.{port}".lstrip(".")
            is_its_own = port != "constant" and in_module not in self._taken
            name = in_module if is_its_own else f"{slot[1].name}.{port}"
        else:
            name = edge_name(*slot)
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        owning_op = tensor if tensor.op == "call_function" or isinstance(slot, Node) else slot[1]
        return name, tensor.name, module_path(owning_op)


def _in_float(op: PlannedOp) -> Iterator[Node]:
    yield from (operand.node for operand in op.demand.inputs if op.formats[operand.port] is None)
    yield from op.demand.outputs if op.demand.outputs and op.formats[OUTPUT] is None else ()
