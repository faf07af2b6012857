import dataclasses

import pytest
import torch
from torch import nn

import opquant
from opquant.core.formats import Granularity
from opquant.rules import Demand, Operand, OpQuantRule, Registry, fixed_output, unary
from tests.helpers import (
    TARGET,
    Net,
    aten,
    batches,
    decibels,
    fn,
    incoming,
    nodes,
    only,
    outgoing,
    requantizations,
    seq,
    stock,
)


@torch.library.custom_op("opquant_test::squash", mutates_args=())
def squash(x: torch.Tensor) -> torch.Tensor:
    return x / (1 + x.abs())


squash.register_fake(torch.empty_like)
SQUASH = torch.ops.opquant_test.squash.default


def test_rule_is_frozen_and_takes_only_overloads():
    with pytest.raises(dataclasses.FrozenInstanceError):
        OpQuantRule([SQUASH], "Squash", unary).backend_op = "Other"
    with pytest.raises(opquant.QuantizationError, match="overload"):
        OpQuantRule([aten.relu], "Relu", unary)


def test_registering_twice_needs_replace():
    first, second = (OpQuantRule([SQUASH], name, unary) for name in "AB")
    registry = Registry([first])
    with pytest.raises(opquant.QuantizationError, match="replace=True"):
        registry.register(second)
    with pytest.raises(opquant.QuantizationError, match="already has a rule"):
        opquant.OpQuantizer(TARGET, rules=[first, second])
    registry.register(second, replace=True)
    assert registry[SQUASH] is second


def test_own_rules_do_not_reach_other_quantizers():
    own = opquant.OpQuantizer(TARGET, rules=[OpQuantRule([SQUASH], "Squash", fixed_output(-1, 1))])
    other = opquant.OpQuantizer(own.target)
    assert outgoing(only(stock(fn(squash), batches((8,)), own), SQUASH)).bounds == (-1, 127 / 128)
    assert outgoing(only(stock(fn(squash), batches((8,)), other), SQUASH)) is None
    assert "no rule" in other.diagnostics[0].reason


def test_refusal_moves_the_op_to_a_legal_format_or_to_float():
    def eight_bits_only(op):
        if (op.inputs[0].bits, op.output.bits) != (8, 8):
            yield "8 bits only"

    for validate_fn, bits in ((eight_bits_only, 8), (lambda op: ["8 bits only"], None)):
        quantizer = opquant.OpQuantizer(TARGET, "16a8w", rules=[OpQuantRule([SQUASH], "Squash", unary, validate_fn)])
        encoding = outgoing(only(stock(fn(squash), batches((8,)), quantizer), SQUASH))
        assert (encoding and encoding.format.bits) == bits
        assert "8 bits only" in quantizer.diagnostics[0].reason


@pytest.mark.parametrize(
    ("annotate_fn", "message"),
    [(lambda node: None, "Return a Demand"), (lambda node: Demand((Operand(node.args[1]),), (node,)), "no float")],
)
def test_broken_rule_is_explained(annotate_fn, message):
    quantizer = opquant.OpQuantizer(TARGET, rules=[OpQuantRule([aten.embedding.default], "Gather", annotate_fn)])
    with pytest.raises(opquant.QuantizationError, match=message):
        stock(seq(nn.Embedding(4, 4)), [(torch.arange(4),)], quantizer)


@pytest.mark.parametrize(
    ("layer", "shape", "op", "axis"),
    [
        (nn.Linear(6, 4), (3, 6), aten.linear.default, 0),
        (nn.Conv1d(6, 4, 3), (2, 6, 8), aten.conv1d.default, 0),
        (nn.Conv2d(6, 4, 3, padding="same"), (2, 6, 8, 8), aten.conv2d.default, 0),
        (nn.Conv3d(6, 4, 3), (1, 6, 5, 5, 5), aten.conv3d.default, 0),
        (nn.ConvTranspose1d(6, 4, 3), (2, 6, 8), aten.conv_transpose1d.default, 1),
        (nn.ConvTranspose2d(6, 4, 3), (2, 6, 8, 8), aten.conv_transpose2d.input, 1),
        (nn.ConvTranspose3d(6, 4, 3), (1, 6, 3, 3, 3), aten.conv_transpose3d.input, 1),
    ],
)
def test_weights_are_per_output_channel_with_a_derived_bias(layer, shape, op, axis):
    data = batches(shape)
    converted = stock(seq(layer), data)
    activation, weight, bias = (incoming(only(converted, op), index) for index in range(3))
    assert (weight.format.granularity, weight.format.axis, weight.scale.shape) == (Granularity.CHANNEL, axis, (4,))
    assert bias.format.bits == 32
    torch.testing.assert_close(bias.scale, activation.scale * weight.scale)
    assert decibels(layer, converted, data[0]) > 33


