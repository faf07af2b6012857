"""The modules around a conv or linear layer in training, which fold its batch norm in and round its constants."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from opquant.calibration.encodings import Choice
from opquant.core.fake_quant import fake_quantize
from opquant.core.formats import Format
from opquant.core.scales import bias_encoding
from opquant.rewrites.norms import affine, scaled
from opquant.training.grids import ActivationGrid, Mode, WeightGrid, floor_for

_LEAST_FACTOR = 1e-6  # a gain of zero must not erase the layer's result before the norm has its statistics

Statistics = Tensor | None  # a norm's gain, shift, running mean and running variance, in that order


@dataclass(frozen=True)
class Folding:
    """A trainable batch norm, folded into its layer with the running statistics, as it will be on the chip.

    The norm is live in training mode, unless it is frozen. Then the folded factor is divided out again, and the batch's
    own statistics are used.
    """

    eps: float
    momentum: float | None
    transposed_groups: int | None
    mode: Mode

    @property
    def is_live(self) -> bool:
        return self.mode.training and not self.mode.norms_frozen

    def factors(self, *statistics: Statistics) -> list[Tensor]:
        """Return the norm's factor and offset per channel, from its running statistics."""
        gain, shift, mean, variance = statistics
        assert mean is not None and variance is not None
        factor, offset = affine(gain, shift, mean.clone(), variance.clone(), self.eps)
        return [
            torch.where(factor.abs() < _LEAST_FACTOR, _LEAST_FACTOR, factor).detach() if self.is_live else factor,
            offset,
        ]

    def folded(self, weight: Tensor, bias: Tensor, *statistics: Statistics) -> tuple[Tensor, Tensor]:
        factor, offset = self.factors(*statistics)
        return scaled(weight, factor, self.transposed_groups), bias * factor + offset


@dataclass(frozen=True)
class Rounding:
    """How one call of a layer rounds its weight and bias.

    `inputs` holds the input grids of all calls that share the weight, with this call's first.
    """

    point: str
    grid: WeightGrid
    inputs: list[ActivationGrid]
    bias: Format | None


class Constants(nn.Module):
    """A module that returns a layer's weight and bias, with the norm folded in and rounded.

    `layer` is the name of the layer's node in the planned graph.
    """

    def __init__(self, layer: str, folding: Folding | None, rounding: Rounding | None) -> None:
        super().__init__()
        self.layer, self.folding, self.rounding = layer, folding, rounding

    def forward(self, weight: Tensor, bias: Tensor | None, *statistics: Statistics) -> tuple[Tensor, Tensor | None]:
        weight, bias = self._folded(weight, bias, *statistics)
        if self.rounding is not None:
            weight, unit = self.rounding.grid(weight, self._floor(bias))
            format = self.rounding.bias
            if bias is not None and format and self.rounding.grid.mode.rounds:
                if format.own_scale:
                    step = bias_encoding(format, bias).scale
                    bias = fake_quantize(bias, step, format.qmin, format.qmax, clips_gradient=False)
                elif self._rounds_bias:
                    step = unit * self.rounding.inputs[0].step().detach()
                    bias = fake_quantize(bias, step, float(format.qmin), float(format.qmax), clips_gradient=False)
        return weight, None if self.folding and self.folding.is_live else bias

    def settle(
        self, choices: dict[str, Choice], weight: Tensor, bias: Tensor | None, *statistics: Statistics
    ) -> tuple[Tensor, Tensor | None]:
        """Return the converted layer's float weight and bias, and store the weight's scales and codes in `choices`."""
        weight, bias = self._folded(weight, bias, *statistics)
        if self.rounding is not None:
            choices[self.rounding.point] = self.rounding.grid.settled(weight, self._floor(bias))
        return weight, bias

    @property
    def _rounds_bias(self) -> bool:
        return self.rounding is not None and bool(self.rounding.inputs) and self.rounding.grid.mode.calibrated

    def _folded(self, weight: Tensor, bias: Tensor | None, *statistics: Statistics) -> tuple[Tensor, Tensor | None]:
        return (
            (weight, bias) if self.folding is None or bias is None else self.folding.folded(weight, bias, *statistics)
        )

    def _floor(self, bias: Tensor | None) -> Tensor | None:
        if bias is None or not (self.rounding and self.rounding.bias and self._rounds_bias):
            return None
        return floor_for(bias, self.rounding.inputs, self.rounding.bias)


class LiveNorm(nn.Module):
    """A module after a layer that normalizes its result by the batch's own statistics, while the norm is live."""

    def __init__(self, folding: Folding) -> None:
        super().__init__()
        self.folding, self.eps, self.momentum = folding, folding.eps, folding.momentum

    def forward(self, result: Tensor, bias: Tensor, count: Tensor | None, *statistics: Statistics) -> Tensor:
        """Undo the folding and apply the norm.

        Without a momentum, all batches weigh the same and `count` counts them.
        """
        if not self.folding.is_live:
            return result
        momentum = self.momentum
        if momentum is None:
            assert count is not None
            momentum = 1 / float(count.add_(1))
        gain, shift, mean, variance = statistics
        shape = (-1, *[1] * (result.dim() - 2))
        unfolded = torch.addcmul(
            bias.view(shape), result, self.folding.factors(*statistics)[0].reciprocal().view(shape)
        )
        return functional.batch_norm(unfolded, mean, variance, gain, shift, True, momentum, self.eps)
