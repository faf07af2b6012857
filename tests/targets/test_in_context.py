"""Ops that are right alone, and that a backend gets wrong or refuses next to certain others."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import opquant
from opquant.analysis.metrics import sqnr
from tests.helpers import (
    TARGET,
    Net,
    SideBySide,
    aten,
    below,
    decibels,
    export,
    fn,
    nodes,
    quantized,
    randomized,
    seq,
    stock,
)


def after_linear(body):
    return Net(lambda m, x: body(m.fc(x), x), fc=nn.Linear(8, 8)), lambda: (torch.randn(1, 6, 8),)


def after_conv(body):
    return Net(lambda m, x: body(m.conv(x)), conv=nn.Conv2d(3, 4, 1)), lambda: (torch.randn(1, 3, 6, 5),)


def of_pixels(body):
    return fn(body), lambda: (torch.randint(256, (1, 4, 4, 3), dtype=torch.uint8),)


def streaming(keep):
    def body(m, x):
        window = torch.cat([m.past, x], -1)
        y = m.conv(window)
        m.past.copy_(keep(window, y))
        return y

    return Net(body, past=torch.zeros(1, 4, 2), conv=nn.Conv1d(4, 4, 3)), lambda: (torch.randn(1, 4, 3),)


def scores(cases, target, scheme, whole=True):
    """Of the backend against float, over three calls in a row."""
    model = SideBySide(model for model, _ in cases.values())
    data = [tuple(draw() for _, draw in cases.values()) for _ in range(4)]
    program = opquant.lower(quantized(model, data, scheme, target, effort="low").module, data[0], target=target)
    assert not whole or not program.fallbacks
    with torch.no_grad():
        want, got = ([run(*batch) for batch in data[:3]] for run in (copy.deepcopy(model), program.run))
    return {
        name: sqnr(*(torch.stack([call[index] for call in calls]) for calls in (want, got)))
        for index, name in enumerate(cases)
    }


@pytest.mark.long
def test_htp_keeps_clamps_casts_and_state():
    cases = {
        "relu6 into a stack": after_linear(lambda h, x: torch.stack([F.relu6(h), x])[0]),
        "ceiling into a pad": after_linear(lambda h, x: F.pad(h.clamp(max=0.1), (1, 0), value=2.0)),
        "floor above zero": after_linear(lambda h, x: h.clamp(min=0.4)),
        "ceiling below zero": after_linear(lambda h, x: F.hardtanh(h, -9.0, -0.3)),
        "clamped state": streaming(lambda window, y: y[..., 1:].clamp(min=-0.1)),
        "ceiling of a product": after_linear(lambda h, x: F.relu6(h * x * 20)),
        "short table": (nn.Embedding(20, 8), lambda: (torch.randint(20, (1, 40)),)),
        "padding beyond the kernel": in_a_row(nn.Conv2d(3, 4, (1, 3), 2, 1), shape=(1, 3, 9, 8)),
        "several tables": in_a_row(fn(lambda x: x.index_select(1, torch.arange(40) * 7 % 20)), shape=(2, 20, 8)),
        "cast into a cat": (
            fn(lambda x, ids: torch.cat([x, ids[:, None].float()], 1)),
            lambda: (torch.rand(1, 2, 8) * 9, torch.randint(30, (1, 8))),
        ),
        "pixels": of_pixels(lambda x: x[:, 1:].permute(0, 3, 1, 2) / 255),
        "group norm of joined channels": in_a_row(
            fn(lambda x: torch.cat([x, x[:, :16] * 3], 1)), nn.GroupNorm(4, 48), shape=(1, 32, 4, 4)
        ),
        "tanh on 16 rows": in_a_row(nn.Linear(8, 32), nn.Tanh(), shape=(1, 16, 8)),
        "shared heads": in_a_row(
            nn.Linear(8, 16), fn(lambda x: x[None, None].expand(1, 1, 2, 16, 16).flatten(1, 2)), shape=(1, 16, 8)
        ),
        "guarded divisor": (
            fn(lambda x, y: x * y / (y + 1e-6)),
            lambda: (torch.randn(4, 8), torch.randint(4, (4, 8)).float()),
        ),
        "labels into a cat": (
            fn(lambda ids: torch.cat([ids, torch.full((1, 1), -0.5)], 1)),
            lambda: (torch.randint(3, (1, 8)),),
        ),
    }
    assert below(scores(cases, TARGET, "16a8w"), 30) == {}


def test_a_guarded_divisor_is_never_rounded_to_zero():
    model, data = fn(lambda x, y: x * y / (y + 1e-6)), [(torch.randn(4, 8), torch.randint(4, (4, 8)).float())]
    converted = quantized(model, data, "16a8w", effort="low").module
    assert decibels(model, converted, data[0]) > 60 and opquant.validate(converted, TARGET) == []


def test_arm_counts_positions_without_the_cpu():
    def body(m, ids):
        return m.positions((ids != 0).int().cumsum(1))

    cases = {"positions": (Net(body, positions=nn.Embedding(12, 8)), lambda: (torch.randint(3, (2, 11)),))}
    assert below(scores(cases, "tosa", "8a8w"), 35) == {}


def test_a_clamp_before_a_pad_has_no_room_beyond_its_bound():
    """HTP drops the clamp, so the end of the range is all that holds back a value which calibration has not seen."""
    model = nn.Sequential(nn.Conv2d(1, 1, 1, bias=False), nn.ReLU6(), nn.ZeroPad2d(1), nn.Conv2d(1, 2, 3)).eval()
    model[0].weight.data.fill_(1)
    data = [(torch.randn(1, 1, 4, 4).clamp(max=2) * 3 * peak,) for peak in (0.7, 0.8, 0.9, 0.99)]
    result = quantized(model, data, "16a8w", effort="low")
    assert result.encodings["hardtanh"].bounds[1] == pytest.approx(6, abs=1e-3)


@pytest.mark.long
def test_xnnpack_loads_float_joins_and_pools_between_integer_layers():
    def between_convs(body):
        convs = {name: nn.Conv2d(4, 4, 1) for name in ("first", "second", "last")}
        return Net(lambda m, x: m.last(body(m.first(x), m.second(x).relu())), **convs), lambda: (
            torch.randn(1, 4, 8, 8),
        )

    cases = {
        "concat": between_convs(lambda a, b: torch.concat([a, b], 2)),
        "vstack": between_convs(lambda a, b: torch.vstack([a, b])),
        "adaptive max pool": between_convs(lambda a, b: F.adaptive_max_pool2d(a, 4) + F.adaptive_max_pool2d(b, 4)),
    }
    assert below(scores(cases, "xnnpack", "8a8w"), 25) == {}


def test_htp_restores_the_layout_beside_state():
    cases = {
        "before": after_conv(lambda h: h),
        "state": streaming(lambda window, y: y[..., 1:]),
        "after": after_conv(torch.relu),
    }
    assert below(scores(cases, TARGET, "fp16"), 35) == {}


@pytest.mark.filterwarnings("ignore::opquant.QuantizationWarning")
def test_htp_widens_a_depthwise_1x1_conv():
    assert below(scores({"scaling": in_a_row(nn.Conv2d(4, 4, 1, groups=4))}, TARGET, "16a4w"), 30) == {}


def test_htp_centres_pixels_exactly():
    assert below(scores({"pixels": of_pixels(lambda x: x.float() - 128)}, TARGET, "16a8w"), 60) == {}


@pytest.mark.long
def test_htp_runs_these_whole():
    cases = {
        "pixels": of_pixels(lambda x: x.permute(0, 3, 1, 2).float() / 255),
        "softmax into a cat": after_linear(lambda h, x: torch.cat([(h * 4).softmax(-1), x / 4], 1)),
        "rank 5": after_conv(lambda h: F.hardswish(h.unflatten(1, (2, 2))).tanh().cumsum(3)),
        "flags of rank 5": after_conv(lambda h: torch.where(~(h[None] > 0) | (h[None] > 1), 1.0, 2.0)),
        "slice on a negative axis": after_conv(lambda h: h.chunk(2, -1)[1]),
        "norm into a conv": in_a_row(nn.LayerNorm(6), nn.Conv2d(4, 4, 1)),
        "small depthwise conv": in_a_row(nn.Conv2d(4, 4, 2, 2, groups=4)),
        "stride and dilation": in_a_row(nn.Conv1d(8, 8, 3, 2, dilation=2, groups=8), shape=(1, 8, 12)),
        "shuffle of rank 5": after_conv(lambda h: F.pixel_shuffle(h[None], 2)),
        "amin": after_conv(lambda h: h.amin((2, 3))),
        "repeat": after_conv(lambda h: h.repeat(1, 1, 2, 1)),
        "topk": after_conv(lambda h: h.topk(2).values),
        "hardtanh": after_conv(lambda h: F.hardtanh(h, 0.0, 1.0)),
    }
    assert below(scores(cases, TARGET, "8a8w"), 25) == {}


def in_a_row(*layers, shape=(1, 4, 6, 6)):
    return nn.Sequential(*layers), lambda: (torch.randn(shape),)


@pytest.mark.long
def test_htp_fills_pads():
    cases = {
        "into a linear layer": in_a_row(nn.ZeroPad1d((0, 3)), nn.Linear(9, 8), shape=(1, 6, 6)),
        "as a result": in_a_row(nn.ZeroPad2d((0, 1, 0, 1))),
        "of the channels": in_a_row(nn.ConstantPad3d((0, 0, 0, 0, 0, 1), -2.0), nn.Conv2d(5, 4, 3)),
        "into a pool": in_a_row(nn.ZeroPad2d(1), nn.AvgPool2d(2), shape=(1, 4, 6, 8)),
        "into a grouped conv": in_a_row(nn.ConstantPad2d(1, -2.0), nn.Conv2d(4, 4, 2, 2, groups=4), shape=(1, 4, 6, 8)),
        "into a transposed conv": in_a_row(nn.ZeroPad1d(1), nn.ConvTranspose2d(4, 4, 2, 2, groups=4)),
        "as rows into a transposed conv": in_a_row(
            fn(lambda x: torch.cat([x, -x], 2)), nn.ConvTranspose2d(8, 4, 3, 2, 1), shape=(1, 8, 6, 8)
        ),
        "as a cat": in_a_row(fn(lambda x: torch.cat([x, torch.zeros(1, 6, 3)], -1)), nn.Linear(9, 8), shape=(1, 6, 6)),
    }
    assert below(scores(cases, TARGET, "8a8w"), 25) == {}


def test_htp_runs_these_in_float16():
    cases = {
        "padding beyond the kernel": in_a_row(nn.Conv2d(4, 4, (1, 3), 2, 1), shape=(1, 4, 6, 4)),
        "ones into a cat": after_conv(lambda h: torch.cat([torch.ones(1, 4, 6, 2), h[..., 2:]], 3)),
        "log-softmax of wide scores": after_linear(lambda h, x: (x * 60).log_softmax(-1)),
        "minimum of rank 5": after_conv(lambda h: torch.minimum(h[None], -h[None] / 2)),
        "1D with a stride": in_a_row(nn.Conv1d(4, 4, 1, 2), shape=(1, 4, 8)),
    }
    assert below(scores(cases, TARGET, "fp16a8w"), 35) == {}


@pytest.mark.filterwarnings("ignore::opquant.QuantizationWarning")  # 2-bit weights are poor
@pytest.mark.parametrize(
    ("scheme", "model", "shape"),
    [
        ("8a8w", nn.Softmax(-1), (24, 5)),
        ("fp16", fn(lambda x: x.flatten() - 8), (30, 30)),
        ("16a2w", nn.Sequential(*(nn.Conv2d(3, 3, 3, padding=1) for _ in range(3))), (1, 3, 9, 8)),
    ],
)
def test_htps_own_arithmetic_raises_no_alarm(scheme, model, shape):
    x = torch.rand(shape) * 0.8 if scheme == "8a8w" else torch.randn(shape) * 8
    assert (
        opquant.lower(quantized(model.eval(), [(x,)], scheme, effort="low").module, x, target=TARGET).diagnostics == []
    )


@pytest.mark.long
def test_xnnpack_loads_and_computes_these():
    cases = {
        "pad into a float op": after_linear(lambda h, x: F.gelu(F.pad(h, (1, 1)))),
        "prelu of rank 3": after_linear(lambda h, x: F.prelu(h, torch.linspace(0.1, 0.6, 6))),
        "softmax over the width": after_conv(lambda h: (h * 3).softmax(-1)),
        "two layouts of one tensor": after_conv(
            lambda h: F.glu(h, 2).flatten() + h.exp().flatten()[:60] + h.flatten()[:60].sin()
        ),
        "a clamp and another reader": in_a_row(
            nn.Conv1d(4, 4, 1), fn(lambda h: torch.cat([h.mean(1, True), F.relu6(h) + h.sin()], 1)), shape=(1, 4, 8)
        ),
        "hardtanh up to one": after_conv(lambda h: F.hardtanh(h, -0.5, 1.0)),
        "pools": after_conv(lambda h: F.adaptive_max_pool2d(F.avg_pool2d(h[0], 2, 1), 3)),
        "3D pools": after_conv(lambda h: F.max_pool3d(F.avg_pool3d(h[None], 2, 1), 2)),
        "max": after_conv(lambda h: h.max(1).values),
        "fractional upsampling": after_conv(lambda h: F.interpolate(h, scale_factor=1.5, mode="bilinear")),
        "streaming": streaming(lambda window, y: window[..., -2:]),
    }
    assert below(scores(cases, "xnnpack", "8a8w", whole=False), 25) == {}


def test_xnnpack_loads_these_around_dynamic_layers():
    layers = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(), nn.Linear(5, 8))
    cases = {
        "linear behind a conv": (layers, lambda: (torch.randn(2, 3, 6, 5),)),
        "linear behind a pool": in_a_row(nn.AdaptiveMaxPool2d(3), nn.Linear(3, 4)),
        "state from a float layer": streaming(lambda window, y: y[..., 1:]),
    }
    assert below(scores(cases, "xnnpack", "8a8w_dynamic", whole=False), 25) == {}


def rewritten(model, *inputs):
    return opquant.OpQuantizer(TARGET).transform_for_annotation(export(model, inputs))


BOUND = st.none() | st.floats(-2, 2, width=16)


@settings(max_examples=20)
@given(BOUND, BOUND)
def test_any_clamp_stays_exact_and_holds_zero(low, high):
    model, x = fn(lambda x: x.clamp(-3.0 if low is high is None else low, high)), torch.randn(40)
    graph = rewritten(model, x)
    assert torch.equal(graph(x), model(x))
    for clamp in nodes(graph, aten.clamp.default):
        assert (clamp.args[1] or 0) <= 0 <= ((*clamp.args, None)[2] or 0)


@settings(max_examples=15)
@given(st.lists(st.integers(-1, 2), min_size=4, max_size=4), st.sampled_from([0.0, -1.5]))
def test_any_pad_stays_exact(amounts, fill):
    model, x = fn(lambda x: F.pad(x, amounts, value=fill)), torch.randn(2, 4, 5)
    assert torch.equal(rewritten(model, x)(x), model(x))


def test_equal_clamps_and_a_pad_within_them_cost_no_product():
    model, x = fn(lambda x: F.pad(torch.cat([F.relu6(x), F.relu6(x + 1)]), (1, 1))), torch.randn(2, 4)
    graph = rewritten(model, x)
    assert not nodes(graph, aten.mul.Tensor)
    assert decibels(model, graph, (x,)) > 100


@pytest.mark.long
@pytest.mark.parametrize(("norm", "shape"), [(nn.BatchNorm1d, (2, 384)), (nn.BatchNorm2d, (1, 288, 3, 3))])
def test_a_wide_batch_norm_by_itself_compiles_for_htp(norm, shape):
    cases = {"norm": (randomized(norm(shape[1])).eval(), lambda: (torch.randn(shape),))}
    assert scores(cases, TARGET, "16a8w")["norm"] > 55


def test_stock_convert_widens_the_kernel_of_such_a_norm_too():
    model, data = seq(randomized(nn.BatchNorm2d(288))), [(torch.randn(1, 288, 3, 3),)]
    converted = stock(model, data, opquant.OpQuantizer(TARGET, "16a8w"))
    assert decibels(model, opquant.lower(converted, data[0], target=TARGET).run, data[0]) > 55
