"""The ops that TOSA lacks, or computes too roughly, written with those that it has.

They stay whole while a model is calibrated and tuned, since the algorithms and the handling of masks need to see a
norm or a softmax. Converting then replaces each by the function here, which gets its operands dequantized and returns
its result unrounded.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from opquant.backend import arguments, is_dequantize, is_float, read_encoding, readers, stored, value
from opquant.rewrites import Call
from opquant.targets.arm.fixed_point import WIDE_MAX, Arithmetic, Grid, up_to, wide
from opquant.targets.arm.table import is_box_mean

aten = torch.ops.aten

_LONGEST_OPEN_ROW = 2**14  # assumed for a softmax over a dynamic size
_LONGEST_PLAIN_ROW = 128  # beyond this, the terms that an 8-bit exponential drops add up to a share of the sum
_CLIPPED_BY = 8  # the largest factor by which a softmax's results are assumed to exceed their calibrated range
_FEWEST_TURNED_ROWS = 8  # transposing fewer rows does not pay: most lanes of the NPU would stay idle
_EXPONENT_REACH = math.log(2 * WIDE_MAX)  # below minus this, an exponential is less than half a step size
_VARIANCE_RATIO = 2**13  # a norm's largest variance over its least, which is that of one or two step sizes
_PEAK_RATIO, _PEAK_SLACK = 128, 1.0625  # a 16-bit table of 1/x overshoots by 4% at a 128th of its range
# A 16-bit table interpolates between 513 points. Beyond these arguments a function is flat, or equals its argument.
_FLAT_FROM = {aten.sigmoid.default: 12, aten.tanh.default: 6, aten.hardsigmoid.default: 3, aten.erf.default: 3.5}
_STRAIGHT_FROM = {aten.gelu.default: 5, aten.silu.default: 14, aten.hardswish.default: 3}
_MOST_TURNS = 4  # on each side of zero, over which such a table follows a sine to a thousandth


@dataclass(frozen=True)
class Site:
    """An op with the grids of its first operand and of its result."""

    node: Node
    given: Grid
    result: Grid

    def call(self, function: Callable[..., Tensor], *operands: Any) -> Call:
        """Return a call to `function`, which gets an `Arithmetic` before the operands."""
        like = value(self.node.args[0])
        unit = torch.full([1] * like.dim(), WIDE_MAX, dtype=torch.int16, device=like.device)
        return Call(lambda unit, *rest: function(Arithmetic(self.given.bits, unit), *rest), unit, *operands)


def _matmul(site: Site) -> Call:
    """Expand a matmul into `bmm` between quantized reshapes.

    Lowering would add the reshapes itself, but give them no encoding.
    """
    other = Grid.of(read_encoding(site.node.all_input_nodes[-1]))

    def batched(a: Tensor, b: Tensor) -> Tensor:
        batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])

        def stacked(x: Tensor, grid: Grid) -> Tensor:
            x = x if x.shape[:-2] == batch else grid(x.expand(*batch, *x.shape[-2:]))
            return x if x.dim() == 3 else grid(x.reshape(-1, *x.shape[-2:]))

        product = torch.bmm(stacked(a, site.given), stacked(b, other))
        return product if a.dim() == 3 else site.result(product).reshape(*batch, *product.shape[1:])

    return Call(batched, *site.node.args)


def _mean(site: Site) -> Call | None:
    """Expand a mean into a sum and a product, or into a depthwise conv.

    Return `None` for a mean over a dynamic size. Lowering fixes the size, and then calls this again.
    """
    x, axes, keep, _ = arguments(site.node).values()
    count = math.prod(value(x).shape[axis] for axis in axes)

    def mean(do: Arithmetic, x: Tensor) -> Tensor:
        total = wide(site.result.reach * count)(x.sum(axes, True))
        average = total * do.number(1 / count, total)
        return average if keep else site.result(average).squeeze(axes)

    if not isinstance(count, int):
        return None
    return _box_filter(site, keep) if is_box_mean(site.node) else site.call(mean, x)


def _box_filter(site: Site, keep: bool) -> Call:
    """Expand a mean over height and width into a depthwise conv.

    For a sum, Vela would transpose the image in 32 bits.
    """
    image = value(site.node.args[0])
    _, channels, height, width = image.shape
    ones = torch.ones(channels, 1, height, width, dtype=torch.int8, device=image.device)
    scales = torch.full((channels,), 1 / (height * width), device=image.device)

    def mean(x: Tensor, *encoded: Tensor) -> Tensor:
        weight = torch.ops.quantized_decomposed.dequantize_per_channel.default(*encoded, 0, -127, 127, torch.int8)
        average = torch.conv2d(x, weight, None, [1, 1], [0, 0], [1, 1], channels)
        return average if keep else site.result(average).squeeze((2, 3))

    return Call(mean, site.node.args[0], ones, scales, torch.zeros_like(scales, dtype=torch.int32))


def _row_peaks(x: Tensor, grid: Grid) -> Tensor:
    """Return the maximum of each row of `x`.

    Many rows are transposed first, since an Ethos-U finds a maximum along the last axis far more slowly than it
    transposes.
    """
    if x.dim() < 2 or not isinstance(x.shape[-2], int) or x.shape[-2] < _FEWEST_TURNED_ROWS:
        return grid(x.amax(-1, True))
    return grid(grid(grid(x.transpose(-1, -2)).amax(-2, True)).reshape(*x.shape[:-1], 1))


def _exponentials(do: Arithmetic, x: Tensor, grid: Grid, length: int) -> tuple[Tensor, Tensor]:
    """Return `exp(x - peak)` and `peak`, where `peak` is the maximum of each row."""
    peak = _row_peaks(x, grid)
    if do.bits == 16:
        return wide(1)(wide(min(_EXPONENT_REACH, grid.span))(x - peak).exp()), peak
    distances = Grid(8, grid.scale, 127)(x - peak)
    if length <= _LONGEST_PLAIN_ROW:
        return wide(1)(up_to(1, 8)(distances.exp())), peak
    roots = up_to(1, 8)(Grid(8, grid.scale / 2, 127)(distances * do.number(0.5, x)).exp())
    return wide(1)(roots * roots), peak


def _row_length(node: Node) -> int:
    return size if isinstance(size := value(node).shape[-1], int) else _LONGEST_OPEN_ROW


def _softmax(site: Site) -> Call:
    length = _row_length(site.node)

    def softmax(do: Arithmetic, x: Tensor) -> Tensor:
        terms, _ = _exponentials(do, x, site.given, length)
        # A row's largest result is 1/total, so the results' range says how small a total can be.
        least = min(max(1 / (_CLIPPED_BY * site.result.reach), 1), length)
        share = do.inverse(wide(length)(terms.sum(-1, True)), least, length)
        if length > _LONGEST_PLAIN_ROW * least:  # a small total had few codes, so sum once more, near 1
            rest = wide(2)(wide(2 / least)(terms * share).sum(-1, True))
            share = wide(1 / least)(share * do.inverse(rest, 0.8, 2))
        return terms * share

    return site.call(softmax, site.node.args[0])


def _log_softmax(site: Site) -> Call:
    length, reach = _row_length(site.node), site.given.span

    def log_softmax(do: Arithmetic, x: Tensor) -> Tensor:
        terms, peak = _exponentials(do, x, site.given, length)
        offset = do.logarithm(wide(length)(terms.sum(-1, True)), 1, length, math.log(length + 1))
        return wide(min(reach, site.result.reach))(x - peak) - offset

    return site.call(log_softmax, site.node.args[0])


def _norm(site: Site) -> Call:
    named, grid = arguments(site.node), site.given
    width, eps, is_centred = value(site.node).shape[-1], named["eps"], "bias" in named
    gain, shift = _unless_all(named["weight"], 1), _unless_all(named.get("bias"), 0)
    gain_grid = wide(_reach(named["weight"]))
    gain_codes = None if gain is None else (_values(gain) / gain_grid.scale).round().short()

    def mean(do: Arithmetic, x: Tensor, reach: float) -> Tensor:
        return wide(reach)(wide(reach * width)(x.sum(-1, True)) * do.number(1 / width, x))

    def norm(do: Arithmetic, x: Tensor, gain: Tensor | None, shift: Tensor | None) -> Tensor:
        reach, most, floor = grid.reach, grid.reach**2, None
        if is_centred:
            reach, most = grid.span, grid.span**2 / 4
            x = wide(reach)((x if do.bits == 16 else wide(grid.reach)(x)) - mean(do, x, grid.reach))
        most_floor = eps
        if do.bits == 16:  # squares would need 32 bits, so each row is first brought to a peak near 1
            largest = 1 / max(reach / _PEAK_RATIO, math.sqrt(eps))
            lift = wide(largest)(_row_peaks(wide(reach)(x.abs()), wide(reach)).reciprocal())
            x, reach, most, most_floor = wide(_PEAK_SLACK)(x * lift), _PEAK_SLACK, _PEAK_SLACK**2, eps * largest**2
            floor = wide(most_floor)(wide(eps * largest)(lift * do.number(eps, x)) * lift) if eps else None
        variance, most = mean(do, wide(reach**2)(x * x), most), most + most_floor
        if most_floor > wide(most).scale / 2:
            variance = wide(most)(variance + (do.number(eps, x) if floor is None else floor))
        result = x * do.inverse(variance, most / _VARIANCE_RATIO, most, root=True)
        reach = math.sqrt(width)
        if gain is not None:
            result, reach = wide(reach)(result) * gain_grid.values(gain), reach * gain_grid.reach
        if shift is not None:
            result = wide(min(reach, site.result.reach + _reach(named["bias"])))(result) + shift
        return result

    return site.call(norm, site.node.args[0], gain_codes, shift)


def _reach(operand: Node) -> float:
    return Grid.of(read_encoding(operand)).reach


def _values(constant: Node) -> Tensor:
    return read_encoding(constant).dequantize(stored(constant.all_input_nodes[0]))


def _unless_all(constant: Node | None, neutral: float) -> Node | None:
    """Return `constant`, or `None` if it is missing or all its values equal `neutral`.

    A rotated model's norms have a gain of 1, and often no shift.
    """
    if constant is None:
        return None
    values = _values(constant)
    return None if torch.allclose(values, torch.full_like(values, neutral)) else constant


def _divided(do: Arithmetic, dividend: Tensor, reach: float, x: Tensor, grid: Grid, result: Grid) -> Tensor:
    if grid.bounds[0] < 0:
        signs = wide(grid.scale)(x)  # one step, up or down
        dividend = wide(reach)(dividend * wide(1)(signs * do.number(1 / grid.scale, x)))
        x = wide(grid.reach)(x.abs())
    if grid.bits == 8:
        return dividend * do.inverse(x, grid.scale, grid.reach)
    return do.quotient(dividend, x, grid.scale, grid.reach, result.reach)


def _division(site: Site) -> Call:
    divisor = Grid.of(read_encoding(site.node.all_input_nodes[-1]))
    return site.call(lambda do, a, b: _divided(do, a, site.given.reach, b, divisor, site.result), *site.node.args)


def _reciprocal(site: Site) -> Call:
    return site.call(lambda do, x: _divided(do, do.number(1, x), 1, x, site.given, site.result), *site.node.args)


def _inverse_root(site: Site) -> Call:
    least, most, reach = site.given.scale, site.given.reach, site.result.reach
    return site.call(lambda do, x: do.quotient(do.number(1, x), x, least, most, reach, root=True), *site.node.args)


def _logarithm(site: Site) -> Call:
    least = max(site.given.scale, min(math.exp(-site.result.reach), site.given.reach))
    return site.call(lambda do, x: do.logarithm(x, least, site.given.reach, site.result.reach), *site.node.args)


def _rounding(site: Site) -> Call | None:
    """Expand floor, ceil or round into a rescale to a step size of 1, which rounds to nearest.

    A lookup table would interpolate across the function's jumps.
    """
    nudge = 0.5 - min(site.given.scale, 0.5) / 64
    offset = {aten.floor.default: -nudge, aten.ceil.default: nudge}.get(site.node.target, 0.0)  # type: ignore[call-overload]
    return site.call(lambda do, x: Grid(16, 1.0)(do.plus(x, offset)), *site.node.args) if site.given.scale < 1 else None


def _curve(site: Site) -> Call | None:
    """Narrow a lookup table's input range to where its function bends, so that the table's points fall there."""
    op: Any = site.node.target
    lookup = functools.partial(op, **site.node.kwargs)
    growth = math.log(site.result.reach)
    limit = (_FLAT_FROM | _STRAIGHT_FROM).get(op) or max(growth, _EXPONENT_REACH - growth)

    def curve(do: Arithmetic, x: Tensor) -> Tensor:
        if op not in _STRAIGHT_FROM:
            return lookup(wide(limit)(x))
        beyond = wide(site.given.reach)
        return wide(limit)(lookup(wide(limit)(x))) + beyond(beyond(do.plus(x, -limit)).relu())

    return site.call(curve, *site.node.args) if site.given.reach > 2 * limit else None


def _periodic(site: Site) -> Call | None:
    """Subtract the whole turns from the phase of a sine or a cosine, which a table's points could not follow."""
    op: Any = site.node.target

    def within_a_turn(x: Tensor) -> Tensor:
        return op(wide(math.tau)(x - Grid(16, math.tau)(x)))

    return Call(within_a_turn, *site.node.args) if site.given.reach > _MOST_TURNS * math.tau else None


