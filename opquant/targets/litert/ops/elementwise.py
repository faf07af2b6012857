"""Arithmetic, comparisons, clamps and functions. They work in the layout of their largest operand."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from opquant.backend import Trait, has, readers, scalar, value
from opquant.targets.litert import rules, table
from opquant.targets.litert.builder import WIDE_MAX, grid
from opquant.targets.litert.site import ACTIVATIONS, Site, bounds_of, computing_type
from opquant.targets.litert.views import UNBOUNDED, View

aten = torch.ops.aten

_SWALLOWS = 1e30  # in float32, adding an activation to such a number leaves it as it is
_ROUNDS = 3  # of a division of int64 through float32, each of which finds 22 bits of the quotient
_WIDEST_STEP = 2.0**-6  # a 16-bit sigmoid or tanh overflows on steps above 2, and is flat long before 32767 of these

PRODUCTS = (aten.mul.Tensor, aten.matmul.default)


def _steps(*views: View) -> list[float]:
    return [float(view.encoding.scale) if view.encoding else 0.0 for view in views]


def _arithmetic(site: Site) -> View:
    operands = [site.operand(operand) for operand in list(site.named.values())[:2]]
    activation, bounds = site.activation
    step = math.prod(_steps(*operands)) if site.op == "MUL" else max(_steps(*operands))
    options = {"fusedActivationFunction": activation} | ({"potScaleInt16": False} if site.op in ("ADD", "SUB") else {})
    return replace(site.builder.pointwise(site.op, operands, site.kind_for_step(step), **options), bounds=bounds)


def _binary(site: Site) -> View:
    """Write an op of two operands that have its result's encoding or type."""
    operands = [site.like_result(operand) for operand in site.named.values()]
    return site.builder.pointwise(site.op, operands, site.kind)


def _floor_division(site: Site) -> View:
    """Write a division of integers. Its kernel takes no int64, so that one is estimated in float and then corrected."""
    builder, (x, divisor) = site.builder, (site.operand(operand) for operand in site.named.values())
    if site.kind != torch.int64:
        return _binary(site)

    def on_integers(code: str, *operands: View) -> View:
        return builder.pointwise(code, operands, torch.int64)

    rest, quotient = on_integers("SUB", x, on_integers("FLOOR_MOD", x, divisor)), site.operand(0)
    for left in reversed(range(_ROUNDS)):
        ratio = builder.pointwise("DIV", [builder.cast(own, torch.float32) for own in (rest, divisor)], torch.float32)
        part = builder.cast(builder.mapped("ROUND", ratio), torch.int64)
        quotient = on_integers("ADD", quotient, part)
        rest = on_integers("SUB", rest, on_integers("MUL", part, divisor)) if left else rest
    return quotient


def _comparison(site: Site) -> View:
    builder, given = site.builder, list(site.named.values())
    dtype = computing_type(torch.result_type(*(value(own) if isinstance(own, Node) else own for own in given)))
    operands = [site.operand(operand, dtype) for operand in given]
    if site.bits and operands[0].encoding == operands[1].encoding:
        # The kernels for codes abort on a scale of 1 or more, and some have none for 16 bits.
        operands = [builder.cast(operand, torch.int32) for operand in operands]
    else:
        operands = [builder.encoded(operand, None) for operand in operands]
    return builder.pointwise(site.op, operands, torch.bool)


def _logical(site: Site) -> View:
    operands = [site.operand(operand, torch.bool) for operand in site.named.values()]
    return site.builder.pointwise(site.op, operands, torch.bool)


def masks_scores(node: Node) -> bool:
    """Tell whether `node` is a `where` that replaces some products by a finite number which a softmax then ignores."""
    if node.target is not aten.where.self or not isinstance(fill := scalar(node.args[2]), float):
        return False
    is_product = getattr(node.args[1], "target", None) in PRODUCTS
    return is_product and -math.inf < fill < -_SWALLOWS and all(has(own, Trait.SOFTMAX) for own in readers(node))


def _select(site: Site) -> View:
    builder, (condition, kept, fill) = site.builder, site.named.values()
    flags = site.operand(condition, torch.bool)
    if site.bits is None and masks_scores(site.node):  # XNNPACK has no choice, so only the small mask goes through one
        offsets = builder.pointwise(site.op, [flags, site.operand(0.0), site.operand(fill)], site.kind)
        return builder.pointwise("ADD", [site.operand(kept), offsets], site.kind, potScaleInt16=False)
    return builder.pointwise(site.op, [flags, site.like_result(kept), site.like_result(fill)], site.kind)


def _cast(site: Site) -> View:
    """Write a cast, whose type the caller then sets. Integers become 16-bit codes directly, with no float between."""
    builder, x = site.builder, site.builder.encoded(site.view_of(site.first), None)
    if site.encoding is None or max(map(abs, site.encoding.bounds)) > torch.iinfo(torch.int32).max / 2:
        return x
    step = math.ceil(max(map(abs, site.encoding.bounds)) / WIDE_MAX)
    if x.dtype in (torch.int32, torch.int64):  # a cast would wrap them around
        for code, bound in (("MAXIMUM", -WIDE_MAX * step), ("MINIMUM", WIDE_MAX * step)):
            x = builder.pointwise(code, [x, site.operand(bound, x.dtype)], x.dtype)
    if step > 1:
        x = builder.pointwise("FLOOR_DIV", [builder.cast(x, torch.int32), site.operand(step, torch.int32)], torch.int32)
    return builder.mapped("CAST", x, grid(16, step))


