"""Every number here comes from ExecuTorch's runtime."""

import pytest
import torch
from executorch.runtime import Runtime
from torch import nn
from torch.nn import functional
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

import opquant
from opquant.targets import get_target
from opquant.testing import check
from tests.helpers import (
    Net,
    aten,
    batches,
    decibels,
    incoming,
    nodes,
    only,
    outgoing,
    quantized,
    randomized,
    seq,
    stock,
)

IMAGE = (2, 4, 8, 8)


def run(converted, example):
    program = opquant.lower(converted, example, target="xnnpack")
    assert program.fallbacks == []
    return program.run


def residual():
    def body(s, x):
        h = s.norm(s.a(x)).relu()
        h = torch.cat([functional.hardtanh(s.b(h) + h, 0, 6), h * 0.5], 1)
        return s.fc(functional.adaptive_avg_pool2d(functional.max_pool2d(h, 2), 1).squeeze(3).view(-1, 16)).sigmoid()

    parts = {
        "a": nn.Conv2d(4, 8, 3),
        "norm": nn.BatchNorm2d(8),
        "b": nn.Conv2d(8, 8, 3, padding=1),
        "fc": nn.Linear(16, 4),
    }
    return randomized(Net(body, **parts))


def mlp():
    return seq(nn.Linear(128, 96), nn.GELU(), nn.Linear(96, 10), nn.ReLU(), nn.Linear(10, 8))


@pytest.mark.long
def test_every_row_matches_the_runtime():
    assert check("xnnpack") == len(list(get_target("xnnpack").table))


def test_a_static_model_fuses_and_saves(tmp_path):
    model, data = residual(), batches(IMAGE, count=8)
    result = quantized(model, data, target="xnnpack")
    assert [(found.node, found.kind) for found in result.diagnostics] == [("sigmoid", "note")]
    assert (
        outgoing(nodes(result.module, aten.conv2d.default)[0]) is outgoing(only(result.module, aten.add.Tensor)) is None
    )
    program = opquant.lower(result.module, data[0], target="xnnpack")
    assert (program.delegates, program.fallbacks) == (1, [])
    assert decibels(model, program.run, data[0]) > 40
    assert torch.equal(program.run(data[0][0].contiguous(memory_format=torch.channels_last)), program.run(*data[0]))
    program.save(tmp_path / "model.pte")
    loaded = Runtime.get().load_program(tmp_path / "model.pte")
    assert torch.equal(loaded.load_method("forward").execute(data[0])[0], program.run(*data[0]))
    with pytest.raises(opquant.QuantizationError, match="compiled for the inputs"):
        program.run(data[0][0][:1])


@pytest.mark.parametrize(
    ("scheme", "floor", "groups"),
    [("8a8w_dynamic", 38, [None] * 3), ("8a4w_dynamic", 20, [128, 32, None]), ("8a4w_dynamic_g32", 20, [32, 32, None])],
)
def test_dynamic_activations_follow_each_token(scheme, floor, groups):
    model, data = mlp(), batches((4, 16, 128), count=6)
    result = quantized(model, data, scheme, "xnnpack", spare_bits=0)
    assert {found.kind for found in result.diagnostics} == {"note"}
    blocks = [incoming(node, 1).format.block_size for node in nodes(result.module, aten.linear.default)]
    assert blocks == groups
    loud = (data[0][0] * torch.logspace(-1, 2, 16)[:, None],)
    assert decibels(result.module, run(result.module, loud), loud) > 45
    assert decibels(model, result.module, data[0]) > floor


@pytest.mark.parametrize("scheme", ["8a8w", "8a8w_dynamic", "8a4w_dynamic"])
def test_training(scheme):
    model, (x,) = (residual().train(), batches(IMAGE)[0]) if scheme == "8a8w" else (mlp(), batches((16, 128))[0])
    prepared = opquant.prepare(model, x, target="xnnpack", scheme=scheme, qat=True, learn_scales=True)
    optimizer, losses = torch.optim.Adam(prepared.parameters(), 1e-2), []
    for _ in range(20):
        optimizer.zero_grad()
        (loss := (prepared(x) - 0.8).square().mean()).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 3
    expected = prepared.eval()(x)
    converted = convert_pt2e(prepared)
    assert opquant.validate(converted, "xnnpack") == []
    assert decibels(lambda _: expected, run(converted, (x,)), (x,)) > 38


