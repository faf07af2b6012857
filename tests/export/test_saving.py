import collections
import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

import opquant
from opquant import QuantizationError
from opquant.api.result import samples_of
from opquant.export import folder as folders
from opquant.export import values
from tests.export import stored
from tests.helpers import TARGET, Net, batches, decibels, quantized, randomized, same_graph, seq

SAMPLE = Path(__file__).parent / "result_1"
EXPECTED = [-0.355, -0.1464, 0.0554, 0.2704, -0.2377, -0.0067, -0.0892, -0.174]


def small():
    return quantized(seq(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 4)), batches((16, 8), count=5), "8a4w")


def encoder():
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = randomized(transformers.AutoModel.from_config(transformers.BertConfig(intermediate_size=64, **sizes)))
    masks = [(torch.arange(length) < torch.tensor([[length], [5]])).long() for length in (8, 9, 10, 11, 12)]
    return model, [{"input_ids": torch.randint(64, mask.shape), "attention_mask": mask} for mask in masks]


@pytest.mark.parametrize(("target", "scheme"), [(TARGET, "8a4w"), ("xnnpack", "8a8w_dynamic")])
def test_a_loaded_result_is_the_saved_one(tmp_path, target, scheme):
    model, data = encoder()
    result = quantized(model, data, scheme, target, promote=0.1, spare_bits=1)
    result.save(tmp_path / "new" / "result")
    loaded = opquant.load(tmp_path / "new" / "result")
    assert (loaded.report, loaded.recipe, loaded.diagnostics) == (result.report, result.recipe, result.diagnostics)
    assert loaded.encodings == result.encodings and same_graph(loaded.module, result.module)
    assert torch.equal(loaded.module(**data[3]).pooler_output, result.module(**data[3]).pooler_output)
    ours, theirs = (opquant.diagnose(model, each.module, data[:1], target=target) for each in (loaded, result))
    assert ours == theirs and math.isfinite(min(layer.weights for layer in ours.layers))
    trained = [opquant.prepare(each, data[0], target=target, qat=True) for each in (loaded, result)]
    assert [list(each.state_dict()) for each in trained].count(list(trained[0].state_dict())) == 2
    for each in trained:
        each(**data[1]).pooler_output.sum().backward()
    assert same_graph(*map(convert_pt2e, trained))


ELSEWHERE = """
import sys, torch, opquant
result = opquant.load(sys.argv[1])
program = opquant.lower(result.module, {"x": torch.ones(1, 8)}, target="xnnpack", strict=True)
print(program.run(x=torch.ones(1, 8))[0].flatten().tolist())
"""


@pytest.mark.long
def test_another_process_lowers_it(tmp_path):
    pair = collections.namedtuple("Pair", "scores state")

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc, self.state = nn.Linear(8, 4), nn.Buffer(torch.zeros(4))

        def forward(self, x):
            return pair(self.fc(x), self.state.add_(1) * 1)

    result = quantized(Model().eval(), [{"x": x} for (x,) in batches((4, 8))], target="xnnpack", effort="low")
    result.save(tmp_path)
    done = subprocess.run([sys.executable, "-c", ELSEWHERE, tmp_path], capture_output=True, text=True, check=True)
    expected = result.module(x=torch.ones(1, 8)).scores.flatten().tolist()
    assert json.loads(done.stdout.splitlines()[-1]) == pytest.approx(expected, abs=0.03)
    assert "plain dicts and tuples in the place of" in done.stderr


def test_control_flow_halves_and_fixed_shapes_survive(tmp_path):
    model = Net(lambda s, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (s.fc(x),)), fc=nn.Linear(8, 8)).half()
    result = quantized(model, [(x.half(),) for (x,) in batches((1, 8))])
    result.save(tmp_path)
    loaded = opquant.load(tmp_path)
    assert decibels(result.module, loaded.module, (torch.ones(1, 8),)) == math.inf
    assert (
        decibels(
            result.module,
            opquant.prepare(loaded, torch.ones(1, 8), target=TARGET, qat=True).eval(),
            (torch.ones(1, 8),),
        )
        > 40
    )
    with pytest.raises(AssertionError, match=r"takes the shape \[1, 8\]"):
        loaded.module(torch.ones(2, 8))


def test_a_result_of_format_version_1_opens_whole():
    result, x = opquant.load(SAMPLE), torch.linspace(-1, 1, 16).view(2, 8)
    assert result.module(x).flatten().tolist() == pytest.approx(EXPECTED, abs=1e-3)
    assert result.recipe.steps and result.report.outputs[0].sqnr > 15 and "0.weight" in result.encodings
    assert decibels(result.module, convert_pt2e(opquant.prepare(result, x, target=TARGET, qat=True)), (x,)) > 60


