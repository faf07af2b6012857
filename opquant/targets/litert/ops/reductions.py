"""Ops that work along some axes: reductions, softmaxes, running sums and rankings."""

import math
from collections.abc import Callable

import torch

from opquant.backend import Encoding
from opquant.targets.litert.builder import USUAL_RANK, Builder, grid, kind_of, resized
from opquant.targets.litert.ops.elementwise import PRODUCTS, fixed_kind, masks_scores
from opquant.targets.litert.site import Site, computing_type
from opquant.targets.litert.views import View

aten = torch.ops.aten

_LOWEST = torch.finfo(torch.float32).min
_LEAST_SCALE = 2.0**-24  # the reference kernels of an 8-bit softmax abort on a quarter of this


def _reduced(builder: Builder, code: str, x: View, axes: list[int], kind: torch.dtype | Encoding | None = None) -> View:
    """Reduce `x` over these axes, and keep them."""
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    order = x.order if len(x.shape) <= USUAL_RANK else x.with_last(*(axis for axis in x.order if axis in axes))
    sizes, places = [shape[axis] for axis in order], sorted(map(order.index, axes))
    whole = None
    if len(order) > USUAL_RANK:
        sizes, places = [math.prod(shape), 1], [1]
        whole = [sizes[0], math.prod(x.shape) // sizes[0]]
    result = builder.add(code, [builder.stored(x, order, whole), places], sizes, kind or kind_of(x), keepDims=True)
    return View(result, shape, order)


def _reduction(site: Site) -> View:
    x = site.with_an_axis(site.operand(site.first, torch.bool if site.op == "REDUCE_ANY" else None))
    dims = site.named.get("dim")
    axes = [dim % len(x.shape) for dim in ([dims] if isinstance(dims, int) else dims or range(len(x.shape)))]
    kind = site.kind if site.op in ("MEAN", "SUM") else None
    return site.builder.reshaped(_reduced(site.builder, site.op, x, axes, kind), site.shape)


def _on_rows(site: Site, dtype: torch.dtype) -> View:
    """Return the operand with the op's axis last in memory."""
    x = site.with_an_axis(site.operand(site.first, dtype))
    return site.builder.arranged(x, x.with_last(site.named["dim"]))


def _softmax(site: Site) -> View:
    builder, axis, x = site.builder, site.named["dim"], _on_rows(site, torch.float32)
    is_live = _live_rows(site)
    if is_live:
        x = builder.pointwise("MAXIMUM", [x, site.operand(_LOWEST)], torch.float32)
    if x.encoding and site.bits == 8 and x.encoding.scale < _LEAST_SCALE:
        x = builder.encoded(x, grid(8, _LEAST_SCALE))
    rows, _ = builder.along(x, axis)
    options = {"beta": 1.0} if site.op == "SOFTMAX" else {}
    result = View(builder.add(site.op, [rows], rows.shape, fixed_kind(site), **options), x.shape, x.order)
    if is_live:
        result = builder.pointwise("MUL", [result, is_live], torch.float32, fusedActivationFunction="NONE")
    return builder.reshaped(result, site.shape)


def _live_rows(site: Site) -> View | None:
    """Return 0 for each row of attention's float softmax that is all minus infinity, and 1 for the others.

    Return `None` if no row can be. Of a sum, the mask is read, since the kernels of ADD turn infinities into numbers.
    """
    builder, scores = site.builder, site.first
    is_finite = scores.target in PRODUCTS or masks_scores(scores)
    if site.node.target is not aten._safe_softmax.default or site.bits or is_finite:
        return None
    is_masked = scores.target is aten.add.Tensor and scores.args[0].target in PRODUCTS
    mask = site.with_an_axis(site.operand(scores.args[1] if is_masked else scores))
    mask = builder.reshaped(mask, (1,) * (len(site.shape) - len(mask.shape)) + mask.shape)
    is_open = builder.pointwise("GREATER", [mask, site.operand(-math.inf)], torch.bool)
    return builder.cast(_reduced(builder, "REDUCE_ANY", is_open, [site.named["dim"] % len(mask.shape)]), torch.float32)


def _running_sum(site: Site) -> View:
    x = site.with_an_axis(site.operand(site.first))
    source, place = site.builder.along(x, site.named["dim"])
    result = site.builder.add(site.op, [source, place], source.shape, site.kind, exclusive=False)
    return site.builder.reshaped(View(result, x.shape, x.order), site.shape)


def _index(site: Site) -> View:
    builder, x, axis = site.builder, site.view_of(site.first), site.named["dim"]
    x, axis = (builder.reshaped(x, [1, math.prod(x.shape)]), 1) if axis is None or len(x.shape) < 2 else (x, axis)
    code = site.op
    if x.dtype == torch.int64:  # the kernels take none, so they find the first value that equals the extreme
        extreme = _reduced(builder, code.replace("ARG", "REDUCE"), x, [axis % len(x.shape)])
        code, x = "ARG_MAX", builder.pointwise("EQUAL", [x, extreme], torch.bool)
    source, place = builder.along(x if x.dtype in (torch.float32, torch.int8) else builder.cast(x, torch.int32), axis)
    shape = source.shape[:place] + source.shape[place + 1 :]
    result = builder.add(code, [source, place], shape, torch.int64, outputType=torch.int64)
    return builder.reshaped(View(result, resized(x.shape, axis % len(x.shape), 1), x.order), site.shape)


def _largest(site: Site) -> list[View]:
    builder, x, count = site.builder, _on_rows(site, computing_type(site.dtype)), site.named["k"]
    rows, place = builder.along(x, site.named["dim"])
    outputs = [builder.tensor_of(resized(rows.shape, place, count), kind) for kind in (kind_of(x), torch.int32)]
    builder.emit(site.op, [rows, count], outputs)
    return [builder.reshaped(View(own, site.shape or (1,), x.order), site.shape) for own in outputs]


WRITERS: dict[str, Callable[[Site], View | list[View]]] = {
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "REDUCE_ANY"), _reduction),
    **dict.fromkeys(("SOFTMAX", "LOG_SOFTMAX"), _softmax),
    **dict.fromkeys(("ARG_MAX", "ARG_MIN"), _index),
    "CUMSUM": _running_sum,
    "TOPK_V2": _largest,
}
