"""A generative model for XNNPACK: methods of dynamic length, as ExecuTorch's runners call them."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim
from torch.fx import GraphModule

from opquant.backend import QuantizationError, copy_of
from opquant.language import (
    ENCODER,
    Decoder,
    Equalizer,
    FloatCache,
    Host,
    ImageMerge,
    LanguageBackend,
    LoweredDecoder,
    QuantizedDecoder,
    SavedDecoder,
    Sessions,
    Source,
    Survey,
    Window,
    for_many_steps,
    inputs_of,
)
from opquant.runtimes import FORWARD
from opquant.targets.xnnpack import kernels
from opquant.targets.xnnpack.language import cache, files
from opquant.targets.xnnpack.language.decoder import FloatBuffers, WindowDecoder
from opquant.targets.xnnpack.language.methods import DECODER, EMBEDDING, VISION, attention_nodes, methods_of

_VERIFIED = 16  # tokens in the example on which a program is verified


@dataclass(frozen=True)
class XnnpackLanguage(LanguageBackend):
    """The language-model part for XNNPACK. The program keeps the cache in its buffers, at 32, 16 or 8 bits."""

    SCHEME, CACHE_BITS, TAKES_IMAGES, PADS_SOURCES = "8a4w_dynamic", (32, 16, 8), True, False
    EXTRA_STEPS = ("split_head",)
    TIED_BITS = (8,)  # XNNPACK and the lookup's kernel pack 4-bit codes in opposite orders

    def decoder(self, host: Host, survey: Survey) -> Decoder:
        crossing = [layer for layer in self.shape.attentions if layer.is_cross]
        if len({(layer.heads, width) for layer in crossing for width in (layer.key_width, layer.value_width)}) > 1:
            raise QuantizationError(
                "On XNNPACK the encoder returns all cross-attentions' keys and values as one tensor, and this model's "
                "differ in shape. Quantize its two parts with opquant.quantize_together."
            )
        return WindowDecoder(host, survey, self.shape, equalizes=self.cache_bits == 8)

    def float_cache(self, decoder: Decoder, source: Source) -> FloatCache:
        assert isinstance(decoder, WindowDecoder)
        return FloatBuffers(decoder, source)

    def batch(self, window: Window) -> tuple[Any, ...]:
        return inputs_of(window, self.shape)

    def dynamic_shapes(self) -> Any:
        length, encoder, images = {1: Dim.AUTO}, self.shape.encoder, self.shape.images
        if images:
            return length, {2: Dim.AUTO} if images.offsets else length, [None, length, length]
        return length, length, [] if encoder is None else [None if encoder.axis is None else {encoder.axis: Dim.AUTO}]

    def overrides(self) -> Mapping[Any, str | None]:
        # The cache rounds what an equalizer gives it, so a static scheme must not round that a second time.
        in_float: list[type] = [Equalizer] if self.cache_bits == 8 and self.shape.cached else []
        return dict.fromkeys([*in_float, ImageMerge] if self.shape.images else in_float)

    def rounding_as_cached(self, converted: GraphModule) -> GraphModule:
        if self.cache_bits == 32:
            return converted
        module = copy_of(converted)
        for node, layer in zip(attention_nodes(module), self.shape.attentions, strict=True):
            with module.graph.inserting_before(node):
                for index in () if layer.is_cross else (0, 1, 2) if cache.is_fused(layer) else (1, 2):
                    node.update_arg(index, module.graph.call_function(_rounded, (node.args[index], self.cache_bits)))
        module.recompile()
        return module

    def sessions(self, converted: GraphModule, example: Window) -> Sessions:
        graphs = methods_of(converted, self.shape, self.cache_bits)
        fast = {name: for_many_steps(graph) for name, graph in graphs.items()}
        return files.sessions(lambda name, *inputs: fast[name](*inputs), self.shape)

    def lower(self, decoder: QuantizedDecoder, options: dict[str, Any]) -> LoweredDecoder:
        graphs = methods_of(decoder.module, self.shape, self.cache_bits)
        examples, dynamic_shapes = self._examples(graphs, decoder.example)
        options["constant_methods"] = files.constant_methods(self.shape) | (options.get("constant_methods") or {})
        if FORWARD in graphs:
            program = decoder.compile(
                graphs[FORWARD], examples[FORWARD], dynamic_shapes=dynamic_shapes[FORWARD], **options
            )
            methods = {FORWARD: program}
        else:
            given = {name: (graph, examples[name]) for name, graph in graphs.items()}
            program = decoder.compile(given, dynamic_shapes=dynamic_shapes, **options)
            methods = program.methods
        sessions = files.sessions(lambda name, *inputs: methods[name].run(*inputs), self.shape)
        return LoweredDecoder(program, sessions, files.runner_of(self.shape))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> SavedDecoder | None:
        return files.load(path)

    @torch.no_grad()
    def _examples(self, graphs: Mapping[str, GraphModule], window: Window) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return each method's example inputs, and its dynamic shapes."""
        tokens, first = (
            inputs_of(window, self.shape)[0][:, : min(_VERIFIED, self.shape.context // 2)],
            torch.tensor([0]),
        )
        length = {1: Dim("length", min=1, max=self.shape.context)}
        if self.shape.images:
            examples = {VISION: window.source[:1], EMBEDDING: (tokens,), DECODER: (graphs[EMBEDDING](tokens), first)}
            return examples, {EMBEDDING: (length,), DECODER: (length, None)}
        if (encoder := self.shape.encoder) is None:
            return {FORWARD: (tokens, first)}, {FORWARD: (length, None)}
        examples = {ENCODER: window.source, DECODER: (tokens, graphs[ENCODER](*window.source), first)}
        if encoder.axis is None:
            return examples, {DECODER: (length, None, None)}
        frames = graphs[ENCODER](window.source[0].new_zeros(encoder.sizes)).shape[1]
        source = {encoder.axis: Dim("source", min=encoder.shortest, max=encoder.sizes[encoder.axis])}
        return examples, {ENCODER: (source,), DECODER: (length, {1: Dim("frames", min=1, max=frames)}, None)}


def _rounded(rows: Tensor, bits: int) -> Tensor:
    return kernels.in_float(cache.stored(rows, bits))
