"""Lowering inside a process that has its own settings for signals, warnings and the standard streams."""

import os
import signal
import sys
import warnings

import pytest
from torch import nn

import opquant
from opquant.runtimes import child
from opquant.runtimes.output import captured_output
from tests.helpers import TARGET, batches, quantized, seq


@pytest.fixture
def ignoring_children():
    previous = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    yield
    signal.signal(signal.SIGCHLD, previous)


def test_a_child_whose_status_is_lost(ignoring_children, monkeypatch):
    assert child.in_child(lambda: 7) == 7
    with pytest.raises(opquant.QuantizationError, match="crashed"):
        child.in_child(os.abort)
    with pytest.raises(opquant.QuantizationError, match="division by zero"):
        child.in_child(lambda: 1 / 0)
    monkeypatch.setattr(child, "_SECONDS", 1)
    with pytest.raises(opquant.QuantizationError, match="did not finish"):
        child.in_child(signal.pause)


def test_output_is_captured_without_standard_streams(monkeypatch):
    monkeypatch.setattr(sys, "stdout", None)
    with captured_output() as text:
        os.write(1, b"native")
        assert text() == "native"


@pytest.mark.long
@pytest.mark.parametrize("target", [TARGET, "xnnpack", "onnxruntime", "tosa", "ascend:910B"])
def test_warnings_as_errors(target, tmp_path, ignoring_children):
    data = batches((8, 16))
    module = quantized(seq(nn.Linear(16, 16)), data, target=target, effort="low").module
    with warnings.catch_warnings(action="error"):
        program = opquant.lower(module, data[0], target=target)
        program.run(*data[1])
        program.save(tmp_path / "program")
    assert program.diagnostics == []
