"""What low-bit weights get beyond plain GPTQ: both Fisher factors, a refit and trained scales."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import opquant
from opquant import steps
from opquant.algorithms import scale_distillation, yaqa
from opquant.engine.budget import Budget
from tests.helpers import TARGET, proposed, seq, simulation_for

LARGE = Budget(free_work=0)


def loss_after(step, sim):
    return proposed(step, sim)[1].loss()


@given(st.integers(0, 2**31), st.integers(1, 40))
def test_each_row_is_rounded_once_and_keeps_its_place(seed, count):
    generator = torch.Generator().manual_seed(seed)
    wanted = torch.randint(-8, 8, (count, 6), generator=generator).float()
    gradients, noise = torch.randn(50, count, generator=generator), torch.rand(count, generator=generator)
    assert torch.equal(yaqa.rounded(wanted, noise, gradients, lambda _, aims: (aims.round(),) * 2), wanted)


def test_later_rows_cancel_the_errors_of_earlier_ones():
    wanted, gradients = torch.randn(128, 64) * 3, torch.randn(500, 4) @ torch.randn(4, 128)
    codes = yaqa.rounded(wanted, torch.ones(128), gradients, lambda _, aims: (aims.round(),) * 2)
    two_sided, plain = ((gradients @ (each - wanted)).square().sum() for each in (codes, wanted.round()))
    assert two_sided < 0.5 * plain


def test_gradients_of_pure_noise_move_no_row():
    wanted = torch.randn(256, 8)
    assert torch.equal(
        yaqa.rounded(wanted, torch.ones(256), torch.randn(100, 256), lambda _, aims: (aims.round(),) * 2),
        wanted.round(),
    )


def test_the_output_side_helps_a_layer_of_which_few_directions_are_read():
    model, data = seq(nn.Linear(64, 128), nn.Linear(128, 4)), [(torch.randn(64, 64),) for _ in range(10)]
    quantizer = opquant.OpQuantizer("xnnpack", "8a4w_dynamic").set_module_name("1", None)
    sim = simulation_for(model, data, quantizer)
    assert loss_after(steps.Gptq(), sim) < 0.7 * loss_after(steps.Gptq(two_sided=False), sim)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(32, 64), nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x):
        return x + self.down(self.gate(x).sigmoid() * self.up(x)) * 4


def test_a_refit_makes_up_for_earlier_layers_also_where_layers_share_their_input():
    data = [(torch.randn(256, 32),) for _ in range(10)]
    sim = simulation_for(seq(*(Gated() for _ in range(4))), data, "8a4w_dynamic", "xnnpack", budget=LARGE)
    assert steps.Gptq(asymmetric=True).why_not(sim, sim.loss()) is None
    assert loss_after(steps.Gptq(asymmetric=True), sim) < 0.85 * loss_after(steps.Gptq(), sim)


@pytest.mark.parametrize(("target", "scheme"), [("xnnpack", "8a4w_dynamic"), (TARGET, "16a4w_block"), ("gguf", "q4_0")])
def test_distilling_lowers_the_divergence_and_keeps_the_codes_and_the_formats_scales(target, scheme):
    model, mixing = seq(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 32)), torch.randn(4, 64)
    data, budget = [(torch.randn(64, 4) @ mixing,) for _ in range(10)], Budget(weights=2**13, backward=1)
    sim = simulation_for(model, data, scheme, target, budget=budget, objective="kl")
    assert scale_distillation.suits(sim)
    _, after = proposed(steps.DistillScales(60), sim)
    assert after.loss() < 0.93 * sim.loss()
    for point in (layer.weight_point for layer in sim.layers.values()):
        scale = after.encodings[point.name].scale
        assert torch.equal(after.encodings.codes(point.name), sim.encodings.codes(point.name))
        multiples = scale / scale.amax(1, keepdim=True) * (point.format.block_steps or 0)
        assert point.format.holds_scale(scale) and torch.allclose(multiples, multiples.round(), atol=1e-4)
