"""Rewrites that keep arithmetic on lengths exact, and on the chip.

A quantized float is never exact, so what a model computes from integers in floats is brought into integers. A chain of
divisions by constants becomes one, which the backend writes with the ops that it has.
"""

import functools
import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from opquant.core.graph import arguments, is_constant, is_float, is_tensor, readers, scalar, stored, value
from opquant.core.provenance import origin
from opquant.core.schemes import Scheme
from opquant.core.traits import Trait, has
from opquant.rewrites import cleanup, movement
from opquant.rewrites.engine import Rewrite
from opquant.rewrites.splice import Call

aten = torch.ops.aten

_REACH = 2**31  # lowering narrows every integer to 32 bits
_LONGEST = 2**24  # of a length or a count, which is 17 minutes of sound at 16 kHz
_FINEST = 2**10  # the largest denominator of a constant; float32 then adds and multiplies lengths without rounding

_SUMS = {aten.add.Tensor: 1, aten.add.Scalar: 1, aten.sub.Tensor: -1, aten.sub.Scalar: -1}
_PRODUCTS = (aten.mul.Tensor, aten.mul.Scalar)
_QUOTIENTS = (aten.div.Tensor, aten.div.Scalar)
_FLOOR_DIVISIONS = (aten.floor_divide.default, aten.floor_divide.Scalar)
_DIVISIONS = (*_FLOOR_DIVISIONS, aten.div.Tensor_mode, aten.div.Scalar_mode)
_REMAINDERS = (aten.remainder.Scalar, aten.remainder.Tensor)
_COUNTS = (aten.sum.dim_IntList, aten.cumsum.default, aten.argmax.default, aten.argmin.default, aten.arange.default)
_WITHIN_OPERANDS = (aten.where.self, aten.amax.default, aten.amin.default, aten.maximum.default, aten.minimum.default)
_COMPARISONS = tuple(
    overload for op in (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge) for overload in (op.Tensor, op.Scalar)
)
_MOVES = (*cleanup.RESHAPES, *movement.PERMUTES, aten.view.default, aten.expand.default, aten.slice.Tensor)


class _Divider(NamedTuple):
    """A backend's way to divide integers by a constant, and the most values that it takes at once."""

    divide: Callable[[Tensor, int], tuple[Tensor, Tensor]]
    most_values: float

    def __call__(self, x: Tensor, divisor: int) -> tuple[Tensor, Tensor]:
        return (x, torch.zeros_like(x)) if divisor == 1 else self.divide(x, divisor)


class _Stairs(NamedTuple):
    """The function `(x * factor + shift) // divisor * slope + offset` of an integer tensor `x`."""

    x: Node
    factor: int = 1
    shift: int = 0
    divisor: int = 1
    slope: Fraction = Fraction(1)
    offset: Fraction = Fraction(0)

    @property
    def is_whole(self) -> bool:
        return self.slope.denominator == self.offset.denominator == 1

    def times(self, number: Fraction) -> "_Stairs":
        return self._replace(slope=self.slope * number, offset=self.offset * number)

    def floored(self) -> "_Stairs | None":
        """Return the floor of this function, or `None` if that takes a second division."""
        if self.is_whole:
            return self
        if self.slope <= 0 or (self.divisor > 1 and self.slope.numerator > 1):
            return None
        factor, parts = self.slope.numerator, self.slope.denominator
        shift = self.shift * factor + math.floor(self.offset * parts) * self.divisor
        return _Stairs(self.x, self.factor * factor, shift, self.divisor * parts)

    def ceiled(self) -> "_Stairs | None":
        grain = Fraction(1, math.lcm(self.slope.denominator, self.offset.denominator))
        return self._replace(offset=self.offset + 1 - grain).floored()

    def __call__(self, x: Tensor, divider: _Divider) -> Tensor:
        """Compute a function that `is_whole`."""
        quotient, _ = divider(x.long() * self.factor + self.shift, self.divisor)
        return quotient * int(self.slope) + int(self.offset)


def _number(operand: Any) -> Fraction | None:
    number = scalar(operand)
    if number is None or not math.isfinite(number):
        return None
    return Fraction(number) if Fraction(number).denominator <= _FINEST and abs(number) < _REACH else None


