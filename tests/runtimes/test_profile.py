"""Profiles: what they list and where they are shown. No test depends on how long anything takes."""

import json

import numpy
import pytest
import torch
from torch import nn

import opquant
from opquant.api import timing
from opquant.cli import main
from opquant.runtimes import SimulatorError, cpu_name
from tests.helpers import TARGET, Net, batches, fn, seq


@pytest.fixture(scope="module")
def model():
    return seq(nn.Linear(8, 16), fn(lambda x: x.cumsum(-1)), nn.Linear(16, 4), nn.LogSoftmax(-1))


@pytest.fixture(scope="module")
def result(model):
    return opquant.quantize(model, batches((4, 8)), target="xnnpack", effort="low", progress=False)


def test_a_profile_lists_each_op_in_order_with_its_kernel(result):
    program = result.lower()
    profile = program.profile()
    assert profile.milliseconds > 0 and profile.cpu == cpu_name() and program.report.program.speed is None
    listed = [(op.name, op.module, op.kernel) for op in profile.ops if not op.name.endswith("call")]
    layers = [index for index, (name, *_) in enumerate(listed) if "Fully Connected" in name]
    assert layers[0] < listed.index(("cumsum", "1", "portable")) < layers[1]
    assert listed[-1] == ("_log_softmax", "3", "optimized")
    assert [op.name for op in program.profile(torch.randn(4, 8)).ops] == [op.name for op in profile.ops]
    with pytest.raises(opquant.QuantizationError, match="was compiled for"):
        program.profile(torch.randn(3, 8))


def test_profiling_leaves_the_buffers_and_the_threads_alone():
    from executorch.extension.pybindings.portable_lib import _threadpool_get_thread_count

    counter, one = Net(lambda self, x: self.total.add_(x) + 0, total=torch.zeros(2)), torch.ones(2)
    program, threads = opquant.lower(counter, one, target="xnnpack", timed=True), _threadpool_get_thread_count()
    program.profile()
    assert program.run(one).equal(one) and _threadpool_get_thread_count() == threads
    assert program.report.program.speed.float_milliseconds is None


def test_a_cache_that_fills_up_and_a_model_in_bfloat16_are_profiled_too():
    def step(self, x):
        self.cache.index_copy_(0, self.position, x)
        self.position.add_(1)
        return self.cache.sum(0)

    decoder = Net(step, cache=torch.zeros(3, 2), position=torch.zeros(1, dtype=torch.long))
    assert "sum" in {op.name for op in opquant.lower(decoder, torch.ones(1, 2), target="xnnpack").profile().ops}
    x = torch.randn(2, 8).bfloat16()
    result = opquant.quantize(seq(nn.Linear(8, 4)).bfloat16(), [x], target="xnnpack", effort="low", progress=False)
    assert result.lower(timed=True).profile(x).ops


@pytest.mark.parametrize("is_faster", [True, False])
def test_the_report_shows_both_times_and_a_warning_names_the_ops_at_fault(
    result, monkeypatch, recwarn, tmp_path, is_faster
):
    monkeypatch.setattr(timing, "in_turns", lambda calls: [1.0, 2.0 if is_faster else 1.0])
    report = result.lower(timed=True, strict=True).report
    assert f"Time: 1 ms on one thread of {cpu_name()}, {'2.00' if is_faster else '1.00'} times as fast" in str(report)
    slow = [finding for finding in report.diagnostics if finding.kind == "slow"]
    assert len(slow) == (not is_faster) == any("no faster" in str(warning.message) for warning in recwarn)
    assert all(report.program.speed.ops[0].name in finding.reason for finding in slow)
    report.save(tmp_path / "report.json")
    assert opquant.Report.load(tmp_path / "report.json").program.speed == report.program.speed


def test_an_onnx_file_is_timed_beside_the_float_one(model):
    result = opquant.quantize(model, batches((4, 8)), target="onnxruntime", effort="low", progress=False)
    speed = result.lower(timed=True).report.program.speed
    assert speed.float_milliseconds > 0 and "CumSum" in {share.name for share in speed.ops}
    assert {share.name for share in speed.ops} != {share.name for share in speed.float_ops}


def test_a_simulated_program_has_no_time(model):
    with pytest.raises(opquant.QuantizationError, match="does not run natively"):
        opquant.lower(model, torch.randn(4, 8), target=TARGET, timed=True)
    program = opquant.lower(seq(nn.Linear(8, 4)), torch.randn(4, 8), target="ascend:910B")
    with pytest.raises(SimulatorError, match="does not run natively"):
        program.profile()


@pytest.mark.long
def test_the_command_line_profiles_on_request(model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    torch.export.save(torch.export.export(model, (torch.randn(4, 8),)), "model.pt2")
    numpy.save("data.npy", torch.randn(40, 8))
    line = "quantize model.pt2 data.npy --target xnnpack --effort low --profile -o saved"
    assert main(line.split()) == 2 and "--profile times a program" in capsys.readouterr().err
    assert main(f"{line} -o model.pte".split()) == 0 and "as fast as the float program's" in capsys.readouterr().out
    assert main(["lower", "saved", "-o", "again.pte", "--profile", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["program"]["speed"]["float_milliseconds"] > 0
