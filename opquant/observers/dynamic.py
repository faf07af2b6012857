"""The observer of an operand whose scales are computed at run time. It has nothing to observe."""

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from opquant.core import dynamic
from opquant.core.formats import Encoding, Format
from opquant.observers.base import EncodingObserver


class DynamicObserver(EncodingObserver):
    def __init__(self, format: Format, tensor: Node, reader: Node) -> None:
        super().__init__(format, tensor, reader)
        self.tuned: float | None = None  # the share of each token's largest value that the range holds

    def forward(self, values: Tensor) -> Tensor:
        return values

    def rounded(self, values: Tensor) -> Tensor:
        return dynamic.rounded(values, self.format, self.tuned or 1.0)

    def choose(self) -> Encoding:
        return Encoding(self.format, torch.ones(()))

    def emit(self, model: GraphModule, source: Node) -> Node:
        return dynamic.round_trip(model, source, self.format, self.tuned or 1.0)
