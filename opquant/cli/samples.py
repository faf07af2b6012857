"""Batches for a pretrained model, from a folder of images, a text file or a file of tensors."""

import importlib
import random
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

from opquant.cli import tensors, texts
from opquant.cli.notes import Notes
from opquant.cli.pretrained import Batch, Pretrained
from opquant.core.errors import QuantizationError, first_line, require_number
from opquant.core.inputs import Inputs

Item = TypeVar("Item")

_BLANK = (224, 224)


class Sampling(NamedTuple):
    """How to draw samples: at most `most` of them, by `seed`. `length` is in tokens, and `None` means the default.

    With `pairs`, a sample is two texts. `columns` are the names or numbers of a table's columns that hold the texts.
    """

    most: int
    batch_size: int
    length: int | None
    seed: int
    pairs: bool = False
    columns: tuple[str, ...] = ()


def batches_of(path: Path, model: Pretrained, sampling: Sampling) -> list[Inputs]:
    """Read the file or folder `path` as batches of inputs for `model`."""
    require_number("--samples", sampling.most, 1, 2**20, whole=True)
    require_number("--batch-size", sampling.batch_size, 1, sampling.most, whole=True)
    if not path.exists():
        raise QuantizationError(f"There is no file or folder {str(path)!r}. Check the path.")
    has_tensors = path.suffix.lower() in tensors.TENSOR_FILES and path.is_file()
    if sampling.columns and (has_tensors or path.is_dir()):
        raise QuantizationError(f"--column is for a table of texts, and {path} is none. Leave it out.")
    if has_tensors:
        whole = tensors.read_inputs(path, model)
    elif path.is_dir() and model.takes == "images":
        whole = _from_images(path, model, sampling)
    elif path.is_file() and model.takes == "text":
        whole = _from_text(path, model, sampling)
    else:
        wanted = {"images": "a folder of images", "text": "a text file"}.get(model.takes, f"tensors of {model.takes}")
        raise QuantizationError(f"{model.name} takes {wanted}, and {path} is none. Name one.")
    counts = {len(tensor) if tensor.dim() else 0 for tensor in whole.values()}
    if len(counts) > 1 or min(counts) < sampling.batch_size:
        raise QuantizationError(
            f"{path} holds {' or '.join(map(str, sorted(counts)))} samples, and a batch takes {sampling.batch_size} of "
            "each input. Add samples, or lower --batch-size."
        )
    rows = torch.tensor(_drawn(range(counts.pop()), sampling)[: sampling.most]).split(sampling.batch_size)
    return [
        _inputs({name: tensor[indices] for name, tensor in whole.items()})
        for indices in rows
        if len(indices) == len(rows[0])
    ]


def blank(model: Pretrained, sampling: Sampling) -> Inputs:
    """Return a batch of the right shapes, for planning without data."""
    require_number("--batch-size", sampling.batch_size, 1, 2**20, whole=True)
    if model.takes == "text":
        sample = model.from_lines(["a"], sampling.length)
    elif model.takes == "images":
        _require_image_packages()
        from PIL import Image

        sample = model.from_image(Image.new("RGB", _BLANK))
    else:
        raise QuantizationError(f"The shape of {model.takes} is not known for {model.name}. Export it as a .pt2 file.")
    return _inputs({name: tensor[:1].repeat_interleave(sampling.batch_size, 0) for name, tensor in sample.items()})


def _inputs(batch: Batch) -> Inputs:
    return Inputs((), batch)


def _drawn(items: Sequence[Item], sampling: Sampling) -> list[Item]:
    """Return the items in random order, since a folder or a table is often sorted by class."""
    return random.Random(sampling.seed).sample(items, len(items))


def _from_text(path: Path, model: Pretrained, sampling: Sampling) -> Batch:
    drawn = _drawn(texts.samples_of(path, sampling.columns, sampling.pairs), sampling)[: sampling.most]
    return model.from_lines(drawn if len(drawn[0]) > 1 else [text for (text,) in drawn], sampling.length)


def _from_images(folder: Path, model: Pretrained, sampling: Sampling) -> Batch:
    _require_image_packages()
    from PIL import ImageOps

    from opquant.cli import images

    samples: list[Batch] = []
    with Notes(folder, "file") as notes:
        for image in images.read(_drawn(images.listed(folder, notes), sampling), sampling.most, notes):
            if not samples:
                first_size = image.size
            inputs = model.from_image(image)
            # Some preprocessing keeps an image's proportions, and a program has one shape.
            if samples and any(tensor.shape != samples[0][name].shape for name, tensor in inputs.items()):
                inputs = model.from_image(ImageOps.fit(image, first_size))
            samples.append(inputs)
    if not samples:
        raise QuantizationError(f"{folder} holds no readable image. Add some, for example as JPEG, PNG, TIFF or HEIC.")
    return {name: torch.cat([sample[name] for sample in samples]) for name in samples[0]}


def _require_image_packages() -> None:
    try:
        importlib.import_module("opquant.cli.images")
    except ImportError as error:
        raise QuantizationError(
            f"Images need a package that is missing: {first_line(error)}. Install the extra opquant[models]."
        ) from error