def test_a_result_of_format_version_1_has_its_batch_and_does_not_pass_it_on(tmp_path):
    result = opquant.load(folder := SAMPLE.with_name("result_1_with_batch"))
    (batch,) = samples_of(result).example.tensors()
    assert not samples_of(result).example_is_made_up and torch.equal(batch, folders.read(folder)[1]["example-0"])
    result.save(tmp_path)
    again = opquant.load(tmp_path)
    assert samples_of(again).example_is_made_up and samples_of(again).example.tensors()[0].shape == batch.shape
    assert same_graph(again.module, result.module) and again.report == result.report
    written = b"".join(file.read_bytes() for file in tmp_path.iterdir())
    assert not any(row.numpy().tobytes() in written for row in batch)


def test_a_result_of_format_version_2_opens_whole():
    result, inputs = opquant.load(stored.FOLDER), stored.batches()[0]
    assert decibels(stored.model(), result.module, inputs) > 25
    assert result.recipe.target == "xnnpack" and result.report.outputs and "fc.weight" in result.encodings
    ids, mask, gain = samples_of(result).example.tensors()
    assert [each.shape for each in (ids, mask, gain)] == [each.shape for each in inputs]
    assert samples_of(result).example_is_made_up and result.module(ids, mask, gain).isfinite().all()
    with pytest.raises(AssertionError, match="<= 32"):
        result.module(ids.repeat(1, 9), mask.repeat(1, 9), gain)


@pytest.mark.parametrize("name", ["men's", '6" pipe', "a\\b", "a\nb", "größe", "ﬁ", "class", "a#b", "a b/c", "graph"])
def test_any_name_of_a_module_survives(tmp_path, name):
    model, data = nn.Sequential(collections.OrderedDict({name: nn.Linear(8, 8)})).eval(), batches((4, 8), count=2)
    result = quantized(model, data, effort="low")
    result.save(tmp_path)
    loaded = opquant.load(tmp_path)
    assert decibels(model, loaded.module, data[0]) > 25
    assert loaded.encodings == result.encodings and loaded.report.ops[0].module == name


def test_a_loaded_result_does_not_depend_on_its_files(tmp_path):
    shutil.copytree(SAMPLE, tmp_path / "result")
    loaded = opquant.load(tmp_path / "result")
    for file in (tmp_path / "result").iterdir():
        with file.open("r+b") as opened:
            opened.write(bytes(file.stat().st_size))
    assert same_graph(loaded.module, opquant.load(SAMPLE).module)


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-1], lambda data: data[:-40] + bytes([data[-40] ^ 1]) + data[-39:], None]
)
@pytest.mark.parametrize("pattern", ["document-*", "tensors-*", "opquant-result.json"])
def test_a_damaged_file_is_named(tmp_path, pattern, damage):
    for file in SAMPLE.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    (file,) = tmp_path.glob(pattern)
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    with pytest.raises(QuantizationError, match=file.name if pattern.endswith("*") else "opquant-result.json|damaged"):
        opquant.load(tmp_path)


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / folders.MANIFEST).write_text('{"format_version": 3}')
    with pytest.raises(QuantizationError, match="Upgrade"):
        opquant.load(tmp_path)


@pytest.mark.parametrize("field", ["name", "target"])
def test_text_in_a_file_does_not_become_code(tmp_path, field):
    document, tensors = folders.read(SAMPLE)
    node = next(node for node in document["converted"]["nodes"] if node["op"] == "call_function")
    node[field] = "print('hello')"
    folders.write(tmp_path, document, tensors)
    with pytest.raises(QuantizationError, match="hello"):
        opquant.load(tmp_path)


def test_a_failed_save_leaves_the_earlier_result_and_other_files(tmp_path, monkeypatch):
    def full(*args):
        raise OSError("No space left on device")

    first, second = small(), small()
    first.save(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    with monkeypatch.context() as patch, pytest.raises(QuantizationError, match="No space left"):
        patch.setattr("safetensors.torch.save_file", full)
        second.save(tmp_path)
    assert same_graph(opquant.load(tmp_path).module, first.module)
    second.save(tmp_path)
    assert same_graph(opquant.load(tmp_path).module, second.module)
    assert len(list(tmp_path.iterdir())) == 4 and (tmp_path / "notes.txt").exists()


LEAVES = st.none() | st.booleans() | st.integers() | st.text() | st.floats(allow_nan=False)


@given(
    st.recursive(
        LEAVES | st.sampled_from([torch.int8, torch.strided, torch.channels_last]),
        lambda inner: st.lists(inner) | st.tuples(inner, inner),
    )
)
def test_arguments_survive_json(argument):
    assert repr(values.from_json(json.loads(json.dumps(values.to_json(argument), allow_nan=False)), {})) == repr(
        argument
    )
