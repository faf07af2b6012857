"""What a language model needs from a backend."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor
from torch.fx import GraphModule, map_arg

from opquant.api import Result
from opquant.core import graph as fx
from opquant.core.constants import copy_of
from opquant.core.qdq import DEQUANTIZE, QUANTIZE, holds_constant, is_dequantize
from opquant.core.schemes import Scheme
from opquant.llm._decoder import Decoder, Layer, Shape
from opquant.llm._texts import Window
from opquant.targets import Target

# Generates one text: it takes the next ids as (1, n), and returns the last one's logits as (1, 1, vocabulary).
Session = Callable[[Tensor], Tensor]


class FloatCache(Protocol):
    """A float model with its cache, as the check of a decoder runs it."""

    def feed(self, ids: Tensor) -> Tensor:
        """Take the next ids as (1, n), and return the last one's logits as (1, 1, vocabulary)."""

    def repeat(self, rows: Tensor) -> None:
        """Advance without computing, by appending a copy of each of these cached rows. The last one is -1."""


@dataclass(frozen=True)
class Backend(abc.ABC):
    """The part of quantizing a language model that depends on the backend.

    A model is quantized on whole windows. Its converted graph is then given the backend's own form of a cache.
    """

    SCHEME: ClassVar[str]
    CACHE_BITS: ClassVar[tuple[int, ...]]  # the default is first
    # Bits per weight. A small model's few sensitive layers gain far more from these bytes than its table does.
    SPARE_BITS: ClassVar[float] = 1.0

    target: Target
    shape: Shape
    cache_bits: int

    @staticmethod
    @abc.abstractmethod
    def table_scheme(scheme: Scheme) -> str:
        """Return the scheme of the embedding tables in a model of `scheme`.

        Raise if the backend's runner cannot use `scheme`.
        """

    @abc.abstractmethod
    def decoder(self, model: Any, layers: Sequence[Layer]) -> Decoder: ...

    @abc.abstractmethod
    def float_cache(self, decoder: Decoder) -> FloatCache:
        """Return an empty cache of the backend's own form, but in float, that runs this backend's `decoder`."""

    @abc.abstractmethod
    def batch(self, window: Window) -> tuple[Any, ...]:
        """Return the decoder's arguments for a window."""

    @abc.abstractmethod
    def settings(self, batch: tuple[Any, ...]) -> dict[str, Any]:
        """Return the `target`, `dynamic_shapes` and `overrides` for `opquant.quantize`."""

    def rounding_as_cached(self, converted: GraphModule) -> GraphModule:
        """Return a graph for whole windows that also rounds what the cache will, or `converted` if it does already."""
        return converted

    @abc.abstractmethod
    def sessions(self, converted: GraphModule) -> Callable[[], Session]:
        """Return a function that starts a session of the converted graph with its cache, in torch."""

    @abc.abstractmethod
    def lower(self, result: Result, tokens: Tensor, options: dict[str, Any]) -> tuple[Any, Callable[[], Session]]:
        """Return the program, verified on some real `tokens`, and a function that starts a session of it.

        No warning is issued yet.
        """


def unguarded(converted: GraphModule) -> GraphModule:
    """Return a copy of the graph without the guards that hold its inputs to the exported sizes."""
    graph = copy_of(converted)
    for guard in list(filter(fx.is_guard, graph.graph.nodes)):
        graph.graph.erase_node(guard)
    return graph


def for_many_steps(converted: GraphModule) -> GraphModule:
    """Return a faster copy of the graph, which dequantizes its constants once and rounds each activation in one call.

    Those two take most of the time of a decoding step.
    """
    graph = copy_of(converted)
    for node in [node for node in graph.graph.nodes if is_dequantize(node) and holds_constant(node)]:
        op: Any = node.target
        values = op(*map_arg(node.args, fx.stored), **node.kwargs)
        with graph.graph.inserting_before(node):
            fx.replace(node, fx.add_constant(graph, node.name, values, as_it_is=True))
    for node in graph.graph.find_nodes(op="call_function", target=DEQUANTIZE):
        if (codes := node.all_input_nodes[0]).target is QUANTIZE and codes.args[1:] == node.args[1:]:
            node.target, node.args, node.kwargs = _rounded, codes.args[:-1], {}
    for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.sym_size.int):
        node.op, node.target = "call_method", "size"  # which torch.vmap takes, to run several texts side by side
    fx.tidy(graph)
    return graph


def _rounded(values: Tensor, scale: float, zero_point: int, least: int, most: int) -> Tensor:
    return (values * (1 / scale)).round().clamp(least - zero_point, most - zero_point) * scale
