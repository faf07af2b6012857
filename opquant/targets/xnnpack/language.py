"""A language model for XNNPACK: one method of dynamic length, as ExecuTorch's `TextLLMRunner` calls it."""

import functools
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.fx import GraphModule, Node

from opquant.backend import (
    Trait,
    add_constant,
    arguments,
    copy_of,
    has,
    is_dequantize,
    is_quantize,
    readers,
    set_argument,
    tidy,
    value,
)
from opquant.language import (
    Attend,
    Decoder,
    Equalizer,
    FloatCache,
    LanguageBackend,
    Layer,
    QuantizedDecoder,
    SavedDecoder,
    Session,
    Sessions,
    Shape,
    Window,
    attention,
    for_many_steps,
    unguarded,
    visible,
)
from opquant.runtimes import FORWARD, LoadedFile
from opquant.targets.xnnpack import kernels

aten = torch.ops.aten

_LONGEST_CALL = 512  # tokens of a prompt that torch takes at once, since it holds all their scores in memory
_VERIFIED = 16  # tokens in the example on which a program is verified
_SIZES = ("get_max_seq_len", "get_max_context_len", "get_vocab_size")
_NEEDED = {FORWARD, *_SIZES, "enable_dynamic_shape"}  # the methods by which a saved file is recognized


