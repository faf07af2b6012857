"""Elementwise operators: scalars become constants, operands get one rank and type, and functions are composed."""

import math
from collections.abc import Callable
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.fx import Node

from opquant.core import graph as fx
from opquant.core.schemes import Scheme
from opquant.rewrites.cleanup import CASTS, same_shape
from opquant.rewrites.engine import Rewrite, pattern, replaces
from opquant.rewrites.splice import Call

__all__ = ["REWRITES", "simple_power", "uniform_operands", "without_alpha"]

aten = torch.ops.aten

_COMPARISONS = (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge)
_ARITHMETIC = (aten.add, aten.sub, aten.mul, aten.div)
# Each overload with a scalar operand, and the one that takes a tensor in its place.
_TENSOR_FORMS = {
    **{overload: op.Tensor for op in (*_ARITHMETIC, *_COMPARISONS) for overload in (op.Scalar, op.Tensor)},
    **dict.fromkeys((aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor), aten.pow.Tensor_Tensor),
    **{getattr(aten.where, name): aten.where.self for name in ("self", "ScalarSelf", "ScalarOther", "Scalar")},
    **{op: op for op in (aten.maximum.default, aten.minimum.default)},
}
_NEUTRAL: dict[object, int] = {aten.add.Tensor: 0, aten.sub.Tensor: 0, aten.mul.Tensor: 1, aten.div.Tensor: 1}
_LARGEST_UNROLLED_POWER = 4


def _is_number(operand: object) -> TypeGuard[float]:
    return isinstance(operand, bool | int | float)


def _on_floats(node: Node, scheme: Scheme) -> bool:
    return fx.is_float(node)


@pattern(aten.add.Tensor, aten.add.Scalar, aten.sub.Tensor, aten.sub.Scalar, aten.rsub.Tensor, aten.rsub.Scalar)
def without_alpha(node: Node, scheme: Scheme) -> Call | None:
    """Rewrite an add, sub or rsub as a plain add or sub, with `alpha` multiplied into the second operand."""
    first, second, alpha = fx.arguments(node).values()
    packet = node.target.overloadpacket  # type: ignore[union-attr]
    if packet is aten.rsub:
        packet, first, second = aten.sub, second, first
    elif alpha == 1:
        return None

    def plain(first: Any, second: Any, like: Tensor) -> Tensor:
        if not isinstance(first, Tensor):
            first = torch.full((), first, dtype=torch.result_type(like, first), device=like.device)
        return packet.Tensor(first, second if alpha == 1 else second * alpha)

    return Call(plain, first, second, node.args[0])


@pattern(*_NEUTRAL)
def neutral_operand(node: Node, scheme: Scheme) -> Node | None:
    """Drop an addition or subtraction of 0, or a multiplication or division by 1."""
    first, second = node.args
    neutral = _is_number(second) and second == _NEUTRAL[node.target]
    return first if neutral and fx.is_tensor(first) and fx.value(first).dtype == fx.value(node).dtype else None


@pattern(aten.add.Tensor, aten.mul.Tensor)
def zero_operand(node: Node, scheme: Scheme) -> Node | None:
    """Drop a sum or product with a constant of zeros, such as the first state of a recurrent layer.

    A tensor that is always zero has no range to observe.
    """
    for zero, other in (node.args, node.args[::-1]):
        if not fx.is_constant(zero) or fx.stored(zero).requires_grad or fx.stored(zero).any() or not fx.is_float(other):
            continue
        if node.target is aten.mul.Tensor and same_shape(fx.value(zero), fx.value(node)) and fx.is_float(zero):
            return zero
        if node.target is aten.add.Tensor and same_shape(fx.value(other), fx.value(node)):
            return other
    return None


@pattern(aten.div.Tensor, aten.div.Scalar)
def division_by_constant(node: Node, scheme: Scheme) -> Call | None:
    """Rewrite a division by a constant as a product with its reciprocal."""
    dividend, divisor = node.args
    if any(reader.target in (aten.floor.default, aten.sign.default) for reader in node.users):
        return None  # the reciprocal's last bit would move exact multiples across a jump of floor or sign
    if isinstance(divisor, int | float) and divisor != 0:
        return Call(aten.mul.Tensor, dividend, 1 / divisor)
    if fx.is_constant(divisor) and fx.is_float(divisor) and fx.stored(divisor).all():
        return Call(aten.mul.Tensor, dividend, fx.stored(divisor).reciprocal())
    return None


