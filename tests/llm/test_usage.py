"""What goes into `opquant.llm.quantize`, and what a user does with its result."""

import copy
import json
import shlex

import peft
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import opquant
import opquant.llm
from opquant import QuantizationError
from opquant.cli.texts import chats_of
from opquant.language import Attention, Shape, Tokens
from opquant.llm import _source
from opquant.llm._sampling import Sampling
from opquant.targets.htp import runner
from tests.helpers import TARGET
from tests.llm.models import (
    CONTEXT,
    FLOOR,
    TEMPLATE,
    cached_logits,
    letters,
    of_kind,
    prompt,
    quantized,
    stock_runner,
    tiny,
    worst_row,
)

SETTINGS = {"scheme": "8a8w_dynamic", "context": CONTEXT, "effort": "low", "progress": False}
CHAT = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Well"}]


def calibrated_on(result):
    return torch.cat([window.tokens for window in result._parts.windows])


def test_without_texts_the_model_writes_its_own():
    model, ids, state = tiny("llama", layers=1), prompt(), torch.get_rng_state()
    result = opquant.llm.quantize(model, **SETTINGS)
    assert torch.get_rng_state().equal(state) and result.tokenizer is None
    assert worst_row(cached_logits(model, ids, 5), result.logits(ids, 5)) > FLOOR
    rows = calibrated_on(result)
    assert model(rows, labels=rows).loss < model(random := rows[:, torch.randperm(CONTEXT)], labels=random).loss - 0.5

    chatting = opquant.llm.quantize(model, tokenizer=letters(True, TEMPLATE), **SETTINGS | {"context": 32})
    texts = chatting.tokenizer.batch_decode(calibrated_on(chatting))
    assert texts[1].startswith("<s>uExplain <|im_end|><s>a") and all(text.startswith("<s>") for text in texts)
    assert chatting.interface.tokens.end_ids == (2, 3)  # the checkpoint names only the first


def test_chats_go_through_the_template(tmp_path):
    model, tokenizer = tiny("llama", layers=1), letters(chat_template=TEMPLATE)
    result = quantized(model, texts=[CHAT, {"messages": CHAT}] * 4, tokenizer=tokenizer)
    assert tokenizer.decode(calibrated_on(result)[0]).startswith("<s>uWhy?<|im_end|><s>aWell<|im_end|>")
    with pytest.raises(QuantizationError, match="no chat template"):
        quantized(model, texts=[CHAT] * 8, tokenizer=letters())
    with pytest.raises(QuantizationError, match="holds images"):
        quantized(model, texts=[[{"role": "user", "content": [{"type": "image"}]}]], tokenizer=tokenizer)
    for text in (f"{json.dumps({'messages': CHAT})}\r\n" * 2, json.dumps([CHAT, CHAT], indent=1)):
        (file := tmp_path / "chats.json").write_text(text, "utf-8-sig")
        assert chats_of(file) == [CHAT, CHAT]


@pytest.mark.parametrize(
    "adapter",
    [
        lambda: peft.LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False, lora_alpha=32),
        lambda: peft.LoraConfig(
            target_modules=["v_proj"], init_lora_weights=False, use_dora=True, modules_to_save=["norm"]
        ),
        lambda: peft.IA3Config(init_ia3_weights=False),
    ],
)
def test_an_adapter_is_merged_into_a_copy(adapter, tmp_path):
    tiny("llama", layers=1, tie_word_embeddings=True).save_pretrained(tmp_path / "base")
    letters().save_pretrained(tmp_path / "base")
    base, ids = _source.model_of(tmp_path / "base"), prompt()
    plain, model = base(ids).logits, peft.get_peft_model(base, adapter()).eval()
    for name, weight in model.named_parameters():
        weight.data *= 1 + ("modules_to_save" in name)
    wanted, before = model(ids).logits, copy.deepcopy(model.state_dict())
    assert worst_row(wanted, plain) < FLOOR
    assert worst_row(wanted, quantized(model).logits(ids, 1)) > FLOOR
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    model.save_pretrained(tmp_path / "adapter")
    assert worst_row(wanted, _source.model_of(tmp_path / "adapter")(ids).logits) > 80
    assert _source.processor_of(tmp_path / "adapter").eos_token == "</s>"


def test_an_adapter_of_a_model_with_a_tower_is_merged_into_that(tmp_path):
    tower = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.Qwen3_5Config(text_config=of_kind("delta").config.to_dict(), vision_config=tower)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "base")
    base, ids = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "base"), prompt()
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)).eval()
    model.save_pretrained(tmp_path / "adapter"), config.save_pretrained(tmp_path / "adapter")
    assert worst_row(model(ids).logits, _source.model_of(tmp_path / "adapter")(ids).logits) > 80


