"""Bundles of real programs, made by the commands."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy
import onnx
import pytest
import torch
import transformers
from executorch.devtools.bundled_program.serialize import deserialize_from_flatbuffer_to_bundled_program

import opquant.llm
from benchmarks import templates
from opquant.api.program_files import open_program
from opquant.cli import main
from tests.bundle import app
from tests.cli import models
from tests.llm.models import letters, tiny

pytestmark = pytest.mark.long

PAIR = ["where is the film", "the film is over the river"]


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(line):
        status, (out, err) = main(line.split()), capsys.readouterr()
        assert status == 0, err
        return out

    return run


def manifest_in(folder):
    return json.loads(Path(folder, "manifest.json").read_text())


def linked(manifest):
    return {library["name"]: library for library in manifest["libraries"]}


def test_an_app_drives_each_file_from_its_manifest_alone(tmp_path, run):
    models.write_data(tmp_path)
    models.reranker(tmp_path / "reranker")
    models.wav2vec2(tmp_path / "wav2vec2")
    models.saved(tmp_path / "llama", transformers.LlamaForCausalLM(models.llama_config()), models.bare_tokenizer())
    out = run("quantize reranker pairs.txt --pairs --length 24 --target xnnpack --effort low --bundle ranking")
    run("quantize wav2vec2 clips --seconds 0.5 --target onnxruntime --effort low -o saved")
    run("lower saved --model wav2vec2 -o sound/model.onnx --bundle sound")
    run("llm llama lines.txt --effort low --context 32 --bundle writing")
    folders = ["ranking", "sound", "writing"]
    done = subprocess.run([sys.executable, app.__file__, json.dumps(PAIR), *folders], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    ranking, *others = json.loads(done.stdout.splitlines()[-1])
    assert [own["statuses"] for own in (ranking, *others)] == [[0]] * 3 and ranking["swapped"] == 1
    model = transformers.AutoModelForSequenceClassification.from_pretrained("reranker")
    assert ranking["own"][0][0] == pytest.approx(
        model(**models.tokenizer()(*PAIR, return_tensors="pt")).logits.item(), abs=0.05
    )

    ranking, sound, writing = map(manifest_in, folders)
    assert "Wrote ranking" in out and ranking["verdict"]["headline"] in out
    assert f"Verdict: {ranking['verdict']['standing']}" in Path("ranking/README.md").read_text()
    assert linked(ranking).keys() >= {"executorch", "xnnpack_backend"}
    assert sound["labels"] == ["yes", "no", "stop"]
    assert json.loads(run("evaluate wav2vec2 sound/model.onnx clips --json"))["evidence"]["samples"] == 9
    for_runner = onnx.numpy_helper.to_array(onnx.load_tensor("sound/test_data_set_0/output_0.pb"))
    assert numpy.array_equal(for_runner, app.stored(Path("sound"), sound["methods"][0]["outputs"][0]))
    (forward,) = writing["methods"]
    assert [port["name"] for port in forward["inputs"] + forward["outputs"]] == ["tokens", "input_pos", "logits"]
    assert forward["keeps_state"] and (forward["inputs"][0]["shape"], forward["inputs"][0]["largest"]) == (
        [1, None],
        [1, 32],
    )
    assert "llama::custom_sdpa.out" in linked(writing)["custom_ops"]["operators"]
    assert writing["program"]["constants"]["get_max_context_len"] == 32
    assert "--tokenizer_path=tokenizer/tokenizer.json" in writing["language"]["runner"]
    written = [path.read_bytes() for folder in folders for path in Path(folder).rglob("*") if path.is_file()]
    assert not any(str(tmp_path).encode() in data for data in written)


@pytest.mark.parametrize(
    ("target", "runner"), [("htp:SM8650", "libQnnHtpV75Skel.so"), ("ethos-u:u55-128", "Shared_Sram")]
)
def test_integer_ports_come_with_their_encodings(tmp_path, run, target, runner):
    torch.manual_seed(0)
    model, data = torch.nn.Conv2d(3, 4, 3).eval(), torch.randn(16, 3, 6, 6)
    torch.export.save(torch.export.export(model, (data[:1],)), "model.pt2")
    torch.save(data, "data.pt")
    run(f"quantize model.pt2 data.pt --target {target} --effort low --integer-io --bundle app")
    manifest = manifest_in("app")
    ports = (*manifest["methods"][0]["inputs"], *manifest["methods"][0]["outputs"])
    given, expected = (
        torch.from_numpy(
            (app.stored(Path("app"), port) * 1.0 - port["encoding"]["zero_point"]) * port["encoding"]["scale"]
        ).float()
        for port in ports
    )
    assert {port["dtype"] for port in ports} == {"uint8" if "htp" in target else "int8"}
    assert (model(given) - expected).abs().max() <= 3 * ports[1]["encoding"]["scale"]
    assert 1 <= ports[1]["reference"]["atol"] <= 4
    if "htp" in target:  # nothing here runs Vela's output
        torch.testing.assert_close(open_program("app/model.pte").run(given), [expected])
    (suite,) = deserialize_from_flatbuffer_to_bundled_program(Path("app/model.bpte").read_bytes()).method_test_suites
    assert bytes(suite.test_cases[0].inputs[0].val.data) == Path("app", ports[0]["reference"]["file"]).read_bytes()
    assert any(runner in word for command in manifest["check"]["commands"] for word in shlex.split(command))


@pytest.mark.parametrize(
    ("target", "provider"),
    [("onnxruntime", "CPUExecutionProvider"), ("onnxruntime:xnnpack", "XnnpackExecutionProvider")],
)
def test_an_onnx_file_names_its_provider(run, target, provider):
    data = torch.randn(8, 3, 6, 6)
    torch.export.save(torch.export.export(torch.nn.Conv2d(3, 4, 3).eval(), (data[:1],)), "model.pt2")
    torch.save(data, "data.pt")
    run(f"quantize model.pt2 data.pt --target {target} --effort low -o model.onnx --bundle app")
    manifest = manifest_in("app")
    assert manifest["program"]["settings"]["provider"] == provider
    assert ("-e xnnpack" in manifest["check"]["commands"][-1]) == ("xnnpack" in target)


class Accumulating(torch.nn.Linear):
    def forward(self, x, times, total):
        total.add_(result := super().forward(x) * times)
        return result


def test_a_fixed_argument_and_a_written_input_keep_their_places(run):
    example = torch.randn(1, 4), 2, torch.randn(1, 4)
    torch.export.save(torch.export.export(Accumulating(4, 4).eval(), example), "model.pt2")
    torch.save({"x": torch.randn(12, 4), "total": torch.randn(12, 4)}, "data.pt")
    run("quantize model.pt2 data.pt --target xnnpack --effort low --bundle app")
    (method,) = manifest_in("app")["methods"]
    assert [(port["name"], port.get("value")) for port in method["inputs"]] == [
        ("x", None),
        ("times", 2),
        ("total", None),
    ]
    assert [port.get("updates") for port in method["outputs"]] == ["total", None] and not method["keeps_state"]
    app.verify_bundled(Path("app"), method)


def test_a_gguf_file_comes_with_a_prompt_and_its_answer(tmp_path, run):
    model, tokenizer = tiny("llama", layers=1, attention_bias=False), letters()
    models.saved(tmp_path / "llama", model, tokenizer)
    templates.write(tmp_path / "float.gguf", model)
    Path("text.txt").write_text("the quick brown fox jumps over the lazy dog " * 8)
    run("llm llama text.txt --template float.gguf --effort low --context 32 --bundle app")
    manifest = manifest_in("app")
    reference, (library,) = manifest["language"]["reference"], manifest["libraries"]
    assert (manifest["methods"], library["name"]) == ([], "llama.cpp")
    assert reference["prompt_ids"] == tokenizer(reference["prompt"])["input_ids"]
    got = opquant.llm.load("app/model.gguf").generate(torch.tensor([reference["prompt_ids"]]), len(reference["ids"]))
    assert got[0].tolist() == reference["ids"]
    assert shlex.split(shlex.split(manifest["check"]["commands"][-1])[2])[-1] == reference["prompt"]


def test_an_app_drives_a_tflite_file_from_its_manifest_alone(tmp_path, run):
    models.write_data(tmp_path)
    models.reranker(tmp_path / "reranker")
    models.classifier(tmp_path / "classifier")
    run("quantize reranker pairs.txt --pairs --length 24 --target litert --effort low --bundle ranking")
    run("quantize classifier photos --target litert --scheme 8a8w --effort low -o saved")
    out = run("lower saved --model classifier --integer-io --channels-last -o model.tflite --bundle seeing --profile")
    assert " ms" in out and Path("model.tflite").read_bytes() == Path("seeing/model.tflite").read_bytes()
    run("evaluate classifier model.tflite photos")
    done = subprocess.run(
        [sys.executable, app.__file__, json.dumps(PAIR), "ranking", "seeing"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    ranking, seeing = json.loads(done.stdout.splitlines()[-1])
    assert ranking["statuses"] == seeing["statuses"] == [0] and ranking["swapped"] == 1

    manifest = manifest_in("seeing")
    (port,) = manifest["methods"][0]["inputs"]
    assert (port["dtype"], port["layout"]) == ("int8", "channels-last") and "CONV_2D" in linked(manifest)["LiteRT"][
        "operators"
    ]
    _, _, height, width = port["shape"]
    assert f"--input_layer_shape=1,{height},{width},3 " in manifest["check"]["commands"][2]
    assert main(["lower", "saved", "-o", "model.pte"]) == 2