@pattern(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor)
def simple_power(node: Node, scheme: Scheme) -> Call | None:
    """Rewrite `x ** c` as products if `c` is a small integer, or as a square root if it is 0.5 or -0.5."""
    base, exponent = node.args[0], fx.scalar(node.args[1])
    if exponent is None or not fx.is_float(base) or fx.value(base).dim() != fx.value(node).dim():
        return None
    forms: dict[float, Callable[[Tensor], Tensor]] = {0: torch.ones_like, 0.5: torch.sqrt, -0.5: torch.rsqrt}
    if exponent in forms:
        return Call(forms[exponent], base)
    if exponent != int(exponent) or abs(exponent) > _LARGEST_UNROLLED_POWER:
        return None

    def product(x: Tensor) -> Tensor:
        x = x if exponent > 0 else x.reciprocal()
        return math.prod([x] * (int(abs(exponent)) - 1), start=x)

    return Call(product, base)


@replaces(aten.pow.Scalar, when=_on_floats)
def power_of_number(base: float, x: Tensor) -> Tensor:
    """Rewrite `base ** x` as an exponential."""
    return torch.exp(x * math.log(base)) if base > 0 else NotImplemented


@pattern(*_TENSOR_FORMS)
def uniform_operands(node: Node, scheme: Scheme) -> Call | None:
    """Give all operands the result's rank and one type. Otherwise lowering would, in tensors that have no encoding."""
    op = _TENSOR_FORMS[node.target]
    given: tuple[Any, ...] = node.args
    condition, operands = (given[:1], given[1:]) if op is aten.where.self else ((), given[:2])
    if not all(fx.is_tensor(operand) or _is_number(operand) for operand in operands):
        return None if op is node.target else Call(op, *node.args)  # a dynamic size
    result = fx.value(node)
    dtype = result.dtype
    if op.overloadpacket in _COMPARISONS:
        dtype = torch.result_type(*(fx.value(x) if isinstance(x, Node) else x for x in operands))

    def is_ready(operand: Any, dtype: torch.dtype) -> bool:
        return fx.is_tensor(operand) and (fx.value(operand).dtype, fx.value(operand).dim()) == (dtype, result.dim())

    wanted = [(flags, torch.bool) for flags in condition] + [(operand, dtype) for operand in operands]
    if op is node.target and all(is_ready(*pair) for pair in wanted):
        return None
    ones = [1] * result.dim()
    lifted = [torch.full(ones, x, dtype=dtype, device=result.device) if _is_number(x) else x for x, dtype in wanted]
    if all(_is_number(operand) or is_ready(operand, dtype) for operand, dtype in wanted):
        return Call(op, *lifted)

    def aligned(*tensors: Tensor) -> Tensor:
        typed = (x.to(dtype) for x, (_, dtype) in zip(tensors, wanted, strict=True))
        return op(*(x.reshape([1] * (result.dim() - x.dim()) + list(x.shape)) for x in typed))

    return Call(aligned, *lifted)


@pattern(*(cast for cast in CASTS if cast is not aten.to.dtype))
def one_cast(node: Node, scheme: Scheme) -> Call | None:
    """Rewrite every cast that stays on its device as `aten.to.dtype`."""
    source = node.all_input_nodes[0]
    same_device = fx.value(source).device == fx.value(node).device
    return Call(aten.to.dtype, source, fx.value(node).dtype) if same_device else None


@replaces(aten.to.dtype, when=lambda node, _: fx.value(node).dtype == torch.bool)
def cast_to_flags(x: Tensor, *settings: Any) -> Tensor:
    """Rewrite a cast to bool as a comparison with zero."""
    return x != 0


@replaces(aten.to.dtype, when=lambda node, _: fx.is_float(node) and fx.value(node.args[0]).dtype == torch.bool)
def cast_from_flags(flags: Tensor, dtype: torch.dtype, *settings: Any) -> Tensor:
    """Rewrite a cast from bool as a choice between one and zero."""
    one = torch.ones((), dtype=dtype, device=flags.device)
    return torch.where(flags, one, one * 0)


