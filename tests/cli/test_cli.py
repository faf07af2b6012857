import json
import os
import re
import subprocess
import sys
import zipfile

import numpy
import onnxruntime
import pytest
import safetensors.torch
import torch
from torch import nn

from opquant import Recipe, Report, api
from opquant.cli import files, main, tensors
from opquant.core.files import write_atomically
from opquant.targets.xnnpack.lowering import XnnpackProgram
from tests.helpers import TARGET, decibels


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.out = nn.Linear(8, 16), nn.Linear(16, 4)

    def forward(self, input, gate):
        return self.out(self.fc(input).relu() * gate)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = {"input": torch.randn(42, 8), "gate": torch.rand(42, 1)}
    torch.export.save(torch.export.export(Model().eval(), (data["input"][:4], data["gate"][:4])), "model.pt2")
    numpy.savez("data.npz", **data)
    numpy.savez("positional.npz", *data.values())
    safetensors.torch.save_file(data, "data.safetensors")
    torch.save(data, "data.pt")
    return tmp_path


def run(capsys, line):
    status = main(line.split())
    return status, *capsys.readouterr()


def test_help_imports_no_torch():
    script = "import sys; sys.modules['torch'] = None; from opquant.cli import main; main(['quantize', '--help'])"
    assert "trust" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout


def test_from_float_to_a_diagnosis_and_a_program(folder, capsys):
    line = f"quantize model.pt2 data.npz --target {TARGET} --scheme 8a4w -o q.pt2 --report r.html --report r.json"
    status, out, err = run(capsys, f"{line} --save-recipe r.toml --json")
    assert (status, json.loads(out)["scheme"], len(Report.load("r.json").ops)) == (0, "8a4w", 4)
    assert "% done" in err and "last 2 samples" in err
    example, (model, first) = (
        (torch.randn(4, 8), torch.rand(4, 1)),
        (torch.export.load(f"{n}.pt2").module() for n in ("model", "q")),
    )
    assert decibels(model, first, example) > 15
    for data in ("positional.npz", "data.safetensors", "data.pt"):
        assert run(capsys, f"quantize model.pt2 {data} --recipe r.toml -o again.pt2")[0] == 0
        assert torch.equal(torch.export.load("again.pt2").module()(*example), first(*example))
    status, out, _ = run(capsys, "diagnose model.pt2 q.pt2 data.pt --json")
    assert (status, len(json.loads(out)["layers"])) == (0, 3)
    assert run(capsys, "quantize model.pt2 data.pt --recipe r.toml -o out/model.pte")[0] == 0
    assert (folder / "out/model.pte").read_bytes()[4:6] == b"ET"


def loudness(module):
    return float(module(torch.ones(4, 8), torch.ones(4, 1)).abs().sum())


@pytest.mark.long
def test_each_file_is_evaluated_on_test_data(folder, capsys):
    line = "quantize model.pt2 data.npz --target xnnpack --scheme 8a8w --effort low --strict --json"
    line += " -o result -o q.pt2 -o model.pte"
    status, out, _ = run(capsys, line)
    evidence = json.loads(out)["evidence"]
    assert (status, evidence["of_program"], evidence["source"]) == (0, True, "held-out")
    for name, size in (("test", 1), ("loud", 20)):
        numpy.savez(name, input=torch.randn(40, 8) * size, gate=torch.rand(40, 1))
    for file in ("model.pte", "q.pt2", "result"):
        status, out, _ = run(capsys, f"evaluate model.pt2 {file} test.npz --strict --report r.json")
        assert (status, Report.load("r.json").evidence.samples) == (0, 40) and out.startswith("Sound")
    assert run(capsys, "evaluate model.pt2 model.pte loud.npz --strict")[0] == 3
    status, out, _ = run(capsys, f"evaluate model.pt2 model.pte test.npz --metric {__name__}:loudness")
    assert status == 0 and "Your metric gives" in out
    status, _, err = run(capsys, "evaluate model.pt2 model.pte test.npz --metric missing:score")
    assert status == 2 and "PYTHONPATH" in err
    assert "made-up input" in run(capsys, "lower result -o again.pte")[1]
    assert "40 of your samples" in run(capsys, "lower result test.npz -o again.pte")[1]


