"""The target gguf: its bytes, finding the weights in a template, and refusing a template of another model."""

import copy

import gguf
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import opquant.llm
from benchmarks import templates
from opquant import QuantizationError
from opquant.analysis.metrics import sqnr
from opquant.cli import main
from opquant.core.scales import weight_encoding
from opquant.targets.gguf import blocks
from tests.llm.models import CONTEXT, VOCABULARY, of_kind, prompt, quantized, texts, tiny, worst_row


def varied(model):
    for name, vector in model.named_parameters():
        if vector.dim() == 1:
            vector.data += torch.randn_like(vector) * (0.1 if "bias" in name else 0.2)
    return model


def read(path):
    tensors = gguf.GGUFReader(path).tensors
    values = {each.name: torch.tensor(gguf.dequantize(each.data, each.tensor_type)) for each in tensors}
    return values, {each.name: each.tensor_type.name for each in tensors}


def to_gguf(model, template, **options):
    return quantized(model, "gguf", template=template, **options)


def formats():
    return [row.ports["weight"].format for row in blocks.rows() if row.op == "MUL_MAT"]


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.sampled_from(formats()), st.integers(0, 2**31), st.integers(-22, 10))
def test_gguf_reads_the_values_that_the_graph_has(format, seed, exponent):
    weight = torch.randn(5, 96, generator=torch.Generator().manual_seed(seed)) * 2.0**exponent
    weight[0], weight[1, :32] = 0, 0
    encoding = weight_encoding(format, weight)
    data = blocks.packed(codes := encoding.quantize(weight), encoding.scale, format.bits)
    values = torch.tensor(gguf.dequantize(data.numpy(), blocks.kind_of(format.bits)))
    assert torch.equal(values.view(5, 96), encoding.dequantize(codes))


def test_negative_scales_round_better_than_llama_cpps_own_q4_0():
    weight, kind = torch.randn(64, 256), gguf.GGMLQuantizationType.Q4_0
    encoding = weight_encoding(formats()[0], weight)
    theirs = torch.tensor(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
    assert 0.3 < (encoding.scale < 0).float().mean() < 0.7
    assert sqnr(weight, encoding.dequantize(encoding.quantize(weight))) > sqnr(weight, theirs)


@pytest.mark.long
@pytest.mark.parametrize(("tied", "kind", "scheme"), [(True, "F16", None), (False, "BF16", "q5_0")])
def test_transformers_reads_a_file_that_computes_what_the_program_does(tied, kind, scheme, tmp_path):
    model = varied(tiny("llama", tie_word_embeddings=tied, attention_bias=False))
    template = templates.write(tmp_path / "float.gguf", model, kind=kind)
    program = to_gguf(model, template, scheme=scheme, effort="default").lower()
    program.save(path := tmp_path / "model.gguf")
    (values, kinds), (floats, _) = read(path), read(template)
    assert list(values) == list(floats)
    assert kinds["token_embd.weight"] == ("Q8_0" if tied else "Q5_0")
    assert not tied or {kinds[name] for name in kinds if values[name].dim() == 2 and "blk" in name} == {"Q4_0"}
    assert all(torch.equal(values[name], floats[name]) for name in values if values[name].dim() == 1)
    assert program.report.evidence.of_program
    ids, loaded = prompt(), opquant.llm.load(path)
    assert worst_row(program.logits(ids, 4), loaded.logits(ids, 4)) > 70
    theirs = templates.write(tmp_path / "theirs.gguf", model, kind=(scheme or "q4_0").upper())
    held_out = texts(32)
    ours, plain = (opquant.evaluate(model, file, held_out, progress=False).outputs[0].sqnr for file in (path, theirs))
    assert ours > plain - 1
    assert "llama-cli" in program.runner_command(path)


def test_any_order_of_rows_or_of_blocks_is_found_from_the_values(tmp_path):
    model = varied(tiny("gpt2", 1))
    tensors = templates.tensors_of(model)
    up, down = tensors.pop("blk.0.ffn_up.weight"), tensors.pop("blk.0.ffn_down.weight")
    tensors["shuffled"], tensors["stacked"] = up[torch.randperm(256)], down.view(64, 8, 32).flip(1).view(2, 32, 256)
    tensors["queries"], tensors["others"] = tensors.pop("blk.0.attn_qkv.weight").split([64, 128])
    tensors["token_embd.weight"] = torch.cat([tensors["token_embd.weight"], torch.zeros(32, 64)])
    template = templates.write(tmp_path / "float.gguf", model, tensors)
    to_gguf(model, template, scheme="q8_0", effort="default").lower().save(tmp_path / "model.gguf")
    values, kinds = read(tmp_path / "model.gguf")
    for name, wanted in tensors.items():
        assert kinds[name] == ("Q8_0" if wanted.dim() > 1 else "F32")
        assert sqnr(wanted, values[name]) > 38


def test_experts_go_back_into_their_stacks_and_a_transposed_weight_stays_in_float(tmp_path):
    model = varied(of_kind("experts"))
    tensors = {name: tensor.detach() for name, tensor in model.named_parameters()}
    tensors["gates"], tensors["ups"] = tensors.pop("model.layers.0.mlp.experts.gate_up_proj").chunk(2, 1)
    keys = "model.layers.0.self_attn.k_proj.weight"
    tensors["model.layers.0.self_attn.v_proj.weight"] = tensors["model.layers.0.self_attn.v_proj.weight"].flip(0)
    tensors[keys] = tensors[keys].T
    to_gguf(model, templates.write(tmp_path / "float.gguf", model, tensors)).lower().save(tmp_path / "model.gguf")
    values, kinds = read(tmp_path / "model.gguf")
    assert [kinds[name] for name in ("gates", "ups", "model.layers.0.mlp.experts.down_proj")] == ["Q4_0"] * 3
    assert kinds[keys] == kinds["model.layers.0.mlp.gate.weight"] == "F16"
    assert all(sqnr(tensors[name], values[name]) > 19 for name in tensors)


@pytest.mark.parametrize("change", ["seed", "one row", "one norm", "fewer layers", "more layers"])
def test_a_template_of_another_model_is_refused_before_the_work(change, tmp_path, monkeypatch):
    model = varied(tiny("llama", tie_word_embeddings=True))
    other = copy.deepcopy(model)
    if change == "seed":
        other = varied(tiny("llama", tie_word_embeddings=True))
    elif change == "one row":
        other.model.layers[1].mlp.up_proj.weight.data[7] *= 1.02
    elif change == "one norm":
        other.model.norm.weight.data[3] += 0.05
    else:
        del (other if change == "fewer layers" else model).model.layers[1]
        model.config.num_hidden_layers = len(model.model.layers)
    monkeypatch.delattr(opquant.api, "quantize")
    with pytest.raises(QuantizationError, match=r"another model|more layers"):
        to_gguf(model, templates.write(tmp_path / "other.gguf", other))


def test_a_missing_or_damaged_template_is_named(tmp_path):
    model = tiny("llama", 1)
    whole = templates.write(tmp_path / "float.gguf", model).read_bytes()
    (tmp_path / "cut.gguf").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "text.gguf").write_text("no model")
    for template, message in ((None, "needs template="), ("none", "is no file"), ("cut", "whole"), ("text", "whole")):
        with pytest.raises(QuantizationError, match=message):
            to_gguf(model, template and tmp_path / f"{template}.gguf")
    with pytest.raises(QuantizationError, match="is for the target 'gguf'"):
        quantized(model, template=tmp_path / "float.gguf")