@replaces(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def masked_fill(x: Tensor, mask: Tensor, fill: Any) -> Tensor:
    fill = fill.to(x.dtype) if isinstance(fill, Tensor) else torch.full((), fill, dtype=x.dtype, device=x.device)
    return torch.where(mask, fill, x)


@replaces(aten.leaky_relu.default)
def leaky_relu(x: Tensor, slope: float) -> Tensor:
    return torch.prelu(x, torch.full((1,), slope, device=x.device))


@replaces(aten.elu.default, when=lambda node, _: tuple(fx.arguments(node).values())[2:] != (1, 1))
def scaled_elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    """Rewrite an ELU that scales its input or result, such as SELU, as a plain ELU between two products."""
    if input_scale <= 0:
        return NotImplemented
    return aten.elu.default(x * input_scale, alpha * input_scale) * (scale / input_scale)


@replaces(aten.softplus.default)
def softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    """Compute softplus in a form in which no intermediate grows exponentially.

    A threshold of 20 or more is ignored, since it makes no difference in float32.
    """
    smooth = _softplus(x * beta) / beta
    return smooth if threshold >= 20 else torch.where(x * beta > threshold, x, smooth)


def _softplus(x: Tensor) -> Tensor:
    return torch.relu(x) + torch.log(torch.exp(-x.abs()) + 1)


def _trunc(x: Tensor) -> Tensor:
    return torch.sign(x) * torch.floor(x.abs())


@replaces(aten.div.Tensor_mode, aten.div.Scalar_mode, when=_on_floats)
def rounded_division(x: Tensor, y: Any, mode: str | None) -> Tensor:
    return x / y if mode is None else torch.floor(x / y) if mode == "floor" else _trunc(x / y)


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    # The ratio of the smaller to the larger magnitude stays within [0, 1], which a quantized tensor can hold.
    angle = torch.atan(torch.minimum(x.abs(), y.abs()) / torch.maximum(x.abs(), y.abs()).clamp_min(1e-30))
    angle = torch.where(y.abs() > x.abs(), math.pi / 2 - angle, angle)
    angle = torch.where(x < 0, math.pi - angle, angle)
    return torch.where(y < 0, -angle, angle)


def _between(x: Tensor, low: Tensor | None, high: Tensor | None) -> Tensor:
    x = x if low is None else torch.maximum(x, low)
    return x if high is None else torch.minimum(x, high)


def _composed(*ops: Any) -> Callable[[Callable[..., Tensor]], Rewrite]:
    return replaces(*ops, when=_on_floats)


REWRITES = (
    *(
        without_alpha,
        neutral_operand,
        zero_operand,
        division_by_constant,
        simple_power,
        power_of_number,
        uniform_operands,
    ),
    *(one_cast, cast_to_flags, cast_from_flags, masked_fill, leaky_relu, scaled_elu, softplus, rounded_division),
    _composed(aten.silu.default)(lambda x: x * torch.sigmoid(x)),
    _composed(aten.mish.default)(lambda x: x * torch.tanh(_softplus(x))),
    _composed(aten.log_sigmoid.default)(lambda x: -_softplus(-x)),
    _composed(aten.relu6.default)(lambda x: aten.hardtanh.default(x, 0.0, 6.0)),
    _composed(aten.clamp_min.default)(lambda x, low: aten.clamp.default(x, low, None)),
    _composed(aten.clamp_max.default)(lambda x, high: aten.clamp.default(x, None, high)),
    _composed(aten.clamp_min.Tensor)(torch.maximum),
    _composed(aten.clamp_max.Tensor)(torch.minimum),
    _composed(aten.clamp.Tensor)(_between),
    _composed(aten.threshold.default)(lambda x, limit, fill: torch.where(x > limit, x, fill)),
    _composed(aten.reciprocal.default)(lambda x: torch.ones((), device=x.device) / x),
    _composed(aten.exp2.default)(lambda x: torch.exp(x * math.log(2))),
    _composed(aten.expm1.default)(lambda x: torch.exp(x) - 1),
    _composed(aten.log1p.default)(lambda x: torch.log(x + 1)),
    _composed(aten.log2.default)(lambda x: torch.log(x) / math.log(2)),
    _composed(aten.log10.default)(lambda x: torch.log(x) / math.log(10)),
    _composed(aten.tan.default)(lambda x: torch.sin(x) / torch.cos(x)),
    _composed(aten.acos.default)(lambda x: math.pi / 2 - torch.asin(x)),
    _composed(aten.atan2.default)(_atan2),
    _composed(aten.sinh.default)(lambda x: (torch.exp(x) - torch.exp(-x)) / 2),
    _composed(aten.cosh.default)(lambda x: (torch.exp(x) + torch.exp(-x)) / 2),
    _composed(aten.asinh.default)(lambda x: torch.sign(x) * torch.log(x.abs() + torch.sqrt(x * x + 1))),
    _composed(aten.acosh.default)(lambda x: torch.log(x + torch.sqrt(x * x - 1))),
    _composed(aten.atanh.default)(lambda x: (torch.log(1 + x) - torch.log(1 - x)) / 2),
    _composed(aten.trunc.default)(_trunc),
    _composed(aten.round.decimals)(lambda x, decimals: torch.round(x * 10.0**decimals) / 10.0**decimals),
    _composed(aten.floor_divide.default, aten.floor_divide.Scalar)(lambda x, y: torch.floor(x / y)),
    _composed(aten.remainder.Tensor, aten.remainder.Scalar)(lambda x, y: x - torch.floor(x / y) * y),
    _composed(aten.fmod.Tensor, aten.fmod.Scalar)(lambda x, y: x - _trunc(x / y) * y),
    _composed(aten.glu.default)(lambda x, dim: x.chunk(2, dim)[0] * torch.sigmoid(x.chunk(2, dim)[1])),
    replaces(aten.bitwise_not.default, when=lambda node, _: fx.value(node).dtype == torch.bool)(torch.logical_not),
    replaces(aten.logical_or.default)(lambda x, y: x.bool() | y.bool()),
    replaces(aten.logical_xor.default)(lambda x, y: x.bool() ^ y.bool()),
)
