"""An error inside the engine reaches the user, and never changes the result in silence."""

import pytest
import torch
from torch import nn

from opquant import QuantizationError
from opquant.core.diagnostics import Kind
from opquant.core.memory import is_out_of_memory
from opquant.engine import intake
from tests.helpers import batches, quantized, seq, simulation_for

AFTER_FORK = "Unable to handle autograd's threading in combination with fork-based multiprocessing."


def too_much(*_, **__):
    torch.empty(2**60, dtype=torch.uint8)


def raising(message):
    def fail(*_, **__):
        raise RuntimeError(message)

    return fail


def model_and_data():
    return seq(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4)), batches((4, 8), count=5)


def test_a_failed_allocation_is_known_on_the_cpu():
    with pytest.raises(RuntimeError) as caught:
        too_much()
    assert is_out_of_memory(caught.value) and not is_out_of_memory(RuntimeError("shape mismatch"))


@pytest.mark.parametrize("fail", [too_much, raising("a bug in a backward pass of autograd")])
def test_a_failed_backward_pass_is_raised(monkeypatch, fail):
    monkeypatch.setattr(torch.autograd, "backward", fail)
    with pytest.raises(RuntimeError, match=r"allocate|a bug"):
        quantized(*model_and_data(), effort="low")


def test_calibration_works_where_autograd_refuses_to_run_and_says_so(monkeypatch):
    monkeypatch.setattr(torch.autograd, "backward", raising(AFTER_FORK))
    report = quantized(*model_and_data(), effort="low").report
    assert [each.kind for each in report.diagnostics if "forked" in each.reason] == [Kind.NOTE]
    assert all(op.share is None for op in report.ops)


def test_only_a_refused_size_keeps_a_batch_from_being_cut(monkeypatch):
    sim = simulation_for(*model_and_data())
    (sample, *_), executor = sim.context.fit, sim.executor
    assert not intake.runs(executor, type(sample)({node: value[:2] for node, value in sample.items()}))
    for fail in (too_much, raising("CUDA error: an illegal memory access was encountered")):
        monkeypatch.setattr(executor, "run", fail)
        with pytest.raises(RuntimeError):
            intake.runs(executor, sample)


def test_an_objective_that_runs_out_of_memory_is_not_replaced():
    def objective(wanted, got):
        if got.requires_grad:
            too_much()
        return (wanted - got).square().mean()

    with pytest.raises(QuantizationError, match="allocate"):
        quantized(*model_and_data(), effort="low", objective=objective)
