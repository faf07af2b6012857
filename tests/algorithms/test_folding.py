"""Rotation and equalisation must leave the float function as it is, and leave alone what they cannot fold."""

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from opquant.algorithms import rotation
from opquant.steps import Equalize, QuaRot
from tests.helpers import (
    Net,
    batches,
    decibels,
    lowered_whole,
    proposed,
    quantized,
    randomized,
    seq,
    simulation_for,
)


def applied(algorithm, model, data, scheme="8a8w"):
    """What the algorithm says it did, and how close the float graph then is to the model."""
    detail, sim = proposed(algorithm, simulation_for(model, data, scheme))
    return detail, decibels(model, sim.state.graph, data[0])


def uneven(layer, axis=0):
    gain = torch.logspace(-1, 1.5, layer.weight.shape[axis])
    layer.weight.data = (layer.weight.data.movedim(axis, -1) * gain).movedim(-1, axis).contiguous()
    return layer


def undoing(layer, axis=1):
    gain = torch.logspace(1, -1.5, layer.weight.shape[axis])
    layer.weight.data = (layer.weight.data.movedim(axis, -1) * gain).movedim(-1, axis).contiguous()
    return layer


def language_model(family):
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(family, intermediate_size=64, num_key_value_heads=2, **sizes)
    model = randomized(transformers.AutoModelForCausalLM.from_config(config))
    return Net(lambda s, ids: s.model(ids, use_cache=False).logits, model=model)


IDS = [(torch.randint(64, (2, 8), generator=torch.Generator().manual_seed(seed)),) for seed in range(5)]
IMAGE, TOKENS = (2, 4, 8, 8), (2, 5, 8)


def conv():
    return uneven(nn.Conv2d(4, 8, 3, padding=1))


def linear():
    return uneven(nn.Linear(8, 8))


FOLDS = {
    "depthwise": (lambda: seq(conv(), nn.ReLU(), undoing(nn.Conv2d(8, 8, 3, groups=8), 0)), IMAGE),
    "pooled": (lambda: seq(conv(), nn.ReLU(), nn.MaxPool2d(2), nn.AvgPool2d(2), undoing(nn.Conv2d(8, 4, 1))), IMAGE),
    "transposed": (lambda: seq(conv(), nn.ReLU(), undoing(nn.ConvTranspose2d(8, 4, 2, 2), 0)), IMAGE),
    "flattened": (lambda: seq(conv(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), undoing(nn.Linear(8, 4))), IMAGE),
    "norm": (lambda: seq(uneven(nn.LayerNorm(8)), undoing(nn.Linear(8, 4))), TOKENS),
    "gated": (
        lambda: Net(
            lambda s, x: s.down(functional.silu(s.gate(x)) * s.up(x)),
            gate=linear(),
            up=linear(),
            down=undoing(nn.Linear(8, 4)),
        ),
        TOKENS,
    ),
    "values": (
        lambda: Net(lambda s, x: s.o((x @ x.mT).softmax(-1) @ s.v(x)), v=linear(), o=undoing(nn.Linear(8, 4))),
        TOKENS,
    ),
}


@pytest.mark.parametrize("name", FOLDS)
def test_equalisation_is_exact(name):
    build, shape = FOLDS[name]
    detail, closeness = applied(Equalize(), build(), batches(shape))
    assert detail is not None
    assert closeness > 100


@pytest.mark.parametrize(
    "between",
    [
        functional.gelu,
        functional.relu6,
        lambda h: h + 1,
        lambda h: h * h,
        lambda h: h.softmax(-1),
        lambda h: functional.max_pool1d(h, 3, 1, 1),
        lambda h: h @ h.mT @ h,
        lambda h: h - h.mean(-1, keepdim=True),
        lambda h: h.sort(-1)[0],
    ],
)
def test_scales_do_not_pass_what_they_would_change(between):
    model = Net(lambda s, x: s.b(between(s.a(x))), a=linear(), b=undoing(nn.Linear(8, 4)))
    assert applied(Equalize(), model, batches(TOKENS))[0] is None


def test_channels_that_are_also_returned_stay_as_they_are():
    model = Net(lambda s, x: (s.b(h := s.a(x)), h[..., 6:]), a=linear(), b=undoing(nn.Linear(8, 4)))
    detail, closeness = applied(Equalize(), model, batches(TOKENS))
    assert detail is not None
    assert closeness > 100


def test_uneven_channels_are_accurate_on_the_simulator():
    model, data = FOLDS["depthwise"][0](), batches(IMAGE, count=9)
    assert decibels(model, quantized(model, data[:8], effort="low").module, data[8]) < 20
    assert decibels(model, lowered_whole(quantized(model, data[:8]).module, data[8]).run, data[8]) > 30


@pytest.mark.parametrize(("family", "scheme"), [("llama", "16a4w_block"), ("gpt2", "8a8w")])
def test_rotation_is_exact(family, scheme):
    detail, closeness = applied(QuaRot(), language_model(family), IDS, scheme)
    assert detail == "streams of width 32"
    assert closeness > 100


@pytest.mark.parametrize(
    "body",
    [
        lambda s, x: s.head(s.norm(s.a(x) + x)),  # the input is in the stream
        lambda s, x: (s.head(s.norm(h := s.a(x))), h),
        lambda s, x: s.head((h := s.norm(s.a(x))) + s.b(h)),  # the gain is
        lambda s, x: s.head(s.norm(s.a(x).flip(-1))),
    ],
)
def test_a_stream_that_others_see_is_not_rotated(body):
    model = randomized(Net(body, a=nn.Linear(8, 8), b=nn.Linear(8, 8), norm=nn.LayerNorm(8), head=nn.Linear(8, 4)))
    assert applied(QuaRot(), model, batches(TOKENS))[0] is None


@given(st.integers(1, 70), st.integers(0, 99))
def test_the_rotation_is_orthogonal_and_keeps_means(width, seed):
    matrix = rotation.orthogonal(width, torch.Generator().manual_seed(seed))
    torch.testing.assert_close(matrix @ matrix.T, torch.eye(width).double())
    torch.testing.assert_close(matrix.sum(0), torch.ones(width).double())
