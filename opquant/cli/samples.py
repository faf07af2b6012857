"""Batches for a pretrained model, from a folder of images or clips, a text file or a file of tensors."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy
import torch

from opquant.cli import audio, tensors, texts
from opquant.cli.notes import Notes
from opquant.cli.pretrained import Batch, Pretrained
from opquant.cli.pretrained.base import AUDIO, IMAGES, TEXT, require_image_packages
from opquant.core.errors import QuantizationError, require_number
from opquant.core.inputs import Inputs

Item = TypeVar("Item")


class Sampling(NamedTuple):
    """How to draw samples: at most `most` of them, by `seed`. `length` is in tokens, and `None` means the default.

    With `pairs`, a sample is two texts. `columns` are the names or numbers of a table's columns that hold the texts.
    `seconds` is the length of a clip. `shape` is that of the first input of an existing program.
    """

    most: int
    batch_size: int
    length: int | None
    seed: int
    pairs: bool = False
    columns: tuple[str, ...] = ()
    seconds: float | None = None
    shape: tuple[int, ...] | None = None


def batches_of(path: Path, model: Pretrained, sampling: Sampling) -> list[Inputs]:
    """Read the file or folder `path` as batches of inputs for `model`."""
    require_number("--samples", sampling.most, 1, 2**20, whole=True)
    require_number("--batch-size", sampling.batch_size, 1, sampling.most, whole=True)
    if not path.exists():
        raise QuantizationError(f"There is no file or folder {str(path)!r}. Check the path.")
    has_tensors = tensors.is_file(path)
    if sampling.columns and (has_tensors or path.is_dir() or model.takes == AUDIO):
        raise QuantizationError(f"--column is for a table of texts, and {path} is none. Leave it out.")
    if has_tensors:
        whole = tensors.read_inputs(path, model)
    elif model.takes == AUDIO:
        whole = _from_audio(path, model, sampling)
    elif path.is_dir() and model.takes == IMAGES:
        whole = _from_images(path, model, sampling)
    elif path.is_file() and model.takes == TEXT:
        whole = _from_text(path, model, sampling)
    else:
        wanted = {IMAGES: "a folder of images", TEXT: "a text file"}.get(model.takes, f"tensors of {model.takes}")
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
    sample = model.blank(sampling.length, sampling.seconds)
    return _inputs({name: tensor[:1].repeat_interleave(sampling.batch_size, 0) for name, tensor in sample.items()})


def _inputs(batch: Batch) -> Inputs:
    return Inputs((), batch)


def _drawn(items: Sequence[Item], sampling: Sampling) -> list[Item]:
    """Return the items in random order, since a folder or a table is often sorted by class."""
    return random.Random(sampling.seed).sample(items, len(items))


def _from_text(path: Path, model: Pretrained, sampling: Sampling) -> Batch:
    drawn = _drawn(texts.samples_of(path, sampling.columns, sampling.pairs), sampling)[: sampling.most]
    return model.from_lines(drawn if len(drawn[0]) > 1 else [text for (text,) in drawn], sampling.length)


def _from_audio(path: Path, model: Pretrained, sampling: Sampling) -> Batch:
    """Return the features of the clips in a folder or of one file. A long clip is cut into equal pieces."""
    extracting = model.extracting
    clips = audio.clips(path, extracting.rate, sampling.most, lambda paths: _drawn(paths, sampling))
    window = extracting.window(sampling.seconds, sampling.shape, max(map(len, clips)))
    pieces = [piece for clip in clips for piece in numpy.array_split(clip, -(-len(clip) // window))]
    return _joined([model.from_clip(piece, window) for piece in _drawn(pieces, sampling)[: sampling.most]])


def _from_images(folder: Path, model: Pretrained, sampling: Sampling) -> Batch:
    require_image_packages()
    from PIL import ImageOps

    from opquant.cli import images

    samples: list[Batch] = []
    with Notes(folder, "file") as notes:
        for image in images.read(_drawn(images.listed(folder, notes), sampling), sampling.most, notes):
            inputs = model.from_image(image)
            if not samples:
                first_size, shape = image.size, tuple(next(iter(inputs.values())).shape)
                if sampling.shape and len(shape) == len(sampling.shape) == 4 and shape[2:] != sampling.shape[2:]:
                    first_size = sampling.shape[3], sampling.shape[2]
                    inputs = model.from_image(ImageOps.fit(image, first_size))
            # Some preprocessing keeps an image's proportions, and a program has one shape.
            if samples and any(tensor.shape != samples[0][name].shape for name, tensor in inputs.items()):
                inputs = model.from_image(ImageOps.fit(image, first_size))
            samples.append(inputs)
    if not samples:
        raise QuantizationError(f"{folder} holds no readable image. Add some, for example as JPEG, PNG, TIFF or HEIC.")
    return _joined(samples)


def _joined(samples: list[Batch]) -> Batch:
    return {name: torch.cat([sample[name] for sample in samples]) for name in samples[0]}
