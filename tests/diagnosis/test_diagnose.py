import dataclasses

import pytest
import torch
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import XNNPACKQuantizer, get_symmetric_quantization_config
from torch import nn

import opquant
from opquant.targets import get_target
from tests.helpers import TARGET, Net, batches, decibels, quantized, randomized, seq, stock


def network():
    layers = (
        nn.Conv2d(4, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Conv2d(8, 8, 3),
        nn.ReLU(),
        nn.Conv2d(8, 8, 1),
    )
    return randomized(seq(*layers, nn.Flatten(), nn.Linear(128, 8))), batches((8, 4, 6, 6), count=6)


def with_the_change(model, data, recipe, diagnosis, path):
    path.write_text(f"{recipe.model_copy(update={'steps': None})}\n{diagnosis.recipe_lines}")
    return opquant.quantize(model, data, recipe=path, progress=False).module


@pytest.mark.parametrize("effort", ["low", "default"])
def test_coarse_weights_are_named_first_and_the_suggested_line_helps(effort, tmp_path):
    model, data = network()
    result = quantized(model, data, "16a8w", overrides={"3": "16a2w"}, effort=effort)
    found = opquant.diagnose(model, result.module, data)
    worst = found.layers[0]
    assert (worst.module, found.notes, found.changes[0].nodes) == ("3", (), {"conv2d_1": "16a8w"})
    assert worst.share > 0.9 and worst.weights < worst.activations - 30
    assert found.decibels == pytest.approx(decibels(model, result.module, data[0]), abs=1.5)
    assert (
        decibels(model, with_the_change(model, data, result.recipe, found, tmp_path / "r.toml"), data[0])
        > found.decibels + 10
    )


@pytest.mark.parametrize("foreign", [False, True])
def test_a_loud_channel_is_named_first_in_any_quantizers_graph(foreign):
    model, data = network()
    with torch.no_grad():
        model[5].weight[0] *= 300
        model[7].weight[:, :16] = 0
    quantizer = XNNPACKQuantizer().set_global(get_symmetric_quantization_config(True)) if foreign else "8a8w"
    found = opquant.diagnose(model, stock(model, data, quantizer), data)
    assert (found.layers[0].module, found.notes) == ("5", ())
    assert found.layers[0].share > 0.8
    assert found.changes[0].nodes == dict.fromkeys(("conv2d_2", "flatten", "linear"), "float" if foreign else "16a8w")
    assert "module '5'" in str(found).splitlines()[2]


def test_in_place_ops_change_no_figure():
    found = []
    for in_place in (False, True):
        torch.manual_seed(0)
        model, data = seq(nn.Hardswish(), nn.Linear(8, 8), nn.SiLU(in_place), nn.Linear(8, 8)), batches((64, 8))
        quantizer = XNNPACKQuantizer().set_global(get_symmetric_quantization_config(True))
        layers = opquant.diagnose(model, stock(model, data, quantizer), data).layers
        found.append([figure for layer in layers for figure in (layer.own, layer.accumulated, layer.share)])
    assert found[1] == pytest.approx(found[0])


def test_clipping_is_counted():
    model, data = seq(nn.Linear(8, 8)), batches((256, 8))
    (layer,) = opquant.diagnose(model, stock(model, data), [x * 3 for (x,) in data]).layers
    assert 0.05 < layer.clipped < 0.5


@pytest.mark.parametrize(
    ("target", "scheme"), [(TARGET, "16a8w"), ("xnnpack", "8a8w_dynamic"), ("ascend:910B", "8a8w")]
)
def test_masks_and_dynamic_scales_are_no_error(target, scheme):
    hide = torch.ones(6, 6, dtype=torch.bool).triu(1)
    body = lambda s, x: (s.q(x) @ x.mT).masked_fill(s.hide, -torch.inf).softmax(-1) @ s.v(x)  # noqa: E731
    model, data = Net(body, q=nn.Linear(8, 8), v=nn.Linear(8, 8), hide=hide), batches((4, 6, 8))
    found = opquant.diagnose(model, quantized(model, data, scheme, target).module, data)
    assert ({layer.module for layer in found.layers[:2]}, found.notes) == ({"q", "v"}, ())
    assert all(25 < layer.own < 70 for layer in found.layers[:2])


@pytest.mark.long
def test_a_trap_of_htp_is_found_in_the_program():
    """Without its rewrite, a 16-bit average pool over 8x8 windows compiles and is wrong."""
    model, data = seq(nn.Conv2d(4, 8, 1), nn.Tanh(), nn.AvgPool2d(8), nn.Conv2d(8, 4, 1)), batches((1, 4, 32, 32))
    departures = []
    for target in (dataclasses.replace(get_target(TARGET), rewrites=()), TARGET):
        converted = quantized(model, data, "16a8w", target, effort="low").module
        program = opquant.lower(converted, data[0], target=target)
        departures.append(opquant.diagnose(model, converted, data, target=target, program=program).departure)
    assert departures == [("avg_pool2d", "2"), None]


def test_swapped_or_unrelated_arguments():
    model, data = network()
    converted = stock(model, data)
    with pytest.raises(opquant.QuantizationError, match="the float model, then"):
        opquant.diagnose(converted, model, data)
    assert "not the model's own" in opquant.diagnose(network()[0], converted, data).notes[0]
    with pytest.raises(opquant.QuantizationError, match="NaN"):
        opquant.diagnose(model, converted, [data[0][0] * torch.nan])


def test_equalised_weights_are_not_taken_for_bad_ones():
    model, data = network()
    with torch.no_grad():
        model[3].weight[0] *= 30
        model[5].weight[:, 0] /= 30
    converted = quantized(model, data).module
    assert opquant.diagnose(model, converted, data).notes == ()
    converted.meta.clear()  # as saving does
    found = opquant.diagnose(model, converted, data)
    assert "not the model's own" in found.notes[0]
    assert all(layer.own > 25 for layer in found.layers)


def test_dead_channels_are_noticed():
    first, second, sizes = nn.Conv2d(4, 8, 1, bias=False), nn.Conv2d(8, 8, 1), torch.tensor([20, 0.02] * 4)
    first.weight.data *= sizes.view(-1, 1, 1, 1)
    second.weight.data /= sizes.view(-1, 1, 1) ** 0.5
    model, data = seq(first, second), batches((4, 4, 6, 6))
    found = opquant.diagnose(model, quantized(model, data, "8a8w", effort="low").module, data)
    assert next(layer for layer in found.layers if layer.module == "0").dead_channels == 4
    assert "4 of the 8 channels of node 'conv2d'" in str(found)


def test_where_no_local_fix_is_enough_a_measured_setting_is_named():
    model, data = seq(*(nn.Linear(32, 32, bias=False) for _ in range(12))), batches((16, 32))
    found = opquant.diagnose(model, quantized(model, data, "8a4w", effort="low").module, data)
    assert (found.setting.scheme, found.setting.effort) == ("8a8w", "low") and "No local fix is enough" in str(found)
    better = quantized(model, data, found.setting.scheme, effort=found.setting.effort)
    assert decibels(model, better.module, data[0]) == pytest.approx(found.setting.decibels, abs=1.5)


@pytest.mark.parametrize(("target", "scheme"), [(TARGET, "8a4w"), ("xnnpack", "8a4w_dynamic")])
def test_the_remedies_work_as_overrides_on_the_results_own_target(target, scheme):
    model, data = seq(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32)), batches((16, 32))
    found = opquant.diagnose(model, quantized(model, data, scheme, target, effort="low").module, data)
    bare = {node: scheme for change in found.changes for node, scheme in change.nodes.items()}
    for overrides in (found.overrides, bare):
        result = quantized(model, data, scheme, target, effort="low", overrides=overrides)
        assert decibels(model, result.module, data[0]) > found.decibels + 10 and result.recipe.nodes == bare


@pytest.mark.parametrize("target", ["xnnpack", "onnxruntime", "foreign"])
def test_the_suggestions_fit_the_graphs_own_target(target):
    model, data = seq(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16)), batches((32, 16))
    model[0].weight.data[0] *= 50
    model[2].weight.data[:, 0] /= 50
    if is_foreign := target == "foreign":
        target, quantizer = "xnnpack", XNNPACKQuantizer().set_global(get_symmetric_quantization_config(True))
    else:
        quantizer = opquant.OpQuantizer(target, "8a8w")
    found = opquant.diagnose(model, stock(model, data, quantizer), data)
    assert any("names no target" in line for line in found.advice) == is_foreign
    mended = quantized(model, data, target=target, overrides=found.overrides, effort="low")
    assert decibels(model, mended.module, data[0]) > found.decibels + 6
