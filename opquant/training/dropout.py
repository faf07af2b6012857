"""Dropout as a module, which can be switched. As an operator it has its mode written into the graph."""

import torch
from torch import Tensor, nn

from opquant.training.grids import Mode


class Dropout(nn.Module):
    """Stands between two observers of one encoding."""

    def __init__(self, function: str, rate: float, mode: Mode) -> None:
        super().__init__()
        self.function, self.p, self.mode = function, rate, mode

    def forward(self, values: Tensor) -> Tensor:
        return getattr(torch, self.function)(values, self.p, self.mode.training)


class InnerDropout(nn.Module):
    """Gives attention or a recurrent layer that stays whole the argument that turns its own dropout on."""

    def __init__(self, setting: float | bool, mode: Mode) -> None:
        super().__init__()
        self.on, self.off, self.mode = setting, type(setting)(0), mode

    def forward(self) -> float | bool:
        return self.on if self.mode.training else self.off