def test_open_sizes_stay_open(folder, capsys):
    example, sizes = (torch.ones(4, 5, 8), torch.ones(4, 5, 1)), [dict.fromkeys((0, 1), torch.export.Dim.AUTO)] * 2
    torch.export.save(program := torch.export.export(Model().eval(), example, dynamic_shapes=sizes), "open.pt2")
    torch.save([torch.randn(20, 5, 8), torch.rand(20, 5, 1)], "tokens.pt")
    assert run(capsys, "quantize open.pt2 tokens.pt --target xnnpack -o q.pt2")[0] == 0
    longer = (torch.randn(9, 7, 8), torch.rand(9, 7, 1))
    assert decibels(program.module(), torch.export.load("q.pt2").module(), longer) > 25


def test_check_has_an_exit_status_for_ci(folder, capsys):
    assert run(capsys, f"check model.pt2 --target {TARGET}")[0] == 0
    status, out, _ = run(capsys, "check model.pt2 --target htp:SA8295 --scheme fp16")
    assert status == 1 and "from v69 on" in out


def test_lists(capsys):
    assert "8a4w_dynamic" in json.loads(run(capsys, "targets --json")[1])["xnnpack"]
    assert "QuantConv2d: aten.conv2d.default" in run(capsys, "ops ascend:910b")[1]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"inputs": torch.ones(8, 8), "gate": torch.ones(8, 1)}, "no tensor 'input'.*'inputs'"),
        ({"input": torch.full((8, 8), 9).byte(), "gate": torch.ones(8, 1)}, "is uint8.*scaling"),
        ({"input": torch.ones(8, 7), "gate": torch.ones(8, 1)}, r"shape \[8, 7\].*\[4, 8\]"),
        ({"input": torch.ones(8, 8), "gate": torch.ones(4, 1)}, "number of samples"),
        ({"input": torch.ones(8, 8) / 0, "gate": torch.ones(8, 1)}, "infinite"),
        ({"input": nn.ReLU()}, "plain tensors"),
    ],
)
def test_wrong_data_is_named(folder, capsys, data, message):
    torch.save(data, "bad.pt")
    status, _, err = run(capsys, f"quantize model.pt2 bad.pt --target {TARGET} -o q.pt2")
    assert status == 2 and re.search(message, err)


@pytest.mark.parametrize("name", ["model.pt2", "data.npz", "data.safetensors", "data.pt"])
def test_a_truncated_file_is_named(folder, capsys, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:900])
    status, _, err = run(
        capsys, f"quantize model.pt2 {name if 'data' in name else 'data.pt'} --target {TARGET} -o q.pt2"
    )
    assert status == 2 and f"{name} is not a whole" in err and "Traceback" not in err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("quantize model.pt2 data.pt -o q.pt2", "--target"),
        ("quantize model.pt2 data.pt --target xnnpack -o model.pt2", "is an input"),
        ("quantize model.pt2 data.pt --target xnnpack -o q.mlmodel", "must end in"),
        ("quantize model.pt2 data.pt --target xnnpack -o data.pt/q.pte", "cannot be written"),
        ("quantize model.pt2 data.pt --target xnnpack -o q.pte --promote 15", "promote"),
        ("check data.pt --target xnnpack", "--import transformers"),
        ("check model.pt2 --target xnnpack --import no_such", "--import no_such failed"),
        ("check absent.pt2 --target xnnpack", "no file"),
        ("ops xnpack", "Did you mean 'xnnpack'"),
    ],
)
def test_mistakes(folder, capsys, line, message):
    status, _, err = run(capsys, line)
    assert status == 2 and message in err and "table_scales" not in err


@pytest.mark.parametrize("limit", ["MOST_MODEL_BYTES", "MOST_DATA_BYTES", "MOST_NODES"])
def test_limits(folder, capsys, monkeypatch, limit):
    monkeypatch.setattr(tensors if "DATA" in limit else files, limit, 5)
    assert "the limit" in run(capsys, "quantize model.pt2 data.pt --target xnnpack -o q.pt2")[2]


