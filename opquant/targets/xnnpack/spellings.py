"""Other spellings of the float ops that would run on portable kernels, or force a change of layout.

Each such op also splits a delegate, which costs time, and far more to lower. A spelling is a plain function, which the
export that follows traces at the program's own sizes.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn import functional

from opquant.backend import (
    Trait,
    add_constant,
    arguments,
    example_shape,
    has,
    is_constant,
    is_dequantize,
    is_float,
    is_quantize,
    readers,
    stored,
    value,
)
from opquant.rewrites import Call
from opquant.targets.xnnpack.shapes import reshaped, spelled_sizes

aten = torch.ops.aten

Speller = Callable[[Node], Call | None]

_WIDEST = 2**15  # of a mean that becomes a layer, whose weights the file must hold
_SPELLERS: dict[object, Speller] = {}
_ARITHMETIC: dict[object, Any] = {
    overload: op.Tensor for op in (aten.add, aten.sub, aten.mul, aten.div) for overload in (op.Tensor, op.Scalar)
}


def respell(module: GraphModule) -> None:
    """Give each op its spelling, if it has one. The graph must be exported next."""
    for node in list(module.graph.nodes):
        if (call := spelling(node)) is not None:
            with module.graph.inserting_before(node):
                args = [add_constant(module, f"{node.name}_term", x) if isinstance(x, Tensor) else x for x in call.args]
            node.target, node.args, node.kwargs = call.function, tuple(args), {}


def spelling(node: Node) -> Call | None:
    """Return the call that computes `node` within XNNPACK, or `None` if the op is best left as it is."""
    is_float32 = is_float(node) and value(node).dtype == torch.float32
    return _SPELLERS[node.target](node) if is_float32 and node.target in _SPELLERS else None


def _spells(*ops: Any) -> Callable[[Speller], Speller]:
    def register(speller: Speller) -> Speller:
        _SPELLERS.update(dict.fromkeys(ops, speller))
        return speller

    return register


def _shares(node: Node) -> Tensor | None:
    """Return the weight of a linear layer that averages the last axis of `node`, since XNNPACK has no such mean."""
    *lead, width = value(node).shape or (0,)
    return torch.full((1, width), 1 / width) if lead and isinstance(width, int) and 0 < width <= _WIDEST else None


@_spells(aten.layer_norm.default, aten.rms_norm.default)
def _norm(node: Node) -> Call | None:
    named = arguments(node)
    if len(named["normalized_shape"]) > 1 or (shares := _shares(node)) is None:
        return None
    eps = torch.tensor([torch.finfo().eps if named["eps"] is None else named["eps"]])
    gain = None if is_constant(named["weight"]) and bool((stored(named["weight"]) == 1).all()) else named["weight"]
    return Call(
        _normalized, named["input"], node.target is aten.layer_norm.default, shares, eps, gain, named.get("bias")
    )


def _normalized(x: Tensor, centers: bool, shares: Tensor, eps: Tensor, gain: Tensor | None, shift: Any) -> Tensor:
    # With its channels last, an image would be transposed for each op that reads it. A reshape of dynamic sizes
    # may leave the delegate, which costs more.
    is_image = x.dim() == 4 and all(isinstance(size, int) for size in x.shape)
    rows = x.flatten(0, 1) if is_image else x
    rows = rows - functional.linear(rows, shares) if centers else rows
    rows = rows * functional.linear(rows.square(), shares, eps).rsqrt()
    rows = rows if gain is None else rows * gain
    rows = rows if shift is None else rows + shift
    return rows.reshape(x.shape) if is_image else rows


@_spells(aten.group_norm.default)
def _group_norm(node: Node) -> Call | None:
    x, groups, gain, shift, eps, _ = arguments(node).values()
    if not all(part is None or is_constant(part) for part in (gain, shift)):
        return None
    shape = [1, -1, *[1] * (value(node).dim() - 2)]
    affine = (None if part is None else stored(part).detach().reshape(shape) for part in (gain, shift))
    return Call(_normalized_groups, x, groups, torch.tensor([eps]), *affine)


def _normalized_groups(x: Tensor, groups: int, eps: Tensor, gain: Tensor | None, shift: Tensor | None) -> Tensor:
    maps = reshaped(x, [x.shape[0], groups, 1, x.shape[1] // groups * math.prod(x.shape[2:])])
    maps = maps - maps.mean((2, 3), keepdim=True)
    result = reshaped(maps * (maps.square().mean((2, 3), keepdim=True) + _beside(maps, eps)).rsqrt(), x.shape)
    result = result if gain is None else result * gain
    return result if shift is None else result + shift


@_spells(aten.mean.dim)
def _mean(node: Node) -> Call | None:
    x, axes, keeps, dtype = arguments(node).values()
    rank = value(x).dim()
    axes = sorted(axis % rank for axis in axes or ()) if rank and dtype is None else None
    if axes == [2, 3] and rank == 4 and not keeps:
        return Call(_mean_of_maps, x)
    return Call(_weighted_sums, x, shares, keeps) if axes == [rank - 1] and (shares := _shares(x)) is not None else None


def _mean_of_maps(x: Tensor) -> Tensor:
    return reshaped(x.mean((2, 3), keepdim=True), x.shape[:2])


def _weighted_sums(x: Tensor, weights: Tensor, keeps: bool) -> Tensor:
    sums = functional.linear(x, weights)
    return sums if keeps else reshaped(sums, x.shape[:-1])


@_spells(aten.adaptive_avg_pool2d.default)
def _global_pool(node: Node) -> Call | None:
    """Spell a global pool as a mean. Behind a permute, torch would decompose it into a mean and a change of strides."""
    is_global = value(node).dim() == 4 and list(arguments(node)["output_size"]) == [1, 1]
    return Call(aten.mean.dim, node.args[0], [2, 3], True) if is_global else None


@_spells(aten.addcmul.default)
def _product_and_sum(node: Node) -> Call | None:
    *operands, factor = arguments(node).values()
    return Call(_added_product, *operands) if factor == 1 else None


def _added_product(x: Tensor, first: Tensor, second: Tensor) -> Tensor:
    return x + first * second


@_spells(aten.linalg_vector_norm.default)
def _length(node: Node) -> Call | None:
    x, order, axes, keeps, dtype = arguments(node).values()
    is_plain = order == 2 and dtype is None and is_float(x) and list(axes or ()) in ([-1], [value(x).dim() - 1])
    shares = _shares(x) if is_plain else None
    return None if shares is None else Call(_length_of_rows, x, torch.ones_like(shares), keeps)


def _length_of_rows(x: Tensor, ones: Tensor, keeps: bool) -> Tensor:
    return _weighted_sums(x.square(), ones, keeps).sqrt()


@_spells(aten.hardsigmoid.default)
def _hardsigmoid(node: Node) -> Call:
    return Call(_clamped_line, node.args[0], torch.tensor([1 / 6]), torch.tensor([0.5]))


def _clamped_line(x: Tensor, slope: Tensor, offset: Tensor) -> Tensor:
    return (x * _beside(x, slope) + _beside(x, offset)).clamp(0.0, 1.0)


def _beside(x: Tensor, constant: Tensor) -> Tensor:
    """Return a constant as an operand beside `x`.

    Lowering puts an image's channels first for any op that reads a constant directly, but not behind a reshape.
    """
    return constant.reshape(*[1] * (4 - constant.dim()), *constant.shape) if x.dim() == 4 else constant


@_spells(*_ARITHMETIC, aten.rsub.Scalar)
def _with_constant(node: Node) -> Call | None:
    """Make a number a float constant, since an integer would be cast by a portable op, and keep an image's layout."""
    operands = node.args[1::-1] if node.target is aten.rsub.Scalar else node.args[:2]
    if arguments(node).get("alpha", 1) != 1:
        return None
    for index, (constant, x) in enumerate((operands, operands[::-1])):
        if not is_float(x) or is_constant(x) or value(x).dtype != torch.float32:
            continue
        op = _ARITHMETIC.get(node.target, aten.sub.Tensor)
        if isinstance(constant, int | float):
            return Call(
                _arithmetic, op, x, torch.tensor([float(constant)] if value(x).dim() else float(constant)), index
            )
        if (
            is_constant(constant)
            and value(constant).dtype == torch.float32
            and value(x).dim() == 4 >= value(constant).dim()
        ):
            return Call(_arithmetic, op, x, constant, index)
    return None


