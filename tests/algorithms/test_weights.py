from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import opquant
from opquant import steps
from opquant.algorithms import hessian
from opquant.core.formats import Format
from opquant.engine.fisher import Positions
from opquant.steps import Gptq
from tests.helpers import TARGET, Net, decibels, export, lowered_whole, proposed, seq, simulation_for, stock

LAYERS = {
    "linear": (lambda: nn.Linear(32, 8), (16, 4, 32)),
    "conv1d": (lambda: nn.Conv1d(8, 8, 3, stride=2, padding=2, dilation=2), (4, 8, 30)),
    "grouped": (lambda: nn.Conv2d(8, 4, (3, 2), stride=(2, 1), padding=(1, 0), groups=2), (4, 8, 9, 9)),
    "depthwise": (lambda: nn.Conv2d(8, 16, 5, padding=2, groups=8), (4, 8, 9, 9)),
    "transposed": (lambda: nn.ConvTranspose2d(8, 4, 3, 2, padding=1, output_padding=1), (4, 8, 6, 6)),
    "grouped transposed": (lambda: nn.ConvTranspose1d(8, 4, 4, 2, padding=1, groups=2), (4, 8, 30)),
    "conv3d": (lambda: nn.Conv3d(4, 4, 2, padding=1), (2, 4, 5, 5, 5)),
}


def correlated(shape, count=11):
    """Values that are much alike within a sample, as real activations are."""
    return [(torch.randn(shape[0], *[1] * (len(shape) - 1)) + 0.2 * torch.randn(shape) + 0.5,) for _ in range(count)]


def tuner_for(model, data, scheme):
    graph, quantizer = export(model, data[0]), opquant.OpQuantizer(TARGET, scheme)
    return opquant.Tuner(graph, quantizer, data, progress=False), lambda: convert_pt2e(prepare_pt2e(graph, quantizer))


@pytest.mark.parametrize("name", LAYERS)
def test_rows_times_matrices_are_the_layer(name):
    build, shape = LAYERS[name]
    model, x = seq(build()), torch.randn(shape)
    model[0].bias = None
    (layer,) = tuner_for(model, [(x,)], "8a8w")[0]._runner.simulation.layers.values()
    windows = layer.windows(x)
    rows = layer.rows(windows, torch.arange(layer.positions(windows).numel()))
    product = (rows @ layer.matrices(layer.values()).mT).transpose(0, 1).flatten(1)
    torch.testing.assert_close(product, model(x).movedim(layer.channel_axis, -1).flatten(0, -2))
    assert torch.equal(layer.from_matrices(layer.matrices(layer.values())), layer.values())


@pytest.mark.parametrize("name", [name for name in LAYERS if name != "conv3d"])
def test_compensated_rounding_beats_nearest_on_new_data(name):
    build, shape = LAYERS[name]
    model, (*data, new) = seq(build()), correlated(shape)
    tuner, convert = tuner_for(model, data, "16a4w")
    assert tuner.run(Gptq()).kept
    assert decibels(model, convert(), new) > decibels(model, stock(model, data, "16a4w"), new) + 2


def test_blocks_stay_on_the_grid_that_the_chip_has():
    model, (*data, new) = seq(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 8)), correlated((16, 4, 64))
    tuner, convert = tuner_for(model, data, "16a4w_block")
    assert tuner.run(Gptq(asymmetric=True)).gain > 3
    tuner.run(steps.Brecq(20, whole_updates=0, weights=True))
    converted = convert()
    assert opquant.validate(converted, TARGET) == []
    assert decibels(converted, lowered_whole(converted, new).run, new) > 45


@pytest.mark.parametrize("step", [Gptq(), Gptq(asymmetric=True), steps.Brecq(200, whole_updates=0, weights=True)])
def test_each_step_works_alone(step):
    model, (*data, new) = seq(nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 8)), correlated((64, 32))
    data, new = [(x + 2,) for (x,) in data], (new[0] + 2,)
    tuner, convert = tuner_for(model, data, "16a4w")
    assert tuner.run(step).kept
    assert decibels(model, convert(), new) > decibels(model, stock(model, data, "16a4w"), new) + 2


@pytest.mark.parametrize("asymmetric", [False, True])
def test_gptq_leaves_no_mean_error(asymmetric):
    model, data = seq(nn.Linear(32, 16)), [(3 + torch.randn(256, 32),) for _ in range(10)]
    tuner, convert = tuner_for(model, data, "16a4w")
    tuner.run(Gptq(asymmetric))
    errors = [
        (module(*data[0]) - model(*data[0])).mean(0).norm() for module in (convert(), stock(model, data, "16a4w"))
    ]
    assert errors[0] < errors[1] / 20


def test_a_layer_that_is_called_twice_is_rounded_once_for_both():
    model, (*data, new) = Net(lambda s, x: s.fc(s.fc(x).relu()), fc=nn.Linear(32, 32)), correlated((64, 32))
    tuner, convert = tuner_for(model, data, "16a4w")
    assert tuner.run(Gptq()).detail == "1 weights"
    assert decibels(model, convert(), new) > decibels(model, stock(model, data, "16a4w"), new) + 2


def test_a_conv_with_fewer_places_than_inputs_is_rounded_well_for_new_data():
    def smooth():
        return (nn.functional.avg_pool2d(torch.randn(1, 128, 8, 8), 5, 1),)

    model, data = seq(nn.Conv2d(128, 32, 3)), [smooth() for _ in range(10)]
    new = [smooth() for _ in range(32)]
    tuner, convert = tuner_for(model, data, "16a4w")
    assert tuner.run(Gptq()).kept
    tuned, plain = convert(), stock(model, data, "16a4w")
    gain = sum(decibels(model, tuned, x) - decibels(model, plain, x) for x in new) / len(new)
    assert gain > 0.5


