"""A model's processor, which is loaded when it is first needed, and what it makes of texts, photos and clips."""

import contextlib
import functools
import math
import tempfile
from pathlib import Path
from typing import Any

from torch import Tensor

from opquant.core.errors import QuantizationError
from opquant.llm import _source, _texts

_MOST_PIXELS = 512 * 512  # of a photo whose processor would keep any size; more would fill the context
_QUESTIONS = (
    "Describe this image in detail.",
    "What is in this picture?",
    "What is happening here, and where might it be?",
    "List the objects that you can see, with their colours.",
)


class Processing:
    """Prepares samples for a `model`, which is a name, a folder or a model.

    `given` is the user's tokenizer or processor, or its name. `photo_size` is that to which photos are resized.
    """

    def __init__(self, model: Any, given: Any = None, photo_size: tuple[int, int] | None = None) -> None:
        self._origin, self.photo_size = model if given is None else given, photo_size
        self._is_given = given is not None

    @functools.cached_property
    def processor(self) -> Any:
        """The model's processor, which for a model of text alone is its tokenizer."""
        return _source.processor_of(self._origin)

    @functools.cached_property
    def tokenizer(self) -> Any:
        loaded = _source.tokenizer_of(self._origin)
        return getattr(loaded, "tokenizer", loaded)

    @property
    def given(self) -> Any:
        """The tokenizer if the user has named one, or else `None`."""
        return self.tokenizer if self._is_given else None

    def if_any(self) -> Any:
        """Return the processor, or else the tokenizer, or `None` if the user has named none and the model has none.

        A processor of images may need packages that text does not.
        """
        with contextlib.suppress(QuantizationError):
            return self.processor
        with contextlib.nullcontext() if self._is_given else contextlib.suppress(QuantizationError):
            return self.tokenizer
        return None

    @property
    def sampling_rate(self) -> int:
        """The samples per second of the clips that the model takes."""
        return self.part("feature_extractor", "clips").sampling_rate

    def text(self, text: str) -> dict[str, Tensor]:
        """Return the tensors of a text that is an encoder's source."""
        if self.takes("feature_extractor") or self.takes("image_processor"):
            raise QuantizationError(
                "This model's encoder takes no text. Pass clips or photos, or its processor's tensors."
            )
        return dict(
            self.tokenizer(_texts.cleaned(text), return_tensors="pt", return_token_type_ids=False, verbose=False)
        )

    def clip(self, waveform: Any) -> dict[str, Tensor]:
        """Return the tensors of a clip, which has one channel and the model's `sampling_rate`."""
        extractor = self.part("feature_extractor", "clips")
        return dict(extractor(waveform, sampling_rate=extractor.sampling_rate, return_tensors="pt"))

    def photo(self, photo: Any) -> dict[str, Tensor]:
        """Return the tensors of a photo that is an encoder's source."""
        return dict(self.part("image_processor", "photos")(photo.convert("RGB"), return_tensors="pt"))

    def photo_prompt(self, photo: Any, question: str | None, index: int = 0) -> dict[str, Tensor]:
        """Return the tensors of a chat that asks about a photo, by default the `index`th of some general questions."""
        images, processor, photo = self.part("image_processor", "photos"), self.processor, photo.convert("RGB")
        settings = {"do_image_splitting": False} if hasattr(images, "do_image_splitting") else {}
        if self.photo_size is None and index == 0:
            shapes = {
                images(photo.resize(size), return_tensors="pt", **settings).pixel_values.shape
                for size in ((300, 200), (200, 500))
            }
            factor = min(math.sqrt(_MOST_PIXELS / math.prod(photo.size)), 1)
            self.photo_size = (round(photo.width * factor), round(photo.height * factor)) if len(shapes) > 1 else None
        question = _QUESTIONS[index % len(_QUESTIONS)] if question is None else question
        if processor.chat_template:
            turn = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
            text = processor.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
        else:
            text = f"{processor.image_token}{question}"
        settings["add_special_tokens"] = not text.startswith(self.tokenizer.bos_token or "\0")
        photo = photo.resize(self.photo_size) if self.photo_size else photo
        return dict(processor(text=text, images=[photo], return_tensors="pt", **settings))

    def takes(self, name: str) -> bool:
        """Tell whether the processor has the part of this `name`: "feature_extractor" or "image_processor"."""
        return hasattr(self.processor, name)

    def part(self, name: str, samples: str) -> Any:
        """Return a part of the processor, or raise an error that says that it takes no such `samples`."""
        if not self.takes(name):
            raise QuantizationError(
                f"This model's processor takes no {samples}. Pass samples of the kind that it takes."
            )
        return getattr(self.processor, name)


def files_of(processor: Any) -> dict[str, bytes]:
    """Return the files that a tokenizer or a processor saves, by their paths in its folder."""
    with tempfile.TemporaryDirectory() as scratch:
        processor.save_pretrained(scratch)
        paths = sorted(filter(Path.is_file, Path(scratch).rglob("*")))
        return {path.relative_to(scratch).as_posix(): path.read_bytes() for path in paths}
