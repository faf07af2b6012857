"""Arithmetic on quantized tensors, from the ops that TOSA's integer profile has.

These functions are traced into a converted graph. Each result's range follows from its operands' encodings, so they
need no calibration. A lookup table has the bits of the op that it is a part of. All else has 16, which TOSA allows
without its int16 extension because it adds and multiplies in 32 bits.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from opquant.backend import Encoding

_ops = torch.ops.quantized_decomposed

WIDE_MAX = 2**15 - 1
# One lookup of 1/x over a range of 64 to 1 is off by an eighth at most: each end of it has four codes of 256.
_STAGE_RATIO, _STAGE_SLACK = 64, 1.25
_LAST_STAGE_RATIO = 2.5  # the last table's largest result over its smallest, which then has a hundred codes in 8 bits
_SEGMENT_RATIO = 16  # the largest argument over the smallest, in one table of a logarithm


@dataclass(frozen=True)
class Grid:
    """A per-tensor encoding in plain numbers, which tracing leaves alone."""

    bits: int
    scale: float
    zero_point: int = 0

    @classmethod
    def of(cls, encoding: Encoding) -> Self:
        return cls(encoding.format.bits, float(encoding.scale), int(encoding.zero_point))

    @property
    def limits(self) -> tuple[int, int]:
        return (-128, 127) if self.bits == 8 else (-WIDE_MAX, WIDE_MAX)

    @property
    def bounds(self) -> tuple[float, float]:
        lowest, highest = self.limits
        return (lowest - self.zero_point) * self.scale, (highest - self.zero_point) * self.scale

    @property
    def reach(self) -> float:
        return max(map(abs, self.bounds))

    @property
    def span(self) -> float:
        return self.bounds[1] - self.bounds[0]

    @property
    def settings(self) -> tuple[float, int, int, int, torch.dtype]:
        return self.scale, self.zero_point, *self.limits, torch.int8 if self.bits == 8 else torch.int16

    def __call__(self, values: Tensor) -> Tensor:
        """Return `values` rounded onto this grid, and saturated."""
        return self.values(self.codes(values))

    def codes(self, values: Tensor) -> Tensor:
        return _ops.quantize_per_tensor.default(values, *self.settings)

    def values(self, codes: Tensor) -> Tensor:
        return _ops.dequantize_per_tensor.default(codes, *self.settings)


def wide(reach: float) -> Grid:
    """Return the symmetric 16-bit grid from `-reach` to `reach`."""
    return Grid(16, reach / WIDE_MAX)


def up_to(high: float, bits: int) -> Grid:
    """Return a grid of `bits` bits for values from 0 to `high`."""
    return Grid(8, high / 255, -128) if bits == 8 else wide(high)


def around_zero(reach: float, bits: int) -> Grid:
    """Return the symmetric grid of 8 or 16 bits from `-reach` to `reach`."""
    return Grid(8, reach / 127) if bits == 8 else wide(reach)


@dataclass(frozen=True)
class Arithmetic:
    """Functions of quantized tensors, built from lookup tables of `bits` bits.

    `unit` is a constant that holds the largest 16-bit code. Dequantized with a suitable scale, it gives any positive
    number.
    """

    bits: int
    unit: Tensor

    def number(self, positive: float, like: Tensor) -> Tensor:
        assert self.unit.dim() == like.dim()
        return wide(positive).values(self.unit)

    def inverse_factors(
        self, x: Tensor, least: float, most: float, *, root: bool = False
    ) -> Iterator[tuple[Tensor, float]]:
        """Yield factors whose product is 1/x, or 1/sqrt(x) with `root`, each with its largest value.

        `x` lies between `least` and `most`. One table cannot follow these functions over a wide range. So each stage
        looks up a rough factor and brings x nearer to 1 with it, and the next stage corrects what is left.
        """
        lookup, exponent = (torch.rsqrt, -0.5) if root else (torch.reciprocal, -1.0)
        while (least / most) ** exponent > _LAST_STAGE_RATIO:
            floor = max(least, most / _STAGE_RATIO)
            factor = up_to(floor**exponent, self.bits)(lookup(up_to(most, self.bits)(x)))
            yield factor, floor**exponent
            x = wide(_STAGE_SLACK * math.sqrt(most))(x * factor) if root else x
            x, least, most = wide(_STAGE_SLACK)(x * factor), least / floor / _STAGE_SLACK, _STAGE_SLACK
        yield up_to(least**exponent, self.bits)(lookup(up_to(most, self.bits)(x))), least**exponent

    def inverse(self, x: Tensor, least: float, most: float, *, root: bool = False) -> Tensor:
        """Return 1/x, or 1/sqrt(x) with `root`, as one tensor. It saturates a little above its value at `least`."""
        limit = _STAGE_SLACK * least ** (-0.5 if root else -1.0)
        (product, reach), *others = self.inverse_factors(x, least, most, root=root)
        for factor, largest in others:
            reach = min(reach * largest, limit)
            product = wide(reach)(product * factor)
        return product

    def quotient(
        self, dividend: Tensor, x: Tensor, least: float, most: float, reach: float, root: bool = False
    ) -> Tensor:
        """Return `dividend / x`, or `dividend / sqrt(x)` with `root`, unrounded.

        `reach` bounds the result's magnitude. Use this where one tensor could not hold 1/x.
        """
        *factors, (last, _) = self.inverse_factors(x, least, most, root=root)
        for factor, _ in factors:
            dividend = wide(_STAGE_SLACK * reach)(dividend * factor)
        return dividend * last

    def logarithm(self, x: Tensor, least: float, most: float, reach: float) -> Tensor:
        """Return log(x), saturated at `reach`, as a sum of one table lookup per segment of the range of `x`.

        Outside its segment, each table saturates.
        """
        count = max(math.ceil(math.log(most / least, _SEGMENT_RATIO)), 1)
        half = math.sqrt(_SEGMENT_RATIO)
        total, step = None, around_zero(math.log(half), self.bits)
        for index in range(count):
            middle = most / half / _SEGMENT_RATIO**index
            part = step(up_to(half, self.bits)(x * self.number(1 / middle, x)).log())
            part = part if self.bits == 16 else wide(step.reach)(part)
            total = part if total is None else wide(count * step.reach)(total + part)
        assert total is not None
        offset = math.log(most) - count * math.log(half)
        return wide(reach)(self.plus(total, offset))

    def plus(self, x: Tensor, number: float) -> Tensor:
        """Return `x + number`, unrounded. `x` must have 16 bits."""
        return x if not number else x + self.number(number, x) if number > 0 else x - self.number(-number, x)
