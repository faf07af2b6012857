"""The fake quantizer, which rounds float values to a grid and returns them as floats.

The simulation of a converted graph, QAT and the algorithms that train ranges or codes all round here.
`Encoding.quantize` is the real quantizer, which returns the integers that a model stores.

torch's own learnable fake quantizers take neither blocks nor a gradient for each bound, and wait for the device to
check their zero points.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Rounding = Callable[[Tensor], Tensor]
"""A function that rounds values, given in units of the scale, to codes. It may overwrite its argument."""

NEAREST: Rounding = Tensor.round_  # ties go to the even code


def fake_quantize(
    values: Tensor,
    scale: Tensor | float,
    lowest: Tensor | float,
    highest: Tensor | float,
    *,
    clips_gradient: bool = True,
    rounding: Rounding = NEAREST,
) -> Tensor:
    """Round `values` to multiples of `scale`, from `lowest` to `highest` times it, in float32 even under autocast.

    `lowest` and `highest` are the format's limits minus the zero point. The gradient passes straight through to the
    values, and reaches a learned `scale` as in LSQ. A value that saturates gets none, unless `clips_gradient` is false.
    A weight needs that gradient, or it could never come back into range.
    """
    values = values.float()
    if _needs_gradient(values) or _needs_gradient(scale):
        return _FakeQuantize.apply(values, scale, lowest, highest, clips_gradient, rounding)
    return rounding(values * (1 / scale)).clamp_(lowest, highest).mul_(scale)  # type: ignore[arg-type]


def fake_quantize_within(values: Tensor, low: Tensor, high: Tensor, steps: int) -> Tensor:
    """Clip `values` to the learned range [low, high], and round them to a grid that cuts it into `steps` intervals.

    Each bound gets the gradient of the values that it clips, and its part of the gradient of the scale.
    """
    return _FakeQuantizeWithin.apply(values, low, high, steps)


def round_codes(codes: Tensor, lowest: float, highest: float, rounding: Rounding = NEAREST) -> Tensor:
    """Saturate and round real-valued `codes`. The gradient passes straight through to those within the limits."""
    bounded = codes.clamp(lowest, highest)
    if not bounded.requires_grad:
        return rounding(bounded)
    return bounded + (rounding(bounded.detach().clone()) - bounded.detach())


def _needs_gradient(operand: Tensor | float) -> bool:
    return torch.is_grad_enabled() and isinstance(operand, Tensor) and operand.requires_grad


class _FakeQuantize(torch.autograd.Function):
    """`fake_quantize` with its backward pass, which keeps only a mask for the values and a slope for the scale."""

    @staticmethod
    def forward(
        ctx: Any, values: Tensor, scale: Any, lowest: Any, highest: Any, clips_gradient: bool, rounding: Rounding
    ) -> Tensor:
        needs_mask, learns_scale = ctx.needs_input_grad[0] and clips_gradient, ctx.needs_input_grad[1]
        steps = values * (1 / scale)
        unbounded = rounding(steps.clone() if learns_scale else steps)
        inside = slope = None
        if needs_mask or learns_scale:
            codes = unbounded.clamp(lowest, highest)
            inside = codes == unbounded
            if learns_scale:
                slope, ctx.scale_shape = codes - torch.where(inside, steps, 0), scale.shape
        else:
            codes = unbounded.clamp_(lowest, highest)
        ctx.save_for_backward(inside if needs_mask else None, slope)
        return codes.mul_(scale)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inside, slope = ctx.saved_tensors
        of_values = gradient if inside is None else torch.where(inside, gradient, 0)
        of_scale = None if slope is None else (gradient * slope).sum_to_size(ctx.scale_shape)
        return of_values, of_scale, None, None, None, None


class _FakeQuantizeWithin(torch.autograd.Function):
    """`fake_quantize_within` with its backward pass, in which clipping and rounding are fused for speed.

    Autograd's own backward pass through `clamp` with tensor bounds costs more than the layers in between, and a
    separate clip before `_FakeQuantize` takes about half as long again as this.
    """

    @staticmethod
    def forward(ctx: Any, values: Tensor, low: Tensor, high: Tensor, steps: int) -> Tensor:
        scale = float(high - low) / steps
        exact = values * (1 / scale)
        clipped = exact.clamp(float(low) / scale, float(high) / scale)
        codes = clipped.round()
        ctx.save_for_backward(exact.sub_(clipped).sign_(), clipped.sub_(codes))
        ctx.steps = steps
        return codes.mul_(scale)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        side, excess = ctx.saved_tensors
        of_width, outside = -_dot(gradient, excess) / ctx.steps, gradient * side
        difference, both = outside.sum(), _dot(outside, side)
        inside = torch.addcmul(gradient, outside, side, value=-1, out=outside)
        return inside, (both - difference) / 2 - of_width, (both + difference) / 2 + of_width, None


def _dot(first: Tensor, second: Tensor) -> Tensor:
    """Return the sum of the elementwise products, in one pass if both tensors are contiguous."""
    are_plain = first.is_contiguous() and second.is_contiguous()
    return first.flatten() @ second.flatten() if are_plain else (first * second).sum()