def test_an_interrupted_run_keeps_the_older_output(folder, capsys, monkeypatch):
    def interrupted(path, data):
        path.write_text("half")
        raise KeyboardInterrupt

    (folder / "q.pt2").write_text("older")
    before = set(folder.iterdir())
    monkeypatch.setattr(type(folder), "write_bytes", interrupted)
    assert run(capsys, "quantize model.pt2 data.pt --target xnnpack --effort low -o q.pt2")[0] == 130
    assert (set(folder.iterdir()), (folder / "q.pt2").read_text()) == (before, "older")


def test_other_spellings_of_the_data_read_the_same(folder):
    data, model = dict(numpy.load("data.npz")), files.read_model(folder / "model.pt2", [])
    names = [f"photo {index}" for index in range(42)]
    numpy.savez("text.npz", names=names, **data)
    numpy.savez_compressed("objects.npz", names=numpy.array(names, object), **data)
    numpy.savez("unnamed.npz", *data.values(), names, labels=numpy.arange(42))
    numpy.savez("swapped.npz", **{key: numpy.asfortranarray(each.astype(">f4")) for key, each in data.items()})
    torch.save(torch.load("data.pt") | {"names": names}, "data.pth")
    expected = tensors.read_batches(folder / "data.pt", model)
    for name in ("text.npz", "objects.npz", "unnamed.npz", "swapped.npz", "data.pth"):
        torch.testing.assert_close(tensors.read_batches(folder / name, model), expected, rtol=0, atol=0)


def test_text_where_the_model_takes_numbers(folder, capsys):
    numpy.savez("text.npz", input=["a"] * 8, gate=numpy.ones((8, 1), "f"))
    assert "no tensor of numbers" in run(capsys, "quantize model.pt2 text.npz --target xnnpack -o q.pt2")[2]


@pytest.mark.parametrize("name", ["model.pt2", "data.npz", "data.pt"])
def test_one_wrong_bit_is_found(folder, capsys, name):
    with zipfile.ZipFile(name) as archive:
        numbers = archive.read(next(each for each in archive.namelist() if re.search("weight_0|input|data/0", each)))
    whole = bytearray((folder / name).read_bytes())
    whole[whole.index(numbers) + len(numbers) - 4] ^= 1
    (folder / name).write_bytes(whole)
    line = f"quantize model.pt2 {name if 'data' in name else 'data.pt'} --target xnnpack -o q.pt2"
    status, _, err = run(capsys, line)
    assert status == 2 and f"{name} is damaged" in err and "checksum" in err