def _is_integer(node: Any) -> bool:
    return is_tensor(node) and value(node).dtype in (torch.int32, torch.int64)


def _stairs(node: Any) -> _Stairs | None:
    """Return `node` as a function of the earliest integer tensor that it can be, or `None` if it is no such thing."""
    if not is_tensor(node):
        return None
    has_operand = node.op == "call_function" and node.args and is_tensor(node.args[0])
    keeps_shape = has_operand and cleanup.same_shape(value(node), value(node.args[0]))
    inner = _stairs(node.args[0]) if keeps_shape and node.target in _FOLLOWED else None
    return (inner and _after(node, inner)) or (_Stairs(node) if _is_integer(node) else None)


def _after(node: Node, inner: _Stairs) -> _Stairs | None:
    """Return what the op `node` makes of its operand `inner`."""
    if node.target in cleanup.CASTS:
        return inner if value(node).dtype == torch.float32 or (_is_integer(node) and inner.is_whole) else None
    if node.target in (aten.floor.default, aten.ceil.default):
        return inner.floored() if node.target is aten.floor.default else inner.ceiled()
    named = arguments(node)
    if (number := _number(node.args[1])) is None:
        return None
    if node.target in _SUMS:
        return inner._replace(offset=inner.offset + _SUMS[node.target] * number) if named["alpha"] == 1 else None
    is_rounded = any(part.denominator.bit_count() > 1 for part in (inner.slope, inner.offset))
    if number <= 0 or is_rounded:  # in floats, `x / 100 * 100` may fall short of `x`
        return None
    if node.target in _PRODUCTS:
        return inner.times(number)
    mode = "floor" if node.target in _FLOOR_DIVISIONS else named.get("rounding_mode")
    return {None: inner.times(1 / number), "floor": inner.times(1 / number).floored()}.get(mode)


_FOLLOWED = {*cleanup.CASTS, aten.floor.default, aten.ceil.default, *_SUMS, *_PRODUCTS, *_QUOTIENTS, *_DIVISIONS}


def _suits_the_chip(form: _Stairs, result: Node, divider: _Divider) -> bool:
    """Tell whether the dividend of `form`, from which `result` is computed, has few values, all within 32 bits."""
    count, given = value(form.x).numel(), _LONGEST if _is_a_length(result, form) else math.inf
    fits = _reach(form.x, given, {}) * form.factor <= _REACH and abs(form.shift) <= _LONGEST and form.divisor < _REACH
    return fits and (not isinstance(count, int) or count <= divider.most_values)


def _is_a_length(node: Node, form: _Stairs) -> bool:
    """Tell whether `node` is compared with positions, or with other constants that only a short dividend reaches."""

    def is_short(operand: Node) -> bool:
        while operand.target in _MOVES:
            operand = operand.all_input_nodes[0]
        is_small = is_constant(operand) and _reach(operand, 0, {}) * form.divisor <= _LONGEST
        return is_small or getattr(operand.target, "overloadpacket", None) is aten.arange

    for reader in readers(node):
        if reader.target in _COMPARISONS:
            other = reader.args[reader.args[0] is node]
            if is_short(other) if isinstance(other, Node) else abs(scalar(other) or 0) * form.divisor <= _LONGEST:
                return True
        elif (reader.target in _FOLLOWED or reader.target in _MOVES) and _is_a_length(reader, form):
            return True
    return False


def _reach(node: Any, given: float, known: dict[Node, float]) -> float:
    """Return a bound on the magnitude of the integers in `node`, if those of the model's inputs are at most `given`.

    The bound is infinite where there is none, as for hashes and times. A sum along an axis is taken for a count.
    """
    if not isinstance(node, Node):
        return abs(node)
    if node in known:
        return known[node]
    if is_constant(node):
        return float(stored(node).double().abs().max()) if value(node).numel() else 0
    if not is_tensor(node) or node.target is operator.getitem or node.target in _COUNTS:
        return _LONGEST
    if not _is_integer(node):
        return math.inf if is_float(node) else 2 ** (8 * value(node).element_size())
    if node.op != "call_function":
        bound = given
    elif node.target in _SUMS and arguments(node)["alpha"] == 1:
        bound = sum(_reach(operand, given, known) for operand in node.args[:2])
    elif node.target in _PRODUCTS:
        bound = math.prod(_reach(operand, given, known) for operand in node.args)
    elif node.target in _WITHIN_OPERANDS or has(node, Trait.MOVE | Trait.PICK | Trait.CAST):
        bound = max(_reach(operand, given, known) for operand in node.all_input_nodes if is_tensor(operand))
    else:
        bound = math.inf
    is_narrow = value(node).dtype == torch.int32 or origin(node).target in (*_DIVISIONS, *_REMAINDERS)
    known[node] = min(bound, _REACH) if is_narrow and node.target not in _DIVISIONS + _REMAINDERS else bound
    return known[node]


