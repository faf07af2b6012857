"""Computing the encoding of a tie from the statistics of its sources."""

import functools
import math
import operator

import torch
from torch import Tensor

from opquant.calibration import histogram
from opquant.calibration.blueprint import Blueprint, Tie
from opquant.calibration.masks import MASK_THRESHOLD, MaskPath, Peaks
from opquant.calibration.methods import LEAST_ERROR, Percentile
from opquant.calibration.statistics import Calibration, Statistics
from opquant.core.errors import QuantizationError
from opquant.core.formats import Encoding
from opquant.core.scales import range_encoding

Range = tuple[float, float]

_WIDEST_CUT = 8  # scores of more bits are not clipped early: they have codes to spare for values that a softmax ignores
_LARGEST = torch.finfo(torch.float16).max  # stands for an infinity that has no finite neighbour


class NotCalibrated(QuantizationError):
    """A tensor has no statistics."""


class Ranges:
    """The ranges and encodings of a blueprint's ties. They depend only on the calibration, and are cached."""

    def __init__(self, blueprint: Blueprint, calibration: Calibration) -> None:
        self.blueprint, self.calibration = blueprint, calibration
        self._pooled: dict[str, Statistics] = {}
        self._plain: dict[str, Encoding] = {}

    def statistics(self, name: str) -> Statistics:
        """Return the statistics of a watched point. Raise `NotCalibrated` if it has seen no data."""
        seen = self.calibration.tensors.get(self.blueprint.watched[name])
        if seen is None or not seen.batches:
            raise NotCalibrated(
                f"The model is not calibrated: {self.blueprint.points[name].place} has seen no data. "
                "Run the prepared model on some batches before convert_pt2e."
            )
        return seen

    def pooled(self, tie: Tie) -> Statistics:
        """Return the combined statistics of all sources of `tie`."""
        if tie.name not in self._pooled:
            self._pooled[tie.name] = functools.reduce(operator.add, map(self.statistics, tie.sources))
        return self._pooled[tie.name]

    def extremes(self, tie: Tie) -> Range:
        """Return the lowest and highest finite value that `tie` has seen, without masks, widened to include zero."""
        return min(self.pooled(tie).low, 0.0), max(self.pooled(tie).high, 0.0)

    def peaks(self, softmax: str) -> Peaks:
        return self.calibration.peaks.get(softmax, Peaks())

    def least_error(self, tie: Tie, counts: Tensor | None) -> Range:
        """Return the range of `tie` with the least expected squared error, given a histogram of its values."""
        sources = list(map(self.statistics, tie.sources))
        lowest, highest = min(sources, key=lambda seen: seen.low), max(sources, key=lambda seen: seen.high)
        tails = (lowest.tails()[0], highest.tails()[1])
        low, high = self.extremes(tie)
        if counts is not None:
            low, high = max(low, tie.matters[0]), min(high, tie.matters[1])
        return histogram.least_error_range(counts, (low, high), tails, self.pooled(tie).total, tie.format)

    def encoding(self, tie: Tie, chosen: Range | None = None) -> Encoding:
        """Return the encoding of `tie`, before other ties raise its scale.

        `chosen` replaces the range that the tie's method would find.
        """
        if chosen is not None:
            return self._adjusted(tie, chosen)
        if tie.name not in self._plain:
            self._plain[tie.name] = self._adjusted(tie, None)
        return self._plain[tie.name]

    def _adjusted(self, tie: Tie, chosen: Range | None) -> Encoding:
        """Return the tie's fixed encoding, or else the observed one with its centring and minimum scale applied."""
        self.pooled(tie)
        if tie.fixed is not None:
            return tie.fixed
        encoding, format = self._observed(tie, chosen), tie.format
        scale, zero_point = float(encoding.scale), int(encoding.zero_point)
        if tie.method.centred and not format.symmetric:
            zero_point = (format.qmin + format.qmax + 1) // 2
            scale = max(map(abs, encoding.bounds)) / (format.qmax - zero_point)
        return Encoding(format, torch.tensor(max(scale, tie.min_scale)), zero_point)

    def _observed(self, tie: Tie, chosen: Range | None) -> Encoding:
        """Return the encoding that the observed values call for, with room for any masks among them."""
        (low, high), (below, above) = self.extremes(tie), self.pooled(tie).beyond
        if tie.mask is not None:
            return range_encoding(tie.format, *self._around_mask(tie, tie.mask, *(chosen or self._by_method(tie))))
        is_constant = all(source.is_constant for source in self.blueprint.sources(tie))
        if below or above:
            depth = _LARGEST if is_constant and low == high else self._depth(tie, ())
            return range_encoding(tie.format, low - depth * below, high + depth * above)
        if tie.factor_of and any(self.pooled(product := self.blueprint.ties[tie.factor_of]).beyond):
            reach = max(map(abs, self.encoding(product).bounds))  # so that the backend's rescaling stays sane
            return range_encoding(tie.format, max(low, -reach), min(high, reach))
        if is_constant:
            return range_encoding(tie.format, low, high)
        if tie.name in self.calibration.foreign:
            scale, zero_point = self.calibration.foreign[tie.name]
            return Encoding(tie.format, torch.tensor(scale), 0 if tie.format.symmetric else zero_point)
        # Room beyond a clamp's bounds is wasted, and HTP relies on the range to apply a clamp that follows a layer.
        least, most = chosen or self._by_method(tie)
        if tie.needs_histogram and tie.method.method == LEAST_ERROR:
            least, most = max(least, tie.matters[0]), min(most, tie.matters[1])
        return range_encoding(tie.format, max(least, min(tie.bounds[0], low)), min(most, max(tie.bounds[1], high)))

    def _by_method(self, tie: Tie) -> Range:
        method, counts = tie.method.method, self.pooled(tie).counts if tie.needs_histogram else None
        if isinstance(method, Percentile) and counts is not None:
            return histogram.percentile_range(counts, *self.extremes(tie), method.percentile)
        return self.least_error(tie, counts) if method == LEAST_ERROR else self.extremes(tie)

    def _depth(self, tie: Tie, before: tuple[str, ...]) -> float:
        """Return how far beyond the other values a fill must lie for its exponential to vanish.

        That must also hold in the ties that follow. `before` names the ties already visited.
        """
        needs = [math.log(2**tie.format.bits)]
        for name, gain, is_sum in tie.fill.onward if tie.fill and tie.name not in before else ():
            following = self.blueprint.ties[name]
            span = self.pooled(following).span if is_sum else 0.0
            needs.append((span + self._depth(following, (*before, tie.name))) / abs(gain))
        if tie.fill is None or self.pooled(tie).span:
            return max(needs)
        # A tensor of zeros and fills loses nothing by more depth.
        return 2 * (max(needs) if tie.fill.onward else MASK_THRESHOLD)

    def _around_mask(self, tie: Tie, path: MaskPath, low: float, high: float) -> Range:
        """Return the range of a tie on the way to softmaxes, whose values other than masks lie in [low, high]."""
        ties, softmaxes = self.blueprint.ties, self.blueprint.softmaxes
        if path.gate is not None and not set(self.extremes(ties[path.gate])) <= {-1.0, 0.0, 1.0}:
            return path.constant, path.constant
        is_idle = any(not self.pooled(ties[entry]).span for entry in path.entries)
        masked = any(self.pooled(tie).beyond) or path.carries_mask or is_idle

        def floor(name: str) -> float:
            return self.peaks(name).floor(softmaxes[name].bits)

        def depth(name: str) -> float:
            """Return how far down a mask must move any score of this softmax, doubled as a margin."""
            bounds = (bound * gain for other, gain in softmaxes[name].upstream for bound in self.extremes(ties[other]))
            return 2 * (max(bounds) - min(floor(name), 0.0))

        if path.is_input:
            lowest = min(floor(name) for name, _ in path.softmaxes)
            return (lowest if masked else max(low, lowest)), high
        if not (masked or path.is_added_to or path.sign > 0) and tie.format.bits <= _WIDEST_CUT:
            return max(low, min(min(floor(name), 0.0) / gain for name, gain in path.softmaxes)), high
        deepest = masked * max(depth(name) / abs(gain) for name, gain in path.softmaxes)
        return (low - deepest, high) if path.sign < 0 else (low, high + deepest)
