"""Reading a generative model's samples and prompts from the command line: texts, chats, photos and clips."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from opquant.cli import audio, texts
from opquant.cli.notes import Notes
from opquant.core.errors import QuantizationError
from opquant.core.files import expanded
from opquant.language import Encoder, Interface
from opquant.llm import _inputs, _texts
from opquant.llm._processing import Processing


def samples(path: Path, columns: list[str] | None, processing: Processing, has_encoder: bool, most: int) -> list[Any]:
    """Return the samples in a file or a folder: up to `most` clips or photos, or else all its text."""
    if has_encoder and processing.takes("feature_extractor"):
        return list(audio.clips(path, processing.sampling_rate, most))
    if path.is_dir():
        if not processing.takes("image_processor"):
            raise QuantizationError(f"{path} is a folder, and this model takes only text. Name a file of text.")
        return _photos(path, most)
    if has_encoder:
        return [text for (text,) in texts.samples_of(path, columns or (), pairs=False)]
    chats = None if columns or not processing.tokenizer.chat_template else texts.chats_of(path)
    return [texts.running_text(path, columns or ())] if chats is None else chats


def read(args: Namespace, processing: Processing, has_encoder: bool) -> Any:
    """Return the prompt of the command: a waveform, or the processor's tensors."""
    if has_encoder and (args.chat or args.image):
        raise QuantizationError(
            "An encoder-decoder takes neither --chat nor --image. Its prompt is the encoder's input."
        )
    if has_encoder and processing.takes("feature_extractor"):
        return audio.waveform(expanded(args.prompt), processing.sampling_rate)
    if has_encoder and processing.takes("image_processor"):
        return processing.photo(*_photos(expanded(args.prompt), 1))
    if args.image:
        return processing.photo_prompt(_photos(args.image, 1)[0], args.prompt)
    if not args.prompt:
        raise QuantizationError("The prompt is empty. Give some text to go on from.")
    if has_encoder:
        return processing.text(args.prompt)
    tokenizer, text = processing.tokenizer, args.prompt
    if args.chat and not tokenizer.chat_template:
        raise QuantizationError("This tokenizer has no chat template. Leave --chat out.")
    text = _texts.rendered([{"role": "user", "content": text}], tokenizer, asks=True) if args.chat else text
    return {"input_ids": tokenizer(text, add_special_tokens=not args.chat, return_tensors="pt")["input_ids"]}


def calls(prompt: Any, processing: Processing, interface: Interface) -> list[dict[str, Any]]:
    """Return the inputs of `generate` for a prompt from `read`. A clip that is too long for one call is cut evenly."""
    if isinstance(prompt, dict):
        return [prompt]
    assert interface.encoder is not None
    pieces = torch.from_numpy(prompt).tensor_split(
        -(-len(prompt) // _longest(interface.encoder, processing, len(prompt)))
    )
    return [_long_enough(interface.encoder, processing.clip(piece.numpy())) for piece in pieces]


def _longest(encoder: Encoder, processing: Processing, samples: int) -> int:
    """Return the most samples of a clip that one call takes. A feature extractor that pads would cut off the rest."""
    if len(encoder.sizes) == 2:
        return encoder.sizes[1]
    return getattr(processing.part("feature_extractor", "clips"), "n_samples", samples)


def _long_enough(encoder: Encoder, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the inputs of a clip, padded as its processor would if the encoder takes no shorter one."""
    if encoder.axis is None or (given := inputs[encoder.name]).shape[encoder.axis] >= encoder.shortest:
        return inputs
    values, mask = _inputs.padded(encoder, given)
    if encoder.is_padded:
        return {encoder.name: values, _inputs.MASK: mask}
    return {encoder.name: values.narrow(encoder.axis, 0, encoder.shortest)}


def _photos(source: Path, most: int) -> list[Any]:
    from opquant.cli import images  # which needs the extra opquant[models]

    with Notes(source if source.is_dir() else source.parent, "file") as notes:
        paths = audio.spread(images.listed(source, notes), most) if source.is_dir() else [source]
        photos = list(images.read(paths, most, notes))
    if not photos:
        raise QuantizationError(f"{source} holds no image that can be read. Name photos in a format such as JPEG.")
    return photos
