import copy
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torchao.quantization.pt2e import MinMaxObserver, MovingAverageMinMaxObserver
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

import opquant
from opquant.calibration import histogram
from tests.helpers import TARGET, Net, aten, batches, decibels, fn, incoming, only, quantized, seq, stock


def input_range(data, scheme="8a8w", **options):
    converted = stock(fn(torch.sin), data, opquant.OpQuantizer(TARGET, scheme, **options))
    return incoming(only(converted, aten.sin.default)).bounds


@settings(max_examples=8)
@given(st.permutations(range(5)), st.sampled_from(["8a8w", "16a8w"]))
def test_order_of_batches_does_not_matter(order, scheme):
    data = [(torch.randn(500, generator=torch.Generator().manual_seed(n)) * (n + 0.1),) for n in range(5)]
    assert input_range([data[n] for n in order], scheme) == pytest.approx(input_range(data, scheme))


@given(st.lists(st.floats(-1e6, 1e6, width=32), min_size=1, max_size=40))
def test_full_percentile_is_the_whole_range(numbers):
    low, high = min(*numbers, 0), max(*numbers, 0)
    found = histogram.percentile_range(histogram.count(torch.tensor(numbers)), low, high, 100)
    assert found == pytest.approx((low, high), abs=1e-30)


def test_default_range_has_less_error_than_min_max_on_heavy_tails():
    data = [(torch.randn(200_000) * torch.randn(200_000),) for _ in range(4)]

    def error(bounds):
        step = (bounds[1] - bounds[0]) / 255
        return sum((x - (x.clamp(*bounds) / step).round() * step).square().sum() for (x,) in data)

    assert error(input_range(data)) < 0.9 * error(input_range(data, observer="minmax"))


def test_16_bit_ranges_leave_room_for_unseen_data():
    data = batches((256,), count=8)
    assert input_range(data, "16a8w")[1] > 1.2 * max(x.max() for (x,) in data)


def test_min_max_percentile_and_own_class():
    data = [(torch.cat([torch.linspace(-1, 1, 9999), torch.tensor([50.0])]),)]
    assert input_range(data, observer="minmax")[1] == pytest.approx(50, rel=0.03)
    assert input_range(data, observer=opquant.Percentile(99.9))[1] == pytest.approx(1, rel=0.05)
    assert input_range(data, observer=MinMaxObserver)[1] == pytest.approx(50, rel=0.03)
    forgetful = MovingAverageMinMaxObserver.with_args(averaging_constant=1.0)
    assert input_range([*data, (torch.linspace(-2, 2, 10_000),)], observer=forgetful)[1] == pytest.approx(2, rel=0.03)


@pytest.mark.parametrize(("observer", "message"), [("minimax", "'minmax'"), (MinMaxObserver(), "observer class")])
def test_bad_observer(observer, message):
    with pytest.raises(opquant.QuantizationError, match=message):
        opquant.OpQuantizer(TARGET, observer=observer)


def test_calibration_survives_a_copy_and_a_state_dict():
    model, data = seq(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 4)), batches((16, 8))
    first, second = (opquant.prepare(model, data[0], target=TARGET) for _ in range(2))
    twin = copy.deepcopy(first)
    for batch in data:
        twin(*batch)
    second.load_state_dict(twin.state_dict())
    assert torch.equal(convert_pt2e(twin)(*data[0]), convert_pt2e(second)(*data[0]))
    with pytest.raises(opquant.QuantizationError, match="not calibrated"):
        convert_pt2e(first)


def test_narrow_tensor_in_a_wide_concatenation_is_named():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", opquant.QuantizationWarning)
        converted = stock(fn(lambda x: torch.cat([x * 500, x.sigmoid()])), batches((64,)))
    (finding,) = opquant.validate(converted, TARGET)
    assert (finding.node, "far wider" in finding.reason) == ("sigmoid", True)
    assert sum(issubclass(each.category, opquant.QuantizationWarning) for each in caught) == 1


