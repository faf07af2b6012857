"""Checkpoints of models that now have another graph or plan than when they were stored."""

import contextlib
import gzip
from pathlib import Path

import pytest
import torch
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

import opquant
from opquant.analysis.metrics import sqnr
from tests.helpers import Net
from tests.training.models import EARLIER


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.conv, self.fc = nn.Embedding(10, 8), nn.Conv1d(8, 8, 1), nn.Linear(16, 8)

    def forward(self, ids, mask):
        x = self.table(ids)
        scores = x @ x.mT + (1.0 - mask[:, None].float()) * torch.finfo(torch.float32).min
        h = (scores.softmax(-1) @ x).mT
        return self.fc(torch.cat([nn.functional.relu6(self.conv(h)), h * 4], 1).mT)


EXAMPLE = (torch.arange(32).view(4, 8) % 10, (torch.arange(8) < torch.arange(5, 9)[:, None]).long())


def prepared(scheme):
    return opquant.prepare(Model(), EXAMPLE, target="htp:SM8650", scheme=scheme, qat=True)


@pytest.mark.parametrize("scheme", ["8a8w", "16a8w"])
def test_it_loads_whole_and_computes_the_same(scheme):
    with gzip.open(Path(__file__).parent / "rewritten_checkpoint_1.pt.gz") as file:
        state, expected = torch.load(file)[scheme]
    model = prepared(scheme)
    assert state.keys() != model.state_dict().keys()
    model.load_state_dict(state)
    assert sqnr(expected, model.eval()(*EXAMPLE)) > 30
    assert sqnr(expected, convert_pt2e(model)(*EXAMPLE)) > 30
    with pytest.raises(RuntimeError, match=r"Missing.*linear_result"):
        prepared(scheme).load_state_dict({key: each for key, each in state.items() if "linear_result" not in key})


def stored_and_prepared(name):
    with gzip.open(Path(__file__).parent / "other_graphs_1.pt.gz") as file:
        stored = torch.load(file)[name]
    model = EARLIER[name]()
    result = opquant.prepare(model, stored["example"], target="htp:SM8650", qat=True, learn_scales=True)
    model.eval()  # as for a teacher
    return stored, result


@pytest.mark.parametrize("name", ["stochastic depth", "lstm", "gru"])
def test_layers_that_train_in_another_way_now(name):
    stored, model = stored_and_prepared(name)
    with pytest.warns(opquant.QuantizationWarning, match="unrolled") if name == "lstm" else contextlib.nullcontext():
        model.load_state_dict(stored["state"])
    model.eval()(stored["example"])
    assert sqnr(stored["output"], convert_pt2e(model)(stored["example"])) > 20


def test_a_length_that_was_fixed_resumes_with_its_optimizer():
    stored, model = stored_and_prepared("keywords")
    with pytest.warns(opquant.QuantizationWarning, match="fixed length"):
        model.load_state_dict(stored["state"])
    assert sqnr(stored["output"], model.eval()(**stored["example"]).logits) > 30
    optimizer = torch.optim.Adam(opquant.parameter_groups(model))
    optimizer.load_state_dict(stored["optimizer"])
    model.train()(**stored["example"]).loss.backward()
    optimizer.step()
    again = stored_and_prepared("keywords")[1]
    with pytest.warns(opquant.QuantizationWarning, match="fixed length"):
        again.load_state_dict(model.state_dict())
    assert torch.equal(*(each.eval()(**stored["example"]).logits for each in (model, again)))


class Normalized(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        y = self.a(x)
        return self.b(y / (y.abs().sum(1, True) + 1e-6))


def test_an_epsilon_that_is_now_added_in_float_loses_only_its_ranges():
    with gzip.open(Path(__file__).parent / "epsilon_checkpoint_2.pt.gz") as file:
        state = torch.load(file)
    model = opquant.prepare(Normalized(), torch.ones(16, 8), target="xnnpack", qat=True)
    model.load_state_dict(state)
    loaded = model.state_dict()
    assert loaded.keys() < state.keys() and all(torch.equal(tensor, state[key]) for key, tensor in loaded.items())


def test_the_numbers_of_length_arithmetic_that_is_now_done_in_integers_are_dropped():
    def forward(self, x, length):
        return self.fc(x), ((length.float() - 3) / 2).floor().int()

    def on(target):
        example = torch.ones(2, 8), torch.tensor([9, 16], dtype=torch.int32)
        return opquant.prepare(Net(forward, fc=nn.Linear(8, 8)), example, target=target, qat=True)

    with pytest.warns(opquant.QuantizationWarning, match="into integers"):
        state = on("ethos-u:u55-128").state_dict()  # this graph is the one that U85 had too
    (model := on("ethos-u:u85-256")).load_state_dict(state)
    assert state.keys() - model.state_dict().keys()
    assert model.eval()(torch.ones(2, 8), torch.tensor([8, 21], dtype=torch.int32))[1].tolist() == [2, 9]
