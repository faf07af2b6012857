"""Diagnostics: what opquant tells its user about one node."""

import enum
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from torch.fx import Node

from opquant.core.errors import QuantizationError, QuantizationWarning
from opquant.core.files import without_paths
from opquant.core.provenance import module_path, origin

NOTHING_TO_DO = "Nothing needs doing"  # the remedy of a note that only informs

_SUMMARY_LINES = 5


class Kind(enum.StrEnum):
    """Why a diagnostic exists. All but `NOTE` mean that the result is not what was asked for."""

    NOTE = "note"
    CHANGED = "changed"
    FALLBACK = "fallback"
    RANGE = "range"
    SLOW = "slow"
    INVALID = "invalid"
    ACCURACY = "accuracy"
    DEPARTURE = "departure"


@dataclass(frozen=True)
class Diagnostic:
    """One finding: the node's name, the path of the user's module ("" for the root), the reason and a remedy."""

    node: str
    module: str
    reason: str
    remedy: str
    kind: Kind

    def __post_init__(self) -> None:
        # A finding may quote another library's error, and goes into reports that are shared.
        object.__setattr__(self, "reason", without_paths(self.reason))
        object.__setattr__(self, "remedy", without_paths(self.remedy))

    def __str__(self) -> str:
        return f"{place(self.node, self.module)}: {self.reason}. {self.remedy}."


def place(node: str, module: str) -> str:
    """Return the words by which a message names a node and its module."""
    return f"node '{node}'" + (f" in module '{module}'" if module else "")


def at(node: Node, kind: Kind, reason: str, remedy: str) -> Diagnostic:
    """Return a diagnostic about `node`, with its name and its module's path."""
    return Diagnostic(node.name, module_path(node), reason, remedy, kind)


def refuse_ops(backend: str, nodes: Sequence[Node]) -> None:
    """Raise an error that `backend` lacks the user's ops from which `nodes` come, unless there are none."""
    first_of = {str(origin(node).target): node for node in reversed(nodes)}
    named = (f"{op} at {place(origin(node).name, module_path(node))}" for op, node in reversed(first_of.items()))
    if first_of:
        raise QuantizationError(
            f"{backend} cannot run {', or '.join(named)}, not even in float. Write that with other ops, or leave it "
            "out of the model and compute it in the app."
        )


def departures(diagnostics: Sequence[Diagnostic]) -> list[Diagnostic]:
    """Return the diagnostics that say the result is not what was asked for: all but the notes."""
    return [diagnostic for diagnostic in diagnostics if diagnostic.kind is not Kind.NOTE]


def summary(diagnostics: Sequence[Diagnostic], source: str) -> str:
    """Return a text with the first few findings. It names `source` as the place to read them all."""
    lines = [f"opquant has {len(diagnostics)} finding(s); {source} lists them all:"]
    lines += [f"  - {diagnostic}" for diagnostic in diagnostics[:_SUMMARY_LINES]]
    return "\n".join(lines)


def warn(diagnostics: Sequence[Diagnostic], source: str, depth: int = 0) -> None:
    """Issue one warning for all diagnostics other than notes.

    `depth` is the number of calls between the public function and this function's caller.
    """
    if problems := departures(diagnostics):
        warnings.warn(summary(problems, source), QuantizationWarning, stacklevel=3 + depth)
