"""The description of a generative model: what an app passes to it, and what its layers keep between steps."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

Dtype = Literal["bool", "int64", "float32"]


@dataclass(frozen=True)
class Tokens:
    """The tokens that start and end a text, and those that `generate` forces or never picks.

    Attributes:
        start_id: the token that starts a text, or an encoder-decoder's answer.
        end_ids: the tokens that end a text.
        end_texts: the same as strings, if there is a tokenizer.
        adds_start: whether the tokenizer puts the start token before each text.
        forced: the tokens after an encoder-decoder's start token. The model chooses where there is a `None`.
        suppressed: the tokens that are never generated.
        suppressed_first: the tokens that never begin an answer.
    """

    start_id: int | None = None
    end_ids: tuple[int, ...] = ()
    end_texts: tuple[str, ...] = ()
    adds_start: bool = False
    forced: tuple[int | None, ...] = ()
    suppressed: tuple[int, ...] = ()
    suppressed_first: tuple[int, ...] = ()


@dataclass(frozen=True)
class Encoder:
    """The input of an encoder-decoder's encoder, which is its *source*.

    Attributes:
        name: the processor's name for it, such as "input_features".
        sizes: its largest shape.
        axis: the axis along which sources differ in length, or `None` if all have one shape.
        shortest: the least length along that axis.
        vocabulary: the number of its token ids, or `None` if it holds floats.
        is_padded: whether the program takes every source padded to `sizes`, with a mask.
    """

    name: str
    sizes: tuple[int, ...]
    axis: int | None
    shortest: int
    vocabulary: int | None
    is_padded: bool


@dataclass(frozen=True)
class Constant:
    """A tensor that is the same for every image. `values` has a single entry if all elements are equal."""

    sizes: tuple[int, ...]
    dtype: Dtype
    values: tuple[float, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "Constant":
        dtype: Dtype = "float32" if tensor.is_floating_point() else "bool" if tensor.dtype == torch.bool else "int64"
        flat = tensor.flatten().double()
        return cls(tuple(tensor.shape), dtype, tuple((flat[:1] if (flat == flat[0]).all() else flat).tolist()))

    @property
    def tensor(self) -> Tensor:
        values = torch.tensor(self.values, dtype=torch.float64).to(getattr(torch, self.dtype))
        return values.expand(self.sizes).clone() if len(self.values) == 1 else values.view(self.sizes)


@dataclass(frozen=True)
class Images:
    """How an image enters a prompt. All images have one size.

    Attributes:
        token_id: the token whose embedding an image's rows replace.
        tokens: the number of such tokens for each image, which stand in a row.
        sizes: the shape of the processor's `pixel_values` for one image.
        constants: the processor's other tensors that describe an image, such as its grid of patches.
        marks: the names of the processor's tensors that tell image tokens from text.
        photo_size: the width and height to which photos are resized, if the processor would keep their own.
        is_bidirectional: whether an image's tokens also attend to its later ones.
        offsets: for a rope with several axes (M-RoPE), what each axis adds to each of the tokens' places in the text.
        shift: what such a rope adds to the positions of all tokens after an image.
    """

    token_id: int
    tokens: int
    sizes: tuple[int, ...]
    constants: dict[str, Constant]
    marks: tuple[str, ...]
    photo_size: tuple[int, int] | None = None
    is_bidirectional: bool = False
    offsets: tuple[tuple[int, ...], ...] = ()
    shift: int = 0

    @property
    def program_sizes(self) -> tuple[int, ...]:
        """The shape in which a program takes one image: the processor's, with a single leading axis of 1."""
        return (1, *self.sizes[-3:]) if len(self.sizes) > 3 else (1, *self.sizes[-2:])

    @property
    def ahead(self) -> Tensor:
        """How many later tokens of its image each image token attends to. They are 0 under causal attention."""
        return torch.arange(self.tokens).flip(0) * self.is_bidirectional


@dataclass(frozen=True)
class Interface:
    """What an app must know of a model. `context` is the most tokens that its decoder takes in one text."""

    context: int
    vocabulary: int
    tokens: Tokens = Tokens()
    encoder: Encoder | None = None
    images: Images | None = None

    @property
    def photo_size(self) -> tuple[int, int] | None:
        """The width and height to which a prompt's photos are resized, or `None` if the processor does that."""
        return self.images.photo_size if self.images else None


@dataclass(frozen=True)
class Attention:
    """One attention layer of a decoder.

    Attributes:
        heads: the number of heads of its keys and values, which have the widths `key_width` and `value_width`.
        owner: the index of the attention layer whose keys and values it reads. That is its own, unless it shares them.
        window: the number of tokens that it sees, the present one included, or `None` for the whole context.
        is_cross: whether it attends to the encoder's result, and not to the text.
        cap: the bound of its scores, which become `cap * tanh(scores / cap)`.
        has_sinks: whether each head's softmax has one more, learned score, which belongs to no token.
        bias: the index of the table in `Survey.biases` that it adds to its scores.
    """

    heads: int
    key_width: int
    value_width: int
    owner: int
    window: int | None = None
    is_cross: bool = False
    cap: float | None = None
    has_sinks: bool = False
    bias: int | None = None

    @property
    def is_plain(self) -> bool:
        """Whether the layer is scaled dot-product attention with nothing added."""
        return self.cap is None and not self.has_sinks and self.bias is None


@dataclass(frozen=True)
class State:
    """A tensor of a fixed size that a layer carries from one step to the next.

    A conv's is its last inputs, as (1, rows, channels). A recurrence's is (1, heads, key width, value width).
    """

    kind: Literal["conv", "recurrence"]
    sizes: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Shape(Interface):
    """A model's interface, with its `attentions` and `states` in the order in which its layers run."""

    original_length: int  # the context, or less if the model's rope changes for longer texts
    attentions: tuple[Attention, ...]
    states: tuple[State, ...] = ()

    @property
    def cached(self) -> dict[int, Attention]:
        """The attention layers that have a cache of their own, by their index."""
        layers = enumerate(self.attentions)
        return {index: layer for index, layer in layers if layer.owner == index and not layer.is_cross}

    @property
    def windows(self) -> list[int | None]:
        """The different windows of the layers that attend to the text, from the widest. `None` is the whole context."""
        windows: set[Any] = {layer.window for layer in self.attentions if not layer.is_cross}
        return sorted(windows, key=lambda window: -(window or self.context))

    @property
    def is_recurrent(self) -> bool:
        """Whether some layer has a recurrent state."""
        return any(state.kind == "recurrence" for state in self.states)
