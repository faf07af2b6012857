"""Turning what a user calibrates or evaluates on into windows: texts, chats, photos, clips or a processor's tensors."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from opquant.core.errors import QuantizationError
from opquant.language import Interface, Source, Window
from opquant.llm import _inputs, _texts
from opquant.llm._inputs import MASK, PIXELS
from opquant.llm._processing import Processing

MOST_PHOTOS = 16  # a vision tower costs far more than the text, and has 8-bit weights that need little data
MOST_SOURCES = 64

_ANSWERS = ("decoder_input_ids", "labels")
_MADE_UP_TOKENS = 64
_UNBATCHED_RANKS = {"input_features": 2, PIXELS: 3}  # of one source; any other has one axis
_IGNORED = -100  # among labels


class Samples(NamedTuple):
    """A user's samples. `texts` are strings or ids, and each of the `prompts` is a processor's tensors."""

    texts: list[Any]
    prompts: list[dict[str, Tensor]]


class Prompt(NamedTuple):
    """A sample that has a source. `ids` is its text so far, or `None` if a decoder's text has yet to begin."""

    ids: Tensor | None
    source: Source
    has_answer: bool = False


def listed(samples: Any) -> list[Any]:
    """Return `samples` as a list. A single string, tensor, dict or chat counts as one."""
    if isinstance(samples, str | Tensor | Mapping):
        return [samples]
    if not isinstance(samples, Iterable):
        raise QuantizationError(
            f"texts must be strings or token ids, not {type(samples).__name__}. Read the file first."
        )
    samples = list(samples)
    return [samples] if _is_chat(samples) else samples


def has_images(samples: Sequence[Any]) -> bool:
    """Tell whether one of the samples is a photo, or holds one."""
    return any(_is_photo(sample) or (isinstance(sample, Mapping) and PIXELS in sample) for sample in samples)


def prepared(samples: Sequence[Any], processing: Processing, source_name: str | None, most: int) -> Samples:
    """Sort the samples, and put those that need it through the processor. `source_name` is an encoder's input.

    Of more than `most` prompts, so many are taken evenly.
    """
    texts, prompts = list[Any](), list[Any]()
    for sample in samples:
        if _has_chat_photos(sample):
            raise QuantizationError(
                "A chat among the samples holds images, which its text would lose. Pass each photo as a sample, "
                "or the tensors from processor.apply_chat_template(chat, tokenize=True, return_dict=True)."
            )
        if source_name and isinstance(sample, Tensor | numpy.ndarray) and sample.ndim > 1:
            sample = {source_name: sample}
        sample = sample["messages"] if isinstance(sample, Mapping) and "messages" in sample else sample
        if isinstance(sample, os.PathLike):
            raise QuantizationError(f"A sample cannot be a path such as {str(sample)!r}. Read the file first.")
        if isinstance(sample, Mapping):
            rows = _rows({name: _tensor(name, given) for name, given in sample.items()}, source_name)
            is_text = not source_name and PIXELS not in sample
            (texts if is_text else prompts).extend(map(_ids_of, rows) if is_text else rows)
        elif source_name or _is_photo(sample):
            prompts.append(sample)
        else:
            texts.append(_chat_text(sample, processing.tokenizer) if _is_chat(sample) else sample)
    places = torch.linspace(0, len(prompts) - 1, min(len(prompts), most)).round().long().tolist()
    chosen = (prompts[place] for place in places)
    return Samples(texts, [_processed(sample, processing, source_name, index) for index, sample in enumerate(chosen)])


def prompt_of(interface: Interface, sample: Mapping[str, Tensor]) -> Prompt:
    """Return a sample's text and source. It keeps only its first image, and a source that is too long is cut."""
    inputs = {name: tensor for name, tensor in sample.items() if name not in (*_ANSWERS, "decoder_attention_mask")}
    if (encoder := interface.encoder) is None:
        ids = _inputs.checked_ids(interface, inputs.pop("input_ids", None), 2**31)
        source = _inputs.source_of(interface, ids, inputs)
        is_kept = (ids != interface.images.token_id) if interface.images else torch.ones_like(ids, dtype=torch.bool)
        is_kept[:, : _inputs.prompt_length(interface, ids, source[:1])] = True
        ids = ids[is_kept][None]
        _inputs.checked_ids(
            interface, ids[:, : _inputs.prompt_length(interface, ids, source[:1])], interface.context - 1
        )
        return Prompt(ids[:, : interface.context], source[:1])
    if encoder.axis is not None and encoder.name in inputs:
        tensor = _inputs.unpadded(inputs.pop(encoder.name), inputs.pop(MASK, None), encoder.axis)
        tensor = tensor.narrow(encoder.axis, 0, min(tensor.shape[encoder.axis], encoder.sizes[encoder.axis]))
        parts = _inputs.padded(encoder, tensor.cpu()) if encoder.is_padded else (tensor,)
        inputs |= zip((encoder.name, MASK), parts, strict=False)
    source, answer = _inputs.source_of(interface, torch.zeros(1, 0), inputs), sample.get("decoder_input_ids")
    if answer is None and "labels" in sample:
        labels, start = sample["labels"][sample["labels"] != _IGNORED].tolist(), interface.tokens.start_id
        answer = torch.tensor([labels if labels[:1] == [start] else [start, *labels]])
    if answer is None:
        return Prompt(None, source)
    answer = _inputs.checked_ids(interface, answer[..., : interface.context], interface.context)
    return Prompt(answer, source, has_answer=answer.shape[1] > 1 + len(interface.tokens.forced))


