"""The record that a graph carries in its meta from its rewrites to its annotation."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from opquant.core.diagnostics import Diagnostic
from opquant.planning.state import State
from opquant.training.norms import Lifted

HANDOVER = "opquant_handover"


@dataclass(frozen=True)
class Handover:
    """What `transform_for_annotation` leaves for `annotate`. Copies of the graph share it.

    A graph that comes with a `state` is a copy of that state's graph, and needs no further rewrites or data.
    """

    notes: tuple[Diagnostic, ...] = ()
    norms: Mapping[str, Lifted] = field(default_factory=dict)
    state: State | None = None

    def __deepcopy__(self, memo: dict[int, object]) -> "Handover":
        return self