def _arithmetic(op: Any, x: Tensor, constant: Tensor, index: int) -> Tensor:
    return op(x, _beside(x, constant)) if index else op(_beside(x, constant), x)


@_spells(aten.pow.Tensor_Scalar)
def _power(node: Node) -> Call | None:
    base, exponent = node.args
    forms: dict[Any, Any] = {-0.5: aten.rsqrt.default, 0.5: aten.sqrt.default, 2: _square, 3: _cube}
    return Call(forms[exponent], base) if is_float(base) and exponent in forms else None


def _square(x: Tensor) -> Tensor:
    return x.square()


def _cube(x: Tensor) -> Tensor:
    return x.square() * x


@_spells(aten.masked_fill.Scalar, aten.where.self, aten.where.ScalarOther)
def _masked_scores(node: Node) -> Call | None:
    """Choose between the scores and their fill on the small mask, and not on all scores."""
    named = arguments(node)
    scores, mask, fill = (
        named[name] for name in (("self", "mask", "value") if "mask" in named else ("self", "condition", "other"))
    )
    is_number = isinstance(fill, int | float) or (is_constant(fill) and value(fill).numel() == 1)
    if not is_number or not is_float(scores) or not all(has(reader, Trait.SOFTMAX) for reader in readers(node)):
        return None
    if torch.Size(example_shape(mask)).numel() >= torch.Size(example_shape(scores)).numel():
        return None
    fill = torch.tensor(float(stored(fill) if isinstance(fill, Node) else fill))
    return Call(_filled, scores, mask, fill, "mask" in named)


