"""The centring and scaling before an 8-bit cache."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from opquant.analysis.metrics import sqnr
from opquant.language import Attention, Equalizer, Heads, Layer, Mixer
from opquant.language.decoder import Channels
from tests.llm.models import FLOOR, SCHEMES, cached_logits, prompt, quantized, tiny, worst_row


def channels(rows):
    return Channels(*rows.aminmax(dim=2, keepdim=True), rows.mean(2, True), rows.std(2, keepdim=True))


@given(st.integers(0, 1000), st.integers(1, 3), st.integers(1, 3), st.booleans(), st.none() | st.just(2.0))
def test_equalizing_leaves_the_attention_as_it_is(seed, heads, group, rounds_queries, cap):
    generator = torch.Generator().manual_seed(seed)

    def operand(heads):
        rows, spread, centre = torch.randn(3, 1, heads, 6, 8, generator=generator, dtype=torch.float64)
        is_alive = torch.arange(8) != seed % 8
        return (rows * spread[:, :, :1].exp() + centre[:, :, :1]) * is_alive

    operands = operand(heads * group), operand(heads), operand(heads)
    layer = Attention(heads, 8, 8, 0, cap=cap)
    equalizer, mixer = Equalizer(layer, Layer(*map(channels, operands)), rounds_queries=rounds_queries), Mixer([layer])
    scaled = (equalizer(part, rows, 0.3) for part, rows in zip(("query", "key", "value"), operands, strict=True))
    got = equalizer("result", mixer.attend(0, Heads(*scaled, 1.0, cap)))
    assert sqnr(mixer.attend(0, Heads(*operands, 0.3, cap)), got) > (200 if cap is None else 120)  # a cap is in float32


def with_uneven_channels():
    """Keys with a large bias, and channels that are large in the keys, the queries or the values alone."""
    model = tiny("qwen2", layers=1, rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    layer = model.model.layers[0].self_attn
    queries, keys, values = (each.weight.data.view(-1, 16, 64) for each in (layer.q_proj, layer.k_proj, layer.v_proj))
    layer.k_proj.bias.data.view(2, 16)[:, [7, 15]] = 100.0
    for pair, factor in (([1, 9], 6), ([2, 10], 1 / 6)):  # a rope turns these two channels into each other
        keys[:, pair] *= factor
        queries[:, pair] /= factor
    values[:, 3] *= 30
    layer.o_proj.weight.data.view(64, 4, 16)[:, :, 3] /= 30
    return model


@pytest.mark.parametrize("target", SCHEMES)
def test_an_8_bit_cache_holds_uneven_channels(target):
    model, ids = with_uneven_channels(), prompt()
    result = quantized(model, target, cache_bits=8, overrides={"*o_proj": None})
    assert worst_row(cached_logits(model, ids, 9), result.logits(ids, prefill=9)) > FLOOR


@pytest.mark.long
def test_xnnpacks_kernels_hold_uneven_channels_in_8_bits():
    model, ids = with_uneven_channels(), prompt()
    program = quantized(model, cache_bits=8, overrides={"*o_proj": None}).lower(strict=True)
    assert worst_row(cached_logits(model, ids, 9), program.logits(ids, prefill=9)) > FLOOR
