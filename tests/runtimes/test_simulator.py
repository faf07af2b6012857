"""Everything here goes through Qualcomm's compiler and simulator."""

import pytest
import torch
from torch import nn

import opquant
from tests.cases import FAMILIES, GENERATOR, case, normal
from tests.helpers import TARGET, V68, Net, batches, below, decibels, fn, lowered_whole, on_simulator, seq, stock

FLOORS = {
    "8a8w": 32,
    "8a4w": 19,
    "16a16w": 55,
    "16a8w": 42,
    "16a4w": 19,
    "16a4w_block": 19,
    "16a2w": 7,
    "fp16a8w": 42,
    "fp16": 55,
}


@pytest.fixture(autouse=True)
def same_inputs_in_any_order():
    GENERATOR.manual_seed(0)


@pytest.mark.parametrize("scheme", FLOORS)
def test_each_scheme_on_conv_and_linear(scheme):
    cases = {
        "conv": case(nn.Conv2d(8, 16, 3, padding=1), normal(1, 8, 6, 6)),
        "1x1 conv": case(nn.Conv2d(64, 16, 1), normal(1, 64, 4, 4)),
        "1d conv": case(nn.Conv1d(64, 16, 1), normal(1, 64, 9)),
        "linear": case(nn.Linear(64, 16), normal(2, 5, 64)),
    }
    assert below(on_simulator(cases, scheme), FLOORS[scheme]) == {}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.long
def test_rewritten_ops_lower_whole_and_are_right(family):
    assert below(on_simulator(FAMILIES[family], "16a8w"), 36) == {}


@pytest.mark.parametrize(("scheme", "other"), [("8a8w", "16a4w"), ("16a8w", "8a8w")])
@pytest.mark.long
def test_mixed_precisions(scheme, other):
    def conv():
        return nn.Conv2d(4, 4, 1)

    pairs = {
        "conv, conv": (seq(conv(), nn.ReLU()), conv()),
        "linear, linear": (nn.Linear(8, 8), nn.Linear(8, 8)),
        "sigmoid, conv": (nn.Sigmoid(), conv()),
        "norm, conv": (nn.LayerNorm(8), conv()),
        "conv, pool": (conv(), nn.MaxPool2d(3, 1, 1)),
        "linear, reshape": (nn.Linear(8, 8), nn.Flatten()),
        "1d conv": (seq(nn.Flatten(2), nn.Conv1d(4, 4, 1)), nn.Conv1d(4, 4, 1)),
        "two readers of an input": (nn.Identity(), conv()),
    }
    cases = {
        name: (Net(lambda s, x: (s.second(h := s.first(x)), h * 3), first=first, second=second), (normal(),))
        for name, (first, second) in pairs.items()
    }
    quantizer = opquant.OpQuantizer(TARGET, scheme).set_module_name("*.second", other)
    assert below(on_simulator(cases, quantizer), 20) == {}


def test_bias_of_a_dead_channel_survives():
    layer = nn.Conv2d(4, 8, 3)
    with torch.no_grad():
        layer.weight[0], layer.weight[1] = 0, layer.weight[1] * 1e-6
        layer.bias[:2] = torch.tensor([2.0, -1.5])
    assert below(on_simulator({"conv": (seq(layer), (normal(),))}, "16a16w"), 55) == {}


def test_simulator_agrees_with_the_graph_on_uneven_blocks():
    layer, data = nn.Linear(128, 32), batches((8, 128))
    layer.weight.data[:, :32] *= 10
    converted = stock(seq(layer), data, "16a4w_block")
    assert decibels(converted, lowered_whole(converted, data[0]).run, data[0]) > 50


def test_oldest_chip_gets_formats_that_it_runs():
    cases = {
        name: FAMILIES[family][name] for family, name in (("layers", "causal attention"), ("reductions", "layer norm"))
    }
    quantizer = opquant.OpQuantizer(V68, "16a16w")
    assert below(on_simulator(cases, quantizer, V68), 30) == {}
    assert quantizer.diagnostics


