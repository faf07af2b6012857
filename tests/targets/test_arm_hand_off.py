"""What the firmware must know of an Arm program: its memory mode, and its integer inputs and outputs."""

import copy
import importlib.resources
import re
import struct

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import opquant
from opquant import QuantizationError
from opquant.api.program_files import open_program
from opquant.backend import Inputs
from opquant.runtimes import LoadedFile, PteFile
from opquant.targets.arm.memory import with_memory
from tests.helpers import Net, batches, fn, quantized, seq

U55, U65, U85 = "ethos-u:u55-128", "ethos-u:u65-256", "ethos-u:u85-256"


def converted(model, data, target, scheme="8a8w", **settings):
    return quantized(model, data, scheme, target, effort="low", **settings).module


def vela_blocks(program):
    """Return the named blocks of each delegate in the program's file, which is what the firmware reads."""
    file, delegates = PteFile(program.buffer, "program"), []
    for stream in map(file.delegate_bytes, file.plan.delegates):
        blocks, start = {}, 0
        while start < len(stream):
            name, size = struct.unpack_from("<16sI", stream, start)
            blocks[name.rstrip(b"\0").decode()] = stream[start + 32 : start + 32 + size]
            start += 32 + size + -size % 16
        delegates.append(blocks)
    return delegates


@pytest.mark.long
@pytest.mark.parametrize(
    ("target", "system", "mode"),
    [
        (U55, "Ethos_U55_High_End_Embedded", "Shared_Sram"),
        (U65, "Ethos_U65_High_End", "Sram_Only"),
        (U85, "Ethos_U85_SYS_DRAM_Mid", "Dedicated_Sram_384KB"),
    ],
)
def test_vela_compiles_for_the_stock_runner(target, system, mode):
    data = batches((1, 16))
    program = opquant.lower(converted(seq(nn.Linear(16, 8)), data, target), data[0], target=target, verify=False)
    assert program.diagnostics[0].reason.endswith(f"for {system} in the memory mode {mode}")


def test_a_memory_mode_must_suit_the_system():
    flash = {"system_config": "Ethos_U85_SYS_Flash_High"}
    assert with_memory("ethos-u85-256", flash)["memory_mode"] == "Sram_Only"
    with pytest.raises(QuantizationError, match=r"Choose from 'Sram_Only', 'Shared_Sram'\.$"):
        with_memory("ethos-u55-128", {"memory_mode": "Dedicated_Sram_384KB"})
    with pytest.raises(QuantizationError, match=r"U55 has no system configuration .* 'Ethos_U55_Deep_Embedded'"):
        with_memory("ethos-u55-128", flash)


@pytest.mark.long
def test_sram_counts_the_weights_of_all_delegates_if_they_lie_there(tmp_path):
    model, data = seq(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)), batches((1, 64))
    module = converted(model, data, U55, overrides={nn.Tanh: None})
    stock = importlib.resources.files("ethosu").joinpath("config_files/Arm/vela.ini").read_text()
    (own := tmp_path / "board.ini").write_text(stock.replace("OffChipFlash", "OnChipFlash"))
    for options, in_sram in [({"memory_mode": "Sram_Only"}, True), ({}, False), ({"config_ini": str(own)}, False)]:
        program = opquant.lower(module, data[0], target=U55, verify=False, **options)
        delegates = vela_blocks(program)
        weights = sum(len(blocks["weight_data"]) for blocks in delegates)
        scratch = max(int.from_bytes(blocks["scratch_size"], "little") for blocks in delegates)
        assert len(delegates) == 2 and weights > 2 * 64 * 60
        assert program.sram_bytes == scratch + (weights if in_sram else 0)


