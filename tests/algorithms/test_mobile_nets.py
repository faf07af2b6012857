"""The steps for the kinds of model that phones run: gated convs, vision transformers, detectors and narrow heads."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import opquant
from opquant import steps
from tests.helpers import (
    TARGET,
    Net,
    aten,
    batches,
    decibels,
    export,
    incoming,
    lowered_whole,
    nodes,
    only,
    quantized,
    seq,
)


def after(step, model, data, scheme="8a8w"):
    """The step's outcome, and the float graph that it leaves."""
    graph = export(model, data[0])
    return opquant.Tuner(graph, opquant.OpQuantizer(TARGET, scheme), data, progress=False).run(step), graph


def gated(activation):
    """Half of the channels are a hundred times quieter than the others, and count as much."""
    first, depthwise, sizes = nn.Conv2d(4, 8, 1, bias=False), nn.Conv2d(8, 8, 3, groups=8), torch.tensor([20, 0.2] * 4)
    first.weight.data *= sizes.view(-1, 1, 1, 1)
    depthwise.weight.data /= sizes.view(-1, 1, 1, 1)
    return seq(first, activation, depthwise), batches((4, 4, 8, 8), count=6)


@pytest.mark.parametrize("activation", [nn.Hardswish(), nn.SiLU(), Net(lambda _, x: x * functional.hardsigmoid(x))])
def test_equalisation_passes_a_gate_and_keeps_the_function(activation):
    model, data = gated(activation)
    outcome, graph = after(steps.Equalize(spare_activations=1), model, data)
    assert outcome.kept and outcome.gain > 15
    assert decibels(model, graph, data[0]) > 100


def test_the_chip_confirms_a_gate_and_no_spare_bits_add_none():
    model, data = gated(nn.Hardswish())
    result = quantized(model, data, strict=True, spare_bits=0.25)
    assert decibels(model, lowered_whole(result.module, data[0]).run, data[0]) > 28
    assert len(nodes(quantized(model, data, spare_bits=0).module, aten.conv2d.default)) == 2


def test_strict_adds_no_conv_before_a_gate():
    model, data = gated(nn.Hardswish())
    for strict, convs in ((False, 3), (True, 2)):  # the shortcut keeps the strict result from being poor
        whole = Net(lambda s, x: s.inner(x) + 5 * x[:, :1, 1:-1, 1:-1], inner=model)
        assert len(nodes(quantized(whole, data, strict=strict).module, aten.conv2d.default)) == convs


@pytest.mark.parametrize(("activation", "low", "high"), [(nn.Hardswish(), -3, None), (nn.Hardsigmoid(), -3, 3)])
def test_a_range_ends_where_its_reader_saturates(activation, low, high):
    model, data = gated(activation)
    op = aten.hardsigmoid.default if high else aten.hardswish.default
    bounds = incoming(only(quantized(model, data, effort="low").module, op)).bounds
    assert bounds[0] == pytest.approx(low, abs=0.2) and (
        bounds[1] == pytest.approx(high, abs=0.1) if high else bounds[1] > 20
    )


def test_keys_lose_what_they_share_and_queries_and_values_do_not():
    def body(s, x):
        q, k, v = s.qkv(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4).unbind()
        return functional.scaled_dot_product_attention(q, k, v)

    model, data = Net(body, qkv=nn.Linear(8, 24)), batches((4, 6, 8), count=6)
    model.qkv.bias.data[8:16] = 30
    outcome, graph = after(steps.Absorb(), model, data)
    assert outcome.kept and outcome.gain > 10
    assert decibels(model, graph, data[0]) > 80


@pytest.mark.parametrize("name", ["linear_1", "matmul"])
def test_keys_are_not_centered_under_a_range_that_the_user_has_set(name):
    layers = {part: nn.Linear(8, 8) for part in "qkv"}
    model, data = Net(lambda s, x: (s.q(x) @ s.k(x).mT).softmax(-1) @ s.v(x), **layers), batches((4, 6, 8), count=6)
    model.k.bias.data += 3
    given = {name: quantized(model, data, effort="low").encodings[name]}
    details = [
        next(step.detail for step in quantized(model, data, encodings=encodings).report.steps if step.name == "absorb")
        for encodings in (None, given)
    ]
    assert details == ["1 layers' keys", "nothing to do"]