@pytest.mark.long
def test_a_budget_is_spent_on_wider_blocks_and_a_saved_model_takes_its_template_again(tmp_path, capsys):
    model = varied(tiny("llama", 1, tie_word_embeddings=True))
    template = templates.write(tmp_path / "float.gguf", model)
    least = to_gguf(model, template).report.quantized_bytes
    saved = to_gguf(model, template, max_bytes=least + 6000, effort="default")
    saved.save(tmp_path / "saved")
    saved.lower().save(tmp_path / "first.gguf")
    assert len({kind for name, kind in read(tmp_path / "first.gguf")[1].items() if "blk" in name}) > 2
    loaded = opquant.llm.load(tmp_path / "saved")
    with pytest.raises(QuantizationError, match="needs template="):
        loaded.lower()
    with pytest.raises(QuantizationError, match="another model"):
        loaded.lower(template=templates.write(tmp_path / "other.gguf", tiny("llama", 1, tie_word_embeddings=True)))
    command = ["llm", str(tmp_path / "saved"), "--template", str(template), "-o"]
    assert main([*command, str(tmp_path / "second.gguf")]) == 0
    assert (tmp_path / "second.gguf").read_bytes() == (tmp_path / "first.gguf").read_bytes()
    for output, message in ((template, "is an input"), (tmp_path / "model.pte", "wrong suffix")):
        assert main([*command, str(output)]) != 0
        assert message in capsys.readouterr().err


@pytest.mark.long
def test_a_tied_head_and_its_table_are_always_one_tensor(tmp_path):
    model = varied(tiny("llama", 1, tie_word_embeddings=True, intermediate_size=128))
    template = templates.write(tmp_path / "float.gguf", model)

    def table(**settings):
        (constant,) = (c for c in to_gguf(model, template, **settings).report.constants if c.shape == (VOCABULARY, 64))
        return constant.format

    assert table(overrides={"lm_head": None}) == "float32"
    assert table(overrides={torch.nn.Linear: "q5_0"}) == "int5 in blocks of 32"
    assert table(max_bytes=to_gguf(model, template).report.quantized_bytes - 2000) == "int4 in blocks of 32"
    with pytest.raises(QuantizationError, match="are tied"):
        table(overrides={"lm_head": "q8_0", "model.embed_*": "q4_0"})
    with pytest.raises(QuantizationError, match="is quantized, with tensors of Q8_0"):
        to_gguf(model, templates.write(tmp_path / "theirs.gguf", model, kind="Q8_0"))


def test_a_q4_0_checkpoint_keeps_its_values(tmp_path):
    model = varied(tiny("llama", 1, tie_word_embeddings=True))
    checkpoint = templates.write(tmp_path / "theirs.gguf", model, kind="Q4_0")
    ids = list(torch.randint(3, VOCABULARY, (12, CONTEXT)))
    to_gguf(checkpoint, checkpoint, texts=ids, effort="default").lower().save(tmp_path / "ours.gguf")
    (ours, kinds), (theirs, their_kinds) = read(tmp_path / "ours.gguf"), read(checkpoint)
    assert kinds == their_kinds
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs)
