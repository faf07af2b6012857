import functools

import pytest
import torch
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

import opquant
from opquant import QuantizationError, QuantizationWarning
from opquant.analysis.metrics import sqnr
from opquant.engine.budget import Budget
from opquant.engine.context import Setup
from tests.helpers import TARGET, Net, batches, decibels, fn, quantized, seq


def mlp(outputs=16):
    return seq(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, outputs))


def timestep():
    model = Net(lambda s, t: s.fc(torch.cos(t * s.w)), w=torch.logspace(0, -2, 16), fc=nn.Linear(16, 16))
    return model, [(torch.rand(64, 1) * 1000,) for _ in range(5)]


def poor(result):
    return [found for found in result.diagnostics if found.kind == "accuracy"]


@pytest.mark.parametrize(("count", "effort"), [(1, "low"), (1, "default"), (10, "default")])
def test_each_output_is_measured_and_opens_the_summary(count, effort):
    model = Net(lambda s, x: {"scores": (y := s.mlp(x)), "more": (y.tanh(), y.argmax(-1))}, mlp=mlp())
    data = batches((64, 16), count=count)
    result = quantized(model, data, effort=effort)
    assert [output.name for output in result.report.outputs] == ["scores", "more[0]", "more[1]"]
    measured = sqnr(model(*data[0])["scores"], result.module(*data[0])["scores"])
    assert result.report.outputs[0].sqnr == pytest.approx(measured, abs=3)
    assert "against float: scores" in str(result.report).splitlines()[0]
    assert not poor(result)


def test_a_ruined_output_warns_with_its_cause_and_a_setting_that_helps():
    model, data = timestep()
    with pytest.warns(QuantizationWarning, match="'output' is poor"):
        result = quantized(model, data, effort="low")
    (found,) = poor(result)
    assert found.node in ("inputs_0", "mul")
    assert str(result.report).startswith("POOR")
    setting = eval(f"dict({found.remedy.removeprefix('Pass ').partition(', which')[0]})")
    assert decibels(model, quantized(model, data, effort="low", **setting).module, data[0]) > 16
    with pytest.raises(QuantizationError, match=r"strict=True(.|\n)*poor"):
        quantized(model, data, effort="low", strict=True)


@pytest.mark.parametrize("arrange", [lambda y: y, lambda y: y.flatten(2).transpose(1, 2)])
def test_scores_that_vanish_beside_boxes_are_poor(arrange):
    def body(s, x):
        return arrange(torch.cat([s.box(x).sigmoid() * 640, s.score(x).sigmoid()], 1))

    model = Net(body, box=nn.Conv2d(3, 4, 1), score=nn.Conv2d(3, 8, 1))
    result = quantized(model, batches((4, 3, 6, 6)), effort="low")
    (output,) = result.report.outputs
    assert output.sqnr > 35 and output.poor and output.part_sqnr < 3
    assert "4 to 11" in output.part and "16a8w" in poor(result)[0].remedy


def test_a_large_mean_does_not_hide_that_the_variation_is_lost():
    (output,) = quantized(Net(lambda s, x: s.mlp(x) + 300, mlp=mlp()), batches((32, 16))).report.outputs
    assert output.sqnr > 40 and output.poor


@pytest.mark.parametrize(
    ("head", "scheme", "target"),
    [
        (nn.Identity(), "8a4w", TARGET),
        (nn.Identity(), "4a4w", "ascend:910B"),
        (nn.ReLU(), "8a8w", "xnnpack"),
        (fn(lambda y: (y * 20).softmax(-1)), "8a8w", TARGET),
        (fn(lambda y: y.topk(8).indices), "8a8w", TARGET),
    ],
)
def test_a_sound_result_raises_no_alarm(head, scheme, target):
    model = seq(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64), head)
    assert not poor(quantized(model, batches((8, 64), count=5), scheme, target, effort="low"))


