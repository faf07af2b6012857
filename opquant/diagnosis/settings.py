"""The search for a scheme and an effort for the whole model, where changing a few ops is not enough."""

import collections
import warnings
from collections.abc import Iterator

from opquant.api import quantize
from opquant.core.errors import QuantizationError, QuantizationWarning, first_line
from opquant.core.memory import is_out_of_memory
from opquant.core.qdq import read_encoding
from opquant.core.schemes import Scheme
from opquant.diagnosis.baseline import Baseline
from opquant.diagnosis.result import Setting
from opquant.diagnosis.twin import Twin
from opquant.engine.thresholds import USUAL_BITS
from opquant.export.lineage import lineage_of
from opquant.judging.remedies import Width, best_trial, wider_schemes
from opquant.targets import Target, get_target

ENOUGH = 20.0  # decibels: an error of a tenth, at which a classifier's accuracy is within about a point of float


def cheapest(twin: Twin, baseline: Baseline, target: Target) -> tuple[Setting | None, list[str]]:
    """Return the first setting that is `ENOUGH`, or else the best, and a note on each that could not be tried.

    The model is quantized with each setting on the baseline's batches, and measured on them.
    """
    notes = []

    def trials() -> Iterator[Setting]:
        for scheme, effort in _settings(twin, target):
            try:
                with warnings.catch_warnings(action="ignore", category=QuantizationWarning):
                    settings = {"scheme": scheme, "effort": effort, "progress": False, "distributed": False}
                    result = quantize(baseline.model, baseline.data, target=target, **settings)  # type: ignore[arg-type]
            except QuantizationError as error:  # a graph from another quantizer may have a model that this one refuses
                if is_out_of_memory(error):
                    raise
                notes.append(f"The scheme {scheme!r} could not be tried: {first_line(error)}.")
            else:
                yield Setting(scheme, effort, baseline.sqnr(Twin(result.module)))

    return best_trial(trials(), lambda trial: trial.decibels, lambda trial: trial.decibels >= ENOUGH), notes


def _settings(twin: Twin, target: Target) -> Iterator[tuple[str, str]]:
    """Yield the schemes to try, each with its effort, cheapest first.

    The steps cost no bits, so they come first if the graph has not had them. A wider scheme is only calibrated.
    """
    present = _usual_scheme(twin)
    schemes = [scheme for scheme in wider_schemes(target, present) if scheme.weight_bits]
    same = [scheme for scheme in schemes if Width.of(scheme) == Width.of(present)]
    if same and not lineage_of(twin.module).is_tuned:
        yield same[0].name, "default"
    yield from ((scheme.name, "low") for scheme in schemes if scheme not in same)


def likely_target(twin: Twin) -> Target:
    """Guess the target of a graph that does not name one. HTP has no signed 8-bit activations, and no dynamic ones."""
    formats = [read_encoding(point).format for point in twin.points if point not in twin.constants]
    foreign = [format for format in formats if format.dynamic or (format.signed and format.bits <= 8)]
    return get_target("xnnpack" if 2 * len(foreign) > len(formats) else "htp:SM8650")


def _usual_scheme(twin: Twin) -> Scheme:
    """Return a scheme with the graph's most common formats of weights and of activations."""
    weights, activations = collections.Counter[int](), collections.Counter[tuple[int | None, bool]]()
    for point in twin.points:
        format = read_encoding(point).format
        if point not in twin.constants:
            activations[format.bits, format.dynamic] += 1
        elif twin.constants[point].dim() > 1:
            weights[format.bits] += twin.constants[point].numel()
    bits, is_dynamic = max(activations, key=activations.__getitem__, default=(None, False))
    return Scheme("present", bits, max(weights, key=weights.__getitem__, default=USUAL_BITS), dynamic=is_dynamic)
