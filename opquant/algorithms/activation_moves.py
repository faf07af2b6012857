"""The moves that spare some activations their 8-bit range, ranked by the loss that they save per widened element."""

import functools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor
from torch.fx import Node

from opquant.algorithms.allocator import Move
from opquant.calibration.blueprint import Activation
from opquant.core import graph as fx
from opquant.core.fake_quant import fake_quantize
from opquant.core.schemes import Scheme
from opquant.engine import fisher
from opquant.engine.passing import passed_tensors
from opquant.engine.sharing import shared_weights, stored_as
from opquant.engine.simulation import Simulation
from opquant.engine.thresholds import (
    LARGE_SHARE,
    SHORTLIST,
    SMALL_SHARE,
    USUAL_BITS,
    WIDE_BITS,
)
from opquant.planning.plan import Group, Slot, Solution, tensor_of


class _Path(NamedTuple):
    """One reader of a group of tensors that share an encoding, known by the `other_readers`, which may keep 8 bits.

    A residual add, for example, can get a 16-bit tensor while the layer beside it reads an 8-bit copy.
    """

    group: Group
    other_readers: frozenset[Node]


def wide_share(sim: Simulation, plan: Solution) -> float:
    """Return the share of wide elements among all that the converted graph quantizes, requantizations included."""
    points = [
        (group.format.bits > USUAL_BITS, sim.sizes.get(tensor_of(slot), 0))
        for slot, group in plan.groups.items()
        if isinstance(slot, Node) or plan.groups.get(slot[0]) is not group
    ]
    return sum(size for wide, size in points if wide) / max(sum(size for _, size in points), 1)


def with_16_bits(sim: Simulation) -> dict[Node, Scheme]:
    """Return the scheme with 16-bit activations of each op that can have one."""
    return {node: scheme for node in sim.plan.ops if (scheme := wide_scheme(sim, node))}


def activation_moves(sim: Simulation, wide_schemes: Mapping[Node, Scheme | None]) -> list[Move]:
    """Return all moves, each of which gives the ops along one path their `wide_schemes`.

    They are in greedy order: the best gain per element comes first, given the moves before it. A move's worth
    is the loss that it saves, divided by the share of all activation elements that it widens.
    """
    plan = sim.plan
    if not wide_schemes:
        return []
    errors, elements = _errors(sim), sum(sim.sizes.get(slot, 0) for slot in plan.groups if isinstance(slot, Node))
    ops_at: dict[Group, set[Node]] = defaultdict(set)  # the ops that write or read each group
    elements_at: dict[Node, dict[Group, int]] = defaultdict(dict)  # by op and group, the elements it would widen
    for slot, group in plan.groups.items():
        node = _owning_op(slot, plan)
        if node in plan.ops and group.format.bits <= USUAL_BITS and not fx.is_constant(tensor_of(slot)):
            ops_at[group].add(node)
            whole = sum(sim.sizes.get(member, 0) for member in group.slots if isinstance(member, Node))
            elements_at[node][group] = whole if isinstance(slot, Node) else sim.sizes.get(slot[0], 0)
    coupled = _coupled_ops(sim, wide_schemes, ops_at)
    # By path, the ops that must be wide for its reader to get a wide tensor.
    required = {
        path: nodes
        for path, error in errors.items()
        if error > 0 and (nodes := _with_coupled(ops_at[path.group] - path.other_readers, coupled))
        if nodes <= wide_schemes.keys()
    }
    still_narrow = {path: set(nodes) for path, nodes in required.items()}
    paths: dict[Group, list[_Path]] = defaultdict(list)
    for path in required:
        paths[path.group].append(path)
    widened_elements: dict[Group, int] = defaultdict(int)

    def open_paths(groups: Iterable[Group]) -> list[_Path]:
        return [path for group in groups for path in paths[group] if path in still_narrow]

    def groups_of(path: _Path) -> dict[Group, None]:
        return {other: None for node in still_narrow[path] for other in elements_at[node]}

    def gain(path: _Path) -> float:
        mended = (other for other in open_paths(groups_of(path)) if still_narrow[other] <= still_narrow[path])
        return math.fsum(errors[other] for other in mended)

    def worth(path: _Path) -> float:
        sizes = (
            max(elements_at[node].get(other, 0) for node in still_narrow[path]) - widened_elements[other]
            for other in groups_of(path)
        )
        return gain(path) / (1 + sum(max(size, 0) for size in sizes))

    worths, moves = {path: worth(path) for path in still_narrow}, []
    while worths:
        best = max(worths, key=worths.__getitem__)
        # Each move stands alone, so that a later one can be taken without it.
        taken = sorted(required[best], key=sim.executor.position.__getitem__)
        moves.append(Move({node: wide_schemes[node] for node in taken}, worths[best] * elements, gain(best)))
        affected = {group: None for node in taken for group in elements_at[node]}
        for group in affected:
            widened_elements[group] = max(widened_elements[group], *(elements_at[node].get(group, 0) for node in taken))
        for path in open_paths(affected):
            still_narrow[path] -= set(taken)
            if not still_narrow[path]:
                del still_narrow[path], worths[path]
        for path in open_paths({other for group in affected for node in ops_at[group] for other in elements_at[node]}):
            worths[path] = worth(path)
    return moves


