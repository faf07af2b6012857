"""The trainer: gradient descent on ranges, biases, scales and codes, through a straight-through estimator.

BRECQ trains one block with it, and distillation the whole model. A range follows LSQ, but is learned as the logarithm
of a factor. A code is learned as a real number, so it can move further than between AdaRound's two neighbours.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from opquant.calibration.blueprint import Activation, Tie
from opquant.calibration.encodings import Choice, Rounded
from opquant.core.fake_quant import fake_quantize_within, round_codes
from opquant.core.formats import Encoding
from opquant.core.in_parts import Rows
from opquant.core.process_group import ProcessGroup
from opquant.engine.executor import Hook
from opquant.engine.fake_quantizer import FakeQuantizer
from opquant.engine.layers import Layer
from opquant.engine.samples import Sample
from opquant.engine.simulation import Simulation
from opquant.planning.plan import Edge, Slot

# How far each kind of parameter could move in a whole run of BRECQ. The learning rates are in proportion to these.
_VALUE_TRAVEL = 0.1  # a code by this share of its format's range, and a bias by this share of its `unit`
_SCALE_TRAVEL = 0.2  # the logarithm of a weight's scales, which were fitted well already
_RANGE_TRAVEL = 2.0  # the logarithm of an activation's bounds, which an outlier may have stretched severalfold
# The share of the updates after which the ranges stop. Any move of a range rounds each value anew, so the other
# parameters need some updates on ranges that stand still.
_RANGES_REST = 0.6
# The furthest that a learned code starts from its integer, in steps. If all codes began in the middle of their rounding
# interval, they would all change at once, and overshoot.
MOST_OFFSET = 0.4

# A function that takes a hook and the tensors which the hook applies, and returns the loss's gradient for each tensor.
Gradients = Callable[[Hook, Sequence[Tensor]], Sequence[Tensor]]


class LearnedRange:
    """A trainable range, which rounds values when called. `stretch` holds the logarithm of a factor on each bound."""

    def __init__(self, sim: Simulation, tie: Tie) -> None:
        self.name, self._steps = tie.name, tie.format.qmax - tie.format.qmin
        self._bounds = torch.tensor(sim.encodings[tie.name].bounds, device=sim.context.device)
        self.stretch = self._bounds.new_zeros(1 if tie.format.symmetric else 2, requires_grad=True)

    def __call__(self, values: Tensor) -> Tensor:
        low, high = self._bounds * self.stretch.exp()
        return fake_quantize_within(values, low, high, self._steps)

    def choice(self) -> Choice:
        low, high = (self._bounds * self.stretch.exp()).tolist()
        return low, high


class LearnedBias:
    """A trainable `shift` of a layer's bias, in multiples of `unit`: one number, or one for each channel."""

    def __init__(self, sim: Simulation, layer: Layer, unit: Tensor | None = None) -> None:
        assert layer.bias is not None and layer.bias_point is not None
        self.name, self.edges = layer.bias_point.name, [(layer.bias, layer.node)]
        self._bias, self._offset = sim.quantized.rounded_constant(layer.bias_point), sim.encodings.offset(self.name)
        self._unit = self._bias.square().mean().sqrt() if unit is None else unit
        self.shift = torch.zeros_like(self._bias)

    @property
    def travels(self) -> dict[Tensor, float]:
        return {self.shift: _VALUE_TRAVEL}

    def values(self) -> Tensor:
        return self._bias + self.shift * self._unit

    def take_gradient(self, values: Tensor, gradient: Tensor) -> None:
        self.shift.grad = gradient.contiguous()  # Adam would divide the factor `unit` out

    def choice(self) -> Choice:
        return self._offset + (self.shift * self._unit).cpu()