def test_error_that_builds_up_in_a_state_is_seen():
    def body(s, x):
        s.total.copy_(s.total + x * 0.001)
        return s.total * 2 - s.start * 2

    model = Net(body, total=torch.ones(32), start=torch.ones(32))
    assert poor(quantized(model, [(torch.ones(32),)] * 8, effort="low"))


def test_a_rewrite_that_changes_the_function_is_seen(monkeypatch):
    monkeypatch.setattr("opquant.rewrites.norms.affine", lambda gain, shift, *rest: [-gain, shift])
    assert poor(quantized(seq(nn.Linear(16, 16), nn.BatchNorm1d(16)), batches((8, 16)), effort="low"))


def with_a_missing_value_code():
    data = batches((8, 16), count=20)
    data[3][0][0, 0] = -9999
    return mlp(), data


@pytest.mark.parametrize(("case", "sign"), [(timestep, "radians"), (with_a_missing_value_code, "outliers")])
def test_stock_scripts_get_what_the_statistics_can_tell(case, sign):
    model, data = case()
    prepared = opquant.prepare(model, data[0], target=TARGET)
    opquant.calibrate(prepared, data, progress=False)
    with pytest.warns(QuantizationWarning, match=sign):
        convert_pt2e(prepared)


@pytest.mark.parametrize("width", [1, 4, 16])
@pytest.mark.parametrize("factor", [1e-3, 1e3])
def test_the_figure_does_not_depend_on_the_scale_or_the_width(width, factor):
    model, data = Net(lambda s, x: s.mlp(x) * factor, mlp=mlp(width)), batches((64, 16), count=5)
    result = quantized(model, data, effort="low")
    assert result.report.outputs[0].sqnr == pytest.approx(decibels(model, result.module, data[0]), abs=3)


@pytest.mark.parametrize(
    ("head", "rows", "is_poor"),
    [
        (lambda y: y[:, :1] + 1000, 32, True),
        (lambda y: (y + 1000 - 1000).argmax(-1), 1, True),
        (torch.fft.rfft, 8, False),
        (lambda y: (y * 500).long(), 8, False),
        (lambda y: y + torch.randn_like(y), 8, False),
    ],
)
def test_odd_outputs(head, rows, is_poor):
    model = seq(nn.Linear(16, 16), fn(head))
    assert bool(poor(quantized(model, batches((rows, 16), count=15), effort="low"))) == is_poor


def test_a_single_sample_is_said_to_prove_little():
    assert "calibration data alone" in str(quantized(mlp(), batches((1, 16), count=1)).report)


def test_a_model_too_large_to_search_still_gets_a_cause(monkeypatch):
    monkeypatch.setattr("opquant.api.quantizing.Setup", functools.partial(Setup, budget=Budget(weights=2**11)))
    model, data = seq(*(nn.Linear(32, 32, bias=False) for _ in range(4))), batches((16, 32))
    (found,) = poor(quantized(model, data, "16a2w", effort="low"))
    assert ".weight'" in found.reason and "scheme='16a4w'" in found.remedy
    result = quantized(model, data, "16a8w", effort="low")
    assert result.report.outputs[0].sqnr == pytest.approx(decibels(model, result.module, data[0]), abs=2)


def test_an_outlier_is_blamed_where_it_enters():
    assert poor(quantized(*with_a_missing_value_code(), effort="low"))[0].node == "input_1"


@pytest.mark.parametrize(("objective", "is_poor"), [("kl", False), ("mse", True)])
def test_logits_with_the_right_softmax_are_sound_though_the_losers_are_noise(objective, is_poor):
    model = Net(lambda s, x: s.fc(x), fc=nn.Linear(4, 4096))
    model.fc.weight.data = torch.cat([3 * torch.eye(4), torch.randn(4092, 4) / 100])
    model.fc.bias.data = torch.tensor([-292.0] * 4 + [-300] * 4092)
    data = [torch.eye(4)[torch.randint(4, (8,))] * 3 for _ in range(6)]
    (output,) = quantized(model, data, effort="low", objective=objective).report.outputs
    assert output.poor == is_poor
