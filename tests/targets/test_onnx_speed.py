"""The profile of an ONNX program, and the choices that make a mobile net's file fast. No test compares times."""

import collections
import json
import tempfile

import onnx
import pytest
import torch
from torch import nn

import opquant
from opquant.backend import Inputs
from opquant.runtimes import OpTime, SimulatorError, cpu_name
from opquant.targets.onnx.timing import op_times
from tests.helpers import TARGET, Net, batches, decibels, quantized, seq


def kernels(program):
    return collections.Counter(op.name for op in program.profile().ops)


def test_a_profile_names_the_kernels_and_their_modules(tmp_path, monkeypatch):
    model, data = seq(nn.Conv2d(8, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 4)), batches((2, 8, 4, 4))
    module = quantized(model, data, target="onnxruntime", effort="low").module
    program, plain = (opquant.lower(graph, data[0], target="onnxruntime") for graph in (module, model))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    profile = program.profile()
    assert profile.milliseconds > 0 and profile.cpu == cpu_name()
    layers = [(op.name, op.module) for op in profile.ops if op.name in ("QLinearConv", "QGemm")]
    assert layers == [("QLinearConv", "0"), ("QGemm", "3")]
    in_float = [op for op in plain.profile().ops if op.name.endswith(("Conv", "Gemm"))]
    assert [op.module for op in in_float] in (["0", "3"], ["1", "3"])  # a fused conv may take its ReLU's name
    assert not any(tmp_path.iterdir())
    assert [op.name for op in program.profile(*data[1]).ops].count("QGemm") == 1
    (logits,) = program.timed_call(Inputs(data[1], {}))()
    assert torch.from_numpy(logits).equal(program.run(*data[1]))
    with pytest.raises(opquant.QuantizationError, match="cannot run the file on these inputs"):
        program.profile(torch.randn(2, 7, 4, 4))


def test_a_profile_takes_what_run_takes_and_writes_no_input():
    model = Net(lambda s, x, total: s.fc(total.add_(x)), fc=nn.Linear(8, 8)).bfloat16()
    x, total = torch.ones(2, 2, 8, dtype=torch.bfloat16).unbind()
    program = opquant.lower(model, (x, total.clone()), target="onnxruntime")
    assert "Add" in {op.name for op in program.profile(x, total).ops}
    assert total.eq(1).all()


def test_an_ops_time_is_its_median_and_includes_its_body(tmp_path):
    def event(name, op, start, duration):
        return {"name": f"{name}_kernel_time", "ts": start, "dur": duration, "args": {"op_name": op}}

    events = [{"name": "model_run", "ts": 0, "dur": 9000}]
    for start, duration in ((0, 900), (1000, 200), (2000, 100)):
        events += [event("inner", "Mul", start, 50), event("branch", "If", start, duration)]
        events.append(event("last", "Add", start + duration, 30))
    (tmp_path / "trace").write_text(json.dumps(events))
    onnx.save(onnx.ModelProto(), tmp_path / "model.onnx")
    assert op_times(tmp_path / "trace", tmp_path / "model.onnx", {}) == (OpTime("If", 0.2), OpTime("Add", 0.03))


def test_the_simulator_gives_no_time(tmp_path):
    data = batches((2, 8))
    module = quantized(seq(nn.Linear(8, 8)), data, effort="low").module
    program = opquant.export_onnx(module, data[0], tmp_path / "model.onnx", target=TARGET, verify=False)
    with pytest.raises(SimulatorError, match="says nothing about the chip"):
        program.profile()


