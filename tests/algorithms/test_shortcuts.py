"""A stream with its norms behind the sums is rotated through added layers, exactly, and only where that pays."""

import math

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import opquant
from opquant import steps
from opquant.steps import RotateShortcuts
from tests.helpers import (
    TARGET,
    Net,
    aten,
    batches,
    decibels,
    export,
    incoming,
    lowered_whole,
    nodes,
    proposed,
    quantized,
    randomized,
    same_graph,
    seq,
    simulation_for,
)

WIDTH = 64
TOKENS = (2, 6, WIDTH)
IDS = [(torch.randint(3, 64, (2, 8), generator=torch.Generator().manual_seed(seed)),) for seed in range(5)]


def applied(model, data, spare_bits=2, quantizer=None):
    """The layers that were added, and how close the float graph then is to the model."""
    detail, sim = proposed(RotateShortcuts(spare_bits), simulation_for(model, data, quantizer or "8a8w"))
    if detail is None:
        return [], None
    return nodes(sim.state.graph, aten.conv2d.default), decibels(model, sim.state.graph, data[0])


def encoder(family, kind=transformers.AutoModel):
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    model = randomized(kind.from_config(transformers.AutoConfig.for_model(family, intermediate_size=64, **sizes)))
    return Net(lambda s, ids: s.model(ids).to_tuple(), model=model)


def block(norm=nn.LayerNorm, bias=True):
    up, down = nn.Linear(WIDTH, 8 * WIDTH, bias), nn.Linear(8 * WIDTH, WIDTH, bias)
    return randomized(
        Net(lambda s, x: s.norm(x + s.down(functional.gelu(s.up(x)))), up=up, down=down, norm=norm(WIDTH))
    )


def stack(*blocks):
    return seq(nn.Linear(WIDTH, WIDTH), randomized(nn.LayerNorm(WIDTH)), *blocks)


def with_outliers():
    """Each block writes one loud channel, which its norm's gain turns down again."""
    blocks = [block(), block()]
    for each in blocks:
        each.down.weight.data[5] *= 60
        each.norm.weight.data[5] /= 60
    return stack(*blocks)


def step_of(result):
    return next(step for step in result.report.steps if step.name == "rotate_shortcuts")


EXACT = {
    "hidden states and pooler": (lambda: encoder("bert"), IDS, 3),
    "classifier": (lambda: encoder("roberta", transformers.AutoModelForSequenceClassification), IDS, 2),
    "torch's layers": (
        lambda: randomized(seq(*(nn.TransformerEncoderLayer(WIDTH, 4, 64, batch_first=True) for _ in range(2)))),
        None,
        4,
    ),
    "RMS norms": (lambda: stack(block(nn.RMSNorm), block(nn.RMSNorm)), None, 3),
    "no biases": (lambda: stack(block(bias=False), nn.Linear(WIDTH, 4, bias=False)), None, 1),
    "an activation behind": (lambda: stack(block(), nn.Tanh()), None, 2),
}


@pytest.mark.parametrize("name", EXACT)
def test_the_float_function_stays(name):
    build, data, count = EXACT[name]
    added, closeness = applied(build(), data or batches(TOKENS))
    assert len(added) == count
    assert closeness > 100


@pytest.mark.parametrize("spare_bits", [0.25, 0.5, 8])
def test_the_added_weights_keep_to_the_budget(spare_bits):
    model = stack(block(), block())
    own = sum(each.numel() for each in model.parameters() if each.dim() == 2)
    added = sum(node.args[1].meta["val"].numel() for node in applied(model, batches(TOKENS), spare_bits)[0])
    assert 0 < 8 * added <= spare_bits * own


@pytest.mark.parametrize(
    ("build", "quantizer"),
    [
        (lambda: stack(block()), lambda: opquant.OpQuantizer(TARGET, "16a8w")),
        (lambda: stack(block()), lambda: opquant.OpQuantizer(TARGET).set_module_type(nn.LayerNorm, None)),
        (lambda: stack(block()), lambda: opquant.OpQuantizer("xnnpack", "8a8w_dynamic")),
        (lambda: stack(*[block()] * 2), lambda: None),  # shared weights would have to be copied
        (block, lambda: None),  # its shortcut comes from no norm
    ],
)
def test_nothing_is_added_where_it_cannot_help(build, quantizer):
    assert applied(build(), batches(TOKENS), quantizer=quantizer())[0] == []


