import pytest
import torch
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_qat_pt2e

import opquant
from tests.helpers import TARGET, aten, batches, decibels, export, lowered_whole, nodes, randomized, requantizations


def network():
    layers = (
        nn.Conv2d(4, 32, 3),
        nn.BatchNorm2d(32, eps=1e-2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Dropout(0.1),
        nn.Linear(128, 4),
    )
    return randomized(nn.Sequential(*layers)).train()


@pytest.mark.parametrize("scheme", ["8a4w", "16a4w_block"])
def test_training_lowers_the_loss_and_converts_to_what_it_saw(scheme):
    model, (x,), goal = network(), batches((16, 4, 4, 4))[0], torch.randn(16, 4)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    prepared = opquant.prepare(model, x, target=TARGET, scheme=scheme, qat=True)
    optimizer = torch.optim.Adam(prepared.parameters(), 3e-3)
    losses = []
    for _ in range(30):
        optimizer.zero_grad()
        (loss := (prepared(x) - goal).square().mean()).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 3
    assert all(parameter.grad.any() for parameter in prepared.parameters())
    assert not torch.equal(prepared(x), prepared(x))  # dropout
    expected = prepared.eval()(x)
    converted = convert_pt2e(prepared)
    assert decibels(lambda _: expected, converted, (x,)) > 40
    assert requantizations(converted) == opquant.validate(converted, TARGET) == []
    torch.testing.assert_close(model.state_dict(), before)


def test_stock_flow_folds_the_norm_drops_the_dropout_and_lowers():
    model, data = network(), batches((16, 4, 4, 4))
    quantizer = opquant.OpQuantizer(TARGET, qat=True)
    prepared = prepare_qat_pt2e(export(model, data[0]), quantizer)
    for batch in data:
        prepared(*batch)
    converted = convert_pt2e(prepared)
    assert nodes(converted, aten.batch_norm.default) == nodes(converted, aten.dropout.default) == []
    assert [found.module for found in quantizer.diagnostics] == ["1"]
    assert decibels(model.eval(), lowered_whole(converted, data[0]).run, data[0]) > 28
