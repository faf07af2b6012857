"""Finding out how a causal model of transformers attends, by running it with another attention function.

The model's code is not read. It calls the attention function that its configuration names, and that is registered here.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from opquant.core.errors import QuantizationError, first_line
from opquant.core.ownership import copy_with
from opquant.language.decoder import Channels, Decoder, Layer, Shape, Window, attention, dispatch_attention, unsupported
from opquant.llm import _rotary
from opquant.llm._source import transformers

# What a model's own code raises when it is called in a way that it was not written for.
MODEL_ERRORS = (AttributeError, IndexError, RuntimeError, TypeError, ValueError)

_NAME = "opquant"  # of the attention function, among those of transformers
_KINDS = {"full_attention", "sliding_attention"}


def sliding_windows(config: Any) -> list[int | None]:
    """Return each layer's sliding window, or `None` for a layer with full attention.

    A model that keeps any other state than keys and values is refused.
    """
    if config.is_encoder_decoder:
        raise QuantizationError(
            f"{config.model_type} is an encoder-decoder, and its cache is not supported. "
            "Quantize its two methods with opquant.quantize_together."
        )
    library, text = transformers(), config.get_text_config(decoder=True)
    odd = set(getattr(text, "layer_types", None) or ()) - _KINDS
    layers = [] if odd else library.DynamicCache(config=config).layers
    odd |= {type(layer).__name__ for layer in layers if not isinstance(layer, library.cache_utils.DynamicLayer)}
    if odd:
        raise unsupported(config, f"it has layers of the kind {', '.join(sorted(odd))}")
    windows = [getattr(layer, "sliding_window", None) for layer in layers]
    if len(set(windows) - {None}) > 1:
        raise unsupported(config, "its sliding windows differ in length")
    return windows


@torch.no_grad()
def surveyed(source: Any, windows: Sequence[Window], context: int) -> tuple[Any, Shape, list[Layer]]:
    """Return a copy of the model for a `Decoder`, its shape, and each layer's statistics on `windows`.

    The copy shares the weights of `source`.
    """
    model: Any = copy_with(source, lambda tensor: tensor if isinstance(tensor, nn.Parameter) else tensor.clone()).eval()
    config, slides = model.config, sliding_windows(model.config)
    windows = [Window(*(part.to(model.device) for part in window)) for window in windows]
    transformers().AttentionInterface.register(_NAME, dispatch_attention)
    model.set_attn_implementation(_NAME)
    tables = _rotary.tabulate(model, context)
    seen: dict[int, list[list[Tensor]]] = {}

    def recording(index: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        seen.setdefault(index, []).append([_summary(query), _summary(key), _summary(value)])
        return attention(query, key, value, scale, slides[index])

    try:
        for window in windows:
            got = Decoder(model).logits(*window, recording)
    except QuantizationError:
        raise
    except MODEL_ERRORS as error:
        raise unsupported(config, f"it does not run with another attention function ({first_line(error)})") from error
    layers = [Layer(slides[index], *map(_channels, zip(*calls, strict=True))) for index, calls in seen.items()]
    if len(layers) != len(slides) or not layers:
        raise unsupported(config, f"{len(layers)} of its {len(slides)} layers use transformers' attention interface")
    if len({channels.mean.shape for layer in layers for channels in (layer.keys, layer.values)}) > 1:
        raise unsupported(config, "its keys and values differ in shape")
    _, heads, _, width = layers[0].keys.mean.shape
    ends, start = model.generation_config.eos_token_id, model.generation_config.bos_token_id
    ends = () if ends is None else tuple(torch.tensor(ends).flatten().tolist())
    original_length = min((table.original_length for table in tables), default=context)
    return model, Shape(context, original_length, got.shape[-1], tuple(slides), heads, width, start, ends), layers


def _summary(rows: Tensor) -> Tensor:
    """Return each channel's least and greatest value, mean and mean square."""
    rows = rows.float()
    return torch.stack([*rows.aminmax(dim=2, keepdim=True), rows.mean(2, True), rows.square().mean(2, True)])


def _channels(summaries: Sequence[Tensor]) -> Channels:
    lows, highs, means, squares = torch.stack(list(summaries), 1)
    mean = means.mean(0)
    return Channels(lows.amin(0), highs.amax(0), mean, (squares.mean(0) - mean.square()).clamp_min(0).sqrt())
