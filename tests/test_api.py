import copy
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import opquant
from opquant import QuantizationError
from opquant.analysis.metrics import sqnr
from tests.helpers import (
    TARGET,
    V68,
    Net,
    batches,
    decibels,
    export,
    fn,
    lowered_whole,
    quantized,
    randomized,
    seq,
    stock,
)


@pytest.fixture
def model():
    """A small CNN, which no test may change."""
    layers = (
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(True),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(32, 4),
    )
    model = randomized(nn.Sequential(*layers))
    before = copy.deepcopy(model.state_dict())
    yield model
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 4)
        self.eval()

    def forward(self, tokens, mask):
        return {"out": self.fc(tokens.view(tokens.shape[0], -1, 8)) * mask[..., None]}


def test_loader_with_labels_and_a_short_last_batch_lowers_at_batch_1(model, capsys):
    images = torch.randn(65, 3, 6, 6)
    loader = DataLoader(TensorDataset(images, torch.arange(65)), batch_size=32)
    result = opquant.quantize(model, loader, target=TARGET, inputs=lambda batch: batch[0])
    assert "% done" in capsys.readouterr().err
    assert result.diagnostics == []
    assert decibels(model, lowered_whole(result.module, (images[:1],)).run, (images[:1],)) > 25


def test_dicts_of_varying_length_from_a_one_shot_iterator():
    def batch(size, length):
        return {"mask": torch.rand(size, length), "tokens": torch.randn(size, length, 8)}

    model = Named()
    result = quantized(model, (batch(*shape) for shape in [(1, 3), (4, 5), (4, 9), (2, 6)]), "16a8w")
    example = batch(1, 7)
    program = lowered_whole(result.module, example)
    for output in (result.module(**example), program.run(**example), program.run(example["tokens"], example["mask"])):
        torch.testing.assert_close(output, model(**example), atol=0.03, rtol=0)


def test_prepare_then_stock_convert(model):
    data = batches((2, 3, 6, 6))
    prepared = opquant.prepare(model, data[0], target=TARGET, overrides={"5": None})
    assert prepared.train() is prepared.eval() is prepared
    assert [found.module for found in prepared.meta["diagnostics"]] == ["5"]
    for batch in data:
        prepared(*batch)
    assert decibels(model, convert_pt2e(prepared), data[0]) > 30


def test_quantize_warns_once(model):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", opquant.QuantizationWarning)
        result = quantized(model, batches((2, 3, 6, 6)), "16a16w", V68)
    assert sum(issubclass(each.category, opquant.QuantizationWarning) for each in caught) == 1
    assert {"0", "5"} <= {found.module for found in result.diagnostics}


def test_written_buffer_keeps_one_encoding_and_is_reset():
    def body(s, x, slot):
        s.cache.index_put_((slot,), s.fc(x))
        return s.cache * 2

    model = Net(body, fc=nn.Linear(8, 8), cache=torch.zeros(4, 8))
    data = [(torch.randn(1, 8), torch.tensor([step])) for step in range(4)]
    converted = quantized(model, data).module
    assert not model.cache.any()
    program = lowered_whole(converted, data[0])
    for run in (converted, program.run):
        outputs = [run(*batch) for batch in data]
        assert not outputs[0][1:].any()
        assert torch.equal(outputs[0][0], outputs[-1][0])
        torch.testing.assert_close(outputs[-1], model.fc(torch.cat([x for x, _ in data])) * 2, atol=0.1, rtol=0)


def test_dynamic_length_survives():
    model = Net(lambda s, x: s.fc(x).reshape(2 * x.shape[1], 8) / x.shape[1], fc=nn.Linear(16, 8))
    data = [(torch.randn(2, length, 16),) for length in (4, 5, 6, 7)]
    shapes = (({1: torch.export.Dim("length", max=32)},),)
    converted = stock(model, data, "16a8w", dynamic_shapes=shapes)
    longer = (torch.randn(2, 30, 16),)
    assert decibels(model, converted, longer) > 35
    assert decibels(model, lowered_whole(converted, longer).run, longer) > 35


