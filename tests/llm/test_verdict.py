"""The verdict covers what a language model gains after quantizing: its cache, and its program."""

import pytest
import torch

import opquant
from opquant import QuantizationError, QuantizationWarning
from opquant.targets.xnnpack import kernels
from opquant.targets.xnnpack.language.cache import Call
from tests.llm.models import CONTEXT, VOCABULARY, quantized, tiny


def test_a_cache_that_ruins_the_logits_is_in_the_model_s_report(monkeypatch):
    model = tiny("llama", layers=1)
    assert quantized(model, cache_bits=8).report.verdict.standing == "sound"
    per_token = kernels.per_token

    def coarse(rows):
        codes, *grid = per_token(rows)
        return codes // 128 * 128, *grid

    monkeypatch.setattr(kernels, "per_token", coarse)
    with pytest.warns(QuantizationWarning, match="cache_bits=32"):
        assert quantized(model, cache_bits=8).report.verdict.standing == "poor"
    with pytest.raises(QuantizationError, match="strict=True"):
        quantized(model, cache_bits=8, strict=True)


@pytest.mark.long
def test_the_program_is_judged_through_cached_steps(monkeypatch, tmp_path):
    model = tiny("llama", layers=1)
    result = quantized(model)
    program = result.lower()
    report = program.report
    assert (report.verdict.standing, report.evidence.of_program, report.evidence.source) == ("sound", True, "held-out")
    assert [figure.name for figure in report.outputs[0].figures] == ["agreement", "KL", "perplexity ratio"]
    assert result.report.with_program(program) == report

    program.save(tmp_path / "model.pte")
    text = [torch.randint(3, VOCABULARY, (6 * CONTEXT,))]
    for subject in (result, program, tmp_path / "model.pte"):
        assert opquant.evaluate(model, subject, text, progress=False).verdict.standing == "sound"
    assert opquant.evaluate(tiny("llama", layers=1), program, text, progress=False).verdict.standing == "poor"

    # The example stands at position 0, and so does not show this.
    monkeypatch.setattr(Call, "positions", lambda call: (call.places - call.places[:1])[None])
    with pytest.warns(QuantizationWarning, match="against the float model"):
        assert result.lower().report.verdict.standing == "wrong"
