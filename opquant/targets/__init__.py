"""Targets: a backend's table, with the rules, rewrites and runtime that it uses."""

from opquant.core.errors import QuantizationError, suggest
from opquant.targets import htp
from opquant.targets.target import Target

__all__ = ["Target", "get_target"]


def get_target(target: str | Target) -> Target:
    """The target of a name such as "htp:SM8650". Case does not matter."""
    if isinstance(target, Target):
        return target
    socs = {f"htp:{soc}": soc for soc in htp.VERSIONS}
    for name, soc in socs.items():
        if name.lower() == str(target).lower():
            return htp.target(soc)
    raise QuantizationError(f"Unknown target {target!r}. {suggest(str(target), socs, limit=len(socs))}")
