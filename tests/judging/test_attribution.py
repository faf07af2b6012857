import functools

import pytest
from torch import nn

import opquant
from opquant.engine.budget import Budget
from opquant.engine.context import Setup
from tests.helpers import batches, quantized, seq


def layers(count):
    return seq(*(nn.Linear(32, 32, bias=False) for _ in range(count))), batches((256, 32), count=3)


def test_the_report_and_the_diagnosis_give_the_same_shares():
    model, data = layers(3)
    result = quantized(model, data, effort="low")
    diagnosed = {layer.module: layer.share for layer in opquant.diagnose(model, result.module, data).layers}
    assert {op.module: op.share for op in result.report.ops} == pytest.approx(diagnosed, abs=0.05)


@pytest.mark.parametrize("coarse", ["0", "2"])
def test_a_model_too_large_to_search_is_blamed_at_its_costliest_weights(monkeypatch, coarse):
    monkeypatch.setattr("opquant.api.quantizing.Setup", functools.partial(Setup, budget=Budget(weights=2**11)))
    result = quantized(*layers(4), "16a8w", overrides={coarse: "16a2w"}, effort="low")
    (found,) = (found for found in result.diagnostics if found.kind == "accuracy")
    assert f"'{coarse}.weight'" in found.reason
