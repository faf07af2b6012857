"""A language model for HTP: a prefill and a decode method, as ExecuTorch's Qualcomm runner calls them.

Both are one converted graph at two lengths, so they have the same weights and encodings. The app holds the cache. It
passes the past keys and values of each layer, with masks that hide the unused rows, and gets the new ones back.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.fx import GraphModule, Node

from opquant.api import Result
from opquant.api.lowering import EXAMPLE, compiled
from opquant.core import graph as fx
from opquant.core.calling import give_signature
from opquant.core.errors import QuantizationError, require_number
from opquant.core.formats import Encoding
from opquant.core.inputs import Inputs
from opquant.core.provenance import keep_off_chip, modules
from opquant.core.qdq import read_encoding, round_trip
from opquant.core.schemes import Scheme
from opquant.core.torch_private import Signature, pytree
from opquant.llm._backend import Backend, FloatCache, Session, for_many_steps, unguarded
from opquant.llm._decoder import Decoder, Layer, Shape, visible
from opquant.llm._equalizer import Equalizer
from opquant.llm._texts import Window
from opquant.planning.selectors import class_name

aten = torch.ops.aten

Step = Callable[..., tuple[Tensor, list[Tensor], list[Tensor]]]

PREFILL, DECODE = "prefill_forward", "kv_forward"
_PREFILL_LENGTH = 32  # as in Qualcomm's scripts
_SHARD_BYTES = 10**9  # one context must stay under 2 GB, with its scratch memory
_HIDDEN = -1e4  # calibration takes this for a mask, and saturates it just below the real scores
_UNUSED_PAST = 2  # masked past rows in calibration; export keeps no smaller size open
_NARROW_PRODUCT = Scheme("16a8w_cache8", 16, 8, other_bits=8)


class _Joined(nn.Module):
    def forward(self, past: Tensor, new: Tensor, axis: int) -> Tensor:
        return torch.cat([past, new], axis)


class _Product(nn.Module):
    """A product with the cache. The queries that share a cached head form its rows, so the cache is not repeated."""

    def forward(self, rows: Tensor, cache: Tensor) -> Tensor:
        grouped = rows.reshape(1, cache.shape[1], -1, rows.shape[3])
        return (grouped @ cache).reshape(1, rows.shape[1], rows.shape[2], -1)


class _Attention(nn.Module):
    """Attends to the past keys and values that the app passes, and to the new ones behind them."""

    def __init__(self, layer: Layer, equalizes: bool) -> None:
        super().__init__()
        self.joined, self.product = _Joined(), _Product()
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
class Htp(Backend):
    SCHEME, CACHE_BITS = "16a4w_block", (8, 16)
    SPARE_BITS = 1.5  # half a bit more than on XNNPACK makes up for the static ranges and the 8-bit cache

    @staticmethod
    def table_scheme(scheme: Scheme) -> str:
        if scheme.activation_bits != 16:
            raise QuantizationError(
                f"On HTP, a language model's masks and logits have 16 bits, and {scheme} does not give them that. "
                "Choose a scheme such as '16a8w' or '16a4w_block'."
            )
        return scheme.name if scheme.weight_bits == 16 else "16a8w"

    def decoder(self, model: Any, layers: Sequence[Layer]) -> Decoder:
        return _Decoder(model, layers, self.cache_bits == 8)

    def float_cache(self, decoder: Decoder) -> FloatCache:
        return _FloatCache(self.shape, decoder, self._prefill_length)

    def batch(self, window: Window) -> tuple[Any, ...]:
        tokens, masks, _, keys, values = _Cache(self.shape).inputs(window.tokens, _UNUSED_PAST)
        return tokens, masks, window.positions.int(), keys, values

    def settings(self, batch: tuple[Any, ...]) -> dict[str, Any]:
        _, masks, _, keys, values = batch
        length, square = {1: Dim.AUTO}, {2: Dim.AUTO, 3: Dim.AUTO}
        shapes = (length, [square] * len(masks), length, [{3: Dim.AUTO}] * len(keys), [{2: Dim.AUTO}] * len(values))
        cache = {_Joined: "8a8w", _Product: _NARROW_PRODUCT.name} if self.cache_bits == 8 else {}
        target = replace(self.target, schemes=(*self.target.schemes, _NARROW_PRODUCT))
        return {"target": target, "dynamic_shapes": shapes, "overrides": cache}

    def sessions(self, converted: GraphModule) -> Callable[[], Session]:
        graph = for_many_steps(self._cached(converted, 1))
        return lambda: _Cache(self.shape).session(graph, graph, self._prefill_length)

    def lower(self, result: Result, tokens: Tensor, options: dict[str, Any]) -> tuple[Any, Callable[[], Session]]:
        shape, layers = self.shape, len(self.shape.windows)
        length = options.pop("prefill_length", self._prefill_length)
        shards = options.pop("shards", min(math.ceil(result.report.quantized_bytes / _SHARD_BYTES), layers))
        require_number("prefill_length", length, 2, shape.context // 2, whole=True)
        require_number("shards", shards, 1, layers, whole=True)
        graph, cache = self._cached(result.module, shards), _Cache(shape)
        tokens = tokens[:, torch.arange(length + 1) % tokens.shape[1]]
        prefill = cache.inputs(tokens[:, :length], shape.context - length)
        with torch.no_grad():
            cache.step(graph, tokens[:, :length], length)
        methods = {DECODE: (graph, cache.inputs(tokens[:, length:], shape.context - 1)), PREFILL: (graph, prefill)}
        metadata = self._metadata(graph) | (options.pop("constant_methods", None) or {})
        options = {"integer_io": True, "shared_buffer": True, "use_multi_contexts": shards > 1, **options}
        program, _ = compiled(methods, None, self.target, EXAMPLE, constant_methods=metadata, **options)
        steps = [functools.partial(_simulated, program.methods[name]) for name in (PREFILL, DECODE)]
        return program, lambda: _Cache(shape).session(steps[0], steps[1], length)

    @property
    def _prefill_length(self) -> int:
        return min(_PREFILL_LENGTH, self.shape.context // 2)

    def _cached(self, converted: GraphModule, shards: int) -> GraphModule:
        """Return a copy of the graph, cut into `shards`, that also returns the new keys and values.

        They have the encodings in which the graph takes the past ones.
        """
        module = unguarded(converted)
        graph, signature, layers = module.graph, Signature.of(module), len(self.shape.windows)
        pasts, (logits,) = list(graph.find_nodes(op="placeholder"))[-2 * layers :], graph.output_node().all_input_nodes
        new = [_new_rows(module, past, 3 if index < layers else 2) for index, past in enumerate(pasts)]
        graph.output_node().args = ((logits, *new),)
        nesting = pytree.tree_structure((logits, new[:layers], new[layers:]))
        give_signature(graph, signature.names, signature.info.in_spec, nesting, None, False)
        products = [node for node in graph.nodes if node.target is aten.matmul.default and _is_in(node, _Product)]
        for shard in range(1, shards):
            _cut_behind(module, products[2 * (shard * layers // shards) - 1])
        module.recompile()
        return module

    def _metadata(self, graph: GraphModule) -> dict[str, Any]:
        shape, (logits, *caches) = self.shape, map(read_encoding, graph.graph.output_node().all_input_nodes)
        return {
            "get_ar_len": 1,
            "get_head_dim": shape.width,
            "get_max_batch_size": 1,
            "get_max_seq_len": shape.context,
            "get_max_context_len": shape.context,
            "get_n_kv_heads": shape.heads,
            "get_n_layers": len(shape.windows),
            "get_vocab_size": shape.vocabulary,
            "get_use_kv_cache": True,
            "get_kv_io_bit_width": self.cache_bits,
            "get_logits_scale": float(logits.scale),
            "get_logits_zero_point": int(logits.zero_point),
            **({} if shape.start_id is None else {"get_bos_id": shape.start_id}),
            **({"get_eos_id": shape.end_ids[0]} if shape.end_ids else {}),
            **({"get_sliding_window": shape.window} if shape.window else {}),
            **{f"get_kv_output_{index}_quant_attr": _described(encoding) for index, encoding in enumerate(caches)},
        }


class _Cache:
    """The cache as the app holds it. Past rows come first in a method's inputs, and the new tokens' rows last."""

    def __init__(self, shape: Shape) -> None:
        self._shape, self._position = shape, 0
        self._keys = [torch.zeros(1, shape.heads, shape.width, 0)] * len(shape.windows)
        self._values = [torch.zeros(1, shape.heads, 0, shape.width)] * len(shape.windows)

    def inputs(self, ids: Tensor, rows: int) -> tuple[Any, ...]:
        """Return the inputs of a method that takes `rows` past rows, for the new tokens `ids`."""
        positions, past, spare = torch.arange(ids.shape[1]) + self._position, torch.arange(rows), rows - self._position
        columns = torch.cat([past.where(past < self._position, self._shape.context + rows), positions])
        windows = [None, self._shape.window] if self._shape.window else [None]
        masks = [torch.where(visible(positions, columns, window), 0.0, _HIDDEN)[None, None] for window in windows]
        keys = [nn.functional.pad(cached, (0, spare)) for cached in self._keys]
        values = [nn.functional.pad(cached, (0, 0, 0, spare)) for cached in self._values]
        return ids.int(), masks, positions.int()[None], keys, values

    def step(self, run: Step, ids: Tensor, length: int) -> Tensor:
        """Call a method of that `length` with `ids` padded to it, cache the new rows, and return the last logits."""
        count, padded = ids.shape[1], nn.functional.pad(ids, (0, length - ids.shape[1]))
        logits, keys, values = run(*self.inputs(padded, self._shape.context - length))
        self._keys = [torch.cat([old, new[..., :count]], 3) for old, new in zip(self._keys, keys, strict=True)]
        self._values = [torch.cat([old, new[:, :, :count]], 2) for old, new in zip(self._values, values, strict=True)]
        self._position += count
        return logits[:, count - 1 : count]

    def session(self, prefill: Step, decode: Step, length: int) -> Session:
        def feed(ids: Tensor) -> Tensor:
            while ids.shape[1]:
                fits = ids.shape[1] > 1 and self._position + length <= self._shape.context
                run, taken = (prefill, length) if fits else (decode, 1)
                logits, ids = self.step(run, ids[:, :taken], taken), ids[:, taken:]
            return logits

        return feed


class _FloatCache(_Cache):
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
                if isinstance(module, _Joined):
                    hooks.enter_context(module.register_forward_pre_hook(lambda _, args: new.append(args[1].cpu())))
            logits = self._decoder(*pytree.tree_map(lambda tensor: tensor.to(self._decoder.device), inputs))
        return logits, new[0::2], new[1::2]


def _simulated(method: Any, *inputs: Any) -> Any:
    """Run a method on float inputs. A cache's values lie on their grid, so they round back to the same codes."""
    return method.trial([Inputs(inputs, {})])[0]


