"""The search for a scheme and an effort for the whole model, where changing a few ops is not enough."""

import collections
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import nn
from torch.fx import GraphModule

from opquant.api import quantize
from opquant.core.errors import QuantizationError, QuantizationWarning, first_line
from opquant.core.inputs import Inputs
from opquant.core.memory import is_out_of_memory
from opquant.core.qdq import read_encoding
from opquant.core.schemes import Scheme
from opquant.diagnosis.twin import Twin
from opquant.export.lineage import lineage_of
from opquant.targets import Target, get_target

ENOUGH = 20.0  # decibels: an error of a tenth, at which a classifier's accuracy is within about a point of float


@dataclass(frozen=True)
class Setting:
    """Arguments of `quantize`, and the outputs' SQNR with them."""

    scheme: str
    effort: str
    decibels: float

    def __str__(self) -> str:
        return f"scheme={self.scheme!r}, effort={self.effort!r}"


def cheapest(
    model: nn.Module, twin: Twin, data: Sequence[Inputs], target: Target, level: Callable[[GraphModule], float]
) -> tuple[Setting | None, list[str]]:
    """Return the first setting that is `ENOUGH`, or else the best, and a note on each that could not be tried.

    Each setting is made from `data` and measured. The steps cost no bits, so they are tried first if the graph has
    not had them. A wider scheme is only calibrated.
    """
    present, tried, notes = _usual_bits(twin), [], []
    wider = [
        scheme
        for scheme in target.schemes
        if scheme.weight_bits and _bits(scheme) != present and all(map(int.__ge__, _bits(scheme), present))
    ]
    is_tuned = lineage_of(twin.module).is_tuned
    same = [scheme for scheme in target.schemes if _bits(scheme) == present and not is_tuned][:1]
    for scheme in (*same, *sorted(wider, key=_bits)):
        effort = "default" if scheme in same else "low"
        try:
            with warnings.catch_warnings(action="ignore", category=QuantizationWarning):
                settings = {"effort": effort, "progress": False, "distributed": False}
                result = quantize(model, data, target=target, scheme=scheme.name, **settings)  # type: ignore[arg-type]
        except QuantizationError as error:  # a graph from another quantizer may have a model that this one refuses
            if is_out_of_memory(error):
                raise
            notes.append(f"The scheme {scheme.name!r} could not be tried: {first_line(error)}.")
            continue
        tried.append(Setting(scheme.name, effort, level(result.module)))
        if tried[-1].decibels >= ENOUGH:
            break
    return max(tried, key=lambda setting: setting.decibels, default=None), notes


def likely_target(twin: Twin) -> Target:
    """Guess the target of a graph that does not name one. HTP has no signed 8-bit activations, and no dynamic ones."""
    formats = [read_encoding(point).format for point in twin.points if point not in twin.constants]
    foreign = [format for format in formats if format.dynamic or (format.signed and format.bits <= 8)]
    return get_target("xnnpack" if 2 * len(foreign) > len(formats) else "htp:SM8650")


def _bits(scheme: Scheme) -> tuple[int, int]:
    """Return a scheme's weight bits and activation bits, in that order since the weights decide the size.

    Dynamic ranges count as one bit more.
    """
    return scheme.weight_bits or 32, (scheme.activation_bits or 32) + scheme.dynamic


def _usual_bits(twin: Twin) -> tuple[int, int]:
    """Return the graph's most common weight bits and activation bits, counted as in `_bits`."""
    weights, activations = collections.Counter[int](), collections.Counter[int]()
    for point in twin.points:
        format = read_encoding(point).format
        if point not in twin.constants:
            activations[format.bits + format.dynamic] += 1
        elif twin.constants[point].dim() > 1:
            weights[format.bits] += twin.constants[point].numel()
    return max(weights, key=weights.__getitem__, default=8), max(activations, key=activations.__getitem__, default=32)
