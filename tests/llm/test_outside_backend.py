"""`opquant.llm` on the example backend, which has only the public names."""

import dataclasses
import runpy
from pathlib import Path

import pytest
import torch

import opquant.llm
from opquant import QuantizationError
from opquant.language import Attention, ExplicitCache, HostCache, SavedDecoder, Shape
from tests.llm.models import CONTEXT, VOCABULARY, cached_logits, prompt, quantized, tiny, worst_row

TOY = runpy.run_path(str(Path(__file__).parents[2] / "examples/toy_backend/toy_backend.py"))["TARGET"]
FLOOR = 15  # decibels; with 8-bit activations and scales that are powers of two, whole windows have 17.5


def test_the_example_backend_quantizes_lowers_and_generates(tmp_path):
    model, ids = tiny("llama", layers=1), prompt(8)
    result = quantized(model, TOY)
    layers = [op for op in result.report.ops if op.op == "linear.default"]
    assert len(layers) == 8 and all(op.formats for op in layers)
    logits = result.logits(ids, prefill=5)  # the prefill is padded to 12 tokens
    assert worst_row(cached_logits(model, ids, 5), logits) > FLOOR
    # With other tokens in the cache, the same steps miss that floor by far.
    assert worst_row(cached_logits(model, torch.cat([prompt(4), ids[:, 4:]], 1), 5), logits) < FLOOR - 5

    program = result.lower(strict=True)
    assert program.report.program.verified and program.report.evidence.of_program
    torch.testing.assert_close(program.logits(ids, prefill=5), logits)
    assert program.generate(ids, max_new_tokens=4).equal(result.generate(ids, max_new_tokens=4))

    class Loading(ExplicitCache):
        @classmethod
        def load(cls, path):
            step = torch.export.load(path).module()
            shape = Shape(CONTEXT, VOCABULARY, original_length=CONTEXT, attentions=(Attention(2, 16, 16, 0),))
            return SavedDecoder(lambda source: HostCache(shape).session(step, step, 1), shape)

    program.save(file := tmp_path / "model.pt2")
    loaded = opquant.llm.load(file, target=dataclasses.replace(TOY, language=Loading))
    torch.testing.assert_close(loaded.logits(ids, prefill=5), logits)
    with pytest.raises(QuantizationError, match="no language model that this target can load"):
        opquant.llm.load(file, target=TOY)


def test_a_target_without_a_language_model_part_is_refused():
    with pytest.raises(QuantizationError, match=r"toy has no language-model part.*ExplicitCache"):
        quantized(tiny("llama"), dataclasses.replace(TOY, language=None))
    with pytest.raises(QuantizationError, match="needs a subclass of LanguageBackend"):
        dataclasses.replace(TOY, language="explicit")
