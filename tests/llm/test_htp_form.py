"""The form that a language model gets for HTP: attention by head, a fused mask, fewer constants, and shards."""

import pytest
import torch

from opquant.analysis.metrics import sqnr
from opquant.backend import Inputs, module_path, read_encoding, readers, stored
from opquant.language import HostCache
from opquant.targets.htp import traffic
from opquant.targets.htp.shards import BOUNDARY
from tests.helpers import TARGET
from tests.llm.models import FLOOR, VOCABULARY, cached_logits, prompt, quantized, tiny, worst_row

aten = torch.ops.aten


def for_chip(result, shards=1, length=1):
    converted, _, backend, _, example, _ = result._parts
    return backend.for_chip(converted.module, example, length, shards, backend.shape.windows)


def calls(graph, target):
    return graph.graph.find_nodes(op="call_function", target=target)


def logits_of(graph, result, ids):
    feed = HostCache(result.interface).session(for_chip(result, 2, 4), graph, 4)
    return torch.cat([feed(piece) for piece in ids.split([6, 1, 1], 1)], 1)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_the_form_keeps_the_logits_and_cuts_at_the_hidden_state(name):
    result, ids = quantized(tiny(name), TARGET, cache_bits=16), prompt(8)
    before = result.logits(ids, prefill=6)
    graph = for_chip(result, shards=2)
    assert len(calls(graph, aten.where.self)) == 2
    assert worst_row(before, logits_of(graph, result, ids)) > 45
    (boundary,) = (node for node in graph.graph.nodes if BOUNDARY in node.meta.get("custom", {}))
    state = boundary.args[0].args[0].args[0]
    assert state.target is aten.add.Tensor and module_path(state) in ("model.layers.0", "transformer.h.0")
    tables = [stored(node.args[0].args[0]).shape[1] for node in calls(graph, aten.index_select.default)]
    centres = [read_encoding(readers(node)[0]).zero_point for node in calls(graph, aten.rms_norm.default)]
    assert (tables, centres) == (([8, 8], [2**15] * 5) if name == "llama" else ([], []))


def test_a_softmax_in_float_keeps_its_mask_and_a_bias_its_scale():
    model, ids = tiny("llama", attention_bias=True), prompt(8)
    in_float = {aten.softmax.int: None, "model.layers.1.input_layernorm": None}
    result = quantized(model, TARGET, cache_bits=16, overrides=in_float)
    graph = for_chip(result, shards=2)
    assert not calls(graph, aten.where.self)
    before, after = (calls(each, aten.rms_norm.default)[0] for each in (result._parts.result.module, graph))
    assert read_encoding(readers(before)[0]) == read_encoding(readers(after)[0])
    assert worst_row(result.logits(ids, prefill=6), logits_of(graph, result, ids)) > 45


def test_counts_go_to_their_method_and_add_up_over_its_shards():
    def shard(*reads):
        created = "".join(f"[INFO] [Qnn ExecuTorch]: QnnGraph_create started for graph {name}\n\n" for name in "ba")
        lines = (
            "QnnGraph_finalize started",
            "spill_bytes=3",
            "fill_bytes=4",
            "write_total_bytes=5",
            "read_total_bytes={}",
        )
        return created + "".join(f"[INFO] [Qnn ExecuTorch]: {line.format(n)}\n" for n in reads for line in lines)

    log = shard(10, 200) + "[ERROR] [Qnn ExecuTorch]: a refusal\n" + shard(1, 20)
    others = {"bytes written": 10, "bytes spilled": 6, "bytes filled": 8}
    assert traffic.by_method(log) == {"b": {"bytes read": 11, **others}, "a": {"bytes read": 220, **others}}
    assert traffic.without_chatter(log) == "[ERROR] [Qnn ExecuTorch]: a refusal\n"


@pytest.mark.long
def test_many_heads_spill_nothing_and_a_row_that_sees_nothing_stays_in_range():
    sizes = {"num_attention_heads": 12, "num_key_value_heads": 3, "head_dim": 16, "max_position_embeddings": 1024}
    model, ids = tiny("llama", layers=1, hidden_size=48, intermediate_size=32, **sizes), prompt(8)
    result = quantized(model, TARGET, context=1024, texts=list(torch.randint(VOCABULARY, (4, 64))))
    program = result.lower(prefill_length=128, verify=False, debug=True)
    decode = program.methods["kv_forward"]
    delegate = decode.edge.exported_program("kv_forward").graph_module.lowered_module_0
    softmaxes = [node for node in delegate.original_module.graph.nodes if "softmax" in node.name]
    assert [node.meta["val"].shape for node in softmaxes] == [(1, 1, 1, 1024)] * 12
    assert "MaskedSoftmax" in decode.compiler_log and program.costs["bytes spilled"] == 0
    assert worst_row(cached_logits(model, ids[:, :3], 1), program.logits(ids[:, :3], prefill=1)) > FLOOR

    tokens, (mask,), *rest = HostCache(result.interface).inputs(ids[:, :1], 1023)
    hidden = (tokens, [torch.full_like(mask, mask.min())], *rest)
    assert sqnr(for_chip(result)(*hidden)[0], decode.trial([Inputs(hidden, {})])[0][0]) > FLOOR
