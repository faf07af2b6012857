"""The scales that training rounds with. All are tensors on the model's device, so no step waits for the host."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from opquant.calibration.blueprint import Blueprint, Tie
from opquant.calibration.encodings import Rounded
from opquant.core.fake_quant import rounded
from opquant.core.formats import Encoding, Granularity
from opquant.core.scales import MIN_SCALE, bias_floor

_WIDEST_LEARNED = 8


@dataclass
class Mode:
    """The switches of one prepared model, which all its parts read."""

    training: bool = True
    calibrated: bool = False
    observing: bool = True  # whether this step's activations go into the ranges, if it trains
    ranges_frozen: bool = False
    norms_frozen: bool = False
    rounds: bool = True

    @property
    def tracks(self) -> bool:
        return self.training and not self.ranges_frozen

    @property
    def observes(self) -> bool:
        return (self.tracks and self.observing) or not self.calibrated


class Grid(nn.Module):
    """`log_stretch`, if the scale is learned, is the logarithm of a factor on it."""

    def __init__(self, mode: Mode, learned_shape: torch.Size | None, device: torch.device) -> None:
        super().__init__()
        self.mode = mode
        self.log_stretch = None if learned_shape is None else nn.Parameter(torch.zeros(learned_shape, device=device))

    def stretched(self, scale: Tensor) -> Tensor:
        if self.log_stretch is None:
            return scale
        # Frozen, it stays in the graph with no effect: DDP expects its gradient, and momentum would move it on.
        return scale * (self.log_stretch * (not self.mode.ranges_frozen)).exp()

    def absorb(self) -> None:
        """Move the learned factor into the buffers."""
        if self.log_stretch is not None:
            self.get_buffer("scale").copy_(self.stretched(self.get_buffer("scale")))
            self.log_stretch.zero_()


class ActivationGrid(Grid):
    scale: Tensor
    zero_point: Tensor

    def __init__(self, blueprint: Blueprint, tie: Tie, mode: Mode, learn: bool, device: torch.device) -> None:
        is_free = tie.fixed is None and tie.mask is None and not tie.floors and not tie.min_scale
        varies = not all(source.is_constant for source in blueprint.sources(tie))
        learns = learn and is_free and varies and tie.format.bits <= _WIDEST_LEARNED
        super().__init__(mode, torch.Size() if learns else None, device)
        self.tie, self.format = tie, tie.format
        self.steps_of: tuple[ActivationGrid, ...] = ()  # in a tuple, so that it does not become a submodule
        self.register_buffer("scale", torch.ones((), device=device))
        self.register_buffer("zero_point", torch.zeros((), device=device))

    def forward(self, values: Tensor, clips: bool) -> Tensor:
        scale = self.step()
        if not (self.mode.calibrated and self.mode.rounds):
            return values.float() + 0 * scale
        return rounded(values, scale, self.format.qmin - self.zero_point, self.format.qmax - self.zero_point, clips)

    @property
    def is_clamped(self) -> bool:
        return any(math.isfinite(bound) and bound for bound in self.tie.bounds)

    def step(self) -> Tensor:
        return self.format.snapped(self._scale())

    def fit(self, encoding: Encoding) -> None:
        # New tensors, since the backward pass of this step still needs the old ones.
        self.scale, self.zero_point = (
            self.scale.new_tensor(x) for x in (float(encoding.scale), int(encoding.zero_point))
        )

    def encoding(self) -> Encoding:
        return Encoding(self.format, self._scale().detach().cpu(), int(self.zero_point))

    def _scale(self) -> Tensor:
        return self.steps_of[0].step().detach() if self.steps_of else self.stretched(self.scale)

    def stretched(self, scale: Tensor) -> Tensor:
        """A backend may leave a clamp to the grid, which therefore must not grow past its bounds."""
        if self.log_stretch is None:
            return scale
        (low, high), format = self.tie.bounds, self.format
        caps = abs(low) / (self.zero_point - format.qmin), abs(high) / (format.qmax - self.zero_point)
        cap = torch.minimum(*(each.nan_to_num(torch.inf, torch.inf) for each in caps))
        return super().stretched(scale).clamp(max=torch.maximum(cap, scale))


class WeightGrid(Grid):
    """`scale` is relative to each channel's largest weight, so that it follows the weights and their norm's factor."""

    scale: Tensor
    reach: Tensor
    blocks: Tensor  # each block's scale, in steps of its channel's accumulator
    zero_point: Tensor | None

    def __init__(self, encoding: Encoding, weight: Tensor, mode: Mode, learn: bool) -> None:
        self.format = format = encoding.format
        unit = encoding.channel_scale.to(weight.device)
        super().__init__(mode, unit.shape if learn and format.bits <= _WIDEST_LEARNED else None, weight.device)
        reach, per_unit = self._reach(weight), encoding.scale.to(weight.device) / unit.reshape(self._per_channel)
        self.register_buffer("reach", reach)
        self.register_buffer("blocks", per_unit.round() if format.block_steps else per_unit)
        plain = 1 / (format.qmax * (format.block_steps or 1))
        self.register_buffer("scale", torch.where(reach > 0, unit / reach, plain))
        self.register_buffer(
            "zero_point", None if format.symmetric else encoding.zero_points.to(weight.device, copy=True)
        )

    def forward(self, weight: Tensor, floor: Tensor | None) -> tuple[Tensor, Tensor]:
        """The rounded weight, and the step of each channel's accumulator per unit of input."""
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
        zero = 0 if self.zero_point is None else self.zero_point.reshape(shape)
        on_grid = rounded(grouped, scale.reshape(shape), format.qmin - zero, format.qmax - zero, False)
        return on_grid.view_as(weight), unit.detach()

    def settled(self, weight: Tensor, floor: Tensor | None) -> Rounded:
        zero = 0 if self.zero_point is None else self.zero_point if self.zero_point.dim() else int(self.zero_point)
        encoding = Encoding(self.format, self._scales(self._unit(weight, floor)), zero)
        return Rounded(encoding.to("cpu"), encoding.quantize(self(weight, floor)[0]))

    @property
    def _per_channel(self) -> tuple[int, ...]:
        return {Granularity.TENSOR: (), Granularity.CHANNEL: (-1,), Granularity.BLOCK: (-1, 1)}[self.format.granularity]

    def _scales(self, unit: Tensor) -> Tensor:
        return self.format.snapped(unit.reshape(self._per_channel) * self.blocks)

    def _reach(self, weight: Tensor) -> Tensor:
        magnitudes = weight.detach().abs()
        if self.format.granularity is Granularity.TENSOR:
            return magnitudes.amax()
        return magnitudes.amax([axis for axis in range(weight.dim()) if axis != self.format.axis])

    def _unit(self, weight: Tensor, floor: Tensor | None) -> Tensor:
        reach = self.reach.clone() if self.mode.ranges_frozen else self._reach(weight)
        # An all-zero channel is exact at any scale; that of its neighbours is one the backend can rescale.
        reach = torch.where(reach > 0, reach, torch.where(reach.amax() > 0, reach.amax(), 1))
        unit = (self.stretched(self.scale) * reach).clamp_min(MIN_SCALE)
        return self.format.snapped(
            unit if floor is None else torch.maximum(unit, floor if unit.dim() else floor.amax())
        )


def floor_for(bias: Tensor, inputs: list[ActivationGrid]) -> Tensor:
    """The least accumulator step at which `bias` fits in each call of its layer."""
    finest = torch.stack([grid.step().detach() for grid in inputs]).amin()
    return bias_floor(bias.detach(), finest)
