import pytest
from torch import nn

import opquant
from benchmarks.quantizers import QUANTIZERS, TARGET, convert, spending, with_weights_dequantized
from tests.helpers import batches, decibels, seq


@pytest.mark.parametrize("name", QUANTIZERS)
def test_both_quantizers_are_measured_alike(name):
    model, data = seq(nn.Conv2d(4, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32, 4)), batches((1, 4, 4, 4))
    converted = convert(model, data, QUANTIZERS[name]("16a4w"))
    assert spending(converted, data[0]) == {"weight bits": 4, "wide %": 100}
    assert decibels(converted, with_weights_dequantized(converted), data[0]) == float("inf")
    assert opquant.validate(converted, TARGET) == []
