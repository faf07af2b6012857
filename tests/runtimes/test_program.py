import ast
import logging
import os
import re

import pytest
import torch
from torch import nn

import opquant
from opquant.targets.htp import quirks, toolchain
from tests.helpers import TARGET, batches, decibels, fn, lowered_whole, quantized, seq, stock


def executorch_lowering(module, example, **settings):
    """What a script does that lowers by itself. Returns the operators left on the CPU, and the delegates."""
    with toolchain.activated():
        from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
        from executorch.backends.qualcomm.utils import utils

        backend = utils.generate_htp_compiler_spec(use_fp16=False)
        specs = utils.generate_qnn_executorch_compiler_spec(QcomChipset.SM8650, backend)
        graph = utils.to_edge_transform_and_lower_to_qnn(module, example, specs, **settings).exported_program().graph
    names = [node.target.__name__ for node in graph.nodes if node.op == "call_function"]
    return {name for name in names if "." in name}, names.count("executorch_call_delegate")


@pytest.fixture(scope="module")
def small():
    torch.manual_seed(0)
    model, data = seq(nn.Conv2d(3, 4, 3), nn.Sigmoid(), nn.Flatten(), nn.Linear(16, 4)), batches((2, 3, 4, 4))
    return model, quantized(model, data, overrides={"3": "16a8w"}).module, data[0]


def test_converted_graph_lowers_without_opquant(small):
    _, converted, (x,) = small
    assert executorch_lowering(converted, (x[:1],)) == (set(), 1)


def test_save_run_and_no_side_effects(small, tmp_path, monkeypatch, capfd):
    model, converted, example = small
    monkeypatch.delenv("QNN_SDK_ROOT", raising=False)

    def state():
        root = logging.getLogger()
        return dict(os.environ), root.level, list(root.handlers), torch.backends.mkldnn.enabled, converted.code

    before = state()
    program = lowered_whole(converted, example, use_dlbc=True)
    program.save(tmp_path / "a model.pte")
    assert (tmp_path / "a model.pte").read_bytes()[4:8] == b"ET12"
    assert decibels(model, program.run, example) > 30
    assert state() == before
    assert capfd.readouterr() == ("", "")
    with pytest.raises(opquant.QuantizationError, match=r"compiled for.*float32\[2, 3, 4, 4\].*float32\[1, 3, 4, 4\]"):
        program.run(example[0][:1])


def test_integer_ports(small, tmp_path):
    _, converted, (x,) = small
    program = lowered_whole(converted, (x,), integer_io=True)
    (incoming,), (outgoing,) = program.input_encodings, program.output_encodings
    codes = program.run(incoming.quantize(x))
    assert codes.dtype == torch.uint16
    torch.testing.assert_close(outgoing.dequantize(codes), converted(x), atol=0.02, rtol=0)
    program.save(tmp_path / "model.pte")
    assert decibels(lambda _: codes, lambda x: program.run(incoming.quantize(x)), (x,)) == float("inf")


def test_bad_option_example_and_sdk(small, monkeypatch, tmp_path):
    _, converted, example = small
    with pytest.raises(opquant.QuantizationError, match="Did you mean 'use_dlbc'"):
        opquant.lower(converted, example, target=TARGET, use_dlcb=True)
    with pytest.raises(opquant.QuantizationError, match="example"):
        opquant.lower(converted, torch.ones(2, 5, 4, 4), target=TARGET)
    monkeypatch.setenv("QNN_SDK_ROOT", str(tmp_path))
    with pytest.raises(opquant.QuantizationError, match="QNN_SDK_ROOT"):
        opquant.lower(converted, example, target=TARGET)


def test_float_module_really_runs_in_float(tmp_path):
    # No integer grid holds the values between the two float layers.
    inner = seq(nn.Linear(8, 8), fn(lambda x: x + 1e4), nn.Hardswish(), fn(lambda x: x - 1e4), nn.ELU())
    model, data = seq(nn.Linear(8, 8), inner, nn.Linear(8, 4)), batches((16, 8))
    converted = quantized(model, data, overrides={"1": None}).module
    program = opquant.lower(converted, data[0], target=TARGET)
    assert program.delegates == 2
    assert {fallback.module for fallback in program.fallbacks} == {f"1.{index}" for index in range(5)}
    assert decibels(model, program.run, data[0]) > 30
    program.save(tmp_path / "model.pte")

    exported, skip = opquant.for_lowering(converted, data[0], target=TARGET)
    assert executorch_lowering(exported, None, skip_node_id_set=skip) == ({each.op for each in program.fallbacks}, 2)


def test_op_that_the_chip_gets_wrong_stays_off_it_with_the_given_skip_list():
    model, data = fn(lambda x: (x * 2).int() + 1), [(torch.arange(40.0) / 2 + 0.4,)]
    quantizer = opquant.OpQuantizer(TARGET, "16a8w")
    converted = stock(model, data, quantizer)
    _, cast = quantizer.diagnostics  # the product that becomes integers stays in float too
    assert "Cast needs" in cast.reason
    program = opquant.lower(converted, data[0], target=TARGET)
    assert len(program.fallbacks) == 2
    assert torch.equal(program.run(*data[0]), model(*data[0]))
    sets = (re.search(r"skip_node_op_set=(\{.*?\})", found.remedy)[1] for found in quantizer.diagnostics)
    skip = set().union(*map(ast.literal_eval, sets))
    assert executorch_lowering(converted, data[0], skip_node_op_set=skip)[0] == {each.op for each in program.fallbacks}


def test_copied_facts_match_executorch():
    from opquant.targets import htp

    with toolchain.activated():
        from executorch.backends.qualcomm.partition.utils import get_skip_decomp_table
        from executorch.backends.qualcomm.serialization.qc_schema import _soc_info_table

        assert {op for op in get_skip_decomp_table() if op.namespace == "aten"} == quirks.KEPT_WHOLE
        assert {soc.name: int(info.htp_info.htp_arch) for soc, info in _soc_info_table.items()} == htp.VERSIONS
