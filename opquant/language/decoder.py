"""A decoder of transformers in which a backend computes everything that passes from one token to another."""

import contextvars
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from opquant.core.errors import QuantizationError
from opquant.language import mixing
from opquant.language.shape import Attention

# What a text depends on beside its tokens: an encoder's input with its mask if it has one, or a prompt's images.
Source = tuple[Tensor, ...]

_INSTEAD = "Quantize it with opquant.quantize, with its state as inputs or buffers"


class Window(NamedTuple):
    """A stretch of text to calibrate on. Its `tokens` and their `positions` both have the shape (1, length).

    The first `prompt` tokens hold its image, if it has one, so a prefill takes at least those.
    """

    tokens: Tensor
    positions: Tensor
    source: Source = ()
    prompt: int = 1


class Channels(NamedTuple):
    """Statistics of queries, keys or values, each of the shape (1, heads, 1, width)."""

    low: Tensor
    high: Tensor
    mean: Tensor
    deviation: Tensor


class Layer(NamedTuple):
    """The statistics of one attention layer's operands."""

    queries: Channels
    keys: Channels
    values: Channels


@dataclass(frozen=True)
class Survey:
    """What is measured on the float model. The statistics take a pass over all texts, once they are first read.

    Attributes:
        biases: the tables of position biases, each of the shape (context, heads). A row is for one distance.
        measure: returns `layers` and `reaches`.
    """

    biases: Sequence[Tensor]
    measure: Callable[[], tuple[Sequence[Layer], dict[int, Tensor]]]

    @property
    def layers(self) -> Sequence[Layer]:
        """The statistics of each attention layer."""
        return self.measure()[0]

    @property
    def reaches(self) -> dict[int, Tensor]:
        """The largest magnitude that each column of a recurrent layer's state reaches on the calibration texts.

        A key is the index of that state in `Shape.states`, and a value has the shape (1, heads, 1, value width).
        """
        return self.measure()[1]


class Heads(NamedTuple):
    """The operands of one attention, each of the shape (1, heads, length, width), and the factor on its scores.

    `sinks` has a score for each head. `source_mask` is (1, length), with 0 for the padding of an encoder's result.
    `bias` is the position bias that the model has computed, which is right only for a text that starts in this call.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    cap: float | None = None
    sinks: Tensor | None = None
    bias: Tensor | None = None
    source_mask: Tensor | None = None


class Mixer:
    """Computes what passes between tokens, for one call of a decoder. This class takes a whole text, with no cache.

    An `index` is that of the layer in `Shape.attentions`, or of its state in `Shape.states`.
    """

    def __init__(
        self, attentions: Sequence[Attention] = (), biases: Sequence[Tensor] = (), ahead: Tensor | None = None
    ) -> None:
        self.attentions, self.biases, self._ahead = attentions, biases, ahead

    def attend(self, index: int, heads: Heads) -> Tensor:
        """Return the result of an attention layer, in the shape of its queries but with the width of its values."""
        layer, (query, key, value, scale, cap, sinks, _, source_mask) = self.attentions[index], heads
        is_causal = layer.is_plain and not layer.is_cross and layer.window is None and self._ahead is None
        if layer.is_cross or is_causal:
            mask = source_mask.bool()[:, None, None] if layer.is_cross and source_mask is not None else None
        else:
            places = torch.arange(query.shape[2], device=query.device)
            mask = mixing.visible(places, places, layer.window, self._ahead)
        if layer.is_plain:
            return nn.functional.scaled_dot_product_attention(
                query, key, value, mask, is_causal=is_causal, scale=scale, enable_gqa=True
            )
        biases = None if layer.bias is None else self.biases[layer.bias]
        return mixing.general_attention(query, key, value, mask, scale, cap, sinks, biases)

    def precede(self, index: int, rows: Tensor, count: int) -> Tensor:
        """Return a causal conv's input `rows`, of the shape (1, length, channels), after the `count` earlier ones."""
        return mixing.preceded(rows, count)

    def recur(
        self, index: int, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None
    ) -> Tensor:
        """Return the results of a linear recurrence, as `mixing.scan` defines it."""
        return mixing.recurrence(query, key, value, decay, beta)


class Host(Protocol):
    """Calls a `model` of transformers on tokens at given positions, and returns its logits."""

    model: Any

    def __call__(self, tokens: Tensor, positions: Tensor, given: Sequence[Tensor]) -> Tensor: ...


class ImageMerge(nn.Module):
    """Puts the `rows` of an image among those of a `text`. `order` numbers the image's rows first."""

    def forward(self, rows: Tensor, text: Tensor, order: Tensor) -> Tensor:
        return torch.cat([rows, text], 1).index_select(1, order)


class Calls:
    """Numbers the layers of the decoder that is running, and passes their calls to its mixer."""

    _CURRENT: contextvars.ContextVar["Calls"] = contextvars.ContextVar("opquant_calls")

    def __init__(self, mixer: Mixer) -> None:
        self.source_mask: Tensor | None = None
        self._mixer, self._attentions, self._states = mixer, itertools.count(), itertools.count()

    @classmethod
    def current(cls) -> "Calls":
        return cls._CURRENT.get()

    def run(self, host: Host, tokens: Tensor, positions: Tensor, given: Sequence[Tensor]) -> Tensor:
        token = self._CURRENT.set(self)
        try:
            return host(tokens, positions, given)
        finally:
            self._CURRENT.reset(token)

    def attend(self, heads: Heads) -> Tensor:
        return self._mixer.attend(next(self._attentions), heads._replace(source_mask=self.source_mask))

    def precede(self, rows: Tensor, count: int) -> Tensor:
        return self._mixer.precede(next(self._states), rows, count)

    def recur(self, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None) -> Tensor:
        return self._mixer.recur(next(self._states), query, key, value, decay, beta)


class Decoder(nn.Module):
    """A wrapper that runs a model of transformers with a backend's mixer.

    A backend subclasses it, and writes a `forward` that takes the token ids first and calls `logits`. The wrapper has
    the model's own children, so that selectors name modules as the model does.
    """

    def __init__(self, host: Host, biases: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self._host = host
        for name, child in host.model.named_children():
            self.add_module(name, child)
        self.position_biases = nn.Module()
        for index, table in enumerate(biases):
            self.position_biases.register_buffer(f"table_{index}", table)
        self.eval()

    @property
    def device(self) -> torch.device:
        """The device of the model's weights."""
        return self._host.model.device

    @property
    def biases(self) -> list[Tensor]:
        """The tables of `Survey.biases`."""
        return list(self.position_biases.buffers())

    def logits(self, tokens: Tensor, positions: Tensor, mixer: Mixer, given: Sequence[Tensor] = ()) -> Tensor:
        """Run the model on `tokens` at `positions`, both (1, n). `given` is the rest of what `inputs_of` returns."""
        return Calls(mixer).run(self._host, tokens, positions, given)


def unsupported(config: Any, reason: str) -> QuantizationError:
    """Return the error that refuses a model for the way in which it mixes tokens."""
    return QuantizationError(
        f"The cache of this {config.model_type} model is not supported: {reason}. opquant.llm takes models whose "
        f"layers mix tokens by softmax attention, causal convs and linear recurrences. {_INSTEAD}."
    )
