"""Rewrites that keep arithmetic on lengths, labels and indices exact, and on the chip.

HTP cannot divide integers, and a quantized float is never exact. So such arithmetic is brought into integers, and a
division by a constant becomes comparisons.
"""

import math
import operator
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from opquant.backend import (
    Scheme,
    Trait,
    arguments,
    has,
    is_constant,
    is_float,
    is_tensor,
    origin,
    readers,
    scalar,
    stored,
    value,
)
from opquant.rewrites import Call, cleanup, movement, pattern

aten = torch.ops.aten

_REACH = 2**31  # lowering narrows every integer to 32 bits
_LONGEST = 2**24  # of a length or a count, which is 17 minutes of sound at 16 kHz
_DIGIT_BITS = 8  # the long division then has up to four digits; each takes seven ops and 2 kB of constants
_MOST_DIVIDENDS = 2**14  # each is compared with all values of a digit at once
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

    def __call__(self, x: Tensor) -> Tensor:
        """Compute a function that `is_whole`."""
        quotient, _ = _divided(x.long() * self.factor + self.shift, self.divisor)
        return quotient * int(self.slope) + int(self.offset)


def _divided(x: Tensor, divisor: int) -> tuple[Tensor, Tensor]:
    """Return the floor of `x / divisor` and the remainder, by long division."""
    if divisor == 1:
        return x, torch.zeros_like(x)
    column, most = x.reshape(-1, 1), (_REACH - 1) // divisor
    is_negative = column < 0
    rest, quotient = torch.where(is_negative, -1 - column, column), torch.zeros_like(column)
    for place in reversed(range(math.ceil(most.bit_length() / _DIGIT_BITS))):
        unit = 2 ** (_DIGIT_BITS * place)
        digits = torch.arange(0, min(unit << _DIGIT_BITS, most + 1), unit, device=x.device)[None]
        fits = rest >= digits * divisor
        quotient = torch.where(fits, digits, 0).amax(1, True) + quotient
        rest = rest - torch.where(fits, digits * divisor, 0).amax(1, True)
    quotient, rest = (
        torch.where(is_negative, -1 - quotient, quotient),
        torch.where(is_negative, divisor - 1 - rest, rest),
    )
    return quotient.reshape(x.shape), rest.reshape(x.shape)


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


def _suits_the_chip(form: _Stairs, result: Node) -> bool:
    """Tell whether the dividend of `form`, from which `result` is computed, has few values, all within 32 bits."""
    count, given = value(form.x).numel(), _LONGEST if _is_a_length(result, form) else math.inf
    fits = _reach(form.x, given, {}) * form.factor <= _REACH and abs(form.shift) <= _LONGEST
    return fits and (not isinstance(count, int) or count <= _MOST_DIVIDENDS)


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


def _toward_zero(form: _Stairs | None, node: Node) -> Call | None:
    """Return the call that computes `node` by rounding `form` toward zero, as a cast does."""
    if form is None or not (down := form.floored()) or not (up := form.ceiled()) or not _suits_the_chip(down, node):
        return None
    dtype = value(node).dtype
    if form.is_whole:
        return Call(lambda x: form(x).to(dtype), form.x)
    return Call(lambda x: torch.where((floor := down(x)) < 0, up(x), floor).to(dtype), form.x)


@pattern(*cleanup.CASTS)
def _floats_that_are_lengths(node: Node, scheme: Scheme) -> Call | None:
    """Compute in integers what a model casts to floats and back, as in `((length.float() - 3) / 2).floor().int()`."""
    if not _is_integer(node) or not is_float(node.args[0]):
        return None
    return _toward_zero(_stairs(node.args[0]), node)


def _is_divided_again(node: Node) -> bool:
    """Tell whether all that reads the quotient `node` is a later division which can do the work of both."""
    match readers(node):
        case [reader] if (form := _stairs(reader)) and form.x not in (node, reader) and _is_integer(reader):
            return reader.target in _DIVISIONS or _is_divided_again(reader)
    return False


