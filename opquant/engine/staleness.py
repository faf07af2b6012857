"""What stays true of the statistics and the choices after a step has changed the graph or its plan."""

from collections.abc import Iterable

from torch.fx import Graph, Node

from opquant.calibration.blueprint import Activation, Bias, Blueprint
from opquant.calibration.encodings import Fitted
from opquant.calibration.statistics import Calibration
from opquant.planning.plan import Plan, tensor_of


class Unchanged:
    """The tensors that do not depend on any `changed` node."""

    def __init__(self, graph: Graph, plan: Plan, changed: Iterable[Node]) -> None:
        stale = set(changed)
        for node in graph.nodes:
            stale |= {node} if not stale.isdisjoint(node.all_input_nodes) else set()
        self._points = {point.name for slot, point in plan.points.items() if tensor_of(slot) not in stale}
        self._keys = {key for name, key in plan.blueprint.watched.items() if name in self._points}
        self._ops = {node.name for node in plan.ops if node not in stale}

    def statistics(self, calibration: Calibration) -> Calibration:
        return calibration.only(self._keys, self._ops)

    def scales(self, fitted: Fitted) -> Fitted:
        return {key: encoding for key, encoding in fitted.items() if key[0] in self._points}


def stays(name: str, before: Blueprint, after: Blueprint) -> bool:
    """Tell whether the choice for the point `name` still concerns the same tensors, in the same format."""
    old, new = before.points[name], after.points.get(name)
    if new is None or type(old) is not type(new) or old.format != new.format:
        return False
    if isinstance(old, Bias) and old.weight:  # its correction is for that weight's rounding
        return stays(old.weight, before, after)
    if not isinstance(old, Activation):
        return True
    covered = [
        {source.node for source in side.sources(side.ties[name])} for side in (before, after) if name in side.ties
    ]
    return len(covered) == 2 and covered[0] == covered[1]
