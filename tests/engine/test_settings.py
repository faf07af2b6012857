"""torch's own settings, during a call and after it. CUDA is a mock here."""

import pytest
import torch
from torch import backends, nn

import opquant
from opquant.core.graph import faking, is_tensor, value
from opquant.engine.isolation import full_precision, isolated
from tests.helpers import TARGET, batches, quantized, seq
from tests.llm import models

OPS = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul, backends.mkldnn.conv]


def settings():
    older = []
    for read in (torch.get_float32_matmul_precision, lambda: backends.cudnn.allow_tf32):
        try:
            older.append(read())
        except RuntimeError:
            older.append("mixed")
    return [*older, *(op.fp32_precision for op in (backends, backends.cudnn, *OPS)), backends.cudnn.deterministic]


@pytest.mark.parametrize(
    "choose",
    [
        lambda: None,
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(backends.cuda.matmul, "allow_tf32", True),
        lambda: setattr(backends.cuda.matmul, "fp32_precision", "tf32"),
        lambda: setattr(backends.cudnn.conv, "fp32_precision", "ieee"),
        lambda: setattr(backends.cudnn, "allow_tf32", False),
        lambda: setattr(backends, "fp32_precision", "tf32"),
    ],
)
def test_tf32_is_off_during_a_run_and_back_after_it(choose):
    usual = settings()
    with full_precision():  # which undoes the choice
        torch.backends.cudnn.allow_tf32 = True
        choose()
        chosen = settings()
        with isolated(0):
            assert not backends.cuda.matmul.allow_tf32 and not backends.cudnn.allow_tf32
            assert {op.fp32_precision for op in OPS} == {"ieee"}
        after = settings()
        backends.fp32_precision = "none"
    assert after == chosen and settings() == usual


def test_a_job_on_the_cpu_does_not_start_cuda(monkeypatch):
    started = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_rng_state", started.append)
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda *_: None)
    with torch.random.fork_rng():
        assert started.pop() == 0
    model, data, before = seq(nn.Linear(4, 4)), batches((2, 4)), settings()
    result = quantized(model, data, target="xnnpack", effort="low")
    result.lower()
    opquant.diagnose(model, result.module, data, target="xnnpack")
    assert not started and settings() == before


@pytest.mark.long
def test_a_language_model_that_was_made_on_cuda_runs_and_lowers_on_the_cpu(monkeypatch):
    model, ids = models.quantized(models.tiny("llama", layers=1), TARGET), models.prompt()
    module = model._parts.result.module
    tokens, *_, last = module.graph.find_nodes(op="placeholder")
    with module.graph.inserting_after(last):  # this op fails here unless the graph is moved to the CPU
        moved = module.graph.call_function(torch.ops.aten._to_copy.default, (tokens,), {"device": torch.device("cuda")})
    moved.meta["val"] = value(tokens)
    tokens.replace_all_uses_with(moved, lambda user: user is not moved)
    for node in module.graph.nodes:
        if is_tensor(node):
            with faking(module):
                node.meta["val"] = torch.empty(value(node).shape, dtype=value(node).dtype, device="cuda")
    module.recompile()
    assert "cuda" in module.code and model.logits(ids, 5).is_cpu

    def compiled(methods, *_, **options):
        for graph, inputs in methods.values():
            assert graph(*inputs)[0].is_cpu
        raise InterruptedError  # the compiler would add only time

    monkeypatch.setattr("opquant.llm._model.compiled", compiled)
    with pytest.raises(InterruptedError):
        model.lower()
