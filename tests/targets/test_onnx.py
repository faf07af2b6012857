import collections
import copy
import importlib.util
import logging

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import opquant
from opquant.analysis.metrics import sqnr
from opquant.core.formats import Format, Granularity
from opquant.core.scales import weight_encoding
from opquant.targets import get_target
from opquant.targets.onnx import markers, qdq
from tests.helpers import TARGET, Net, batches, decibels, fn, quantized, randomized, seq, stock


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def counts(path):
    return collections.Counter(node.op_type for node in onnx.load(path).graph.node)


def stored_types(path):
    """Of the codes that the file dequantizes."""
    graph = onnx.load(path).graph
    types = {each.name: onnx.TensorProto.DataType.Name(each.data_type) for each in graph.initializer}
    return {
        types[node.input[2]] for node in graph.node if node.op_type == "DequantizeLinear" and node.input[2] in types
    }


def session_of(model, level=onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.graph_optimization_level = 1, level
    return onnxruntime.InferenceSession(model, options)


def layers():
    def body(s, x):
        rows = s.conv(x).relu().flatten(2).transpose(1, 2)
        return s.c(s.b(s.a(rows).relu()))

    return Net(body, conv=nn.Conv2d(4, 64, 3), a=nn.Linear(64, 64), b=nn.Linear(64, 64), c=nn.Linear(64, 8))


@pytest.mark.parametrize(
    ("target", "scheme", "overrides", "types"),
    [
        (TARGET, "16a8w", {"conv": "8a8w", "a": "16a4w_block", "b": "16a2w"}, "UINT8 UINT16 INT4 INT8 INT32"),
        ("xnnpack", "8a8w_dynamic", {"a": "8a4w_dynamic_g32", "b": "8a8w"}, "INT4 INT8"),
        ("tosa", "16a8w", {"conv": "8a4w"}, "INT4 INT8 INT16 INT32"),
    ],
)
def test_each_format_is_written_in_its_own_type(path, target, scheme, overrides, types):
    data = batches((2, 4, 4, 4))
    module = quantized(layers(), data, scheme, target, overrides=overrides, effort="low").module
    program = opquant.export_onnx(module, data[0], path, strict=True)
    onnx.checker.check_model(path, full_check=True)
    assert stored_types(path) == set(types.split())
    assert [each.domain for each in onnx.load(path).opset_import] == [""]
    assert decibels(module, program.run, (torch.randn(5, 4, 4, 4),)) > 45
    assert session_of(path).run(None, {"inputs_0": data[0][0].numpy()})[0].shape == (2, 4, 8)
    in_float = {each.module for each in program.fallbacks}
    assert in_float and ("conv" in in_float) == (target != TARGET)  # where the conv is 8a8w


@given(st.sampled_from([2, 4, 7, 8, 16]), st.booleans(), st.sampled_from(list(Granularity)[:3]), st.data())
def test_a_constant_keeps_its_values(bits, symmetric, granularity, data):
    shape = data.draw(st.sampled_from([(3, 8), (5, 4), (3, 8, 1, 1), (2, 4, 3)]))
    axis = data.draw(st.integers(0, 1)) * (granularity is Granularity.CHANNEL)
    format = Format(bits, symmetric, symmetric, granularity, axis, 4 if granularity is Granularity.BLOCK else None)
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(data.draw(st.integers(0, 99))))
    encoding = weight_encoding(format, weight)
    constant = markers.Constant("w", encoding, encoding.quantize(weight), len(shape) == 2 and data.draw(st.booleans()))
    node = ir.node("Marker", [], {"index": 0}, domain=markers.DOMAIN, outputs=[ir.val("w", ir.DataType.FLOAT)])
    model = ir.Model(ir.Graph([], node.outputs, nodes=[node], opset_imports={"": 21}, name="one"), ir_version=10)
    qdq.expand(model, [constant])
    (got,) = session_of(ir.to_proto(model).SerializeToString()).run(None, {})
    wanted = encoding.dequantize(constant.codes)
    np.testing.assert_array_equal(got, wanted.T if constant.transposed else wanted)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.out = nn.Embedding(20, 16), nn.Linear(16, 8, bias=False)
        self.qkv = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))

    def forward(self, input, extras, double=False):
        tokens = self.table(input) + extras["shift"]
        query, key, values = (layer(tokens).unsqueeze(1) for layer in self.qkv)
        mixed = F.scaled_dot_product_attention(query, key, values, extras["mask"][:, None, None, :])[:, 0]
        return {"logits": self.out(mixed) * (1 + double), "input": input, "pair": (mixed.mean(1), None)}


