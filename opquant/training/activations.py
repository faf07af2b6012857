"""The observers that torchao inserts for training. They hold no state: `Control` does, under the tensors' names."""

import math

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import ObserverBase

from opquant.core.qdq import is_dequantize, read_encoding
from opquant.observers.activation import ActivationObserver, FollowingObserver
from opquant.observers.base import EncodingObserver
from opquant.observers.dynamic import DynamicObserver
from opquant.training.grids import ActivationGrid, Mode

_MOST_OBSERVED = 2**16


class Standin(ObserverBase):
    """Stands for a calibrating observer, which takes over again to convert."""

    def __init__(self, observer: EncodingObserver, mode: Mode) -> None:
        super().__init__(observer.dtype)
        self._mode = mode
        self._observer = (observer,)  # in a tuple, so that it does not become a submodule
        self.quant_min, self.quant_max, self.qscheme = observer.quant_min, observer.quant_max, observer.qscheme

    def forward(self, values: Tensor) -> Tensor:
        (observer,) = self._observer
        return observer.rounded(values) if isinstance(observer, DynamicObserver) and self._mode.rounds else values

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        return self._observer[0].calculate_qparams()

    def convert(self, model: GraphModule, node: Node) -> None:
        (observer,), source = self._observer, node.all_input_nodes[0]
        is_repeated = isinstance(observer, FollowingObserver) and not observer.constant and is_dequantize(source)
        if is_repeated and read_encoding(source).matches(observer.encoding()):  # a dropout stood between
            node.replace_all_uses_with(source)
            model.graph.erase_node(node)
        else:
            observer.convert(model, node)


class ActivationStandin(Standin):
    """Rounds, and keeps an excerpt of the values for the end of the step."""

    def __init__(self, observer: FollowingObserver, grid: ActivationGrid, mode: Mode) -> None:
        super().__init__(observer, mode)
        self._parts = (observer, grid, mode)
        self._is_source = isinstance(observer, ActivationObserver)
        self._limits = observer.shared.limits if observer.shared.mask or observer.shared.holds_fill else None
        self.excerpt: Tensor | None = None

    def forward(self, values: Tensor) -> Tensor:
        observer, grid, mode = self._parts
        if mode.observes:
            for softmax in observer.softmaxes:
                softmax(values.detach().float())
            if self._is_source and values.numel():
                self.excerpt = self._excerpt(values.detach().float())
        return grid(values, not observer.constant) if self._is_source else values

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        encoding = self._parts[1].encoding()
        return encoding.scale.reshape(1), torch.tensor([encoding.zero_point], dtype=torch.int32)

    def _excerpt(self, values: Tensor) -> Tensor:
        """The extremes, with and without masks, and evenly spread values."""
        extremes = [values.amin(), values.amax()]
        if self._limits is not None:
            ordinary = values.masked_fill((values <= self._limits[0]) | (values >= self._limits[1]), 0)
            extremes += [ordinary.amin(), ordinary.amax()]
        stride = math.ceil(values.numel() / _MOST_OBSERVED) | 1
        return torch.cat((torch.stack(extremes), values.flatten()[::stride]))
