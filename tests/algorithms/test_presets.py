from dataclasses import replace

import pytest
import torch
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e

import opquant
from benchmarks.quantizers import spending
from opquant import QuantizationError, steps
from opquant.algorithms import activation_moves
from opquant.algorithms.presets import PRESETS, Allowance
from opquant.core.process_group import ProcessGroup
from opquant.engine.budget import Budget
from opquant.engine.executor import IN_FLOAT
from opquant.targets import get_target
from tests.helpers import (
    TARGET,
    Net,
    batches,
    decibels,
    export,
    lowered_whole,
    quantized,
    same_graph,
    seq,
    simulation_for,
    stock,
)


def with_outliers(matter):
    """One channel in the middle is a hundred times larger in a few rows. The result hangs on it, or ignores it."""

    def body(s, x, rare):
        h = s.a(x).tanh() + rare * s.spike
        return s.d(s.c(s.b(h).tanh() if not matter else s.b(h)).relu())

    model = Net(body, spike=torch.eye(16)[0] * 100, **{name: nn.Linear(16, 16) for name in "abcd"})
    model.b.weight.data[:, 0] *= matter
    return model


def rows(count, seed):
    x = torch.randn(count, 17, generator=torch.Generator().manual_seed(seed))
    return x[:, 1:], (x[:, :1] > 2).float()


DATA, NEW = [rows(64, seed) for seed in range(11)], rows(1024, 99)


def test_an_outlier_is_clipped_only_if_the_result_does_not_need_it():
    noise, signal = with_outliers(matter=False), with_outliers(matter=True)
    gains = [
        decibels(model, quantized(model, DATA).module, NEW)
        - decibels(model, quantized(model, DATA, effort="low").module, NEW)
        for model in (noise, signal)
    ]
    assert gains[0] > 4
    assert gains[1] > -0.2


def test_the_report_lists_each_step_and_only_gains_are_kept():
    tried = quantized(with_outliers(False), DATA, "8a4w", effort="high").report.steps
    assert {"equalize", "fisher_clipping", "gptq", "brecq"} <= {step.name for step in tried}
    assert all(step.seconds >= 0 and (step.gain > 0 or not step.kept) for step in tried)
    level = tried[0].before
    for step in tried:
        assert step.before == level
        level = step.after if step.kept else level


def test_a_dropped_step_leaves_no_trace(monkeypatch):
    data = batches((64, 16), count=6)
    model = seq(nn.LayerNorm(16), nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4))
    for kind in (steps.Step, steps.Lapq):
        monkeypatch.setattr(kind, "max_loss_ratio", 0)
    result = quantized(model, data, "8a4w", promote=0.3, spare_bits=2, effort="high")
    assert sum(step.gain != 0 for step in result.report.steps) > 5
    assert same_graph(result.module, quantized(model, data, "8a4w", effort="low").module)


def test_the_seed_and_the_batches_decide_the_result_in_any_order():
    model, state = with_outliers(False), torch.get_rng_state()
    first = quantized(model, DATA, "8a4w").module
    assert torch.equal(state, torch.get_rng_state())
    with torch.inference_mode():
        assert same_graph(first, quantized(model, reversed(DATA), "8a4w").module)
    assert not same_graph(first, quantized(model, DATA, "8a4w", seed=1).module)


def test_only_a_drawn_part_of_much_data_is_held():
    context = simulation_for(with_outliers(False), DATA, budget=Budget(samples=6 * 64 * 17 * 4)).context
    assert (len(context.fit), len(context.validation)) == (5, 1)


def test_one_batch_is_cut_up_or_else_only_calibrated():
    model = with_outliers(False)
    assert any(step.kept for step in quantized(model, [NEW]).report.steps)
    alone = quantized(model, [rows(1, 0)]).report.steps
    assert not any(step.kept for step in alone) and "second batch" in alone[-1].detail


def test_promotion_keeps_to_its_share_and_runs_on_the_simulator():
    model = with_outliers(matter=True)
    results = [quantized(model, DATA, promote=share).module for share in (0, 0.7)]
    shares = [spending(module, NEW)["wide %"] for module in results]
    assert shares[0] == 0 < shares[1] <= 70
    narrow, wide = (decibels(model, module, NEW) for module in results)
    assert wide > narrow + 3
    assert decibels(model, lowered_whole(results[1], NEW).run, NEW) > wide - 1.5


def test_promotion_leaves_alone_what_a_selector_names():
    result = quantized(with_outliers(True), DATA, promote=1.0, overrides={"b": "8a8w"})
    assert (
        {"a", "c", "d"}
        <= {found.module for found in result.diagnostics} - {"b"}
        == {found.module for found in result.diagnostics}
    )


