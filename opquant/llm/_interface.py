"""Finding out what an app passes to a model, from its configuration and from its first samples."""

import bisect
import importlib
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from opquant.analysis.metrics import sqnr
from opquant.core.errors import QuantizationError, first_line, require_number
from opquant.language import Encoder, Images, Interface, Tokens
from opquant.language.shape import Constant
from opquant.llm import _inputs, _rotary, _samples, _texts
from opquant.llm._inputs import MASK, PIXELS
from opquant.llm._reference import MODEL_ERRORS, Reference

_USUAL_CONTEXT = 1024
_USUAL_ANSWER = 512  # an encoder-decoder's context, and its longest text
_LEAST_CONTEXT = 8
_USUAL_SECONDS = 30  # of the longest clip, as in Whisper
_UNCHANGED = 80.0  # decibels, between two float32 results that differ only in the order of their sums

Sample = Mapping[str, Tensor]


def context_of(config: Any, context: int | None) -> int:
    """Return the `context` that the user has asked for, or the default. Raise if the model cannot have it."""
    text = config.get_text_config(decoder=True)
    most = getattr(text, "max_target_positions", None) or getattr(text, "max_position_embeddings", None) or 2**31
    context = min(most, _USUAL_ANSWER if config.is_encoder_decoder else _USUAL_CONTEXT) if context is None else context
    require_number("For this model, context", context, _LEAST_CONTEXT, most * _rotary.stretch(text), whole=True)
    return context


def vocabulary_of(model: Any) -> int:
    """Return the number of logits in a row of the model's."""
    return len(model.get_output_embeddings().weight)


def tokens_of(model: Any, tokenizer: Any) -> Tokens:
    """Return the special tokens of the model's generation settings, with the ends that its tokenizer knows."""
    settings, vocabulary = model.generation_config, vocabulary_of(model)

    def ids(*given: Any) -> tuple[int, ...]:
        flat = (id for part in given if part is not None for id in torch.tensor(part).flatten().tolist())
        return tuple(id for id in dict.fromkeys(flat) if 0 <= id < vocabulary)

    def setting(name: str) -> Any:
        return getattr(settings, name, None)

    # A chat ends with another token than a document, and many checkpoints name only one of the two.
    own_ends = ids(getattr(tokenizer, "eos_token_id", None), _end_of_turn(tokenizer))
    texts = tokenizer.convert_ids_to_tokens(list(ids(own_ends, settings.eos_token_id))) if own_ends else []
    starts = ids(_texts.opening(tokenizer), settings.bos_token_id)
    forced = dict[int, int | None]()
    if model.config.is_encoder_decoder:
        starts = ids(settings.decoder_start_token_id, settings.bos_token_id, settings.pad_token_id)
        if not starts:
            raise QuantizationError("The model has no token that starts its decoder. Set its decoder_start_token_id.")
        forced = dict(setting("forced_decoder_ids") or ((1, id) for id in ids(setting("forced_bos_token_id"))))
    if setting("lang_to_id") and setting("task_to_id") and getattr(settings, "is_multilingual", True):
        forced[1] = _language_id(settings) if setting("language") else forced.get(1)
        forced[2] = settings.task_to_id.get(setting("task")) or forced.get(2) or settings.task_to_id.get("transcribe")
    without_times = [id for id in ids(setting("no_timestamps_token_id")) if id not in forced.values()]
    return Tokens(
        start_id=next(iter(starts), None),
        end_ids=ids(settings.eos_token_id, own_ends),
        end_texts=tuple(filter(None, texts)),
        adds_start=bool(_texts.opening(tokenizer)),
        forced=(*(forced.get(place + 1) for place in range(max(forced, default=0))), *without_times),
        suppressed=ids(setting("suppress_tokens"), [word for word in setting("bad_words_ids") or () if len(word) == 1]),
        suppressed_first=ids(setting("begin_suppress_tokens")),
    )


def _language_id(settings: Any) -> int:
    """Return the token of the language that a speech model's generation settings name, in full or by its code."""
    from_name = importlib.import_module("transformers.models.whisper.tokenization_whisper").TO_LANGUAGE_CODE
    language = str(settings.language).lower()
    token = language if language in settings.lang_to_id else f"<|{from_name.get(language, language)}|>"
    if token not in settings.lang_to_id:
        raise QuantizationError(f"The model has no token for generation_config.language={language!r}. Name another.")
    return settings.lang_to_id[token]


def _end_of_turn(tokenizer: Any) -> int | None:
    """Return the special token that the chat template puts right after an answer, if there is one."""
    if not _texts.takes_chats(tokenizer):
        return None
    end = _texts.rendered(_texts.EXCHANGE, tokenizer).rpartition(_texts.ANSWER)[2].strip()
    after = tokenizer(end, add_special_tokens=False)["input_ids"][:1]
    return after[0] if after and after[0] in tokenizer.added_tokens_decoder else None


