"""An op past one of Arm's limits on sizes is rewritten, or else the quantizer names it before lowering."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import opquant
from tests.helpers import batches, decibels, fn, quantized, seq

U55 = "ethos-u:u55-128"


@pytest.mark.long
def test_resizes_beyond_tosas_ratios_stay_on_the_chip():
    def resizes(x):
        small = F.interpolate(x, (2, 2), mode="bilinear"), F.interpolate(x, (1, 3), mode="bilinear", align_corners=True)
        return *small, F.interpolate(x[..., :1, :1], (300, 1))

    model, data = fn(resizes), batches((1, 4, 33, 33))
    result = quantized(model, data, target="ethos-u:u85-256", effort="low")
    program = opquant.lower(result.module, data[0], target="ethos-u:u85-256", strict=True)
    assert program.fallbacks == [] and all(each.kind == "note" for each in result.diagnostics)
    assert decibels(model, program.run, data[0]) > 25


# Each is a layer with an input's shape, and whether U55 runs it.
LIMITS = {
    "rows of a sum": (fn(lambda x: x.sum(-1)), (1, 65537, 2), False),
    "most rows of a sum": (fn(lambda x: x.sum(-1)), (1, 65536, 2), True),
    "rows of a softmax": (nn.Softmax(1), (1, 2, 257, 256), False),
    "rows of a norm": (nn.LayerNorm(2), (1, 65537, 2), False),
    "mean as a conv": (nn.AdaptiveAvgPool2d(1), (1, 1100, 60, 2), True),
    "wide pool": (nn.MaxPool2d((1, 257), 1), (1, 2, 1, 260), False),
    "long pool": (nn.MaxPool1d(2), (1, 2, 65538), False),
    "much padding": (nn.ConvTranspose2d(2, 2, 2, padding=2), (1, 2, 8, 8), False),
}


@pytest.mark.parametrize("name", LIMITS)
def test_an_op_past_a_limit_of_u55_is_forecast(name):
    layer, shape, runs = LIMITS[name]
    report = opquant.check(seq(layer), (torch.randn(shape),), target=U55)
    assert any(each.kind == "fallback" for each in report.diagnostics) != runs