def test_a_mask_before_a_float_softmax_stays_in_float():
    model = Net(
        lambda s, x, mask: ((s.q(x) @ x.mT) * 0.3 + mask).softmax(-1) @ s.v(x), q=nn.Linear(8, 8), v=nn.Linear(8, 8)
    )
    data = [(x, torch.full((6, 6), -torch.inf).triu(1)) for (x,) in batches((4, 6, 8))]
    assert decibels(model, run(quantized(model, data, target="xnnpack").module, data[0]), data[0]) > 30


def test_selectors_mix_static_dynamic_and_float():
    model, data = mlp(), batches((4, 128))
    quantizer = (
        opquant.OpQuantizer("xnnpack", None).set_module_type(nn.Linear, "8a8w").set_module_name("0", "8a8w_dynamic")
    )
    converted = stock(model, data, quantizer.set_module_name("4", None))
    formats = [
        encoding and str(encoding.format)
        for encoding in (incoming(n, 1) for n in nodes(converted, aten.linear.default))
    ]
    assert formats == ["int8 per channel", "int8 per channel", None]
    assert incoming(nodes(converted, aten.linear.default)[0]).format.dynamic
    assert decibels(model, run(converted, data[0]), data[0]) > 35


def test_a_layer_that_cannot_be_quantized_warns():
    with pytest.warns(opquant.QuantizationWarning, match="conv3d"):
        quantized(seq(nn.Conv3d(2, 2, 1)), batches((1, 2, 2, 2, 2)), target="xnnpack")


WITH_A_CONSTANT = {  # whether the product is a layer that stays in float, and the model
    "relative keys": (False, lambda m, x: (x @ x.mT + torch.einsum("hld,lrd->hlr", x, m.pairs)).softmax(-1) @ x),
    "relative values": (False, lambda m, x: functional.pad((x @ x.mT).softmax(-1), (2, 2)) @ m.heads),
    "learned queries": (False, lambda m, x: torch.bmm(torch.bmm(m.heads, x.mT).softmax(-1), x)),
    "fused attention": (False, lambda m, x: functional.scaled_dot_product_attention(x, x, x, (x @ m.heads)[..., :4])),
    "experts": (True, lambda m, x: torch.bmm(x, m.heads).relu()),
    "classifiers": (True, lambda m, x: torch.bmm(x, m.heads).softmax(-1)),
    "a router": (True, lambda m, x: torch.einsum("hld,rd->hlr", x, m.pairs[0]).softmax(-1) @ x),
}


@pytest.mark.parametrize("name", WITH_A_CONSTANT)
def test_a_product_with_a_constant_is_a_fallback_unless_it_is_attention(name):
    is_layer, body = WITH_A_CONSTANT[name]
    model = Net(body, pairs=torch.randn(4, 4, 8), heads=torch.randn(2, 8, 8))
    report = opquant.check(model, torch.randn(2, 4, 8), target="xnnpack", dynamic_shapes={})
    assert bool(report.fallbacks) == is_layer


@pytest.mark.parametrize(
    ("body", "overrides"),
    [
        (lambda y: functional.unfold(y, 3, padding=1), None),
        (lambda y: functional.pad(y, (1, 1, 0, 2)), {aten.pad.default: None}),
    ],
)
def test_a_float_pad_of_a_quantized_tensor_loads(body, overrides):
    model, data = Net(lambda s, x: body(s.conv(x)), conv=nn.Conv2d(4, 4, 1)), batches(IMAGE)
    converted = quantized(model, data, "8a8w", "xnnpack", effort="low", overrides=overrides).module
    assert decibels(model, opquant.lower(converted, data[0], target="xnnpack", strict=True).run, data[0]) > 30
