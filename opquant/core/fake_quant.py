"""Fake quantizers with gradients: straight through for the values, and as in LSQ for the scale.

torch's learnable fake quantizers take neither blocks nor a gradient for each bound, and wait for the device to check
their zero points.
"""

from typing import Any

import torch
from torch import Tensor


def rounded(values: Tensor, scale: Tensor, lowest: Tensor | float, highest: Tensor | float, clips: bool) -> Tensor:
    """Round `values` to the multiples of `scale` from `lowest` to `highest`, in float32 even under autocast.

    With `clips`, a value beyond those codes gets no gradient. A parameter needs one, or it could never come back.
    """
    return _Round.apply(values.float(), scale, lowest, highest, clips)


def rounded_within(values: Tensor, low: Tensor, high: Tensor, steps: int) -> Tensor:
    """Clip `values` to [low, high] and round them to that range's `steps`, with a gradient for each bound."""
    return _RoundWithin.apply(values, low, high, steps)


class _Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, scale: Tensor, lowest: Any, highest: Any, clips: bool) -> Tensor:
        needs_mask, learns = ctx.needs_input_grad[0] and clips, ctx.needs_input_grad[1]
        steps = values * scale.reciprocal()
        nearest = steps.round() if learns else steps.round_()
        codes = nearest.clamp(lowest, highest) if needs_mask or learns else nearest.clamp_(lowest, highest)
        inside = codes == nearest if needs_mask or learns else None
        slope = codes - torch.where(inside, steps, 0) if learns and inside is not None else None
        ctx.save_for_backward(inside if needs_mask else None, slope)
        ctx.scale_shape = scale.shape
        return codes.mul_(scale)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inside, slope = ctx.saved_tensors
        of_scale = None if slope is None else (gradient * slope).sum_to_size(ctx.scale_shape)
        return gradient if inside is None else torch.where(inside, gradient, 0), of_scale, None, None, None


class _RoundWithin(torch.autograd.Function):
    """Clipping and rounding with an explicit backward pass.

    Autograd's own backward pass through `clamp` with tensor bounds costs more than the layers in between.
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
