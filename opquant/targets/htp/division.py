"""Dividing integers by a constant with comparisons, since HTP has no such division."""

import math

import torch
from torch import Tensor

from opquant.rewrites import exact_lengths

_REACH = 2**31  # lowering narrows every integer to 32 bits
_DIGIT_BITS = 8  # the long division then has up to four digits; each takes seven ops and 2 kB of constants
_MOST_DIVIDENDS = 2**14  # each is compared with all values of a digit at once


def divided(x: Tensor, divisor: int) -> tuple[Tensor, Tensor]:
    """Return the floor of `x / divisor` and the remainder, by long division."""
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


REWRITES = exact_lengths(divided, _MOST_DIVIDENDS)
