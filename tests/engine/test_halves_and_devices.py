import copy

import pytest
import torch
import transformers
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

import opquant
from opquant import QuantizationError
from opquant.analysis.metrics import sqnr
from opquant.api import tuning
from opquant.api.result import state_of
from opquant.core.devices import on_cpu
from opquant.core.graph import faking, is_tensor, value
from tests.engine import second_device
from tests.helpers import (
    TARGET,
    Net,
    aten,
    batches,
    decibels,
    incoming,
    lowered_whole,
    only,
    quantized,
    randomized,
    seq,
)

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def language_model(dtype=torch.float32):
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(intermediate_size=64, tie_word_embeddings=True, **sizes)
    inner = randomized(transformers.AutoModelForCausalLM.from_config(config, dtype=dtype))
    return Net(lambda s, ids: s.model(ids, use_cache=False).logits, model=inner)


def cnn():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(128, 16)
    return randomized(seq(*layers))


def ids(lengths=(16,) * 5):
    return [(torch.randint(64, (2, length)),) for length in lengths]


@pytest.mark.parametrize(("dtype", "target"), [(torch.bfloat16, TARGET), (torch.float16, "xnnpack")])
@pytest.mark.long
def test_a_half_model_is_never_held_in_float32_and_does_as_well(dtype, target):
    model, data = language_model(dtype), ids()
    twin, before = copy.deepcopy(model).float(), copy.deepcopy(model.state_dict())
    scheme = "16a8w" if target == TARGET else "8a8w_dynamic"
    result, usual = (quantized(each, data, scheme, target) for each in (model, twin))
    assert all(each.dtype == dtype and torch.equal(each, before[name]) for name, each in model.state_dict().items())
    assert {each.element_size() for each in state_of(result).graph.parameters() if each.dim() == 2} == {2}
    assert decibels(twin, result.module, data[0]) > decibels(twin, usual.module, data[0]) - 2
    assert decibels(twin, opquant.lower(result.module, data[0], target=target, verify=False).run, data[0]) > 25
    assert opquant.diagnose(model, result.module, data[:1]).decibels > 25


def test_block_scales_of_a_half_model_keep_their_bits():
    model = seq(nn.Linear(64, 16)).bfloat16()
    result = quantized(model, batches((8, 64)), "16a4w_block", effort="low")
    assert result.diagnostics == []
    assert result.encodings["0.weight"].matches(incoming(only(result.module, aten.conv2d.default), 1))


def test_a_half_model_takes_batches_of_its_own_type():
    model, data = cnn().bfloat16(), [(x.bfloat16(),) for (x,) in batches((4, 3, 8, 8), count=5)]
    twin, example = copy.deepcopy(model).float(), (data[0][0].float(),)
    result = quantized(model, data)
    assert sqnr(twin(*example), lowered_whole(result.module, data[0]).run(*data[0])) > 25
    prepared = opquant.prepare(model, data[0], target=TARGET, overrides={"0": None})
    assert sqnr(twin(*example), prepared(*data[0])) > 80
    assert sqnr(twin(*example), convert_pt2e(prepared)(*data[0])) > 25
    assert not opquant.check(model, data[0], target=TARGET).fallbacks
    assert (
        decibels(result.module, convert_pt2e(opquant.prepare(result, example, target=TARGET, qat=True)), example) > 40
    )


def test_a_half_model_that_names_its_type():
    model = Net(
        lambda s, x: s.b(s.a(x.to(torch.bfloat16)).float().exp().bfloat16()), a=nn.Linear(8, 8), b=nn.Linear(8, 8)
    )
    result = quantized(model.bfloat16(), data := batches((4, 8)), effort="low")
    assert not result.diagnostics and decibels(model, result.module, data[0]) > 25


def test_a_graph_runs_on_another_device_than_it_was_made_on():
    def body(s, x):
        return s.fc(x) * (torch.arange(x.shape[1], device=x.device) < 3)[:, None] + x.new_ones(x.shape[1], 1)

    model, data = Net(body, fc=nn.Linear(8, 8)), [(torch.randn(2, length, 8),) for length in (4, 5, 6)]
    module = quantized(model, data, effort="low").module
    assert "device(" not in module.code.replace("prim.device", "")
    state = module.state_dict()
    with FakeTensorMode():
        moved = {name: torch.empty(each.shape, dtype=each.dtype, device="cuda") for name, each in state.items()}
        assert torch.func.functional_call(module, moved, torch.empty(2, 7, 8, device="cuda")).is_cuda
    assert decibels(model, lowered_whole(module, data[0]).run, data[0]) > 30


