"""No argument is dropped in silence."""

import inspect
import threading
import warnings

import pytest
from torch import nn

import opquant
from opquant import QuantizationError, QuantizationWarning, Recipe
from opquant.rules import OpQuantRule, unary
from tests.helpers import TARGET, Net, aten, batches, quantized, same_graph, seq

MODEL, DATA = seq(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4)), batches((4, 8), count=2)
SETTLED = {"overrides": {"2": "16a8w"}, "observer": "minmax", "rules": [OpQuantRule([aten.erf.default], "Erf", unary)]}


@pytest.fixture(scope="module")
def result():
    return quantized(MODEL, DATA, "8a4w", effort="low", **SETTLED)


@pytest.mark.parametrize(
    ("name", "held"),
    [
        ("scheme", "16a8w"),
        ("promote", 0.5),
        ("effort", "low"),
        ("seed", 3),
        ("strict", True),
        ("observer", "minmax"),
        ("spare_bits", 1.0),
    ],
)
def test_a_default_that_is_spelt_out_cannot_contradict_the_recipe(name, held):
    shown = eval(repr(inspect.signature(opquant.quantize).parameters[name].default))
    with pytest.raises(QuantizationError, match=f"differ in {name}"):
        opquant.quantize(MODEL, DATA, recipe=Recipe(format_version=1, target=TARGET, **{name: held}), **{name: shown})


def test_a_call_may_repeat_its_recipe():
    recipe = Recipe(format_version=1, target=TARGET.lower(), effort="low", observer="percentile", percentile=99.0)
    repeated = {"effort": "low", "promote": 0, "observer": opquant.Percentile(99), "target": TARGET}
    assert opquant.quantize(MODEL, DATA, recipe=recipe, progress=False, **repeated).recipe.percentile == 99
    with pytest.raises(QuantizationError, match="differ in percentile"):
        opquant.quantize(MODEL, DATA, recipe=recipe, observer="percentile")
    with pytest.raises(QuantizationError, match="differ in overrides"):
        opquant.check(MODEL, DATA[0], recipe=recipe, overrides={"0": None})


def test_spare_bits_at_low_effort():
    with pytest.warns(QuantizationWarning, match="spare_bits= has no effect"):
        quantized(MODEL, DATA, effort="low", spare_bits=1)


@pytest.mark.parametrize(
    "change",
    [{"overrides": {"2": None}}, {"observer": "mse"}, {"rules": [OpQuantRule([aten.tanh.default], "Gelu", unary)]}],
)
def test_a_result_cannot_be_prepared_with_other_settings(result, change):
    with pytest.raises(QuantizationError, match=f"cannot apply {next(iter(change))}="):
        opquant.prepare(result, DATA[0], target=TARGET, qat=True, **change)


@pytest.mark.parametrize("change", [{"scheme": "8a8w"}, {"dynamic_shapes": {}}])
def test_what_a_result_ignores_is_a_warning(result, change):
    with pytest.warns(QuantizationWarning, match=f"{next(iter(change))}=.* has no effect") as caught:
        opquant.prepare(result, DATA[0], target=TARGET, qat=True, **change)
    assert caught[0].filename == __file__


def test_a_result_may_be_prepared_with_its_own_settings(result):
    with warnings.catch_warnings(action="error", category=QuantizationWarning):
        assert opquant.prepare(result, DATA[0], target=TARGET, qat=True, scheme="8a4w", **SETTLED).training


def test_strict_holds_for_a_result():
    result = quantized(Net(lambda s, x: s.fc(x).lgamma(), fc=nn.Linear(8, 8)), DATA, effort="low")
    with pytest.raises(QuantizationError, match=r"(?s)strict=True.*lgamma"):
        opquant.prepare(result, DATA[0], target=TARGET, qat=True, strict=True)


def test_a_selector_that_quantizes_nothing():
    model = seq(seq(nn.Linear(8, 8), nn.Tanh()), nn.Tanh())

    def findings(overrides):
        report = opquant.check(model, DATA[0], target="xnnpack", overrides=overrides)
        return [found.reason for found in report.diagnostics if found.kind != "note"]

    for key in (aten.tanh.default, nn.Tanh, "1"):
        (reason,) = findings({key: "8a8w"})
        assert "quantizes nothing" in reason
    assert findings({"0": "8a8w", "1": None}) == []


@pytest.mark.parametrize(("shapes", "count"), [(None, 1), ({}, 0)])
def test_check_exports_as_quantize_does(shapes, count):
    model = Net(lambda s, x: s.fc(x).median(0).values, fc=nn.Linear(8, 8))
    forecast = opquant.check(model, DATA[0], target=TARGET, dynamic_shapes=shapes).fallbacks
    assert len(forecast) == count
    assert forecast == quantized(model, DATA, effort="low", dynamic_shapes=shapes).report.fallbacks


def test_threads_take_turns():
    done = {}
    jobs = {
        "one": lambda: quantized(MODEL, DATA, effort="low").module,
        "other": lambda: quantized(MODEL, DATA, effort="low").module,
        "prepare": lambda: opquant.prepare(MODEL, DATA[0], target=TARGET),
        "check": lambda: opquant.check(MODEL, DATA[0], target=TARGET),
    }
    threads = [threading.Thread(target=lambda name=name: done.update({name: jobs[name]()})) for name in jobs]
    for act in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            act(thread)
    assert done.keys() == jobs.keys()
    assert same_graph(done["one"], done["other"])
