import json

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import opquant
from opquant.core.qdq import is_dequantize
from opquant.targets.ascend import lowering
from opquant.testing import check
from tests.helpers import Net, aten, batches, decibels, incoming, nodes, quantized, randomized, seq

ASCEND, ops = "ascend:910B", torch.ops.opquant
# From torch_npu 2.14.0.
PUBLISHED = (
    'npu_dynamic_quant(Tensor input, *, Tensor? smooth_scales=None, Tensor? group_index=None, int? dst_type=None, str quant_mode="pertoken", float dst_type_max=0.0) -> (Tensor, Tensor)',  # noqa: E501
    "npu_quant_conv2d(Tensor input, Tensor weight, Tensor scale, int[2] strides=1, int[2] pads=0, int[2] dilations=1, int groups=1, int offset_x=0, str round_mode='rint', int? output_dtype=None, Tensor? bias=None, Tensor? offset=None, int? input_dtype=None, int? weight_dtype=None) -> Tensor",  # noqa: E501
    "npu_quant_matmul(Tensor x1, Tensor x2, Tensor scale, *, Tensor? offset=None, Tensor? pertoken_scale=None, Tensor? bias=None, int? output_dtype=None, int? x1_dtype=None, int? x2_dtype=None, int? pertoken_scale_dtype=None, int? scale_dtype=None, int[]? group_sizes=None, Tensor? y_scale=None) -> Tensor",  # noqa: E501
    "npu_quantize(Tensor self, Tensor scales, Tensor? zero_points, int dtype, int axis=1, bool div_mode=True) -> Tensor",  # noqa: E501
    "npu_kronecker_quant(Tensor x, Tensor kronecker_p1, Tensor kronecker_p2, float? clip_ratio=None, int? dst_dtype=None, float? dst_type_max=None) -> (Tensor out, Tensor quant_scale)",  # noqa: E501
)


def with_outliers(count):
    return [
        ((x * torch.logspace(-0.5, 1, 64)[torch.arange(64) * 7 % 64]).half().float(),)
        for (x,) in batches((4, 32, 64), count=count)
    ]


def test_every_row_matches_the_operators():
    assert check(ASCEND) == 4


@pytest.mark.parametrize(("layer", "shape"), [(nn.Linear(24, 8), (2, 3, 24)), (nn.Conv2d(4, 8, 3, 2, 1), (2, 4, 9, 9))])
def test_a_static_layer_differs_from_the_graph_by_float16s_rounding_alone(layer, shape):
    data = [(x + 1,) for (x,) in batches(shape)]
    converted = quantized(seq(layer), data, target=ASCEND).module
    (node,) = [*nodes(converted, aten.linear.default), *nodes(converted, aten.conv2d.default)]
    assert incoming(node).zero_point
    assert not ((incoming(node).scale * incoming(node, 1).scale).view(torch.int32) % 2**13).any()
    program = opquant.lower(converted, data[0], target=ASCEND)
    assert not any(map(is_dequantize, program.module.graph.nodes))
    torch.testing.assert_close(program.run(*data[0]), converted(*data[0]), rtol=2**-11, atol=1e-5)


def test_flatquant_gains_and_readers_of_one_tensor_share_a_transform(tmp_path):
    layers = {"q": nn.Linear(64, 32), "k": nn.Linear(64, 32, bias=False), "odd": nn.Linear(32, 12)}
    model, (*data, new) = Net(lambda s, x: s.odd(s.q(x) + s.k(x)), **layers), with_outliers(9)
    plain, result = (quantized(model, data, "4a4w", ASCEND, effort=effort) for effort in ("low", "default"))
    assert decibels(model, result.module, new) > decibels(model, plain.module, new) + 3
    assert len(nodes(result.module, ops.kronecker_transform.default)) == 1
    assert [found.module for found in result.diagnostics if found.kind == "changed"] == ["odd"]
    assert [incoming(node).format.bits for node in nodes(result.module, aten.linear.default)] == [4, 4, 8]
    program = opquant.lower(result.module, new, target=ASCEND)
    assert program.fallbacks == []
    assert decibels(result.module, program.run, new) > 28
    program.save(tmp_path / "model.pt2")
    assert torch.equal(torch.export.load(tmp_path / "model.pt2").module()(new[0][:3]), program.run(new[0][:3]))


