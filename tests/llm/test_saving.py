"""Saving a quantized generative model, and lowering it later."""

import json
from pathlib import Path

import pytest

import opquant
import opquant.llm
from opquant import QuantizationError
from opquant.cli import main
from opquant.export import folder as folders
from opquant.runtimes.lowered import checks_of
from tests.helpers import TARGET
from tests.llm.models import FLOOR, TEMPLATE, cached_logits, letters, of_kind, prompt, quantized, tiny, worst_row

WANTED = [38, 75, 75, 75, 32]  # what the float model of the stored folder writes after "Hello"


@pytest.mark.parametrize("target", ["xnnpack", TARGET])
@pytest.mark.long
def test_a_loaded_model_has_the_same_logits_report_and_tokenizer(target, tmp_path):
    result, ids = quantized(of_kind("delta"), target, tokenizer=letters(True, TEMPLATE)), prompt()
    result.save(tmp_path / "saved")
    loaded = opquant.llm.load(tmp_path / "saved")
    assert loaded.logits(ids, 11).equal(result.logits(ids, 11)) and loaded.interface == result.interface
    assert loaded.report == result.report
    assert (loaded.tokenizer("Hi").input_ids, loaded.tokenizer.chat_template) == (
        result.tokenizer("Hi").input_ids,
        TEMPLATE,
    )
    assert not any(str(tmp_path.parent).encode() in file.read_bytes() for file in (tmp_path / "saved").iterdir())
    with pytest.raises(QuantizationError, match=r"Open it with opquant\.llm\.load"):
        opquant.load(tmp_path / "saved")
    with pytest.raises(QuantizationError, match="Quantize it again for that target"):
        loaded.lower(target="xnnpack" if target == TARGET else TARGET)


def test_a_stored_folder_of_format_1_generates_what_its_float_model_did(tmp_path):
    """It holds an LFM2 of two layers for XNNPACK, with a tokenizer."""
    stored = Path(__file__).with_name("model_1")
    model = opquant.llm.load(stored)
    assert model.generate(model.tokenizer("Hello", return_tensors="pt").input_ids, 5).tolist() == [WANTED]

    contents, tensors = folders.read(stored)
    for message, changes in (
        ("Upgrade opquant", {"format_version": 2}),
        ("no result that opquant wrote", {"files": ["../a"]}),
    ):
        folders.write(tmp_path, contents | {"language": contents["language"] | changes}, tensors)
        with pytest.raises(QuantizationError, match=message):
            opquant.llm.load(tmp_path)
    with pytest.raises(QuantizationError, match=r"Open it with opquant\.load"):
        opquant.llm.load(stored.parents[1] / "export/result_2")


@pytest.mark.long
def test_the_command_lowers_a_stored_folder(tmp_path, capsys):
    stored, file = str(Path(__file__).with_name("model_1")), str(tmp_path / "my model.pte")
    assert main(["llm", stored, "-o", file]) == 0
    assert f"llama_main '--model_path={file}'" in capsys.readouterr().out
    assert main(["generate", file, stored, "Hello", "--max-new-tokens", "5", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["text"] == letters().decode(WANTED, skip_special_tokens=True)
    assert (
        main(["llm", stored, "-o", file, "--context", "16"]) == 2 and "Leave --context out" in capsys.readouterr().err
    )


@pytest.mark.long
@pytest.mark.parametrize("chip", ["htp:SM8750", "htp:SM8450"])
def test_a_loaded_model_lowers_for_another_chip(chip, tmp_path):
    model, ids = tiny("llama", layers=1), prompt(6)
    quantized(model, TARGET).save(tmp_path)
    program = opquant.llm.load(tmp_path, target=chip).lower(strict=True)
    assert (checks_of(program.program).target, program.fallbacks) == (chip, [])
    assert worst_row(cached_logits(model, ids, 5), program.logits(ids, 5)) > FLOOR
