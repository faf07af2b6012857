import runpy
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

import pytest
import torch
import transformers
from torch import nn

import opquant
from opquant.core.inputs import Inputs
from opquant.core.qdq import is_dequantize
from opquant.targets import get_target
from opquant.targets.ascend import lowering
from opquant.testing import check
from tests.helpers import Net, aten, batches, decibels, incoming, nodes, quantized, seq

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


@pytest.fixture
def called(monkeypatch):
    """A stand-in for `torch_npu`, with its schemas on the reference operators. Holds the names of those called."""
    called = set()
    monkeypatch.setitem(sys.modules, "torch_npu", module_from_spec(ModuleSpec("torch_npu", None)))
    with torch.library._scoped_library("npu", "DEF") as library:
        for schema in PUBLISHED:
            name = library.define(schema)
            assert str(getattr(ops, name).default._schema)[7:] == str(getattr(torch.ops.npu, name).default._schema)[3:]
            library.impl(
                name, lambda *args, name=name, **kwargs: called.add(name) or getattr(ops, name)(*args, **kwargs), "CPU"
            )
        yield called


def standalone(program, folder):
    program.save_for_npu(folder)
    source = (folder / "model.py").read_text()
    assert not [name for name in ("opquant.", "import opquant", "torchao", "pytree", "'cpu'") if name in source]
    return runpy.run_path(str(folder / "model.py"))["Model"]()


def test_on_an_npu_the_published_operators_are_called(called, monkeypatch, tmp_path):
    model = seq(nn.Linear(64, 64), nn.Conv1d(32, 8, 1), nn.Linear(64, 64), nn.Linear(64, 8))
    overrides, data = {"1": "8a8w", "2": "8a8w", "3": "8a8w_dynamic"}, with_outliers(5)
    program = opquant.lower(quantized(model, data, "4a4w", ASCEND, overrides=overrides).module, data[0], target=ASCEND)
    expected = program.run(*data[0])
    assert not called
    monkeypatch.setattr(lowering, "_is_on_npu", lambda module: True)
    for run in (program.run, standalone(program, tmp_path)):
        called.clear()
        assert torch.equal(run(*data[0]), expected)
        assert len(called) == len(PUBLISHED)


def test_a_language_model_for_the_npu_keeps_its_keywords_and_open_sizes(called, tmp_path):
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_attention_heads=2, **sizes)).bfloat16().eval()
    ids = torch.randint(64, (3, 8))
    first, other = ({"input_ids": each, "use_cache": False} for each in (ids[:2].clone(), ids))
    program = opquant.lower(
        quantized(model, [first], "8a8w_dynamic", ASCEND, effort="low").module, first, target=ASCEND
    )
    loaded = standalone(program, tmp_path)
    assert torch.equal(loaded(**other)["logits"], program.run(**other).logits)
    with pytest.raises(ValueError, match=r"input_ids must have the sizes \[None, 8\]"):
        loaded(ids[:, :4], use_cache=False)
    with pytest.raises(ValueError, match="use_cache=False"):
        loaded(ids, use_cache=True)


def test_branches_state_and_nested_arguments_reach_the_npu(called, tmp_path):
    def body(self, pair, named):
        y = self.fc(pair[0]) + pair[1] + self.total.add_(named["step"])
        return [torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,)), {"y": y}]

    model = Net(body, fc=nn.Linear(8, 8), total=torch.zeros(8))
    example = ([torch.randn(1, 8), torch.randn(1, 8)], {"step": torch.ones(8)})
    program = opquant.lower(
        quantized(model, [example], "8a8w_dynamic", ASCEND, effort="low").module, example, target=ASCEND
    )
    loaded = standalone(program, tmp_path)
    for _ in range(2):
        torch.testing.assert_close(loaded(*example), program.run(*example), rtol=0, atol=0)


def test_a_layer_that_no_operator_takes_is_refused_for_the_npu(tmp_path):
    data = batches((2, 8))
    converted = quantized(seq(nn.Linear(8, 8)), data, "8a8w", "xnnpack", effort="low").module
    program = get_target(ASCEND).lowering.compile(converted, Inputs.of(data[0]), {})
    with pytest.raises(opquant.QuantizationError, match="no Ascend operator takes"):
        program.save_for_npu(tmp_path)


@pytest.mark.parametrize(("spare_bits", "bits"), [(0, [4, 4, 4, 4, 4]), (1.5, [4, 4, 4, 4, 4]), (4, [4, 4, 8, 8, 4])])
def test_spare_bits_go_to_all_readers_of_the_tensor_that_suffers_most(spare_bits, bits):
    def body(self, a, b, loud, c):
        return self.fc[0](a) + self.fc[1](b) + 10 * (self.fc[2](loud) + self.fc[3](loud)) + self.fc[4](c)

    model, data = Net(body, fc=nn.ModuleList(nn.Linear(64, 8) for _ in range(5))), batches(*[(32, 64)] * 4)
    steps = [{"name": "flatquant", "parameters": {"updates": 2, "spare_bits": spare_bits}}]
    recipe = opquant.Recipe(format_version=2, target=ASCEND, scheme="4a4w", steps=steps)
    result = opquant.quantize(model, data, recipe=recipe, progress=False)
    again = opquant.quantize(model, data, recipe=result.recipe, progress=False)
    assert [incoming(node).format.bits for node in nodes(result.module, aten.linear.default)] == bits
    assert sum("8a8w_dynamic" in found.reason for found in result.diagnostics) == bits.count(8)
    assert torch.equal(again.module(*data[0]), result.module(*data[0]))
