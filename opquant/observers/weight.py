"""Observers of weights and biases. They know their values from the start and need no calibration."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from opquant.core.formats import Encoding, Format
from opquant.core.graph import stored
from opquant.core.scales import BIAS_CODE_LIMIT, MIN_SCALE, bias_floor, weight_codes, weight_encoding
from opquant.observers.activation import FollowingObserver
from opquant.observers.base import EncodingObserver

_AS_FINE_AS_FLOAT = Format(32, signed=True, symmetric=True, stays_float=True)


class _ConstantObserver(EncodingObserver):
    def __init__(self, format: Format, tensor: Node, reader: Node) -> None:
        super().__init__(format, tensor, reader)
        self.values: Tensor = stored(tensor).detach()
        self.require_finite(self.values)

    def forward(self, values: Tensor) -> Tensor:
        self.values = values.detach()
        return values

    def emit(self, model: GraphModule, source: Node) -> Node:
        # The converted graph's annotations keep the observers alive; they must not keep the float weights too.
        self.values = torch.empty(0)
        return self.emit_constant(model, source)


@dataclass(frozen=True)
class Rounded:
    """Scales and codes that an algorithm chose for a weight."""

    encoding: Encoding
    codes: Tensor


class WeightObserver(_ConstantObserver):
    """Symmetric scales, large enough that the bias of each call of the layer fits its integer format."""

    def __init__(self, format: Format, tensor: Node, reader: Node) -> None:
        super().__init__(format, tensor, reader)
        self.biases: list[AccumulatorBias] = []
        self.tuned: Rounded | None = None
        self._fitted: Encoding | None = None

    def forward(self, values: Tensor) -> Tensor:
        if values.data_ptr() != self.values.data_ptr():
            self._fitted = None
        return super().forward(values)

    def floor(self) -> Tensor | None:
        """The smallest accumulator step of each channel."""
        floors = [bias_floor(bias.corrected(bias.values), bias.input_scale()) for bias in self.biases]
        return torch.stack(floors).amax(0) if floors else None

    def choose(self) -> Encoding:
        if self.tuned is None and self._fitted is None:
            self._fitted = weight_encoding(self.format, self.values)
        preferred, floor = self.tuned.encoding if self.tuned else self._fitted, self.floor()
        assert preferred is not None
        if floor is None or (preferred.channel_scale >= floor).all():
            return preferred
        return weight_encoding(self.format, self._wanted(self.values), floor)

    def pin(self) -> None:
        """Keep the present scales and codes, whatever becomes of the values."""
        encoding = self.choose()
        self.tuned = Rounded(encoding, self.codes(encoding, self.values))

    def codes(self, encoding: Encoding, values: Tensor) -> Tensor:
        if self.tuned is not None and self.tuned.encoding is encoding:
            return self.tuned.codes
        return weight_codes(encoding, self._wanted(values))

    def _wanted(self, values: Tensor) -> Tensor:
        return values if self.tuned is None else self.tuned.encoding.dequantize(self.tuned.codes)


class BiasObserver(_ConstantObserver):
    """A bias that is added in float, where it only takes the algorithms' corrections."""

    def __init__(self, tensor: Node, reader: Node, format: Format = _AS_FINE_AS_FLOAT) -> None:
        super().__init__(format, tensor, reader)
        self.tuned: Tensor | None = None  # added to the float bias

    def corrected(self, values: Tensor) -> Tensor:
        return values if self.tuned is None else values + self.tuned

    def choose(self) -> Encoding:
        return Encoding(self.format, (self.corrected(self.values).abs().max() / BIAS_CODE_LIMIT).clamp_min(MIN_SCALE))

    def codes(self, encoding: Encoding, values: Tensor) -> Tensor:
        return encoding.quantize(self.corrected(values))


class AccumulatorBias(BiasObserver):
    """The bias of one call of a layer, in steps of that call's accumulator."""

    def __init__(
        self, format: Format, tensor: Node, reader: Node, activation: FollowingObserver, weight: WeightObserver
    ) -> None:
        super().__init__(tensor, reader, format)
        self._factors = (activation, weight)  # in a tuple, so that they do not become submodules
        weight.biases.append(self)

    @property
    def input(self) -> FollowingObserver:
        return self._factors[0]

    def input_scale(self) -> float:
        return float(self.input.encoding().scale)

    def choose(self) -> Encoding:
        return Encoding(self.format, self._factors[1].encoding().channel_scale * self.input_scale())
