"""A program updates the inputs that its model writes, as the converted graph does."""

import copy

import onnxruntime
import pytest
import torch
from torch import nn

import opquant
from opquant.analysis.metrics import sqnr
from tests.helpers import TARGET, Net, batches, quantized


def writer():
    def body(s, x, total, cache, returned):
        y = s.fc(x)
        cache[:, 8:] = y[:, :8]
        total.add_(y)
        return s.out(total + cache), returned.mul_(y)

    return Net(body, fc=nn.Linear(16, 16), out=nn.Linear(16, 16))


def assert_writes_alike(model, run, example):
    wanted, got = copy.deepcopy(example), list(copy.deepcopy(example))
    got[2] = got[2].T.contiguous().T  # the caller's strides are its own affair
    with torch.no_grad():
        results = zip(model(*wanted), run(*got), strict=True)
    assert min(sqnr(*pair) for pair in (*results, *zip(wanted, got, strict=True))) > 25
    assert got[0].equal(example[0])


@pytest.mark.parametrize(
    "target",
    [
        "xnnpack",
        "onnxruntime",
        "ascend:910B",
        *(pytest.param(each, marks=pytest.mark.long) for each in (TARGET, "tosa")),
    ],
)
def test_a_program_writes_its_inputs(target):
    model, data = writer(), batches(*[(4, 16)] * 4)
    before = copy.deepcopy(data[0])
    module = quantized(model, data, "8a8w", target, effort="low").module
    program = opquant.lower(module, data[0], target=target, strict=True)
    assert program.fallbacks == [] or target == "xnnpack"
    assert all(map(torch.equal, before, data[0]))
    assert_writes_alike(model, module, data[1])
    assert_writes_alike(model, program.run, data[1])


@pytest.mark.long
def test_a_written_input_stays_float_among_integer_ones():
    model, data = writer(), batches(*[(4, 16)] * 4)
    module = quantized(model, data, effort="low").module
    program = opquant.lower(module, data[0], target=TARGET, integer_io=True, strict=True)
    first, *others = program.input_encodings
    assert others == [None] * 3
    x, *written = copy.deepcopy(data[1])
    program.run(first.quantize(x).to(torch.uint8), *written)
    model(*data[1])
    assert min(map(sqnr, data[1][1:], written)) > 25


@pytest.mark.parametrize("target", ["xnnpack", pytest.param(TARGET, marks=pytest.mark.long)])
def test_written_inputs_beside_a_written_buffer(target):
    def body(s, x, total):
        total.add_(s.state.add_(s.fc(x)))
        return total * 2

    model, data = Net(body, fc=nn.Linear(16, 16), state=torch.zeros(4, 16)), batches((4, 16), (4, 16))
    module = quantized(model, data, target=target, effort="low").module
    program, wanted = opquant.lower(module, data[0], target=target, strict=True), copy.deepcopy(data[1])
    assert sqnr(module(*wanted), program.run(*data[1])) > 25 and sqnr(wanted[1], data[1][1]) > 25


def test_an_onnx_file_returns_the_new_contents_of_a_written_input(tmp_path):
    model, x = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4)).eval(), torch.randn(2, 4)
    program = opquant.export_onnx(model, x, tmp_path / "model.onnx", strict=True)
    assert program.output_names == ["output", "input_out"]
    (contents,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["input_out"], {"input": x.numpy()})
    assert x.min() < 0 and torch.from_numpy(contents).equal(x.relu())