@pytest.mark.long
def test_outliers_in_the_sums_cost_little_on_the_simulator():
    model, data = with_outliers(), batches((8, 6, WIDTH), count=7)
    plain, result = (quantized(model, data[:6], spare_bits=bits) for bits in (0, 0.5))
    assert not nodes(plain.module, aten.conv2d.default)
    assert [(found.module, found.kind) for found in result.diagnostics] == [
        (m, "note") for m in ("1", "2.norm", "3.norm")
    ]
    other_size = (data[6][0][:3],)
    closeness = decibels(model, result.module, other_size)
    assert closeness > decibels(model, plain.module, other_size) + 3
    assert decibels(model, lowered_whole(result.module, other_size).run, other_size) > closeness - 1.5


def test_a_small_gain_is_not_worth_the_layers():
    model, data = stack(block(), block()), batches(TOKENS, count=5)
    result = quantized(model, data)
    assert "layers added" in step_of(result).detail
    assert result.diagnostics == []
    assert same_graph(result.module, quantized(model, data, strict=True).module)


def test_a_recipe_and_training_keep_the_added_layers(tmp_path):
    model, data = with_outliers(), batches(TOKENS, count=5)
    result = quantized(model, data, spare_bits=0.5, promote=0.2)
    assert step_of(result).kept
    result.recipe.save(tmp_path / "recipe.toml")
    assert same_graph(result.module, opquant.quantize(model, data, recipe=tmp_path / "recipe.toml").module)
    prepared = opquant.prepare(result, data[0], target=TARGET, qat=True)
    prepared(*data[0]).square().mean().backward()
    assert all(each.grad is not None for each in prepared.parameters() if each.dim() == 2)
    assert decibels(model, convert_pt2e(prepared), data[1]) > decibels(model, result.module, data[1]) - 3


def test_a_recipe_adds_the_layers_whatever_they_gain_as_its_promotions_name_them():
    model, data = with_outliers(), batches(TOKENS, count=5)
    result = quantized(model, data, promote=0.4)
    count = len(nodes(result.module, aten.conv2d.default))
    assert count
    widened = result.recipe.model_copy(update={"nodes": {"layer_norm_2": "16a8w", "add_1": "16a8w"}})
    for again in (
        opquant.quantize(stack(block(), block()), data, recipe=result.recipe),
        opquant.quantize(model, [(data[0][0][:1],)], recipe=result.recipe),
        opquant.quantize(model, data, recipe=widened),
    ):
        assert len(nodes(again.module, aten.conv2d.default)) == count


def test_the_advice_of_diagnose_adds_to_the_gain(tmp_path):
    model, data = with_outliers(), batches((8, 6, WIDTH), count=6)
    result = quantized(model, data[:5])
    advice = opquant.diagnose(model, result.module, data[:5], target=TARGET).recipe_lines
    (path := tmp_path / "recipe.toml").write_text(f"{result.recipe}\n{advice}")
    advised = opquant.quantize(model, data[:5], recipe=path)
    assert step_of(advised).kept
    assert decibels(model, advised.module, data[5]) > decibels(model, result.module, data[5]) + 1


def test_the_number_of_rows_may_depend_on_the_data():
    model = Net(lambda s, x, chosen: s.rest(x[chosen]), rest=with_outliers())
    *data, unseen = [(x, x[..., 0] > 0) for (x,) in batches((8, 12, WIDTH), count=6)]
    plain, result = (quantized(model, data, spare_bits=bits) for bits in (0, 0.5))
    assert step_of(result).kept
    assert decibels(model, result.module, unseen) > decibels(model, plain.module, unseen) + 2


def test_under_narrow_weights_the_added_ones_have_8_bits_from_the_same_budget(monkeypatch):
    model, data = with_outliers(), batches(TOKENS, count=5)
    graph, quantizer = export(model, data[0]), opquant.OpQuantizer(TARGET, "8a4w")
    tuner = opquant.Tuner(graph, quantizer, data, progress=False)
    monkeypatch.setattr("opquant.steps.RotateShortcuts.max_loss_ratio", math.inf)
    assert tuner.run(steps.RotateShortcuts(0.4)).kept
    assert tuner.run(steps.AllocateBits(0.4)).detail == "nothing to do"
    assert tuner.run(steps.AllocateBits(0.65)).detail == "1 of 8 weights"
    converted = convert_pt2e(prepare_pt2e(graph, quantizer))
    assert sum("more bits" in note.reason for note in quantizer.diagnostics) == 1
    assert {incoming(node, 1).format.bits for node in nodes(converted, aten.conv2d.default)} == {8}
