"""Any causal model of transformers, with its attention handed to a backend's own module.

The model's code is not read. It calls the attention function that its configuration names, and that is registered here.
"""

import contextvars
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from opquant.core.errors import QuantizationError, first_line
from opquant.core.ownership import copy_with
from opquant.llm import _rotary
from opquant.llm._source import transformers
from opquant.llm._texts import Window

# For a layer's index, its query, key and value as (1, heads, length, width), and the factor on the scores.
Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]

# What a model's own code raises when it is called in a way that it was not written for.
MODEL_ERRORS = (AttributeError, IndexError, RuntimeError, TypeError, ValueError)

_NAME = "opquant"
_CURRENT: contextvars.ContextVar[Callable[..., Tensor]] = contextvars.ContextVar(_NAME)
_KINDS = {"full_attention", "sliding_attention"}
_BEYOND_SOFTMAX = {"softcap": "caps its scores", "s_aux": "has attention sinks", "position_bias": "biases its scores"}
_INSTEAD = "Quantize it with opquant.quantize, with its state as inputs or buffers"


class Channels(NamedTuple):
    """Statistics of queries, keys or values, each of the shape (1, heads, 1, width)."""

    low: Tensor
    high: Tensor
    mean: Tensor
    deviation: Tensor


@dataclass(frozen=True)
class Layer:
    """The sliding window of one attention layer, and the statistics of its operands."""

    window: int | None
    queries: Channels
    keys: Channels
    values: Channels


@dataclass(frozen=True)
class Shape:
    """What a program must know of its model. A layer's window is how many tokens it sees, the present one included."""

    context: int
    original_length: int  # the context, or less if the model's rope changes for longer texts
    vocabulary: int
    windows: tuple[int | None, ...]
    heads: int  # of the cache
    width: int
    start_id: int | None
    end_ids: tuple[int, ...]

    @property
    def window(self) -> int | None:
        return next(filter(None, self.windows), None)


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


def unsupported(config: Any, reason: str) -> QuantizationError:
    """Return the error that refuses a model for the way in which it attends."""
    return QuantizationError(
        f"The cache of this {config.model_type} model is not supported: {reason}. opquant.llm takes models whose "
        f"layers all have full or sliding softmax attention over keys and values. {_INSTEAD}."
    )


def visible(queries: Tensor, keys: Tensor, window: int | None) -> Tensor:
    """Return a mask of the `keys` that each of the `queries` attends to. Both arguments hold positions."""
    # Only booleans have the size of the mask, which a program plans for a prompt as long as the context.
    is_past = keys[None, :] <= queries[:, None]
    return is_past if window is None else is_past & (keys[None, :] > queries[:, None] - window)


def attention(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
    """Compute causal attention over a whole text, without a cache."""
    places = torch.arange(query.shape[2], device=query.device)
    mask = None if window is None else visible(places, places, window)
    return nn.functional.scaled_dot_product_attention(
        query, key, value, mask, is_causal=window is None, scale=scale, enable_gqa=True
    )


class Decoder(nn.Module):
    """A wrapper that runs a model of transformers with another attention function.

    It has the model's own children, so that selectors name modules as the model does.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self._model = (model,)
        for name, child in model.named_children():
            self.add_module(name, child)
        self.eval()

    @property
    def device(self) -> torch.device:
        return self._model[0].device

    def logits(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        (model,), count = self._model, 0

        def next_layer(query: Tensor, key: Tensor, value: Tensor, scale: float | None, settings: Any) -> Tensor:
            nonlocal count
            for name, deviation in _BEYOND_SOFTMAX.items():
                if settings.get(name) is not None:
                    raise unsupported(model.config, f"its attention {deviation}")
            count += 1
            return attend(count - 1, query, key, value, query.shape[-1] ** -0.5 if scale is None else scale)

        token = _CURRENT.set(next_layer)
        try:
            return model.forward(input_ids=tokens, position_ids=positions, use_cache=False, return_dict=True).logits
        finally:
            _CURRENT.reset(token)


def _handed_over(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, scaling: float | None = None, **settings: Any
) -> tuple[Tensor, None]:
    """Serve as transformers' attention function, and pass each call on to the decoder that is running."""
    return _CURRENT.get()(query, key, value, scaling, settings).transpose(1, 2).contiguous(), None


@torch.no_grad()
def surveyed(source: Any, windows: Sequence[Window], context: int) -> tuple[Any, Shape, list[Layer]]:
    """Return a copy of the model for a `Decoder`, its shape, and each layer's statistics on `windows`.

    The copy shares the weights of `source`.
    """
    model: Any = copy_with(source, lambda tensor: tensor if isinstance(tensor, nn.Parameter) else tensor.clone()).eval()
    config, slides = model.config, sliding_windows(model.config)
    windows = [Window(*(each.to(model.device) for each in window)) for window in windows]
    transformers().AttentionInterface.register(_NAME, _handed_over)
    model.set_attn_implementation(_NAME)
    tables = _rotary.tabulate(model, context)
    seen: dict[int, list[list[Tensor]]] = {}

    def noting(index: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        seen.setdefault(index, []).append([_summary(query), _summary(key), _summary(value)])
        return attention(query, key, value, scale, slides[index])

    try:
        for window in windows:
            got = Decoder(model).logits(*window, noting)
    except QuantizationError:
        raise
    except MODEL_ERRORS as error:
        raise unsupported(config, f"it does not run with another attention function ({first_line(error)})") from error
    layers = [Layer(slides[index], *map(_channels, zip(*each, strict=True))) for index, each in seen.items()]
    if len(layers) != len(slides) or not layers:
        raise unsupported(config, f"{len(layers)} of its {len(slides)} layers use transformers' attention interface")
    if len({each.mean.shape for layer in layers for each in (layer.keys, layer.values)}) > 1:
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
