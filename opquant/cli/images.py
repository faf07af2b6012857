"""Reading a folder's images as 8-bit RGB, which is what a model's preprocessing takes."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from opquant.cli.decoding import Decoded, Deep, decode, is_image
from opquant.cli.folders import files_below
from opquant.cli.levels import Extent, Levels, levels_of
from opquant.cli.notes import Notes
from opquant.core.errors import first_line

_LIGHT_INK = 204  # ink whose mean is above this, 80% of white, would hardly show on white
_NEARLY_BLACK = 16  # a photo has brighter pixels than this; a mask of class numbers often has none
_CERTAIN = {("uint16", Levels(0, 2**16 - 1)), ("float", Levels(0, 1))}  # what these types usually mean


def listed(folder: Path, notes: Notes) -> list[Path]:
    """Return the image files below a folder, sorted, and note the other files."""
    images = []
    for path in files_below(folder, notes):
        if is_image(path):
            images.append(path)
        else:
            notes.add("left out, as no image of a known format", path)
    return images


def read(paths: Sequence[Path], most: int, notes: Notes) -> Iterator[Image.Image]:
    """Yield the first `most` readable images, upright and in RGB. Only one is in memory at a time."""
    extents: list[Extent] = []
    for path, (image, has_more) in itertools.islice(_decoded(paths, notes), most):
        if has_more:
            notes.add("with several frames or pages, of which the first is used", path)
        if isinstance(image, Deep):
            extents = extents or _extents(paths, most)
            image = _in_8_bits(image, extents, path, notes)
        if image.mode == "RGBA":
            image = _on_background(image, path, notes)
        if numpy.asarray(image).max() < _NEARLY_BLACK:
            notes.add("used, though black or nearly so", path)
        yield image


def _decoded(paths: Sequence[Path], notes: Notes | None) -> Iterator[tuple[Path, Decoded]]:
    for path in paths:
        try:
            decoded = decode(path)
        except Exception as error:  # each decoder has errors of its own
            if notes:
                notes.add("left out, as unreadable", path, _cause(error))
        else:
            yield path, decoded


def _cause(error: Exception) -> str:
    if isinstance(error, UnidentifiedImageError):
        return "damaged, or no image of a known format"
    return getattr(error, "strerror", None) or first_line(error)


def _extents(paths: Sequence[Path], most: int) -> list[Extent]:
    """Return the extents of the images of more than 8 bits, among those that `read` yields."""
    images = (decoded.image for _, decoded in itertools.islice(_decoded(paths, None), most))
    return [Extent.of(image.colours) for image in images if isinstance(image, Deep)]


def _in_8_bits(deep: Deep, extents: list[Extent], path: Path, notes: Notes) -> Image.Image:
    extent = Extent.of(deep.colours)
    levels = levels_of(extent, extents)
    if (extent.dtype, levels) not in _CERTAIN:
        notes.add(f"with {extent.dtype} values, read from {levels.black:.10g} to {levels.white:.10g}", path)
    if not numpy.isfinite(deep.colours).all():
        notes.add("with NaN or infinite values, read as black or white", path)
    colours = levels.apply(deep.colours)
    if deep.is_inverted:
        colours = ~colours
    image = Image.fromarray(colours[..., 0] if colours.shape[2] == 1 else colours).convert("RGB")
    if deep.alpha is not None:
        image.putalpha(Image.fromarray(Levels(0, 1).apply(deep.alpha[..., 0])))
    image.getexif()[ExifTags.Base.Orientation] = deep.orientation
    return ImageOps.exif_transpose(image)


def _on_background(image: Image.Image, path: Path, notes: Notes) -> Image.Image:
    """Return an RGBA image on white, or on black if what it shows is itself nearly white."""
    alpha = numpy.asarray(image.getchannel("A"))
    if not alpha.any():
        notes.add("wholly transparent, and read as opaque", path)
    if not alpha.any() or alpha.min() == 255:
        return image.convert("RGB")
    is_light = numpy.average(numpy.asarray(image.convert("L")), weights=alpha.astype(numpy.float32)) > _LIGHT_INK
    background = "black" if is_light else "white"
    notes.add(f"with transparency, put on {background}", path)
    return Image.alpha_composite(Image.new("RGBA", image.size, background), image).convert("RGB")
