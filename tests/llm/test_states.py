"""Decoders that keep more than plain keys and values, and mixtures of experts."""

import copy

import pytest

import opquant.llm
from opquant.llm import _experts
from tests.helpers import TARGET
from tests.llm.models import (
    FLOOR,
    KINDS,
    letters,
    median_row,
    of_kind,
    prompt,
    quantized,
    stock_runner,
    tiny,
    worst_row,
)

LONG = pytest.mark.long


def wanted_logits(model, ids, prefill):
    eager = copy.deepcopy(model)
    eager.set_attn_implementation("eager")  # torch's fused attention leaves out a cap
    return eager(ids, use_cache=False).logits[:, prefill - 1 :].detach()


@pytest.mark.parametrize(
    ("kind", "target"),
    [
        *((kind, "xnnpack") for kind in KINDS if kind != "streams"),
        *((kind, TARGET) for kind in ("cap", "conv", "delta", "widths")),
    ],
)
def test_cached_steps_match_transformers_and_leave_it_as_it_is(kind, target):
    model, ids = of_kind(kind), prompt()
    wanted, result = wanted_logits(model, ids, 15), quantized(model, target)
    result.logits(prompt(9), 7)  # which leaves its state behind
    assert median_row(wanted, result.logits(ids, 15)) > FLOOR
    assert not [found for found in result.diagnostics if found.kind == "fallback"]
    assert wanted_logits(model, ids, 15).equal(wanted) and wanted_logits(of_kind(kind), ids, 15).isfinite().all()


def test_the_experts_have_integer_weights_and_the_router_has_not(monkeypatch):
    monkeypatch.setattr(_experts, "_WIDEST", 96)  # so that the experts fill one group, and a part of another
    model, ids = of_kind("experts"), prompt()
    result = quantized(model)
    layers = {
        op.module: bool(op.formats) for op in result.report.ops if op.op == "linear.default" and "mlp" in op.module
    }
    experts = [f"model.layers.0.mlp.experts.{name}_projs.{group}" for name in ("up", "down") for group in range(2)]
    assert layers == dict.fromkeys(experts, True) | {"model.layers.0.mlp.gate": False}
    assert result.report.quantized_bytes < 0.35 * sum(weight.nbytes for weight in model.parameters())
    assert median_row(wanted_logits(model, ids, 3), result.logits(ids, 3)) > FLOOR


def test_layers_that_share_keys_have_one_cache_of_their_own_width():
    shape = quantized(of_kind("sharing"), cache_bits=8).interface
    assert [(layer.owner, layer.window, layer.key_width) for layer in shape.attentions] == [
        (0, 5, 16),
        (1, None, 32),
    ] * 2
    assert list(shape.cached) == [0, 1]


@LONG
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("sinks", {"cache_bits": 8}),
        ("sharing", {"cache_bits": 16}),
        ("delta", {"effort": "default"}),
        ("mamba2", {}),
        ("mamba", {}),
    ],
)
def test_the_file_generates_under_the_stock_runner(kind, settings, tmp_path):
    model, ids, tokenizer = of_kind(kind), prompt(), letters()
    model.generation_config.eos_token_id = None
    quantized(model, **settings).lower(time_limit=0).save(file := tmp_path / "model.pte")
    program = opquant.llm.load(file)
    assert median_row(wanted_logits(model, ids, 9), program.logits(ids, 9)) > FLOOR
    own = program.generate(tokenizer("The quick", return_tensors="pt").input_ids, 4)[0].tolist()
    assert stock_runner(file, tokenizer, "The quick", 4) == tokenizer.decode(own)


@LONG
@pytest.mark.parametrize("kind", ["cap", "sharing", "conv", "delta"])
def test_htp_runs_it_whole(kind):
    model, ids = of_kind(kind), prompt(11)
    for name, gain in model.named_parameters():
        gain.data /= 4 if kind == "sharing" and "q_norm" in name else 1  # this model does not scale its scores itself
    program = quantized(model, TARGET).lower(prefill_length=4, time_limit=0)
    assert (program.delegates, program.fallbacks, program.diagnostics) == (2, [], [])
    assert worst_row(wanted_logits(model, ids, 9), program.logits(ids, 9)) > FLOOR
    assert (program.runner_command("model.pte") is None) == (kind in ("conv", "delta"))


@LONG
def test_a_sliding_layer_s_file_does_not_grow_with_the_context():
    model = tiny("mistral", layers=1, sliding_window=8, max_position_embeddings=2048)
    program = quantized(model, context=2048, cache_bits=16).lower(verify=False).program
    assert len(program.buffer) < 2048 * 2 * 16 * 4 + 120_000  # the rope's tables, and the weights