@pytest.mark.long
@pytest.mark.parametrize(("scheme", "dtype"), [("8a8w", torch.int8), ("16a8w", torch.int16)])
def test_integer_io_leaves_the_cpu_nothing_to_do(scheme, dtype):
    model, data = seq(nn.Conv2d(2, 3, 3), nn.ReLU()), batches((1, 2, 5, 6))
    module, (x,) = converted(model, data, U55, scheme), data[1]
    program = opquant.lower(module, data[0], target=U55, integer_io=True, strict=True, constant_methods={"n": 3})
    (incoming,), (outgoing,) = program.input_encodings, program.output_encodings
    codes = program.run(incoming.quantize(x))
    assert codes.dtype == dtype and (codes.int() - outgoing.quantize(module(x))).abs().max() <= 1
    with pytest.raises(QuantizationError, match="compiled for the inputs"):
        program.run(x)

    file, loaded = PteFile(program.buffer, "program"), LoadedFile(program.buffer, "program")
    assert file.plan.operators == [] and file.inputs[0].dtype == dtype
    (blocks,) = vela_blocks(program)
    assert [struct.unpack("<10i", blocks[side])[7] for side in ("inputs", "outputs")] == [dtype.itemsize] * 2
    assert (loaded.run("input0_scale"), loaded.run("output0_zp")) == ([float(incoming.scale)], [outgoing.zero_point])
    assert program.methods["n"].run() == 3


@pytest.mark.long
def test_integer_io_answers_as_floats_do_among_tensors_that_keep_their_types(tmp_path):
    def body(s, x, ids, factor, total, unsorted):
        y = s.conv(x)
        total.add_(s.level.add_(s.table(ids)))
        return {"y": y.permute(0, 2, 3, 1), "rest": (y * factor, ids + 1, unsorted.sort().values, s.level * 2, x + x)}

    model = Net(body, conv=nn.Conv2d(2, 3, 1), table=nn.Embedding(9, 4), level=torch.ones(2, 4))
    calls = [(torch.randn(1, 2, 4, 5), torch.randint(9, (2,)), 3, torch.randn(2, 4), torch.randn(5)) for _ in range(4)]
    module = converted(model, calls, "tosa")
    floats = opquant.lower(module, calls[0], target="tosa", verify=False)
    program = opquant.lower(module, calls[0], target="tosa", integer_io=True, strict=True)
    assert list(map(bool, program.input_encodings)) == [True, False, False, False, False]
    assert list(map(bool, program.output_encodings)) == [True, True, False, False, True, True]

    inputs = [Inputs(call, {}) for call in calls[:2]]
    wanted = floats.trial(inputs)
    torch.testing.assert_close(program.trial(inputs), wanted, rtol=0, atol=0)
    program.save(tmp_path / "model.pte")
    opened = open_program(tmp_path / "model.pte")
    for call, results in zip(copy.deepcopy(calls), wanted, strict=False):
        torch.testing.assert_close(opened.run(*call), tree_leaves(results), rtol=0, atol=1e-6)


@pytest.mark.long
def test_a_program_with_no_delegate_keeps_its_floats(tmp_path):
    data = batches((1, 12))
    module = converted(fn(lambda x: x.view(3, 4)), data, "tosa")
    program = opquant.lower(module, data[0], target="tosa", integer_io=True, verify=False)
    assert (program.delegates, program.input_encodings, program.output_encodings) == (0, [None], [None])
    program.save(tmp_path / "model.pte")
    torch.testing.assert_close(open_program(tmp_path / "model.pte").run(*data[0]), [module(*data[0])])


@pytest.mark.long
def test_a_schedule_that_overflows_the_cache_is_made_again_for_a_smaller_one(monkeypatch):
    from ethosu.regor import compile as real

    limits = []

    def overflowing_twice(*args, options, **more):  # as Vela does for ResNet-18, which takes minutes to lower
        limits.append(limit := int(re.search(r"arena_size_limit=(\d+)", options)[1]))
        if len(limits) <= 2:
            raise RuntimeError(
                f"Compilation failed: Failed to allocate tensors. Memory used {limit + 16}, limit {limit})"
            )
        return real(*args, options=options, **more)

    monkeypatch.setattr("ethosu.regor.compile", overflowing_twice)
    data = batches((1, 16))
    program = opquant.lower(converted(seq(nn.Linear(16, 8)), data, U85), data[0], target=U85, strict=True)
    assert program.delegates == 1 and 384 * 1024 == limits[0] > limits[1] > limits[2] > 0.9 * limits[0]
