"""Floats that become indices stay exact, and the rest of the model is still quantized."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import opquant
from tests.helpers import TARGET, Net, batches, decibels, quantized, stock

LENGTH = 41  # 41 * (1 / 41) is below 1 in float32


def at(h, index):
    return h.gather(1, index.view(-1, 1, 1).expand(-1, 1, 4))[:, 0]


LOOKUPS = {
    "sum": lambda s, h, mask: at(h, mask.sum(1).long() - 1),
    "mean": lambda s, h, mask: h[torch.arange(h.shape[0]), mask.mean(1).mul(LENGTH).round().long() - 1],
    "running sum": lambda s, h, mask: s.table((mask.cumsum(1) * mask).long()),
    "division": lambda s, h, mask: s.table((mask.sum(1) * LENGTH / LENGTH).int()),
    "product": lambda s, h, mask: at(h, (mask @ s.ones).long() - 1),
    "pool": lambda s, h, mask: at(h, F.max_pool1d(mask[:, None], 2).sum((1, 2)).long()),
    "comparison": lambda s, h, mask: at(h, (mask > 0).float().sum(1).long() - 1),
    "buckets": lambda s, h, mask: s.table(torch.bucketize(mask.sum(1), s.edges)),
    "returned": lambda s, h, mask: mask.sum(1).long() % 2,
    # The layer and the join read the sum in two other encodings.
    "shared": lambda s, h, mask: (
        at(h, (count := mask.sum(1, keepdim=True)).long() - 1),
        s.fc(count),
        torch.cat([count, h[:, 0] * 100], 1),
        torch.cat([mask, h[:, :, 0] * 3], 1).sum(1),
    ),
}


def lookups(*names):
    parts = {"table": nn.Embedding(LENGTH + 1, 4), "fc": nn.Linear(1, 4)}
    parts |= {"ones": torch.ones(LENGTH), "edges": torch.arange(float(LENGTH))}
    return Net(lambda s, h, mask: [LOOKUPS[name](s, h, mask) for name in names], **parts)


def padded(count=4):
    masks = [(torch.arange(LENGTH) < torch.randint(3, LENGTH, (32, 1))).float() for _ in range(count)]
    return [(torch.randn(32, LENGTH, 4), mask) for mask in masks]


@pytest.mark.parametrize("target", [TARGET, "xnnpack", "tosa"])
def test_indices_from_a_float_mask_are_exact(target):
    model, data = lookups(*LOOKUPS), padded()
    result = quantized(model, data, target=target, effort="low")
    assert decibels(model, result.module, data[0]) > 24
    assert any(op.formats for op in result.report.ops if op.module == "fc")


def test_indices_are_exact_through_stock_torchao():
    model, data = lookups("shared", "running sum"), padded()
    assert decibels(model, stock(model, data), data[0]) > 24


@pytest.mark.long
@pytest.mark.parametrize("target", [TARGET, "xnnpack"])
def test_indices_are_exact_in_the_program(target):
    model, data = lookups("mean", "running sum", "shared"), padded()
    module = quantized(model, data, target=target, effort="low").module
    assert decibels(model, opquant.lower(module, data[0], target=target, strict=True).run, data[1]) > 24


def test_a_position_in_a_buffer_is_exact():
    def body(s, x):
        rows = s.table(s.position.long())
        s.position.copy_((s.position + 1) % 300)
        return rows + x

    model = Net(body, table=nn.Embedding(300, 4), position=torch.arange(0.0, 290))
    data = batches((290, 4))
    module = quantized(model, data, effort="low").module
    module.position.copy_(model.position)
    assert min(decibels(model, module, batch) for batch in data) > 24


def test_durations_behind_a_layer_are_exact_from_their_rounding_on():
    model = Net(lambda s, x: (s.fc(x) * 8).abs().round().cumsum(1).long(), fc=nn.Linear(8, 64))
    report = opquant.check(model, batches((4, 8))[0], target=TARGET)
    assert {op.node for op in report.ops if op.formats} == {"linear", "mul", "abs_1"}


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64])
def test_a_network_whose_output_is_cast_is_still_quantized(dtype):
    def body(s, x):
        large = F.interpolate(x, scale_factor=2)
        return (large + s.b(s.a(large).relu())).clamp(0, 1).mul(255).round().to(dtype)

    model = Net(body, a=nn.Conv2d(3, 4, 1), b=nn.Conv2d(4, 3, 1))
    report = opquant.check(model, batches((1, 3, 4, 4))[0], target=TARGET)
    assert {op.node for op in report.ops if not op.formats} == {"round_1", "to"}


def test_a_filter_that_returns_pixels_is_still_quantized():
    model = Net(lambda s, x: F.conv2d(F.avg_pool2d(x, 2), s.edge).byte(), edge=torch.tensor([[[[1.0, -1]]]]))
    report = opquant.check(model, batches((1, 1, 4, 4))[0], target=TARGET)
    assert [op.node for op in report.ops if not op.formats] == ["to"]