def sentences(count, length):
    mask = torch.rand(count, length) < 0.7
    mask[0] = False  # a row that may attend to nothing
    extras = {"shift": torch.randn(count, length, 16), "mask": mask}
    return {"input": torch.randint(20, (count, length)), "extras": extras, "double": True}


def test_the_file_has_the_models_names_and_open_sizes(path):
    data, dynamic = [sentences(3, 5), sentences(3, 7)], {"out": "8a8w_dynamic"}
    module = quantized(Encoder().eval(), data, "8a8w", "onnxruntime", overrides=dynamic, effort="low").module
    program = opquant.export_onnx(module, sentences(1, 4), path, strict=True)
    session = session_of(path)
    shapes = {port.name: port.shape for port in session.get_inputs()}
    sizes = ["batch", "input_axis_1"]
    assert shapes == {"input": sizes, "extras_shift": [*sizes, 16], "extras_mask": sizes}
    assert [port.name for port in session.get_outputs()] == ["logits", "input_out", "pair_0"] == program.output_names
    other = sentences(4, 9)
    wanted, got = module(**other), program.run(**other)
    assert sqnr(wanted["logits"], got["logits"]) > 45
    assert not got["logits"][0].any() and got["pair"][1] is None and got["input"].equal(other["input"])
    assert program.fallbacks == [] and len(program.open_sizes) == 6
    assert [counts(path)[op] for op in ("Gemm", "MatMulInteger", "QuantizeLinear")] == [3, 1, 2]
    graph = onnx.load(path).graph
    assert [each.data_type for each in graph.initializer if each.dims == [20, 16]] == [onnx.TensorProto.INT8]
    with pytest.raises(opquant.QuantizationError, match="written for True as an argument"):
        program.run(**other | {"double": False})
    with pytest.raises(opquant.QuantizationError, match="cannot run the file on these inputs"):
        program.run(**other | {"input": other["input"].int()})


def test_external_data_and_fixed_shapes(path):
    data = batches((4, 64))
    module = quantized(seq(nn.Linear(64, 64)), data, "8a8w", "xnnpack", effort="low").module
    before, level = copy.deepcopy(module).code, logging.root.manager.disable
    opquant.export_onnx(module, data[0], path, external_data=True, fixed_shapes=True)
    assert (module.code, logging.root.manager.disable) == (before, level)
    assert sorted(each.name for each in path.parent.iterdir()) == ["model.onnx", "model.onnx.data"]
    assert path.stat().st_size < 64 * 64 <= path.with_name("model.onnx.data").stat().st_size
    assert __file__.encode() not in path.read_bytes() and b"site-packages" not in path.read_bytes()
    session = session_of(path, onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL)
    assert session.get_inputs()[0].shape == [4, 64]
    assert sqnr(module(*data[1]), torch.from_numpy(session.run(None, {"input": data[1][0].numpy()})[0])) > 45


