"""The record that a graph carries in its meta from its rewrites to its annotation."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from opquant.calibration.encodings import Choices
from opquant.calibration.statistics import Calibration
from opquant.core.diagnostics import Diagnostic
from opquant.planning.planner import Widened
from opquant.training.norms import Lifted

HANDOVER = "opquant_handover"


@dataclass(frozen=True)
class Handover:
    """The results of rewriting and tuning that annotation needs. It holds only names, so copies can share it.

    A graph that has a `calibration` was tuned, and needs no further rewrites or data.
    """

    notes: tuple[Diagnostic, ...] = ()
    widened: Widened = field(default_factory=dict)
    calibration: Calibration | None = None
    choices: Choices = field(default_factory=dict)
    norms: Mapping[str, Lifted] = field(default_factory=dict)

    def __deepcopy__(self, memo: dict[int, object]) -> "Handover":
        return self
