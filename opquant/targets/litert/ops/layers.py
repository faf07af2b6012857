"""Convs, linear layers and products of two activations."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from opquant.backend import Encoding, per_axis, value
from opquant.targets.litert.graph import Tensor
from opquant.targets.litert.ops import weights
from opquant.targets.litert.ops.movement import sliced
from opquant.targets.litert.ops.spatial import with_windows
from opquant.targets.litert.site import Site
from opquant.targets.litert.views import UNBOUNDED, View, channels_last

_MATMUL_RANK = 5  # the most axes that BATCH_MATMUL takes


def _weight(site: Site, order: Sequence[int]) -> Tensor:
    """Return a layer's weight with its axes in `order`: as codes if its kernel reads those, and else in float."""
    builder, weight = site.builder, site.named["weight"]
    is_linear = site.op == "FULLY_CONNECTED"
    if weights.has_kernel(site, weight) and site.op != "CONV_3D":
        is_hybrid = site.is_dynamic and (is_linear or (site.op == "CONV_2D" and site.named["groups"] == 1))
        codes = weights.codes_of(site, weight, order, takes_4_bits=is_linear and is_hybrid)
        if site.bits or is_hybrid:
            return codes
        if codes.encoding and not codes.encoding.format.block_size:  # a delegate does this once, as it loads the file
            return builder.add("DEQUANTIZE", [codes], codes.shape, torch.float32)
    return builder.stored(_as_image(site, builder.encoded(site.view_of(weight), None)), order)


def _as_image(site: Site, x: View) -> View:
    """Give a tensor of a 1D conv a height of 1."""
    return site.builder.reshaped(x, (*x.shape[:2], 1, x.shape[2])) if len(x.shape) == 3 else x


def _settings(site: Site, name: str, neutral: int) -> list[int]:
    """Return a conv's stride or the like for each spatial axis, and `neutral` for the height of a 1D conv."""
    rank = len(site.shape) - 2
    return [neutral] * (rank == 1) + per_axis(site.named[name], rank)


def _kind(site: Site, x: View, weight: Tensor) -> torch.dtype | Encoding:
    if x.encoding is None or weight.encoding is None:
        return site.kind
    return site.kind_for_step(float(x.encoding.scale * weight.encoding.scale.max()))


def _conv(site: Site) -> View:
    builder, x, groups = site.builder, _as_image(site, site.operand(site.first)), site.named["groups"]
    order, channels = channels_last(len(x.shape)), site.shape[1]
    strides, dilations = _settings(site, "stride", 1), _settings(site, "dilation", 1)
    kernel = [1] * (len(site.shape) == 3) + list(value(site.named["weight"]).shape[2:])
    reach = [spacing * (size - 1) + 1 for spacing, size in zip(dilations, kernel, strict=True)]
    x, padding = with_windows(builder, x, reach, strides, _settings(site, "padding", 0))
    activation, bounds = site.activation
    options: dict[str, Any] = {"padding": padding, "fusedActivationFunction": activation}
    for side, stride, spacing in zip("DHW"[-len(strides) :], strides, dilations, strict=True):
        options |= {f"stride{side}": stride, f"dilation{side}Factor": spacing}
    if site.op == "CONV_3D":
        code, weight = site.op, _weight(site, (2, 3, 4, 1, 0))
    elif groups == x.shape[1] > 1:
        code, weight = "DEPTHWISE_CONV_2D", _weight(site, (1, 2, 3, 0))
        options["depthMultiplier"] = channels // groups
    else:
        code, weight = site.op, _weight(site, order)
    inputs = [builder.stored(x), weight, weights.bias_of(site, x, weight, channels)]
    shape = [site.shape[0], *[1] * (len(site.shape) == 3), *site.shape[2:], channels]
    result = builder.add(code, inputs, shape, _kind(site, x, weight), **options)
    return View(result, site.shape, channels_last(len(site.shape)), bounds)


