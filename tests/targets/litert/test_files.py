"""The .tflite file as an app sees it, read with LiteRT's own schema and interpreter."""

import collections
import re
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import torch
import torch.nn.functional as F
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from torch import nn

import opquant
from opquant.analysis.metrics import sqnr
from opquant.api.program_files import open_program
from tests.helpers import Net, batches, fn, quantized, randomized, seq, simulation_for

OPS = {number: name for name, number in vars(schema.BuiltinOperator).items() if name.isupper()}
SAMPLE = Path(__file__).with_name("file_1.tflite")


def lowered(model, data, scheme="8a8w", **options):
    return quantized(model, data, scheme, "litert", effort="low").lower(data[0], **options)


def parsed(program):
    return schema.ModelT.InitFromPackedBuf(program.buffer)


def ops_of(program):
    model = parsed(program)
    return [OPS[model.operatorCodes[op.opcodeIndex].builtinCode] for op in model.subgraphs[0].operators]


def types_of(program):
    return {tensor.type for subgraph in parsed(program).subgraphs for tensor in subgraph.tensors}


def departures(program):
    return [finding for finding in program.diagnostics if finding.kind == "departure"]


class Mobile(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = seq(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.depthwise = seq(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.Hardswish())
        self.excite = seq(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.Hardsigmoid())
        self.head = seq(nn.Conv2d(16, 8, 1), nn.ReLU6(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))

    def forward(self, image):
        x = self.stem(image)
        y = self.depthwise(x)
        return {"scores": self.head(torch.cat([x, x + y * self.excite(y)], 1)).softmax(-1), "features": y}


@pytest.fixture(scope="module")
def mobile():
    torch.manual_seed(0)
    model, data = randomized(Mobile()), batches((1, 3, 16, 16))
    return model, data, quantized(model, data, "8a8w", "litert", effort="low")


def test_the_file_has_the_model_s_names_layout_and_types_and_no_transpose_between_convs(mobile):
    model, data, result = mobile
    program = result.lower(data[0])
    outputs = Interpreter(model_content=program.buffer).get_signature_runner("serving_default")(
        image=data[1][0].numpy()
    )
    for name, wanted in model(*data[1]).items():
        assert outputs[name].dtype == numpy.float32 and sqnr(wanted, torch.from_numpy(outputs[name])) > 25
    ops = ops_of(program)
    convs = [place for place, op in enumerate(ops) if op.endswith("CONV_2D")]
    assert ops.count("TRANSPOSE") == 2 and "TRANSPOSE" not in ops[convs[0] : convs[-1]]
    assert not {"RELU", "RELU6", "MAXIMUM", "PADV2"} & {*ops} and not program.fallbacks and not departures(program)


def test_on_request_the_file_is_integer_throughout_and_channels_last(mobile, tmp_path):
    model, data, result = mobile
    program = result.lower(data[0], integer_io=True, channels_last=True)
    assert types_of(program) == {schema.TensorType.INT8, schema.TensorType.INT32} and "TRANSPOSE" not in ops_of(program)
    runner = Interpreter(model_content=program.buffer).get_signature_runner()
    (scale, zero), (encoding,) = runner.get_input_details()["image"]["quantization"], program.input_encodings
    codes = (data[1][0] / scale + zero).round().clamp(-128, 127).to(torch.int8)
    assert torch.equal(codes, encoding.quantize(data[1][0]))
    features = torch.from_numpy(runner(image=codes.permute(0, 2, 3, 1).numpy())["features"]).permute(0, 3, 1, 2)
    assert torch.equal(features, program.run(codes)["features"])
    program.save(tmp_path / "model.tflite")
    assert sqnr(model(*data[1])["features"], open_program(tmp_path / "model.tflite").run(*data[1])[1]) > 25
    assert opquant.evaluate(model, tmp_path / "model.tflite", data).verdict.standing not in ("poor", "wrong")
    assert ops_of(result.lower(data[0], channels_last=["image"])).count("TRANSPOSE") == 1


@pytest.mark.long
def test_vela_leaves_no_op_of_that_file_on_the_cpu(mobile, tmp_path):
    mobile[2].lower(mobile[1][0], integer_io=True).save(tmp_path / "model.tflite")
    options = ["--accelerator-config", "ethos-u55-128", "--output-dir", tmp_path, tmp_path / "model.tflite"]
    said = subprocess.run([sys.executable, "-m", "ethosu.vela", *options], capture_output=True, text=True).stdout
    assert re.search(r"CPU operators = 0\b", said), said


def test_constants_are_aligned_for_reading_in_place(mobile):
    content = numpy.frombuffer(mobile[2].lower(mobile[1][0]).buffer, numpy.uint8)
    model = schema.Model.GetRootAs(content)
    starts = [model.Buffers(index).DataAsNumpy().ctypes.data for index in range(1, model.BuffersLength())]
    assert len(starts) > 10 and not any((start - content.ctypes.data) % 16 for start in starts)


def test_the_profile_names_each_operator_and_its_module(mobile):
    profile = mobile[2].lower(mobile[1][0]).profile()
    assert ("DEPTHWISE_CONV_2D", "depthwise.0") in [(op.name, op.module) for op in profile.ops]
    assert profile.milliseconds > 0 and all(op.milliseconds > 0 for op in profile.ops)


def test_pixels_and_masks_need_no_float():
    model = Net(lambda s, x, keep: s.conv(x.permute(0, 3, 1, 2) / 255) * keep.float(), conv=nn.Conv2d(3, 4, 3))
    data = [(torch.randint(256, (1, 6, 6, 3)).byte(), torch.randint(2, (1, 1, 4, 4))) for _ in range(4)]
    program = lowered(model, data, integer_io=True)
    assert schema.TensorType.FLOAT32 not in types_of(program) and not departures(program)


def tied(width):
    table, head = nn.Embedding(500, width), nn.Linear(width, 500, bias=False)
    head.weight = table.weight
    return seq(table, nn.Linear(width, width), head), [(torch.randint(500, (1, 6)),) for _ in range(4)]


@pytest.mark.parametrize(
    ("scheme", "bits"),
    [("8a8w", 8), ("16a8w", 8), ("8a8w_dynamic", 8), ("8a4w_dynamic", 4), ("8a4w_dynamic_channel", 4)],
)
def test_a_tied_table_is_stored_once_at_its_width(scheme, bits):
    program = lowered(*tied(64), scheme, integer_io=True)
    sizes = collections.Counter(len(buffer.data) for buffer in parsed(program).buffers[1:])
    assert sizes[max(sizes)] == 1 and max(sizes) == 500 * 64 * bits // 8 and not departures(program)
    assert (schema.TensorType.FLOAT32 in types_of(program)) == ("dynamic" in scheme) and not program.fallbacks


@pytest.mark.parametrize("size", [1e-5, 1e7])
def test_groups_whose_scales_float16_cannot_hold_stay_right(size):
    layer, data = nn.Linear(32, 8), batches((3, 32))
    layer.weight.data *= size
    layer.bias.data *= size
    result = quantized(seq(layer), data, "8a4w_dynamic", "litert", effort="low")
    assert sqnr(result.module(*data[0]), result.lower(data[0]).run(*data[0])) > 40


def test_an_op_without_an_integer_kernel_is_forecast_and_runs_in_float():
    model, data = seq(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 4)), batches((2, 8))
    forecast, program = opquant.check(model, data[0], target="litert", scheme="8a8w"), lowered(model, data)
    assert [op.module for op in forecast.fallbacks] == [op.module for op in program.fallbacks] == ["1"]
    assert sqnr(model(*data[0]), program.run(*data[0])) > 25
    for scheme in ("8a8w_dynamic", "auto"):  # under which floats are what the user expects
        assert not opquant.check(model, data[0], target="litert", scheme=scheme).fallbacks
        assert not lowered(model, data, scheme).fallbacks


def test_auto_is_static_for_convs_and_dynamic_for_linear_layers(mobile):
    def inputs(model, example):
        layers = (op for op in opquant.check(model, example, target="litert").ops if "weight" in op.formats)
        return {op.formats["input"] for op in layers}

    assert inputs(mobile[0], mobile[1][0]) == {"int8"}
    assert inputs(seq(nn.Linear(8, 8), nn.Linear(8, 8)), (torch.randn(2, 8),)) == {"dynamic int8 per token"}


@pytest.mark.parametrize(
    ("function", "name"), [(torch.lgamma, "aten.lgamma"), (lambda x: torch.fft.rfft(x).abs(), "aten.fft_rfft")]
)
def test_an_op_that_litert_lacks_is_refused_by_name_before_calibration(function, name, monkeypatch):
    monkeypatch.setattr("opquant.engine.executor.Executor.__init__", None)
    model = seq(nn.Linear(8, 8), fn(function))
    for call in (opquant.quantize, lambda model, data, target: opquant.lower(model, data[0], target=target)):
        with pytest.raises(opquant.QuantizationError, match=rf"litert cannot run {name}.* in module '1'"):
            call(model, batches((2, 8)), target="litert")


@pytest.mark.parametrize("kernels", ["xnnpack", "reference"])
def test_a_fully_masked_row_of_attention_gives_zeros_as_in_torch(kernels):
    model, mask = fn(lambda x, mask: F.scaled_dot_product_attention(x, x, x, mask)), torch.zeros(4, 4)
    mask[1], mask[2, :2] = -torch.inf, -torch.inf
    inputs = (torch.randn(1, 2, 4, 8), mask)
    got = opquant.lower(model, inputs, target="litert", kernels=kernels).run(*inputs)
    assert torch.allclose(got, model(*inputs), atol=1e-5)


def test_a_flat_softmax_does_not_abort_the_reference_kernels():
    data = [(torch.randn(2, 1000) / 9,)]
    assert lowered(fn(lambda x: (x[:, :8] * 1e-7).softmax(-1)), data, kernels="reference").report.program.verified
    program = lowered(seq(nn.Softmax(-1)), data, kernels="reference")
    assert not program.report.program.verified and "may abort" in str(program.diagnostics)


def test_a_dynamic_layer_between_static_ones_stays_dynamic():
    model, data = seq(*(nn.Linear(32, 32) for _ in range(3))), batches((2, 32))
    program = quantized(model, data, "8a8w", "litert", effort="low", overrides={"1": "8a4w_dynamic"}).lower(data[0])
    assert ops_of(program)[2:5] == ["DEQUANTIZE", "FULLY_CONNECTED", "QUANTIZE"] and not program.fallbacks


def test_a_recurrent_layer_over_an_open_length_runs_in_float():
    model, data = seq(nn.LSTM(8, 4)), batches((5, 1, 8))
    program = lowered(model, data)
    assert [op.op for op in program.fallbacks] == ["aten.lstm.input"]
    assert sqnr(model(*data[0])[0], program.run(*data[0])[0]) > 80


def test_an_empty_input_is_refused_before_calibration():
    with pytest.raises(opquant.QuantizationError, match=r"shape \[2, 0\], which a .tflite file cannot have"):
        opquant.check(
            fn(lambda x, past: torch.cat([past, x], 1)), (torch.randn(2, 3), torch.randn(2, 0)), target="litert"
        )


def test_state_carries_over_as_codes():
    def streaming(s, x):
        window = torch.cat([s.past, x], -1)
        s.past.copy_(window[..., -2:])
        return s.conv(window)

    model, data = Net(streaming, past=torch.zeros(1, 2, 2), conv=nn.Conv1d(2, 3, 3)), batches((1, 2, 4), count=6)
    program = lowered(model, data, integer_io=True)
    assert schema.TensorType.FLOAT32 not in types_of(program)
    model.past.zero_()
    for (x,) in data[:3]:
        got = program.run(program.input_encodings[0].quantize(x))
        assert sqnr(model(x), program.output_encodings[0].dequantize(got)) > 25


def test_methods_are_signatures_that_share_weights_and_state():
    def write(s, x):
        s.kept.copy_(s.layer(x).sum(0))
        return x * 2

    shared = {"layer": nn.Linear(64, 64), "kept": torch.zeros(64)}
    writer, reader = Net(write, **shared), Net(lambda s, x: s.layer(x) + s.kept, **shared)
    x, y = torch.randn(3, 64), torch.randn(1, 64)
    program = opquant.lower({"write": (writer, (x,)), "read": (reader, (y,))}, target="litert")
    content = program.methods["read"].buffer
    assert [*Interpreter(model_content=content).get_signature_list()] == ["write", "read"] and len(
        content
    ) < 64 * 64 * 6
    program.methods["write"].run(x), writer(x)
    assert torch.allclose(program.methods["read"].run(y), reader(y), atol=1e-4) and not departures(program)


def test_a_graph_for_another_backend_lowers_with_its_fused_relu(mobile):
    model, data = seq(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 1)), mobile[1]
    converted = quantized(model, data, "8a8w", "xnnpack", effort="low").module
    program = opquant.lower(converted, data[0], target="litert", integer_io=True)
    assert schema.TensorType.FLOAT32 not in types_of(program) and not departures(program)