def test_gated_activations_between_convs_stay_on_integers():
    def body(s, x):
        x = s.hard(s.a(x * 4))
        return s.c(s.soft(s.b(x * s.gate(s.excite(x.mean((2, 3), keepdim=True)) * 8))))

    convs = {name: nn.Conv2d(8, 8, 1) for name in ("a", "b", "c", "excite")}
    model, data = Net(body, **convs, hard=nn.Hardswish(), soft=nn.SiLU(), gate=nn.Hardsigmoid()), batches((2, 8, 6, 6))
    result = quantized(model, data, target="onnxruntime", effort="low")
    program = opquant.lower(result.module, data[0], target="onnxruntime", strict=True)
    counts = kernels(program)
    assert [counts[f"QLinear{op}"] for op in ("Conv", "Add", "Sigmoid", "Mul")] == [4, 2, 1, 3]
    assert not {"HardSigmoid", "HardSwish", "Sigmoid", "QuickGelu"} & set(counts) and program.fallbacks == []
    assert decibels(result.module, program.run, data[1]) > 45
    assert decibels(model, program.run, data[1]) > 25


@pytest.mark.parametrize("spread", [0.3, 10.0])
def test_a_hardsigmoid_on_codes_equals_the_graphs(spread):
    model, ramp = seq(nn.Hardsigmoid()), torch.linspace(-spread, 0.9 * spread, 1024).view(1, 4, 16, 16)
    module = quantized(model, [(ramp,)], target="onnxruntime", effort="low").module
    program = opquant.lower(module, ramp, target="onnxruntime", strict=True)
    assert kernels(program)["QLinearAdd"] == 1
    steps = (program.run(ramp) - module(ramp)).abs() * 255
    assert steps.max() < 1.01 and steps.mean() < 0.02  # only a value half way between two codes may differ


def test_a_layer_reads_a_hardsigmoid_on_its_own_grid():
    model, data = seq(nn.Conv2d(4, 4, 1), nn.Hardsigmoid(), nn.Linear(6, 6)), batches((2, 4, 6, 6))
    module = quantized(model, data, target="onnxruntime", effort="low").module
    program = opquant.lower(module, data[0], target="onnxruntime", strict=True)
    assert program.fallbacks == [] and decibels(module, program.run, data[1]) > 45


def test_a_gate_after_a_linear_layer_stays_whole():
    model = seq(nn.Linear(8, 8), nn.SiLU(), nn.Linear(8, 8), nn.Hardswish())
    module = quantized(model, batches((2, 8)), target="onnxruntime", effort="low").module
    assert {torch.ops.aten.silu.default, torch.ops.aten.hardswish.default} <= {op.target for op in module.graph.nodes}


def mobile_net(kernel=3, width=256):
    first = [nn.Conv2d(3, 8, kernel, 2), nn.Hardswish(), nn.Conv2d(8, 8, 3, 2, groups=8), nn.ReLU()]
    return seq(*first, nn.Conv2d(8, 16, 3, 4), nn.ReLU(), nn.Conv2d(16, width, 3, 4))


@pytest.mark.parametrize(
    ("shape", "size", "overrides", "in_float"),
    [
        ({}, 96, None, ["0", "1", "2", "3"]),
        ({}, 64, None, []),
        ({"kernel": 5}, 96, None, []),
        ({"width": 8}, 96, None, []),
        ({}, 96, {"": "8a8w"}, []),
    ],
    ids=["thin", "small image", "thick", "much of the weights", "overruled"],
)
def test_thin_first_layers_stay_in_float(shape, size, overrides, in_float):
    report = opquant.check(
        mobile_net(**shape), torch.randn(1, 3, size, size), target="onnxruntime", overrides=overrides
    )
    assert sorted({op.module for op in report.ops if not op.formats}) == in_float
    assert sorted({note.module for note in report.diagnostics if "slower on integers" in note.reason}) == in_float
    assert all(note.kind == "note" for note in report.diagnostics)


def test_a_file_with_a_float_stem_is_quantized_once():
    model, data = mobile_net(), batches((1, 3, 96, 96))
    result = quantized(model, data, target="onnxruntime", effort="low", strict=True)
    program = opquant.lower(result.module, data[0], target="onnxruntime", strict=True)
    counts = kernels(program)
    assert [counts[op] for op in ("QuantizeLinear", "QLinearConv", "DequantizeLinear")] == [1, 2, 1]
    assert program.fallbacks == [] and decibels(model, program.run, data[1]) > 25