def _transposed_conv(site: Site) -> View:
    builder, x, weight = site.builder, _as_image(site, site.operand(site.first)), _weight(site, (1, 2, 3, 0))
    order, strides, starts = channels_last(4), _settings(site, "stride", 1), _settings(site, "padding", 0)
    wanted = [1] * (len(site.shape) == 3) + list(site.shape[2:])
    axes = list(zip(x.shape[2:], weight.shape[1:3], strides, starts, wanted, strict=True))
    is_same = all(out == n * step and k >= step and start == (k - step) // 2 for n, k, step, start, out in axes)
    # Otherwise the operator computes all that the kernel reaches, and slices take torch's padding off.
    sizes = wanted if is_same else [max((n - 1) * step + k, start + out) for n, k, step, start, out in axes]
    shape, (activation, bounds) = [site.shape[0], *sizes, site.shape[1]], site.activation
    options = {"padding": "SAME" if is_same else "VALID", "strideH": strides[0], "strideW": strides[1]}
    inputs = [shape, weight, builder.stored(x, order), weights.bias_of(site, x, weight, site.shape[1])]
    tensor = builder.add(site.op, inputs, shape, _kind(site, x, weight), fusedActivationFunction=activation, **options)
    result = replace(View.of(tensor, order), bounds=bounds)
    for axis, (start, size) in () if is_same else enumerate(zip(starts, wanted, strict=True), 2):
        result = sliced(builder, result, axis, range(start, start + size))
    return builder.reshaped(result, site.shape)


def _linear(site: Site) -> View:
    builder, x = site.builder, site.operand(site.first)
    (weight, factor), order = weights.within_float16(_weight(site, (0, 1))), x.with_last(-1)
    x, channels = builder.arranged(x, order), site.shape[-1]
    has_rows = x.tensor.shape[-1:] == x.shape[-1:] and 2 <= len(x.tensor.shape) <= 4
    rows = x.tensor if has_rows else builder.stored(x, None, [math.prod(x.shape[:-1]), x.shape[-1]])
    activation, bounds = site.activation if factor == 1 else ("NONE", UNBOUNDED)
    result = builder.add(
        site.op,
        [rows, weight, weights.bias_of(site, x, weight, channels, factor)],
        [*rows.shape[:-1], channels],
        _kind(site, x, weight),
        fusedActivationFunction=activation,
        keepNumDims=True,
        asymmetricQuantizeInputs=x.encoding is None and weight.encoding is not None,
    )
    return weights.scaled(site, View(result, site.shape, order, bounds), factor)


def _matmul(site: Site) -> View:
    builder, rank = site.builder, len(site.shape)
    first, second = (site.operand(operand) for operand in site.named.values())
    *batch, rows, columns = range(len(second.shape))
    if is_turned := second.long_axes(second.order)[-1:] == [rows]:
        second = second.permuted([*batch, columns, rows])
    inputs = []
    for x in (first, second):
        x = builder.reshaped(x, (1,) * (rank - len(x.shape)) + x.shape)
        if rank > _MATMUL_RANK:
            x = builder.broadcast(x, site.shape[:-2] + x.shape[-2:])
        merged = [math.prod(x.shape[:-2]), *x.shape[-2:]] if rank > _MATMUL_RANK else None
        inputs.append(builder.stored(x, range(rank), merged))
    shape = [*inputs[0].shape[:1], *site.shape[-2:]] if rank > _MATMUL_RANK else site.shape
    step = float(first.encoding.scale * second.encoding.scale) if first.encoding and second.encoding else 0.0
    result = builder.add(site.op, inputs, shape, site.kind_for_step(step), adjY=is_turned)
    return View(result, site.shape, tuple(range(rank)))


WRITERS = {
    "CONV_2D": _conv,
    "CONV_3D": _conv,
    "TRANSPOSE_CONV": _transposed_conv,
    "FULLY_CONNECTED": _linear,
    "BATCH_MATMUL": _matmul,
}