GOOD = torch.randn(2, 3, 6, 6)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "no calibration data"),
        (GOOD, r"as \[batch\]"),
        (["a photo"], "must be a tensor"),
        ([(GOOD, torch.arange(2))], "inputs=lambda"),
        ([GOOD, GOOD * torch.nan], "batch 1: NaN at node 'input.*calibration data"),
        ([GOOD / 0], "infinite value"),
        ([GOOD, torch.randn(2, 5, 6, 6)], r"cannot take calibration batch 1, of shape \(float32\[2, 5, 6, 6\]\)"),
        ([torch.randn(2, 5, 6, 6)], r"float32\[2, 5, 6, 6\]"),
    ],
)
def test_bad_data(model, data, message):
    with pytest.raises(QuantizationError, match=message):
        quantized(model, data)


def test_nan_names_the_first_node_that_shows_it():
    with pytest.raises(QuantizationError, match="NaN at node 'sqrt'"):
        stock(fn(lambda x: (x - 9).sqrt().sin()), batches((4,)))


def test_nan_weight():
    layer = nn.Linear(2, 2).eval()
    layer.weight.data[0, 0] = torch.nan
    with pytest.raises(QuantizationError, match="weights"):
        quantized(layer, batches((2, 2)))


def test_converting_too_early_leaves_the_prepared_model_usable(model):
    prepared = opquant.prepare(model, GOOD, target=TARGET)
    with pytest.raises(QuantizationError, match="not calibrated"):
        convert_pt2e(prepared)
    with pytest.raises(QuantizationError, match="not converted"):
        opquant.lower(prepared, GOOD, target=TARGET)
    prepared(GOOD)
    assert decibels(model, convert_pt2e(prepared), (GOOD,)) > 30


def test_train_mode(model):
    model[1].train()
    with pytest.raises(QuantizationError, match=r"'1' is in train mode.*eval\(\)"):
        opquant.prepare(model, GOOD, target=TARGET)
    with pytest.raises(QuantizationError, match="train mode"):
        quantized(model, [GOOD])
    assert model[1].training


def test_already_quantized(model):
    converted = quantized(model, [GOOD]).module
    with pytest.raises(QuantizationError, match="already quantized"):
        quantized(converted, [GOOD])
    with pytest.raises(QuantizationError, match="already quantized"):
        prepare_pt2e(export(converted, (GOOD,)), opquant.OpQuantizer(TARGET))


def test_a_graph_that_was_exported_in_half_precision():
    example = (torch.ones(2, 2, dtype=torch.bfloat16),)
    with pytest.raises(QuantizationError, match=r"bfloat16.*model\.float\(\)"):
        quantized(torch.export.export(seq(nn.Linear(2, 2)).bfloat16(), example), [example])


WITHOUT_TOOLCHAIN = """
import sys
for name in ("executorch", "onnx", "onnxruntime", "onnxruntime_qnn"):
    sys.modules[name] = None
import torch, opquant, opquant.compat
model, x = torch.nn.Linear(4, 4).eval(), torch.randn(2, 4)
result = opquant.quantize(model, [x], target="htp:SM8650")
assert not opquant.validate(result.module, "htp:SM8650")
try:
    opquant.lower(result.module, x, target="htp:SM8650")
except opquant.QuantizationError as error:
    print(error)
"""


def test_all_but_lowering_works_without_the_toolchain(monkeypatch):
    monkeypatch.delenv("QNN_SDK_ROOT", raising=False)
    done = subprocess.run([sys.executable, "-c", WITHOUT_TOOLCHAIN], capture_output=True, text=True, check=True)
    assert "opquant[htp]" in done.stdout


@pytest.mark.parametrize("target", [TARGET, "xnnpack"])
def test_a_result_shares_no_storage_with_the_model(target):
    model = seq(nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 16))
    x = torch.randn(8, 16)
    result = quantized(model, [x], target=target, effort="low")
    before = result.module(x)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert torch.equal(result.module(x), before)
    assert sqnr(before, opquant.prepare(result, x, target=target, qat=True).eval()(x)) > 40


def test_a_metric_leaves_the_model_alone():
    def metric(module):
        score = -float(module(torch.ones(8, 16)).abs().mean())
        module.train().double()
        return score

    model = Net(lambda s, x: s.fc(x + s.state.add_(x.mean(0))), state=torch.zeros(16), fc=nn.Linear(16, 16))
    quantized(model, [torch.randn(8, 16)] * 2, metric=metric, tolerance=10, effort="low")
    assert not model.state.any() and not model.training
    assert {each.dtype for each in model.state_dict().values()} == {torch.float32}
