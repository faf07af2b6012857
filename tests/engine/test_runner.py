"""A step only proposes. The runner alone replaces the state, and checks every edit in the same way."""

import copy
from dataclasses import dataclass, replace

import pytest
import torch
from torch import nn

import opquant
from opquant import QuantizationError, steps
from opquant.backend import Kind, diagnostic_at, rebind
from opquant.engine.runner import Runner
from opquant.targets import get_target
from tests.helpers import TARGET, aten, batches, export, quantized, same_graph, seq, simulation_for
from tests.replay.recording import lines


@dataclass(frozen=True)
class Scripted(steps.Step):
    """Does whatever `action` does to the bench, and is kept whatever that gains."""

    name, invalidates, judged = "scripted", steps.Invalidates.STATISTICS, False
    action: object

    def apply(self, bench):
        self.action(bench)
        return "done"


def runner_for(scheme="8a8w", **setup):
    model = seq(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16))
    return Runner(simulation_for(model, batches((16, 16), count=6), scheme, **setup))


def first(bench):
    return next(iter(bench.layers.values()))


def edit_everything(bench):
    bench.replace_constant(first(bench).node, "weight", None, torch.full((16, 1), 2.0))
    bench.replace_constant(first(bench).node, "bias", torch.ones(16))
    bench.draft(next(iter(first(bench).node.users))).target = aten.sigmoid.default
    bench.widen({first(bench).node: bench.simulation.state.target.scheme("16a8w")})
    bench.choose({"input_1": (-1.0, 1.0)})


def test_a_kept_edit_leaves_the_earlier_state_as_it_was():
    runner = runner_for()
    before = runner.simulation
    graph, loss = lines(before.state.graph), before.loss()
    assert runner.run(Scripted(edit_everything)).kept
    after = runner.simulation.state
    assert lines(after.graph) != graph and set(after.widened) == {"linear"} and after.steps == ("scripted",)
    assert lines(before.state.graph) == graph and not before.state.widened and not before.state.choices
    assert before.loss() == loss


def test_a_step_that_fails_halfway_changes_nothing():
    def failing(bench):
        edit_everything(bench)
        raise KeyboardInterrupt

    model, data = seq(nn.Linear(16, 16), nn.Tanh()), batches((16, 16), count=6)
    tuner = opquant.Tuner(graph := export(model, data[0]), opquant.OpQuantizer(TARGET), data, progress=False)
    before = lines(graph)
    with pytest.raises(KeyboardInterrupt):
        tuner.run(Scripted(failing))
    assert lines(graph) == before and tuner.run(steps.Gptq()).before > 30


def test_a_preview_shows_the_edit_so_far_and_the_step_can_go_on():
    def twice(bench):
        for _ in range(2):
            layer = next(iter(bench.preview().layers.values()))
            bench.replace_constant(layer.node, "weight", layer.values() * 2)

    runner = runner_for()
    before = first(runner.simulation).values()
    runner.run(Scripted(twice))
    assert torch.equal(first(runner.simulation).values(), before * 4)


def test_an_edit_that_puts_an_op_on_the_cpu_is_dropped():
    def unsupported(bench):
        bench.draft(next(iter(first(bench).node.users))).target = aten.lgamma.default

    outcome = runner_for().run(Scripted(unsupported))
    assert not outcome.kept and "would not run node 'tanh'" in outcome.detail


@pytest.mark.parametrize(("max_bytes", "kept"), [(600, False), (1000, True)])
def test_an_edit_that_exceeds_max_bytes_is_dropped(max_bytes, kept):
    def widen(bench):
        bench.widen(dict.fromkeys(bench.layers, "8a8w"))

    assert runner_for("8a4w", max_bytes=max_bytes).run(Scripted(widen)).kept == kept


def test_a_step_must_declare_what_it_changes():
    @dataclass(frozen=True)
    class Undeclared(Scripted):
        invalidates = steps.Invalidates.NOTHING

    with pytest.raises(QuantizationError, match=r"invalidates = Invalidates\.STATISTICS"):
        runner_for().run(Undeclared(edit_everything))


@steps.register
@dataclass(frozen=True)
class Remark(steps.Step):
    name = "remark"

    def apply(self, bench):
        bench.report(diagnostic_at(first(bench).node, Kind.NOTE, "it was looked at", "Nothing needs doing"))


def test_a_backends_own_step_runs_and_its_finding_survives_a_resumed_run(tmp_path):
    target = replace(get_target(TARGET), steps=["remark"])
    model, data = seq(nn.Linear(8, 8)), batches((8, 8), count=5)
    for _ in range(2):
        result = opquant.quantize(model, data, target=target, work_dir=tmp_path, progress=False)
        assert [note.reason for note in result.diagnostics] == ["it was looked at"]


def test_a_constant_that_is_bound_anew_in_a_draft_gets_new_scales():
    def by_rebinding(bench):
        rebind(bench.draft(first(bench).weight), first(bench).values() * 4)

    runner = runner_for()
    before = runner.simulation.encodings["0.weight"].scale
    runner.run(Scripted(by_rebinding))
    torch.testing.assert_close(runner.simulation.encodings["0.weight"].scale, before * 4)


def test_a_choice_for_an_unknown_point_is_refused():
    with pytest.raises(QuantizationError, match="Did you mean 'linear'"):
        runner_for().run(Scripted(lambda bench: bench.choose({"linaer": (0.0, 1.0)})))


def test_a_later_run_of_a_step_replaces_its_findings():
    runner = runner_for()
    for goal, findings in ((1.0, 1), (0.0, 0)):
        runner.run(steps.Promote(0.0, lambda module: 0.0, goal))
        assert len(runner.simulation.state.notes) == findings


def test_a_step_finds_the_statistics_complete_though_the_loss_came_from_a_work_folder():
    runner, seen = runner_for(), []
    runner._loss = 1.0
    runner.run(Scripted(lambda bench: seen.append(bool(bench.simulation.calibrator.known.tensors))))
    assert seen == [True]


@steps.register
@dataclass(frozen=True)
class WidenAndChoose(steps.Step):
    name, invalidates, judged = "widen_and_choose", steps.Invalidates.PLAN, False

    def apply(self, bench):
        bench.widen({first(bench).node: "16a8w"})
        bench.choose({"linear": (-9.0, 9.0)})
        return "both"


def test_a_step_that_widens_and_chooses_is_repeated_whole(tmp_path):
    model, data = seq(nn.Linear(8, 8)), batches((8, 8), count=5)
    recipe = opquant.Recipe(format_version=3, target=TARGET, steps=[{"name": "widen_and_choose"}])
    result, resumed = (
        opquant.quantize(model, data, recipe=recipe, work_dir=tmp_path, progress=False) for _ in range(2)
    )
    repeated = opquant.quantize(model, data, recipe=result.recipe, progress=False)
    assert same_graph(result.module, resumed.module) and same_graph(result.module, repeated.module)


def test_a_result_can_be_copied():
    result = quantized(seq(nn.Linear(8, 8)), batches((8, 8)), effort="low")
    assert same_graph(copy.deepcopy(result).module, result.module)