def convnet():
    def body(s, x):
        x = F.max_pool2d(s.stem(x).relu(), 2)
        gate = s.gate(x.mean((2, 3), keepdim=True)).sigmoid()
        y = F.relu6(F.hardswish(s.depthwise(F.pad(x, (0, 1, 0, 1)))) + x * gate)
        both = torch.cat([F.leaky_relu(y, 0.1), F.interpolate(F.avg_pool2d(x, 2), scale_factor=2)], 1)
        return s.head(s.mix(both).transpose(1, 2).flatten(1))

    convs = {"stem": nn.Conv2d(3, 16, 3, padding=1), "gate": nn.Conv2d(16, 16, 1), "mix": nn.Conv2d(32, 4, 1)}
    return Net(body, **convs, depthwise=nn.Conv2d(16, 16, 2, groups=16), head=nn.Linear(64, 10))


def test_every_op_of_the_target_runs_on_an_integer_kernel():
    data = batches((1, 3, 8, 8))
    result = quantized(convnet(), data, "8a8w", "onnxruntime", effort="low")
    assert opquant.validate(result.module, "onnxruntime") == []
    planned = {op.rule for op in result.report.ops if op.formats}
    assert planned == {row.op for row in get_target("onnxruntime").table} - {"Gather"}
    program = opquant.lower(result.module, data[0], target="onnxruntime", strict=True)
    assert program.fallbacks == []
    assert decibels(result.module, program.run, data[1]) > 35


def test_two_products_fit_16_bits():
    """x86 without VNNI adds each two in an int16."""
    model = seq(nn.Conv2d(4, 4, 1), nn.Flatten(), nn.Linear(4, 4))
    module = quantized(model, batches((2, 4, 1, 1)), "8a8w", "onnxruntime").module
    codes = [each.int().abs().max() for each in module.buffers() if each.dtype == torch.int8]
    assert len(codes) == 2 and all(code > 48 and 2 * 255 * code < 2**15 for code in codes)


def test_the_residual_stream_of_a_transformer_stays_in_float():
    model = Net(
        lambda s, ids: (x := s.table(ids) + s.table(ids)) + s.fc(x), table=nn.Embedding(9, 8), fc=nn.Linear(8, 8)
    )
    report = opquant.check(model, (torch.randint(9, (2, 3, 4)),), target="onnxruntime")
    assert [op.formats for op in report.ops if "add" in op.node] == [{}, {}]


def test_an_htp_result_is_one_context_under_the_qnn_provider(path):
    def body(s, x):
        rows = s.norm(s.fc(s.conv(x).relu().flatten(2)))
        weights = F.scaled_dot_product_attention(rows, rows, rows)
        return weights, s.causal(F.pad(x[:, :, 0], (2, 0))), x[:, :, 1] * 2

    parts = {"conv": nn.Conv2d(4, 6, 2, padding="same"), "fc": nn.Linear(16, 8), "causal": nn.Conv1d(4, 4, 3)}
    model, data = randomized(Net(body, **parts, norm=nn.LayerNorm(8))), batches((2, 4, 4, 4))
    module = quantized(model, data, "16a8w", effort="low").module
    program = opquant.export_onnx(module, data[0], path, target=TARGET, strict=True)
    assert (program.delegates, program.fallbacks, program.diagnostics) == (1, [], [])
    assert decibels(module, program.run, data[1]) > 45
    assert not {"Pad", "Relu"} & set(counts(path))


def test_float_ops_that_the_exporter_lacks_or_gets_wrong(path):
    def body(x):
        heads = F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], is_causal=True, enable_gqa=True)
        pools = F.adaptive_max_pool2d(x, 1), F.avg_pool2d(x, 2, divisor_override=3)
        return heads, *pools, x.clamp(-1, 0.5), x.median(1)[0], torch.cdist(x, x * 2)

    model, example = fn(body), (torch.randn(2, 4, 4, 6),)
    assert decibels(model, opquant.export_onnx(model, example, path).run, example) > 100


def test_a_departure_is_found_and_strict_writes_nothing(path, monkeypatch):
    data = batches((2, 8))
    model = seq(nn.Linear(8, 8))
    module = stock(model, data, opquant.OpQuantizer("xnnpack", "8a8w"))
    monkeypatch.setattr(qdq, "_spread", lambda encoding, codes: [encoding.scale * 2, encoding.zero_points])
    with pytest.raises(opquant.QuantizationError, match="departs from the graph"):
        opquant.export_onnx(module, data[0], path, strict=True)
    assert not path.exists()


