"""Rewrites for pads on HTP. The compiler merges a pad with the op that reads it, and often gets that wrong.

At the end of the chip's innermost axis the fill is left undefined, and pools and transposed convs misread a pad. A
concatenation with one constant value becomes a pad too. A `where` that writes the fill again prevents the merge.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from opquant.backend import Scheme, arguments, is_constant, is_float, origin, per_axis, readers, stored, value
from opquant.rewrites import Call, movement, pattern, replaces
from opquant.targets.htp.layouts import times_one

aten = torch.ops.aten

_CONVS = (aten.conv1d.default, aten.conv2d.default, aten.conv3d.default)
_MASK = 1e4  # a fill of at least this magnitude is a mask, which gets its value from the op that reads it


def _only_value(operand: Node) -> float | None:
    """Return the one value that fills a constant, or `None` if `operand` is no such constant or is being trained."""
    source = operand.all_input_nodes[0] if operand.target is aten.expand.default else operand
    if not is_constant(source) or stored(source).requires_grad:
        return None
    values = stored(source).unique()
    return float(values) if len(values) == 1 else None


def _as_pad(node: Node) -> tuple[Any, dict[int, tuple[Any, Any]]]:
    """Read a pad or a cat as a pad.

    Return the fill, and for each padded axis the amounts before and after the operand.
    """
    rank, (operand, setting, *rest) = value(node).dim(), arguments(node).values()
    if node.target is aten.cat.default:
        ends = (operand[0], operand[-1])
        fill = next((fill for fill in map(_only_value, ends) if fill is not None), None)
        before, after = (value(end).shape[setting] if _only_value(end) == fill else 0 for end in ends)
        pairs = {setting % rank: (before, after)}
    else:
        (fill,), sides = rest, zip(setting[::2], setting[1::2], strict=True)
        pairs = {rank - 1 - place: pair for place, pair in enumerate(sides)}
    is_static = movement.is_static(*(amount for pair in pairs.values() for amount in pair))
    return fill, {axis: pair for axis, pair in pairs.items() if is_static and any(pair)}


def _reads_correctly(reader: Node, amounts: dict[int, tuple[Any, Any]]) -> bool:
    if reader.target is aten.where.self:
        return origin(reader) == origin(reader.all_input_nodes[1])  # it writes the fill again already
    return reader.target in _CONVS and min(amounts) >= 2


@pattern(aten.constant_pad_nd.default, aten.cat.default)
def _filled_again(node: Node, scheme: Scheme) -> Call | None:
    """Follow a pad by a `where` that writes its fill again, unless all its readers handle a pad correctly."""
    fill, amounts = _as_pad(node) if is_float(node) else (None, {})
    if not isinstance(fill, int | float) or abs(fill) >= _MASK:
        return None
    if not amounts or all(_reads_correctly(reader, amounts) for reader in readers(node)):
        return None
    op: Callable[..., Tensor] = node.target  # type: ignore[assignment]

    def filled(*args: Any) -> Tensor:
        padded, inside = op(*args, **node.kwargs), []
        for axis, (before, after) in amounts.items():
            size = padded.shape[axis]
            places = torch.arange(size, device=padded.device).reshape(
                [-1 if dim == axis else 1 for dim in range(padded.dim())]
            )
            inside.append((places >= before) & (places < size - after))
        return torch.where(
            functools.reduce(operator.and_, inside),
            padded,
            torch.full([1] * padded.dim(), float(fill), device=padded.device),
        )

    return Call(filled, *node.args)


@pattern(aten.conv1d.default, aten.conv2d.default)
def _padding_within_the_kernel(node: Node, scheme: Scheme) -> Call | None:
    """Move a conv's padding into a separate pad if some of its windows would hold only padding.

    Such a conv can be wrong, or crash the toolchain.
    """
    x, weight, bias, stride, padding, dilation, groups = arguments(node).values()
    op, kernel = node.target, value(weight).shape[2:]
    sides, steps = (per_axis(setting, len(kernel)) for setting in (padding, dilation))
    is_within = all(side <= step * (size - 1) for side, step, size in zip(sides, steps, kernel, strict=True))
    if is_within:
        return None

    def padded_first(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padded = aten.constant_pad_nd.default(x, [side for side in reversed(sides) for _ in range(2)])
        padded = times_one(padded)  # or the compiler would merge the two again
        return op(padded, weight, bias, stride, [0] * len(kernel), dilation, groups)  # type: ignore[operator]

    return Call(padded_first, x, weight, bias)


def _is_joined_in_space(node: Node, scheme: Scheme) -> bool:
    source = node.all_input_nodes[0]
    return source.target is aten.cat.default and arguments(source)["dim"] % value(source).dim() >= 2


@replaces(aten.conv_transpose2d.input, when=_is_joined_in_space)
def _transposed_conv_apart_from_a_cat(x: Tensor, *settings: Any) -> Tensor:
    """Put a product with one between a spatial concatenation and a transposed conv.

    Directly after a concatenation of rows, a transposed conv can crash the toolchain.
    """
    return torch.conv_transpose2d(x * torch.ones(1, device=x.device), *settings)


REWRITES = (_filled_again, _padding_within_the_kernel, _transposed_conv_apart_from_a_cat)
