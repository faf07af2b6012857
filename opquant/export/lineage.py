"""The record of what a converted graph was made from."""

from dataclasses import dataclass

from torch import nn

from opquant.planning.state import State
from opquant.planning.target import Target

LINEAGE = "opquant_lineage"  # in a converted module's meta


@dataclass(frozen=True)
class Lineage:
    """The target of a converted graph, and the `state` that it was emitted from, unless torchao converted it.

    `diagnose` and `lower` read it. Copies of the converted graph share it, and pickles drop it.
    """

    target: Target | None = None
    state: State | None = None
    is_tuned: bool = False

    def __deepcopy__(self, memo: dict[int, object]) -> "Lineage":
        return self

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Lineage, ()


def lineage_of(module: nn.Module) -> Lineage:
    """Return the lineage of a converted graph. It is empty for a graph from a file or from another quantizer."""
    return getattr(module, "meta", {}).get(LINEAGE, Lineage())
