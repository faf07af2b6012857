"""The scales that training rounds with. All are tensors on the model's device, so no training step waits for the host.

They are floats, and change in place, so that a copy of the model can hold their moving average.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from opquant.calibration.blueprint import Blueprint, Tie
from opquant.calibration.encodings import Rounded
from opquant.core.fake_quant import fake_quantize
from opquant.core.formats import Encoding, Format, Granularity
from opquant.core.scales import MIN_SCALE, bias_floor, bias_limit
from opquant.training.sharding import whole

_WIDEST_LEARNED = 8  # bits; the scale of a wider format is never learned


@dataclass
class Mode:
    """The switches of one prepared model, which all its parts read."""

    training: bool = True
    calibrated: bool = False
    observing: bool = True  # whether this step's activations update the ranges, in training mode
    ranges_frozen: bool = False
    norms_frozen: bool = False
    rounds: bool = True

    @property
    def tracks(self) -> bool:
        """Whether the ranges follow the data: the model is in training mode, and they are not frozen."""
        return self.training and not self.ranges_frozen

    @property
    def observes(self) -> bool:
        """Whether this step's activations are added to the statistics."""
        return (self.tracks and self.observing) or not self.calibrated


class Grid(nn.Module):
    """The base class of a scale in training. If the scale is learned, `log_stretch` is the logarithm of a factor on it.

    `held_stretch` is a copy of `log_stretch`. It is used instead while the ranges are frozen, since the optimizer's
    momentum keeps moving the parameter.
    """

    scale: Tensor
    held_stretch: Tensor

    def __init__(self, mode: Mode, learned_shape: torch.Size | None, device: torch.device) -> None:
        super().__init__()
        self.mode = mode
        self.log_stretch = None
        if learned_shape is not None:
            self.log_stretch = nn.Parameter(torch.zeros(learned_shape or 1, device=device))  # FSDP takes no scalar
            self.register_buffer("held_stretch", torch.zeros(learned_shape, device=device))

    def stretched(self, scale: Tensor) -> Tensor:
        """Return `scale` times the learned factor, if there is one."""
        if self.log_stretch is None:
            return scale
        learned = self.log_stretch.float().reshape(scale.shape)
        # A frozen parameter stays in the autograd graph with no effect, since DDP expects its gradient.
        return scale * (self.held_stretch + 0 * learned if self.mode.ranges_frozen else learned).exp()

    def hold(self) -> None:
        """Bring `held_stretch` up to date, and leave the scale in effect as it is."""
        if self.log_stretch is not None:
            learned = whole(self.log_stretch).reshape(self.scale.shape)
            if self.mode.ranges_frozen:
                self.scale.mul_((self.held_stretch - learned).exp())
            self.held_stretch.copy_(learned)


class ActivationGrid(Grid):
    """The scale and zero point of one tie in training.

    All buffers are 0 until the first `fit`, which sets `fitted` to 1. The scale and zero point are read as their ratio
    to `fitted`, so a moving average that began before the first step is not biased towards those zeros.
    """

    zero_point: Tensor
    fitted: Tensor

    def __init__(self, blueprint: Blueprint, tie: Tie, mode: Mode, learn: bool, device: torch.device) -> None:
        is_free = tie.fixed is None and tie.mask is None and not tie.floors and not tie.min_scale
        varies = not all(source.is_constant for source in blueprint.sources(tie))
        learns = learn and is_free and varies and tie.format.bits <= _WIDEST_LEARNED
        super().__init__(mode, torch.Size() if learns else None, device)
        self.tie, self.format = tie, tie.format
        self._fixed_scale = None if tie.fixed is None else float(tie.fixed.scale)
        self.steps_of: tuple[ActivationGrid, ...] = ()  # in a tuple, so that it does not become a submodule
        for name in ("scale", "zero_point", "fitted"):
            self.register_buffer(name, torch.zeros((), device=device))

    def forward(self, values: Tensor, clips: bool) -> Tensor:
        scale = self.step()
        if not (self.mode.calibrated and self.mode.rounds):
            return values.float() + 0 * scale
        zero = self._zero()
        return fake_quantize(values, scale, self.format.qmin - zero, self.format.qmax - zero, clips_gradient=clips)

    @property
    def is_clamped(self) -> bool:
        return any(math.isfinite(bound) and bound for bound in self.tie.bounds)

    def step(self) -> Tensor:
        return self.format.snapped(self._scale())

    def fit(self, encoding: Encoding) -> None:
        # Writing to `.data` hides the change from autograd, whose backward pass for this step is still to come.
        self.scale.data.fill_(float(encoding.scale))
        self.zero_point.data.fill_(int(encoding.zero_point))
        self.fitted.data.fill_(1)

    def encoding(self) -> Encoding:
        return Encoding(self.format, self._scale().detach().cpu(), int(self._zero()))

    def _scale(self) -> Tensor:
        if self.steps_of:
            return self.steps_of[0].step().detach()
        if self._fixed_scale is not None:  # to the last bit, which averaging would not keep
            return torch.full_like(self.scale, self._fixed_scale)
        return self.stretched((self.scale / self.fitted).nan_to_num(1))

    def _zero(self) -> Tensor:
        return (self.zero_point / self.fitted).nan_to_num(0).round()

    def stretched(self, scale: Tensor) -> Tensor:
        """Return `scale` times the learned factor, capped so that the grid does not grow past the tie's bounds.

        A backend may drop a clamp and rely on the grid's range instead.
        """
        if self.log_stretch is None:
            return scale
        (low, high), format, zero = self.tie.bounds, self.format, self._zero()
        caps = abs(low) / (zero - format.qmin), abs(high) / (format.qmax - zero)
        cap = torch.minimum(*(side.nan_to_num(torch.inf, torch.inf) for side in caps))
        return super().stretched(scale).clamp(max=torch.maximum(cap, scale))