def test_a_vision_transformer_with_layer_scales_is_rotated_though_it_returns_its_stream():
    def body(s, x):
        x = s.patches(x).flatten(2).transpose(1, 2)
        for norm, layer in zip(s.norms, s.layers, strict=True):
            x = x + layer(norm(x)) * s.scale
        return s.last(x)[:, 0]

    layers = nn.ModuleList(seq(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 32)) for _ in range(2))
    norms = nn.ModuleList(nn.LayerNorm(32) for _ in range(3))
    model = Net(
        body, patches=nn.Conv2d(3, 32, 2, 2), norms=norms[:2], last=norms[2], layers=layers, scale=torch.rand(32)
    )
    model.patches.weight.data[0] *= 10
    for norm in norms:
        norm.weight.data[0] = 0.01
    data = batches((4, 3, 6, 6), count=6)
    result, plain = quantized(model, data), quantized(model, data, effort="low")
    assert {"absorb", "rotate_shortcuts"} <= {step.name for step in result.report.steps if step.kept}
    assert not nodes(result.module, aten.mul.Tensor)
    assert decibels(model, result.module, data[0]) > decibels(model, plain.module, data[0]) + 3


@pytest.mark.parametrize("scheme", ["16a4w", "16a4w_block"])
def test_a_tall_narrow_layer_gets_a_transform_and_the_chip_confirms_it(scheme):
    model, data = seq(nn.Linear(32, 2048, bias=False)), batches((1, 64, 32), count=6)
    model[0].weight.data[:, 0] = 3 * torch.randn(2048)
    data = [(x * torch.tensor([0.02] + [1] * 31),) for (x,) in data]
    result, plain = (quantized(model, data, scheme, spare_bits=bits) for bits in (0.25, 0))
    assert "rotate_head" in [step.name for step in result.report.steps if step.kept]
    on_chip = decibels(model, lowered_whole(result.module, data[0]).run, data[0])
    assert on_chip > decibels(model, plain.module, data[0]) + 1


def detector(arrange):
    def body(s, x):
        return arrange(torch.cat([s.box(x).sigmoid() * 640, s.score(x).sigmoid()], 1))

    return Net(body, box=nn.Conv2d(3, 4, 1), score=nn.Conv2d(3, 8, 1)), batches((2, 3, 6, 6), count=6)


def test_scores_beside_boxes_keep_their_resolution(tmp_path):
    model, data = detector(lambda rows: rows.flatten(2).transpose(1, 2))
    result = quantized(model, data)
    assert "joins values of very different size" in str(result.report) and "count alike" in result.report.objective
    result.save(tmp_path / "result")
    again = opquant.quantize(model, data, recipe=opquant.load(tmp_path / "result").recipe, progress=False)
    for run in (opquant.lower(result.module, data[0], target=TARGET).run, again.module):
        assert decibels(lambda x: model(x)[..., 4:], lambda x, run=run: run(x)[..., 4:], data[0]) > 38


def test_scores_keep_their_resolution_where_the_boxes_are_scaled_behind_the_join():
    model = Net(lambda s, x: s.fc(x).sigmoid() * s.units, fc=nn.Linear(8, 7), units=torch.tensor([640.0] * 4 + [1] * 3))
    result = quantized(model, data := batches((16, 8), count=6))
    assert decibels(lambda x: model(x)[:, 4:], lambda x: result.module(x)[:, 4:], data[0]) > 35


def test_a_scale_whose_encoding_is_given_is_not_folded():
    model = Net(lambda s, x: s.b(s.a(x) * s.scale), a=nn.Linear(8, 8), b=nn.Linear(8, 8), scale=torch.rand(8))
    given = {"mul": quantized(model, data := batches((16, 8)), effort="low").encodings["mul"]}
    assert quantized(model, data, encodings=given).encodings["mul"] == given["mul"]


def test_a_range_holds_all_values_for_a_saturating_reader_in_float():
    model, data = Net(lambda s, x: s.fc(20 * x).sigmoid().log(), fc=nn.Linear(8, 8)), batches((16, 8))
    result = quantized(model, data, effort="low", overrides={aten.sigmoid: None, aten.log: None})
    assert decibels(model, result.module, data[0]) > 30


def test_a_strict_run_refuses_to_join_on_the_cpu():
    with pytest.raises(opquant.QuantizationError, match="Return those tensors apart"):
        quantized(*detector(lambda rows: rows), strict=True)


def test_a_join_that_the_graph_computes_with_stays_quantized():
    model, data = detector(lambda rows: rows.square())
    assert not quantized(model, data).report.fallbacks
