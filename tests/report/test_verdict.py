import dataclasses
import json
import re

import pytest
import tomlkit
import torch
from torch import nn

import opquant
from opquant import Recipe
from tests.helpers import TARGET, Net, batches, quantized, seq


class Loud(nn.Module):
    """Its body makes one huge channel, which the head ignores."""

    def __init__(self, factor):
        super().__init__()
        self.first, self.body, self.head = nn.Linear(8, 16), nn.Linear(16, 16), nn.Linear(16, 8)
        self.body.weight.data[0] *= factor
        self.head.weight.data[:, 0] = 0

    def forward(self, x):
        return self.head(self.body(self.first(x).tanh()))


def low(model, **settings):
    return quantized(model.eval(), batches((16, 8), count=6), effort="low", **settings)


def test_a_poor_result_says_so_and_its_first_suggestion_cures_it_in_both_spellings():
    model = Loud(500)
    result = low(model)
    report, best = result.report, result.report.suggestions[0]
    assert report.verdict.standing == "poor" and best.python in report.verdict.next_steps[0]
    assert str(report).splitlines()[1].startswith("Do not ship it")
    assert json.loads(report.to_json())["verdict"]["standing"] == "poor"
    recipe = Recipe.model_validate(result.recipe.model_dump() | tomlkit.loads(best.recipe).unwrap())
    again = opquant.quantize(model, batches((16, 8), count=6), recipe=recipe, progress=False)
    assert (
        again.report.verdict.standing == low(model, **eval(f"dict({best.python})")).report.verdict.standing == "sound"
    )


@pytest.mark.parametrize(("target", "scheme"), [(TARGET, "8a4w"), ("xnnpack", "8a8w_dynamic")])
def test_every_suggestion_is_accepted(target, scheme):
    model, data = Loud(1).eval(), batches((16, 8), count=6)
    suggestions = quantized(model, data, target=target, scheme=scheme).report.suggestions
    assert len(suggestions) == (3 if target == TARGET else 1)
    for each in suggestions:
        assert eval(f"dict({each.python})") == tomlkit.loads(each.recipe)
        assert Recipe(format_version=2, target=target, **tomlkit.loads(each.recipe).unwrap())


def test_the_op_that_causes_the_error_has_the_largest_share_though_later_ones_are_as_noisy():
    ops = {op.module: op for op in low(Loud(60)).report.ops}
    assert ops["body"].share > 0.9 and ops["head"].decibels < ops["body"].decibels
    assert sum(op.share or 0 for op in ops.values()) == pytest.approx(1)


def test_coarse_weights_count_for_their_layer():
    report = low(Loud(1), scheme="16a8w", overrides={"first": "16a4w"}).report
    assert max(report.ops, key=lambda op: op.share or 0).module == "first"


def test_the_report_names_the_run():
    run = low(Loud(1), seed=3).report.run
    assert (run.model, run.batches, run.samples, run.effort, run.seed) == ("Loud", 6, 96, "low", 3)
    assert run.versions["torch"] == torch.__version__.partition("+")[0] or run.versions["torch"] == torch.__version__


def test_the_verdict_follows_the_program_and_the_forecast_of_portable_ops_holds():
    model = seq(nn.Linear(8, 16), nn.GELU(), nn.LogSoftmax(-1), nn.Linear(16, 8), nn.Softmax(-1))
    result, example = low(model, target="xnnpack"), batches((16, 8))[0]
    assert [op.op for op in result.report.ops if op.portable] == ["log_softmax.int"]
    assert "1 on portable kernels" in str(result.report) and "result.lower()" in result.report.verdict.next_steps[-1]
    tried, untried = (
        result.report.with_program(opquant.lower(result.module, example, target="xnnpack", verify=verify))
        for verify in (True, False)
    )
    assert (tried.verdict.standing, untried.verdict.standing) == ("sound", "unverified")
    assert sum(tried.program.fallbacks.values()) == 1
    assert dataclasses.replace(tried, outputs=()).verdict.standing == "unmeasured"


def test_htp_s_traffic_follows_the_weights(tmp_path):
    result = low(seq(nn.Linear(8, 512), nn.Linear(512, 512)))
    program = opquant.lower(result.module, batches((16, 8))[0], target=TARGET, verify=False)
    (report := result.report.with_program(program)).save(tmp_path / "report.json")
    assert 512 * 512 < report.program.costs["bytes read"] < 2 * 512 * 512
    assert list(report.program.costs) == ["bytes read", "bytes written", "bytes spilled", "bytes filled"]
    assert opquant.Report.load(tmp_path / "report.json") == report
    # The compiler had to log more for that, which neither the user nor the device should see.
    from executorch.backends.qualcomm.serialization.qc_schema_serialize import flatbuffer_to_option
    from executorch.exir._serialize._program import deserialize_pte_binary

    (delegate,) = deserialize_pte_binary(program.buffer).program.execution_plan[0].delegates
    assert flatbuffer_to_option(delegate.compile_specs[0].value).log_level.name == "kLogLevelError"
    assert "[INFO]" not in program.compiler_log


def test_the_summary_leads_with_what_matters_and_folds_caches_and_notes():
    def body(s, x, past):
        keys = torch.cat([past, s.key(x)], 1)
        return {"keys": keys, "answer": s.head((x @ keys.mT).softmax(-1) @ keys)}

    model = Net(body, key=nn.Linear(8, 8), head=nn.Linear(8, 8))
    report = quantized(model, batches((8, 4, 8), (8, 4, 8)), "8a8w_dynamic", "xnnpack", overrides={"head": None}).report
    first, *others = str(report).splitlines()
    assert first.startswith("Sound against float: answer explained variance") and "1 that only carry state" in first
    idle = [each for each in report.diagnostics if each.remedy == "Nothing needs doing"]
    assert idle and f"{len(idle)} other note(s)" in "".join(others) and idle[0].reason not in str(report)
    shown = json.loads(re.search(r'id="data">(.*?)</script>', report.to_html())[1])["shown"]
    assert [[each["name"] for each in shown[part]] for part in ("outputs", "caches")] == [["answer"], ["keys"]]
