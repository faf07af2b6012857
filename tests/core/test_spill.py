"""A very large model's tensors lie in scratch files."""

import gc
import tempfile

import pytest
import torch

import opquant.llm
from opquant import QuantizationError
from opquant.core import spill
from opquant.core.graph import held
from opquant.runtimes import reference
from tests.llm.models import prompt, quantized, texts, tiny, worst_row


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8])
def test_a_spilled_tensor_keeps_its_values_and_leaves_no_file(dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    tensor = (torch.randn(300, 400) * 20).to(dtype).T
    wanted, kept = tensor.clone(), spill.spilled(tensor)
    view, address = kept[3:], kept.data_ptr()
    assert spill.is_spilled(kept) and not spill.is_spilled(tensor) and not list(tmp_path.iterdir())
    del kept
    spill.page_out()
    assert torch.equal(view, wanted[3:]) and torch.equal(tensor, wanted)
    del view
    gc.collect()
    assert address not in spill._storages  # or a later tensor at that address would lose its pages


def test_a_temporary_folder_that_fails_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    with pytest.raises(QuantizationError, match="TMPDIR"):
        spill.spilled(torch.zeros(2**20))


@pytest.mark.long
def test_a_spilled_model_gives_the_same_result_and_can_be_saved_and_lowered(tmp_path, monkeypatch):
    tiny("llama", 1, tie_word_embeddings=True).bfloat16().save_pretrained(tmp_path / "float")
    settings, ids = {"texts": texts(), "scheme": None, "effort": "default"}, prompt()
    wanted = quantized(tmp_path / "float", **settings).logits(ids, 4)
    for name in ("MOST_HELD", "_LEAST_BYTES", "_MOST_RESIDENT"):
        monkeypatch.setattr(spill, name, 1)
    monkeypatch.setattr(reference, "_LARGE_WEIGHT", 1)
    model = quantized(tmp_path / "float", **settings)
    stored = map(held, model._parts.result.module.graph.find_nodes(op="get_attr"))
    assert {spill.is_spilled(tensor) for tensor in stored if tensor.dtype == torch.int8} == {True}
    model.save(tmp_path / "saved")
    assert torch.equal(opquant.llm.load(tmp_path / "saved").logits(ids, 4), wanted)
    program = model.lower()
    assert worst_row(wanted, program.logits(ids, 4)) > 25
    assert not [finding for finding in program.diagnostics if finding.kind == "departure"]
