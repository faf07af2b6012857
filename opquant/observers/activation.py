"""Observers of activations. Each keeps the statistics of its own tensor; a `SharedRange` joins them."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from opquant.core.diagnostics import Diagnostic, Kind
from opquant.core.errors import QuantizationError
from opquant.core.formats import Encoding
from opquant.core.graph import is_constant, stored
from opquant.core.qdq import is_dequantize, through_cast
from opquant.observers import histogram
from opquant.observers.base import EncodingObserver
from opquant.observers.shared_range import SharedRange

_FEWEST_STEPS = 16


class FollowingObserver(EncodingObserver):
    """On a tensor whose values are observed elsewhere, or need no observing."""

    def __init__(self, shared: SharedRange, tensor: Node, reader: Node | None = None) -> None:
        super().__init__(shared.format, tensor, reader)
        self.shared = shared
        self.constant = is_constant(tensor)
        self.needs_cast = False  # to requantize, where lowering would lose a bare pair of q and dq
        self.softmaxes = nn.ModuleList()  # a SoftmaxInput for each softmax that reads the tensor

    def forward(self, values: Tensor) -> Tensor:
        for softmax in self.softmaxes:
            softmax(values.detach())
        return values

    def choose(self) -> Encoding:
        sources = self.shared.sources
        return sources[0].encoding() if sources and sources[0] is not self else self.shared.choose()

    def findings(self) -> Iterator[Diagnostic]:
        if any(softmax.saw_empty_row for softmax in self.softmaxes):
            yield self.finding(
                Kind.RANGE,
                "a row of it is masked entirely, so its softmax is arbitrary, where float attention may give zeros",
                "Ignore the results at those positions, or leave each row one entry",
            )

    def emit(self, model: GraphModule, source: Node) -> Node:
        if self.constant:
            return self.emit_constant(model, source)
        return super().emit(model, through_cast(model, source) if self.needs_cast and is_dequantize(source) else source)


class ActivationObserver(FollowingObserver):
    """Pools the values of all batches, so their order does not matter. A constant is observed once."""

    low: Tensor
    high: Tensor
    batches: Tensor
    total: Tensor
    extreme_sums: Tensor
    beyond: Tensor  # whether a value was left out below, and above, as infinite or as a mask
    counts: Tensor

    def __init__(self, shared: SharedRange, tensor: Node, reader: Node | None = None) -> None:
        super().__init__(shared, tensor, reader)
        self.is_input = tensor.op == "placeholder"
        device = tensor.meta["val"].device
        self.register_buffer("low", torch.tensor(math.inf, device=device))
        self.register_buffer("high", torch.tensor(-math.inf, device=device))
        self.register_buffer("batches", torch.tensor(0, device=device))
        self.register_buffer("total", torch.tensor(0, device=device))
        self.register_buffer("extreme_sums", torch.zeros(2, dtype=torch.float64, device=device))
        self.register_buffer("beyond", torch.zeros(2, dtype=torch.bool, device=device))
        bins = histogram.BINS if shared.needs_histogram else 0
        self.register_buffer("counts", torch.zeros(bins, dtype=torch.int64, device=device))
        self.delegate = None if shared.sources else shared.delegate  # so that it moves and is saved with the model
        shared.sources.append(self)
        if self.constant:
            self.observe(stored(tensor).detach())

    @property
    def is_calibrated(self) -> bool:
        return bool(self.batches)

    def tails(self) -> tuple[float, float]:
        """By how much new data tends to pass each extreme.

        With an exponential tail, the largest of n batch maxima lies ln(n) such amounts above their mean.
        """
        batches = int(self.batches)
        if batches < 2:
            return 0.0, 0.0
        usual_low, usual_high = (self.extreme_sums / batches).tolist()
        spreads = (usual_low - float(self.low), float(self.high) - usual_high)
        below, above = (max(spread, 0.0) / math.log(batches) for spread in spreads)
        return below, above

    def forward(self, values: Tensor) -> Tensor:
        if not self.constant:
            self.observe(values.detach())
        return super().forward(values)

    def fade(self, batches: int) -> None:
        """Let all that was seen count as so many batches at most, and draw the extremes toward the usual ones."""
        if not batches:
            self.low.fill_(math.inf)
            self.high.fill_(-math.inf)
            for tally in (self.batches, self.total, self.extreme_sums, self.counts):
                tally.zero_()
        elif (share := batches / max(int(self.batches), 1)) < 1:
            for extreme, usual in zip((self.low, self.high), self.extreme_sums / self.batches, strict=True):
                extreme.lerp_(usual.to(extreme), 1 - share)
            for tally in (self.total, self.extreme_sums, self.counts):
                tally.copy_(tally * share)
            self.batches.fill_(batches)

    def observe(self, values: Tensor) -> None:
        if not values.numel():
            return
        low, high = map(float, values.aminmax())
        if math.isnan(low):
            raise QuantizationError(f"NaN at {self.place}. {self._advice()}")
        floor, ceiling = self.shared.limits
        if low <= floor or high >= ceiling:
            if self.is_input and self.shared.mask is None:
                raise QuantizationError(f"An infinite value at {self.place}. {self._advice()}")
            self.beyond |= self.beyond.new_tensor([low <= floor, high >= ceiling])
            values = values.masked_fill((values <= floor) | (values >= ceiling), 0)
            low, high = map(float, values.aminmax())
        self.low.clamp_(max=low)
        self.high.clamp_(min=high)
        self.batches += 1
        self.total += values.numel()
        self.extreme_sums += self.extreme_sums.new_tensor([low, high])
        if self.counts.numel():
            self.counts += histogram.count(values)
        if self.shared.delegate is not None:
            self.shared.delegate(values)

    def _advice(self) -> str:
        if self.constant:
            return "Repair the model's weights."
        if self.is_input:
            return "It is in the calibration data: remove or repair that batch."
        return "It is the first quantized node to show this: check the batch and the float model's result on it."

    def findings(self) -> Iterator[Diagnostic]:
        yield from super().findings()
        shared, encoding = self.shared, self.encoding()
        span = max(float(self.high), 0.0) - min(float(self.low), 0.0)
        low, high = encoding.bounds
        if shared.fixed is not None:
            if max(low - float(self.low), float(self.high) - high) > 1.5 * float(encoding.scale):
                yield self.finding(
                    Kind.RANGE,
                    f"its values span [{self.low:.4g}, {self.high:.4g}] and its fixed range is [{low:.4g}, {high:.4g}]",
                    "Bring the values into that range, use more bits, or leave the op in float",
                )
        elif shared.mask is None and self.beyond.any() and not (self.constant and span == 0):
            yield self.finding(
                Kind.RANGE,
                f"infinite values or huge fills are clipped to [{low:.4g}, {high:.4g}]",
                "Use a value near the others in the model, or leave the ops that read it in float",
            )
        elif not self.constant and span == 0 and not self.beyond.any() and len(shared.sources) == 1:
            yield self.finding(
                Kind.NOTE if shared.mask else Kind.RANGE,
                "it was zero in every calibration batch, so its range is a guess",
                "Calibrate on batches in which it varies",
            )
        elif len(shared.sources) > 1 and not self.constant and 0 < span < _FEWEST_STEPS * float(encoding.scale):
            widest = max(shared.sources, key=lambda source: float(source.high - source.low))
            yield self.finding(
                Kind.RANGE,
                f"it shares an encoding with the far wider '{widest.node}' "
                f"and keeps only {span / float(encoding.scale):.1f} steps",
                "Give the op that joins them 16-bit activations, return them apart, or bring them to similar ranges",
            )
