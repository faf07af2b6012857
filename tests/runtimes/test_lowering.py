"""What the built-in lowerings must keep of a model, on their real runtimes."""

import copy
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional

import opquant
from opquant.runtimes.child import in_child
from tests.helpers import TARGET, Net, batches, decibels, fn, quantized, seq


@pytest.mark.parametrize("target", ["xnnpack", TARGET, "ascend:910B"])
def test_a_program_starts_from_the_first_state_and_takes_keys_in_any_order(target, tmp_path, monkeypatch):
    def body(s, given):
        s.level.copy_(0.5 * s.level + given["new"]["a"].abs())
        return s.fc(s.level) - given["b"]

    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))  # nothing can be written there
    model = Net(body, level=torch.full((1, 8), 3.0), fc=nn.Linear(8, 8))
    data = [({"new": {"a": a}, "b": b},) for a, b in batches((1, 8), (1, 8), count=12)]
    module = quantized(model, data, target=target, effort="low").module
    module.level.fill_(2)
    reference, swapped = copy.deepcopy(module), [(dict(reversed(given.items())),) for (given,) in data]
    program = opquant.lower(module, swapped[0], target=target, strict=True)
    assert [decibels(reference, program.run, batch) > 30 for batch in (*data[:2], swapped[2])] == [True] * 3
    assert (module.level == 2).all()
    program.save(tmp_path / "saved")
    if target == TARGET:
        assert torch.full((8,), 2.0).numpy().tobytes() in program.buffer
        before = [os.fstat(stream).st_ino for stream in (1, 2)]
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda batch: program.run(*batch), data))
        assert [os.fstat(stream).st_ino for stream in (1, 2)] == before
    with pytest.raises(opquant.QuantizationError, match="no_such"):
        opquant.lower(module, data[0], target=target, no_such=1)


def test_ops_without_a_kernel_are_replaced():
    def body(s, ids, offsets, x):
        bags = [functional.embedding_bag(ids, s.table, offsets, mode=mode, padding_idx=3) for mode in ("mean", "max")]
        weighted = functional.embedding_bag(
            ids, s.table, offsets, mode="sum", per_sample_weights=x.flatten()[:8], include_last_offset=True
        )
        order = (*x.sort(0, descending=True), x.argsort(), *x.median(1), x.median(), *x.kthvalue(2), *x.cummax(1))
        return *bags, weighted, *order

    model = Net(body, table=torch.randn(10, 4))
    example = (torch.tensor([1, 3, 4, 3, 9, 0, 0, 7]), torch.tensor([0, 3, 3, 4, 8]), torch.randn(3, 4))
    program = opquant.lower(model, example, target="xnnpack", strict=True)
    torch.testing.assert_close(program.run(*example), model(*example))


def test_an_op_that_stays_without_a_kernel_is_named():
    model, x = fn(lambda x: (x * 2).logcumsumexp(1)), torch.randn(2, 4)
    with pytest.raises(opquant.QuantizationError, match="logcumsumexp"):
        opquant.lower(model, x, target="xnnpack")
    (found,) = opquant.lower(model, x, target=TARGET).diagnostics
    assert "no kernel for aten::logcumsumexp" in found.reason


def test_htp_says_when_a_graph_fails_for_being_xnnpacks():
    data = batches((4, 8))
    module = quantized(seq(nn.Linear(8, 8)), data, target="xnnpack", effort="low").module
    with pytest.raises(opquant.QuantizationError, match="int8, as XNNPACK's"):
        opquant.lower(module, data[0], target=TARGET)


def test_a_runtime_that_aborts_ends_only_its_child():
    def abort():
        os.write(2, b"assert failed\n")
        os.abort()

    assert in_child(os.getpid) != os.getpid()
    with pytest.raises(opquant.QuantizationError, match=r"crashed.*assert failed"):
        in_child(abort)


def test_float16_overflow_is_a_departure():
    model, data = seq(nn.Linear(8, 8)), batches((4, 8))
    model[0].weight.data *= 1e5
    module = quantized(model, data, "8a8w_dynamic", "ascend:910B", effort="low").module
    assert opquant.lower(module, data[0], target="ascend:910B", dtype=torch.bfloat16).diagnostics == []
    for each, target in ((module, "ascend:910B"), (model, TARGET)):
        (found,) = opquant.lower(each, data[0], target=target).diagnostics
        assert found.kind == "departure" and "module '0' exceeds 65504" in found.remedy
    program = opquant.lower(model, data[0], target=TARGET)
    assert opquant.diagnose(model, model, data, target=TARGET, program=program).departure == ("linear", "0")


@pytest.mark.long
def test_an_rms_norm_in_float_runs_on_the_cpu_beside_htp():
    model, data = seq(nn.Linear(8, 8), nn.RMSNorm(8, 1e-6), nn.Linear(8, 8)), batches((1, 4, 8))
    model[1].weight.data.uniform_(0.5, 1.5)
    program = quantized(model, data, "16a8w", TARGET, effort="low", overrides={"1": None}).lower(strict=True)
    assert program.delegates == 2 and {fallback.module for fallback in program.fallbacks} == {"1"}


def test_a_saved_graph_with_keywords(tmp_path):
    x = {"input": torch.randn(2, 8)}
    module = quantized(nn.Linear(8, 4).eval(), [x], target="xnnpack", effort="low").module
    torch.export.save(torch.export.export(module, (), x), tmp_path / "graph.pt2")
    program = opquant.lower(torch.export.load(tmp_path / "graph.pt2"), x, target="xnnpack", strict=True)
    torch.testing.assert_close(program.run(**x), module(**x), atol=0.02, rtol=0)
    with pytest.raises(opquant.QuantizationError, match="only one has input, other"):
        program.run(other=x["input"])