def _owning_op(slot: Slot, plan: Solution) -> Node:
    """Return the op whose scheme decides a slot's format: an edge's reader, or the op that made a result."""
    if not isinstance(slot, Node):
        return slot[1]
    return slot if slot in plan.ops else next(iter(slot.all_input_nodes), slot)  # one of an op's several results


def _coupled_ops(
    sim: Simulation, wide_schemes: Mapping[Node, Scheme | None], ops_at: Mapping[Group, set[Node]]
) -> list[set[Node]]:
    """Return the sets of ops that may only be widened together.

    They are the readers of a shared embedding table, whose format follows that of its rows, and the ops around a tensor
    that one method of a program returns and another takes.
    """
    plan, coupled = sim.plan, list[set[Node]]()
    if shared := shared_weights(plan):
        wide = sim.state.plan_with(wide_schemes)
        for edges in shared:
            if any(stored_as(wide, edge) != stored_as(plan, edge) for edge in edges):
                coupled.append({reader for _, reader in edges})
    for tensors in passed_tensors(sim.state.graph):
        coupled.append(
            {node for tensor in tensors if tensor in plan.groups for node in ops_at.get(plan.groups[tensor], ())}
        )
    return coupled


def _with_coupled(nodes: set[Node], coupled: list[set[Node]]) -> set[Node]:
    """Return `nodes` together with every set in `coupled` that they overlap, directly or through another set."""
    while joining := [ops for ops in coupled if ops & nodes and ops - nodes]:
        nodes = nodes.union(*joining)
    return nodes


def wide_scheme(sim: Simulation, node: Node) -> Scheme | None:
    """Return the node's scheme with 16-bit activations, if it has narrow ones and the target accepts that."""
    scheme = sim.state.scheme_of(node)
    if scheme is None or (scheme.activation_bits or WIDE_BITS) > USUAL_BITS:
        return None
    wanted = replace(scheme, activation_bits=WIDE_BITS)
    same = (offered for offered in sim.state.target.schemes if replace(offered, name=scheme.name) == wanted)
    return next((offered for offered in same if sim.state.planner.accepts(sim.plan, node, offered)), None)


def _errors(sim: Simulation) -> dict[_Path, float]:
    """Return what the rounding and clipping under each narrow encoding adds to the outputs' error, by path."""
    plan, quantized = sim.plan, sim.quantized
    # The slots at which values are first rounded to each narrow encoding.
    rounded_at = {
        slot: group
        for group in dict.fromkeys(plan.groups.values())
        if group.format.bits <= USUAL_BITS
        # A table is rounded once, and its error shows in the rows that are read.
        for slot in (
            source[1] if fx.is_constant(tensor_of(source)) and not isinstance(source, Node) else source
            for source in group.sources
        )
        if plan.groups.get(slot) is group
    }
    # The edges at which an op computes with such values, and does not just move them.
    read_at = {
        slot: group
        for slot, group in plan.groups.items()
        if not isinstance(slot, Node) and slot[1] in plan.ops and plan.groups.get(slot[0]) is group
        if not any(plan.groups.get(result) is group for result in plan.ops[slot[1]].demand.outputs)
        if group.format.bits <= USUAL_BITS and not fx.is_constant(slot[0])
    }

    def weighed_error(slot: Slot, values: Tensor, sensitivities: Tensor) -> Tensor:
        point = plan.points[slot]
        assert isinstance(point, Activation)
        if (tie := plan.blueprint.ties[point.tie]).mask or any(sim.encodings.ranges.pooled(tie).beyond):
            values = values.clamp(*sim.encodings[point.name].bounds)  # masks and infinities are clipped on purpose
        return (
            (fake_quantize(values, *quantized.grid(point.name)) - values).square().nan_to_num(0, 0) * sensitivities
        ).sum()

    errors: dict[Group, float] = defaultdict(float)
    by_reader: dict[Group, dict[Node, float]] = defaultdict(lambda: defaultdict(float))
    for slot, error in fisher.mean_over_samples(sim, rounded_at | read_at, weighed_error, LARGE_SHARE).items():
        if slot in rounded_at:
            errors[rounded_at[slot]] += float(error)
        elif not isinstance(slot, Node):
            by_reader[read_at[slot]][slot[1]] += float(error)
    measured = _measured(sim, sorted(errors, key=errors.__getitem__, reverse=True)[: 2 * SHORTLIST])
    if sim.head and (ratios := [measured[group] / errors[group] for group in measured if errors[group] > 0]):
        # The measured loss includes the inputs of the head and the estimates do not, so bring them to one scale.
        errors = {group: error * statistics.median(ratios) for group, error in errors.items()}
    errors |= measured
    by_path: dict[_Path, float] = {}
    for group, whole in errors.items():
        parts = by_reader[group]
        if total := sum(parts.values()):
            by_path |= {
                _Path(group, frozenset(parts) - {reader}): whole * part / total for reader, part in parts.items()
            }
        else:
            by_path[_Path(group, frozenset())] = whole
    return by_path


def _measured(sim: Simulation, groups: list[Group]) -> dict[Group, float]:
    """Return the loss with each group alone rounded. It is measured, since gradients overrate what clipping costs."""
    objective = sim.objective_on(sim.context.fit_subset(SMALL_SHARE))

    def alone(group: Group) -> float:
        hook = sim.quantizing({sim.plan.points[slot].name for slot in group.slots})
        return objective.loss(functools.partial(sim.judged, hook))

    return {group: alone(group) for group in sim.context.progress.track(groups, share=0.5)}
