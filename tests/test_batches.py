"""However a batch is spelt, each tensor reaches its own parameter, or the message names the true cause."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

import opquant
from opquant import QuantizationError
from opquant.analysis.metrics import sqnr
from opquant.calibration import batches as calibration
from tests.helpers import TARGET, Net, decibels, export, quantized, same_graph, seq


class Optional(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 8)
        self.eval()

    def forward(self, x, mask=None, more=None):
        y = self.fc(x if mask is None else x * mask)
        return y if more is None else y * more["gain"] - more["shift"]


def rand():
    return torch.rand(4, 8)


def backwards(batch):
    return {key: backwards(each) if isinstance(each, dict) else each for key, each in reversed(batch.items())}


def whole():
    return {"x": rand(), "mask": rand() * 2, "more": {"gain": rand() - 2, "shift": rand()}}


def low(model, data, target=TARGET, **settings):
    return quantized(model, data, target=target, effort="low", **settings).module


def test_any_key_order_calls_and_exports_alike():
    model, batch = Optional(), whole()
    module = low(model, [backwards(batch), batch, tuple(batch.values())], scheme="16a8w")
    expected = module(**batch)
    assert sqnr(model(**batch), expected) > 35
    assert torch.equal(module(**backwards(batch)), expected)
    mixed = (batch["x"],), {"more": backwards(batch["more"]), "mask": batch["mask"]}
    for args, kwargs in [((), batch), ((), backwards(batch)), (tuple(batch.values()), {}), mixed]:
        again = torch.export.export(copy.deepcopy(module), args, kwargs).module()
        assert torch.equal(again(*args, **kwargs), expected)


def test_an_exported_program_takes_batches_in_any_key_order():
    model, batch = Optional(), whole()
    program = torch.export.export(model, (), batch)
    prepared = opquant.prepare(program, backwards(batch), target=TARGET, scheme="16a8w")
    opquant.calibrate(prepared, [backwards(batch)], progress=False)
    for module in (convert_pt2e(prepared), low(program, [backwards(batch)], scheme="16a8w")):
        assert sqnr(model(**batch), module(**batch)) > 35


class Skipping(Optional):
    def forward(self, x, mask=None, shift=None):
        return super().forward(x, mask) + (0 if shift is None else shift)


def test_a_positional_argument_does_not_slip_past_a_skipped_parameter():
    model, batch = Skipping(), {"x": rand(), "shift": rand()}
    both = tuple(batch.values())
    module, prepared = low(model, [batch], "xnnpack"), opquant.prepare(model, batch, target=TARGET)
    program = opquant.lower(module, batch, target="xnnpack")
    for call in (
        lambda: program.run(*both),
        lambda: module(*both),
        lambda: copy.deepcopy(module)(*both),
        lambda: prepared(*both),
        lambda: opquant.calibrate(prepared, [both]),
    ):
        with pytest.raises(QuantizationError, match="Pass shift by name"):
            call()
    with pytest.raises(QuantizationError, match=r"batch 1: .* for mask, where the first batch has nothing"):
        low(model, [batch, both])
    with pytest.raises(QuantizationError, match="taken for 'shift'"):
        opquant.diagnose(model, module, [both])
    expected = module(batch["x"], shift=batch["shift"])
    assert sqnr(model(**batch), expected) > 30
    assert torch.equal(export(module, both, strict=True)(*both), expected)
    assert sqnr(expected, program.run(**batch)) > 30
    assert "fc" in str(opquant.diagnose(model, module, [batch]))


@pytest.mark.parametrize("place", [1, 9])
@pytest.mark.parametrize(
    ("usual", "odd", "message"),
    [
        (rand(), None, "has None for mask, where the first batch has a tensor of float32"),
        (None, rand(), "has a tensor of float32 for mask, where the first batch has None"),
        (rand(), rand().byte(), "has a tensor of uint8 for mask, where the first batch has a tensor of float32"),
        (rand(), rand().double(), "holds torch.float64 where the first batch holds torch.float32"),
        (2.0, 3.0, "has 3.0 where the first batch has 2.0"),
    ],
)
def test_one_odd_batch(usual, odd, message, place):
    with pytest.raises(QuantizationError, match=f"batch {place}.*{message}"):
        low(Optional(), [(rand(), usual)] * place + [(rand(), odd)])


def test_calibrate_holds_even_the_first_batch_to_the_graph():
    prepared = opquant.prepare(Optional(), (rand(), None), target=TARGET)
    with pytest.raises(QuantizationError, match="for mask, where the graph was exported with None"):
        opquant.calibrate(prepared, [(rand(), rand())])


@pytest.mark.parametrize(
    ("model", "dtype"),
    [
        *itertools.product([seq(nn.Linear(8, 4)), seq(nn.Conv1d(4, 4, 1))], ["float64", "float16", "uint8"]),
        (Net(lambda s, x: s.table.gather(0, x.flatten()), table=torch.rand(8)), "int16"),
        (seq(nn.Embedding(8, 4)), "uint8"),
        (seq(nn.Linear(8, 4)), "int64"),
    ],
)
def test_all_batches_of_a_wrong_type(model, dtype):
    with pytest.raises(QuantizationError, match=f"holds {dtype}, and the model takes another dtype"):
        low(model, [rand().to(getattr(torch, dtype))])


def test_indices_may_differ_in_width():
    model, tokens = seq(nn.Embedding(9, 8), nn.Linear(8, 4)), torch.randint(9, (4, 5))
    assert same_graph(low(model, [tokens, tokens.int()]), low(model, [tokens, tokens]))


def test_an_endless_iterator_ends(monkeypatch):
    monkeypatch.setattr(calibration, "MOST_UNCOUNTED", 12)
    monkeypatch.setattr(calibration, "_USUAL_COUNT", 3)
    monkeypatch.setattr(calibration, "_READ_AHEAD_BYTES", 300)
    model, x = seq(nn.Linear(8, 4)), rand()
    for call in (
        lambda data: low(model, data),
        lambda data: opquant.calibrate(opquant.prepare(model, x, target=TARGET), data),
        lambda data: opquant.Tuner(export(model, (x,)), opquant.OpQuantizer(TARGET), data),
    ):
        with pytest.raises(QuantizationError, match=r"more than 12 batches.*islice"):
            call(itertools.repeat(x))
    data = [rand() * size for size in range(1, 13)]
    assert same_graph(low(model, iter(data)), low(model, data))
    assert decibels(model, low(model, [x] * 13), (x,)) > 30


def stateful():
    torch.manual_seed(0)
    model = Net(lambda s, x: s.fc(s.norm(x)) * s.gain, norm=nn.BatchNorm1d(8), fc=nn.Linear(8, 8))
    model.gain = torch.rand(8)
    return model, rand()


@pytest.mark.parametrize("called_inside", [False, True])
def test_a_model_and_batches_from_inference_mode(called_inside):
    usual, x = stateful()
    with torch.inference_mode():
        model, batch = stateful()
    with torch.inference_mode(called_inside):
        module, report = quantized(model, [batch] * 2).module, opquant.check(model, batch, target=TARGET)
        prepared = opquant.prepare(model, batch, target=TARGET)
        opquant.calibrate(prepared, [batch], progress=False)
        training = opquant.prepare(model.train(), batch, target=TARGET, qat=True)
    assert same_graph(module, quantized(usual, [x] * 2).module)
    assert report.fallbacks == []
    assert decibels(usual, convert_pt2e(prepared), (x,)) > 30
    training(x).square().sum().backward()
    assert all(each.grad is not None for each in training.parameters() if each.dim() == 2)