@torch.library.custom_op("opquant_tests::halved", mutates_args=())
def halved(x: torch.Tensor) -> torch.Tensor:
    return x / 2


halved.register_fake(torch.empty_like)


def test_what_onnx_cannot_say_is_refused_by_name(path):
    example = (torch.randn(2, 8),)
    with pytest.raises(
        opquant.QuantizationError, match=r"no form for opquant_tests\.halved\.default in the module '1'"
    ):
        opquant.export_onnx(seq(nn.Linear(8, 8), fn(halved)), example, path)
    counter = Net(lambda s, x: x + s.total.add_(x), total=torch.zeros(2, 8))
    with pytest.raises(opquant.QuantizationError, match="writes its buffer 'total'"):
        opquant.export_onnx(counter, example, path)
    assert not path.exists()


def test_mistakes_are_named(path, monkeypatch):
    data = batches((2, 8))
    module = stock(seq(nn.Linear(8, 8)), data)
    for example, where, settings, message in (
        ((torch.randn(2, 9),), path, {}, r"takes 'input' as torch.float32 of the shape \[2, 8\]"),
        ({"x": data[0][0]}, path, {}, r"takes the arguments \(input\)"),
        (data[0], path, {"dynamic_shapes": ({1: torch.export.Dim("width")},)}, "with these dynamic_shapes"),
        (data[0], path, {"dynamic_shapes": ({},), "target": TARGET}, "no size is open"),
        (data[0], path.parent, {}, "needs the name of a file"),
        (data[0], path, {"target": "xnnpack"}, "quantized for another backend"),
    ):
        with pytest.raises(opquant.QuantizationError, match=message):
            opquant.export_onnx(module, example, where, **settings)
    with pytest.raises(opquant.QuantizationError, match="no option 'fixed_shape'"):
        opquant.lower(module, data[0], target="onnxruntime", fixed_shape=True)
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "onnxscript" else find(name))
    with pytest.raises(opquant.QuantizationError, match=r"onnxscript. Install the extra opquant\[onnx\]"):
        opquant.export_onnx(module, data[0], path)


def test_a_file_for_the_xnnpack_provider_has_int8_convs(path):
    """The provider is only in onnxruntime's mobile builds, so this checks the conditions of its source."""
    gate = Net(lambda s, x: x * F.hardsigmoid(s.conv(x.mean((2, 3), True))), conv=nn.Conv2d(8, 8, 1))
    convs = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, groups=8), nn.Conv2d(8, 4, 1, bias=False)
    model = seq(convs[0], nn.Hardswish(), nn.MaxPool2d(2), convs[1], nn.ReLU6(), gate, convs[2], nn.Flatten())
    result = quantized(model, data := batches((2, 3, 96, 96)), target="onnxruntime:xnnpack", effort="low")
    program = opquant.export_onnx(result, None, path)
    assert (program.fallbacks, program.diagnostics, stored_types(path)) == ([], [], {"INT8", "INT32"})
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    made_by = {name: node for node in graph.node for name in node.output}
    sizes = {value.name: value.type.tensor_type.shape.dim for value in graph.value_info}
    for conv in (node for node in graph.node if node.op_type == "Conv"):
        assert {made_by[name].op_type for name in conv.input if name} == {"DequantizeLinear"}
        assert [node.op_type for node in graph.node if conv.output[0] in node.input] == ["QuantizeLinear"]
        assert all(size.dim_value for size in sizes[conv.input[0]][1:])
    assert counts(path)["Conv"] == 4 and decibels(model, program.run, data[0]) > 25
    (on_x86,) = session_of(path).run(None, {"input": data[0][0].numpy()})
    assert sqnr(result.module(*data[0]), torch.from_numpy(on_x86)) > 35