@pytest.mark.parametrize(("head", "expected"), [(nn.AdaptiveAvgPool2d(1), 1), (nn.AvgPool2d(2), 8 / 15), (nn.ELU(), 0)])
def test_errors_at_neighbouring_places_cohere_as_far_as_they_are_pooled(head, expected):
    model, data = seq(nn.Conv2d(4, 8, 3, padding=1), head), [(torch.randn(2, 4, 16, 16),) for _ in range(5)]
    sim = tuner_for(model, data, "16a4w")[0]._runner.simulation
    (conv,) = sim.layers
    (positions := Positions(sim)).prepare()
    assert positions.coherence(conv) == pytest.approx(expected, abs=0.03)


def test_a_head_that_calibration_barely_saw_keeps_most_of_its_large_weights():
    body, head = nn.Linear(16, 1024, bias=False), nn.Linear(1024, 64)
    own = torch.arange(64)
    head.weight.data = torch.randn(64, 1024) * 0.02
    head.weight.data[own, own] = 0.24  # one telling feature for each class
    model, data = seq(body, head), correlated((4, 16))
    _, sim = proposed(Gptq(), simulation_for(model, data, "16a4w", objective="kl"))
    *_, layer = sim.layers.values()
    rounded = sim.quantized.rounded_constant(layer.weight_point)
    assert rounded[own, own].mean() > 0.7 * 0.24


def test_a_long_kernel_on_one_channel_is_not_fitted_to_chance():
    model, data = seq(nn.Conv1d(1, 16, 128, stride=64)), [(torch.randn(2, 1, 1024),) for _ in range(10)]
    assert tuner_for(model, data, "16a4w")[0].run(Gptq()).gain > -1.5


def test_a_tap_that_reads_only_padding_makes_up_for_no_other():
    inputs = torch.randn(1, 50, 4, 3) * torch.tensor([0.0, 1.0, 1.0])
    gram = hessian.regularized(inputs.flatten(2).mT @ inputs.flatten(2), 3, 0.5, 0.1, coherence=1.0)[0]
    assert not gram.fill_diagonal_(0)[::3].any()


def test_a_shared_conv_is_rounded_alike_whichever_call_comes_first():
    def pooled_first(s, x):
        return s.conv(x).mean((2, 3)), s.conv(x * x)

    def dense_first(s, x):
        return s.conv(x * x), s.conv(x).mean((2, 3))

    conv, data = nn.Conv2d(16, 16, 3, padding=1), correlated((8, 16, 8, 8))
    outcomes = [tuner_for(Net(f, conv=conv), data, "16a4w")[0].run(Gptq()) for f in (pooled_first, dense_first)]
    assert outcomes[0].after == pytest.approx(outcomes[1].after, abs=0.2)


@given(st.integers(1, 5), st.integers(2, 9), st.integers(0, 12), st.floats(0, 1), st.floats(0, 1), st.integers(0, 99))
def test_a_regularized_hessian_can_be_factored(channels, taps, rows, separation, coherence, seed):
    inputs = torch.randn(2, rows, channels * taps, generator=torch.Generator().manual_seed(seed))
    gram = hessian.regularized(inputs.mT @ inputs, taps, separation, 0.01, coherence)
    lower = hessian.factor(gram)
    torch.testing.assert_close(lower @ lower.mT, gram, atol=1e-4, rtol=1e-4)


@given(st.integers(1, 5), st.integers(2, 9), st.floats(0, 1), st.integers(0, 99))
def test_separation_leaves_a_product_of_channels_and_taps_as_it_is(channels, taps, separation, seed):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.kron(*(torch.randn(12, size, generator=generator) for size in (channels, taps)))[None]
    plain, separated = (hessian.regularized(inputs.mT @ inputs, taps, share, 0.1) for share in (0, separation))
    torch.testing.assert_close(separated, plain, atol=1e-3, rtol=1e-4)


@given(st.integers(1, 70), st.integers(0, 99))
def test_feedback_on_uncorrelated_inputs_rounds_to_nearest(columns, seed):
    generator = torch.Generator().manual_seed(seed)
    wanted, powers = torch.randn(2, 3, columns, generator=generator), torch.rand(2, columns, generator=generator) + 0.1
    assert torch.equal(rounded(torch.diag_embed(powers), wanted), (wanted * 4).round().clamp(-8, 7))


@given(st.integers(2, 70), st.integers(0, 99))
def test_a_sweep_never_adds_error(columns, seed):
    generator = torch.Generator().manual_seed(seed)
    inputs, wanted = (
        torch.randn(1, 200, columns, generator=generator) + 1,
        torch.randn(1, 4, columns, generator=generator),
    )
    both = [rounded(inputs.mT @ inputs, wanted)]
    with mock.patch.object(hessian.Rounder, "_refined", lambda self, codes, *rest: codes):
        both.append(rounded(inputs.mT @ inputs, wanted))
    swept, plain = ((inputs @ (each / 4 - wanted).mT).square().sum(1) for each in both)
    assert (swept <= plain * 1.0001).all()


def rounded(matrix, wanted):
    rounder, scales = hessian.Rounder(matrix, Format(4, True, True)), torch.full_like(wanted, 0.25)
    return rounder.rounded(wanted, scales, None, [1.0], lambda costs: costs.argmin(1))[0].float()