def test_a_metric_gets_the_cheapest_plan_that_meets_it():
    model = with_outliers(matter=True)

    def metric(module):
        return min(decibels(model, module, NEW), 100)

    narrow, wide = (metric(quantized(model, DATA, promote=share).module) for share in (0, 1))
    goals = (narrow - 1, narrow + 2, wide + 10)
    easy, between, hopeless = (quantized(model, DATA, metric=metric, tolerance=100 - goal) for goal in goals)
    shares = [spending(result.module, NEW)["wide %"] for result in (easy, between, hopeless)]
    assert 0 == shares[0] < shares[1] < shares[2]
    assert metric(between.module) >= goals[1]
    assert [any("metric" in found.reason for found in each.diagnostics) for each in (between, hopeless)] == [
        False,
        True,
    ]


def test_spare_bits_go_to_a_small_layer_with_a_note():
    model, data = seq(nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 512)), batches((64, 16), count=6)
    result = quantized(model, data, "8a4w")
    assert 4 < spending(result.module, data[0])["weight bits"] <= 4.25
    assert [(found.module, found.kind) for found in result.diagnostics] == [("0", "note")]
    for setting in ({"spare_bits": 0}, {"strict": True}):
        assert spending(quantized(model, data, "8a4w", **setting).module, data[0])["weight bits"] == 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"promote": 15}, "promote.*less than or equal to 1"),
        ({"promote": float("nan")}, "promote"),
        ({"effort": "hihg"}, "Did you mean 'high'"),
        ({"metric": lambda module: 1.0}, "go together"),
        ({"metric": lambda module: 1.0, "tolerance": -1}, "tolerance must be"),
        ({"seed": 0.5}, "seed.*valid integer"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(QuantizationError, match=message):
        quantized(with_outliers(False), DATA, **settings)


def test_steps_come_before_prepare():
    graph, quantizer = export(with_outliers(False), DATA[0]), opquant.OpQuantizer(TARGET)
    tuner = opquant.Tuner(graph, quantizer, DATA, progress=False)
    prepare_pt2e(graph, quantizer)
    with pytest.raises(QuantizationError, match="before prepare_pt2e"):
        tuner.run(steps.Gptq())


def test_a_pooled_head_does_not_multiply_the_passes_of_an_update(monkeypatch):
    model = seq(nn.Conv2d(3, 4, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2))
    data = [(torch.randn(1, 3, 16, 16),) for _ in range(30)]
    tuner = opquant.Tuner(torch.export.export(model, data[0]).module(), opquant.OpQuantizer(TARGET), data)
    passes, run = [], ProcessGroup.pick
    monkeypatch.setattr(ProcessGroup, "pick", lambda s, work, picks: passes.append(len(picks)) or run(s, work, picks))
    tuner.run(steps.Brecq(updates=0, whole_updates=5))
    assert passes[1:-1] == [1] * 5


def test_a_batch_stays_whole_if_the_graph_refuses_its_pieces():
    model, data = Net(lambda s, x: s.fc(x[3:]), fc=nn.Linear(8, 8)), batches((6, 8), count=1)
    assert decibels(model, quantized(model, data).module, data[0]) > 30


def test_biases_absorb_the_rounding_of_a_norms_shift():
    def body(s, x):
        h = s.norm(x)
        return h + s.fc(h)

    model, data = Net(body, norm=nn.LayerNorm(64), fc=nn.Linear(64, 64)), batches((512, 64), count=2)
    nn.init.normal_(model.norm.bias)
    plain, absorbed = (
        (module(*data[0]) - model(*data[0])).mean(0).square().mean().sqrt()
        for module in (stock(model, data, "8a8w"), quantized(model, data, effort="low").module)
    )
    assert absorbed < plain / 2


def test_promotion_widens_a_shortcut_without_the_wide_layer_beside_it():
    def body(s, x):
        h = s.first(x)
        return s.last(h + s.down(s.up(h).relu()) * 0.1)

    sizes = {"first": (16, 16), "up": (16, 256), "down": (256, 16), "last": (16, 16)}
    model = Net(body, **{name: nn.Linear(*size) for name, size in sizes.items()})
    model.first.weight.data[0] *= 30
    model.last.weight.data[:, 0] /= 30
    data = batches((64, 16), count=6)
    result = quantized(model, data, promote=0.3, effort="low")
    assert "first" in {found.module for found in result.diagnostics}
    assert "up" not in {found.module for found in result.diagnostics}
    assert (
        decibels(model, result.module, data[0])
        > decibels(model, quantized(model, data, effort="low").module, data[0]) + 6
    )


def tuner_for(model, data):
    graph = torch.export.export(model, data[0]).module()
    return opquant.Tuner(graph, opquant.OpQuantizer(TARGET), data, progress=False)


def test_learning_gives_up_a_loud_channel_that_the_outputs_hardly_read():
    model = seq(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 16))
    model[0].weight.data[0] *= 30
    model[2].weight.data[:, 0] /= 1000
    assert tuner_for(model, batches((64, 16), count=15)).run(steps.Brecq(whole_updates=0)).gain > 6


