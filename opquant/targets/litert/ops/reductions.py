"""Ops that work along some axes: reductions, softmaxes, running sums and rankings."""

import math
from collections.abc import Callable

import torch

from opquant.backend import Encoding, value
from opquant.targets.litert.builder import USUAL_RANK, Builder, kind_of, resized
from opquant.targets.litert.ops.elementwise import fixed_kind, masks_scores
from opquant.targets.litert.site import Site, computing_type
from opquant.targets.litert.views import View

aten = torch.ops.aten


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


def _with_an_axis(site: Site, x: View) -> View:
    return site.builder.reshaped(x, x.shape or [1])


def _reduction(site: Site) -> View:
    x = _with_an_axis(site, site.operand(site.first, torch.bool if site.op == "REDUCE_ANY" else None))
    dims = site.named.get("dim")
    axes = [dim % len(x.shape) for dim in ([dims] if isinstance(dims, int) else dims or range(len(x.shape)))]
    kind = site.kind if site.op in ("MEAN", "SUM") else None
    return site.builder.reshaped(_reduced(site.builder, site.op, x, axes, kind), site.shape)


def _on_rows(site: Site) -> View:
    """Return the operand with the op's axis last in memory."""
    x = _with_an_axis(site, site.operand(site.first, computing_type(value(site.first).dtype)))
    return site.builder.arranged(x, x.with_last(site.named["dim"]))


def _softmax(site: Site) -> View:
    builder, axis = site.builder, site.named["dim"]
    x = builder.encoded(_on_rows(site), None) if site.bits is None else _on_rows(site)
    x, peaks = builder.cast(x, torch.float32) if x.encoding is None else x, None
    is_finite = site.first.target in (aten.mul.Tensor, aten.matmul.default) or masks_scores(site.first)
    if site.node.target is aten._safe_softmax.default and x.encoding is None and not is_finite:
        peaks = _reduced(builder, "REDUCE_MAX", x, [axis % len(x.shape)])
        x = builder.pointwise("MAXIMUM", [x, site.operand(torch.finfo(torch.float32).min)], torch.float32)
    rows, _ = builder.along(x, axis)
    options = {"beta": 1.0} if site.op == "SOFTMAX" else {}
    result = View(builder.add(site.op, [rows], rows.shape, fixed_kind(site), **options), x.shape, x.order)
    if peaks is not None:  # a row in which all is masked gives zeros
        is_live = builder.cast(
            builder.pointwise("GREATER", [peaks, site.operand(-math.inf)], torch.bool), torch.float32
        )
        result = builder.pointwise("MUL", [result, is_live], torch.float32, fusedActivationFunction="NONE")
    return builder.reshaped(result, site.shape)


def _running_sum(site: Site) -> View:
    x = _with_an_axis(site, site.operand(site.first))
    source, place = site.builder.along(x, site.named["dim"])
    result = site.builder.add(site.op, [source, place], source.shape, site.kind, exclusive=False)
    return site.builder.reshaped(View(result, x.shape, x.order), site.shape)


def _index(site: Site) -> View:
    builder, x, axis = site.builder, site.view_of(site.first), site.named["dim"]
    if x.dtype not in (torch.float32, torch.int8):  # the kernels take neither int16 nor int64
        x = builder.cast(x, torch.int32)
    x, axis = (builder.reshaped(x, [1, math.prod(x.shape)]), 1) if axis is None or len(x.shape) < 2 else (x, axis)
    source, place = builder.along(x, axis)
    shape = source.shape[:place] + source.shape[place + 1 :]
    result = builder.add(site.op, [source, place], shape, torch.int64, outputType=torch.int64)
    return builder.reshaped(View(result, resized(x.shape, axis % len(x.shape), 1), x.order), site.shape)


def _largest(site: Site) -> list[View]:
    builder, x, count = site.builder, _on_rows(site), site.named["k"]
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
