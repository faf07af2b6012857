"""No file holds a calibration sample or a local path, and the input that stands in for a sample is valid."""

from pathlib import Path

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import opquant
from opquant.api.result import samples_of
from opquant.cli import main
from opquant.core.files import without_folders
from opquant.export.made_up import sketch_of, tensor_from
from tests.helpers import Net, batches, quantized


def assert_private(folder, samples):
    files = [file for file in folder.rglob("*") if file.is_file()]
    secrets = [str(each).encode() for each in (folder.parent, Path(__file__).parents[2], Path(torch.__file__).parent)]
    secrets += [row.numpy().tobytes() for row in samples]
    assert files and not [file.name for file in files if any(secret in file.read_bytes() for secret in secrets)]


def test_the_command_writes_no_sample_and_no_path(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = Net(lambda m, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (m.fc(x),)), fc=nn.Linear(8, 8))
    private = torch.randn(16, 8)
    torch.export.save(torch.export.export(model, (private[:4],)), "m.pt2")
    numpy.savez("d.npz", private.numpy())
    outputs = "-o out/result -o out/q.pt2 --report out/r.json --report out/r.html --save-recipe out/r.toml"
    assert main(f"quantize {tmp_path}/m.pt2 d.npz --target xnnpack --effort low {outputs}".split()) == 0
    assert_private(tmp_path / "out", private)
    capsys.readouterr()
    assert main(["diagnose", "out/result"]) == 0
    assert capsys.readouterr().out.startswith("These figures are for a made-up input")
    assert main(["diagnose", "out/result", "d.npz"]) == 0
    assert "made-up" not in capsys.readouterr().out


def remembering(width):
    def body(self, x):
        earlier = self.last.clone()
        self.last.copy_(x)
        return self.fc(x + earlier)

    return Net(body, fc=nn.Linear(width, width), last=torch.zeros(4, width)), batches((4, width), count=5)


def test_what_calls_wrote_to_a_buffer_is_not_saved(tmp_path):
    model, data = remembering(8)
    model.name_or_path = str(tmp_path / "models" / "mine")
    result = quantized(model, data, target="xnnpack", work_dir=tmp_path / "out/work")
    first = result.module(*data[0])
    result.save(tmp_path / "out/result")
    assert_private(tmp_path / "out", torch.cat([*(x for (x,) in data), result.module.last]))
    loaded = opquant.load(tmp_path / "out/result")
    assert result.module.last.any() and torch.equal(loaded.module(*data[0]), first)
    assert loaded.report.run.model == "mine"


def test_ascend_s_files_hold_no_sample_and_no_path(tmp_path):
    model, data = remembering(32)
    result = quantized(model, data, target="ascend:910B", effort="low")
    program = opquant.lower(result.module, data[0], target="ascend:910B", verify=False)
    program.run(*data[1])
    program.save(tmp_path / "out/model.pt2")
    program.save_for_npu(tmp_path / "out")
    assert_private(tmp_path / "out", [*data[0][0], *data[1][0]])


@pytest.mark.parametrize(
    ("reason", "kept"),
    [
        ("cannot import 'a' from 'b' (/home/ann/env/b.py)", "cannot import 'a' from 'b' (b.py)"),
        ("/Users/Ann Lee/lib/a.so needs /opt/b.so: no file", "a.so needs b.so: no file"),
        (r"load C:\Users\Ann Lee\model.onnx failed", "load model.onnx failed"),
        *((text, text) for text in ("x / 2 / y", "1/2/3 and/or a/b/c", "see https://example.org/a/b", "f(x)/a/b")),
    ],
)
def test_a_finding_quotes_no_path(reason, kept):
    assert opquant.Diagnostic("node", "", reason, "", "note").reason == kept


@pytest.mark.parametrize(
    ("name", "kept"),
    [
        ("timm/resnet18.a1_in1k", "timm/resnet18.a1_in1k"),
        ("hf-hub:timm/resnet18", "hf-hub:timm/resnet18"),
        ("Sequential", "Sequential"),
        *((path, "bert") for path in ("/home/ann/bert/", "/bert", "~/bert", "../bert", "a/b/bert", "mine/bert")),
        *((path, "bert") for path in ("C:\\Users\\ann\\bert", "ann\\bert", "local-dir:/home/ann/bert")),
    ],
)
def test_a_model_s_name_loses_its_folders(tmp_path, monkeypatch, name, kept):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine/bert").mkdir(parents=True)
    assert without_folders(name) == kept


