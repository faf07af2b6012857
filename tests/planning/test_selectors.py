import warnings

import pytest
from torch import nn

import opquant
from opquant.core.provenance import is_off_chip
from tests.helpers import TARGET, V68, Net, aten, batches, incoming, nodes, only, quantized, requantizations, seq, stock


class Wide(nn.Linear):
    pass


def model():
    return Net(
        lambda s, x: s.head(s.blocks[1](s.blocks[0](x))),
        blocks=nn.ModuleList([nn.Linear(8, 8), Wide(8, 8)]),
        head=nn.Sequential(nn.Linear(8, 8)),
    )


def weight_bits(quantizer):
    layers = nodes(stock(model(), batches((4, 8)), quantizer), aten.linear.default)
    return [(encoding := incoming(layer, 1)) and encoding.format.bits for layer in layers]


@pytest.mark.parametrize(
    ("call", "key", "expected"),
    [
        ("set_module_name", "head.*", [8, 8, 4]),
        ("set_module_name", "head", [8, 8, 4]),
        ("set_module_name", "blocks", [4, 4, 8]),
        ("set_module_name", "*.0", [4, 8, 4]),
        ("set_module_type", Wide, [8, 4, 8]),
        ("set_module_type", nn.Linear, [4, 4, 4]),
        ("set_module_type", nn.Sequential, [8, 8, 4]),
        ("set_op", aten.linear, [4, 4, 4]),
        ("set_node", "linear_1", [8, 4, 8]),
    ],
)
def test_each_selector(call, key, expected):
    assert weight_bits(getattr(opquant.OpQuantizer(TARGET), call)(key, "8a4w")) == expected


def test_precedence_does_not_depend_on_the_order_of_calls():
    quantizer = opquant.OpQuantizer(TARGET).set_node("linear", None).set_module_name("blocks.*", "16a16w")
    quantizer.set_module_type(nn.Linear, "16a4w").set_op(aten.linear.default, "16a2w")
    assert weight_bits(quantizer) == [None, 16, 4]


def test_later_call_wins_within_a_kind():
    quantizer = opquant.OpQuantizer(TARGET).set_module_name("blocks.*", "8a4w").set_module_name("blocks.1", "8a8w")
    assert weight_bits(quantizer) == [4, 8, 8]


@pytest.mark.parametrize(
    ("call", "key", "hint"),
    [
        ("set_module_name", "haed", "'head'"),
        ("set_module_type", nn.Conv2d, "Linear"),
        ("set_op", aten.relu.default, "aten.linear"),
        ("set_node", "linear_7", "'linear_1'"),
    ],
)
def test_selector_that_matches_nothing(call, key, hint):
    with pytest.raises(opquant.QuantizationError, match=f"matches nothing.*{hint}"):
        weight_bits(getattr(opquant.OpQuantizer(TARGET), call)(key, "8a4w"))


def test_selector_follows_an_op_through_its_rewrite():
    quantizer = opquant.OpQuantizer(TARGET).set_op(aten.silu.default, "16a8w")
    converted = stock(seq(nn.Linear(8, 8), nn.SiLU(inplace=True)), batches((4, 8)), quantizer)
    assert incoming(only(converted, aten.sigmoid.default)).format.bits == 16
    assert incoming(only(converted, aten.linear.default)).format.bits == 8


def test_moves_and_fused_clamps_take_their_neighbours_width():
    layers = seq(nn.Flatten(), nn.Linear(8, 8), nn.ReLU(), nn.Unflatten(1, (2, 4)), nn.Linear(4, 4))
    assert not requantizations(quantized(layers, batches((4, 2, 4)), overrides={nn.Linear: "16a8w"}).module)


def test_float_on_request_is_listed_and_is_no_warning():
    quantizer = opquant.OpQuantizer(TARGET, strict=True).set_module_name("head", None)
    with warnings.catch_warnings():
        warnings.simplefilter("error", opquant.QuantizationWarning)
        converted = stock(model(), batches((4, 8)), quantizer)
    assert [(found.node, found.module) for found in quantizer.diagnostics] == [("linear_2", "head.0")]
    assert [is_off_chip(layer) for layer in nodes(converted, aten.linear.default)] == [False, False, True]


def test_illegal_format_is_replaced_with_one_warning_or_raises():
    quantizer = opquant.OpQuantizer(V68, "16a16w")
    with pytest.warns(opquant.QuantizationWarning) as caught:
        assert weight_bits(quantizer) == [8, 8, 8]
    assert sum(issubclass(each.category, opquant.QuantizationWarning) for each in caught) == 1
    assert [found.module for found in quantizer.diagnostics] == ["blocks.0", "blocks.1", "head.0"]
    assert all("v73" in found.reason and found.remedy for found in quantizer.diagnostics)
    with pytest.raises(opquant.QuantizationError, match=r"blocks\.0.*v73"):
        weight_bits(opquant.OpQuantizer(V68, "16a16w", strict=True))


def test_blocks_pick_a_size_or_fall_back_with_a_note():
    layers = seq(nn.Linear(64, 48), nn.Linear(48, 10), nn.Linear(10, 4))
    result = quantized(layers, batches((4, 64)), "16a4w_block", strict=True)
    weighted = nodes(result.module, aten.conv2d.default) + nodes(result.module, aten.linear.default)
    assert [incoming(layer, 1).format.block_size for layer in weighted] == [32, 16, None]
    assert [layer.name for layer in weighted] == ["linear", "linear_1", "linear_2"]
    assert [(found.module, found.kind) for found in result.diagnostics] == [("2", "note")]


@pytest.mark.parametrize(
    ("target", "scheme", "hint"),
    [
        ("htp:SM8560", "8a8w", "'htp:SM8650'"),
        ("SM8650", "8a8w", "'htp:SM8650'"),
        (TARGET, "16a4w_blocks", "'16a4w_block'"),
    ],
)
def test_unknown_names_list_near_matches(target, scheme, hint):
    with pytest.raises(opquant.QuantizationError, match=f"Did you mean.*{hint}"):
        opquant.OpQuantizer(target, scheme)
