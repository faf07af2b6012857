"""The observers that torchao inserts for training. They hold no state: `Control` does, under the tensors' names."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import ObserverBase

from opquant.calibration.blueprint import Activation, Dynamic
from opquant.core import dynamic
from opquant.core.qdq import is_dequantize, read_encoding
from opquant.observers.observer import Observer
from opquant.training.grids import ActivationGrid, Mode

_MOST_OBSERVED = 2**16  # values of one tensor that an excerpt holds, which limits the cost of observing a step


class Excerpt(NamedTuple):
    """A summary of one tensor: its lowest and highest value, with and without masks, and evenly spaced values."""

    lows: Tensor
    highs: Tensor
    values: Tensor


def joined(parts: Sequence[Excerpt]) -> Tensor:
    """Merge the excerpts of all processes into one tensor of values. Identical excerpts count once."""
    distinct: list[Excerpt] = []
    for part in parts:
        distinct += [] if any(all(map(torch.equal, part, other)) for other in distinct) else [part]
    lows, highs, values = zip(*distinct, strict=True)
    return torch.cat((torch.stack(lows).amin(0), torch.stack(highs).amax(0), *values))


class Standin(ObserverBase):
    """A stateless replacement for a calibrating observer during training. That observer still does the conversion."""

    def __init__(self, observer: Observer, mode: Mode) -> None:
        super().__init__(observer.dtype)
        self._mode = mode
        self._observer = (observer,)  # in a tuple, so that it does not become a submodule
        self.quant_min, self.quant_max, self.qscheme = observer.quant_min, observer.quant_max, observer.qscheme

    @property
    def observer(self) -> Observer:
        return self._observer[0]

    def forward(self, values: Tensor) -> Tensor:
        point = self.observer.point
        if not (isinstance(point, Dynamic) and self._mode.rounds):
            return values
        clip = self.observer.session.choices.get(point.name)
        return dynamic.rounded(values, point.format, clip if isinstance(clip, float) else 1.0)

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        return self.observer.calculate_qparams()

    def convert(self, model: GraphModule, node: Node) -> None:
        observer, point, source = self.observer, self.observer.point, node.all_input_nodes[0]
        is_repeated = isinstance(point, Activation) and not point.is_constant and is_dequantize(source)
        # A dequantized source means that a dropout, now removed, stood between two observers.
        if is_repeated and read_encoding(source).matches(observer.session.settle(model)[point.name]):
            node.replace_all_uses_with(source)
            model.graph.erase_node(node)
        else:
            observer.convert(model, node)


class ActivationStandin(Standin):
    """A stand-in that rounds an activation, and keeps an excerpt of it to update the range at the end of the step."""

    def __init__(self, observer: Observer, point: Activation, grid: ActivationGrid, mode: Mode) -> None:
        super().__init__(observer, mode)
        self.point, self._grid = point, (grid,)
        self._limits = grid.tie.limits if grid.tie.mask or grid.tie.fill else None
        self.excerpt: Excerpt | None = None

    def forward(self, values: Tensor) -> Tensor:
        (grid,), point = self._grid, self.point
        if self._mode.observes:
            if point.softmaxes:
                self.observer.observe_scores(values.detach().float())
            if point.is_source and values.numel():
                self.excerpt = self._excerpt(values.detach().float())
        return grid(values, not point.is_constant) if point.is_source else values

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        encoding = self._grid[0].encoding()
        return encoding.scale.reshape(1), torch.tensor([encoding.zero_point], dtype=torch.int32)

    def _excerpt(self, values: Tensor) -> Excerpt:
        views = [values]
        if self._limits is not None:
            views.append(values.masked_fill((values <= self._limits[0]) | (values >= self._limits[1]), 0))
        lows, highs = (torch.stack(list(map(extreme, views))) for extreme in (torch.amin, torch.amax))
        stride = math.ceil(values.numel() / _MOST_OBSERVED) | 1
        return Excerpt(lows, highs, values.flatten()[::stride].clone())
