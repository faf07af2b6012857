"""The interface between `opquant.llm` and a backend."""

import abc
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, Self

from torch import Tensor, nn
from torch.fx import GraphModule

from opquant.core.schemes import Scheme
from opquant.language.decoder import Decoder, Host, Source, Survey, Window
from opquant.language.shape import Interface, Shape
from opquant.rules import OpQuantRule

# Generates one text: it takes the next ids as (1, n), and returns the last one's logits as (1, 1, vocabulary).
Session = Callable[[Tensor], Tensor]
# Starts a session with an empty cache, for a text with this source.
Sessions = Callable[[Source], Session]


class FloatCache(Protocol):
    """A float decoder with its cache. Before quantizing, it is compared with the model's own cached steps."""

    def feed(self, ids: Tensor) -> Tensor:
        """Take the next ids as (1, n), and return the last one's logits as (1, 1, vocabulary)."""

    def repeat(self, rows: Tensor) -> None:
        """Advance without computing, by appending a copy of each of these rows of keys and values. The last is -1."""


@dataclass(frozen=True)
class QuantizedDecoder:
    """A converted decoder that is ready to be lowered.

    Attributes:
        module: the converted graph, on the CPU. It takes whole windows.
        size: the bytes of its constants.
        original: the float graph that it was converted from, with the weights as the steps have left them.
        example: a window on which to verify the program.
        compile: compiles and verifies as `opquant.lower` does for this target, and takes the same arguments but for
            `target`. It issues no warning, since `opquant.llm` does that once it has judged the program.
    """

    module: GraphModule
    size: int
    original: GraphModule
    example: Window
    compile: Callable[..., Any]


class Runner(NamedTuple):
    """How a stock runner drives a program: the words of its `command`, and `notes` on what an app must know.

    The words may hold "{file}" and "{tokenizer}" for those paths. There are none if no runner can drive the program.
    """

    command: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


class LoweredDecoder(NamedTuple):
    """What `QuantizedDecoder.compile` returned, the function that starts a session of it, and its runner."""

    program: Any
    sessions: Sessions
    runner: Runner = Runner()


class SavedDecoder(NamedTuple):
    """A language model that was read from its file."""

    sessions: Sessions
    interface: Interface


@dataclass(frozen=True)
class LanguageBackend(abc.ABC):
    """The part of `opquant.llm` that depends on the backend. A `Target` names a subclass as its `language`.

    `opquant.llm.quantize` makes an instance for each model. The model is quantized on whole windows of text, and its
    converted graph is then given the backend's own form of a cache.

    Attributes:
        SCHEME: the default scheme. `None` stands for the target's first.
        CACHE_BITS: the widths that the cache may have, with the default first.
        SPARE_BITS: the default `spare_bits` under a scheme with weights of fewer than 8 bits.
        TIED_BITS: the widths at which the program stores a tied table and head once. With 8 among them, those two
            get 8 bits by default, and the other layers `TIED_SPARE_BITS`.
        EXTRA_SCHEMES: schemes that the target lacks and `overrides` names.
        EXTRA_STEPS: the names of steps to try beside the target's own.
        OPTIONS: the names of further arguments that `opquant.llm.quantize` takes for this backend.
        TAKES_IMAGES: whether a prompt may hold images.
        PADS_SOURCES: whether an encoder takes one length only, so that shorter sources are padded.
    """

    SCHEME: ClassVar[str | None] = None
    CACHE_BITS: ClassVar[tuple[int, ...]] = (32,)
    # A small model's few sensitive layers gain far more from these bytes than its embedding table does.
    SPARE_BITS: ClassVar[float] = 1.0
    TIED_BITS: ClassVar[tuple[int, ...]] = ()
    TIED_SPARE_BITS: ClassVar[float] = 0.375  # the head would have taken most of the others
    EXTRA_SCHEMES: ClassVar[tuple[Scheme, ...]] = ()
    EXTRA_STEPS: ClassVar[tuple[str, ...]] = ()
    OPTIONS: ClassVar[tuple[str, ...]] = ()
    TAKES_IMAGES: ClassVar[bool] = False
    PADS_SOURCES: ClassVar[bool] = True

    shape: Shape
    cache_bits: int

    @classmethod
    def table_scheme(cls, scheme: Scheme) -> str:
        """Return the scheme of the embedding tables in a model of `scheme`, or raise if no model can have `scheme`."""
        return scheme.name

    @classmethod  # noqa: B027  (by default, there is nothing to check)
    def check_options(cls, config: Any, options: Mapping[str, Any]) -> None:
        """Raise if a model of transformers' `config` cannot have the user's `OPTIONS`. No weight is loaded yet."""

    def with_options(self, modules: Mapping[str, nn.Module], options: Mapping[str, Any]) -> Self:
        """Return the backend with the user's `OPTIONS`, or raise if they do not suit the float model.

        `modules` are those of the model that the decoder calls, by path.
        """
        return self

    @abc.abstractmethod
    def decoder(self, host: Host, survey: Survey) -> Decoder:
        """Return the module to quantize: the host's model with the mixer that this backend runs."""

    @abc.abstractmethod
    def float_cache(self, decoder: Decoder, source: Source) -> FloatCache:
        """Return an empty cache of the backend's own form, but in float, that runs this backend's `decoder`."""

    @abc.abstractmethod
    def batch(self, window: Window) -> tuple[Any, ...]:
        """Return the decoder's arguments for a window."""

    @abc.abstractmethod
    def dynamic_shapes(self) -> Any:
        """Return the dynamic sizes of the decoder's arguments, as `torch.export.export` takes them."""

    def overrides(self) -> Mapping[Any, str | None]:
        """Return the `overrides` for `opquant.quantize` that the cache needs."""
        return {}

    def rules(self) -> list[OpQuantRule]:
        """Return the `rules` for `opquant.quantize` that the decoder needs."""
        return []

    def rounding_as_cached(self, converted: GraphModule) -> GraphModule:
        """Return a graph for whole windows that also rounds what the cache will, or `converted` if it does already."""
        return converted

    @abc.abstractmethod
    def sessions(self, converted: GraphModule, example: Window) -> Sessions:
        """Return a function that starts a session of the converted graph with its cache, in torch."""

    @abc.abstractmethod
    def lower(self, decoder: QuantizedDecoder, options: dict[str, Any]) -> LoweredDecoder:
        """Compile the decoder with `decoder.compile`. `options` are the user's, and may be changed."""

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> SavedDecoder | None:
        """Return the language model in a saved file, or `None` if this backend cannot load such a file."""
        return None
