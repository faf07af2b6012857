"""The verdict's samples are independent of what they judge."""

import pytest
import torch
from torch import nn

import opquant
from opquant.api.result import samples_of
from tests.helpers import Net, batches, quantized, same_graph, seq, stock


def mlp():
    return seq(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16))


def key_by(function):
    """Stands in for the digest that orders the batches. Those with the highest keys are reserved."""
    return lambda values, salt: int(function(values[0]) * 1e6) if values and torch.is_tensor(values[0]) else 0


def judged_rows(result):
    return torch.cat([call.inputs[0][torch.tensor(call.counted)] for call in samples_of(result).judged.calls])


@pytest.mark.parametrize(("count", "rows"), [(32, 1), (4, 8), (2, 16), (1, 32)])
@pytest.mark.parametrize("effort", ["low", "default"])
def test_32_distinct_samples_suffice_however_they_are_batched(count, rows, effort):
    report = quantized(mlp(), batches((rows, 16), count=count), effort=effort).report
    assert (report.verdict.standing, report.evidence.source, report.evidence.samples) == ("sound", "held-out", 8)
    assert report.run.samples == 32 and "8 held-out samples" in str(report)


@pytest.mark.parametrize(
    "data",
    [[torch.randn(1, 16)] * 40, [torch.randn(1, 16).repeat(64, 1)] * 2, batches((4, 16), count=3) * 10],
    ids=["one sample", "one row", "three batches"],
)
def test_a_repeated_sample_counts_once(data):
    report = quantized(mlp(), data, effort="low").report
    assert (report.verdict.standing, report.held_out) == ("unverified", False) and report.evidence.samples <= 12


def test_the_steps_of_a_sequence_are_no_samples():
    model = Net(lambda s, x: s.mlp(x) + x.mean(0), mlp=mlp())
    report = quantized(model, batches((64, 16), count=2), effort="low").report
    assert (report.verdict.standing, report.evidence.samples) == ("unverified", 2)


@pytest.mark.parametrize("arrange", [lambda y: y.flatten(0, 1), lambda y: y.transpose(0, 1)])
def test_rows_count_wherever_an_output_holds_them(arrange):
    report = quantized(Net(lambda s, x: arrange(s.mlp(x)), mlp=mlp()), batches((8, 5, 16)), effort="low").report
    assert (report.verdict.standing, report.evidence.samples) == ("sound", 8)


def test_rows_that_return_in_other_batches_are_held_out_from_all_of_them():
    rows = torch.randn(40, 16)
    result = quantized(mlp(), [batch for _ in range(2) for batch in rows[torch.randperm(40)].split(8)])
    assert result.report.verdict.standing == "sound"
    assert len(judged_rows(result).unique(dim=0)) == result.report.evidence.samples
    assert len(samples_of(result).spent) <= 40 - result.report.evidence.samples


def test_no_step_and_no_range_depends_on_the_reserved_samples(monkeypatch):
    """The keys follow from the first column alone here, so the same rows are reserved after the others change."""
    monkeypatch.setattr("opquant.engine.samples.digest", key_by(lambda x: x[0, 0]))
    model, rows = mlp(), torch.randn(40, 16)
    first = quantized(model, rows.split(1), "8a4w")
    assert first.recipe.steps and not first.report.evidence.recalibrated
    rows[torch.isin(rows[:, 0], judged_rows(first)[:, 0]), 1:] *= 1.2
    second = quantized(model, rows.split(1), "8a4w")
    assert same_graph(first.module, second.module) and first.report.outputs != second.report.outputs


@pytest.mark.parametrize("shape", [(8, 8), (1, 64)])
def test_plain_calibration_ships_the_ranges_of_all_samples_and_says_so(shape):
    model, data = mlp(), batches((shape[1], 16), count=shape[0])
    result = quantized(model, data, effort="low")
    assert same_graph(result.module, stock(model, data))
    assert result.report.evidence.recalibrated and "shipped ranges use all samples" in str(result.report)


@pytest.mark.parametrize("effort", ["low", "default"])
def test_held_out_samples_beyond_the_ranges_are_poor_and_then_covered(monkeypatch, effort):
    monkeypatch.setattr("opquant.engine.samples.digest", key_by(lambda x: x.abs().max()))
    model, data = mlp(), [*batches((8, 16), count=3), (torch.randn(8, 16) * 30,)]
    result = quantized(model, data, "16a8w", effort=effort)
    assert result.report.verdict.standing == "poor" and "more samples" in result.report.verdict.next_steps[0]
    assert opquant.evaluate(model, result, data[-1:], progress=False).verdict.standing == "sound"


def test_an_outlier_that_the_model_ignores_does_not_ruin_the_shipped_ranges(monkeypatch):
    monkeypatch.setattr("opquant.engine.samples.digest", key_by(lambda x: x.abs().max()))
    model, data = mlp(), batches((8, 16), count=4)
    model[0].weight.data[:, 0], data[0][0][0, 0] = 0, -9999
    result = quantized(model, data, effort="low")
    assert result.report.verdict.standing == "sound" and not result.report.evidence.recalibrated
    assert opquant.evaluate(model, result, batches((8, 16)), progress=False).verdict.standing == "sound"


def test_a_reserved_batch_that_the_model_cannot_take_is_named(monkeypatch):
    monkeypatch.setattr("opquant.engine.samples.digest", key_by(lambda x: x.abs().max()))
    data = [*batches((8, 16)), (torch.randn(8, 16).double() * 9,)]
    with pytest.raises(opquant.QuantizationError, match=r"batch 4.*float64"):
        quantized(mlp(), data)


def test_a_model_with_state_runs_all_batches_in_order_and_counts_the_reserved():
    model = Net(lambda s, x: s.fc(s.level.copy_(s.level / 2 + x)), level=torch.zeros(1, 16), fc=nn.Linear(16, 16))
    data = batches((1, 16), count=32)
    result = quantized(model, data, "16a8w")
    assert (result.report.verdict.standing, result.report.evidence.samples) == ("sound", 8)
    assert all(torch.equal(call.inputs[0], x) for call, (x,) in zip(samples_of(result).judged.calls, data, strict=True))


def test_a_known_float16_overflow_is_poor_though_the_graph_cannot_show_it():
    model = seq(nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 16))
    model[0].weight.data *= 100
    report = quantized(model, [torch.randn(8, 32) * 2000 for _ in range(8)], "fp16a8w", effort="low").report
    assert report.outputs[0].standing == "sound" and report.verdict.standing == "poor"
    assert "infinities" in report.verdict.headline
