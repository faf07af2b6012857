import os
import struct

import imagecodecs
import numpy
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from opquant.cli import images
from opquant.cli.levels import Extent, levels_of
from opquant.cli.notes import Notes

GREY = numpy.linspace(0, 255, 24 * 32).round().astype("uint8").reshape(24, 32)
COLOUR = numpy.dstack([GREY, GREY[::-1], GREY // 2])
INK = numpy.where(numpy.eye(24, 32), 255, 0).astype("uint8")


def read(folder, most=128):
    with Notes(folder, "file") as notes:
        return [numpy.asarray(each).astype(int) for each in images.read(images.listed(folder, notes), most, notes)]


def in_rgb(values):
    return numpy.broadcast_to(numpy.atleast_3d(values), (*values.shape[:2], 3))


def scaled(values, white, dtype):
    values = values / 255 * white
    return (values if "float" in dtype else values.round()).astype(dtype)


def png(path, values):
    path.write_bytes(imagecodecs.png_encode(numpy.ascontiguousarray(values)))


def tiff(path, values, **options):
    tifffile.imwrite(path, values, **{"photometric": "rgb" if values.ndim == 3 else "minisblack", **options})


@pytest.mark.parametrize("values", [GREY, COLOUR], ids=["grey", "colour"])
@pytest.mark.parametrize(
    ("write", "dtype", "white"),
    [
        *((write, "uint16", white) for write in (png, tiff) for white in (255, 1023, 4095, 65535)),
        *((tiff, "float32", white) for white in (1, 255, 7.5, 1e-3, 4095)),
        *((tiff, "int32", white) for white in (255, 65535, 2**31 - 1)),
        (tiff, "float64", 1),
        (tiff, "uint32", 2**32 - 1),
    ],
)
def test_any_depth_gives_the_same_pixels(tmp_path, capsys, values, write, dtype, white):
    write(tmp_path / "a", scaled(values, white, dtype))
    numpy.testing.assert_array_equal(read(tmp_path), [in_rgb(values)])
    is_certain = (dtype, white) in {("uint16", 65535), ("float32", 1), ("float64", 1)}
    assert ("read from 0 to" in capsys.readouterr().err) != is_certain


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (COLOUR / 127.5 - 1, {}),
        (scaled(COLOUR, 4095, "uint16"), {"compression": "lzw", "byteorder": ">"}),
        (numpy.moveaxis(COLOUR / 255, 2, 0), {"planarconfig": "separate"}),
        (numpy.rot90(COLOUR / 255), {"extratags": [(274, "H", 1, 6)]}),
        (numpy.where(COLOUR, COLOUR / 255, numpy.nan), {}),
    ],
    ids=["signed", "lzw", "planes", "turned", "nan"],
)
def test_other_tiffs(tmp_path, values, options):
    tiff(tmp_path / "a.tif", values, **options)
    numpy.testing.assert_array_equal(read(tmp_path), [COLOUR])


def test_a_dark_image_stays_dark_and_one_of_another_range_does_not(tmp_path):
    for name, white in {"a": 4095, "b": 700}.items():
        png(tmp_path / f"{name}.png", scaled(GREY, white, "uint16"))
    for name, white in {"c": 255, "d": 0.9}.items():
        tiff(tmp_path / f"{name}.tif", scaled(GREY, white, "float32"))
    assert [each.max() for each in read(tmp_path)] == [255, 44, 255, 229]
    png(tmp_path / "e.png", scaled(GREY, 65535, "uint16"))
    assert [each.max() for each in read(tmp_path)] == [255, 3, 255, 229, 255]


@given(st.lists(st.lists(st.floats(width=32), min_size=1, max_size=4), min_size=1, max_size=3))
def test_levels_keep_the_order_of_any_floats(files):
    extents = [Extent.of(numpy.array(each, "float32")) for each in files]
    values = numpy.sort([each for each in files[0] if not numpy.isnan(each)])
    levels = levels_of(extents[0], extents)
    assert levels.black < levels.white and (numpy.diff(levels.apply(values).astype(int)) >= 0).all()


