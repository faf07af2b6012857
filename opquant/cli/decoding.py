"""Decoding an image file without losing bits.

Pillow keeps only the upper 8 bits of a colour image, and opens few float TIFFs. So PNG and TIFF files of more than
8 bits go to imagecodecs and tifffile, and all other files to Pillow.
"""

import contextlib
import io
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import imagecodecs
import numpy
import pillow_heif
import tifffile
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG_DEPTH_AT = 24  # the offset of the bit depth in a PNG file

pillow_heif.register_heif_opener()


class Deep(NamedTuple):
    """An image of more than 8 bits. `colours` has the shape (height, width, 1 or 3), and `alpha` runs from 0 to 1."""

    colours: NDArray[Any]
    alpha: NDArray[Any] | None
    orientation: int
    is_inverted: bool = False


class Decoded(NamedTuple):
    """A file's first image, and whether it holds others. One of 8 bits is upright, and in RGB or RGBA."""

    image: Image.Image | Deep
    has_more: bool


def is_image(path: Path) -> bool:
    """Return whether a file's suffix or else its first bytes are those of an image."""
    if Image.registered_extensions().get(path.suffix.lower()) in Image.OPEN:
        return True
    try:
        if not _start(path).startswith(_TIFF_STARTS):
            Image.open(path).close()
    except UnidentifiedImageError:
        return False
    except Exception:  # decoding it will name the cause
        return True
    return True


def decode(path: Path) -> Decoded:
    """Decode a file by its contents, whatever its suffix says. Each decoder has errors of its own."""
    start = _start(path)
    if start.startswith(_TIFF_STARTS) and (deep := _deep_tiff(path)):
        return deep
    with Image.open(path) as stored:
        # The further images of a camera's JPEG are previews and depth maps.
        has_more = getattr(stored, "is_animated", False) and stored.format not in ("MPO", "PSD")
        if stored.format == "PNG" and start[_PNG_DEPTH_AT] == 16:
            values = imagecodecs.png_decode(path.read_bytes())
        elif stored.mode == "F" or stored.mode.startswith("I"):
            values = numpy.asarray(stored)
        else:
            return Decoded(_in_rgb(ImageOps.exif_transpose(stored)), has_more)
        return Decoded(_deep(values, stored.getexif().get(ExifTags.Base.Orientation, 1)), has_more)


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_PNG_DEPTH_AT + 1)


def _in_rgb(image: Image.Image) -> Image.Image:
    """Return the image in RGB, or in RGBA if it has transparency. Inks become colours by the file's own profile."""
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        inks = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if inks.profile.xcolor_space == "CMYK":  # converting from RGB often leaves the old profile in the file
            return ImageCms.profileToProfile(image, inks, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
    return image.convert("RGBA" if image.has_transparency_data else "RGB")


def _deep_tiff(path: Path) -> Decoded | None:
    """Decode a grey or RGB TIFF whose values are not bytes. Return `None` for any other, which Pillow reads."""
    kinds = tifffile.PHOTOMETRIC
    with _without_tifffile_log(), tifffile.TiffFile(path) as file:
        if not file.pages:
            raise ValueError("it is cut short, or holds no image")
        page = file.pages.first
        if page.dtype in ("uint8", "bool") or page.photometric not in (kinds.MINISBLACK, kinds.MINISWHITE, kinds.RGB):
            return None
        if page.samplesperpixel > 4 or page.imagedepth > 1:
            raise ValueError(f"its shape {page.shape} is not that of a grey or colour image")
        if Image.MAX_IMAGE_PIXELS and page.imagelength * page.imagewidth > 2 * Image.MAX_IMAGE_PIXELS:
            raise ValueError(f"it has more than {2 * Image.MAX_IMAGE_PIXELS:,} pixels, which is the limit")
        values = page.asarray()
        if page.axes.startswith("S"):
            values = numpy.moveaxis(values, 0, -1)
        deep = _deep(values, int(page.tags.valueof("Orientation", 1)))
        if deep.alpha is not None and tifffile.EXTRASAMPLE.ASSOCALPHA in page.extrasamples:
            plain = deep.colours / numpy.where(deep.alpha > 0, deep.alpha, 1)
            deep = deep._replace(colours=plain.clip(max=values.max()).astype(values.dtype))
        return Decoded(deep._replace(is_inverted=page.photometric == kinds.MINISWHITE), len(file.pages) > 1)


@contextlib.contextmanager
def _without_tifffile_log() -> Iterator[None]:
    """Hold back tifffile's log, which has a line for each odd tag of each file and does not name the file."""
    logger = logging.getLogger("tifffile")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def _deep(values: NDArray[Any], orientation: int) -> Deep:
    """Split off the alpha channel. Its greatest value counts as opaque, as it may have as few bits as the colours."""
    if not values.size:
        raise ValueError("it has no pixels")
    if values.dtype.kind not in "iuf":
        raise ValueError(f"its values are {values.dtype}")
    values = numpy.atleast_3d(values)
    if values.shape[2] in (1, 3):
        return Deep(values, None, orientation)
    alpha = numpy.nan_to_num(values[..., -1:].astype(numpy.float32)).clip(min=0)
    return Deep(values[..., :-1], alpha / (alpha.max() or 1), orientation)