class _Decoder(Decoder):
    def __init__(self, model: Any, windows: Sequence[int | None], equalizers: Sequence[Equalizer]) -> None:
        super().__init__(model)
        self.windows, self.cache_equalizers = windows, nn.ModuleList(equalizers).eval()

    def forward(self, tokens: Tensor, input_pos: Tensor) -> Tensor:
        def attend(index: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            return attention(query, key, value, scale, self.windows[index])

        return self.logits(tokens, input_pos, attend)

    def logits(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        def equalized(index: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            equalizer = self.cache_equalizers[index]
            return equalizer(query, key, value, scale, lambda q, k, v: attend(index, q, k, v, 1.0)).to(query.dtype)

        return super().logits(tokens, positions, equalized if self.cache_equalizers else attend)


class _FloatCache:
    """The program's cache around the float decoder: a row for each position, which the fused attention reads."""

    def __init__(self, shape: Shape, decoder: _Decoder) -> None:
        self._decoder, self._context, self._position = decoder, shape.context, 0
        self._rows = torch.zeros(len(shape.windows), 2, 1, shape.context, shape.heads, shape.width)

    def feed(self, ids: Tensor) -> Tensor:
        start, device = self._position, self._decoder.device
        positions = _positions(ids, torch.tensor([start]))
        self._position += ids.shape[1]

        def attend(index: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            (keys, values), window = self._rows[index], self._decoder.windows[index]
            keys[:, start : self._position] = key.transpose(1, 2)
            values[:, start : self._position] = value.transpose(1, 2)
            mask = _mask(positions, self._context, window) if window else None
            result = kernels.cached_attention([query.transpose(1, 2).cpu()], [keys], [values], start, mask, scale)
            return result.transpose(1, 2).to(device)

        return self._decoder.logits(ids.to(device), positions.to(device), attend)[:, -1:]

    def repeat(self, rows: Tensor) -> None:
        start, self._position = self._position, self._position + len(rows)
        for layer in self._rows:
            layer[:, :, start : self._position] = layer[:, :, start + rows]


@dataclass(frozen=True)
class XnnpackLanguage(LanguageBackend):
    """The language-model part for XNNPACK. The program keeps the cache in its buffers, in float or at 8 bits."""

    SCHEME, CACHE_BITS = "8a4w_dynamic", (32, 8)

    def decoder(self, model: Any, layers: Sequence[Layer]) -> Decoder:
        equalizers = [Equalizer(layer, rounds_queries=True) for layer in layers] if self.cache_bits == 8 else []
        return _Decoder(model, self._windows, equalizers)

    def float_cache(self, decoder: Decoder) -> FloatCache:
        assert isinstance(decoder, _Decoder)
        return _FloatCache(self.shape, decoder)

    def batch(self, window: Window) -> tuple[Any, ...]:
        return tuple(window)

    def dynamic_shapes(self) -> Any:
        return {1: Dim.AUTO}, {1: Dim.AUTO}

    def overrides(self) -> Mapping[Any, str | None]:
        # The cache rounds what an equalizer gives it, so a static scheme must not round that a second time.
        return {Equalizer: None} if self.cache_bits == 8 else {}

    def rounding_as_cached(self, converted: GraphModule) -> GraphModule:
        if self.cache_bits != 8:
            return converted
        module = copy_of(converted)
        for node in [node for node in module.graph.nodes if has(node, Trait.ATTENTION)]:
            with module.graph.inserting_before(node):
                for name in ("query", "key", "value"):
                    set_argument(node, name, module.graph.call_function(_rounded, (arguments(node)[name],)))
        module.recompile()
        return module

    def sessions(self, converted: GraphModule) -> Sessions:
        return functools.partial(_session, for_many_steps(self._cached(converted)), _LONGEST_CALL)

    def lower(self, decoder: QuantizedDecoder, options: dict[str, Any]) -> tuple[Any, Sessions]:
        shape = self.shape
        metadata = {
            # The runner takes anything less than the context for a ring cache, and runs past the end of this one.
            "get_max_seq_len": shape.context,
            "get_max_context_len": shape.context,
            "get_vocab_size": shape.vocabulary,
            "get_n_layers": len(shape.windows),
            **({} if shape.start_id is None else {"get_bos_id": shape.start_id}),
            **({"get_eos_ids": list(shape.end_ids)} if shape.end_ids else {}),
            **dict.fromkeys(("use_kv_cache", "use_sdpa_with_kv_cache", "enable_dynamic_shape"), True),
        }
        program = decoder.compile(
            self._cached(decoder.module),
            (decoder.tokens[:, : min(_VERIFIED, shape.context // 2)], torch.tensor([0])),
            dynamic_shapes=({1: Dim("length", min=1, max=shape.context)}, None),
            constant_methods=metadata | (options.pop("constant_methods", None) or {}),
            **options,
        )
        return program, functools.partial(_session, program.run, _LONGEST_CALL)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> SavedDecoder | None:
        file = LoadedFile.read(path)
        if not file.names >= _NEEDED:
            return None
        kernels.llm_ops()

        def run(tokens: Tensor, position: Tensor) -> Tensor:
            return file.run(FORWARD, tokens, position)[0].view(1, 1, -1)

        longest, context, vocabulary = (file.run(name)[0] for name in _SIZES)
        end_ids = tuple(file.run("get_eos_ids")) if "get_eos_ids" in file.names else ()
        return SavedDecoder(functools.partial(_session, run, longest), context, vocabulary, end_ids)

    @property
    def _windows(self) -> list[int | None]:
        """Each layer's sliding window, or `None` if the layer sees the whole context."""
        return [window if window and window < self.shape.context else None for window in self.shape.windows]

    def _cached(self, converted: GraphModule) -> GraphModule:
        """Return a copy of the graph with a cache in its buffers.

        The copy takes the position of its first token, and returns only the logits of its last.
        """
        module = unguarded(converted)
        graph, context = module.graph, self.shape.context
        tokens, first = graph.find_nodes(op="placeholder")
        users = list(first.users)
        with graph.inserting_before(first.next):
            start = graph.call_function(_start, (tokens, first, context))
            positions = graph.call_function(_positions, (tokens, first))
            positions.meta["val"] = value(first)
            masks = {size: graph.call_function(_mask, (positions, context, size)) for size in {*self._windows} if size}
        for user in users:
            user.replace_input_with(first, positions)
        layers = [node for node in graph.nodes if has(node, Trait.ATTENTION)]
        for node, window in zip(layers, self._windows, strict=True):
            with graph.inserting_before(node):
                _fuse(module, node, start, masks[window] if window else None, self.shape, self.cache_bits)
        _last_row_only(module, self.shape.vocabulary)
        tidy(module)
        return module


def _session(run: Callable[[Tensor, Tensor], Tensor], longest: int) -> Session:
    """Start a session at position 0. The cache needs no clearing, as a step reads only rows that this session wrote."""
    position = 0

    def feed(ids: Tensor) -> Tensor:
        nonlocal position
        for piece in ids.split(longest, 1):
            logits = run(piece, torch.tensor([position]))
            position += piece.shape[1]
        return logits

    return feed


def _fuse(module: GraphModule, node: Node, start: Node, mask: Node | None, shape: Shape, bits: int) -> None:
    """Replace an attention by ExecuTorch's ops. Their tensors have the tokens before the heads."""
    call, named = module.graph.call_function, arguments(node)
    kinds = (
        [(torch.int8, shape.width), (torch.int8, 1), (torch.float32, 1)]
        if bits == 8
        else [(torch.float32, shape.width)]
    )

    def stored(rows: Node) -> list[Node]:
        if bits != 8:
            return [rows]
        parts = call(kernels.per_token, (rows,))
        return [call(operator.getitem, (parts, index)) for index in range(len(kinds))]

    def cached(rows: Node, dtype: torch.dtype, width: int) -> Node:
        cache = add_constant(module, "cache", torch.zeros(1, shape.context, shape.heads, width, dtype=dtype))
        call(kernels.llm_ops().update_cache.default, (rows, cache, start))
        return cache

    query, *new = (stored(_swapped(named[name])) for name in ("query", "key", "value"))
    caches = ([cached(part, *kind) for part, kind in zip(parts, kinds, strict=True)] for parts in new)
    fused = call(kernels.cached_attention, (query, *caches, start, mask, named["scale"]))
    for reader in list(filter(_is_swap, node.users)):
        reader.replace_all_uses_with(fused)
    node.replace_all_uses_with(_swapped(fused))


def _rounded(rows: Tensor) -> Tensor:
    codes, zero_points, scales = kernels.per_token(rows)
    return (codes.float() - zero_points) * scales


def _is_swap(node: Node) -> bool:
    return node.target is aten.transpose.int and node.args[1:] == (1, 2)


def _swapped(node: Node) -> Node:
    source = node.all_input_nodes[0] if _is_swap(node) else node.graph.call_function(aten.transpose.int, (node, 1, 2))
    return node.graph.call_function(aten.contiguous.default, (source,))


def _last_row_only(module: GraphModule, vocabulary: int) -> None:
    """Make the head compute only the last token's logits. It is the largest layer, and only that row is sampled."""
    layers = (node for node in reversed(module.graph.nodes) if has(node, Trait.LINEAR))
    rows = next(node for node in layers if value(node).shape[-1] == vocabulary).all_input_nodes[0]
    while is_quantize(rows) or is_dequantize(rows):
        rows = rows.all_input_nodes[0]
    later = readers(rows)
    with module.graph.inserting_before(rows.next):
        last = module.graph.call_function(aten.slice.Tensor, (rows, 1, -1))
    for reader in later:
        reader.replace_input_with(rows, last)


# The graph calls the following functions directly, and export traces them.


def _start(tokens: Tensor, first: Tensor, context: int) -> Any:
    start: Any = first[0].item()
    torch._check(start >= 0)
    torch._check(start < context)
    torch._check(start + tokens.shape[1] <= context)
    return start


def _positions(tokens: Tensor, first: Tensor) -> Tensor:
    return (torch.arange(tokens.shape[1]) + first)[None]


def _mask(positions: Tensor, context: int, window: int) -> Tensor:
    return torch.where(visible(positions[0], torch.arange(context), window), 0.0, -torch.inf)
