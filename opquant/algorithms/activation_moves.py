"""The moves that give 16 bits to some activations, ranked by the loss that they save per widened element."""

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
    """The way from the writers of one encoding to one of its readers, such as a shortcut's add."""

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


def activation_moves(sim: Simulation) -> list[Move]:
    """Return all moves, each of which widens the ops along one path.

    They are in greedy order: the best gain per element comes first, given the moves before it. A move's
    worth is the loss that it saves, over the share of all activation elements that it widens.
    """
    plan = sim.plan
    offers = {node: offer for node in plan.ops if (offer := _offer(sim, node))}
    if not offers:
        return []
    errors, elements = _errors(sim), sum(sim.sizes.get(slot, 0) for slot in plan.groups if isinstance(slot, Node))
    around: dict[Group, set[Node]] = defaultdict(set)  # the ops that write or read each group
    touched: dict[Node, dict[Group, int]] = defaultdict(dict)  # by op and group, the elements it would widen
    for slot, group in plan.groups.items():
        node = (
            slot[1]
            if not isinstance(slot, Node)
            else slot
            if slot in plan.ops
            else next(iter(slot.all_input_nodes), slot)
        )
        if node in plan.ops and group.format.bits <= USUAL_BITS and not fx.is_constant(tensor_of(slot)):
            around[group].add(node)
            whole = sum(sim.sizes.get(member, 0) for member in group.slots if isinstance(member, Node))
            touched[node][group] = whole if isinstance(slot, Node) else sim.sizes.get(slot[0], 0)
    # `needs` has the ops that must be wide for a path's reader to get a wide tensor; `wanting`, those not yet wide.
    teams = _teams(sim, offers, around)
    needs = {
        path: nodes
        for path, error in errors.items()
        if error > 0 and (nodes := _with_teams(around[path.group] - path.other_readers, teams))
        if nodes <= offers.keys()
    }
    wanting = {path: set(nodes) for path, nodes in needs.items()}
    paths: dict[Group, list[_Path]] = defaultdict(list)
    for path in needs:
        paths[path.group].append(path)
    paid: dict[Group, int] = defaultdict(int)

    def open_paths(groups: Iterable[Group]) -> list[_Path]:
        return [path for group in groups for path in paths[group] if path in wanting]

    def worth(path: _Path) -> float:
        near = {other: None for node in wanting[path] for other in touched[node]}
        gain = math.fsum(errors[other] for other in open_paths(near) if wanting[other] <= wanting[path])
        sizes = (max(touched[node].get(other, 0) for node in wanting[path]) - paid[other] for other in near)
        return gain / (1 + sum(max(size, 0) for size in sizes))

    worths, moves = {path: worth(path) for path in wanting}, []
    while worths:
        best = max(worths, key=worths.__getitem__)
        # Each move stands alone, so that a later one can be taken without it.
        taken = sorted(needs[best], key=sim.executor.position.__getitem__)
        moves.append(Move({node: offers[node] for node in taken}, worths[best] * elements))
        near = {group: None for node in taken for group in touched[node]}
        for group in near:
            paid[group] = max(paid[group], *(touched[node].get(group, 0) for node in taken))
        for path in open_paths(near):
            wanting[path] -= set(taken)
            if not wanting[path]:
                del wanting[path], worths[path]
        for path in open_paths({other for group in near for node in around[group] for other in touched[node]}):
            worths[path] = worth(path)
    return moves


def _teams(sim: Simulation, offers: Mapping[Node, Scheme], around: Mapping[Group, set[Node]]) -> list[set[Node]]:
    """Return the sets of ops that may only be widened together.

    They are the readers of a shared weight whose format follows the activations', as a table's does, and the ops
    around a tensor that passes between methods.
    """
    plan, teams = sim.plan, list[set[Node]]()
    if shared := shared_weights(plan):
        wide = sim.state.plan_with(offers)
        for edges in shared:
            if any(stored_as(wide, edge) != stored_as(plan, edge) for edge in edges):
                teams.append({reader for _, reader in edges})
    for tensors in passed_tensors(sim.state.graph):
        teams.append(
            {node for tensor in tensors if tensor in plan.groups for node in around.get(plan.groups[tensor], ())}
        )
    return teams


def _with_teams(nodes: set[Node], teams: list[set[Node]]) -> set[Node]:
    """Return `nodes` together with every team that they overlap, directly or through another team."""
    while joining := [team for team in teams if team & nodes and team - nodes]:
        nodes = nodes.union(*joining)
    return nodes


def _offer(sim: Simulation, node: Node) -> Scheme | None:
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
    entries = {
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

    exits = {
        slot: group
        for slot, group in plan.groups.items()
        if not isinstance(slot, Node) and slot[1] in plan.ops and plan.groups.get(slot[0]) is group
        if not any(plan.groups.get(result) is group for result in plan.ops[slot[1]].demand.outputs)
        if group.format.bits <= USUAL_BITS and not fx.is_constant(slot[0])
    }

    def reduce(slot: Slot, values: Tensor, weights: Tensor) -> Tensor:
        point = plan.points[slot]
        assert isinstance(point, Activation)
        if (tie := plan.blueprint.ties[point.tie]).mask or any(sim.encodings.ranges.pooled(tie).beyond):
            values = values.clamp(*sim.encodings[point.name].bounds)  # a mask is clipped on purpose
        return ((fake_quantize(values, *quantized.grid(point.name)) - values).square().nan_to_num(0, 0) * weights).sum()

    errors: dict[Group, float] = defaultdict(float)
    by_reader: dict[Group, dict[Node, float]] = defaultdict(lambda: defaultdict(float))
    for slot, error in fisher.summed(sim, entries | exits, reduce, LARGE_SHARE).items():
        if slot in entries:
            errors[entries[slot]] += float(error)
        elif not isinstance(slot, Node):
            by_reader[exits[slot]][slot[1]] += float(error)
    measured = _measured(sim, sorted(errors, key=errors.__getitem__, reverse=True)[:SHORTLIST])
    if sim.head and (ratios := [measured[group] / errors[group] for group in measured if errors[group] > 0]):
        # The gradients see the outputs alone, and the measurements the head too.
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
