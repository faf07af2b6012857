"""A cache in plain torch ops, which any lowering can compile.

The app holds the cache. It passes the past keys and values of each layer, with masks that hide the unused rows, and
gets the new ones back. So the program has fixed sizes and no state.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.fx import GraphModule, Node

from opquant.core import graph as fx
from opquant.core.calling import give_signature
from opquant.core.errors import QuantizationError
from opquant.core.provenance import inherit
from opquant.core.qdq import is_quantize, read_encoding, round_trip
from opquant.core.torch_private import Signature, pytree
from opquant.language.backend import FloatCache, LanguageBackend, QuantizedDecoder, Session, Sessions
from opquant.language.decoder import Decoder, Layer, Shape, Window, visible
from opquant.language.equalizer import Equalizer
from opquant.language.graphs import for_many_steps, unguarded

aten = torch.ops.aten

# Takes what `HostCache.inputs` returns, and returns the logits and each layer's new keys and values.
Step = Callable[..., tuple[Tensor, list[Tensor], list[Tensor]]]

_PREFILL_LENGTH = 32  # tokens; a prompt is padded to a multiple of this, so more would waste work on short ones
_HIDDEN = -1e4  # calibration takes this for a mask, and saturates it just below the real scores
_UNUSED_PAST = 2  # masked past rows in calibration; export keeps no smaller size open


class CacheJoin(nn.Module):
    """The concatenation of a layer's past and new keys or values. Its scheme in `overrides` is that of the cache."""

    def forward(self, past: Tensor, new: Tensor, axis: int) -> Tensor:
        return torch.cat([past, new], axis)


class CacheProduct(nn.Module):
    """The product of the queries with the keys, or of the attention weights with the values.

    The query heads that share a cached head form the rows of one matrix, so the cache is not repeated.
    """

    def forward(self, rows: Tensor, cache: Tensor) -> Tensor:
        grouped = rows.reshape(1, cache.shape[1], -1, rows.shape[3])
        return (grouped @ cache).reshape(1, rows.shape[1], rows.shape[2], -1)


class _Attention(nn.Module):
    """Attends to the past keys and values that the app passes, and to the new ones after them."""

    def __init__(self, layer: Layer, equalizes: bool) -> None:
        super().__init__()
        self.joined, self.product = CacheJoin(), CacheProduct()
        self.equalizer = Equalizer(layer, rounds_queries=False) if equalizes else None

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, mask: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            scores = self.product(query, self.joined(keys, key.transpose(2, 3), 3))
            return self.product((scores + mask).softmax(-1), self.joined(values, value, 2))

        if self.equalizer is None:
            return attend(query * scale, key, value).to(keys.dtype)
        return self.equalizer(query, key, value, scale, attend).to(keys.dtype)


class _Decoder(Decoder):
    """A decoder that takes the masks and each layer's past keys and values as arguments."""

    def __init__(self, model: Any, layers: Sequence[Layer], equalizes: bool) -> None:
        super().__init__(model)
        self.cached_attention = nn.ModuleList(_Attention(layer, equalizes) for layer in layers).eval()
        self._slides = [layer.window is not None for layer in layers]

    def forward(
        self, tokens: Tensor, masks: list[Tensor], input_pos: Tensor, keys: list[Tensor], values: list[Tensor]
    ) -> Tensor:
        def attend(index: int, *parts: Any) -> Tensor:
            return self.cached_attention[index](*parts, masks[self._slides[index]], keys[index], values[index])

        return self.logits(tokens, input_pos, attend)


