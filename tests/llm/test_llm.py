"""Tiny language models against transformers' own cached logits. `benchmarks.llm_architectures` lowers them all."""

import copy
import gzip
import json
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from executorch.exir._serialize._program import deserialize_pte_binary
from hypothesis import given
from hypothesis import strategies as st

import opquant.llm
from opquant import QuantizationError
from opquant.cli import main
from opquant.llm._texts import windows
from tests.helpers import TARGET
from tests.llm.models import (
    CONFIGS,
    CONTEXT,
    FLOOR,
    SCHEMES,
    VOCABULARY,
    cached_logits,
    prompt,
    quantized,
    tiny,
    worst_row,
)


@pytest.mark.parametrize("target", SCHEMES)
@pytest.mark.parametrize("name", CONFIGS)
def test_prefill_and_steps_match_transformers(name, target):
    model, ids = tiny(name, layers=2 if name == "gemma3" else 1), prompt()
    result = quantized(model, target)
    warned = [found.reason for found in result.diagnostics if found.kind != "note"]
    assert warned == ["calibration saw only 288 tokens, which costs accuracy"]
    # On HTP the prefill method takes 12 tokens, so the second call is padded and the decode method does the rest.
    assert worst_row(cached_logits(model, ids, 15), logits := result.logits(ids, prefill=15)) > FLOOR
    if name == "gemma3":
        wider = tiny(name, sliding_window=5)
        wider.load_state_dict(model.state_dict())
        assert worst_row(cached_logits(wider, ids, 15), logits) < FLOOR - 5


@pytest.mark.parametrize(("target", "bits"), [("xnnpack", 8), ("xnnpack", 16), (TARGET, 16)])
def test_the_other_cache_and_a_model_in_bfloat16_that_stays_as_it_is(target, bits):
    model, ids = tiny("llama", layers=1).bfloat16().train(), prompt()
    before = copy.deepcopy(model)
    result = quantized(model, target, cache_bits=bits, overrides={"lm_head": None})
    assert [op.module for op in result.report.ops if op.op == "linear.default" and not op.formats] == ["lm_head"]
    assert model.training and str(model) == str(before) and model.config._attn_implementation == "sdpa"
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert worst_row(cached_logits(before.float().eval(), ids, 1), result.logits(ids, prefill=1)) > FLOOR


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("target", SCHEMES)
def test_a_model_on_a_gpu_generates_and_lowers(target):
    model, ids = tiny("llama", layers=1), prompt(8)
    wanted = cached_logits(model, ids, 6)
    result = quantized(model.cuda(), target)
    for subject in (result, result.lower(time_limit=0)):
        assert worst_row(wanted, subject.logits(ids, prefill=6)) > FLOOR


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model with a tokenizer whose tokens are single characters, and a text as Windows saves it."""
    torch.manual_seed(0)
    path, letters = tmp_path_factory.mktemp("llm"), sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())[:92]
    inner = tokenizers.Tokenizer(
        tokenizers.models.BPE({token: n for n, token in enumerate(["<pad>", "<s>", "</s>", "Ġ", *letters])}, [])
    )
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>").save_pretrained(
        path
    )
    tiny("gemma3", eos_token_id=[2, 0]).save_pretrained(path)
    (path / "text.txt").write_text("The quick brown fox jumps over 13 lazy dogs.\r\n" * 24, "utf-8-sig", newline="")
    return path


@pytest.mark.long
def test_from_a_folder_to_text_on_the_stock_runner(folder, capsys):
    from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

    file, asking = folder / "model.pte", ["The quick", "--max-new-tokens", "6", "--json"]
    settings = [
        "--target",
        "xnnpack",
        "--context",
        "24",
        "--cache-bits",
        "32",
        "--scheme",
        "8a8w_dynamic",
        "--effort",
        "low",
    ]
    assert main(["llm", str(folder), str(folder / "text.txt"), "-o", str(file), *settings, "--prompt", *asking]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert {found["kind"] for found in printed["report"]["diagnostics"]} == {"note"}
    assert main(["generate", str(file), str(folder), *asking]) == 0
    assert json.loads(capsys.readouterr().out)["text"] == printed["text"]
    pieces, runner = [], TextLLMRunner(str(file), str(folder / "tokenizer.json"))
    runner.generate("The quick", GenerationConfig(echo=False, max_new_tokens=6, temperature=0.0), pieces.append)
    assert "".join(pieces) == printed["text"] and len(printed["text"]) == 6

    program, ids = opquant.llm.load(file), prompt()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert worst_row(cached_logits(model, ids, 9), program.logits(ids, prefill=9)) > FLOOR
    assert program.generate(ids[:, :21], max_new_tokens=9).shape[1] <= 3
    for message, call in (
        ("25 tokens, and does not fit the context of 24", lambda: program.logits(prompt(25))),
        ("context of 24 with a new token", lambda: program.generate(ids)),
        (r"shape \(1, n\)", lambda: program.generate(ids[0])),
        ("from 0 to 95", lambda: program.logits(ids + VOCABULARY)),
        ("prefill must be a whole number from 1 to 24", lambda: program.logits(ids, prefill=0)),
        (r"not a whole \.pte file", lambda: opquant.llm.load(folder / "text.txt")),
    ):
        with pytest.raises(QuantizationError, match=message):
            call()


@pytest.mark.long
def test_the_stock_runner_stops_where_a_long_context_ends(folder, tmp_path):
    from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

    model = tiny("mistral", layers=1, sliding_window=100, max_position_embeddings=1024, eos_token_id=VOCABULARY - 1)
    model.lm_head.weight.data[-1] = 0  # so the text never ends by itself
    program, ids = quantized(model, context=600).lower(), prompt(600)
    program.save(tmp_path / "model.pte")
    assert worst_row(cached_logits(model, ids, 595), program.logits(ids, prefill=595)) > FLOOR
    pieces, runner = [], TextLLMRunner(str(tmp_path / "model.pte"), str(folder / "tokenizer.json"))
    settings = GenerationConfig(echo=False, max_new_tokens=100, temperature=0.0)
    runner.generate("A" * 590, settings, pieces.append)
    assert len(pieces) == 10


def test_a_file_whose_calls_are_shorter_than_its_context_still_generates(tmp_path):
    """Version 0.1 wrote it: a context of 528, and at most 512 tokens in a call. The ids are the float model's."""
    file = tmp_path / "model.pte"
    file.write_bytes(gzip.decompress(Path(__file__).with_name("program_1.pte.gz").read_bytes()))
    ids = torch.arange(520)[None] * 7 % 32
    assert opquant.llm.load(file).generate(ids, max_new_tokens=6).tolist() == [[16, 13, 30, 30, 30, 13]]


