import pytest
import torch

from opquant.core.fake_quant import fake_quantize, round_codes


@pytest.mark.parametrize("as_scale", [float, torch.as_tensor], ids=["number", "tensor"])
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_values_are_those_of_a_converted_graph(as_scale, needs_gradient):
    scale = torch.tensor(0.037)
    values = (torch.arange(-600, 600) / 2 * scale).requires_grad_(needs_gradient)  # half of them are near a tie
    before, ops, grid = (
        values.detach().clone(),
        torch.ops.quantized_decomposed,
        (float(scale), 100, 0, 255, torch.uint8),
    )
    converted = ops.dequantize_per_tensor(ops.quantize_per_tensor(before, *grid), *grid)
    assert fake_quantize(values, as_scale(scale), -100, 155).equal(converted)
    assert values.equal(before)


def test_gradients_are_those_of_lsq():
    values, scale = torch.tensor([-9.0, 0.6, 1.7, 9.0], requires_grad=True), torch.full((4,), 0.5, requires_grad=True)
    result = fake_quantize(values, scale, -8, 7)
    result.sum().backward()
    assert (result.tolist(), values.grad.tolist()) == ([-4, 0.5, 1.5, 3.5], [0, 1, 1, 0])
    assert scale.grad.tolist() == pytest.approx([-8, -0.2, -0.4, 7])


def test_a_saturated_weight_keeps_its_gradient():
    values = torch.tensor([-9.0, 0.6, 9.0], requires_grad=True)
    fake_quantize(values, 0.5, -8, 7, clips_gradient=False).sum().backward()
    assert values.grad.tolist() == [1, 1, 1]


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_the_rounding_can_be_replaced(needs_gradient):
    values = torch.tensor([-0.2, 0.9, 9.0], requires_grad=needs_gradient)
    assert fake_quantize(values, 0.5, -8, 7, rounding=torch.floor).tolist() == [-0.5, 0.5, 3.5]
    assert round_codes(values, -8, 7, torch.Tensor.floor_).tolist() == [-1, 0, 7]
    assert values.tolist() == pytest.approx([-0.2, 0.9, 9])


def test_codes_pass_the_gradient_within_their_limits():
    codes = torch.tensor([-8.4, 0.6, 2.5, 9.0], requires_grad=True)
    rounded = round_codes(codes, -8, 7)
    rounded.sum().backward()
    assert (rounded.tolist(), codes.grad.tolist()) == ([-8, 1, 2, 7], [0, 1, 1, 0])
