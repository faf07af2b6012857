"""A model's image preprocessing as plain steps, which an app can follow without timm or transformers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy
from numpy.typing import NDArray
from PIL import Image, ImageOps

Step = dict[str, Any]

_MOST_LEVELS = 0.5  # by which two resamplers of one kind differ on average, of 255


def of_timm(settings: dict[str, Any]) -> list[Step]:
    """Return the steps for timm's data config."""
    channels, height, width = settings["input_size"]
    larger = [math.floor(size / settings["crop_pct"]) for size in (height, width)]
    is_squashed = settings.get("crop_mode") == "squash"
    size = {"height": larger[0], "width": larger[1]} if is_squashed else {"shorter_side": min(larger)}
    return [
        {"op": "convert", "mode": "L" if channels == 1 else "RGB"},
        {"op": "resize", **size, "interpolation": settings["interpolation"]},
        {"op": "center_crop", "height": height, "width": width, "rounding": "half_even"},
        {"op": "scale", "factor": 1 / 255},
        {"op": "normalize", "mean": list(settings["mean"]), "std": list(settings["std"])},
    ]


def of_transformers(config: dict[str, Any], height: int, width: int) -> list[Step]:
    """Return the steps that an image processor's config suggests, for a program that takes images of this size."""
    steps: list[Step] = [{"op": "convert", "mode": "RGB"}]
    size = {key: own for key, own in dict(config.get("size") or {}).items() if own} if config.get("do_resize") else {}
    kind = {"interpolation": Image.Resampling(int(config.get("resample") or 0)).name.lower()}
    crop = {"op": "center_crop", "height": height, "width": width, "rounding": "down"}
    if "height" in size:
        steps.append({"op": "resize", "height": size["height"], "width": size["width"], **kind})
    elif "shortest_edge" in size and config.get("do_center_crop"):
        steps.append({"op": "resize", "shorter_side": size["shortest_edge"], **kind})
    elif "shortest_edge" in size and config.get("crop_pct"):
        steps += [{"op": "resize", "shorter_side": int(size["shortest_edge"] / config["crop_pct"]), **kind}, crop]
    elif not config.get("do_center_crop"):  # the processor keeps an image's proportions, and a program has one shape
        steps.append({"op": "fit", "height": height, "width": width, **kind})
    steps += [crop] if config.get("do_center_crop") else []
    steps += [{"op": "scale", "factor": config["rescale_factor"]}] if config.get("do_rescale") else []
    if config.get("do_normalize"):
        mean, std = (numpy.broadcast_to(config[f"image_{name}"], 3).tolist() for name in ("mean", "std"))
        steps.append({"op": "normalize", "mean": mean, "std": std})
    return steps + ([{"op": "reverse_channels"}] if config.get("do_flip_channel_order") else [])


def give(steps: Sequence[Step], image: Image.Image, expected: NDArray[Any]) -> bool:
    """Tell whether the steps turn `image` into the `expected` values, which have their channels first."""
    values: Any = image
    level = 1.0
    for step in steps:
        values = _applied(step, values)
        level *= step["factor"] if step["op"] == "scale" else 1 / min(step["std"]) if step["op"] == "normalize" else 1
    got = numpy.atleast_3d(values).transpose(2, 0, 1)
    return got.shape == expected.shape and bool(numpy.abs(got - expected).mean() <= _MOST_LEVELS * level)


def _applied(step: Step, image: Any) -> Any:
    op, size = step["op"], (step.get("width", 0), step.get("height", 0))
    if op == "convert":
        return image.convert(step["mode"])
    if op in ("resize", "fit"):
        kind = Image.Resampling[step["interpolation"].upper()]
        if "shorter_side" in step:
            size = tuple(side * step["shorter_side"] // min(image.size) for side in image.size)
        return image.resize(size, kind) if op == "resize" else ImageOps.fit(image, size, kind)
    if op == "center_crop":
        rounded = round if step["rounding"] == "half_even" else math.floor
        left, top = (rounded((own - side) / 2) for own, side in zip(image.size, size, strict=True))
        return image.crop((left, top, left + size[0], top + size[1]))
    values = numpy.atleast_3d(image).astype(numpy.float32)
    if op == "normalize":
        return (values - step["mean"]) / step["std"]
    return values * step["factor"] if op == "scale" else values[..., ::-1]
