"""Arithmetic that a model does on a dynamic size in tensors, redone on the symbolic size itself.

`torch.ceil(length / self.stride)` becomes `-(-length // 4)`, so the length stays dynamic when the model reads that.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

aten = torch.ops.aten

_WHOLE = (torch.int32, torch.int64)
_FRACTIONAL = (torch.float32, torch.float64)  # narrower types would round a length
_IDENTITIES = (aten.alias, aten.clone, aten.detach, aten.lift_fresh, aten.scalar_tensor, aten._to_copy)
_BINARY: dict[Any, Callable[[Any, Any], Any]] = {
    aten.add: operator.add,
    aten.sub: operator.sub,
    aten.rsub: lambda a, b: b - a,
    aten.mul: operator.mul,
    aten.maximum: torch.sym_max,
    aten.minimum: torch.sym_min,
    aten.clamp_min: torch.sym_max,
    aten.clamp_max: torch.sym_min,
    aten.floor_divide: operator.floordiv,
    aten.remainder: operator.mod,
}
_COMPARISONS = {getattr(aten, name): getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


class Ratio(NamedTuple):
    """A symbolic integer over a constant one. `top` computes it only when called, since that may add a guard."""

    top: Callable[[], Any]
    bottom: int = 1


def ratio_of(number: object) -> Ratio | None:
    """Return `number` as a ratio if it is a size or a whole number."""
    if isinstance(number, float) and number.is_integer():
        return ratio_of(int(number))
    return Ratio(lambda: number) if type(number) in (int, torch.SymInt) else None


def result_of(op: Any, operands: list[Ratio], rounding: str | None, dtype: torch.dtype) -> Ratio | None:
    """Return what the overloads of `op` compute on `operands` in `dtype`, or `None` if integers cannot say that."""
    if len(operands) == 2:
        op = aten.floor_divide if op is aten.div and rounding == "floor" else op
        result = _binary(op, *operands) if op in _COMPARISONS or dtype in (*_WHOLE, *_FRACTIONAL) else None
        return _truncated(result) if result and rounding == "trunc" else result
    if len(operands) != 1 or dtype not in (*_WHOLE, *_FRACTIONAL):
        return None
    top, bottom = operand = operands[0]
    if op in _IDENTITIES:
        return _truncated(operand) if dtype in _WHOLE else operand
    return {
        aten.neg: Ratio(lambda: -top(), bottom),
        aten.floor: Ratio(lambda: top() // bottom),
        aten.ceil: Ratio(lambda: (top() + bottom - 1) // bottom),
    }.get(op)


def _binary(op: Any, a: Ratio, b: Ratio) -> Ratio | None:
    # A fraction is only added to a whole number. Anything more would depend on how floats round it.
    if op in (aten.add, aten.sub, aten.rsub) and 1 in (a.bottom, b.bottom):
        return Ratio(lambda: _BINARY[op](a.top() * b.bottom, b.top() * a.bottom), a.bottom * b.bottom)
    if a.bottom != 1 or b.bottom != 1:
        return None
    if op in _COMPARISONS:  # the graph then holds only for the sizes that give the example's answer
        return Ratio(lambda: 1 if _COMPARISONS[op](a.top(), b.top()) else 0)
    if op is aten.div:
        divisor = b.top()
        return Ratio(a.top, divisor) if isinstance(divisor, int) and divisor > 0 else None
    return Ratio(lambda: _BINARY[op](a.top(), b.top())) if op in _BINARY else None


def _truncated(ratio: Ratio) -> Ratio:
    def top() -> Any:
        number = ratio.top()
        return number // ratio.bottom if number >= 0 else -(-number // ratio.bottom)

    return ratio if ratio.bottom == 1 else Ratio(top)