def test_the_made_up_input_is_valid_and_the_same_at_each_load(tmp_path):
    def body(self, ids, positions, ignored, last, x, gain):
        hidden = self.words(ids) + self.places(positions) + x
        hidden = self.attention(hidden, hidden, hidden, key_padding_mask=ignored)[0] * gain
        return hidden.gather(1, last.view(-1, 1, 1).expand(-1, 1, 8))

    parts = {"words": nn.Embedding(50, 8), "places": nn.Embedding(14, 8)}
    model = Net(body, attention=nn.MultiheadAttention(8, 2, batch_first=True), **parts)
    data = []
    for length in (5, 12, 9):
        lengths, places = torch.tensor([length, 2]), torch.arange(length).repeat(2, 1)
        ids, x = torch.randint(3, 50, (2, length)), 10 + torch.rand(2, length, 8)
        data.append((ids, places + 2, places >= lengths[:, None], lengths - 1, x, 0.5))
    result = quantized(model, data, target="xnnpack", effort="low")
    assert not samples_of(result).example_is_made_up
    result.save(tmp_path / "first")
    state = torch.get_rng_state()
    loaded = opquant.load(tmp_path / "first")
    assert torch.equal(state, torch.get_rng_state())
    loaded.save(tmp_path / "second")
    example, again = samples_of(loaded).example.args, samples_of(opquant.load(tmp_path / "second")).example.args
    torch.testing.assert_close(example, again, rtol=0, atol=0)
    assert [(x.shape, x.dtype) for x in example[:-1]] == [(x.shape, x.dtype) for x in data[0][:-1]]
    assert model(*example).isfinite().all() and torch.equal(loaded.module(*example), result.module(*example))
    assert 10 <= example[4].min() < example[4].max() <= 11 and not torch.equal(example[0], data[0][0])


def made_like(*samples):
    return tensor_from(sketch_of(samples), samples[0].shape, samples[0].dtype, 0)


def test_patterns_that_a_model_relies_on_are_kept():
    padded = torch.arange(8) < torch.tensor([[2], [3]])
    assert made_like(padded.long()).tolist() == [[1] * 6 + [0] * 2] * 2
    assert made_like(padded.flip(1)).tolist() == [[False] * 6 + [True] * 2] * 2
    assert made_like(torch.where(padded, 0, -torch.inf)).tolist() == [[0] * 6 + [-torch.inf] * 2] * 2
    assert made_like(torch.arange(4, 8), torch.arange(8, 12)).tolist() == [4, 5, 6, 7]
    offsets, lengths = made_like(torch.tensor([0, 3, 3, 9])), made_like(torch.tensor([9, 9, 4, 1]))
    assert offsets[0] == 0 and (offsets.diff() >= 0).all() and lengths[0] == 9 and (lengths.diff() <= 0).all()
    assert made_like(torch.tensor([2, 0, 3, 1, 4])).sort().values.tolist() == [0, 1, 2, 3, 4]
    assert made_like(torch.tensor([3.0, 3.0, 90.0, 7.0])).frac().eq(0).all()
    assert made_like(torch.randn(4, 8, dtype=torch.complex64)).imag.std() > 0.3


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.data(), st.sampled_from([torch.bool, torch.uint8, torch.int32, torch.int64, torch.float16, torch.float32]))
def test_a_made_up_tensor_lies_within_its_samples(data, dtype):
    if dtype.is_floating_point:
        numbers = st.floats(-(2.0**15), 2.0**15, width=torch.finfo(dtype).bits)
    else:
        numbers = st.booleans() if dtype is torch.bool else st.integers(torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    shape = torch.Size(data.draw(st.lists(st.integers(0, 4), max_size=3)))
    values = data.draw(st.lists(numbers, min_size=shape.numel(), max_size=shape.numel()))
    made = made_like(torch.tensor(values, dtype=dtype).view(shape))
    assert (made.shape, made.dtype) == (shape, dtype)
    assert all(min(values) <= each <= max(values) for each in made.flatten().tolist())