def _clamp(site: Site) -> View:
    """Write a clamp, but for the sides on which its operand's own activation function or grid has done that."""
    builder, x, (low, high) = site.builder, site.like_result(site.first), bounds_of(site.node)
    least, most = x.bounds
    if x.encoding:
        half, (lowest, highest) = float(x.encoding.scale) / 2, x.encoding.bounds
        least, most = max(least, lowest + half), min(most, highest - half)
    has_kernel = (low, high) in ACTIVATIONS and site.dtype == torch.float32 and (site.bits != 16 or low == 0)
    if (low > least or high < most) and has_kernel:
        return replace(builder.mapped(ACTIVATIONS[low, high], x), bounds=(low, high))
    for code, bound, binds in (("MAXIMUM", low, low > least), ("MINIMUM", high, high < most or high < low)):
        if binds:
            number = builder.constant(torch.tensor(bound).to(computing_type(site.dtype)))
            x = builder.pointwise(code, [x, builder.encoded(number, x.encoding)], site.kind)
    return replace(x, bounds=(low, high) if low <= high else UNBOUNDED)


def fixed_kind(site: Site) -> Any:
    """Return the encoding that the op's kernel prescribes for its result, or else the result's own `kind`."""
    fixed = table.FIXED.get((site.op, site.bits or 0))
    return grid(site.bits or 0, *fixed) if fixed else site.kind


def _function(site: Site) -> View:
    builder, x = site.builder, site.operand(site.first)
    if site.op in ("LOGISTIC", "TANH") and site.bits == 16 and _steps(x)[0] > 1:
        x = builder.encoded(x, grid(16, _WIDEST_STEP))
    if site.dtype == torch.float32:
        return builder.mapped(site.op, x, fixed_kind(site))
    if site.op == "ABS":  # its kernel takes no int64
        negated = builder.pointwise("SUB", [site.operand(0), x], site.kind, potScaleInt16=False)
        return builder.pointwise("MAXIMUM", [x, negated], site.kind)
    if site.op == "SIGN":
        x = builder.pointwise("MAXIMUM", [x, site.operand(-1)], site.kind)
        return builder.pointwise("MINIMUM", [x, site.operand(1)], site.kind)
    return x  # rounding leaves integers as they are


def _gate(site: Site, x: View, result: Any) -> View:
    """Return the hardsigmoid of `x`. On codes, the sum has six times the result's scale, so the product is exact."""
    builder = site.builder
    wide = grid(result.format.bits, 6 * float(result.scale), int(result.zero_point)) if site.bits else result
    shifted = builder.pointwise(
        "ADD", [x, site.operand(3.0)], wide, fusedActivationFunction="RELU6", potScaleInt16=False
    )
    return builder.pointwise("MUL", [shifted, site.operand(1 / 6)], result, fusedActivationFunction="NONE")


def _hardswish(site: Site) -> View:
    x = site.operand(site.first)
    if site.bits != 16:
        return site.builder.mapped(site.op, x, site.kind_for_step(2 * _steps(x)[0]))
    gate = _gate(site, x, grid(16, 1 / WIDE_MAX))
    return site.builder.pointwise("MUL", [x, gate], site.kind, fusedActivationFunction="NONE")


def _arctangent(site: Site) -> View:
    x = site.operand(site.first)
    return site.builder.pointwise(site.op, [x, site.builder.constant(torch.ones(x.shape))], site.kind)


def _with_options(site: Site, **options: Any) -> View:
    return site.builder.mapped(site.op, site.operand(site.first), site.kind, **options)


WRITERS = {
    **dict.fromkeys(("ADD", "SUB", "MUL", "DIV"), _arithmetic),
    **dict.fromkeys(("MAXIMUM", "MINIMUM", "FLOOR_MOD", "POW"), _binary),
    "FLOOR_DIV": _floor_division,
    **dict.fromkeys(rules.COMPARISONS, _comparison),
    **dict.fromkeys(("LOGICAL_AND", "LOGICAL_OR", "LOGICAL_NOT"), _logical),
    **dict.fromkeys(rules.FUNCTIONS, _function),
    "SELECT_V2": _select,
    "CAST": _cast,
    "Clamp": _clamp,
    "ATAN2": _arctangent,
    "GELU": lambda site: _with_options(site, approximate=site.named["approximate"] == "tanh"),
    "LEAKY_RELU": lambda site: _with_options(site, alpha=site.named["negative_slope"]),
    "HARD_SWISH": _hardswish,
    "HardSigmoid": lambda site: _gate(site, site.operand(site.first), site.kind),
}