@pytest.mark.parametrize("scheme", ["8a8w", "8a4w_dynamic"])
def test_a_trained_model_lowers(scheme):
    model = seq(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.1), nn.Flatten(), nn.Linear(32, 4))
    data = batches((4, 3, 4, 4))
    prepared = opquant.prepare(model.train(), data[0], target="litert", scheme=scheme, qat=True)
    optimizer = torch.optim.SGD(prepared.parameters(), 0.01)
    for batch in data:
        prepared(*batch).square().mean().backward()
        optimizer.step(), optimizer.zero_grad()
    result = opquant.convert(prepared, data)
    program = result.lower(data[0])
    assert sqnr(result.module(*data[1]), program.run(*data[1])) > 30 and not program.fallbacks


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"channel_last": True}, "Did you mean 'channels_last'"),
        ({"channels_last": ["images"]}, "Did you mean 'image'"),
        ({"channels_last": "image"}, "a list of the ports' names"),
        ({"kernels": "gpu"}, "no kernels 'gpu'"),
        ({"constant_methods": {"size": 3}}, "no constant methods"),
        ({"dynamic_shapes": ({0: torch.export.Dim.AUTO},)}, "fixed sizes"),
    ],
)
def test_a_bad_option_is_refused(mobile, options, message):
    with pytest.raises(opquant.QuantizationError, match=message):
        opquant.lower(mobile[2].module, mobile[1][0], target="litert", **options)