class LearnedWeight:
    """A weight's codes as real numbers, which start at `offsets` from the present ones, and a factor on its scales.

    The weight is rounded once per update, outside autograd, which would keep several copies of it for each sample.
    A code's travel is at least `least_travel` steps, since a share of a narrow format's range would not move it.
    """

    def __init__(self, sim: Simulation, calls: Sequence[Layer], offsets: Tensor, least_travel: float) -> None:
        self.name, self.edges = calls[0].weight_point.name, [(call.weight, call.node) for call in calls]
        self._encoding = sim.encodings[self.name].to(sim.context.device)
        self.codes = offsets.to(sim.context.device).add_(sim.encodings.codes(self.name).to(sim.context.device))
        self.codes = self.codes.contiguous()
        self.stretch = torch.zeros_like(self._encoding.channel_scale)
        self._code_travel = max(_VALUE_TRAVEL * self._encoding.format.qmax, least_travel)

    @property
    def travels(self) -> dict[Tensor, float]:
        return {self.codes: self._code_travel, self.stretch: _SCALE_TRAVEL}

    def values(self) -> Tensor:
        return self._encoding.stretched(self.stretch.exp()).dequantize(self._rounded())

    def take_gradient(self, values: Tensor, gradient: Tensor) -> None:
        """Set the gradients of the codes and scales from that of `values`."""
        self.codes.grad = gradient.contiguous()  # Adam would divide the codes' scale out
        axis = self._encoding.format.axis
        rows = (tensor.movedim(axis, 0).reshape(self.stretch.numel(), -1) for tensor in (gradient, values))
        self.stretch.grad = torch.linalg.vecdot(*rows).view_as(self.stretch)

    def choice(self) -> Choice:
        encoding = self._encoding.stretched(self.stretch.exp()).to("cpu")
        return Rounded(encoding, self._rounded().to("cpu", encoding.format.dtype))

    def _rounded(self) -> Tensor:
        return round_codes(self.codes, self._encoding.format.qmin, self._encoding.format.qmax)


class LearnedScales:
    """A factor on each scale of a weight whose codes stay. Calling it dequantizes the weight, under autograd.

    Block scales that lie on a grid of their channel's can only move together.
    """

    def __init__(self, sim: Simulation, calls: Sequence[Layer]) -> None:
        self.name, self.edges = calls[0].weight_point.name, [(call.weight, call.node) for call in calls]
        self._encoding, self._codes = sim.encodings[self.name].to(sim.context.device), sim.encodings.codes(self.name)
        scale = self._encoding.scale
        self.stretch = torch.zeros_like(
            scale[:, :1] if self._encoding.format.block_steps else scale, requires_grad=True
        )

    def __call__(self) -> Tensor:
        return self._stretched(self.stretch).dequantize(self._codes.to(self.stretch.device))

    def choice(self) -> Choice:
        return Rounded(self._stretched(self.stretch.detach()).to("cpu"), self._codes)

    def _stretched(self, stretch: Tensor) -> Encoding:
        format, scale = self._encoding.format, self._encoding.scale * stretch.exp()
        return replace(self._encoding, scale=format.nearest(scale.detach()) + (scale - scale.detach()))


LearnedConstant = LearnedWeight | LearnedBias


def mean_gradients(tensors: Sequence[Tensor], processes: ProcessGroup) -> list[Tensor]:
    """Return the gradients that backward passes have left on `tensors`, averaged over the `processes`."""
    gradients = [torch.zeros_like(x) if x.grad is None else x.grad.nan_to_num_(0, 0, 0) for x in tensors]
    processes.average(gradients)
    return gradients


