"""A language model for HTP: a prefill and a decode method, as ExecuTorch's Qualcomm runner calls them.

Both are one converted graph at two lengths, so they have the same weights and encodings.
"""

import functools
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule

from opquant.backend import Encoding, Inputs, QuantizationError, Scheme, read_encoding, require_number, tidy
from opquant.language import CacheJoin, CacheProduct, ExplicitCache, HostCache, QuantizedDecoder, SavedDecoder, Sessions
from opquant.runtimes import LoadedFile
from opquant.targets.htp import attention, savings
from opquant.targets.htp.shards import cut

_PREFILL, _DECODE = "prefill_forward", "kv_forward"
_SHARD_BYTES = 10**9  # one context must stay under 2 GB, with its scratch memory
_NARROW_PRODUCT = Scheme("16a8w_cache8", 16, 8, other_bits=8)


@dataclass(frozen=True)
class HtpLanguage(ExplicitCache):
    """The language-model part for HTP. Its programs take and return integers, and the cache has 8 or 16 bits.

    `lower` has two options of its own. `prefill_length` is the number of tokens in one call of the prefill method.
    `shards` is the number of contexts; by default there is one for each gigabyte.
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
        return {CacheJoin: "8a8w", CacheProduct: _NARROW_PRODUCT.name} if self.cache_bits == 8 else {}

    def lower(self, decoder: QuantizedDecoder, options: dict[str, Any]) -> tuple[Any, Sessions]:
        layers = len(self.shape.windows)
        length = options.pop("prefill_length", self.prefill_length)
        shards = options.pop("shards", min(math.ceil(decoder.size / _SHARD_BYTES), layers))
        require_number("prefill_length", length, 2, self.shape.context // 2, whole=True)
        require_number("shards", shards, 1, layers, whole=True)
        graph = self.for_chip(decoder.module, shards)
        prefill, step = self.examples(graph, decoder.tokens, length)
        methods = {_DECODE: (graph, step), _PREFILL: (graph, prefill)}
        metadata = self._metadata(graph) | (options.pop("constant_methods", None) or {})
        options = {"integer_io": True, "shared_buffer": True, "use_multi_contexts": shards > 1, **options}
        program = decoder.compile(methods, constant_methods=metadata, **options)
        steps = [functools.partial(_simulated, program.methods[name]) for name in (_PREFILL, _DECODE)]
        return program, lambda: HostCache(self.shape).session(steps[0], steps[1], length)

    def for_chip(self, converted: GraphModule, shards: int) -> GraphModule:
        """Return the graph of both methods: a copy that also returns the new rows, in the form that suits the chip."""
        graph = self.with_new_rows(converted)
        attention.prepare(graph)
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

    def _metadata(self, graph: GraphModule) -> dict[str, Any]:
        """Return the constant methods that Qualcomm's runner reads."""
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


def _simulated(method: Any, *inputs: Any) -> Any:
    """Run a method on float inputs. A cache's values lie on their grid, so they round back to the same codes."""
    return method.trial([Inputs(inputs, {})])[0]


def _described(encoding: Encoding) -> list[Any]:
    format = encoding.format
    return [float(encoding.scale), int(encoding.zero_point), format.qmin, format.qmax, str(format.dtype)]