@pattern(*_DIVISIONS)
def _integer_quotient(node: Node, scheme: Scheme) -> Call | None:
    """Divide integers by a positive constant. A chain of such divisions, as after a stack of convs, becomes one."""
    if not _is_integer(node) or (divisor := _number(node.args[1])) is None or divisor <= 0:
        return None
    if (form := _stairs(node)) is not None and form.x is not node:
        return None if _is_divided_again(node) else _toward_zero(form, node)
    if not _is_integer(node.args[0]) or not cleanup.same_shape(value(node), value(node.args[0])):
        return None
    exact = _Stairs(node.all_input_nodes[0]).times(1 / divisor)
    truncates = arguments(node).get("rounding_mode") == "trunc"
    return _toward_zero(exact if truncates else exact.floored(), node)


@pattern(*_REMAINDERS)
def _integer_remainder(node: Node, scheme: Scheme) -> Call | None:
    x, divisor = node.args[0], _number(node.args[1])
    if not _is_integer(node) or not _is_integer(x) or divisor is None or divisor <= 0:
        return None
    if not cleanup.same_shape(value(node), value(x)) or not _suits_the_chip(_Stairs(node.all_input_nodes[0]), node):
        return None
    return Call(lambda x: _divided(x.long(), int(divisor))[1].to(value(node).dtype), x)


def _is_whole_constant(operand: Any) -> bool:
    if not isinstance(operand, Node):
        return isinstance(operand, int | float) and abs(operand) < _REACH and operand == int(operand)
    values = stored(operand).double() if is_constant(operand) and not stored(operand).requires_grad else None
    return values is not None and bool(((values == values.long()) & (values.abs() < _REACH)).all())


def _moves_since_a_cast(node: Any) -> list[Node] | None:
    """Return the cast of integers to floats that `node` comes from, and the moves after it, or `None` if it is none."""
    chain = [node]
    while is_float(chain[0]) and chain[0].target in _MOVES and len(chain[0].all_input_nodes) == 1:
        chain.insert(0, chain[0].args[0])
    return chain if is_float(chain[0]) and chain[0].target in cleanup.CASTS and _is_integer(chain[0].args[0]) else None


@pattern(*_COMPARISONS)
def _comparison_of_labels(node: Node, scheme: Scheme) -> Call | None:
    """Compare integers as they were before a cast to float, if the other operand is whole too."""
    for place, (operand, other) in enumerate((node.args[:2], node.args[1::-1])):
        if (chain := _moves_since_a_cast(operand)) and (_is_whole_constant(other) or _is_integer(other)):
            return Call(
                _compared,
                node.target,
                [(move.target, move.args[1:]) for move in chain[1:]],
                place,
                chain[0].args[0],
                other,
            )
    return None


def _compared(op: Any, moves: list[tuple[Any, Any]], place: int, x: Tensor, other: Any) -> Tensor:
    for move, settings in moves:
        x = move(x, *settings)
    other = other.long() if isinstance(other, Tensor) else int(other)
    return op(other, x) if place else op(x, other)


def _is_only_compared(node: Node) -> bool:
    return all(
        _is_only_compared(reader)
        if reader.target in _MOVES
        else reader.target in _COMPARISONS and _is_whole_constant(reader.args[1])
        for reader in readers(node)
    )


@pattern(aten.cat.default)
def _labels_joined_as_integers(node: Node, scheme: Scheme) -> Call | None:
    """Join labels as integers, if floats only came in through a constant, and comparisons alone read the result."""
    parts, axis = arguments(node).values()
    parts = [part.args[0] if _moves_since_a_cast(part) == [part] else part for part in parts]
    are_whole = all(_is_integer(part) or _is_whole_constant(part) for part in parts)
    if not is_float(node) or not are_whole or not _is_only_compared(node):
        return None
    return Call(lambda parts: torch.cat([part.long() for part in parts], axis).to(value(node).dtype), parts)


REWRITES = (
    *(_floats_that_are_lengths, _integer_quotient, _integer_remainder),
    *(_comparison_of_labels, _labels_joined_as_integers),
)