def _filled(scores: Tensor, mask: Tensor, fill: Tensor, fills_true: bool) -> Tensor:
    """Clamp the scores between bounds that both equal `fill` where a score is masked, and are infinite elsewhere."""
    infinite = (torch.tensor(-torch.inf), torch.tensor(torch.inf))
    low, high = (torch.where(mask, fill, bound) if fills_true else torch.where(mask, bound, fill) for bound in infinite)
    return scores.maximum(low).minimum(high)


@_spells(aten.reshape.default)
def _reshape(node: Node) -> Call | None:
    sizes = spelled_sizes(value(node).shape)
    return Call(aten.reshape.default, node.args[0], sizes) if -1 in (s for s in sizes if isinstance(s, int)) else None


@_spells(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.unsqueeze.default)
def _squeeze(node: Node) -> Call | None:
    # Between two encodings, a reshape would be taken for one of integers.
    requantizes = is_dequantize(node.args[0]) and any(map(is_quantize, node.users))
    return Call(_as_reshape, node.target, *node.args) if value(node).dim() and not requantizes else None


def _as_reshape(op: Any, x: Tensor, *axes: Any) -> Tensor:
    return reshaped(x, op(x, *axes).shape)


@_spells(aten.cat.default)
def _swapped_halves(node: Node) -> Call | None:
    """Spell a rotary embedding's `cat([-x[..., half:], x[..., :half]], -1)` as a linear layer, if a size is dynamic.

    XNNPACK slices no such tensor.
    """
    parts, axis = arguments(node).values()
    *lead, width = value(node).shape or (0,)
    is_open = not all(isinstance(size, int) for size in lead)
    if not is_open or not isinstance(width, int) or axis not in (-1, len(lead)) or len(parts) != 2:
        return None
    back = _half(parts[0].args[0], width, width // 2) if parts[0].target is aten.neg.default else None
    if back is None or back is not _half(parts[1], width, 0) or is_dequantize(back):
        return None
    front_rows, back_rows = torch.eye(width).chunk(2)
    turn = _linear_of_a_copy if back.target is aten.slice.Tensor else aten.linear.default
    return Call(turn, back, torch.cat([-back_rows, front_rows]))


def _linear_of_a_copy(x: Tensor, weight: Tensor) -> Tensor:
    """Apply a linear layer to a slice. Export would rule out each length at which the slice is contiguous by chance."""
    return functional.linear(x.clone(memory_format=torch.contiguous_format), weight)


def _half(part: Node, width: int, start: int) -> Node | None:
    """Return the tensor that `part` is sliced from, or `None` if `part` is not the expected half of it.

    The tensor's last axis must have the size `width`, and `part` must be the half of that axis from `start` on.
    """
    if part.target is not aten.slice.Tensor:
        return None
    whole, axis, first, _, step = arguments(part).values()
    widths = (value(whole).shape[-1], 2 * value(part).shape[-1])
    is_half = axis in (-1, value(part).dim() - 1) and (first or 0, step) == (start, 1) and widths == (width, width)
    return whole if is_half else None