def test_a_model_cut_anywhere_is_called_cut_short(folder, capsys):
    whole = (folder / "model.pt2").read_bytes()
    for end in range(len(whole) - 1, 4, -len(whole) // 25):
        (folder / "cut.pt2").write_bytes(whole[:end])
        assert "cut short" in run(capsys, "check cut.pt2 --target xnnpack")[2]


def test_a_tilde_is_the_home_folder(folder, capsys, monkeypatch):
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.chdir(folder.parent)
    Recipe(format_version=1, target="xnnpack", effort="low").save("~/r.toml")
    line = "quantize ~/model.pt2 ~/data.npz --recipe=~/r.toml --report=~/r.json --save-recipe=~/s.toml -o"
    assert run(capsys, f"{line} ~/q.pt2")[0] == 0
    assert (Recipe.load("~/s.toml").effort, Report.load("~/r.json").scheme) == ("low", "8a8w")
    assert (folder / "q.pt2").exists()
    assert "is an input" in run(capsys, f"{line} {folder}/model.pt2")[2]


def test_a_replaced_file_keeps_its_mode_and_its_link(tmp_path):
    file, link = tmp_path / "file", tmp_path / "link"
    before = os.umask(0o027)
    try:
        write_atomically(file, b"old")
    finally:
        os.umask(before)
    assert file.stat().st_mode & 0o777 == 0o640
    file.chmod(0o600)
    link.symlink_to(file)
    write_atomically(link, b"new")
    assert (link.is_symlink(), file.read_bytes(), file.stat().st_mode & 0o777) == (True, b"new", 0o600)


def test_a_program_is_lowered_on_real_data_of_the_exported_shape(folder, capsys, monkeypatch):
    example, sizes = (torch.ones(12, 3, 8), torch.ones(12, 3, 1)), [dict.fromkeys((0, 1), torch.export.Dim.AUTO)] * 2
    torch.export.save(torch.export.export(Model().eval(), example, dynamic_shapes=sizes), "open.pt2")
    torch.save(data := [torch.randn(16, 5, 8), torch.rand(16, 5, 1)], "tokens.pt")
    calls, lower = [], api.lowering.compiled
    monkeypatch.setattr(api.lowering, "compiled", lambda *args, **kwargs: calls.append(args) or lower(*args, **kwargs))
    assert run(capsys, "quantize open.pt2 tokens.pt --target xnnpack --effort low -o q.pte")[0] == 0
    rows = [*range(8), *range(4)]
    torch.testing.assert_close(calls[0][1].tensors(), [each[rows, :3] for each in data], rtol=0, atol=0)


def test_what_lowering_finds_is_shown_and_strict_refuses_it(folder, capsys, monkeypatch):
    monkeypatch.setattr(XnnpackProgram, "trial", lambda self, calls: [torch.full((4, 4), 99.0)] * len(calls))
    status, out, _ = run(capsys, "quantize model.pt2 data.pt --target xnnpack --effort low -o q.pte --report r.json")
    assert status == 0 and "departure" in out
    assert "departure" in [found.kind for found in Report.load("r.json").diagnostics]
    Recipe(format_version=1, target="xnnpack", effort="low", strict=True).save("r.toml")
    status, _, err = run(capsys, "quantize model.pt2 data.pt --recipe r.toml -o strict.pte")
    assert status == 2 and "strict=True" in err and not (folder / "strict.pte").exists()


def test_quantize_writes_onnx(folder, capsys):
    status, _, _ = run(capsys, "quantize model.pt2 data.npz --target onnxruntime --effort low -o model.onnx --strict")
    data = {name: values[:4] for name, values in numpy.load("data.npz").items()}
    (output,) = onnxruntime.InferenceSession("model.onnx").run(None, data)
    model, inputs = torch.export.load("model.pt2").module(), tuple(map(torch.from_numpy, data.values()))
    assert status == 0 and decibels(model, lambda *_: torch.from_numpy(output), inputs) > 25


@pytest.mark.long
def test_an_arm_program_with_integers_and_a_memory_mode(folder, capsys):
    status, out, _ = run(capsys, "quantize model.pt2 data.npz --target tosa --effort low --integer-io -o t.pte")
    assert status == 0 and " int8[4, 8], gate int8[4, 1]" in out and "Integer output 0: int8" in out
    status, out, _ = run(capsys, "evaluate model.pt2 t.pte data.npz --json")
    assert status == 0 and json.loads(out)["outputs"][0]["sqnr"] > 30

    assert run(capsys, "quantize model.pt2 data.npz --target ethos-u:u85-256 --effort low -o result")[0] == 0
    options = "--integer-io --memory-mode Shared_Sram --system-config Ethos_U85_SYS_DRAM_High"
    status, out, _ = run(capsys, f"lower result -o u.pte {options} --report r.json")
    assert status == 0 and "Ethos_U85_SYS_DRAM_High in the memory mode Shared_Sram" in out
    ports = Report.load("r.json").program.integer_ports
    assert [(port.side, port.position) for port in ports] == [("input", 0), ("input", 1), ("output", 0)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--target ethos-u:u55-128 -o m.pte --memory-mode Sram", "no memory mode 'Sram'. Choose from 'Sram_Only'"),
        ("--target ethos-u:u55-128 -o result --memory-mode Sram_Only", "only shapes a .pte file"),
        (
            "--target tosa -o m.pte --system-config Ethos_U65_High_End",
            "--system-config is for an Ethos-U, not for tosa",
        ),
        ("--target xnnpack -o m.pte --integer-io", "--integer-io is for HTP, Arm and LiteRT"),
    ],
)
def test_options_for_the_compiler_are_checked_before_the_work(folder, capsys, options, message):
    status, _, err = run(capsys, f"quantize model.pt2 data.npz {options}")
    assert status == 2 and message in err and "% done" not in err