@pytest.mark.long
def test_htp_follows_qualcomms_runner_in_two_shards(tmp_path):
    model, ids = tiny("llama", intermediate_size=32), prompt(8)
    program = quantized(model, TARGET).lower(prefill_length=4, shards=2, time_limit=0)
    assert program.diagnostics == []
    assert [(each.delegates, len(each.fallbacks)) for each in list(program.methods.values())[:2]] == [(2, 0)] * 2
    assert worst_row(cached_logits(model, ids, 6), logits := program.logits(ids, prefill=6)) > FLOOR
    assert program.generate(ids[:, :6], max_new_tokens=1).item() == logits[0, 0].argmax()
    program.save(tmp_path / "model.pte")
    plans = deserialize_pte_binary((tmp_path / "model.pte").read_bytes()).program.execution_plan
    for plan, length in zip((plan for plan in plans if plan.name.endswith("_forward")), (1, 4), strict=True):
        ports = [plan.values[index].val for index in (*plan.inputs, *plan.outputs)]
        assert [(port.scalar_type.name, port.sizes) for port in ports] == [
            *[("INT", [1, length]), ("UINT16", [1, 1, length, CONTEXT]), ("INT", [1, length])],
            *[("BYTE", [1, 2, 16, CONTEXT - length])] * 2 + [("BYTE", [1, 2, CONTEXT - length, 16])] * 2,
            ("UINT16", [1, length, VOCABULARY]),
            *[("BYTE", [1, 2, 16, length])] * 2 + [("BYTE", [1, 2, length, 16])] * 2,
        ]
        assert not any(port.allocation_info for port in ports)
        first, second = (
            {*step.instr_args.args} - {*plan.inputs, *plan.outputs} for step in plan.chains[0].instructions
        )
        crossing = sorted((plan.values[index].val.scalar_type.name, plan.values[index].val.sizes) for index in first)
        # The hidden state, and the rope's cosines and sines.
        assert first == second and crossing == sorted([("UINT16", [1, length, 64]), *[("UINT16", [length, 16])] * 2])
    decode, prefill = program.methods["kv_forward"], program.methods["prefill_forward"]
    assert decode.input_encodings[3:] == decode.output_encodings[1:] == prefill.output_encodings[1:]
    assert decode.input_encodings[1].zero_point == 65535  # the runner writes that for a row that is seen
    assert 0 < decode.costs["bytes read"] == program.costs["bytes read"] - prefill.costs["bytes read"]
    assert f"{program.costs['bytes read']:,} bytes read" in str(program.report)
    assert program.methods["get_logits_scale"].run() == float(decode.output_encodings[0].scale)
    with pytest.raises(QuantizationError, match="is for HTP"):
        opquant.llm.load(tmp_path / "model.pte")


def other(kind, **sizes):
    config = transformers.AutoConfig.for_model(kind, vocab_size=VOCABULARY, hidden_size=32, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize(
    ("message", "model", "settings"),
    [
        (
            "layers of the kind chunked_attention",
            lambda: other("llama4_text", num_hidden_layers=1, intermediate_size=8, intermediate_size_mlp=8),
            {},
        ),
        ("cache of this rwkv model is not supported", lambda: other("rwkv", num_hidden_layers=2), {}),
        ("cache of this bloom model is not supported", lambda: other("bloom", n_layer=1, n_head=2), {}),
        ("gives other logits", lambda: tiny("llama", is_causal=False), {}),
        ("too little text to calibrate on: 3 tokens", lambda: tiny("llama"), {"texts": [[5, 6, 7]]}),
        ("pass its tokenizer=", lambda: tiny("llama"), {"texts": ["words"]}),
        ("context must be a whole number from 8 to 64", lambda: tiny("gpt2"), {"context": 65}),
        ("has 32 or 16 or 8 bits", lambda: tiny("llama"), {"cache_bits": 4}),
        ("masks and logits have 16 bits", lambda: tiny("llama"), {"target": TARGET, "scheme": "8a8w"}),
        ("ascend:910B has no language-model part", lambda: tiny("llama"), {"target": "ascend:910B"}),
        ("no causal language model", lambda: torch.nn.Linear(2, 2), {}),
    ],
)
def test_mistakes_are_named(message, model, settings):
    with pytest.raises(QuantizationError, match=message):
        quantized(model(), **settings)


@given(st.integers(8, 3000), st.integers(64, 20_000))
def test_windows_are_cut_from_the_text_and_reach_the_end_of_the_context(context, count):
    found = windows([torch.arange(count)], None, context, count)
    assert len(found) > 1 and all((each.tokens.diff() == 1).all() for each in found)
    assert all(each.positions[0, 0] == 0 and (each.positions.diff() > 0).all() for each in found)
    assert max(int(each.positions.max()) for each in found) == int(found[-1].positions.max()) == context - 1
