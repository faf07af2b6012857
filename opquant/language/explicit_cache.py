"""A cache in plain torch ops, which any lowering can compile.

The app holds the cache. It passes the past keys and values of each layer, with masks that hide the unused rows, and
gets the new ones back. The same goes for the states of convs and recurrences. So the program has fixed sizes and no
state of its own.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim
from torch.fx import GraphModule, Node

from opquant.core import graph as fx
from opquant.core.errors import QuantizationError
from opquant.core.inputs import Inputs
from opquant.core.provenance import inherit
from opquant.core.qdq import is_dequantize, is_quantize, read_encoding, round_trip, through_cast
from opquant.language import mixing
from opquant.language.backend import FloatCache, LanguageBackend, LoweredDecoder, QuantizedDecoder, Session, Sessions
from opquant.language.decoder import Decoder, Host, Source, Survey, Window
from opquant.language.explicit_decoder import CacheJoin, ExplicitDecoder, FloatHostCache
from opquant.language.graphs import encoded, for_many_steps, named_inputs, new_input, set_ports, unguarded
from opquant.language.host_cache import HostCache, Step
from opquant.language.unrolling import unroll
from opquant.rewrites.specialize import fix_sizes
from opquant.rules import OpQuantRule, unary
from opquant.runtimes import FORWARD

aten = torch.ops.aten

ENCODER = "encoder"  # the name of that method

_PREFILL_LENGTH = 32  # tokens; a prompt is padded to a multiple of this, so more would waste work on short ones
_UNROLLED_LENGTH = 8  # the same with a recurrence, which takes 14 ops for each token
_UNUSED_PAST = 2  # masked past rows in calibration; export keeps no smaller size open


@dataclass(frozen=True)
class ExplicitCache(LanguageBackend):
    """A language-model part for any target, with the cache among the program's inputs and outputs.

    The program's method takes one token, and the cache is in float. An encoder is a second method. A subclass may give
    the cache fewer bits through `CACHE_BITS` and `overrides`, or compile more methods in `lower`.
    """

    @property
    def prefill_length(self) -> int:
        """The number of a prompt's tokens that one call of the graph takes, by default."""
        return min(_UNROLLED_LENGTH if self.shape.is_recurrent else _PREFILL_LENGTH, self.shape.context // 2)

    def decoder(self, host: Host, survey: Survey) -> Decoder:
        return ExplicitDecoder(host, survey, self.shape, equalizes=self.cache_bits <= 8)

    def float_cache(self, decoder: Decoder, source: Source) -> FloatCache:
        assert isinstance(decoder, ExplicitDecoder)
        return FloatHostCache(decoder, source, self.prefill_length)

    def batch(self, window: Window) -> tuple[Any, ...]:
        tokens, masks, _, *rest = HostCache(self.shape, window.source).inputs(window.tokens, _UNUSED_PAST)
        return tokens, masks, window.positions.int(), *rest

    def dynamic_shapes(self) -> Any:
        encoder, inputs = self.shape.encoder, HostCache(self.shape).inputs(torch.zeros(1, 1), 0)
        _, masks, _, keys, _, states, distances, _ = map(len, inputs)
        return (
            {1: Dim.AUTO},
            [{2: Dim.AUTO, 3: Dim.AUTO}] * masks,
            {1: Dim.AUTO},
            [{3: Dim.AUTO}] * keys,
            [{2: Dim.AUTO}] * keys,
            [None] * states,
            [{0: Dim.AUTO, 1: Dim.AUTO}] * distances,
            [None] * (0 if encoder is None else 1 + encoder.is_padded),
        )

    def overrides(self) -> Mapping[Any, str | None]:
        return {CacheJoin: None} if self.cache_bits == 32 and self.shape.cached else {}

    def rules(self) -> list[OpQuantRule]:
        return [OpQuantRule([mixing.recurrence], "Recurrence", unary)] if self.shape.is_recurrent else []

    def sessions(self, converted: GraphModule, example: Window) -> Sessions:
        prefill, step = (for_many_steps(self.method(converted, example, n)) for n in (self.prefill_length, 1))
        encoder = self.encoder(converted)
        return self.driving(encoder and for_many_steps(encoder), prefill, step, self.prefill_length)

    def lower(self, decoder: QuantizedDecoder, options: dict[str, Any]) -> LoweredDecoder:
        encoder, source = self.encoder(decoder.module), decoder.example.source
        prefill, step = (self.method(decoder.module, decoder.example, n) for n in (self.prefill_length, 1))
        _, inputs = self.examples(encoder, prefill, decoder.example, self.prefill_length)
        if encoder is None:
            program = decoder.compile(step, inputs, **options)
            return LoweredDecoder(program, self.driving(None, program.run, program.run, 1))
        program = decoder.compile({ENCODER: (encoder, source), FORWARD: (step, inputs)}, **options)
        return LoweredDecoder(program, self.driving(program.methods[ENCODER].run, program.run, program.run, 1))

    def driving(
        self,
        encode: Callable[..., Sequence[Tensor]] | None,
        prefill: Step,
        decode: Step,
        length: int,
        windows: Sequence[int | None] | None = None,
    ) -> Sessions:
        """Return the sessions of an app that calls these methods. `windows` is as for `HostCache`."""

        def start(source: Source) -> Session:
            memory = encode(*source) if encode else ()
            return HostCache(self.shape, memory, windows).session(prefill, decode, length)

        return start

    def encoder(self, converted: GraphModule) -> GraphModule | None:
        """Return the graph that turns a source into the memory of `HostCache`, or `None` if there is no encoder."""
        if self.shape.encoder is None:
            return None
        module = unguarded(converted)
        source = named_inputs(module)["source"]
        names = self.shape.encoder.name, "attention_mask"
        memory = encoded(module, source)
        for rounding in (node.all_input_nodes[0] for node in memory if is_dequantize(node)):
            if is_dequantize(
                wider := rounding.all_input_nodes[0]
            ):  # a lowering may only requantize for an op that reads
                with module.graph.inserting_before(rounding):
                    rounding.replace_input_with(wider, through_cast(module, wider))
        set_ports(module, dict(zip(names, source, strict=False)), memory)
        return module

    def method(self, converted: GraphModule, example: Window, length: int) -> GraphModule:
        """Return the graph of a `Step` that takes `length` tokens.

        It returns the new rows and states with the encodings in which it takes the past ones.
        """
        module, shape = unguarded(converted), self.shape
        sizes = HostCache(shape, example.source).inputs(torch.zeros(1, length), shape.context - length)
        fix_sizes(module, Inputs(sizes, {}))
        inputs, (logits,) = named_inputs(module), module.graph.output_node().all_input_nodes
        inputs["memory"] = [_taken_in(module, node) for node in encoded(module, inputs.pop("source"))]
        kinds = dict(zip(inputs["states"], (state.kind for state in shape.states), strict=True))
        scanned = iter(unroll(module, [past for past, kind in kinds.items() if kind == "recurrence"]))
        states = [_new_rows(module, past, 1) if kind == "conv" else next(scanned) for past, kind in kinds.items()]
        keys = [_new_rows(module, past, 3) for past in inputs["keys"]]
        values = [_new_rows(module, past, 2) for past in inputs["values"]]
        set_ports(module, inputs, (logits, keys, values, states))
        return module

    @torch.no_grad()
    def examples(
        self,
        encoder: GraphModule | None,
        prefill: GraphModule,
        example: Window,
        length: int,
        windows: Sequence[int | None] | None = None,
    ) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Return the inputs of a `prefill` of `length` tokens, and of the step after it."""
        cache = HostCache(self.shape, encoder(*example.source) if encoder else (), windows)
        tokens = example.tokens[:, torch.arange(length + 1) % example.tokens.shape[1]]
        first = cache.inputs(tokens[:, :length], self.shape.context - length)
        cache.step(prefill, tokens[:, :length], length)
        return first, cache.inputs(tokens[:, length:], self.shape.context - 1)


def _taken_in(module: GraphModule, node: Node) -> Node:
    """Let a new placeholder stand for `node`, with the same encoding if it has one, and return that placeholder."""
    given = new_input(module, "memory", node)
    with module.graph.inserting_before(node):
        node.replace_all_uses_with(round_trip(module, given, read_encoding(node)) if is_dequantize(node) else given)
    return given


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
        start = fx.value(past).shape[axis]
        rows = graph.call_function(aten.slice.Tensor, (whole if is_float else graph.node_copy(whole), axis, start))
        if is_float:
            inherit(rows, joining)  # which keeps it off the chip, as the concatenation is
            return rows
        return round_trip(module, rows, read_encoding(whole))