def _clamp(site: Site) -> Call | None:
    """Requantize a clamp's operand to the grid of its result, since TOSA clamps codes."""
    op: Any = site.node.target
    x, *bounds = arguments(site.node).values()
    return None if site.given == site.result else Call(lambda x: op(site.result(x), *bounds), x)


_ALWAYS: dict[object, Callable[[Site], Call | None]] = {
    aten.matmul.default: _matmul,
    aten.mean.dim: _mean,
    aten.div.Tensor: _division,
    **dict.fromkeys((aten.softmax.int, aten._softmax.default, aten._safe_softmax.default), _softmax),
    **dict.fromkeys((aten.log_softmax.int, aten._log_softmax.default), _log_softmax),
    **dict.fromkeys((aten.layer_norm.default, aten.rms_norm.default), _norm),
    **dict.fromkeys((aten.relu.default, aten.hardtanh.default, aten.clamp.default), _clamp),
}
# An 8-bit table has an entry for each code, and so is exact.
_AT_16_BITS: dict[object, Callable[[Site], Call | None]] = {
    aten.reciprocal.default: _reciprocal,
    aten.rsqrt.default: _inverse_root,
    aten.log.default: _logarithm,
    **dict.fromkeys((aten.floor.default, aten.ceil.default, aten.round.default), _rounding),
    **dict.fromkeys((*_FLAT_FROM, *_STRAIGHT_FROM, aten.exp.default), _curve),
    **dict.fromkeys((aten.sin.default, aten.cos.default), _periodic),
}


