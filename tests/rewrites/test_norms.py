import copy

import pytest
import torch
from torch import nn

import opquant
from tests.helpers import Net, aten, batches, decibels, export, nodes, randomized, seq, stock

IMAGE = (2, 4, 6, 6)


def around(body, **norms):
    return Net(body, conv=nn.Conv2d(4, 4, 3, padding=1), **{name: nn.BatchNorm2d(4) for name in norms or ["norm"]})


@pytest.mark.parametrize(
    ("model", "shape", "layers"),
    [
        (seq(nn.Conv1d(4, 6, 3, bias=False), nn.BatchNorm1d(6, eps=0.1)), (2, 4, 9), 1),
        (seq(nn.Conv2d(4, 6, 3, padding="same"), nn.BatchNorm2d(6, affine=False)), IMAGE, 1),
        (seq(nn.Conv3d(4, 6, 3), nn.BatchNorm3d(6), nn.BatchNorm3d(6)), (1, 4, 4, 4, 4), 1),
        (seq(nn.ConvTranspose2d(4, 12, 2, groups=2), nn.BatchNorm2d(12)), IMAGE, 1),
        (seq(nn.Linear(4, 6), nn.BatchNorm1d(6)), (5, 4), 1),
        (seq(nn.Linear(4, 4), nn.BatchNorm1d(4)), (5, 4, 4), 2),  # the norm's channels are another axis
        (seq(nn.ReLU(), nn.BatchNorm1d(4)), (5, 4), 1),
        (seq(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4, track_running_stats=False)), IMAGE, 1),
        (around(lambda s, x: s.norm(h := s.conv(x)) + h), IMAGE, 2),
        (around(lambda s, x: s.a(h := s.conv(x)) * s.b(h), a=1, b=1), IMAGE, 3),
        (around(lambda s, x: s.a(s.conv(x)) + s.b(s.conv(-x)) + s.conv(x * 2), a=1, b=1), IMAGE, 3),
        (around(lambda s, x: s.norm(s.conv(s.norm(s.conv(x))))), IMAGE, 2),
    ],
)
def test_folding_is_exact_and_leaves_the_model_alone(model, shape, layers):
    data = batches(shape)
    before = copy.deepcopy(randomized(model).state_dict())
    graph = opquant.fold_norms(export(model, data[0]))
    assert not nodes(graph, aten.batch_norm.default)
    assert sum(str(node.target).startswith(("aten.conv", "aten.linear")) for node in graph.graph.nodes) == layers
    assert decibels(model, graph, data[0]) > 110
    assert decibels(model, stock(model, data, "16a8w"), data[0]) > 40
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_train_mode_and_plain_modules_are_refused():
    model = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))
    with pytest.raises(opquant.QuantizationError, match="module '1' is in train mode"):
        opquant.fold_norms(export(model, batches(IMAGE)[0]))
    with pytest.raises(opquant.QuantizationError, match="exported graph"):
        opquant.fold_norms(model)
