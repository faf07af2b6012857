"""A tensor that ruins an otherwise good model gets more bits, or stays in float on a CPU."""

import math

import pytest
import torch
from torch import nn

from tests.helpers import TARGET, Net, decibels, quantized


def fourier_features(width=64):
    def body(m, x):
        phases = 2 * math.pi * ((2 * x - 1) @ m.frequencies)
        return m.head(torch.cat([phases.sin(), phases.cos()], -1))

    head = nn.Sequential(nn.Linear(32, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 3))
    return Net(body, frequencies=torch.randn(3, 16) * 15, head=head), [(torch.rand(1, 64, 3),) for _ in range(8)]


def was_kept(result):
    return any(step.name == "widen_dominant" and step.kept for step in result.report.steps)


@pytest.mark.parametrize(
    ("target", "scheme", "word"),
    [
        (TARGET, "16a8w", "16a16w"),
        ("xnnpack", "8a8w", "float"),
        ("xnnpack", "auto", "float"),
        ("litert", "8a8w", "fp32"),
    ],
)
def test_fourier_features_are_spared_and_that_is_said(target, scheme, word):
    model, data = fourier_features()
    spared, plain = (quantized(model, data, scheme, target, **settings) for settings in ({}, {"spare_bits": 0}))
    fresh = (torch.rand(1, 64, 3),)
    assert decibels(model, spared.module, fresh) > 35 and decibels(model, plain.module, fresh) < 22
    assert any("most of the model's error" in note.reason and word in note.reason for note in spared.diagnostics)
    assert spared.report.quantized_bytes < 1.05 * plain.report.quantized_bytes


def test_a_weight_beyond_the_spare_bits_is_not_widened():
    model, data = fourier_features(width=8)
    assert not was_kept(quantized(model, data, "16a8w"))
    assert was_kept(quantized(model, data, "16a8w", spare_bits=2))


def test_an_op_that_the_user_names_keeps_its_scheme():
    model, data = fourier_features()
    assert not was_kept(quantized(model, data, "16a8w", overrides={"matmul": "16a8w"}))


def test_a_tensor_whose_encoding_the_user_gives_keeps_it():
    model, data = fourier_features()
    plain = quantized(model, data, "8a8w", "xnnpack", effort="low", spare_bits=0)
    given = {"matmul": plain.encodings["matmul"]}
    assert "matmul" not in quantized(model, data, "8a8w", "xnnpack").encodings
    assert (
        quantized(model, data, "8a8w", "xnnpack", encodings=given).encodings["matmul"].bounds == given["matmul"].bounds
    )


@pytest.mark.long
def test_the_chip_keeps_the_precision_of_a_16_bit_weight():
    model, data = fourier_features()
    assert decibels(model, quantized(model, data, "16a8w").lower().run, (torch.rand(1, 64, 3),)) > 33


def magnifying_stem():
    """Twelve small layers whose errors count alike, and which a sine magnifies."""
    generator = torch.Generator().manual_seed(0)
    stem = nn.ModuleList(nn.Linear(8, 8, bias=False) for _ in range(12))
    for layer in stem:
        layer.weight.data = torch.linalg.qr(torch.randn(8, 8, generator=generator))[0]

    def body(m, x):
        for layer in m.stem:
            x = layer(x)
        return m.head((x * 12).sin())

    head = nn.Sequential(nn.Linear(8, 192), nn.ReLU(), nn.Linear(192, 192), nn.ReLU(), nn.Linear(192, 8))
    return Net(body, stem=stem, head=head), [(torch.randn(64, 8, generator=generator),) for _ in range(9)]


def test_many_small_weights_that_cause_most_of_the_error_get_16_bits_within_the_spare_bits():
    model, (fresh, *data) = magnifying_stem()
    spared, plain = (quantized(model, data, "16a8w", spare_bits=bits) for bits in (0.25, 0))
    assert was_kept(spared) and spared.report.quantized_bytes < 1.035 * plain.report.quantized_bytes
    assert decibels(model, spared.module, fresh) > decibels(model, plain.module, fresh) + 6


@pytest.mark.parametrize("target", [TARGET, "ethos-u:u85-256"])
def test_the_phases_of_a_time_step_get_16_bits_on_an_npu(target):
    def body(m, x, step):
        phases = step * m.frequencies
        return m.last(m.first(x) + m.time(torch.cat([phases.sin(), phases.cos()], 1))[..., None, None])

    layers = {"first": nn.Conv2d(4, 8, 1), "last": nn.Conv2d(8, 4, 1), "time": nn.Linear(8, 8)}
    model = Net(body, frequencies=torch.tensor([[1, 0.1, 0.01, 0.001]]), **layers)
    data = [(torch.randn(8, 4, 32, 32), torch.rand(8, 1) * 1000) for _ in range(8)]
    spared, plain = (quantized(model, data, "8a8w", target, spare_bits=bits) for bits in (0.25, 0))
    assert decibels(model, spared.module, data[0]) > decibels(model, plain.module, data[0]) + 6
    assert spared.encodings["conv2d"].format.bits == 8


def test_a_small_class_token_is_spared_along_its_residual_connection():
    def body(m, x):
        tokens = torch.cat([m.token, m.embed(x)], 1) + m.positions
        return m.head((tokens + m.mix(m.norm(tokens)))[:, 0])

    small = {"token": torch.randn(1, 1, 32) * 0.02, "positions": torch.randn(1, 9, 32) * 0.02}
    layers = {name: nn.Linear(32, 32) for name in ("embed", "mix", "head")}
    model, data = Net(body, norm=nn.LayerNorm(32), **small, **layers), [(torch.randn(1, 8, 32) * 2,) for _ in range(8)]
    result = quantized(model, data, "8a8w", "xnnpack")
    assert was_kept(result) and decibels(model, result.module, data[0]) > 28


def test_a_guarded_divisor_stays_in_float_on_a_cpu():
    def body(m, x):
        weights = m.fc(x).exp()
        return x / (weights.sum(-1, keepdim=True) + 1e-6)

    model, data = Net(body, fc=nn.Linear(4, 2)), [(torch.randn(64, 4) * 4,) for _ in range(4)]
    assert decibels(model, quantized(model, data, "8a8w", "xnnpack", effort="low").module, data[0]) > 22
