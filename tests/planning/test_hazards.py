"""Values that a plain range would ruin: masks, fills, indices and what overflows the backend's float."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

import opquant
from opquant.analysis.metrics import sqnr
from tests.helpers import TARGET, Net, batches, decibels, lowered_whole, quantized, seq

LOWEST = torch.finfo(torch.float32).min


def told(result):
    return [found.reason for found in result.diagnostics if found.kind != "note"]


MAKERS = {
    "added": lambda z, keep: z + (1 - keep) * -1e9,
    "filled": lambda z, keep: z.masked_fill(keep == 0, LOWEST),
    "chosen": lambda z, keep: z + torch.where(keep > 0, 0.0, -1e4),
}
READERS = {
    "log_softmax": lambda z: z.log_softmax(-1),
    "maximum": lambda z: z.amax(-1, True).expand(-1, 12),
    "sigmoid": lambda z: (z * 0.5).sigmoid(),
    "output": lambda z: z,
}


@pytest.mark.parametrize("maker", MAKERS)
@pytest.mark.parametrize("reader", READERS)
def test_a_mask_is_kept_out_of_the_range_whatever_reads_it(maker, reader):
    model = Net(lambda s, x, keep: READERS[reader](MAKERS[maker](s.fc(x), keep)), fc=nn.Linear(16, 12))
    data = [(x, (torch.arange(12) < torch.randint(3, 12, (32, 1))).float()) for (x,) in batches((32, 16))]
    result, (x, keep) = quantized(model, data, "16a16w", effort="low"), data[0]
    assert sqnr(model(x, keep)[keep > 0], result.module(x, keep)[keep > 0]) > 35
    assert not result.report.outputs[0].poor


def test_a_mask_that_calibration_saw_empty_still_hides():
    def body(s, x, mask):
        return functional.scaled_dot_product_attention(*s.qkv(x).chunk(3, -1), mask)

    model, data = Net(body, qkv=nn.Linear(16, 48)), [(x, torch.zeros(8, 1, 12)) for (x,) in batches((8, 12, 16))]
    mask = torch.zeros(8, 1, 12).index_fill(2, torch.arange(6, 12), LOWEST)
    assert decibels(model, quantized(model, data, "16a16w", effort="low").module, (data[0][0], mask)) > 30


@pytest.mark.parametrize("fill", [LOWEST, -1e4, -float("inf")])
def test_padding_with_a_huge_value_before_a_maximum(fill):
    model = Net(
        lambda s, x: functional.max_pool2d(functional.pad(s.conv(x), (0, 1, 0, 1), value=fill), 3, 2),
        conv=nn.Conv2d(3, 8, 1),
    )
    data = batches((1, 3, 8, 8))
    assert decibels(model, lowered_whole(quantized(model, data, effort="low").module, data[0]).run, data[0]) > 20


@pytest.mark.parametrize("index", [lambda x: x[:, 0].long(), lambda x: (x[:, 0] * 2 - 1).clamp(min=0).int()])
def test_floats_that_become_indices_stay_exact(index):
    model = Net(lambda s, x: s.table(index(x)) + s.fc(x[:, 1:]), table=nn.Embedding(40, 16), fc=nn.Linear(8, 16))
    data = [(torch.cat([torch.randint(20, (64, 1)).float(), x], 1),) for (x,) in batches((64, 8))]
    result = quantized(model, data, effort="low")
    assert decibels(model, result.module, data[0]) > 30
    assert "integers" in told(result)[0]


@pytest.mark.parametrize("body", [lambda s, x: s.fc(x) * 3e5, lambda s, x: (s.fc(x) * 300).square().mean(1)])
def test_what_overflows_float16_is_told(body):
    result = quantized(Net(body, fc=nn.Linear(16, 16)), batches((8, 16)), "fp16", effort="low")
    assert any("overflows the backend's float16" in reason for reason in told(result))


def test_constants_that_change_after_prepare_are_taken_as_they_are_at_the_end():
    model, ids = seq(nn.Embedding(10, 8), nn.Linear(8, 8), nn.LayerNorm(8)), torch.randint(10, (8, 5))
    prepared = opquant.prepare(model, ids, target=TARGET)
    model.load_state_dict({name: 5 * value for name, value in model.state_dict().items()})
    wanted = prepared(ids)
    assert sqnr(wanted, convert_pt2e(prepared)(ids)) > 25


def test_a_stack_of_weights_that_stays_in_float_is_told():
    model = Net(lambda s, x: x @ s.w, w=nn.Parameter(torch.randn(4, 32, 32)))
    assert "stays in float" in told(quantized(model, batches((4, 8, 32)), "8a8w_dynamic", "xnnpack", effort="low"))[0]
