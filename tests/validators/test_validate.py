import dataclasses

import pytest
import torch
from torch import nn

import opquant
from opquant.core.graph import stored
from opquant.core.qdq import is_dequantize, is_quantize
from opquant.validators import Format, Port, Row, Table
from tests.helpers import TARGET, V68, aten, batches, fn, incoming, only, seq, stock


def rescale_output(node, factor):
    (quantize,) = node.users
    for each in (quantize, *quantize.users):
        each.update_arg(1, each.args[1] * factor)


def reasons(converted, target=TARGET):
    return " | ".join(found.reason for found in opquant.validate(converted, target))


@pytest.fixture
def converted():
    return stock(seq(nn.Conv2d(64, 8, 1), nn.MaxPool2d(2), nn.Sigmoid()), batches((1, 64, 4, 4)), "16a4w_block")


def test_own_result_is_clean(converted):
    assert opquant.validate(converted, TARGET) == []


def test_unequal_shared_encodings_name_node_module_and_remedy(converted):
    rescale_output(only(converted, aten.max_pool2d.default), 2)
    (found,) = opquant.validate(converted, TARGET)
    assert (found.node, found.module) == ("max_pool2d", "1")
    assert "equal encodings" in found.reason
    assert "Quantize" in found.remedy


@pytest.mark.parametrize("factor", [0, -1, float("inf"), float("nan")])
def test_scale_must_be_finite_and_positive(converted, factor):
    rescale_output(only(converted, aten.conv2d.default), factor)
    assert "not finite and positive" in reasons(converted)


def test_fixed_encoding(converted):
    rescale_output(only(converted, aten.sigmoid.default), 0.5)
    assert "fixed scale" in reasons(converted)


def test_block_grid(converted):
    scales = stored(only(converted, aten.conv2d.default).args[1].args[2])
    scales[0, scales[0].argmin()] *= 0.97
    assert "off the grid" in reasons(converted)


def test_bias_scale_and_width(converted):
    bias = only(converted, aten.conv2d.default).args[2]
    stored(bias.args[0])[0] = 2**31 - 1
    assert reasons(converted) == "the bias does not fit int32 per channel at the input's scale times the weight's"
    stored(bias.args[1]).mul_(0.25)
    assert reasons(converted) == "the bias's scale is not the input's scale times the weight's"


def test_graph_for_a_newer_chip(converted):
    assert "only from v69 on" in reasons(converted, V68)


def test_format_with_no_row(converted):
    for node in converted.graph.nodes:
        if (is_quantize(node) or is_dequantize(node)) and node.args[4] == 65535:
            node.update_arg(4, 2**20 - 1)
    assert "has no Conv2d with input uint20" in reasons(converted)


def test_prepared_graph_is_refused():
    with pytest.raises(opquant.QuantizationError, match="convert_pt2e"):
        opquant.validate(opquant.prepare(seq(nn.ReLU()), torch.ones(2), target=TARGET), TARGET)


def test_rank_and_size_limits_keep_an_op_off_the_chip():
    port = Port(Format(8), max_rank=2, max_size=16)
    table = Table([Row("ElementWiseSin", {"input": port, "output": port}, "this test")])
    target = dataclasses.replace(opquant.OpQuantizer(TARGET).target, table=table, rewrites=())
    for shape, message in (((4, 16), None), ((4, 17), "16 entries"), ((2, 2, 2), "rank 2 at most")):
        quantizer = opquant.OpQuantizer(target)
        encoding = incoming(only(stock(fn(torch.sin), batches(shape), quantizer), aten.sin.default))
        assert (encoding is None) == bool(message)
        assert [message in found.reason for found in quantizer.diagnostics] == [True] * bool(message)


def test_contradictory_rows_are_refused():
    with pytest.raises(ValueError, match="source"):
        Row("Op", {}, "")
    with pytest.raises(ValueError, match="different formats"):
        Row("Op", {"input": Port(Format(8)), "output": Port(Format(16))}, "this test", equal=True)
