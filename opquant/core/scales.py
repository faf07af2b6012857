"""Computing encodings from ranges, weights and biases."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from opquant.core import grids
from opquant.core.constants import row_slices
from opquant.core.formats import Encoding, Format, Granularity

# A product of two scales must stay a normal float32.
MIN_SCALE = 2.0**-60
# Half of int32, which leaves the accumulator room for the products.
BIAS_CODE_LIMIT = 2**30
# Clipping a weight pays only where the grid is this coarse.
_WIDEST_CLIPPED_WEIGHT = 4
_CLIP_STEP, _CLIP_STEPS = 0.04, 18  # the spacing and number of the ratios by which a weight's range may be clipped
# The largest 16-bit weight that splits into two signed bytes, as a chip with 8-bit multipliers needs. It costs 0.03 dB.
_TWO_BYTES = 0x7F7F
_HUGE = 2**26  # values; such a weight is not converted to float32 all at once
_VALUES_IN_CACHE = 2**16  # with its two temporaries, a part fits the L2 cache of a CPU


def range_encoding(format: Format, low: float, high: float) -> Encoding:
    """Return the finest per-tensor encoding that holds `low`, `high` and an exact zero."""
    low, high = min(low, 0.0), max(high, 0.0)
    if low == high:
        # Nothing but zeros was seen. A unit range keeps the neighbours' rescaling factors sane.
        low, high = -1.0, 1.0
    if format.symmetric:
        return _per_tensor(format, max(low / format.qmin, high / format.qmax), 0)
    steps = format.qmax - format.qmin
    below = round(steps * -low / (high - low))
    # Rounding the zero point shifts the range, so the scale is fitted afterwards. A side that is
    # narrower than half a step size needs no code of its own.
    scale = max(-low / below if below else 0.0, high / (steps - below) if below < steps else 0.0)
    return _per_tensor(format, scale, format.qmin + below)


def fixed_encoding(format: Format, low: float, high: float) -> Encoding:
    """Return the encoding that cuts a known range into `2**bits` intervals, as lookup tables do."""
    if format.symmetric or not low <= 0 < high:
        return range_encoding(format, low, high)
    scale = (high - low) / 2**format.bits
    return _per_tensor(format, scale, format.qmin + round(-low / scale))


def bias_limit(format: Format) -> int:
    """Return the largest code that a bias may need. A format's last codes are a margin for the scales' rounding."""
    return min(max(format.qmax - 1 - (format.qmax >> 10), 1), BIAS_CODE_LIMIT)


def bias_floor(bias: Tensor, input_scale: Tensor | float, limit: int = BIAS_CODE_LIMIT) -> Tensor:
    """Return the smallest accumulator scale, per output channel, at which no code of `bias` exceeds `limit`."""
    return (bias.double().abs() / (input_scale * limit)).float()


def bias_encoding(format: Format, bias: Tensor) -> Encoding:
    """Return the encoding of a bias that has scales of its own."""
    reach = bias.detach().abs()
    reach = reach.max() if format.granularity is Granularity.TENSOR else reach.where(reach > 0, reach.max())
    return Encoding(format, (reach.float() / bias_limit(format)).clamp_min(MIN_SCALE))


def weight_encoding(
    format: Format, weight: Tensor, floor: Tensor | None = None, importance: Tensor | None = None
) -> Encoding:
    """Return an encoding for `weight`, with no channel's accumulator scale below `floor`.

    `importance`, which broadcasts to the weight's shape, multiplies each value's squared error. A weight that lies on a
    grid already keeps that grid's step sizes wherever they lose less, and so its codes if the format holds them.
    """
    is_by_row = format.granularity is not Granularity.TENSOR and not format.axis and format.symmetric
    if is_by_row and weight.numel() > _HUGE and len(weight) > 1 and floor is None and importance is None:
        return Encoding(
            format, torch.cat([weight_encoding(format, weight[rows]).scale for rows in row_slices(weight.shape)])
        )
    groups = _grouped(format, weight.float())
    emphasis = None if importance is None else _grouped(format, importance.sqrt().expand_as(weight))
    low, high = groups.amin(-1).clamp_max(0), groups.amax(-1).clamp_min(0)
    steps_found = grids.step_sizes(groups.detach()) if format.symmetric and grids.is_on_grid(groups) else None
    signs = None
    if format.half_scales and format.qmin < -format.qmax:
        # A negative scale mirrors a group, so that its largest value gets the code that has no opposite.
        fits = False if steps_found is None else high < (format.qmax + grids.SLACK) * steps_found
        signs = torch.where((high <= -low) | fits, 1.0, -1.0)
        groups, low, high = groups * signs[..., None], low.where(signs > 0, -high), high.where(signs > 0, -low)
    if format.symmetric:
        zero, scale = None, torch.maximum(low / format.qmin, high / (_TWO_BYTES if format.bits == 16 else format.qmax))
    else:
        steps = format.qmax - format.qmin
        below = (steps * low / (low - high)).nan_to_num(0).round()
        sides = (-low / below).nan_to_num(0, 0, 0), (high / (steps - below)).nan_to_num(0, 0, 0)
        zero, scale = format.qmin + below, torch.maximum(*sides)

    def least_error(candidates: list[Tensor]) -> Tensor:
        return _least_error(format, groups, zero, candidates, emphasis)

    if format.bits <= _WIDEST_CLIPPED_WEIGHT:
        # Each third ratio is tried, and then the neighbours of the best.
        whole = scale
        scale = least_error([format.snapped(whole * (1 - _CLIP_STEP * step)) for step in range(1, _CLIP_STEPS, 3)])
        scale = least_error([format.snapped(scale + whole * (_CLIP_STEP * step)) for step in (1, 0, -1)])
    if steps_found is not None:
        scale = least_error([format.nearest(steps_found).where(steps_found > 0, scale), format.snapped(scale)])
    # An all-zero channel is exact at any scale. It takes the largest of the others, which the backend can rescale.
    idle = scale.amax(1, keepdim=True) == 0
    scale = torch.where(idle, scale.max() if scale.any() else 1 / format.qmax, scale).clamp_min(MIN_SCALE)
    least = scale.new_zeros(()) if floor is None else floor.to(scale.device)
    if format.granularity is Granularity.TENSOR:
        return Encoding(format, torch.maximum(scale, least.max()).reshape(()), 0 if zero is None else int(zero))
    least = least.reshape(-1, 1)
    if format.block_steps is not None:
        scale = _on_block_grid(format.block_steps, scale, least, least_error)
    else:
        scale = torch.maximum(scale, least)
    scale = scale if signs is None else scale * signs
    shape = scale.shape[:1] if format.granularity is Granularity.CHANNEL else scale.shape
    return Encoding(format, scale.reshape(shape), 0 if zero is None else zero.int().reshape(shape))


def weight_codes(encoding: Encoding, weight: Tensor) -> Tensor:
    """Round `weight` to nearest, except that each kernel's errors are made to cancel.

    A kernel's inputs are neighbours and so much alike, which lets its errors add up. Where their sum exceeds half a
    step, the weights closest to a tie are rounded the other way.
    """
    codes = encoding.quantize(weight)
    if math.prod(weight.shape[2:]) == 1:
        return codes
    kernels = codes.reshape(-1, math.prod(weight.shape[2:]))
    errors = kernels - encoding.exact_codes(weight).clamp(encoding.format.qmin, encoding.format.qmax).reshape(
        kernels.shape
    )
    excess = errors.sum(1).round()
    while len(rows := excess.nonzero().flatten()):
        direction = excess[rows].sign()
        taps = (errors[rows] * direction[:, None]).argmax(1)
        kernels[rows, taps] = (kernels[rows, taps] - direction).to(codes.dtype)
        errors[rows, taps] -= direction
        excess[rows] -= direction
    return kernels.reshape(weight.shape)


def _per_tensor(format: Format, scale: float, zero_point: int) -> Encoding:
    return Encoding(format, torch.tensor(max(scale, MIN_SCALE), dtype=torch.float32), zero_point)


def _grouped(format: Format, weight: Tensor) -> Tensor:
    """Return `weight` in the shape (channels, groups, values), where each group has one scale."""
    if format.granularity is Granularity.TENSOR:
        return weight.reshape(1, 1, -1)
    rows = weight.movedim(format.axis, 0)
    blocks = 1 if format.block_size is None else rows.shape[1] // format.block_size
    return rows.reshape(len(rows), blocks, -1)


def _least_error(
    format: Format, groups: Tensor, zero: Tensor | None, candidates: list[Tensor], emphasis: Tensor | None
) -> Tensor:
    """Return, for each group, the scale among `candidates` with the least squared error."""

    def error(scale: Tensor, part: slice) -> Tensor:
        exact = groups[part] * scale[part].clamp_min(MIN_SCALE).reciprocal().unsqueeze(-1)
        exact = exact if zero is None else exact.add_(zero[part].unsqueeze(-1))
        missed = exact.round().clamp_(format.qmin, format.qmax).sub_(exact)
        return (
            torch.linalg.vector_norm(missed if emphasis is None else missed.mul_(emphasis[part]), dim=-1) * scale[part]
        )

    rows = max(_VALUES_IN_CACHE // groups[0].numel(), 1) if groups.is_cpu else len(groups)
    parts = [slice(start, start + rows) for start in range(0, len(groups), rows)]
    best = torch.cat([torch.stack([error(scale, part) for scale in candidates]).argmin(0) for part in parts])
    return torch.stack(candidates).gather(0, best[None]).squeeze(0)


def _on_block_grid(steps: int, scale: Tensor, least: Tensor, least_error: Callable[[list[Tensor]], Tensor]) -> Tensor:
    """Return the block scales as whole multiples, from 1 to `steps`, of one unit per channel (LPBQ)."""
    largest, where = scale.max(1, keepdim=True)
    unit = torch.maximum(largest / steps, least)
    multiples = [(scale / unit).floor().clamp(1, steps), (scale / unit).ceil().clamp(1, steps)]
    chosen = least_error([multiple * unit for multiple in multiples])
    # The backend recovers the unit from the largest scale, so one block must have the largest multiple.
    return chosen.scatter(1, where, unit * steps)