class Trainer:
    """Adam on some `constants`, `ranges` and `scales` of a simulation, for a given number of `updates`.

    A parameter's learning rate starts at its travel times `rate(span)`, and falls linearly to zero over `span` updates.
    """

    def __init__(
        self,
        sim: Simulation,
        constants: Sequence[LearnedConstant],
        ranges: Sequence[LearnedRange],
        updates: int,
        rate: Callable[[float], float],
        scales: Sequence[LearnedScales] = (),
    ) -> None:
        self._quantized, self._constants, self._ranges = sim.quantized, constants, ranges
        self._scales = scales
        by_travel: dict[float, list[Tensor]] = {}
        for tensor, travel in (pair for constant in constants for pair in constant.travels.items()):
            by_travel.setdefault(travel, []).append(tensor)
        for learned in scales:
            by_travel.setdefault(_SCALE_TRAVEL, []).append(learned.stretch)
        groups = [{"params": tensors, "lr": travel * rate(updates)} for travel, tensors in by_travel.items()]
        spans: list[float] = [updates] * len(groups)
        spans.append(updates * _RANGES_REST)
        groups.append({"params": [learned.stretch for learned in ranges], "lr": _RANGE_TRAVEL * rate(spans[-1])})
        # The second moment must adapt within a hundred updates. The gradients' scale is arbitrary, so no epsilon suits.
        self._optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-20, fused=True)
        fading: list[Callable[[int], float]] = [functools.partial(_faded, span) for span in spans]
        self._schedule = torch.optim.lr_scheduler.LambdaLR(self._optimizer, fading)

    def hook(self) -> Hook:
        """Return the hook that simulates the model with the parameters' present values."""
        return self._hook([constant.values() for constant in self._constants])

    def update(self, gradients: Gradients) -> None:
        """Make one update of all parameters."""
        values = [constant.values().requires_grad_() for constant in self._constants]
        stretches = [learned.stretch for learned in self._ranges] + [learned.stretch for learned in self._scales]
        finite = [gradient.nan_to_num_(0, 0, 0) for gradient in gradients(self._hook(values), [*values, *stretches])]
        for constant, rounded, gradient in zip(self._constants, values, finite, strict=False):
            constant.take_gradient(rounded, gradient)
        for stretch, gradient in zip(stretches, finite[len(values) :], strict=True):
            stretch.grad = gradient
        self._optimizer.step()
        self._schedule.step()
        self._optimizer.zero_grad()

    def choices(self) -> dict[str, Choice]:
        """Return the parameters' present values, for `Workbench.choose`."""
        parameters: list[LearnedRange | LearnedConstant | LearnedScales] = [
            *self._ranges,
            *self._constants,
            *self._scales,
        ]
        return {parameter.name: parameter.choice() for parameter in parameters}

    def _hook(self, values: Sequence[Tensor]) -> Hook:
        pairs = zip(self._constants, values, strict=True)
        operands: dict[Edge, Tensor | LearnedScales] = {edge: each for each in self._scales for edge in each.edges}
        operands |= {edge: tensor for constant, tensor in pairs for edge in constant.edges}
        return _WithLearned(self._quantized, operands, {learned.name: learned for learned in self._ranges})


class _WithLearned(Hook):
    """A hook that rounds as `quantized` does, except for the constants and the ranges that are being learned."""

    def __init__(
        self,
        quantized: FakeQuantizer,
        operands: Mapping[Edge, Tensor | LearnedScales],
        ranges: Mapping[str, LearnedRange],
    ) -> None:
        self._quantized, self._operands, self._ranges = quantized, operands, ranges

    def __call__(self, slot: Slot, value: Any) -> Any:
        point = self._quantized.points.get(slot)
        if isinstance(point, Activation) and point.tie in self._ranges:
            return self._ranges[point.tie](value)
        return self._quantized(slot, value)

    def constant(self, edge: Edge) -> Tensor | None:
        if (learned := self._operands.get(edge)) is None:
            return self._quantized.constant(edge)
        return learned if isinstance(learned, Tensor) else learned()

    def rows(self, edge: Edge) -> Rows | None:
        return None if edge in self._operands else self._quantized.rows(edge)


def shuffled(samples: Sequence[Sample], generator: torch.Generator) -> Iterator[Sample]:
    """Yield the samples without end, in a new order for each pass."""
    while True:
        yield from (samples[index] for index in torch.randperm(len(samples), generator=generator))


def _faded(span: float, update: int) -> float:
    """Return the factor on the learning rate at `update`, which falls linearly to 0 over `span` updates."""
    return max(1 - update / span, 0)
