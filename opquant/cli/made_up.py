"""A picture, a clip and some text that are nobody's data, for a bundle's reference input."""

from typing import Any

import numpy
from numpy.typing import NDArray

TEXTS = ("Where is the old bridge?", "The old bridge over the river is a good place to film the boats at dawn.")

_SHAPES = 40
_PITCHES = (110, 240)  # hertz, as in a voice


def picture(width: int, height: int) -> Any:
    """Return an image of Pillow with ellipses on a gradient. Their sharp edges show a wrong kind of resizing."""
    from PIL import Image, ImageDraw

    random = numpy.random.default_rng(0)
    image = Image.fromarray(random.integers(0, 256, (3, 3, 3), numpy.uint8)).resize((width, height))
    for _ in range(_SHAPES):
        corner = random.uniform(-0.1, 0.9, 2) * (width, height)
        far = corner + random.uniform(0.05, 0.35, 2) * (width, height)
        fill, outline = map(tuple, random.integers(0, 256, (2, 3)).tolist())
        ImageDraw.Draw(image).ellipse([*corner, *far], fill, outline)
    return image


def sound(samples: int, rate: int) -> NDArray[numpy.int16]:
    """Return a rising tone with overtones and a little noise, which swells three times a second."""
    phase = 2 * numpy.pi * numpy.cumsum(numpy.linspace(*_PITCHES, samples)) / rate
    tone = sum(numpy.sin(overtone * phase) / overtone for overtone in range(1, 12))
    swell = numpy.sin(3 * numpy.pi * numpy.arange(samples) / rate) ** 2
    noise = numpy.random.default_rng(0).normal(0, 0.01, samples)
    return ((0.25 * tone * swell + noise) * 2**15).astype("<i2")