def expansion(node: Node) -> Call | None:
    """Return the call that replaces a quantized op, or `None` if the op stays as it is."""
    source = node.args[0] if node.args else None
    if node.target is aten.to.dtype:
        return _cast(node)
    if is_dequantize(source) and node.target is aten.argmax.default:  # the partitioner takes it only on integers
        grid = Grid.of(read_encoding(source))
        return Call(lambda x, *settings: grid.codes(x).argmax(*settings), *node.args)
    if not is_dequantize(source) or not is_float(node):
        return None
    site = Site(node, Grid.of(read_encoding(source)), Grid.of(read_encoding(readers(node)[0])))
    expand = _ALWAYS.get(node.target) or (_AT_16_BITS.get(node.target) if site.given.bits == 16 else None)
    return expand(site) if expand and _is_plain(node) else None


def _is_plain(node: Node) -> bool:
    """Tell whether `node` has the form that the rewrites produce.

    An op from another quantizer may not. It is then left for the partitioner to decide on.
    """
    named, rank = arguments(node), value(node).dim()
    if "normalized_shape" in named:
        return len(named["normalized_shape"]) == 1 and is_dequantize(named["weight"]) and named["eps"] is not None
    if node.target in (aten.matmul.default, aten.div.Tensor):
        return all(is_dequantize(operand) and value(operand).dim() == rank for operand in node.args)
    return bool(named["dim"]) if node.target is aten.mean.dim else named.get("dim", -1) in (-1, rank - 1)


def _cast(node: Node) -> Call | None:
    """Expand a cast from integers to float into a dequantize with a step size of 1.

    TOSA's own cast would cut the integers to the result's bits, and not saturate.
    """
    dtype = value(node.args[0]).dtype
    if not is_float(node):  # export adds a check to this overload, which the partitioner takes for a second reader
        return Call(aten._to_copy.default, node.args[0], dtype=value(node).dtype)
    if dtype not in (torch.uint8, torch.int8, torch.int16, torch.int32):
        return None
    limits = torch.iinfo(dtype)
    dequantize = torch.ops.quantized_decomposed.dequantize_per_tensor.default
    return Call(dequantize, node.args[0], 1.0, 0, limits.min, limits.max, dtype)