def test_an_input_of_another_shape_is_refused(mobile):
    with pytest.raises(opquant.QuantizationError, match=r"'image' as float32 of the shape \[1, 3, 16, 16\]"):
        mobile[2].lower(mobile[1][0]).run(torch.randn(1, 3, 20, 20))


def test_the_missing_extra_is_named(mobile, monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert", None)
    with pytest.raises(opquant.QuantizationError, match=r"opquant\[litert\]"):
        mobile[2].lower(mobile[1][0])


def test_a_file_of_format_1_opens_and_a_damaged_or_newer_one_is_refused(tmp_path):
    x = torch.linspace(-1, 1, 24).reshape(1, 2, 3, 4)
    doubled, fixed = open_program(SAMPLE).run(x, 2)
    assert torch.allclose(doubled, x * 2, atol=0.02) and fixed is None
    content, path = SAMPLE.read_bytes(), tmp_path / "model.tflite"
    for changed, message in (
        (content[:200], "not a whole"),
        (content.replace(b'"version": 1', b'"version": 9'), "newer"),
    ):
        path.write_bytes(changed)
        with pytest.raises(opquant.QuantizationError, match=message):
            open_program(path)


@pytest.mark.parametrize("scheme", ["8a8w", "16a8w"])
def test_a_guarded_divisor_of_zero_gives_no_nan_in_tuning_or_in_the_file(scheme):
    def normalized(s, x):
        weights = s.layer(x).relu()
        return s.head(weights / (weights.sum(-1, keepdim=True) + 1e-6))

    model, data = Net(normalized, layer=nn.Linear(8, 2), head=nn.Linear(2, 8)), batches((64, 8))
    assert (model.layer(*data[0]) < 0).all(-1).any()
    assert 0 < simulation_for(model, data, scheme, "litert").loss() < torch.inf
    result = quantized(model, data, scheme, "litert", effort="low")
    for kernels in ("xnnpack", "reference"):
        assert sqnr(model(*data[0]), result.lower(data[0], kernels=kernels).run(*data[0])) > 20
