"""Checkpoints that are quantized already. `write_checkpoints.py` has made the stored ones with their own libraries.

The tests of GPTQ and AWQ need gptqmodel, which `make test-gptq` installs in an environment of its own.
"""

import copy
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from torchao.quantization import (
    Int8DynamicActivationIntxWeightConfig,
    Int8WeightOnlyConfig,
    IntxWeightOnlyConfig,
    PerGroup,
    quantize_,
)
from torchao.quantization.qat import Int8DynActInt4WeightQATQuantizer, QATConfig

import opquant.llm
from opquant import QuantizationError
from opquant.core.graph import stored
from opquant.core.provenance import module_path
from opquant.core.qdq import holds_constant, is_dequantize
from opquant.llm import _weights
from tests.llm.models import cached_logits, prompt, quantized, tiny, worst_row

pytestmark = pytest.mark.long

FOLDER = Path(__file__).with_name("checkpoints")
LAYER = "model.layers.0.mlp.down_proj"


def codes_of(model):
    nodes = model._parts.result.module.graph.nodes
    weights = (node for node in nodes if is_dequantize(node) and holds_constant(node))
    return {module_path(min(node.users)): stored(node.args[0]) for node in weights}


def nibbles(words, axis):
    return torch.stack([words >> shift & 15 for shift in range(0, 32, 4)], axis + 1).flatten(axis, axis + 1)


def at_default(source, **settings):
    return quantized(source, scheme=None, effort="default", **settings)


def changed(model):
    return [finding.reason for finding in model.diagnostics if finding.kind == "changed"]


@pytest.mark.parametrize("stage", ["prepared", "converted"])
def test_torchaos_qat_keeps_its_codes_and_its_model(stage):
    model = tiny("llama", 1, intermediate_size=128)
    config = Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32))
    quantize_(model, QATConfig(config, step="prepare"))
    quantize_(converted := copy.deepcopy(model), QATConfig(config, step="convert"))
    given = model if stage == "prepared" else converted
    kinds, result = [type(part) for part in given.modules()], at_default(given)
    wanted = {path: part.weight.qdata for path, part in converted.named_modules() if isinstance(part, nn.Linear)}
    assert all(torch.equal(codes_of(result)[path], codes) for path, codes in wanted.items())
    assert [type(part) for part in given.modules()] == kinds
    assert not changed(result)


def test_torchaos_older_quantizer_keeps_its_codes():
    quantizer = Int8DynActInt4WeightQATQuantizer(groupsize=32)
    model = quantizer.convert(quantizer.prepare(tiny("llama", 1)))
    assert torch.equal(codes_of(at_default(model))[LAYER], model.get_submodule(LAYER).weight)


def test_a_quantized_table_keeps_its_codes_and_the_factor_of_its_class():
    model = tiny("gemma3", 1, tie_word_embeddings=False)
    quantize_(model, IntxWeightOnlyConfig(torch.int4, PerGroup(32)), lambda part, _: isinstance(part, nn.Embedding))
    result, ids = at_default(model, overrides={nn.Linear: None}), prompt()
    assert torch.equal(codes_of(result)["model.embed_tokens"], model.get_input_embeddings().weight.qdata)
    assert worst_row(cached_logits(model, ids, 4), result.logits(ids, 4)) > 35


@pytest.mark.parametrize("by_name", [True, False])
def test_compressed_tensors_keep_their_codes(by_name):
    folder = FOLDER / "w4a16"
    source = folder if by_name else transformers.AutoModelForCausalLM.from_pretrained(folder)
    result, tensors = at_default(source), safetensors.torch.load_file(folder / "model.safetensors")
    for name in (name for name in tensors if name.endswith("weight_packed")):
        assert torch.equal(codes_of(result)[name.rpartition(".")[0]].int(), nibbles(tensors[name], 1) - 8)
    assert by_name or hasattr(source.get_submodule(LAYER), "weight_packed")
    assert not changed(result)


def test_eight_bits_stay_eight_unless_a_scheme_asks_for_four():
    codes = safetensors.torch.load_file(FOLDER / "w8a8/model.safetensors")[f"{LAYER}.weight"]
    result = quantized(FOLDER / "w8a8", scheme=None)
    assert (codes_of(result)[LAYER] == codes.clamp_min(-127)).float().mean() > 0.9  # XNNPACK has no code -128
    assert "nearest codes" in changed(result)[0]
    assert codes_of(quantized(FOLDER / "w8a8", scheme="8a4w_dynamic"))[LAYER].max() == 7


@pytest.mark.parametrize("name", ["gptq", "gptq_act_order", "awq"])
def test_gptq_and_awq_keep_their_codes_or_say_what_they_lose(name):
    pytest.importorskip("gptqmodel")
    result, ids = at_default(FOLDER / name, spare_bits=0), prompt()
    theirs = transformers.AutoModelForCausalLM.from_pretrained(FOLDER / name)
    wanted = cached_logits(theirs, ids, 4).float()
    assert worst_row(wanted, cached_logits(_weights.plain(theirs), ids, 4).float()) > 30
    if name == "gptq":
        packed = safetensors.torch.load_file(FOLDER / name / "model.safetensors")[f"{LAYER}.qweight"]
        assert torch.equal(codes_of(result)[LAYER].int(), nibbles(packed, 0).T - 8)
        assert not changed(result)
        assert worst_row(wanted, result.lower().logits(ids, 4)) > 25
    else:
        assert ("nearest codes are" if name == "awq" else "activation order") in changed(result)[0]


@pytest.mark.parametrize("library", ["torchao", "compressed-tensors"])
def test_eight_bits_are_found_in_a_bfloat16_checkpoint(library):
    if library == "torchao":
        quantize_(model := tiny("llama", 1).bfloat16(), Int8WeightOnlyConfig())
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(FOLDER / "w8a8", dtype=torch.bfloat16)
    result, ids = quantized(model, scheme=None, overrides={nn.Embedding: "8a8w_dynamic"}), prompt()
    assert codes_of(result)[LAYER].max() == 127
    assert worst_row(cached_logits(model, ids, 4).float(), result.logits(ids, 4)) > 20


def test_a_checkpoint_whose_library_is_missing_names_it(monkeypatch):
    monkeypatch.setattr(transformers.quantizers.quantizer_awq, "is_gptqmodel_available", lambda: False)
    with pytest.raises(QuantizationError, match="gptqmodel"):
        opquant.llm.quantize(FOLDER / "awq", progress=False)


def test_a_quantized_layer_that_is_not_linear_is_refused():
    class Odd(nn.Module):
        in_features = out_features = 64

        def __init__(self):
            super().__init__()
            self.codes = nn.Buffer(torch.randint(-8, 8, (64, 64), dtype=torch.int8))

        def forward(self, x):
            return (x @ self.codes.float()).sin()

    model = tiny("llama", 1)
    model.model.layers[0].self_attn.o_proj = Odd().eval()
    with pytest.raises(QuantizationError, match="o_proj', a Odd, cannot be unpacked"):
        quantized(model)
