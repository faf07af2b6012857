"""The bundle of a backend from outside, whose file has a format and an order of its own."""

import dataclasses
import json
import pickle
import runpy
import shutil
from pathlib import Path

import numpy
import pytest
import torch
from torch import nn

import opquant
from opquant import QuantizationError, targets
from opquant.bundle import manifest, readme
from opquant.cli import main
from opquant.runtimes import Contents, DeviceCheck, Library, Lowering, Packaging, SimulatorError, Slot, Slots, on_device
from tests.bundle import app

SAMPLE = Path(__file__).with_name("manifest_1.json")


class Mixing(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 4, 1)

    def forward(self, image, other):
        return {"scores": (scores := self.conv(image - 2 * other)), "best": scores.argmax(1)}


class Program:
    delegates, fallbacks, runs = 1, (), True

    def __init__(self, module):
        self.module = module

    def run(self, *args):
        if not self.runs:
            raise SimulatorError("only a device runs it")
        return self.module(*args)

    def save(self, path):
        Path(path).write_bytes(pickle.dumps("weights"))


class Backwards(Packaging):
    def contents(self, file):
        image = {"dtype": torch.float32, "shape": (1, 2, 3, 3), "dim_order": (0, 2, 3, 1)}
        outputs = [Slot(1, torch.int64, (1, 3, 3)), Slot(0, torch.float32, (1, 4, 3, 3))]
        return Contents(
            [Library("lite", "runtime", "2.4")], {"forward": Slots([Slot(1, **image), Slot(0, **image)], outputs)}
        )

    def device_check(self, file, calls, text):
        return DeviceCheck([on_device("./runner", file.name, *(given.file for given in calls[0].inputs))])


class Lite(Lowering):
    def compile(self, module, example, options):
        return Program(module)

    def packaging(self, options):
        return Backwards("lite", ".lite")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    torch.manual_seed(0)
    batches = [(torch.randn(1, 2, 3, 3), torch.randn(1, 2, 3, 3)) for _ in range(12)]
    result = opquant.quantize(Mixing().eval(), batches, target="xnnpack", scheme="8a8w", effort="low")
    result.save(folder := tmp_path_factory.mktemp("result"))
    return folder, result, batches


@pytest.fixture
def lower(made, tmp_path, monkeypatch, capsys):
    lite = dataclasses.replace(targets.get_target("xnnpack"), lowering=Lite())
    monkeypatch.setattr("opquant.api.result.get_target", lambda name: lite)
    monkeypatch.chdir(tmp_path)
    return lambda *more: (main(["lower", str(made[0]), "--bundle", "app", *more]), capsys.readouterr().err)


