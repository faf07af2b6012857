"""Any causal model of transformers, with its attention handed to a backend's own module.

The model's code is not read. It calls the attention function that its configuration names, and that is registered here.
"""

import contextvars
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from opquant.analysis.metrics import sqnr
from opquant.core.errors import QuantizationError, first_line
from opquant.core.ownership import copy_with
from opquant.core.torch_private import pytree
from opquant.llm._source import transformers
from opquant.llm._texts import Window

# For a layer's index, its query, key and value as (1, heads, length, width), and the factor on the scores.
Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]

_NAME = "opquant"
_CURRENT: contextvars.ContextVar[Callable[..., Tensor]] = contextvars.ContextVar(_NAME)
_KINDS = {"full_attention", "sliding_attention"}
_BEYOND_SOFTMAX = {"softcap": "caps its scores", "s_aux": "has attention sinks", "position_bias": "biases its scores"}
_SAME = {torch.float32: 50.0, torch.float16: 30.0, torch.bfloat16: 15.0}  # decibels, between two orders of summing
_INSTEAD = "Quantize it with opquant.quantize, with its state as inputs or buffers"


class Channels(NamedTuple):
    """Statistics of keys or values, each of the shape (1, heads, 1, width)."""

    low: Tensor
    high: Tensor
    mean: Tensor
    deviation: Tensor


@dataclass(frozen=True)
class Layer:
    """What one attention layer caches."""

    window: int | None
    heads: int  # of the queries
    keys: Channels
    values: Channels


@dataclass(frozen=True)
class Shape:
    """What a program must know of its model. A layer with a `window` sees so many tokens, its own included."""

    context: int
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
    """One for each layer. A model that remembers in any other way than by keys and values is refused."""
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
        raise _unsupported(config, f"it has layers of the kind {', '.join(sorted(odd))}")
    windows = [getattr(layer, "sliding_window", None) for layer in layers]
    if len(set(windows) - {None}) > 1:
        raise _unsupported(config, "its sliding windows differ in length")
    return windows


def _unsupported(config: Any, reason: str) -> QuantizationError:
    return QuantizationError(
        f"The cache of this {config.model_type} model is not supported: {reason}. opquant.llm takes models whose "
        f"layers all have full or sliding softmax attention over keys and values. {_INSTEAD}."
    )


def visible(queries: Tensor, keys: Tensor, window: int | None) -> Tensor:
    """Which of the `keys` each of the `queries` attends to. Both are lists of positions."""
    behind = queries[:, None] - keys[None, :]
    return behind >= 0 if window is None else (behind >= 0) & (behind < window)


def attention(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
    """Without a cache."""
    places = torch.arange(query.shape[2], device=query.device)
    mask = None if window is None else visible(places, places, window)
    return nn.functional.scaled_dot_product_attention(
        query, key, value, mask, is_causal=window is None, scale=scale, enable_gqa=True
    )


class Decoder(nn.Module):
    """It has the model's own children, so that selectors name modules as the model does."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self._model = (model,)
        for name, child in model.named_children():
            self.add_module(name, child)
        self.eval()

    def logits(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        (model,), count = self._model, 0

        def next_layer(query: Tensor, key: Tensor, value: Tensor, scale: float | None, settings: Any) -> Tensor:
            nonlocal count
            for name in (name for name in _BEYOND_SOFTMAX if settings.get(name) is not None):
                raise _unsupported(model.config, f"its attention {_BEYOND_SOFTMAX[name]}")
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
    return _CURRENT.get()(query, key, value, scaling, settings).transpose(1, 2).contiguous(), None


class _Tabulated(nn.Module):
    """A rotary embedding as a lookup. That is faster, and at 16 bits a late position's angle would be coarse."""

    def __init__(self, rotary: nn.Module, context: int) -> None:
        super().__init__()
        self._rotary, self._context = (rotary,), context
        self._names: dict[str, Any] = {}

    def forward(self, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (kind := repr((args, kwargs))) not in self._names:
            every = torch.arange(self._context, device=x.device)[None]
            tables, nesting = pytree.tree_flatten(self._rotary[0](x.float(), every, *args, **kwargs))
            names = [f"table_{len(self._names)}_{index}" for index in range(len(tables))]
            for name, table in zip(names, tables, strict=True):
                self.register_buffer(name, table[0].clone())
            self._names[kind] = nesting.unflatten(names)
        rows = position_ids.reshape(-1)
        return pytree.tree_map(
            lambda name: getattr(self, name).index_select(0, rows)[None].to(x.dtype), self._names[kind]
        )


@torch.no_grad()
def surveyed(source: Any, windows: Sequence[Window], context: int) -> tuple[Any, Shape, list[Layer]]:
    """A copy of the model for a `Decoder`, with the same weights, and what its attention layers saw of `windows`.

    The last window also shows that the copy computes what the model does.
    """
    model: Any = copy_with(source, lambda tensor: tensor if isinstance(tensor, nn.Parameter) else tensor.clone()).eval()
    config, slides = model.config, sliding_windows(model.config)
    windows = [Window(*(each.to(model.device) for each in window)) for window in windows]
    tokens, positions = windows[-1]
    wanted = model(input_ids=tokens, position_ids=positions, attention_mask=torch.ones_like(tokens), use_cache=False)
    _hand_over(model, context)
    seen: dict[tuple[int, int], list[tuple[Tensor, Tensor]]] = {}

    def noting(index: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        seen.setdefault((index, query.shape[1]), []).append((_summary(key), _summary(value)))
        return attention(query, key, value, scale, slides[index])

    try:
        for window in windows:
            got = Decoder(model).logits(*window, noting)
    except QuantizationError:
        raise
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise _unsupported(config, f"it does not run with another attention function ({first_line(error)})") from error
    layers = [Layer(slides[n], heads, *map(_channels, zip(*each, strict=True))) for (n, heads), each in seen.items()]
    if len(layers) != len(slides) or not layers:
        raise _unsupported(config, f"{len(layers)} of its {len(slides)} layers use transformers' attention interface")
    if len({each.mean.shape for layer in layers for each in (layer.keys, layer.values)}) > 1:
        raise _unsupported(config, "its keys and values differ in shape")
    if not sqnr(wanted.logits.float(), got.float()) >= _SAME.get(model.dtype, _SAME[torch.float32]):
        raise _unsupported(config, "with plain causal attention it gives other logits")
    _, heads, _, width = layers[0].keys.mean.shape
    ends, start = model.generation_config.eos_token_id, model.generation_config.bos_token_id
    ends = () if ends is None else tuple(torch.tensor(ends).flatten().tolist())
    return model, Shape(context, got.shape[-1], tuple(slides), heads, width, start, ends), layers


def _hand_over(model: Any, context: int) -> None:
    transformers().AttentionInterface.register(_NAME, _handed_over)
    model.set_attn_implementation(_NAME)
    for path, module in list(model.named_modules()):
        if any(name.endswith("inv_freq") for name, _ in module.named_buffers(recurse=False)):
            model.set_submodule(path, _Tabulated(module, context).eval())


def _summary(rows: Tensor) -> Tensor:
    """Each channel's least and greatest value, mean and mean square."""
    rows = rows.float()
    return torch.stack([*rows.aminmax(dim=2, keepdim=True), rows.mean(2, True), rows.square().mean(2, True)])


def _channels(summaries: Sequence[Tensor]) -> Channels:
    lows, highs, means, squares = torch.stack(list(summaries), 1)
    mean = means.mean(0)
    return Channels(lows.amin(0), highs.amax(0), mean, (squares.mean(0) - mean.square()).clamp_min(0).sqrt())
