"""Diagnostics about the encodings that follow from the calibration statistics alone."""

import functools
from collections.abc import Iterator

from opquant.calibration import histogram
from opquant.calibration.blueprint import Activation, Floating, Tie
from opquant.calibration.encodings import Encodings
from opquant.calibration.statistics import Statistics
from opquant.core.diagnostics import Diagnostic, Kind
from opquant.core.formats import Encoding

_FEWEST_STEPS = 16  # a tensor that shares its range with a wider one should keep 4 bits
# If the values that are no outliers span fewer step sizes, rounding noise is about a tenth of their mean square.
_FEWEST_USUAL_STEPS = 4
_USUAL = 99  # the percentile beyond which a value counts as an outlier
_COARSEST_ANGLE = 0.5  # a step size in radians at which a sine has 17 dB


def findings(encodings: Encodings, *, forecasts: bool) -> list[Diagnostic]:
    """Return the diagnostics about ranges and overflows.

    `forecasts` adds those that predict a poor result, for a caller that will not measure the accuracy.
    """
    return list(_findings(encodings, forecasts))


def overflows(encodings: Encodings) -> Iterator[Diagnostic]:
    """Yield a finding for each tensor that the backend holds in a float type which is too narrow for it."""
    blueprint, calibration = encodings.blueprint, encodings.ranges.calibration
    for name, point in blueprint.points.items():
        if isinstance(point, Floating) and (seen := calibration.tensors.get(blueprint.watched[name])):
            yield from _of_floating(point, seen)


def _findings(encodings: Encodings, forecasts: bool) -> Iterator[Diagnostic]:
    blueprint, ranges = encodings.blueprint, encodings.ranges
    yield from overflows(encodings)
    for point in blueprint.points.values():
        if not isinstance(point, Activation):
            continue
        if any(ranges.peaks(softmax).saw_empty_row for softmax in point.softmaxes):
            yield point.finding(
                Kind.RANGE,
                "a row of it is masked entirely, so its softmax is arbitrary, where float attention may give zeros",
                "Ignore the results at those positions, or leave each row one entry",
            )
        if point.is_source:
            tie = blueprint.ties[point.tie]
            finding = _of_range(encodings, point, tie) or (_forecast(encodings, point, tie) if forecasts else None)
            yield from [finding] if finding else []


def _of_floating(point: Floating, seen: Statistics) -> Iterator[Diagnostic]:
    reach = max(seen.high, 0.0 if point.may_hold_mask else -seen.low)
    if reach > point.format.largest:
        yield point.finding(
            Kind.RANGE,
            f"it reaches {reach:.4g} and overflows the backend's {point.format} at {point.format.largest:g}",
            "Choose a scheme or a float type with a wider range, scale the values down, or leave the op on the CPU",
        )


def _of_range(encodings: Encodings, point: Activation, tie: Tie) -> Diagnostic | None:
    """Return a finding if the range of `point` clips its values, is a guess, or leaves it too few codes."""
    seen, encoding = encodings.ranges.statistics(point.name), encodings[point.name]
    (low, high), step = encoding.bounds, float(encoding.scale)
    if tie.fixed is not None:
        if max(low - seen.low, seen.high - high) <= 1.5 * step:
            return None
        return point.finding(
            Kind.RANGE,
            f"its values span [{seen.low:.4g}, {seen.high:.4g}] and its fixed range is [{low:.4g}, {high:.4g}]",
            "Bring the values into that range, use more bits, or leave the op in float",
        )
    if tie.mask is None and any(seen.beyond) and not (point.is_constant and seen.span == 0):
        return point.finding(
            Kind.RANGE,
            f"infinite values or huge fills are clipped to [{low:.4g}, {high:.4g}]",
            "Use a value near the others in the model, or leave the ops that read it in float",
        )
    if point.is_constant:
        return None
    if seen.span == 0 and not any(seen.beyond) and len(tie.sources) == 1:
        if isinstance(encodings.choices.get(tie.name), Encoding) and encoding != encodings.ranges.encoding(tie):
            return None  # it takes the range of another place, as the state after a reset does
        return point.finding(
            Kind.NOTE if tie.mask else Kind.RANGE,
            "it was zero in every calibration batch, so its range is a guess",
            "Calibrate on batches in which it varies",
        )
    if len(tie.sources) > 1 and 0 < seen.span < _FEWEST_STEPS * step:
        widest = max(tie.sources, key=lambda name: encodings.ranges.statistics(name).span)
        return point.finding(
            Kind.RANGE,
            f"it shares an encoding with the far wider '{encodings.blueprint.points[widest].node}' "
            f"and keeps only {seen.span / step:.1f} steps",
            "Give the op that joins them 16-bit activations, return them apart, or bring them to similar ranges",
        )
    return None


def _forecast(encodings: Encodings, point: Activation, tie: Tie) -> Diagnostic | None:
    """Return a finding if the step size of `point` is too coarse for an angle, or for all but its outliers."""
    seen, step = encodings.ranges.statistics(point.name), float(encodings[point.name].scale)
    finding = functools.partial(point.finding, Kind.RANGE)
    if tie.is_angle and step > _COARSEST_ANGLE and not point.is_constant and tie.fixed is None:
        reason = f"a sine or cosine reads it, and its step of {step:.2g} radians is too coarse for that"
        return finding(reason, "Give it and the ops before it 16-bit activations, or leave them in float")
    if point.is_constant or tie.mask or tie.fixed or not 0 < _usual_span(seen) < _FEWEST_USUAL_STEPS * step:
        return None
    return finding(
        f"outliers stretch its range to [{seen.low:.4g}, {seen.high:.4g}], which leaves its usual values "
        f"{_usual_span(seen) / step:.1f} steps",
        "Remove them if they are faults in the data; otherwise use 16-bit activations, or opquant.quantize",
    )


def _usual_span(seen: Statistics) -> float:
    """Return the span of a tensor's values without its outliers.

    That is the mean span of a batch, leaving out the most extreme one, or the span of nearly all values if it is less.
    """
    spans = [seen.span]
    if seen.batches > 2:
        low, high = (
            (total - end) / (seen.batches - 1)
            for total, end in zip(seen.extreme_sums, (seen.low, seen.high), strict=True)
        )
        spans.append(max(high, 0) - min(low, 0))
    if seen.counts is not None:
        low, high = histogram.percentile_range(histogram.without_zeros(seen.counts), seen.low, seen.high, _USUAL)
        spans.append(high - low)
    return min((span for span in spans if span > 1e-30), default=0.0)