def test_layer_called_twice_has_one_weight_and_two_biases():
    model = Net(lambda s, x, y: (s.fc(x), s.fc(y * 0.01)), fc=nn.Linear(8, 8))
    first, second = nodes(stock(model, batches((8, 8), (8, 8))), aten.linear.default)
    assert first.args[1].args[0] is second.args[1].args[0]
    assert (incoming(first, 2).scale > 50 * incoming(second, 2).scale).all()


def test_role_decides_the_format():
    parts = {name: nn.Parameter(torch.randn(8, 8)) for name in ("offset", "a", "b")}
    model = Net(lambda s, x: nn.functional.linear(x + s.offset, s.a @ s.b.T), **parts)
    converted = stock(model, batches((8, 8)), "16a4w")
    assert str(incoming(only(converted, aten.add.Tensor), 1).format) == "uint16"
    assert str(incoming(only(converted, aten.linear.default), 1).format) == "int4 per channel"
    assert not nodes(converted, aten.matmul.default)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x * 0.3 + 2,
        lambda x, n: 3 - x,
        lambda x, n: 2 / (x.abs() + 1),
        lambda x, n: x * n,
        lambda x, n: n - x,
        lambda x, n: x * x + x,
        lambda x, n: (x + x).mul_(2).relu_(),
    ],
)
def test_binary_operands(function):
    data = [(torch.randn(16, 8), torch.randint(5, (16, 8))) for _ in range(3)]
    quantizer = opquant.OpQuantizer(TARGET, "16a8w")
    converted = stock(fn(function), data, quantizer)
    assert quantizer.diagnostics == opquant.validate(converted, TARGET) == []
    assert 60 < decibels(function, converted, data[0]) < 110


def test_integers_are_not_observed():
    model = Net(lambda s, ids: s.table(ids + 1).argmax(-1), table=nn.Embedding(9, 8))
    converted = stock(model, [(torch.arange(8),)])
    add, argmax = only(converted, aten.add.Tensor), only(converted, aten.argmax.default)
    assert (incoming(add), outgoing(add), outgoing(argmax)) == (None, None, None)
    assert incoming(argmax) is not None


def test_moves_share_the_encoding_even_at_the_start():
    converted = stock(fn(lambda x: torch.max_pool2d(x.transpose(2, 3)[:, 1:], 2).flatten(1)), batches((2, 4, 8, 8)))
    first = incoming(only(converted, aten.transpose.int))
    assert outgoing(only(converted, aten.flatten.using_ints)).matches(first)
    assert not requantizations(converted)


def test_concatenation_does_not_coarsen_a_tensor_for_its_other_reader():
    model = fn(lambda x: (torch.cat([x, x * 8, x]), x.sin()))
    converted = stock(model, batches((256,)))
    cat = only(converted, aten.cat.default)
    assert outgoing(only(converted, aten.mul.Tensor)).matches(outgoing(cat))
    assert incoming(only(converted, aten.sin.default)).scale * 6 < outgoing(cat).scale
    assert opquant.validate(converted, TARGET) == []


@pytest.mark.parametrize("clamp", [nn.ReLU(inplace=True), nn.ReLU6()])
@pytest.mark.parametrize("producer", [nn.Conv2d(4, 4, 1), fn(lambda x: x + x.flip(0))])
def test_no_rounding_before_a_fused_clamp(producer, clamp):
    converted = stock(seq(producer, clamp), batches((2, 4, 8, 8)))
    (before,) = nodes(converted, aten.conv2d.default) + nodes(converted, aten.add.Tensor)
    (after,) = nodes(converted, aten.relu.default) + nodes(converted, aten.hardtanh.default)
    assert outgoing(before).matches(outgoing(after))
    assert outgoing(before).zero_point == 0


def test_no_fusion_when_the_raw_value_has_a_second_reader():
    model, data = Net(lambda s, x: ((h := s.conv(x)).relu(), h), conv=nn.Conv2d(4, 4, 1)), batches((2, 4, 8, 8))
    converted = stock(model, data)
    assert outgoing(only(converted, aten.conv2d.default)).zero_point > 64
    assert decibels(model, converted, data[0]) > 33