def test_only_a_layer_that_no_operator_takes_is_a_fallback():
    model, data = (
        seq(nn.Conv2d(4, 4, 3, groups=4), nn.GELU(), nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1)),
        batches((1, 4, 5, 5)),
    )
    result = quantized(model, data, target=ASCEND, overrides={"3": None})
    (fallback,) = opquant.lower(result.module, data[0], target=ASCEND).fallbacks
    assert (fallback.module, fallback.reason) == ("0", "QuantConv2d needs groups=1")


def test_on_an_npu_the_published_operators_are_called(monkeypatch):
    called = set()
    with torch.library._scoped_library("npu", "DEF") as library:
        for schema in PUBLISHED:
            name = library.define(schema)
            assert str(getattr(ops, name).default._schema)[7:] == str(getattr(torch.ops.npu, name).default._schema)[3:]
            library.impl(
                name, lambda *args, name=name, **kwargs: called.add(name) or getattr(ops, name)(*args, **kwargs), "CPU"
            )
        model = seq(nn.Linear(64, 64), nn.Conv1d(32, 8, 1), nn.Linear(64, 64), nn.Linear(64, 8))
        overrides, data = {"1": "8a8w", "2": "8a8w", "3": "8a8w_dynamic"}, with_outliers(5)
        program = opquant.lower(
            quantized(model, data, "4a4w", ASCEND, overrides=overrides).module, data[0], target=ASCEND
        )
        expected = program.run(*data[0])
        assert not called
        monkeypatch.setattr(lowering, "_is_on_npu", lambda module: True)
        assert torch.equal(program.run(*data[0]), expected)
    assert len(called) == len(PUBLISHED)


class Served(nn.Module):
    """A linear layer as the layout's documentation describes it, in plain arithmetic."""

    def __init__(self, kind, stored):
        super().__init__()
        self.kind, self.stored = kind, stored

    def forward(self, x):
        own = {name: tensor.float() for name, tensor in self.stored.items()}
        if self.kind == "W8A8":
            codes = (x / own["input_scale"] + own["input_offset"]).round().clamp(-128, 127)
            return (codes @ own["weight"].T + own["quant_bias"]) * self.stored["deq_scale"].int().view(torch.float32)
        top = 127 if self.kind == "W8A8_DYNAMIC" else 7
        if top == 7:
            x = (own["left_trans"].T @ x.unflatten(-1, (len(own["left_trans"]), -1)) @ own["right_trans"]).flatten(-2)
        step = x.abs().amax(-1, keepdim=True) * own.get("clip_ratio", 1) / top
        return ((x / step).round().clamp(-top - 1, top) * step) @ (own["weight"] * own["weight_scale"]).T + own.get(
            "bias", 0
        )


@pytest.mark.parametrize(
    ("scheme", "kind", "floor"),
    [("8a8w", "W8A8", 38), ("8a8w_dynamic", "W8A8_DYNAMIC", 38), ("4a4w", "W4A4_FLATQUANT_DYNAMIC", 22)],
)
def test_the_checkpoint_reproduces_the_outputs(scheme, kind, floor, tmp_path):
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
    config = transformers.Qwen2Config(num_attention_heads=4, num_key_value_heads=2, tie_word_embeddings=True, **sizes)
    inner = randomized(transformers.Qwen2ForCausalLM(config))
    inner.model.layers[0].input_layernorm.weight.data[:4] *= 20
    for name in "qkv":
        getattr(inner.model.layers[0].self_attn, f"{name}_proj").weight.data[:, :4] /= 20
    model, data = (
        Net(lambda s, ids: s.lm(ids, use_cache=False).logits, lm=inner),
        [(torch.randint(64, (2, 32)),) for _ in range(5)],
    )
    result = quantized(model, data, scheme, ASCEND, overrides={"lm.lm_head": None})
    assert any(step.kept for step in result.report.steps if step.name in ("equalize", "flatten"))
    opquant.save_for_vllm(result.module, model, tmp_path)

    description = json.loads((tmp_path / "quant_model_description.json").read_text())
    tensors = safetensors.torch.load_file(tmp_path / "quant_model_weights.safetensors")
    assert (description.pop("model_quant_type"), description["lm_head.weight"]) == (kind, "FLOAT")
    assert description.keys() == tensors.keys()
    served = (
        transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(tmp_path)).float().eval()
    )
    for path in [name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")]:
        stored = {name[len(path) + 1 :]: tensors.pop(name) for name in list(tensors) if name.startswith(f"{path}.")}
        served.set_submodule(path, Served(description[f"{path}.weight"], stored))
    served.load_state_dict(tensors)
    assert decibels(result.module, lambda ids: served(ids).logits, data[0]) > floor
