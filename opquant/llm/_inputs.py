"""Checking what a user passes to a generative model, and translating between a processor's tensors and a source."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from opquant.core.errors import QuantizationError, suggest
from opquant.language import Encoder, Images, Interface, Source

PIXELS, MASK = "pixel_values", "attention_mask"

_IDLE = ("use_cache", "return_dict", "pad_token_id")


def checked_ids(interface: Interface, ids: Any, most: int, more: str = "") -> Tensor:
    """Return `ids` as int64 on the CPU, or raise if they are not one text of at most `most` of the model's tokens."""
    if not isinstance(ids, Tensor) or ids.is_floating_point() or ids.shape[:-1] != (1,) or not ids.numel():
        raise QuantizationError(
            f"ids must be integers of shape (1, n), with n at least 1, not {_described(ids)}. "
            "Pass tokenizer(text, return_tensors='pt').input_ids."
        )
    if ids.shape[1] > most:
        raise QuantizationError(
            f"The prompt has {ids.shape[1]} tokens, and does not fit the context of {interface.context}{more}. "
            "Shorten it, or quantize with a larger context."
        )
    _require_known(ids[ids != interface.images.token_id] if interface.images else ids, interface.vocabulary, "ids")
    return ids.long().cpu()


def given(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords of a call, without those that are `None` or that only transformers' own classes need."""
    return {name: value for name, value in inputs.items() if value is not None and name not in _IDLE}


def source_of(interface: Interface, ids: Tensor, inputs: Mapping[str, Any]) -> Source:
    """Return the source in a processor's tensors `inputs`, for the text `ids`."""
    inputs = given(inputs)
    encoder, images = interface.encoder, interface.images
    known = [MASK, *([encoder.name] if encoder else [PIXELS, *images.constants, *images.marks] if images else [])]
    for name in inputs.keys() - known:
        if name.endswith("token_type_ids") and not inputs[name].any():  # which says that all is text
            continue
        how = "Quantize it with samples that have images." if name == PIXELS else suggest(name, known)
        how = (
            "Pass the tokens of the language and the task in ids." if encoder and name in ("language", "task") else how
        )
        raise QuantizationError(f"The model takes no {name}=. {how}")
    if encoder:
        return _encoder_source(encoder, inputs)
    if MASK in inputs and not inputs[MASK].all():
        raise QuantizationError("The prompt has padding, which its attention_mask hides. Pass it without.")
    return _images(images, ids, inputs) if images else ()


def keywords(interface: Interface, ids: Tensor, source: Source) -> dict[str, Tensor]:
    """Return the tensors that the model of transformers takes for a `source`, beside the `ids` of its decoder."""
    if encoder := interface.encoder:
        return dict(zip((encoder.name, MASK), source, strict=False))
    if not (images := interface.images) or not source or not (is_image := ids == images.token_id).any():
        return {}
    tensors = {name: [constant.tensor] * len(source) for name, constant in images.constants.items()}
    tensors[PIXELS] = [image.view(images.sizes) for image in source]
    joined = {name: torch.cat(parts, image_axis(images.sizes)) for name, parts in tensors.items()}
    return joined | dict.fromkeys(images.marks, is_image.long())


def image_axis(sizes: tuple[int, ...]) -> int:
    """Return the axis along which a processor joins a prompt's images, if their pixels have so many `sizes`."""
    return int(len(sizes) == 5)


def prompt_length(interface: Interface, ids: Tensor, source: Source) -> int:
    """Return the number of tokens up to the end of the last image, or 1 if there is none."""
    if not interface.images or not source:
        return 1
    return int((ids[0] == interface.images.token_id).nonzero()[len(source) * interface.images.tokens - 1]) + 1


def unpadded(tensor: Tensor, mask: Tensor | None, axis: int | None) -> Tensor:
    """Return a source without the positions that its mask hides."""
    if mask is None or axis is None or mask.shape != (1, tensor.shape[axis]):
        return tensor
    return tensor.index_select(axis, mask[0].nonzero()[:, 0].to(tensor.device))


def padded(encoder: Encoder, tensor: Tensor) -> Source:
    """Return a source at the encoder's full length, and its mask."""
    assert encoder.axis is not None
    length, full = tensor.shape[encoder.axis], encoder.sizes[encoder.axis]
    widths = [0, 0] * (tensor.dim() - 1 - encoder.axis) + [0, full - length]
    return nn.functional.pad(tensor, widths), (torch.arange(full) < length).long()[None]


def _encoder_source(encoder: Encoder, inputs: Mapping[str, Any]) -> Source:
    name, axis, tensor = encoder.name, encoder.axis, inputs.get(encoder.name)
    if not isinstance(tensor, Tensor) or tensor.is_floating_point() != (encoder.vocabulary is None):
        raise QuantizationError(
            f"The model is an encoder-decoder, and needs the encoder's input as {name}=, not {_described(tensor)}. "
            "Pass what its processor returns with return_tensors='pt'."
        )
    others = [[size for at, size in enumerate(sizes) if at != axis] for sizes in (tensor.shape, encoder.sizes)]
    if tensor.dim() != len(encoder.sizes) or others[0] != others[1]:
        sizes = ["n" if at == axis else str(size) for at, size in enumerate(encoder.sizes)]
        raise QuantizationError(
            f"{name} must have the shape [{', '.join(sizes)}], not {list(tensor.shape)}. Pass one sample at a time, "
            "prepared as those for calibration were."
        )
    if encoder.vocabulary is not None:
        _require_known(tensor, encoder.vocabulary, name)
    tensor = tensor.detach().to("cpu", torch.float32 if encoder.vocabulary is None else torch.long)
    if axis is None:
        return (tensor,)
    length, tensor = tensor.shape[axis], unpadded(tensor, inputs.get(MASK), axis)
    if tensor.shape[axis] > encoder.sizes[axis]:
        raise QuantizationError(
            f"{name} has a length of {tensor.shape[axis]}, and the encoder takes at most {encoder.sizes[axis]}. "
            "Split it, or quantize with a larger source_length."
        )
    if (length if encoder.is_padded else tensor.shape[axis]) < encoder.shortest or not tensor.numel():
        raise QuantizationError(
            f"{name} has a length of {tensor.shape[axis]}, and the encoder takes no less than {encoder.shortest}. "
            "Pass a longer one, or have the processor pad it."
        )
    return padded(encoder, tensor) if encoder.is_padded else (tensor,)


def _images(images: Images, ids: Tensor, inputs: Mapping[str, Any]) -> Source:
    places, pixels = (ids[0] == images.token_id).nonzero()[:, 0], inputs.get(PIXELS)
    if pixels is None:
        if len(places):
            raise QuantizationError(f"The prompt has {len(places)} image tokens, and no image. Pass its {PIXELS}.")
        return ()
    count, rest = divmod(pixels.numel(), math.prod(images.sizes))
    is_alike = count and not rest and pixels.shape[-1] == images.sizes[-1]
    for name in images.constants.keys() & inputs.keys() if is_alike else ():
        wanted = torch.cat([images.constants[name].tensor] * count, image_axis(images.sizes))
        is_alike = is_alike and wanted.shape == inputs[name].shape and wanted.equal(inputs[name].to(wanted))
    if not is_alike:
        size = f" Resize photos to {images.photo_size[0]}x{images.photo_size[1]} first." if images.photo_size else ""
        raise QuantizationError(
            f"The model takes images like its calibration samples: {PIXELS} of the shape {list(images.sizes)} "
            f"for each, with the same grid and no padding. These differ, and have the shape {list(pixels.shape)}.{size}"
        )
    if len(places) != count * images.tokens or (places.view(count, -1).diff() != 1).any():
        raise QuantizationError(
            f"The prompt has {len(places)} image tokens, and its {count} image(s) need {images.tokens} in a row each. "
            f"Pass the ids and the {PIXELS} of one call of the processor."
        )
    return tuple(pixels.detach().to("cpu", torch.float32).reshape(count, *images.program_sizes))


def _require_known(ids: Tensor, vocabulary: int, name: str) -> None:
    if ((ids < 0) | (ids >= vocabulary)).any():
        raise QuantizationError(f"{name} must lie from 0 to {vocabulary - 1}. Use the model's own tokenizer.")


def _described(value: Any) -> str:
    return f"{value.dtype} of shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
