"""Measuring each op's own error, and what the op adds to the outputs' error."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.fx import Node

from opquant.analysis.metrics import powers, to_decibels
from opquant.calibration.masks import MASK_THRESHOLD
from opquant.core.graph import readers
from opquant.core.provenance import module_path
from opquant.core.qdq import is_dequantize, is_quantize, read_encoding
from opquant.core.traits import Trait, has
from opquant.diagnosis.channels import Channels
from opquant.diagnosis.result import Layer
from opquant.diagnosis.twin import Twin, Unrounded, is_float, is_op, source_of
from opquant.engine.executor import Values, evaluate
from opquant.engine.objective import Objective
from opquant.engine.samples import Sample
from opquant.judging.attribution import rounding_costs
from opquant.planning.plan import Slot


def _pair() -> Tensor:
    return torch.zeros(2, dtype=torch.float64)


@dataclass(eq=False)
class Unit:
    """An op with the clamp after it, if any, and the points whose rounding is attributed to it.

    Those points are its constants, the inputs that no op has rounded for it, and its result. Each of the `sums` holds a
    signal power and a noise power. The two costs are what the weights and the activations add to the outputs' error.
    """

    ops: list[Node]
    weights: list[Node]
    inputs: list[Node]
    results: list[Node]
    sums: dict[str, Tensor] = field(
        default_factory=lambda: {k: _pair() for k in ("own", "total", "weights", "activations")}
    )
    weight_cost: float = 0.0
    activation_cost: float = 0.0
    clipped: Tensor = field(default_factory=_pair)  # the number of clipped values, and of all values
    channels: Channels = field(default_factory=Channels)  # of the result

    @property
    def activations(self) -> list[Node]:
        return [*self.inputs, *self.results]

    @property
    def cost(self) -> float:
        return self.weight_cost + self.activation_cost


def ranked(twin: Twin, objective: Objective) -> list[tuple[Unit, Layer]]:
    """Measure each op that causes rounding on the objective's samples, and return them, the costliest first."""
    units = _units(twin)
    for sample in objective.samples:
        exact = twin.run(sample, twin.points)
        _add_errors(twin, units, exact, twin.run(sample))
        _add_costs(twin, units, exact, sample, objective)
    total = sum(unit.cost for unit in units) or 1.0
    return [(unit, _layer(unit, total)) for unit in sorted(units, key=lambda unit: -unit.cost)]


def _layer(unit: Unit, total_cost: float) -> Layer:
    own, weights, activations, accumulated = (
        to_decibels(unit.sums[name]) for name in ("own", "weights", "activations", "total")
    )
    node, clipped, share = unit.ops[0], float(unit.clipped[0] / unit.clipped[1].clamp_min(1)), unit.cost / total_cost
    return Layer(
        node.name, module_path(node), own, weights, activations, accumulated, clipped, share, unit.channels.lost
    )


def _units(twin: Twin) -> list[Unit]:
    """Return a unit for each op that causes rounding, in the graph's order."""
    all_units, taken = [], set()
    for node in filter(is_op, twin.module.graph.nodes):
        if node in taken:
            continue
        after = [reader for point in rounded_as(node) or [node] for reader in readers(point)]
        ops = [node, after[0]] if len(after) == 1 and has(after[0], Trait.CLAMP) and is_op(after[0]) else [node]
        taken.update(ops)
        points = [operand for operand in node.all_input_nodes if operand in twin.points]
        weights = [point for point in points if point in twin.constants]
        inputs = [
            p
            for p in points
            if p not in weights
            and (read_encoding(p).format.dynamic or not is_op(source_of(p)) or not _rounds_own(source_of(p)))
        ]
        results = [point for op in ops for point in rounded_as(op) if _rounds_own(op)]
        passes_on = (
            len(points) == 1 and not inputs and all(read_encoding(p).matches(read_encoding(points[0])) for p in results)
        )
        if weights or ((inputs or results) and not passes_on):
            all_units.append(Unit(ops, weights, inputs, results))
    return all_units


def rounded_as(node: Node) -> list[Node]:
    """Return the points that round the node's result under a static encoding."""
    quantizers = [user for user in node.users if is_quantize(user) and not read_encoding(user).format.dynamic]
    return [point for user in quantizers for point in user.users]


def _rounds_own(op: Node) -> bool:
    """Tell whether `op` is quantized, so that the rounding of its result is attributed to it and not to its readers."""
    operands = op.all_input_nodes[0].all_input_nodes if has(op, Trait.CLAMP) and is_op(op.all_input_nodes[0]) else []
    return any(map(is_dequantize, (*op.all_input_nodes, *operands)))