def _toward_zero(form: _Stairs | None, node: Node, divider: _Divider) -> Call | None:
    """Return the call that computes `node` by rounding `form` toward zero, as a cast does."""
    if form is None or not (down := form.floored()) or not (up := form.ceiled()):
        return None
    if not _suits_the_chip(down, node, divider):
        return None
    dtype = value(node).dtype
    if form.is_whole:
        return Call(lambda x: form(x, divider).to(dtype), form.x)

    def truncated(x: Tensor) -> Tensor:
        floor = down(x, divider)
        is_negative = floor < 0  # rounding the others up as well could overflow
        return torch.where(is_negative, up(torch.where(is_negative, x, 0), divider), floor).to(dtype)

    return Call(truncated, form.x)


def _floats_that_are_lengths(divider: _Divider, node: Node, scheme: Scheme) -> Call | None:
    """Compute in integers what a model casts to floats and back, as in `((length.float() - 3) / 2).floor().int()`."""
    if not _is_integer(node) or not is_float(node.args[0]):
        return None
    return _toward_zero(_stairs(node.args[0]), node, divider)


def _is_divided_again(node: Node) -> bool:
    """Tell whether all that reads the quotient `node` is a later division which can do the work of both."""
    match readers(node):
        case [reader] if (form := _stairs(reader)) and form.x not in (node, reader) and _is_integer(reader):
            return reader.target in _DIVISIONS or _is_divided_again(reader)
    return False


def _integer_quotient(divider: _Divider, node: Node, scheme: Scheme) -> Call | None:
    """Divide integers by a positive constant. A chain of such divisions, as after a stack of convs, becomes one."""
    if not _is_integer(node) or (divisor := _number(node.args[1])) is None or divisor <= 0:
        return None
    if (form := _stairs(node)) is not None and form.x is not node:
        return None if _is_divided_again(node) else _toward_zero(form, node, divider)
    if not _is_integer(node.args[0]) or not cleanup.same_shape(value(node), value(node.args[0])):
        return None
    exact = _Stairs(node.all_input_nodes[0]).times(1 / divisor)
    truncates = arguments(node).get("rounding_mode") == "trunc"
    return _toward_zero(exact if truncates else exact.floored(), node, divider)


def _integer_remainder(divider: _Divider, node: Node, scheme: Scheme) -> Call | None:
    x, divisor = node.args[0], _number(node.args[1])
    if not _is_integer(node) or not _is_integer(x) or divisor is None or divisor <= 0:
        return None
    if not cleanup.same_shape(value(node), value(x)):
        return None
    if not _suits_the_chip(_Stairs(node.all_input_nodes[0]), node, divider):
        return None
    return Call(lambda x: divider(x.long(), int(divisor))[1].to(value(node).dtype), x)


def exact_lengths(
    divide: Callable[[Tensor, int], tuple[Tensor, Tensor]], most_values: float = math.inf
) -> tuple[Rewrite, ...]:
    """Return the rewrites that compute lengths in integers, with `divide` for each division by a constant.

    `divide(x, divisor)` returns the floor of the quotient and the remainder. `x` is an int64 tensor of at most
    `most_values` values, all within 32 bits, and `divisor` is above 1. A backend that writes it with a division of its
    own must keep these rewrites from that op, with `only_where`.
    """
    matches = {cleanup.CASTS: _floats_that_are_lengths, _DIVISIONS: _integer_quotient, _REMAINDERS: _integer_remainder}
    divider = _Divider(divide, most_values)
    return tuple(Rewrite(ops, functools.partial(match, divider)) for ops, match in matches.items())