def contents(folder="app"):
    return {path.as_posix(): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_the_manifest_has_the_file_s_order_and_layout_and_its_check_tells_right_from_wrong(made, lower):
    assert lower()[0] == 0
    own = json.loads(Path("app/manifest.json").read_text())
    (method,), module = own["methods"], made[1].module
    assert [port["name"] for port in method["inputs"] + method["outputs"]] == ["other", "image", "best", "scores"]
    assert (own["program"]["file"], method["inputs"][0]["layout"]) == ("model.lite", "channels-last")
    assert "reference/forward/input_1.bin" in own["check"]["commands"][0] and not own["check"]["notes"]
    other, image = (torch.from_numpy(app.stored(Path("app"), port)) for port in method["inputs"])

    def status(outputs):
        return app.checked(Path("app"), method, [outputs["best"].numpy(), outputs["scores"].numpy()])

    right = module(image, other)
    assert (status(right), status(module(other, image))) == (0, 1)
    assert status(right | {"scores": right["scores"] + made[1].encodings["conv2d"].scale}) == 0
    assert (
        status(right | {"scores": right["scores"] * torch.nan}) == status(right | {"best": right["best"][:, 1:]}) == 1
    )
    assert app.checked(Path("app"), method, []) == 2
    check, joined = runpy.run_path("app/check.py")["main"], Path("joined.bin")
    both = b"".join(Path("app", port["reference"]["file"]).read_bytes() for port in method["outputs"])
    for data, wanted in ((both, 0), (both + b"1234", 1), (both[::-1], 1)):
        joined.write_bytes(data)
        assert check(["forward", str(joined)]) == wanted


def test_the_reference_holds_no_value_of_the_user_s_data(made, lower):
    data = {name: torch.cat(own) for name, own in zip(("image", "other"), zip(*made[2], strict=True), strict=True)}
    torch.save(data, "data.pt")
    assert lower("data.pt")[0] == 0
    for place in (0, 1):
        values = numpy.fromfile(f"app/reference/forward/input_{place}.bin", "float32")
        inner = values[(values > values.min()) & (values < values.max())]  # a saved result holds the extremes too
        assert len(inner) > 12 and not numpy.isin(inner, torch.cat(list(data.values()))).any()


def test_a_program_that_needs_a_device_expects_what_its_graph_gives(lower, monkeypatch):
    monkeypatch.setattr(Program, "runs", False)
    assert lower()[0] == 0
    own = manifest.read(Path("app/manifest.json"))
    assert (own.methods[0].expected_from, own.verdict.standing) == ("graph", "unverified")


def test_a_check_that_would_miss_a_swap_says_so(lower, monkeypatch):
    monkeypatch.setattr("opquant.export.made_up.tensor_from", lambda sketch, shape, dtype, seed: torch.ones(shape))
    assert lower()[0] == 0
    assert "would not notice a swap of image and other" in Path("app/README.md").read_text()


def test_a_second_bundle_replaces_only_the_first(lower):
    assert lower()[0] == 0
    first = contents()
    for name in ("notes.txt", "reference/mine.bin"):
        Path("app", name).write_text("mine")
    listed = json.loads(first["app/manifest.json"])
    Path("app/old").mkdir()
    shutil.copy("app/model.lite", "app/old/model.bin")
    listed["files"]["old/model.bin"] = listed["files"]["model.lite"]
    Path("app/manifest.json").write_text(json.dumps(listed))
    assert lower()[0] == 0
    assert contents() == first | {"app/notes.txt": b"mine", "app/reference/mine.bin": b"mine"}
    assert not Path("app/old").exists()


@pytest.mark.parametrize("name", ["README.md", "manifest.json", "model.lite", "reference", "tokenizer/vocab.txt"])
def test_a_file_of_the_user_s_is_refused_before_the_work(lower, monkeypatch, name):
    monkeypatch.setattr(Lite, "compile", None)
    Path("app", name).parent.mkdir(parents=True)
    Path("app", name).write_text("{}")
    status, err = lower()
    assert status == 2 and "would replace" in err and contents() == {f"app/{name}": b"{}"}


@pytest.mark.parametrize(("target", "name"), [("xnnpack", "model.bpte"), ("onnxruntime", "test_data_set_0/input_0.pb")])
def test_a_file_in_the_place_of_a_runner_s_is_refused_before_the_work(tmp_path, capsys, target, name):
    (file := tmp_path / "app" / name).parent.mkdir(parents=True)
    file.write_text("mine")
    status = main(["quantize", "unread.pt2", "unread.pt", "--target", target, "--bundle", str(tmp_path / "app")])
    assert status == 2 and "would replace" in capsys.readouterr().err and file.read_text() == "mine"


def test_an_edited_bundle_is_refused_before_the_work(lower, monkeypatch):
    assert lower()[0] == 0
    edited = next(Path("app/reference").rglob("*.bin"))
    edited.write_text("mine")
    monkeypatch.setattr(Lite, "compile", None)
    status, err = lower()
    assert status == 2 and f"would replace {edited}" in err and edited.read_text() == "mine"


def test_an_edited_file_is_kept_and_a_manifest_reaches_nothing_outside(lower):
    assert lower()[0] == 0
    Path("app/README.md").write_text("My own notes")
    assert lower()[0] == 2 and Path("app/README.md").read_text() == "My own notes"
    Path("app/README.md").unlink()
    shutil.copy("app/model.lite", "outside")
    listed = json.loads(Path("app/manifest.json").read_text())
    listed["files"]["../outside"] = listed["files"]["model.lite"]
    Path("app/manifest.json").write_text(json.dumps(listed))
    assert lower()[0] == 2 and Path("outside").exists()
    assert "overwrite each other" in lower("--report", "app/manifest.json")[1]


@pytest.mark.parametrize("failing", ["new/check.py", "new/manifest.json", "app/README.md"])
def test_a_failure_leaves_the_earlier_bundle_or_no_folder(lower, monkeypatch, failing):
    replace = Path.replace

    def fail(source, target):
        if source.as_posix().endswith(failing):
            raise KeyboardInterrupt
        return replace(source, target)

    if failing.startswith("new"):
        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", fail)
            assert lower()[0] == 130 and not Path("app").exists()
    assert lower()[0] == 0
    first = contents()
    monkeypatch.setattr(Program, "save", lambda self, path: Path(path).write_bytes(b"other weights"))
    monkeypatch.setattr(Path, "replace", fail)
    assert lower()[0] == 130 and contents() == first


@pytest.mark.long
def test_an_output_that_is_the_bundle_s_program_arrives_with_the_bundle(made, tmp_path, monkeypatch):
    def interrupted(manifest):
        raise KeyboardInterrupt

    command = ["lower", str(made[0]), "--bundle", str(tmp_path), "-o", str(file := tmp_path / "model.pte")]
    file.write_bytes(b"earlier")
    with monkeypatch.context() as patch:
        patch.setattr("opquant.bundle.readme.text_of", interrupted)
        assert main(command) == 130 and file.read_bytes() == b"earlier"
    assert main(command) == 0 and file.stat().st_size > 1000


def test_a_packaging_that_contradicts_the_graph_writes_nothing(lower, monkeypatch):
    monkeypatch.setattr(Backwards, "contents", lambda self, file: Contents(methods={"forward": Slots([], [])}))
    status, err = lower()
    assert status == 2 and "other inputs" in err and not Path("app").exists()


def test_format_1_still_opens_and_is_written_back_as_it_was(tmp_path):
    own = manifest.read(SAMPLE)
    assert [port.name for port in own.methods[0].inputs] == ["input_ids", "attention_mask", "token_type_ids"]
    assert json.loads(own.to_json()) == json.loads(SAMPLE.read_text())
    (newer := tmp_path / "manifest.json").write_text(json.dumps(json.loads(own.to_json()) | {"format_version": 2}))
    with pytest.raises(QuantizationError, match="Upgrade opquant"):
        manifest.read(newer)


def test_a_model_s_name_stays_text_in_the_readme():
    own = manifest.read(SAMPLE).model_copy(update={"model": "<img src=x>\n# [a](b)"})
    assert readme.text_of(own).startswith(r"# \<img src=x\> # \[a\](b) for xnnpack")
