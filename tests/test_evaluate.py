"""`Result.lower` and `evaluate`: the verdict on what ships."""

import dataclasses

import pytest
import torch
from torch import nn

import opquant
from opquant import QuantizationError, QuantizationWarning
from opquant.report.data import Standing
from tests.helpers import Net, backend, batches, decibels, quantized, seq


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return seq(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8))


@pytest.fixture(scope="module")
def result(model):
    return quantized(model, batches((8, 16), count=8), target="xnnpack")


@pytest.fixture(scope="module")
def program(result):
    return result.lower()


def evaluated(*arguments, **settings):
    return opquant.evaluate(*arguments, progress=False, **settings)


def test_a_result_s_program_is_judged_on_the_held_out_samples(result, program, tmp_path):
    report = program.report
    assert (report.verdict.standing, program.diagnostics) == ("sound", [])
    assert report.evidence.of_program and report.evidence.samples == result.report.evidence.samples == 16
    assert report.graph.outputs == result.report.outputs and report.ops == result.report.ops
    assert report.outputs[0].sqnr == pytest.approx(result.report.outputs[0].sqnr, abs=0.5)
    assert result.report.with_program(program) == report
    report.save(tmp_path / "report.json")
    assert opquant.Report.load(tmp_path / "report.json") == report


def test_a_fault_that_the_example_does_not_reach_is_a_departure(result):
    example = torch.zeros(8, 16)
    target = backend(lambda y: y if (y == y[0]).all() else y + 0.02 * torch.randn_like(y))
    assert opquant.lower(result.module, example, target=target).diagnostics == []
    with pytest.warns(QuantizationWarning, match="against the float model"):
        assert result.lower(example, target=target).report.verdict.standing == "wrong"
    with pytest.raises(QuantizationError, match="strict=True"):
        result.lower(example, target=target, strict=True)


def test_too_little_time_or_no_run_leaves_a_program_unverified(result):
    report = result.lower(torch.randn(2, 16), target=backend(), time_limit=0).report
    assert (report.verdict.standing, report.evidence.samples) == ("unverified", 2)
    assert "time_limit=" in report.verdict.next_steps[0]
    assert result.lower(target=backend(), verify=False).report.verdict.standing == "unverified"


def test_samples_of_other_sizes_are_fitted_to_a_program_s_fixed_shapes():
    model = Net(lambda s, x: s.fc(x).mean(1), fc=nn.Linear(16, 16))
    result = quantized(model, [torch.randn(4, 5 + index, 16) for index in range(12)], target="xnnpack", effort="low")
    report = result.lower().report
    assert (report.verdict.standing, report.evidence.samples) == ("sound", 12)


def test_a_loaded_result_is_judged_on_the_user_s_data_or_says_that_its_input_was_made_up(result, tmp_path):
    result.save(tmp_path)
    loaded = opquant.load(tmp_path)
    alone, given = (loaded.lower(target=backend(), batches=data).report for data in (None, batches((8, 16))))
    assert not alone.evidence.of_program and "made-up input" in str(alone)
    assert (given.evidence.source, given.evidence.samples, given.verdict.standing) == ("given", 32, "sound")


@pytest.mark.parametrize("form", ["module", "result", "program", "folder", "model.pte", "model.onnx"])
def test_every_form_gets_the_same_figures(model, result, program, form, tmp_path):
    subject = {"module": result.module, "result": result, "program": program}.get(form, tmp_path / form)
    if form == "model.onnx":
        opquant.export_onnx(result.module, torch.randn(8, 16), subject)
    elif form in ("folder", "model.pte"):
        (result if form == "folder" else program).save(subject)
    rows = torch.randn(50, 16)
    data = [(batch, "a label") for batch in (*rows.split(12), rows[:12])]
    report = evaluated(model, subject, data, inputs=lambda batch: batch[0])
    assert (report.verdict.standing, report.evidence.samples) == ("sound", 50)
    assert report.outputs[0].sqnr == pytest.approx(decibels(model, result.module, (rows,)), abs=0.3)
    assert report.evidence.of_program == (form in ("program", "model.pte", "model.onnx"))
    assert "50 of your samples" in str(report) and "50 of your samples" in report.to_html()


def test_data_unlike_the_calibration_data_is_poor_and_too_little_is_unverified(model, program):
    assert evaluated(model, program, [torch.randn(32, 16) * 10]).verdict.standing == "poor"
    assert evaluated(model, program, [torch.randn(1, 16)] * 50).verdict.standing == "unverified"


def test_calibration_data_that_is_passed_again_proves_nothing(model):
    data = batches((2, 16), count=5)
    result = quantized(model, data, target="xnnpack", effort="low")
    for report in (evaluated(model, result, data), result.lower(batches=data, target=backend()).report):
        assert (report.verdict.standing, report.held_out) == ("unverified", False)
    assert evaluated(model, result, batches((8, 16))).held_out


def test_a_program_does_not_settle_what_the_samples_left_open_for_its_graph(result, program):
    (output,) = result.report.outputs
    figure = dataclasses.replace(output.figures[0], standing=Standing.UNVERIFIED)
    doubtful = dataclasses.replace(result.report, outputs=(dataclasses.replace(output, figures=(figure,)),))
    assert doubtful.with_program(program).verdict.standing == "unverified"


def test_a_selection_is_lowered_and_judged(model):
    selecting = Net(lambda s, x: (y := s.model(x).flatten())[y > 0], model=model)
    report = quantized(selecting, batches((4, 16), count=32), target="xnnpack", effort="low").lower().report
    assert (report.outputs[0].task, report.verdict.standing) == ("selection", "sound")


def test_a_metric_scores_both_and_a_tolerance_decides(model, program):
    rows = torch.randn(19, 16)

    def metric(module):
        return -float((module(rows) - model(rows)).abs().max())

    report = evaluated(model, program, batches((8, 16)), metric=metric)
    assert (report.score.float_model, report.verdict.standing) == (0, "sound") and report.score.quantized < 0
    standings = [
        evaluated(model, program, batches((8, 16)), metric=metric, tolerance=tolerance).verdict.standing
        for tolerance in (1e-6, 1)
    ]
    assert standings == ["poor", "sound"]


def test_state_starts_fresh_and_is_left_as_it_was():
    model = Net(lambda s, x: s.fc(s.level.copy_(s.level / 2 + x)), level=torch.zeros(1, 16), fc=nn.Linear(16, 16))
    result = quantized(model, batches((1, 16), count=32), target="xnnpack", effort="low")
    program, data = result.lower(), batches((1, 16), count=20)
    assert (program.report.verdict.standing, program.report.evidence.samples) == ("sound", 8)
    assert result.lower(target=backend(), time_limit=0).report.verdict.standing == "unverified"
    program.run(torch.ones(1, 16))
    for subject in (result.module, program):
        assert evaluated(model, subject, data).verdict.standing == "sound"
    assert not model.level.any() and not result.module.level.any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": seq(nn.Linear(16, 3))}, "Pass the model that it was made from"),
        ({"quantized": 3}, "not int"),
        ({"quantized": "missing.pte"}, "missing.pte"),
        ({"batches": []}, "batches is empty"),
        ({"tolerance": 0.1}, "needs one"),
        ({"objective": "kI"}, "kl"),
    ],
)
def test_a_mistake_is_named(model, program, change, message):
    with pytest.raises(QuantizationError, match=message):
        evaluated(**{"model": model, "quantized": program, "batches": batches((8, 16))} | change)