def with_palette(path, level):
    image = Image.fromarray(INK // 255).convert("P")
    image.putpalette([level] * 6)
    image.save(path, transparency=0)


@pytest.mark.parametrize("level", [0, 255], ids=["black", "white"])
@pytest.mark.parametrize(
    "save",
    [
        lambda path, level: png(path, numpy.dstack([numpy.full_like(COLOUR, level), INK])),
        lambda path, level: png(path, numpy.dstack([numpy.full_like(GREY, level), INK])),
        lambda path, level: png(path, numpy.dstack([numpy.full_like(COLOUR, level), INK]).astype("uint16") * 257),
        lambda path, level: Image.fromarray(numpy.where(INK, level, 9).astype("uint8")).save(path, transparency=9),
        lambda path, level: Image.fromarray(numpy.where(INK, level * 257, 9).astype("u2")).save(path, transparency=9),
        with_palette,
    ],
    ids=["RGBA", "LA", "RGBA16", "tRNS", "tRNS16", "palette"],
)
def test_ink_on_transparency_shows(tmp_path, capsys, save, level):
    save(tmp_path / "a.png", level)
    numpy.testing.assert_array_equal(read(tmp_path), [in_rgb(INK if level else 255 - INK)])
    assert f"put on {'black' if level else 'white'}: a.png" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "kind", "mode", "options"),
    [
        ("a.HEIC", "HEIF", "RGB", {"quality": -1, "chroma": 444, "matrix_coefficients": 0}),
        ("a.jp2", "JPEG2000", "RGB", {}),
        ("a.tga", "TGA", "RGB", {}),
        ("a", "QOI", "RGB", {}),
        ("a.2024", "PNG", "RGB", {}),
        ("a.jpg", "TIFF", "CMYK", {}),
    ],
)
def test_the_contents_decide_the_format(tmp_path, capsys, name, kind, mode, options):
    Image.fromarray(COLOUR).convert(mode).save(tmp_path / name, kind, **options)
    numpy.testing.assert_array_equal(read(tmp_path), [COLOUR])
    assert not capsys.readouterr().err


def test_cmyk_follows_its_profile(tmp_path):
    # An ICC profile by which pure cyan ink is a neutral grey of lightness 50, which is 119 in sRGB.
    corners = b"".join(bytes([{0: 255, 8: 128}.get(inks, 0), 128, 128]) for inks in range(16))
    ramp, identity = bytes(range(256)), struct.pack(">9i", *(numpy.eye(3, dtype=int).flatten() << 16))
    table = b"mft1\0\0\0\0\4\3\2\0" + identity + ramp * 4 + corners + ramp * 3
    header = struct.pack(">I4xI12s12x4s88x", 144 + len(table), 0x02100000, b"prtrCMYKLab ", b"acsp")
    profile = header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
    Image.new("CMYK", (8, 8), (255, 0, 0, 0)).save(tmp_path / "a.jpg", icc_profile=profile)
    numpy.testing.assert_allclose(read(tmp_path), 119, atol=1)


def test_links_neither_repeat_a_photo_nor_vanish(tmp_path, capsys):
    folder = tmp_path / "photos"
    for level, name in enumerate(["photos/cats/a.png", "elsewhere/b.png", "beside.png"], 100):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        png(tmp_path / name, numpy.full_like(GREY, level))
    links = {"cats/loop": "..", "up": "..", "again.png": "cats/a.png", "all": "cats", "more": "../elsewhere"}
    for name, target in (links | {"gone.png": "absent", "self.png": "self.png"}).items():
        (folder / name).symlink_to(target)
    os.mkfifo(folder / "pipe.png")
    assert [each.max() for each in read(folder)] == [100, 101]
    err = capsys.readouterr().err
    assert all(name in err for name in ("up, cats/loop", "all, again.png", "gone.png", "self.png", "pipe.png"))


def test_an_unreadable_folder_is_named(tmp_path, capsys, monkeypatch):
    def refusing(path, scandir=os.scandir):
        if path.name == "locked":
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    (tmp_path / "locked").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", refusing)
        assert not read(tmp_path)
    assert "unreadable (Permission denied): locked" in capsys.readouterr().err


def test_many_files_that_are_left_out_take_few_lines(tmp_path, capsys):
    png(tmp_path / "whole.png", COLOUR)
    for index in range(100):
        (tmp_path / f"{index}.txt").write_text("a label")
        (tmp_path / f"{index}.png").write_bytes((tmp_path / "whole.png").read_bytes()[:index])
    assert len(read(tmp_path, most=1)) == 1
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 2 and all("100 files" in line and "and 95 more" in line for line in lines)
