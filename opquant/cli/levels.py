"""Choosing black and white for images of more than 8 bits.

Such a file does not say what its values mean: a 16-bit PNG may hold 12-bit data, and a float TIFF may run to 1 or
to 255. The values of all images decide together, so that a dark image stays darker than the others.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy
from numpy.typing import NDArray

_USUAL_BITS = (8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 31, 32)  # sensors' depths, then int32 and uint32
_FLOAT_WHITES = (1, 255)
_OVERSHOOT = 0.25  # resampling and sharpening leave floats up to this share outside their range
_DARK = 1 / 16  # an image whose brightest value is at most this share of white looks black
_FILLED = 0.75  # the brightest value of nearly any photo is above this share of white


class Levels(NamedTuple):
    """The values that become 0 and 255."""

    black: float
    white: float

    def apply(self, values: NDArray[Any]) -> NDArray[numpy.uint8]:
        """Return the values in 8 bits. NaN becomes black."""
        scaled = values.astype(numpy.float64)  # changed in place, since a photo in float64 takes hundreds of megabytes
        scaled -= self.black
        scaled *= 255 / (self.white - self.black)
        numpy.nan_to_num(scaled, copy=False).clip(0, 255, out=scaled)
        return scaled.round(out=scaled).astype(numpy.uint8)


class Extent(NamedTuple):
    """The type of an image's values, and the least and the greatest that are finite."""

    dtype: str
    low: float
    high: float

    @classmethod
    def of(cls, values: NDArray[Any]) -> "Extent":
        """Return the extent of an image. One that was widened from 8 to 16 bits counts as reaching white."""
        if values.dtype.name == "uint16" and values.any() and not (values % 257).any():
            return cls("uint16", 0, 2**16 - 1)
        if values.dtype.kind == "f":
            finite = values[numpy.isfinite(values)]
            return cls("float", float(finite.min()), float(finite.max())) if finite.size else cls("float", 0, 0)
        return cls(values.dtype.name, int(values.min()), int(values.max()))


def levels_of(image: Extent, everything: Sequence[Extent]) -> Levels:
    """Return the levels that an image shares with the others of its type, unless it clearly has a range of its own."""
    alike = [image, *(extent for extent in everything if extent.dtype == image.dtype)]
    shared = _levels(Extent(image.dtype, min(extent.low for extent in alike), max(extent.high for extent in alike)))
    own = _usual_levels(image)
    if own is None:
        return shared
    is_saturated = image.high == own.white
    would_be_black = own.white <= _DARK * (shared.white - shared.black)
    return own if is_saturated or (would_be_black and (own.white == 1 or image.high >= _FILLED * own.white)) else shared


def _levels(extent: Extent) -> Levels:
    """Return a usual range if one fits, and otherwise stretch the values to fill 8 bits."""
    if usual := _usual_levels(extent):
        return usual
    black = min(extent.low, 0)
    return Levels(black, extent.high if extent.high > black else black + max(abs(black), 1))


def _usual_levels(extent: Extent) -> Levels | None:
    """Return the narrowest usual range that holds the values, or `None` if they fit none."""
    if extent.dtype != "float":
        whites = (2**bits - 1 for bits in _USUAL_BITS)
        return next((Levels(0, white) for white in whites if extent.low >= 0 and extent.high <= white), None)
    for white in _FLOAT_WHITES:
        if _DARK * white < extent.high <= (1 + _OVERSHOOT) * white and extent.low >= -_OVERSHOOT * extent.high:
            return Levels(0, white)
    return None
