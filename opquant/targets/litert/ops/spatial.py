"""Pools and upsampling, and the padding that they share with convs. All of them work channels-last."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from opquant.rewrites.pooling import windows
from opquant.targets.litert.builder import Builder, kind_of
from opquant.targets.litert.ops.movement import padded
from opquant.targets.litert.site import Site
from opquant.targets.litert.views import View, channels_last

_IMAGE = channels_last(4)


def with_windows(
    builder: Builder, x: View, reach: Sequence[int], strides: Sequence[int], padding: Sequence[int], fill: float = 0.0
) -> tuple[View, str]:
    """Return `x` channels-last, and the name of LiteRT's padding under which its windows lie as torch's do.

    "SAME" puts an odd amount's last pixel after the image. Where torch's padding differs from that, `x` is padded.
    """
    x = builder.arranged(x, channels_last(len(x.shape)))
    axes = list(zip(x.shape[2:], reach, strides, padding, strict=True))
    if not any(padding):
        return x, "VALID"
    if all(_pads_as_same(*axis) for axis in axes):
        return x, "SAME"
    return padded(builder, x, [(0, 0), (0, 0), *((amount, amount) for amount in padding)], fill), "VALID"


def _pads_as_same(size: int, reach: int, stride: int, padding: int) -> bool:
    count = math.ceil(size / stride)
    is_as_long = count == (size + 2 * padding - reach) // stride + 1
    return is_as_long and padding == max((count - 1) * stride + reach - size, 0) // 2


def _in_place_of(site: Site, x: View, inputs: Sequence[object], **options: object) -> View:
    """Add an operator that gives an image of another size, in the encoding of `x`."""
    builder, shape = site.builder, [site.shape[axis] for axis in _IMAGE]
    result = builder.add(site.op, [builder.stored(x, _IMAGE), *inputs], shape, kind_of(x), **options)
    return replace(View.of(result, _IMAGE), bounds=x.bounds)


def _pool(site: Site) -> View:
    x, (kernel, strides, padding, _) = site.operand(site.first, torch.float32), windows(site.node, 2).values()
    is_positive = x.bounds[0] >= 0 or (x.encoding is not None and x.encoding.bounds[0] >= 0)
    lowest = 0.0 if is_positive else torch.finfo(torch.float32).min  # delegates and NPUs pad only with zeros
    source, name = with_windows(site.builder, x, kernel, strides, padding, lowest)
    options = {"filterHeight": kernel[0], "filterWidth": kernel[1], "strideH": strides[0], "strideW": strides[1]}
    return _in_place_of(site, replace(source, bounds=x.bounds), (), padding=name, **options)


def _nearest(site: Site) -> View:
    x = site.operand(site.first, torch.float32)
    # The kernels multiply by a rounded ratio. Unless that is exact, only a pixel's centre surely lands in its source.
    is_exact = all(
        (after // before).bit_count() == 1 for before, after in zip(x.shape[2:], site.shape[2:], strict=True)
    )
    return _in_place_of(site, x, [site.shape[2:]], halfPixelCenters=not is_exact)


def _bilinear(site: Site) -> View:
    x, corners = site.operand(site.first, torch.float32), site.named["align_corners"]
    return _in_place_of(site, x, [site.shape[2:]], alignCorners=corners, halfPixelCenters=not corners)


WRITERS = {
    "AVERAGE_POOL_2D": _pool,
    "MAX_POOL_2D": _pool,
    "RESIZE_NEAREST_NEIGHBOR": _nearest,
    "RESIZE_BILINEAR": _bilinear,
}
