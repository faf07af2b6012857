"""Conditions on open sizes: computing them, and lowering a graph whose conditions export cannot prove."""

import pytest
import sympy
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.export import Dim
from torch.utils._sympy import functions

import opquant
from opquant.core import size_conditions
from tests.helpers import decibels, fn, quantized, seq

A, B = sympy.symbols("a b", integer=True, positive=True)


@given(st.integers(1, 5000), st.integers(1, 5000), st.integers(1, 9))
def test_conditions_are_computed_as_python_does(a, b, n):
    cases = {
        functions.FloorDiv(A - B, n): (a - b) // n,
        functions.PythonMod(A - B, n): (a - b) % n,
        functions.Max(A, B * n) + functions.Min(A, 7) ** 2: max(a, b * n) + min(a, 7) ** 2,
        functions.TruncToInt(functions.IntTrueDiv(A - B, n)): int((a - b) / n),
        functions.CeilToInt(0.75 * functions.ToFloat(A)): -(-3 * a // 4),
        sympy.Or(A < B, sympy.Eq(functions.Mod(A, 2), 0)): a < b or a % 2 == 0,
        sympy.And(n <= A, sympy.Ne(A, B), B <= 99): n <= a != b <= 99,
    }
    sizes = {A: torch.tensor(a).double(), B: torch.tensor(b).double()}
    assert [size_conditions.evaluate(each, sizes).item() for each in cases] == list(cases.values())


SHAPES = ({2: Dim("height", min=8, max=32), 3: Dim("width", min=8, max=32)},)


def images():
    return [torch.randn(1, 3, *size) for size in [(12, 16), (16, 12), (20, 20)]]


@pytest.mark.parametrize("window", [(2, 2), pytest.param((3, 2, 1), marks=pytest.mark.long)])
def test_a_pool_with_ceil_mode_takes_open_sizes(window):
    model = seq(nn.Conv2d(3, 8, 1), nn.ReLU(), nn.MaxPool2d(*window, ceil_mode=True), nn.Conv2d(8, 8, 1))
    data = images()
    module = quantized(model, data, target="xnnpack", effort="low").module
    program = opquant.lower(module, data[2], target="xnnpack", dynamic_shapes=SHAPES, strict=True)
    assert program.fallbacks == []
    for size in ((15, 13), (8, 9), (32, 31)):
        assert decibels(module, program.run, (torch.randn(1, 3, *size),)) > 35


def test_a_range_with_a_size_of_another_branch_is_refused():
    model, data = seq(nn.Conv2d(3, 8, 1), fn(lambda x: x * 2 if x.shape[2] % 2 else x)), images()
    module = quantized(model, data, target="xnnpack", effort="low").module
    with pytest.raises(opquant.QuantizationError, match="does not hold for the size 9 on axis 2"):
        opquant.lower(module, data[2], target="xnnpack", dynamic_shapes=SHAPES)