@dataclass(frozen=True)
class ExplicitCache(LanguageBackend):
    """A language-model part for any target, with the cache among the program's inputs and outputs.

    The program has one method, which takes one token, and the cache is in float. A subclass may give the cache fewer
    bits through `CACHE_BITS` and `overrides`, or compile more methods in `lower`.
    """

    @property
    def prefill_length(self) -> int:
        """The number of a prompt's tokens that one call of the graph takes, by default."""
        return min(_PREFILL_LENGTH, self.shape.context // 2)

    def decoder(self, model: Any, layers: Sequence[Layer]) -> Decoder:
        return _Decoder(model, layers, equalizes=self.cache_bits <= 8)

    def float_cache(self, decoder: Decoder) -> FloatCache:
        return _FloatCache(self.shape, decoder, self.prefill_length)

    def batch(self, window: Window) -> tuple[Any, ...]:
        tokens, masks, _, keys, values = HostCache(self.shape).inputs(window.tokens, _UNUSED_PAST)
        return tokens, masks, window.positions.int(), keys, values

    def dynamic_shapes(self) -> Any:
        length, layers = {1: Dim.AUTO}, len(self.shape.windows)
        masks = [{2: Dim.AUTO, 3: Dim.AUTO}] * len(_mask_windows(self.shape))
        return length, masks, length, [{3: Dim.AUTO}] * layers, [{2: Dim.AUTO}] * layers

    def overrides(self) -> Mapping[Any, str | None]:
        return {CacheJoin: None} if self.cache_bits == 32 else {}

    def sessions(self, converted: GraphModule) -> Sessions:
        graph = for_many_steps(self.with_new_rows(converted))
        return lambda: HostCache(self.shape).session(graph, graph, self.prefill_length)

    def lower(self, decoder: QuantizedDecoder, options: dict[str, Any]) -> tuple[Any, Sessions]:
        graph = self.with_new_rows(decoder.module)
        _, step = self.examples(graph, decoder.tokens, self.prefill_length)
        program = decoder.compile(graph, step, **options)
        return program, lambda: HostCache(self.shape).session(program.run, program.run, 1)

    def with_new_rows(self, converted: GraphModule) -> GraphModule:
        """Return a copy of the graph that returns the logits, the new keys and the new values.

        The new rows have the encodings in which the graph takes the past ones.
        """
        module = unguarded(converted)
        graph, signature, layers = module.graph, Signature.of(module), len(self.shape.windows)
        pasts, (logits,) = list(graph.find_nodes(op="placeholder"))[-2 * layers :], graph.output_node().all_input_nodes
        new = [_new_rows(module, past, 3 if index < layers else 2) for index, past in enumerate(pasts)]
        graph.output_node().args = ((logits, *new),)
        nesting = pytree.tree_structure((logits, new[:layers], new[layers:]))
        give_signature(graph, signature.names, signature.info.in_spec, nesting, None, False)
        module.recompile()
        return module

    @torch.no_grad()
    def examples(self, graph: GraphModule, tokens: Tensor, length: int) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Return the inputs of a prefill of `length` tokens and of the next step, for a graph from `with_new_rows`."""
        cache, context = HostCache(self.shape), self.shape.context
        tokens = tokens[:, torch.arange(length + 1) % tokens.shape[1]]
        prefill = cache.inputs(tokens[:, :length], context - length)
        cache.step(graph, tokens[:, :length], length)
        return prefill, cache.inputs(tokens[:, length:], context - 1)


class HostCache:
    """The cache as the app holds it. Past rows come first in a method's inputs, and the new tokens' rows last."""

    def __init__(self, shape: Shape) -> None:
        self._shape, self._position = shape, 0
        self._keys = [torch.zeros(1, shape.heads, shape.width, 0)] * len(shape.windows)
        self._values = [torch.zeros(1, shape.heads, 0, shape.width)] * len(shape.windows)

    def inputs(self, ids: Tensor, rows: int) -> tuple[Any, ...]:
        """Return the inputs of a method that takes `rows` past rows, for the new tokens `ids`."""
        positions, past, spare = torch.arange(ids.shape[1]) + self._position, torch.arange(rows), rows - self._position
        columns = torch.cat([past.where(past < self._position, self._shape.context + rows), positions])
        windows = _mask_windows(self._shape)
        masks = [torch.where(visible(positions, columns, window), 0.0, _HIDDEN)[None, None] for window in windows]
        keys = [nn.functional.pad(cached, (0, spare)) for cached in self._keys]
        values = [nn.functional.pad(cached, (0, 0, 0, spare)) for cached in self._values]
        return ids.int(), masks, positions.int()[None], keys, values

    def step(self, run: Step, ids: Tensor, length: int) -> Tensor:
        """Call a method of that `length` with `ids` padded to it, cache the new rows, and return the last logits."""
        # The last token is repeated. A pad token's embedding may be zero, of which a quantized norm can make NaN.
        count = ids.shape[1]
        padded = ids[:, torch.arange(length).clamp_max(count - 1)]
        logits, keys, values = run(*self.inputs(padded, self._shape.context - length))
        self._keys = [torch.cat([old, new[..., :count]], 3) for old, new in zip(self._keys, keys, strict=True)]
        self._values = [torch.cat([old, new[:, :, :count]], 2) for old, new in zip(self._values, values, strict=True)]
        self._position += count
        return logits[:, count - 1 : count]

    def session(self, prefill: Step, decode: Step, length: int) -> Session:
        """Return a session that calls `prefill` on `length` tokens at a time, and `decode` on a single token."""

        def feed(ids: Tensor) -> Tensor:
            while ids.shape[1]:
                fits = ids.shape[1] > 1 and self._position + length <= self._shape.context
                run, taken = (prefill, length) if fits else (decode, 1)
                logits, ids = self.step(run, ids[:, :taken], taken), ids[:, taken:]
            return logits

        return feed


class _FloatCache(HostCache):
    """The app's cache around the float decoder, which serves as both methods."""

    def __init__(self, shape: Shape, decoder: Decoder, prefill_length: int) -> None:
        super().__init__(shape)
        self._decoder, self._prefill_length = decoder, prefill_length

    def feed(self, ids: Tensor) -> Tensor:
        return self.session(self._run, self._run, self._prefill_length)(ids)

    def repeat(self, rows: Tensor) -> None:
        self._keys = [torch.cat([keys, keys[..., rows]], 3) for keys in self._keys]
        self._values = [torch.cat([values, values[:, :, rows]], 2) for values in self._values]
        self._position += len(rows)

    def _run(self, *inputs: Any) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """Return the logits and the new keys and values, which are the rows that each layer joins to its past."""
        new: list[Tensor] = []
        with contextlib.ExitStack() as hooks:
            for module in self._decoder.modules():
                if isinstance(module, CacheJoin):
                    hooks.enter_context(module.register_forward_pre_hook(lambda _, args: new.append(args[1].cpu())))
            logits = self._decoder(*pytree.tree_map(lambda tensor: tensor.to(self._decoder.device), inputs))
        return logits, new[0::2], new[1::2]


def _mask_windows(shape: Shape) -> list[int | None]:
    """Return the window of each mask that the decoder takes: one for full attention, and one more if layers slide."""
    return [None, shape.window] if shape.window else [None]


def _behind_rounding(node: Node) -> Node:
    """Return the dequantize node that follows the quantization of `node`, or `node` itself if it stays in float."""
    reader = fx.readers(node)[0]
    return fx.readers(reader)[0] if is_quantize(reader) else node


def _new_rows(module: GraphModule, past: Node, axis: int) -> Node:
    """Add nodes that cut the new rows from the concatenation of `past` with them, and return the last node."""
    graph, given = module.graph, _behind_rounding(past)
    (joining,) = fx.readers(given)
    is_float = given is past
    whole = joining if is_float else _behind_rounding(joining)
    has_one_format = is_float or (whole is not joining and read_encoding(given) == read_encoding(whole))
    if joining.target is not aten.cat.default or not has_one_format:
        raise QuantizationError("overrides= gives the cache another format than cache_bits= does. Leave the cache out.")
    with graph.inserting_before(whole.next):
        start = graph.call_function(aten.sym_size.int, (past, axis))
        rows = graph.call_function(aten.slice.Tensor, (whole if is_float else graph.node_copy(whole), axis, start))
        if is_float:
            inherit(rows, joining)  # which keeps it off the chip, as the concatenation is
            return rows
        return round_trip(module, rows, read_encoding(whole))
