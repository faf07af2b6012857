"""Observers of weights and biases. They know their values from the start and need no calibration."""

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from opquant.core.formats import Encoding, Format
from opquant.core.graph import stored
from opquant.core.scales import bias_floor, weight_codes, weight_encoding
from opquant.observers.base import EncodingObserver


class _ConstantObserver(EncodingObserver):
    def __init__(self, format: Format, tensor: Node, reader: Node) -> None:
        super().__init__(format, tensor, reader)
        self.values: Tensor = stored(tensor).detach()
        self.require_finite(self.values)

    def forward(self, values: Tensor) -> Tensor:
        self.values = values.detach()
        encoding = self.encoding_so_far() if self.qat else None
        return values if encoding is None else encoding.straight_through(values, self.codes(encoding, self.values))

    def emit(self, model: GraphModule, source: Node) -> Node:
        # The converted graph's annotations keep the observers alive; they must not keep the float weights too.
        self.values = torch.empty(0)
        return self.emit_constant(model, source)


class WeightObserver(_ConstantObserver):
    """Symmetric scales, large enough that the bias of each call of the layer fits its integer format."""

    def __init__(self, format: Format, tensor: Node, reader: Node) -> None:
        super().__init__(format, tensor, reader)
        self.biases: list[BiasObserver] = []

    def choose(self) -> Encoding:
        floors = [bias_floor(bias.values, bias.input_scale()) for bias in self.biases]
        return weight_encoding(self.format, self.values, torch.stack(floors).amax(0) if floors else None)

    def codes(self, encoding: Encoding, values: Tensor) -> Tensor:
        return weight_codes(encoding, values)


class BiasObserver(_ConstantObserver):
    """The bias of one call of a layer, in steps of that call's accumulator."""

    def __init__(
        self, format: Format, tensor: Node, reader: Node, activation: EncodingObserver, weight: WeightObserver
    ) -> None:
        super().__init__(format, tensor, reader)
        self._factors = (activation, weight)  # in a tuple, so that they do not become submodules
        weight.biases.append(self)

    def input_scale(self) -> float:
        return float(self._factors[0].encoding().scale)

    def choose(self) -> Encoding:
        return Encoding(self.format, self._factors[1].encoding().channel_scale * self.input_scale())
