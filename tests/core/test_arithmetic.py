import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from opquant.core.fake_quant import fake_quantize_within
from opquant.core.files import write_atomically
from opquant.core.formats import Encoding, Format, Granularity
from opquant.core.scales import bias_floor, fixed_encoding, range_encoding, weight_codes, weight_encoding

ACTIVATIONS = st.sampled_from([Format(8), Format(16), Format(16, True, True), Format(8, True)])
MAGNITUDES = st.one_of(st.just(0.0), st.floats(1e-8, 1e8))
SEEDS = st.integers(0, 2**16)
BLOCKS = Format(4, True, True, Granularity.BLOCK, block_size=16, block_steps=16)


def weights(seed, *shape):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator) * torch.randn(shape, generator=generator).exp()


@pytest.mark.parametrize(
    ("format", "limits"),
    [
        (Format(8), (0, 255, torch.uint8)),
        (Format(16), (0, 65535, torch.int32)),
        (Format(8, True, True), (-127, 127, torch.int8)),
        (Format(4, True, True), (-8, 7, torch.int8)),
        (Format(2, True, True), (-2, 1, torch.int8)),
        (Format(16, True, True), (-32767, 32767, torch.int16)),
    ],
)
def test_limits(format, limits):
    assert (format.qmin, format.qmax, format.dtype) == limits


@pytest.mark.parametrize("settings", [{"bits": 1}, {"bits": 8, "symmetric": True}, {"bits": 4, "block_size": 8}])
def test_contradictory_format_is_refused(settings):
    with pytest.raises(ValueError, match=r"bits|signed|block_size"):
        Format(**settings)


def test_rounds_ties_to_even_and_saturates():
    encoding = Encoding(Format(8), torch.tensor(0.5), 3)
    values = torch.tensor([0.25, 0.75, -9.0, 1e9, -torch.inf])
    assert encoding.quantize(values).tolist() == [3, 5, 0, 255, 0]


@given(ACTIVATIONS, MAGNITUDES, MAGNITUDES)
def test_range_is_held_to_half_a_step_with_an_exact_zero(format, below, above):
    encoding = range_encoding(format, -below, above)
    values = torch.cat([torch.linspace(-below, above, 50), torch.zeros(1)])
    error = (encoding.dequantize(encoding.quantize(values)) - values).abs()
    assert error.max() <= 0.52 * encoding.scale
    assert error[-1] == 0
    assert format.qmin <= encoding.zero_point <= format.qmax


@given(MAGNITUDES.filter(bool), MAGNITUDES.filter(bool))
def test_range_wastes_at_most_half_of_the_codes(below, above):
    assert range_encoding(Format(8), -below, above).scale <= 2.001 * (below + above) / 255


def test_fixed_ranges():
    sigmoid, tanh = fixed_encoding(Format(8), 0, 1), fixed_encoding(Format(16), -1, 1)
    assert (float(sigmoid.scale), sigmoid.zero_point) == (1 / 256, 0)
    assert (float(tanh.scale), tanh.zero_point) == (1 / 32768, 32768)


@given(SEEDS, st.sampled_from([0, 1]))
def test_8_bit_weights_are_never_clipped(seed, axis):
    weight = weights(seed, 5, 7, 3)
    encoding = weight_encoding(Format(8, True, True, Granularity.CHANNEL, axis), weight)
    error = (encoding.dequantize(encoding.quantize(weight)) - weight).abs().movedim(axis, 0).flatten(1).amax(1)
    assert (error <= 0.5001 * encoding.scale).all()


@given(SEEDS)
def test_4_bit_scales_are_no_worse_than_unclipped_ones(seed):
    weight, format = weights(seed, 6, 64), Format(4, True, True, Granularity.CHANNEL)
    unclipped = Encoding(format, torch.maximum(weight.amin(1) / -8, weight.amax(1) / 7))
    chosen, plain = (
        (each.dequantize(each.quantize(weight)) - weight).norm(dim=1)
        for each in (weight_encoding(format, weight), unclipped)
    )
    assert (chosen <= plain * 1.0001).all()


@given(SEEDS, st.sampled_from([0.0, 1e-3, 10.0]))
def test_block_scales_sit_on_the_grid(seed, floor):
    weight = weights(seed, 4, 64, 1, 1)
    weight[0], weight[1, :16] = 0, weight[1, :16] * 100
    encoding = weight_encoding(BLOCKS, weight, torch.full((4,), floor))
    multiples = encoding.scale / (encoding.scale.amax(1, keepdim=True) / 16)
    torch.testing.assert_close(multiples, multiples.round().clamp(1, 16))
    assert (encoding.channel_scale >= floor * 0.9999).all()


@given(SEEDS, st.floats(1e-9, 1), st.floats(1e-7, 1), st.sampled_from(list(Granularity)[:3]))
def test_bias_fits_int32(seed, size, input_scale, granularity):
    format = BLOCKS if granularity is Granularity.BLOCK else Format(16, True, True, granularity)
    bias = weights(seed + 1, 4)
    encoding = weight_encoding(format, weights(seed, 4, 32) * size, bias_floor(bias, input_scale))
    assert (bias.abs() / (encoding.channel_scale * input_scale)).max() <= 2**30 * 1.001


@given(SEEDS, st.sampled_from([8, 4]))
def test_errors_of_a_kernel_cancel(seed, bits):
    weight, format = weights(seed, 4, 3, 3, 3), Format(bits, True, True, Granularity.CHANNEL)
    encoding = weight_encoding(format, weight)
    errors = weight_codes(encoding, weight) - encoding.exact_codes(weight).clamp(format.qmin, format.qmax)
    assert errors.sum((2, 3)).abs().max() <= 0.5001
    assert errors.abs().max() < 1


@given(SEEDS, st.floats(-3, 0), st.floats(0.1, 3))
def test_learned_bounds_get_the_gradients_of_the_plain_formula(seed, low, high):
    leaves = [each.double().requires_grad_() for each in (weights(seed, 64), torch.tensor(low), torch.tensor(high))]
    values, low, high = leaves
    clipped, scale = values.clamp(low, high), (high - low) / 15
    steps = (clipped / scale).detach()
    plain, fused = clipped + (steps.round() - steps) * scale, fake_quantize_within(*leaves, 15)
    torch.testing.assert_close(fused, plain)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, leaves, weights(seed + 1, 64).double()) for y in (fused, plain))
    )


def test_failed_write_keeps_the_older_file(tmp_path):
    path = tmp_path / "new folder" / "model.pte"
    write_atomically(path, b"old")
    with pytest.raises(TypeError):
        write_atomically(path, "not bytes")
    assert path.read_bytes() == b"old"
    assert list(path.parent.iterdir()) == [path]
