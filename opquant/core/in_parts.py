"""Computing a layer whose weight is too large to hold in float32, such as a language model's head, part by part."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opquant.core.constants import row_slices

Rows = Callable[[Tensor], Tensor]  # returns the rows of a weight at some indices


def linear_in_parts(x: Tensor, rows: Rows, shape: torch.Size, bias: Tensor | None) -> Tensor:
    """Apply a linear layer whose weight has this `shape`, and of which `rows` returns a part in float32.

    Each part stays in the processor's cache. No gradient reaches the weight.
    """
    indices = torch.arange(shape[0])
    result = LinearInParts.apply(x, rows, [indices[part] for part in row_slices(shape)], x.dtype)
    return result if bias is None else result + bias


class LinearInParts(torch.autograd.Function):
    """A linear layer without a bias, whose input has a gradient. Both passes load the weight's `parts` in turn."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Rows, parts: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        ctx.rows, ctx.parts = rows, parts
        result, operand = x.new_empty(*x.shape[:-1], sum(map(len, parts))), x.to(dtype)
        for part, place in zip(parts, result.split([len(part) for part in parts], -1), strict=True):
            place.copy_(torch.nn.functional.linear(operand, rows(part).to(dtype)))
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        pieces = zip(ctx.parts, gradient.split([len(part) for part in ctx.parts], -1), strict=True)
        terms = (piece @ ctx.rows(part) for part, piece in pieces)
        return sum(terms, next(terms)), None, None, None