def _is_in(node: Node, kind: type) -> bool:
    return any(name == class_name(kind) for _, name in modules(node))


def _dequantized(node: Node) -> Node:
    """Return the dequantize node that follows the quantization of `node`."""
    return fx.readers(fx.readers(node)[0])[0]


def _new_rows(module: GraphModule, past: Node, axis: int) -> Node:
    given = _dequantized(past)
    (joining,) = fx.readers(given)
    if joining.target is not aten.cat.default or read_encoding(given) != read_encoding(whole := _dequantized(joining)):
        raise QuantizationError("overrides= gives the cache another format than cache_bits= does. Leave the cache out.")
    graph = module.graph
    with graph.inserting_before(whole.next):
        start = graph.call_function(aten.sym_size.int, (past, axis))
        rows = graph.call_function(aten.slice.Tensor, (graph.node_copy(whole), axis, start))
        return round_trip(module, rows, read_encoding(whole))


def _cut_behind(module: GraphModule, node: Node) -> None:
    """End the delegate behind `node`, by inserting an op that changes nothing and must run on the CPU."""
    result = _dequantized(node)
    readers = fx.readers(result)
    with module.graph.inserting_before(result.next):
        keep_off_chip(idle := module.graph.call_function(aten.clamp.default, (result, torch.finfo().min)))
        idle.meta["val"] = fx.value(result)
        again = round_trip(module, idle, read_encoding(result))
    for reader in readers:
        reader.replace_input_with(result, again)


def _described(encoding: Encoding) -> list[Any]:
    format = encoding.format
    return [float(encoding.scale), int(encoding.zero_point), format.qmin, format.qmax, str(format.dtype)]