def test_an_adapter_of_virtual_tokens_is_refused():
    model = peft.get_peft_model(tiny("llama"), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(QuantizationError, match="virtual tokens"):
        quantized(model)


@given(st.integers(0, 1000), st.floats(0.3, 3), st.none() | st.integers(1, 9), st.floats(0, 1))
def test_draws_follow_the_probabilities_that_are_left(seed, temperature, top_k, top_p):
    generator = torch.Generator().manual_seed(seed)
    logits = torch.randn(6, generator=generator).sort(descending=True).values
    shares = (logits[:top_k].double() / temperature).softmax(0)
    kept = min(int((shares.cumsum(0) < top_p).sum()) + 1, len(shares))
    counts = Sampling(temperature, top_k, top_p).draw(logits.expand(3000, -1), generator).bincount(minlength=6)
    assert not counts[kept:].any() and (counts[:kept] / 3000 - shares[:kept] / shares[:kept].sum()).abs().max() < 0.05


def test_generate_samples_and_a_metric_scores_each_model_alike():
    model, ids, seen = tiny("llama", layers=1, eos_token_id=None), prompt(), []

    def metric(scored):
        assert scored.generate(ids[:, :4], 2).shape == (1, 2)
        seen.append(scored.logits(ids, 20))
        return -float(scored(ids.repeat(2, 1), labels=ids.repeat(2, 1), attention_mask=None, use_cache=False).loss)

    result = quantized(model, TARGET, metric=metric, tolerance=1.0)
    score = opquant.evaluate(model, result, [prompt(80)], metric=metric, progress=False).score
    assert score.float_model == pytest.approx(-model(ids, labels=ids).loss.item(), abs=1e-4)
    assert len(seen) >= 4 and all(worst_row(cached_logits(model, ids, 20), logits) > FLOOR for logits in seen)

    def drawn(**settings):
        return result.generate(ids[:, :4], 6, **settings).tolist()

    assert drawn(temperature=2.0, seed=1) == drawn(temperature=2.0, seed=1) != drawn(temperature=2.0, seed=2)
    assert drawn() == drawn(top_k=1) == drawn(do_sample=False, temperature=2.0) != drawn(do_sample=True, seed=0)
    with pytest.raises(QuantizationError, match="top_p"):
        drawn(top_p=2)


@pytest.mark.parametrize(
    ("windows", "ends", "masks", "version", "warned"),
    [
        ((None,), ("</s>",), 1, "llama2", None),
        ((None,), ("<|endoftext|>", "<|im_end|>"), 1, "smollm3", None),
        ((4,), ("<|endoftext|>", "<|end|>", "<|tool|>"), 1, "phi_4_mini", "does not stop at <|tool|>"),
        ((4, None), ("<eos>", "<end_of_turn>"), 2, "gemma3", "masks=1"),
        ((4, None), ("<|im_end|>",), 1, "smollm3", None),
    ],
)
def test_qualcomms_runner_gets_the_version_for_the_masks_and_the_end_token(windows, ends, masks, version, warned):
    layers = tuple(Attention(1, 8, 8, index, window) for index, window in enumerate(windows))
    shape = Shape(64, 96, Tokens(end_texts=ends), original_length=64, attentions=layers)
    command, (longest, *notes) = runner.runner_of(shape, runner.usual_masks(shape), 16)
    assert runner.usual_masks(shape) == masks and f"--decoder_model_version={version}" in command
    assert "more than 48 tokens" in longest and [warned in note for note in notes] == [True] * bool(warned)


def test_the_frequent_rows_of_a_tall_head_get_8_bits_alone():
    model, ids = (
        tiny("llama", layers=1, vocab_size=1024, hidden_size=32, intermediate_size=32, initializer_range=0.05),
        prompt(),
    )
    model.lm_head.weight.data[:64] *= 16  # which makes these the likely tokens
    result = quantized(model, scheme="8a4w_dynamic", effort="default", spare_bits=1.5)
    assert {"quarot", "split_head"} <= {step.name for step in result.report.steps if step.kept}
    head = [op.formats["weight"] for op in result.report.ops if op.module == "lm_head" and op.op == "linear.default"]
    assert ["int8" in str(format) for format in head] == [True, False, False]
    assert worst_row(cached_logits(model, ids, 9), result.logits(ids, 9)) > FLOOR - 5


def test_a_window_as_long_as_the_context_is_none():
    assert quantized(tiny("phi3", layers=1, sliding_window=262_144), TARGET).interface.windows == [None]


@pytest.mark.long
@pytest.mark.parametrize("model", [lambda: tiny("mistral", layers=1, sliding_window=3), lambda: tiny("gemma3")])
def test_the_chip_computes_the_window_from_one_causal_mask(model):
    model, ids = model(), prompt(11)
    program = quantized(model, TARGET).lower(prefill_length=4, masks=1, time_limit=0, strict=True)
    step = program.methods["kv_forward"]
    assert len(step.input_encodings) == 3 + 2 * len(program.interface.cached) and not program.fallbacks
    assert (step.input_encodings[1].format.bits, step.input_encodings[1].zero_point) == (16, 65535)
    assert worst_row(cached_logits(model, ids, 8), program.logits(ids, 8)) > FLOOR


@pytest.mark.long
def test_the_printed_command_gives_the_stock_runner_the_first_token_and_the_ends(tmp_path):
    model, tokenizer = tiny("llama", layers=1), letters(True, TEMPLATE)
    program = quantized(model, tokenizer=tokenizer).lower(time_limit=0)
    program.save(file := tmp_path / "model.pte")
    flags = dict(word.split("=") for word in shlex.split(program.runner_command(file))[1:])
    assert (flags["--model_path"], flags["--seq_len"], program.methods["get_eos_ids"].run()) == (
        str(file),
        "24",
        [2, 3],
    )
    own = program.generate(tokenizer("The", return_tensors="pt").input_ids, 8)[0]
    assert stock_runner(file, tokenizer, "The", 8, num_bos=int(flags["--num_bos"])) == tokenizer.decode(own)
    assert stock_runner(file, tokenizer, "The", 8) != tokenizer.decode(own)
