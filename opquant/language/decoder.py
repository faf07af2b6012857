"""A causal language model whose attention is computed by a backend's own module."""

import contextvars
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from opquant.core.errors import QuantizationError

# Computes one layer's attention. It takes the layer's index, its query, key and value as (1, heads, length, width), and
# the factor on the scores.
Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]

_CURRENT: contextvars.ContextVar[Callable[..., Tensor]] = contextvars.ContextVar("opquant_attention")
_BEYOND_SOFTMAX = {"softcap": "caps its scores", "s_aux": "has attention sinks", "position_bias": "biases its scores"}
_INSTEAD = "Quantize it with opquant.quantize, with its state as inputs or buffers"


class Window(NamedTuple):
    """A stretch of text to calibrate on. Its `tokens` and their `positions` both have the shape (1, length)."""

    tokens: Tensor
    positions: Tensor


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
    """The sizes and special tokens of a language model.

    `windows` has an entry for each layer: the number of tokens that it sees, the present one included, or `None` for
    full attention. `heads` and `width` are the number and the size of the cache's heads.
    """

    context: int
    original_length: int  # the context, or less if the model's rope changes for longer texts
    vocabulary: int
    windows: tuple[int | None, ...]
    heads: int
    width: int
    start_id: int | None
    end_ids: tuple[int, ...]

    @property
    def window(self) -> int | None:
        """The length of the model's sliding window, or `None` if no layer has one."""
        return next(filter(None, self.windows), None)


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

    A backend subclasses it, and writes a `forward` that takes the token ids first and calls `logits`. The wrapper has
    the model's own children, so that selectors name modules as the model does.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self._model = (model,)
        for name, child in model.named_children():
            self.add_module(name, child)
        self.eval()

    @property
    def device(self) -> torch.device:
        """The device of the model's weights."""
        return self._model[0].device

    def logits(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Run the model on `tokens` at `positions`, both (1, n), with `attend` as the attention of each layer."""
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


def dispatch_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, scaling: float | None = None, **settings: Any
) -> tuple[Tensor, None]:
    """Serve as transformers' attention function, and pass each call on to the decoder that is running."""
    return _CURRENT.get()(query, key, value, scaling, settings).transpose(1, 2).contiguous(), None
