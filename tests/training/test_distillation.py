import pytest
import torch
import transformers
from torch import nn

import opquant
from opquant import QuantizationError
from tests.helpers import TARGET, Net, batches, decibels, lowered_whole, quantized, randomized, same_graph, seq


def distilled(result, data, updates=30, **settings):
    return opquant.distill(result, data, updates=updates, progress=False, **settings)


def convolutional():
    layers = nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.ConvTranspose2d(8, 4, 2, groups=2), nn.Flatten()
    return randomized(seq(*layers, nn.Linear(36, 32), nn.LayerNorm(32), nn.Linear(32, 16)))


def smooth(count):
    """Their values depend on each other, as a picture's do. Noise leaves nothing to learn."""
    return [(x.expand(-1, -1, 4, 4) + torch.randn(16, 4, 4, 4) / 8,) for (x,) in batches((16, 4, 1, 1), count=count)]


@pytest.mark.parametrize(("target", "scheme"), [(TARGET, "8a4w"), (TARGET, "16a4w_block"), ("xnnpack", "8a4w_dynamic")])
def test_it_gains_on_new_data_and_keeps_the_formats(target, scheme):
    model, (unseen, *data) = convolutional(), smooth(21)
    start = quantized(model, data, scheme, target, effort="low")
    before, result = start.module(*unseen), distilled(start, data)
    assert decibels(model, result.module, unseen) > decibels(model, start.module, unseen) + 1
    assert result.report.outputs[0].sqnr == pytest.approx(decibels(model, result.module, unseen), abs=3)
    assert {name: each.format for name, each in result.encodings.items()} == {
        name: each.format for name, each in start.encodings.items()
    }
    assert (result.report.steps[-1].name, result.report.steps[-1].kept) == ("distill", True)
    now, earlier = ([found for found in each.diagnostics if found.kind != "accuracy"] for each in (result, start))
    assert now == earlier and len(result.diagnostics) <= len(start.diagnostics)
    assert torch.equal(start.module(*unseen), before)


def test_its_result_is_like_any_other(tmp_path):
    model, data = convolutional(), smooth(10)
    quantized(model, data, "8a4w", effort="low").save(tmp_path / "start")
    result = distilled(start := opquant.load(tmp_path / "start"), data, seed=1)
    assert not same_graph(result.module, distilled(start, data, seed=2).module)
    assert same_graph(result.module, opquant.quantize(model, data, recipe=result.recipe, progress=False).module)
    result.save(tmp_path / "distilled")
    loaded = opquant.load(tmp_path / "distilled")
    assert decibels(result.module, lowered_whole(loaded.module, data[0]).run, data[0]) > 25
    assert decibels(result.module, opquant.prepare(loaded, data[0], target=TARGET, qat=True).eval(), data[0]) > 40


def test_training_that_gains_nothing_is_dropped():
    model, data = convolutional(), smooth(10)
    start = quantized(model, data, "8a4w", promote=0.3, spare_bits=1)
    with pytest.warns(opquant.QuantizationWarning, match="gained nothing"):
        result = distilled(start, data, updates=4, rate=500)
    assert decibels(start.module, result.module, data[0]) > 60
    assert result.report.outputs[0].sqnr == pytest.approx(start.report.outputs[0].sqnr, abs=0.05)
    assert (result.recipe, result.diagnostics) == (start.recipe, start.diagnostics)


def test_a_language_model_with_padding_and_keywords():
    config = transformers.GPT2Config(
        vocab_size=48, n_embd=16, n_layer=1, n_head=2, use_cache=False, initializer_range=0.3
    )
    model, mask = transformers.GPT2LMHeadModel(config).eval(), (torch.arange(8) < torch.arange(5, 9)[:, None]).long()
    data = [{"input_ids": torch.randint(8, (4, 8)), "attention_mask": mask} for _ in range(15)]
    start = quantized(model, data, "16a4w", effort="low", objective="kl")
    result = distilled(start, [(batch, "label") for batch in data], inputs=lambda pair: pair[0])
    assert result.report.outputs[0].sqnr > start.report.outputs[0].sqnr + 1


def test_bad_calls_name_their_remedy():
    model, data = Net(lambda s, x: s.fc(x), fc=nn.Linear(4, 4)), batches((1, 4))
    start = quantized(model, data, effort="low")
    calls = {
        r"takes the result of opquant\.quantize": lambda: distilled(model, data),
        "needs a second batch": lambda: distilled(start, data[:1]),
        "updates must be a whole number": lambda: distilled(start, data, updates=0),
        "cannot take calibration batch 0": lambda: distilled(start, batches((1, 5))),
        "keeps the result's objective": lambda: distilled(start, data, objective=nn.functional.l1_loss),
    }
    for message, call in calls.items():
        with pytest.raises(QuantizationError, match=message):
            call()
