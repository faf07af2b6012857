"""One encoding for a tensor that passes between the methods of a program, in a buffer or through the app."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch.fx import GraphModule, Node

from opquant.calibration.blueprint import Activation, Tie
from opquant.calibration.encodings import Encodings
from opquant.core.formats import Encoding, Format
from opquant.core.scales import range_encoding
from opquant.export.joining import PASSED
from opquant.planning.plan import Plan
from opquant.planning.ties import DisjointSets


def shared(module: GraphModule, plan: Plan, encodings: Encodings) -> Encodings:
    """Return `encodings` in which all places of each passed tensor share one encoding that covers their ranges."""
    choices = dict(encodings.choices)
    for ties in _tie_groups(module, plan):
        common = _covering(encodings, ties)
        choices |= {tie.name: common for tie in ties if tie.fixed is None}
    return encodings.choosing(choices)


def passed_tensors(module: GraphModule) -> list[list[Node]]:
    """Return the outputs and inputs that hold each passed tensor. Only a graph of several methods has any."""
    inputs = module.graph.find_nodes(op="placeholder")
    outputs: Any = module.graph.output_node().args[0]
    return [
        [*(outputs[index] for index in passed.outputs), *(inputs[index] for index in passed.inputs)]
        for passed in module.meta.get(PASSED, ())
    ]


def _tie_groups(module: GraphModule, plan: Plan) -> list[list[Tie]]:
    """Return the ties that must share an encoding. Places whose formats differ, as by an override, stay apart."""
    ties = plan.blueprint.ties
    sets = DisjointSets(ties)
    for tensors in passed_tensors(module):
        first_with: dict[Format, str] = {}
        for point in map(plan.points.get, tensors):
            if isinstance(point, Activation):
                sets.unite(first_with.setdefault(point.format, point.tie), point.tie)
    groups: dict[str, list[Tie]] = defaultdict(list)
    for name, tie in ties.items():
        groups[sets.find(name)].append(tie)
    return [group for group in groups.values() if len(group) > 1]


def _covering(encodings: Encodings, ties: Sequence[Tie]) -> Encoding:
    """Return an encoding that holds the ranges of all `ties`. One that the backend fixes is taken if it is enough."""
    seen = {tie.name: encodings.ranges.extremes(tie) for tie in ties}
    for fixed in (tie.fixed for tie in ties if tie.fixed is not None):
        (low, high), step = fixed.bounds, float(fixed.scale)
        if all(low - step <= end <= high + step for ends in seen.values() for end in ends):
            return fixed
    # A place that held only zeros, such as the state behind a reset, has a made-up range.
    candidates = [encodings[name] for name, ends in seen.items() if any(ends)] or [encodings[ties[0].name]]
    low, high = min(encoding.bounds[0] for encoding in candidates), max(encoding.bounds[1] for encoding in candidates)
    widest = max(candidates, key=lambda encoding: float(encoding.scale))
    return widest if widest.bounds == (low, high) else range_encoding(widest.format, low, high)
