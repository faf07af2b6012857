"""Settings to paste, each as an argument of `quantize` and as lines of a recipe."""

from collections.abc import Iterator

import tomlkit

from opquant.core.schemes import Scheme
from opquant.planning.target import Target
from opquant.report.data import Suggestion

_PROMOTE = 0.15  # as in the benchmarks
_WIDE = 16  # bits


def setting(name: str, value: str | float, reason: str = "") -> Suggestion:
    return Suggestion(reason, f"{name}={value!r}", tomlkit.dumps({name: value}))


def override(module: str, scheme: str) -> Suggestion:
    return Suggestion("", f"overrides={ {module: scheme}!r}", tomlkit.dumps({"modules": {module: scheme}}))


def untried(
    target: Target, scheme: Scheme | None, effort: str, promote: float, spare_bits: float
) -> Iterator[Suggestion]:
    """Yield the settings that this run has not used and that usually gain accuracy, cheapest on the chip first."""
    if scheme is None or not scheme.weight_bits:
        return
    if effort != "high":
        more, what = ("default", "tunes ranges and rounding") if effort == "low" else ("high", "learns the rounding")
        yield setting("effort", more, f"it also {what}, which takes longer to quantize")
    can_widen = any(each.activation_bits == _WIDE and each.weight_bits for each in target.schemes)
    if can_widen and (scheme.activation_bits or _WIDE) < _WIDE and not promote:
        yield setting("promote", _PROMOTE, "the most sensitive activations get 16 bits, which costs time on the chip")
    if effort != "low" and scheme.weight_bits + spare_bits + 1 < 8:
        yield setting(
            "spare_bits", spare_bits + 1, "the most sensitive weights get 8 bits, for one more bit per weight"
        )