def test_few_outputs_are_judged_with_the_inputs_of_the_last_layers():
    model = seq(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))
    few, many = (tuner_for(model, batches((rows, 64), count=10))._runner.simulation for rows in (1, 128))
    assert [len(next(sim.judged(IN_FLOAT, sim.context.fit[:1]))) for sim in (few, many)] == [3, 1]


def test_an_outlier_that_a_small_head_ignores_is_still_clipped():
    model = Net(
        lambda s, x, rare: s.b(s.a(x).tanh() + rare * s.spike),
        spike=torch.eye(16)[0] * 100,
        a=nn.Linear(16, 16),
        b=nn.Linear(16, 1),
    )
    model.b.weight.data[:, 0] = 0
    tuned, plain = (decibels(model, quantized(model, DATA, effort=each).module, NEW) for each in ("default", "low"))
    assert tuned > plain + 4


def test_rotating_the_input_of_a_small_head_is_no_error():
    def body(s, x):
        h = s.first(x)
        return s.head(s.norm(h + s.inner(s.early(h))))

    model = Net(
        body,
        head=nn.Linear(32, 1),
        **{name: nn.Linear(32, 32) for name in ("first", "inner")},
        **{name: nn.LayerNorm(32) for name in ("early", "norm")},
    )
    model.first.weight.data[0] *= 30
    tuner = tuner_for(model, batches((16, 32), count=10))
    assert tuner._runner.simulation.head
    assert tuner.run(steps.QuaRot()).gain > 1


def test_an_op_that_passes_an_encoding_on_is_promoted_with_both_its_neighbours():
    model = Net(lambda s, x: s.b(s.a(x).topk(8).values), a=nn.Linear(16, 16), b=nn.Linear(8, 16))
    sim = tuner_for(model, batches((64, 16), count=6))._runner.simulation
    moves = activation_moves.activation_moves(sim, activation_moves.with_16_bits(sim))
    assert ["linear", "topk", "linear_1"] in [[node.name for node in move.schemes] for move in moves]


def test_a_few_large_samples_do_not_start_the_training_that_a_small_model_gets():
    model = seq(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(8)).eval()
    for size, trains in ((16, True), (200, False)):
        sim = simulation_for(model, [(torch.randn(1, 3, size, size),) for _ in range(5)])
        clipped = replace(sim, state=replace(sim.state, steps=("fisher_clipping",)))
        assert steps.Brecq().why_not(sim, 1.0)
        assert (steps.Brecq().why_not(clipped, 1.0) is None) == trains


@pytest.mark.parametrize(("target", "scheme"), [(TARGET, "8a8w"), ("onnxruntime", "8a8w"), (TARGET, "8a4w")])
def test_the_asymmetric_fit_takes_7_bit_weights_like_8_bit_ones(target, scheme):
    model = seq(nn.Conv1d(16, 16, 3), nn.ReLU(), nn.Conv1d(16, 16, 3))
    sim = simulation_for(model, batches((8, 16, 12), count=6), scheme, target, budget=Budget(free_work=0))
    assert (steps.Gptq(asymmetric=True).why_not(sim, 1.0) is None) == (scheme == "8a8w")


def test_a_step_that_declines_says_why_in_the_report():
    report = quantized(seq(nn.Linear(16, 16)), batches((64, 16), count=6), "16a4w").report
    assert {step.name: step.detail for step in report.steps}["lapq"] == "no range is stretched by outliers"


@pytest.mark.parametrize("effort", PRESETS)
def test_a_preset_changes_the_graph_before_it_chooses_anything(effort):
    entries = list(PRESETS[effort](get_target("ascend:910B"), Allowance(0.1, 0.25, None, 10**6)))
    edits_graph = [step.invalidates is steps.Invalidates.STATISTICS for step, *_ in entries]
    chooses = [step.invalidates is steps.Invalidates.NOTHING for step, *_ in entries]
    assert entries and not any(later for at, first in enumerate(chooses) if first for later in edits_graph[at:])
    assert (rough := [step.rough for step, *_ in entries]) == sorted(rough, reverse=True)