class WeightGrid(Grid):
    """The scales of one weight in training.

    `scale` is relative to `reach`, each channel's largest magnitude, so that it follows both the weights and the factor
    of a folded norm.
    """

    reach: Tensor
    blocks: Tensor  # each block's scale, in multiples of its channel's accumulator scale
    zero_point: Tensor | None

    def __init__(self, encoding: Encoding, weight: Tensor, mode: Mode, learn: bool) -> None:
        self.format = format = encoding.format
        unit = encoding.channel_scale.to(weight.device)
        super().__init__(mode, unit.shape if learn and format.bits <= _WIDEST_LEARNED else None, weight.device)
        reach, per_unit = self._reach(weight), encoding.scale.to(weight.device) / unit.reshape(self._per_channel)
        self.register_buffer("reach", reach)
        self.register_buffer("blocks", per_unit)
        plain = 1 / (format.qmax * (format.block_steps or 1))
        self.register_buffer("scale", torch.where(reach > 0, unit / reach, plain))
        self.register_buffer("zero_point", None if format.symmetric else encoding.zero_points.to(reach))

    def forward(self, weight: Tensor, floor: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the rounded weight, and the scale of each channel's accumulator per unit of input."""
        unit = self._unit(weight, floor)
        if self.mode.tracks:
            self.reach.copy_(self._reach(weight))
        if not self.mode.rounds:
            return weight + 0 * unit.sum(), unit.detach()
        scale, format = self._scales(unit), self.format
        if format.block_size is not None:
            grouped, shape = weight.reshape(*scale.shape, -1), (*scale.shape, 1)
        else:
            grouped, shape = weight, (-1, *[1] * (weight.dim() - 1 - format.axis))
        zero = 0 if self.zero_point is None else self.zero_point.round().reshape(shape)
        lowest, highest = format.qmin - zero, format.qmax - zero
        on_grid = fake_quantize(grouped, scale.reshape(shape), lowest, highest, clips_gradient=False)
        return on_grid.view_as(weight), unit.detach()

    def settled(self, weight: Tensor, floor: Tensor | None) -> Rounded:
        """Return the weight's final encoding and codes, for the converted graph."""
        zero = torch.tensor(0) if self.zero_point is None else self.zero_point.round().int()
        encoding = Encoding(self.format, self._scales(self._unit(weight, floor)), zero if zero.dim() else int(zero))
        return Rounded(encoding.to("cpu"), encoding.quantize(self(weight, floor)[0]))

    @property
    def _per_channel(self) -> tuple[int, ...]:
        return {Granularity.TENSOR: (), Granularity.CHANNEL: (-1,), Granularity.BLOCK: (-1, 1)}[self.format.granularity]

    def _scales(self, unit: Tensor) -> Tensor:
        blocks = self.blocks.round() if self.format.block_steps else self.blocks
        return self.format.snapped(unit.reshape(self._per_channel) * blocks)

    def _reach(self, weight: Tensor) -> Tensor:
        magnitudes = weight.detach().abs()
        if self.format.granularity is Granularity.TENSOR:
            return magnitudes.amax()
        return magnitudes.amax([axis for axis in range(weight.dim()) if axis != self.format.axis])

    def _unit(self, weight: Tensor, floor: Tensor | None) -> Tensor:
        """Return the scale of each channel, or of the whole tensor, raised to at least `floor`."""
        reach = self.reach.clone() if self.mode.ranges_frozen else self._reach(weight)
        # An all-zero channel is exact at any scale. It takes the largest channel's, which the backend can rescale.
        reach = torch.where(reach > 0, reach, torch.where(reach.amax() > 0, reach.amax(), 1))
        unit = (self.stretched(self.scale) * reach).clamp_min(MIN_SCALE)
        return self.format.snapped(
            unit if floor is None else torch.maximum(unit, floor if unit.dim() else floor.amax())
        )


def floor_for(bias: Tensor, inputs: list[ActivationGrid], format: Format) -> Tensor:
    """Return the least weight scale at which `bias` fits its format in each call of its layer."""
    finest = torch.stack([grid.step().detach() for grid in inputs]).amin()
    return bias_floor(bias.detach(), finest, bias_limit(format))
