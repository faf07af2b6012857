"""A table that is tied to the head is stored once, in a file that needs no other."""

import pytest
import torch

import opquant.llm
from opquant.runtimes import merged
from tests.llm.models import FLOOR, cached_logits, encoder_decoder, prompt, quantized, tiny, worst_row

WORDS = 4096
TABLE_BYTES = WORDS * 64


def tied(name, least_gain=0.5):
    """Outliers in one channel make a rotation pay."""
    model = tiny(name, 1, tie_word_embeddings=True, vocab_size=WORDS)
    for path, gain in model.named_parameters():
        if gain.dim() == 1 and "weight" in path:
            gain.data = torch.rand_like(gain) + 0.5
            gain.data[5] = least_gain
    model.get_input_embeddings().weight.data[:, 3] *= 8
    return model


def tables_in(model):
    return [constant for constant in model.report.constants if constant.shape[:1] == (WORDS,)]


@pytest.mark.long
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_rotated_model_holds_its_table_once_in_one_file(name, tmp_path):
    result, ids = quantized(model := tied(name), scheme=None, effort="default"), prompt()
    assert "quarot" in [step.name for step in result.report.steps if step.kept]
    assert [table.format for table in tables_in(result)] == ["int8 per channel"]
    result.lower(external_data=True).save(tmp_path / "model.pte")
    (file,) = tmp_path.iterdir()
    assert TABLE_BYTES < file.stat().st_size < 1.5 * TABLE_BYTES
    assert merged(file.read_bytes()) == file.read_bytes()
    got = opquant.llm.load(file).logits(ids, 4)
    assert worst_row(result.logits(ids, 4), got) > FLOOR
    assert worst_row(cached_logits(model, ids, 4), got) > 10


@pytest.mark.parametrize("gain", [1e-4, 0.5])
def test_a_gain_near_zero_in_the_last_norm_does_not_blow_up_the_lookups(gain):
    settings = {"scheme": "8a4w_dynamic", "overrides": {"model.layers": "8a8w_dynamic"}}
    result = quantized(model := tied("llama", gain), effort="default", **settings)
    assert len(tables_in(result)) == 1
    ids = prompt()
    assert worst_row(cached_logits(model, ids, 4), result.logits(ids, 4)) > 14


def test_a_head_with_four_bits_has_a_table_of_its_own():
    result = quantized(tied("llama"), scheme=None, overrides={"lm_head": "8a4w_dynamic"})
    assert [table.format[:4] for table in tables_in(result)] == ["int4"] * 2


def test_a_budget_counts_the_table_once_and_a_saved_model_keeps_it_so(tmp_path):
    result = quantized(tied("llama"), scheme=None, effort="default", max_bytes=int(1.25 * TABLE_BYTES))
    result.save(tmp_path / "saved")
    loaded, ids = opquant.llm.load(tmp_path / "saved"), prompt()
    assert len(tables_in(loaded)) == 1
    assert torch.equal(loaded.logits(ids, 4), result.logits(ids, 4))


def test_an_encoder_decoder_has_one_table_for_both_lookups_and_its_head():
    model, sample = encoder_decoder("t5")
    model.resize_token_embeddings(WORDS)
    result = quantized(model, texts=[sample() for _ in range(8)], effort="default")
    assert len(tables_in(result)) == 1