@pytest.mark.parametrize(
    ("function", "inputs", "message"),
    [
        (lambda x: x.float() * 2, torch.arange(-5, 300), "fixed range"),
        (lambda x: x.masked_fill(x > 1, -torch.inf).amax(0), torch.randn(9, 9), "infinite values"),
        (torch.sin, torch.zeros(4), "zero in every"),
    ],
)
def test_clipped_and_guessed_ranges_are_named(function, inputs, message):
    assert any(message in found.reason for found in quantized(fn(function), [(inputs,)]).diagnostics)


LOWEST = torch.finfo(torch.float32).min
MASKINGS = {
    "fill": lambda scores, keep: scores.masked_fill(keep == 0, -torch.inf),
    "fill, then scale": lambda scores, keep: scores.masked_fill(keep == 0, -1e9) * 0.5,
    "where": lambda scores, keep: scores + torch.where(keep > 0, 0.0, LOWEST),
    "product": lambda scores, keep: scores + (1 - keep) * LOWEST,
    "small product": lambda scores, keep: scores + (1 - keep) * -1e4,
    "negated product": lambda scores, keep: scores + (keep - 1) * 1e9,
    "subtracted": lambda scores, keep: scores - (1 - keep) * 1e9,
}


def masked_batches(offset=0.0, padded=True):
    lengths = torch.randint(2, 12, (4, 16, 1)) if padded else torch.full((4, 16, 1), 12)
    return [(torch.randn(16, 12) * 2 + offset, (torch.arange(12) < length).float()) for length in lengths]


@pytest.mark.parametrize("masking", MASKINGS)
@pytest.mark.parametrize("offset", [0.0, -150.0])
def test_masks_become_finite_and_cost_no_precision(masking, offset):
    model = fn(lambda scores, keep: MASKINGS[masking](scores, keep).softmax(-1))
    data = masked_batches(offset)
    converted = stock(model, data, "16a8w")
    assert decibels(model, converted, data[0]) > 50
    assert converted(*data[0])[data[0][1] == 0].max() < 1e-4


@pytest.mark.parametrize("masking", MASKINGS)
def test_masks_work_though_calibration_had_no_padding(masking):
    model = fn(lambda scores, keep: MASKINGS[masking](scores, keep).softmax(-1))
    scores, keep = masked_batches()[0]
    assert stock(model, masked_batches(padded=False), "16a8w")(scores, keep)[keep == 0].max() < 1e-2


def test_infinite_mask_as_an_input():
    model = fn(lambda scores, mask: (scores + mask).softmax(-1))
    data = [(scores, keep.log()) for scores, keep in masked_batches()]
    assert decibels(model, stock(model, data, "16a8w"), data[0]) > 55


def test_huge_numbers_that_are_no_masks_are_kept():
    model, data = (
        Net(lambda s, x: (s.fc(x) * -1e6, (x * 1e-5 * -1e5).softmax(-1)), fc=nn.Linear(8, 8)),
        batches((32, 8)),
    )
    assert decibels(model, stock(model, data, "16a8w"), data[0]) > 40


@pytest.mark.parametrize(
    "reader",
    [
        lambda x: x.amax(1),
        lambda x: x.sigmoid(),
        lambda x: x.log_softmax(-1).exp(),
        lambda x: (x - x.amax(-1, True)).softmax(-1),
    ],
)
def test_huge_fill_that_misses_a_softmax_saturates_and_is_named(reader):
    model, data = fn(lambda x, keep: reader(x.masked_fill(keep == 0, -1e9))), masked_batches()
    result = quantized(model, data, "16a8w")
    assert decibels(model, result.module, data[0]) > 55
    assert any("huge fills" in found.reason for found in result.diagnostics)


def test_row_that_is_masked_entirely_is_named():
    model = fn(lambda x, keep: nn.functional.scaled_dot_product_attention(x, x, x, keep & keep.T))
    data = [(torch.randn(1, 6, 8), torch.arange(6)[None] < 4)]
    assert any("masked entirely" in found.reason for found in quantized(model, data).diagnostics)