def with_any_image(windows: Sequence[Window], interface: Interface, others: Sequence[Window]) -> list[Window]:
    """Return windows of text for a graph that always takes an image. Each gets one of the `others`' and ignores it."""
    assert interface.images is not None
    token_id, sources = interface.images.token_id, [window.source for window in others]
    return [
        Window(
            tokens.where(tokens != token_id, int(token_id == 0)),
            positions,
            sources[index % len(sources)] if sources else (),
        )
        for index, (tokens, positions, *_) in enumerate(windows)
    ]


def with_padding(windows: list[Window], interface: Interface) -> list[Window]:
    """Return the windows, and one more whose source is half padding if the encoder takes a mask that hides nothing."""
    encoder = interface.encoder
    if encoder is None or encoder.axis is None or not encoder.is_padded or not all(w.source[1].all() for w in windows):
        return windows
    half = windows[0].source[0].narrow(encoder.axis, 0, encoder.sizes[encoder.axis] // 2)
    return [*windows, windows[0]._replace(source=_inputs.padded(encoder, half))]


def made_up(interface: Interface) -> Window:
    """Return a window of random tokens with a random source."""
    generator, length = torch.Generator().manual_seed(0), min(interface.context, _MADE_UP_TOKENS)
    tokens, source = torch.randint(interface.vocabulary, (1, length), generator=generator), tuple[Tensor, ...]()
    if interface.images:
        tokens = tokens.where(tokens != interface.images.token_id, 0)
        source = (torch.rand(interface.images.program_sizes, generator=generator) - 0.5,)
    elif encoder := interface.encoder:
        values = torch.rand(encoder.sizes, generator=generator)
        values = values - 0.5 if encoder.vocabulary is None else (values * encoder.vocabulary).long()
        source = _inputs.padded(encoder, values) if encoder.is_padded else (values,)
    return Window(tokens, torch.arange(length)[None], source)


def _is_chat(sample: Any) -> bool:
    return (
        isinstance(sample, list | tuple)
        and bool(sample)
        and all(isinstance(m, Mapping) and "role" in m for m in sample)
    )


def _has_chat_photos(sample: Any) -> bool:
    if isinstance(sample, Mapping) and "messages" in sample:
        return bool(sample.get("images") or sample.get("image")) or _has_chat_photos(sample["messages"])
    contents = [turn.get("content") for turn in sample] if _is_chat(sample) else []
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return any(isinstance(part, Mapping) and "image" in str(part.get("type")) for part in parts)


def _chat_text(chat: Sequence[Any], tokenizer: Any) -> str:
    """Return a chat as a text, without the start token that each window gets anyway."""
    return _texts.rendered(chat, tokenizer).removeprefix(tokenizer.bos_token if _texts.opening(tokenizer) else "")


def _is_photo(sample: Any) -> bool:
    return type(sample).__module__.startswith("PIL.")


def _tensor(name: str, given: Any) -> Tensor:
    try:
        return given if isinstance(given, Tensor) else torch.as_tensor(numpy.asarray(given))
    except (RuntimeError, TypeError, ValueError) as error:
        raise QuantizationError(
            f"A sample's {name!r} is no tensor. Pass what the processor returns with return_tensors='pt'."
        ) from error


def _rows(sample: dict[str, Tensor], source_name: str | None) -> list[dict[str, Tensor]]:
    """Return each row of a batch as a sample of its own."""
    unbatched = {source_name: _UNBATCHED_RANKS.get(str(source_name), 1)}
    sample = {
        name: tensor[None] if tensor.dim() == unbatched.get(name, 1) else tensor for name, tensor in sample.items()
    }
    if (main := source_name or "input_ids") not in sample:
        raise QuantizationError(f"Each sample needs {main!r}, and one has only {list(sample)}. Use the processor.")
    if (count := len(sample[main])) == 1:
        return [sample]
    if any(len(tensor) != count for tensor in sample.values()):
        raise QuantizationError(
            f"A sample has {count} texts, and not as many rows in each tensor. Pass them one by one."
        )
    return [{name: tensor[row, None] for name, tensor in sample.items()} for row in range(count)]


def _ids_of(sample: Mapping[str, Tensor]) -> Tensor:
    return _inputs.unpadded(sample["input_ids"], sample.get(MASK), 1)


def _processed(sample: Any, processing: Processing, source_name: str | None, index: int) -> dict[str, Tensor]:
    if isinstance(sample, dict):
        return sample
    if _is_photo(sample):
        return processing.photo(sample) if source_name else processing.photo_prompt(sample, None, index)
    if isinstance(sample, str):
        return processing.text(sample)
    tensor = _tensor("values", sample)
    if tensor.is_floating_point() and tensor.dim() == 1:
        return processing.clip(tensor.numpy())
    return {str(source_name): tensor[None] if tensor.dim() == 1 else tensor}