@pytest.mark.parametrize(
    ("case", "target", "scheme"),
    [
        (lambda: (cnn(), batches((4, 3, 8, 8), count=5)), TARGET, "8a4w"),
        (lambda: (language_model(torch.bfloat16), ids((12, 16) * 2)), TARGET, "8a4w"),
        (lambda: (language_model(), ids((16,) * 3)), "ascend:910B", "4a4w"),
    ],
)
def test_all_steps_compute_on_another_device_while_the_model_stays(case, target, scheme, monkeypatch):
    def on_the_other(*args):
        with second_device.Literals(), second_device.Operators():
            return run(*args)

    (model, data), run, adam = case(), tuning.run, torch.optim.Adam
    names = ["quarot", "equalize"] if isinstance(model, Net) else ["fisher_clipping", "lapq"]
    chosen = [
        {"name": "flatquant", "parameters": {"updates": 2}},
        *({"name": name} for name in names),
        {"name": "gptq", "parameters": {"asymmetric": not isinstance(model, Net)}},
        {"name": "brecq", "parameters": {"updates": 2, "whole_updates": 0, "weights": True}},
    ]
    recipe = opquant.Recipe(format_version=3, target=target, scheme=scheme, steps=chosen)
    usual = opquant.quantize(model, data, recipe=recipe, progress=False)
    monkeypatch.setattr(tuning, "run", on_the_other)
    monkeypatch.setattr(torch.optim, "Adam", lambda *args, fused, **settings: adam(*args, **settings))
    remote = opquant.quantize(model, data, recipe=recipe, progress=False, device=second_device.DEVICE)
    assert {each.device.type for each in remote.module.state_dict().values()} == {"cpu"}
    assert remote.report.outputs[0].sqnr == pytest.approx(usual.report.outputs[0].sqnr, abs=2)


def test_a_graph_that_was_made_on_cuda_lowers():
    model = Net(lambda s, x: s.fc(x) * (torch.arange(x.shape[0], device=x.device) < 3)[:, None], fc=nn.Linear(8, 8))
    module = on_cpu(quantized(model, data := batches((4, 8)), target="xnnpack", effort="low").module)
    for node in module.graph.nodes:
        if is_tensor(node):
            with faking(module):
                node.meta["val"] = torch.empty(value(node).shape, dtype=value(node).dtype, device="cuda")
        if "device" in node.kwargs:
            node.update_kwarg("device", torch.device("cuda", 0))
    module.recompile()
    assert "cuda" in module.code
    assert decibels(model, opquant.lower(module, data[0], target="xnnpack", strict=True).run, data[0]) > 30


def test_a_device_that_is_not_there():
    with pytest.raises(QuantizationError, match="device='cuda:99' cannot be used"):
        quantized(cnn(), batches((4, 3, 8, 8)), device="cuda:99")


@needs_cuda
@pytest.mark.parametrize(
    ("case", "target", "scheme"),
    [
        (lambda: (cnn(), batches((4, 3, 8, 8), count=10)), TARGET, "8a4w"),
        (lambda: (language_model(torch.bfloat16), ids((12, 16) * 5)), TARGET, "8a4w"),
        (lambda: (language_model(), ids()), "ascend:910B", "4a4w"),
    ],
)
def test_on_a_gpu(case, target, scheme, tmp_path):
    model, data = case()
    settings = {"effort": "high", "promote": 0.2}
    usual, remote = (quantized(model, data, scheme, target, device=each, **settings) for each in (None, "cuda"))
    there = quantized(model.cuda(), data, scheme, target, **settings)
    assert {each.device.type for each in remote.module.state_dict().values()} == {"cpu"}
    for result in (remote, there):
        assert result.report.outputs[0].sqnr == pytest.approx(usual.report.outputs[0].sqnr, abs=2)
    there.save(tmp_path)
    loaded = opquant.load(tmp_path).module
    assert decibels(lambda x: there.module(x.cuda()).cpu(), loaded, data[0]) > 20
    assert decibels(lambda x: remote.module.cuda()(x.cuda()).cpu(), copy.deepcopy(remote.module), data[0]) > 20
    opquant.lower(there.module, data[0][0].cuda(), target=target, strict=True)
