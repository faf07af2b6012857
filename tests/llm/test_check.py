"""What `opquant.llm` accepts and refuses before it quantizes, and ropes that depend on the length of the text."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from opquant import QuantizationError
from opquant.language import Attention, Shape
from opquant.llm import _survey
from opquant.llm._check import calls_for
from tests.helpers import TARGET
from tests.llm.models import FLOOR, SCHEMES, cached_logits, prompt, quantized, tiny, worst_row

ORIGINAL = 12
LONG_ROPE = {
    "original_max_position_embeddings": ORIGINAL,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "original_max_position_embeddings": ORIGINAL,
        "short_factor": [1.0] * 8,
        "long_factor": torch.linspace(1, 30, 8).tolist(),
    },
}
DYNAMIC_ROPE = {
    "max_position_embeddings": ORIGINAL,
    "rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 8.0},
}


def rope_notes(model):
    return [found for found in model.report.diagnostics if "original length" in found.reason]


@pytest.mark.parametrize(("name", "rope", "target"), [("phi3", LONG_ROPE, "xnnpack"), ("llama", DYNAMIC_ROPE, TARGET)])
def test_a_rope_that_switches_is_right_within_its_original_length(name, rope, target):
    model, ids = tiny(name, layers=1, **rope), prompt()
    result = quantized(model, target)
    logits = result.logits(ids, prefill=4)
    assert worst_row(model(ids[:, :ORIGINAL]).logits[:, 3:], logits[:, : ORIGINAL - 3]) > FLOOR
    assert worst_row(cached_logits(model, ids, 4), logits) > FLOOR
    (note,) = rope_notes(result)
    assert note.kind == "note" and "positions 12 to 23" in note.reason and note in result.diagnostics


def test_a_dynamic_rope_forgets_a_long_text_that_it_saw_before():
    model, ids = tiny("llama", layers=1, **DYNAMIC_ROPE), prompt(ORIGINAL)
    wanted = cached_logits(model, ids, 4)
    model(prompt(90))
    result = quantized(model, context=ORIGINAL)
    assert worst_row(wanted, result.logits(ids, prefill=4)) > FLOOR and not rope_notes(result)


@pytest.mark.parametrize("target", SCHEMES)
def test_a_model_that_counts_positions_from_its_own_cache_is_refused(target):
    model = tiny("llama", layers=1)
    model.model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"position_ids": None}), with_kwargs=True
    )
    with pytest.raises(QuantizationError, match=r"cached step at position 10 .* ignores position_ids"):
        quantized(model, target)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("target", SCHEMES)
def test_a_small_departure_at_the_end_of_a_long_context_is_refused(target, dtype):
    def warmer(module, args, kwargs, result):
        cache = kwargs.get("cache", kwargs.get("past_key_values"))
        is_late = cache is not None and cache.get_seq_length() > 2000
        return (result[0] * 1.05, *result[1:]) if is_late else result

    model = tiny("llama", layers=1, max_position_embeddings=2048).to(dtype)
    model.model.layers[0].self_attn.register_forward_hook(warmer, with_kwargs=True)
    with pytest.raises(QuantizationError, match=r"prefill at position 2014 .* On a long text"):
        quantized(model, target, context=2048)


@pytest.mark.parametrize("assumed", [None, 90])
@pytest.mark.parametrize("target", SCHEMES)
def test_a_window_that_opquant_misreads_is_refused(target, assumed, monkeypatch):
    monkeypatch.setattr(_survey, "sliding_windows", lambda config: [assumed])
    model = tiny("mistral", layers=1, sliding_window=100, max_position_embeddings=256)
    with pytest.raises(QuantizationError, match="prefill at position 222 gives other logits"):
        quantized(model, target, context=256)


@given(st.integers(8, 5000), st.integers(2, 5000), st.none() | st.integers(1, 5000))
def test_the_calls_reach_the_end_of_the_context_with_few_tokens(context, original, window):
    original = min(original, context)
    calls, position = (
        calls_for(Shape(context, 96, original_length=original, attentions=(Attention(1, 8, 8, 0, window),))),
        0,
    )
    for repeated, start, length in calls:
        assert start == position + len(repeated) and length >= 1
        assert length == 1 or start + length <= original
        assert ((repeated < 0) & (repeated >= -min(position, max((window or context) - 1, 1)))).all()
        position = start + length
    assert position == context and sum(call.length for call in calls) < 100
    assert any(call.start + call.length == original for call in calls)


def test_weights_that_are_not_finite_are_named():
    model = tiny("llama", layers=1)
    model.lm_head.weight.data[5] = torch.nan
    with pytest.raises(QuantizationError, match="not finite"):
        quantized(model)


def test_experts_of_another_form_and_unknown_codes_are_refused():
    with pytest.raises(QuantizationError, match="jetmoe model has a stack of 4 matrices"):
        quantized(tiny("jetmoe", layers=1, num_local_experts=4, kv_channels=16))
    (model := tiny("llama", layers=1)).model.norm.weight = torch.nn.Parameter(torch.ones(64, dtype=torch.int8), False)
    with pytest.raises(QuantizationError, match="quantized in an unknown way"):
        quantized(model)