@pytest.mark.long
def test_masked_attention_of_transformers_is_one_delegate():
    import transformers

    sizes = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "vocab_size": 50,
    }
    models = {
        "encoder": transformers.BertModel(transformers.BertConfig(**sizes)),
        "decoder": transformers.LlamaModel(transformers.LlamaConfig(**sizes, num_key_value_heads=2, use_cache=False)),
    }
    model = Net(lambda s, ids, mask: [part(ids, mask)[0] for part in s.children()], **models)
    data = [(torch.randint(50, (4, 8)), (torch.arange(8) < torch.randint(3, 9, (4, 1))).long()) for _ in range(4)]
    result = opquant.quantize(model, data, target=TARGET, scheme="16a8w", progress=False, strict=True)
    example = (data[0][0][:1], (torch.arange(8)[None] < 5).long())
    assert decibels(model, lowered_whole(result.module, example).run, example) > 35


def test_unquantized_model_runs_in_float16():
    model, inputs = fn(lambda x: torch.nn.functional.silu(x) * 0.3), (normal(),)
    assert 50 < decibels(model, lowered_whole(model, inputs).run, inputs) < 90


@pytest.mark.long
def test_product_of_integer_tensors_is_exact_and_whole():
    model = Net(lambda s, mask, y: (s.places((mask.cumsum(-1) - 1) * mask), mask * y), places=nn.Embedding(8, 4))
    converted = stock(model, [(torch.tensor([[1, 1, 1, 0]]), torch.tensor([[1, 2, 3, 4]]))], "16a8w")
    inputs = (torch.tensor([[1, 2, 1, 0]]), torch.tensor([[-(2**30) - 5, 1_000_003, -7, 9]]))
    places, product = lowered_whole(converted, inputs).run(*inputs)
    assert torch.equal(product, inputs[0] * inputs[1])
    assert torch.allclose(places, model(*inputs)[0], atol=1e-3)


def test_constants_of_a_dynamic_size_are_folded_by_lowering():
    model, data = fn(lambda x: x + torch.arange(x.shape[1]).float()), [(normal(2, size),) for size in (9, 5)]
    converted = stock(model, data, "16a8w", dynamic_shapes=(({1: torch.export.Dim.DYNAMIC},),))
    assert decibels(model, lowered_whole(converted, data[1]).run, data[1]) > 50


def test_operands_with_far_coarser_steps_than_the_result():
    counts, spiky = torch.randint(3, (4, 16)), torch.randn(4, 16)
    spiky[0, 0] = -4e3  # not so far down that it counts as a mask
    partners = {"max": torch.maximum, "where": lambda x, n: torch.where(x > 0, x, n), "product": lambda x, n: x @ n.T}
    cast = {
        name: case(lambda x, n, op=op: op(x, n.float()), torch.randn(4, 16) / 3, counts)
        for name, op in partners.items()
    }
    clamped = {"relu": case(torch.relu, spiky), "clamp": case(lambda x: x.clamp(-1, 1), spiky.clone())}
    scores = on_simulator(cast | clamped, "16a8w")
    assert below({name: scores[name] for name in cast}, 45) == below(scores, 24) == {}


@pytest.mark.long
def test_norms_over_many_planes():
    norms = {"rms": nn.RMSNorm, "layer": nn.LayerNorm}
    shapes = [(32, 8, 16), (9, 3, 48), (12, 2, 3, 16), (1, 12, 3, 16)]
    cases = {f"{name} {s}": (seq(norm(s[-1])), (torch.randn(s),)) for name, norm in norms.items() for s in shapes}
    assert below(on_simulator(cases, "8a8w"), 30) == {}


def test_a_layer_norm_has_no_offset_that_the_graph_lacks():
    model, inputs = seq(nn.LayerNorm(64)), (torch.randn(1, 256, 64),)
    nn.init.normal_(model[0].bias, std=0.2)
    converted = stock(model, [inputs], "8a8w")
    graph = converted(*inputs)
    steps = (lowered_whole(converted, inputs).run(*inputs) - graph) / graph.unique().diff().min()
    assert steps.mean((0, 1)).std() < 0.1  # a shift that the chip alone rounds gives 0.29