def _add_errors(twin: Twin, units: Sequence[Unit], exact: Values, rounded: Values) -> None:
    """Add one sample's errors, clipped values and channel extremes to each unit, from that sample's two runs."""
    for unit in units:
        last = unit.ops[-1]
        wanted = exact[last]
        # Clipping a mask is no error.
        counts = wanted.abs() < MASK_THRESHOLD if wanted.min() <= -MASK_THRESHOLD else None

        tried = {
            "weights": _alone(twin, unit, exact, unit.weights),
            "activations": _alone(twin, unit, exact, unit.activations),
            "own": _alone(twin, unit, exact, [*unit.weights, *unit.activations]),
            "total": rounded[next(iter(rounded_as(last)), last)],
        }
        for name, values in tried.items():
            if values.shape == wanted.shape:
                pair = (wanted, values) if counts is None else (wanted.where(counts, 0), values.where(counts, 0))
                unit.sums[name] += powers(*pair)
        for point in [*unit.inputs, *rounded_as(last)[:1]]:
            encoding, values = read_encoding(point), exact[source_of(point)]
            if not encoding.format.dynamic and not encoding.scale.dim():
                low, high = (
                    bound + side * float(encoding.scale) for bound, side in zip(encoding.bounds, (-1, 1), strict=True)
                )
                beyond = ((values < low) & (values > -MASK_THRESHOLD)) | (values > high)
                if point not in unit.inputs and values.dim() > 1 and values.numel():
                    is_map = values.dim() > 3 or has(unit.ops[0], Trait.CONV | Trait.TRANSPOSED_CONV)
                    unit.channels.add(values, 1 if is_map else -1, float(encoding.scale))
                unit.clipped += torch.tensor([int(beyond.sum()), values.numel()])


def _add_costs(twin: Twin, units: Sequence[Unit], exact: Values, sample: Sample, objective: Objective) -> None:
    """Add to each unit what its rounding adds to the outputs' error on one sample.

    That is estimated from gradients. If the graph does not pass them, it takes two runs of the graph for each unit.
    """
    slots = {unit: _slots(unit) for unit in units}
    points = {slot: point for own in slots.values() for slot, point in own.items()}
    unrounded = Unrounded(twin, twin.points)

    def rounded(slot: Slot, _: Tensor) -> Tensor:
        point = points[slot]  # its codes are those of the same run, since a model may draw random numbers
        return twin.constants[point] if point in twin.constants else evaluate(point, unrounded.values)

    costs = rounding_costs(twin.executor, objective, sample, points, rounded, Unrounded(twin, ()), unrounded)
    if costs and twin.executor.passed_all_gradients:
        for unit, own in slots.items():
            unit.weight_cost += sum(costs.get(slot, 0) for slot in own if own[slot] in unit.weights)
            unit.activation_cost += sum(costs.get(slot, 0) for slot in own if own[slot] not in unit.weights)
        return
    alone = Objective([sample], objective.terms, objective.processes).measured(lambda _: [twin.outputs(exact)])

    def measured(only: list[Node]) -> float:
        return alone.loss(lambda _: [twin.outputs(twin.run(sample, twin.points.keys() - only))]) if only else 0.0

    for unit in units:
        unit.weight_cost += measured(unit.weights)
        unit.activation_cost += measured(unit.activations)


def _slots(unit: Unit) -> dict[Slot, Node]:
    """Return the unit's points by the slot that each rounds. A result counts once for each grid that it is put on."""
    slots: dict[Slot, Node] = {(point, unit.ops[0]): point for point in (*unit.weights, *unit.inputs)}
    for point in unit.results:
        if point is unit.results[0] or not read_encoding(point).matches(read_encoding(unit.results[0])):
            slots.setdefault(source_of(point), point)
    return slots


def _alone(twin: Twin, unit: Unit, exact: Values, points: list[Node]) -> Tensor:
    """Return the unit's result from exact inputs, with rounding at `points` only."""
    values = Values()

    def value_of(node: Node) -> Tensor:
        if node in values:
            return values[node]
        if node in twin.constants:
            return twin.constants[node] if node in points else exact[node]
        if node in twin.points and node not in points:
            return value_of(source_of(node)) if source_of(node) in unit.ops else exact[node]
        is_chosen = node.op == "call_function" and (node in points or is_quantize(node) or "val" not in node.meta)
        if node not in unit.ops and not is_chosen:
            return exact[node]
        operands = {operand: value_of(operand) for operand in node.all_input_nodes}
        values[node] = evaluate(
            node, {k: v.clone() if node in unit.ops and is_float(v) else v for k, v in operands.items()}
        )
        return values[node]

    last = unit.ops[-1]
    return value_of(next((point for point in rounded_as(last) if point in points), last))
