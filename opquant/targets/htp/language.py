"""A language model for HTP: a prefill and a decode method, as ExecuTorch's Qualcomm runner calls them.

Both are one converted graph at two lengths, so they have the same weights and encodings. An encoder is a third method.
"""

import functools
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule

from opquant.backend import Inputs, QuantizationError, Scheme, require_number, tidy
from opquant.language import (
    ENCODER,
    CacheJoin,
    CacheProduct,
    ExplicitCache,
    LoweredDecoder,
    QuantizedDecoder,
    SavedDecoder,
    Window,
)
from opquant.runtimes import LoadedFile
from opquant.targets.htp import attention, masks, runner, savings
from opquant.targets.htp.shards import cut

_PREFILL, _DECODE = "prefill_forward", "kv_forward"
_SHARD_BYTES = 10**9  # one context must stay under 2 GB, with its scratch memory
_NARROW_PRODUCT = Scheme("16a8w_cache8", 16, 8, other_bits=8)


@dataclass(frozen=True)
class HtpLanguage(ExplicitCache):
    """The language-model part for HTP. Its programs take and return integers, and the cache has 8 or 16 bits.

    `lower` has three options of its own. `prefill_length` is the number of tokens in one call of the prefill method.
    `shards` is the number of contexts; by default there is one for each gigabyte. `masks` is 2 if the app passes the
    mask of the sliding layers too, and 1 if the chip computes that.
    """

    SCHEME, CACHE_BITS, EXTRA_SCHEMES = "16a4w_block", (8, 16), (_NARROW_PRODUCT,)
    SPARE_BITS = 1.5  # half a bit more than usual makes up for the static ranges and the 8-bit cache

    @classmethod
    def table_scheme(cls, scheme: Scheme) -> str:
        if scheme.activation_bits != 16:
            raise QuantizationError(
                f"On HTP, a language model's masks and logits have 16 bits, and {scheme} does not give them that. "
                "Choose a scheme such as '16a8w' or '16a4w_block'."
            )
        return scheme.name if scheme.weight_bits == 16 else "16a8w"

    def overrides(self) -> Mapping[Any, str | None]:
        is_narrow = self.cache_bits == 8 and self.shape.cached
        return {CacheJoin: "8a8w", CacheProduct: _NARROW_PRODUCT.name} if is_narrow else {}

    def lower(self, decoder: QuantizedDecoder, options: dict[str, Any]) -> LoweredDecoder:
        shape, example, layers = self.shape, decoder.example, max(len(self.shape.attentions), 1)
        length = options.pop("prefill_length", self.prefill_length)
        shards = options.pop("shards", min(math.ceil(decoder.size / _SHARD_BYTES), layers))
        mask_count = options.pop("masks", runner.usual_masks(shape))
        require_number("prefill_length", length, 2, shape.context // 2, whole=True)
        require_number("shards", shards, 1, layers, whole=True)
        require_number("For this model, masks", mask_count, 1, 1 + runner.can_take_two_masks(shape), whole=True)
        windows = shape.windows if mask_count == 2 else [None][: len(shape.windows)]
        encoder = self.encoder(decoder.module)
        prefill, step = (self.for_chip(decoder.module, example, tokens, shards, windows) for tokens in (length, 1))
        first_inputs, next_inputs = self.examples(encoder, prefill, example, length, windows)
        methods = {_DECODE: (step, next_inputs), _PREFILL: (prefill, first_inputs)}
        methods |= {ENCODER: (encoder, example.source)} if encoder else {}
        metadata = runner.constant_methods(shape, step, self.cache_bits) | (options.pop("constant_methods", None) or {})
        options = {"integer_io": True, "shared_buffer": True, "use_multi_contexts": shards > 1, **options}
        program = decoder.compile(methods, constant_methods=metadata, **options)
        run = {name: functools.partial(_simulated, program.methods[name]) for name in methods}
        sessions = self.driving(run.get(ENCODER), run[_PREFILL], run[_DECODE], length, windows)
        return LoweredDecoder(program, sessions, runner.runner_of(shape, mask_count, length))

    def for_chip(
        self, converted: GraphModule, example: Window, length: int, shards: int, windows: Sequence[int | None]
    ) -> GraphModule:
        """Return the graph of the method for `length` tokens and the masks of `windows`, in the chip's best form."""
        graph = self.method(converted, example, length)
        if windows != self.shape.windows:
            masks.derive_from_first(graph, self.shape.windows)
        attention.prepare(graph, self.shape.attentions)
        savings.halve_rotary_tables(graph)
        savings.centre_norms(graph)
        tidy(graph)  # the cut counts the tensors that are alive
        cut(graph, shards)
        graph.recompile()
        return graph

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> SavedDecoder | None:
        if _DECODE in LoadedFile.read(path).names:
            raise QuantizationError(
                f"{path} is for HTP, and the simulator cannot load weights that methods share. Run it on a "
                "device, or generate from the program that lower returns."
            )
        return None


def _simulated(method: Any, *inputs: Any) -> Any:
    """Run a method on float inputs. A cache's values lie on their grid, so they round back to the same codes."""
    return method.trial([Inputs(inputs, {})])[0]
