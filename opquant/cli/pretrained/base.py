"""What the commands need of a pretrained model, whichever library it comes from."""

import abc
import importlib
import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy
from torch import Tensor, nn

from opquant.cli.pretrained.clips import Extracting
from opquant.cli.pretrained.lines import Lines, Tokenizing
from opquant.core.errors import QuantizationError, first_line
from opquant.core.extras import imported
from opquant.llm import _hub

Batch = dict[str, Tensor]

IMAGES, TEXT, AUDIO = "images", "text", "audio"
KINDS = {"pixel_values": IMAGES, "input_ids": TEXT, "input_values": AUDIO, "input_features": AUDIO}  # by first input

_BLANK = (224, 224)


class Choice(NamedTuple):
    """Which part of a model to take.

    Attributes:
        tower: "image", "text" or "audio", if the user has named one of a model's towers.
        inputs: the names of a saved result's inputs, which pick the tower otherwise.
        data: the command's data, which picks it last, unless it `has_tensors`.
        pools: whether a sentence-transformers model includes its pooling and the modules after that.
    """

    tower: str | None = None
    inputs: Sequence[str] = ()
    data: Path | None = None
    has_tensors: bool = False
    pools: bool = True


class Pretrained(abc.ABC):
    """A model with its preprocessing, which turns an image, a clip or some lines of text into the model's inputs.

    Each input has the samples along its first axis. `kinds` holds "images", "text" or "audio" for each tower, or else
    the name of the model's first input.
    """

    def __init__(self, name: str, model: nn.Module, kinds: Sequence[str]) -> None:
        self.name, self.model, self.kinds = name, model.eval(), tuple(kinds)

    @property
    def takes(self) -> str:
        """The kind of the model's first input."""
        return self.kinds[0]

    @property
    def input_names(self) -> list[str]:
        """The names of the model's inputs, in their order."""
        return list(inspect.signature(self.model.forward).parameters)

    @abc.abstractmethod
    def from_image(self, image: Any) -> Batch:
        """Return the inputs for one image of Pillow."""

    def from_lines(self, lines: Lines, length: int | None) -> Batch:
        """Return the inputs for texts or pairs of texts, of `length` tokens each."""
        return self.accepted(self.tokenizing(lines, length))

    def from_clip(self, waveform: Any, samples: int) -> Batch:
        """Return the inputs for a waveform of at most so many `samples`, padded to that many."""
        return self.accepted(self.extracting(waveform, samples))

    def blank(self, length: int | None = None, seconds: float | None = None) -> Batch:
        """Return the inputs of all towers for an empty sample."""
        return {name: tensor for kind in self.kinds for name, tensor in self._blank(kind, length, seconds).items()}

    def _blank(self, kind: str, length: int | None, seconds: float | None) -> Batch:
        if kind == TEXT:
            return self.from_lines(["a"], length)
        if kind == AUDIO:
            window = self.extracting.window(seconds, None, None)
            return self.from_clip(numpy.zeros(window, numpy.float32), window)
        if kind != IMAGES:
            raise QuantizationError(f"The shape of {kind} is not known for {self.name}. Export it as a .pt2 file.")
        require_image_packages()
        from PIL import Image

        return self.from_image(Image.new("RGB", _BLANK))

    @property
    def tokenizing(self) -> Tokenizing:
        """The model's tokenizer, with its padding."""
        raise QuantizationError(f"{self.name} takes no text. Pass a folder of images.")

    @property
    def extracting(self) -> Extracting:
        """The model's feature extractor, with its padding."""
        raise QuantizationError(f"{self.name} takes no audio. Pass a folder of images.")

    def accepted(self, inputs: Any) -> Batch:
        """Return those of a processor's tensors that the model takes."""
        names = self.input_names
        return {name: value for name, value in inputs.items() if name in names and isinstance(value, Tensor)}


def library(package: str) -> Any:
    """Import a package of the extra `models`."""
    return imported(package, "models", "A model by name or from a folder needs")


def require_image_packages() -> None:
    """Raise unless the packages that read images are installed."""
    try:
        importlib.import_module("opquant.cli.images")
    except ImportError as error:
        raise QuantizationError(
            f"Images need a package that is missing: {first_line(error)}. Install the extra opquant[models]."
        ) from error


def unknown(name: str, error: Exception) -> QuantizationError:
    """Return the error for a model that did not load."""
    remedy = "Name a .pt2 file, a model of timm or transformers on Hugging Face, or a folder that holds one."
    return QuantizationError(f"{name!r} cannot be loaded: {_hub.explained(error, remedy)}")


def require_no_tower(name: str, choice: Choice) -> None:
    """Refuse `--tower` for a model that has none."""
    if choice.tower:
        raise QuantizationError(f"--tower is for a model such as CLIP, and {name} has no towers. Leave it out.")