def with_encoder(
    interface: Interface, model: Any, samples: Sequence[Sample], length: int | None, pads: bool, processor: Any
) -> Interface:
    """Return the interface with an encoder for such `samples`, up to `length`, padded if the backend `pads`."""
    name = model.main_input_name
    if missing := [sample for sample in samples if name not in sample]:
        raise QuantizationError(f"Each sample needs the encoder's input {name!r}, and one has only {list(missing[0])}.")
    first, shapes = samples[0][name], {sample[name].shape for sample in samples}
    axes = [axis for axis, sizes in enumerate(zip(*shapes, strict=False)) if len(set(sizes)) > 1]
    axis = 1 if first.dim() == 2 else next(iter(axes), None)
    vocabulary = None if first.is_floating_point() else len(model.get_encoder().get_input_embeddings().weight)
    encoder = Encoder(name, tuple(first.shape), axis, 1, vocabulary, pads and axis is not None)
    if axis is None:
        if length is not None:
            raise QuantizationError(f"All {name} have the shape {list(first.shape)}, so leave source_length out.")
        return replace(interface, encoder=encoder)
    sources = [_inputs.unpadded(sample[name], sample.get(MASK), axis) for sample in samples]
    most = getattr(model.config, "max_position_embeddings", None) if vocabulary else None
    if length is None:
        rate = (
            getattr(getattr(processor, "feature_extractor", processor), "sampling_rate", 0) if first.dim() == 2 else 0
        )
        longest = max(source.shape[axis] for source in sources)
        if vocabulary:
            length = min(max(interface.context, min(longest, _USUAL_ANSWER)), most or 2**31)
        else:
            length = min(longest, _USUAL_SECONDS * rate or longest) if pads else _USUAL_SECONDS * rate or longest
    require_number("For this model, source_length", length, 2, most or 2**31, whole=True)
    encoder = replace(encoder, sizes=(*first.shape[:axis], length, *first.shape[axis + 1 :]))
    source = max(sources, key=Tensor.numel)
    source = source.narrow(axis, 0, min(source.shape[axis], length)).cpu()
    return replace(
        interface, encoder=replace(encoder, shortest=_shortest(Reference(model, interface), encoder, source))
    )


def _shortest(reference: Reference, encoder: Encoder, source: Tensor) -> int:
    """Return the least length that the encoder takes. That is its full length if it pads, and padding shows."""
    axis = encoder.axis
    assert axis is not None

    def encoded(tensor: Tensor, *mask: Tensor) -> Tensor:
        given = dict(zip((encoder.name, MASK), (tensor, *mask), strict=False))
        with reference.in_float32():
            return reference.model.get_encoder()(
                **{key: part.to(reference.model.device) for key, part in given.items()}
            )[0]

    def runs(length: int) -> bool:
        try:
            return encoded(source.narrow(axis, 0, length)).shape[1] >= min(length, 2)  # export needs 2 of a result
        except MODEL_ERRORS:
            return False

    upper = next((2**power for power in range(source.shape[axis].bit_length()) if runs(2**power)), source.shape[axis])
    shortest = bisect.bisect_left(range(upper), True, lo=upper // 2 + 1, key=runs) if upper > 1 else 1
    if encoder.is_padded and shortest < encoder.sizes[axis]:
        part = source.narrow(axis, 0, max(source.shape[axis] // 2, shortest))
        alone = encoded(part)
        if sqnr(alone, encoded(*_inputs.padded(encoder, part))[:, : alone.shape[1]]) < _UNCHANGED:
            return encoder.sizes[axis]
    return shortest


def with_images(interface: Interface, model: Any, sample: Sample, photo_size: tuple[int, int] | None) -> Interface:
    """Return the interface with images such as those of `sample`, and with the way in which the model places them."""
    token_id, ids, pixels = getattr(model.config, "image_token_id", None), sample["input_ids"].cpu(), sample[PIXELS]
    if token_id is None or not hasattr(model.base_model, "get_image_features"):
        raise QuantizationError(f"This {model.config.model_type} model has no token for images. Pass samples of text.")
    if not len(places := (ids[0] == token_id).nonzero()[:, 0]):
        raise QuantizationError(f"A sample has {PIXELS} and no image token, {token_id}. Make it with the processor.")
    described = inspect.signature(model.base_model.get_image_features).parameters.keys() - {PIXELS}
    count, axis = int((places.diff() > 1).sum()) + 1, _inputs.image_axis(tuple(pixels.shape))
    constants = {name: Constant.of(sample[name].chunk(count, axis)[0].cpu()) for name in sample if name in described}
    marks = tuple(name for name in sample if name not in ("input_ids", MASK) and sample[name].shape == ids.shape)
    images = Images(
        token_id, len(places) // count, tuple(pixels.chunk(count, axis)[0].shape), constants, marks, photo_size
    )
    interface, start = replace(interface, images=images), int(places[0])
    source = _samples.prompt_of(interface, sample).source
    text = torch.cat([ids[:, : start + images.tokens], torch.tensor([[int(token_id == 0)]])], 1)
    try:
        return replace(interface, images=_placed(Reference(model, interface), images, text, source, start))
    except MODEL_ERRORS as error:
        raise QuantizationError(
            f"transformers cannot run the model on a sample with {', '.join(sample)}: {first_line(error)}. "
            "Pass all the tensors that its processor returns."
        ) from error


def _placed(reference: Reference, images: Images, ids: Tensor, source: Any, start: int) -> Images:
    """Return `images` with the positions and the attention that the model gives the image at `start` in `ids`."""
    seen: list[Any] = []

    def noting(decoder: Any, args: Any, kwargs: Any) -> Any:
        seen.append(kwargs.get("position_ids"))
        if len(seen) > 1:  # the second call has another last row of the image
            kwargs["inputs_embeds"][:, start + images.tokens - 1] *= -1

    with reference.model.get_decoder().register_forward_pre_hook(noting, with_kwargs=True):
        before, after = (reference.logits(ids, source)[:, start] for _ in range(2))
    images = replace(images, is_bidirectional=images.tokens > 1 and sqnr(before, after) < _UNCHANGED)
    if seen[0] is None or seen[0].dim() < 3:
        return images
    moved = (seen[0][-3:, 0].cpu() - torch.arange(ids.shape[1]))[:, start:]  # a fourth axis holds the text's positions
    return replace(images, offsets=tuple(map(tuple, moved[:, :-1].tolist())), shift=int(moved[0, -1]))
