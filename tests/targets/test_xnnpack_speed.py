"""What makes an XNNPACK file fast, held by what its program contains and computes. Times are in the benchmarks."""

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.export import Dim
from torch.nn import functional

import opquant
from opquant.rewrites.engine import walk
from opquant.targets.xnnpack import attention, faster
from tests.helpers import Net, aten, batches, decibels, export, fn, quantized, randomized, seq

sdpa = functional.scaled_dot_product_attention
TEXT = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def low(model, data, **options):
    return opquant.quantize(model, data, target="xnnpack", effort="low", progress=False, **options)


def lowered(module, example, **options):
    return opquant.lower(module, example, target="xnnpack", strict=True, **options)


def activations(report):
    return {op.module: op.formats.get("input", "float") for op in report.ops if op.op.startswith(("conv", "linear"))}


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    batch=st.sampled_from([(), (1,), (2,), (2, 3)]),
    heads=st.sampled_from([(1, 1), (2, 2), (4, 2), (3, 1)]),
    sizes=st.tuples(*[st.integers(1, 5)] * 4),
    kind=st.sampled_from(["none", "causal", "flags", "floats"]),
    broadcast=st.lists(st.booleans(), min_size=5, max_size=5),
    rank=st.integers(2, 5),
    scale=st.sampled_from([None, 0.3]),
)
def test_written_out_attention_is_torchs(batch, heads, sizes, kind, broadcast, rank, scale):
    rows, columns, width, out = sizes
    query, key = torch.randn(*batch, heads[0], rows, width), torch.randn(*batch, heads[1], columns, width)
    values = torch.randn(*batch, heads[1], columns, out)
    shape = [1 if one else size for size, one in zip((*batch, heads[0], rows, columns), broadcast, strict=False)]
    flags = torch.rand(shape[-rank:]) < 0.4
    mask = {"flags": flags, "floats": torch.randn(flags.shape).masked_fill(~flags, -torch.inf)}.get(kind)
    parts = (None, None) if mask is None else attention.mask_parts(mask)
    expected = sdpa(query, key, values, mask, is_causal=kind == "causal", scale=scale, enable_gqa=True)
    torch.testing.assert_close(attention.attend(query, key, values, *parts, kind == "causal", scale), expected)


def test_attention_stays_in_the_delegate_and_a_fully_masked_row_gives_zeros():
    def body(self, q, k, flags, bias):
        shared = {"enable_gqa": True}
        masked = [sdpa(q, k, k, mask, **shared) for mask in (flags, bias, self.band)]
        return *masked, sdpa(q, k, k, is_causal=True, **shared), sdpa(q, k[:, :1], k[:, :1])

    flags, band = torch.rand(2, 1, 6, 6) < 0.6, torch.ones(6, 6, dtype=torch.bool).tril(-1)
    flags[:, :, 2] = False
    bias = torch.randn(2, 4, 6, 6).masked_fill(~flags, -torch.inf)
    bias[:, :, 3] = torch.finfo().min
    model, example = Net(body, band=band), (torch.randn(2, 4, 6, 8), torch.randn(2, 2, 6, 8), flags, bias)
    program = lowered(model, example)
    outputs = program.run(*example)
    torch.testing.assert_close(outputs, model(*example), atol=1e-5, rtol=1e-5)
    assert not outputs[0][:, :, 2].any() and not outputs[1][:, :, 2].any() and not outputs[2][:, :, 0].any()
    # Only the two masks that are inputs leave anything outside, and that once for all their readers.
    assert len(program.fallbacks) == 6
    assert sum(op.portable for op in opquant.check(model, example, target="xnnpack").ops) == 6


@pytest.mark.long
def test_written_out_attention_and_norms_keep_dynamic_sizes():
    class Model(nn.LayerNorm):
        def forward(self, x, mask):
            heads = super().forward(x).unflatten(-1, (2, 4)).transpose(1, 2)
            return sdpa(heads, heads, heads, mask[:, None, None]) + sdpa(heads, heads, heads, is_causal=True)

    model = Model(8)
    sizes = {0: Dim("batch", max=4), 1: Dim("length", max=9)}
    examples = [(torch.randn(*shape, 8), torch.rand(shape) < 0.8) for shape in ((2, 5), (1, 9), (4, 2))]
    program = lowered(randomized(model), examples[0], dynamic_shapes=(sizes, sizes))
    assert all(decibels(model, program.run, example) > 100 for example in examples)


@pytest.mark.long
def test_a_norm_on_an_image_of_dynamic_size_stays_in_the_delegate():
    class Model(nn.Sequential):
        def forward(self, x):
            conv, over_channels, over_width = self
            return over_channels(conv(x).permute(0, 2, 3, 1)), over_width(conv(x))

    model = randomized(Model(nn.Conv2d(3, 8, 1), nn.LayerNorm(8), nn.RMSNorm(6)))
    sizes = {0: Dim("batch", max=4), 2: Dim("height", max=9)}
    program = lowered(model, torch.randn(2, 3, 5, 6), dynamic_shapes=(sizes,))
    assert program.fallbacks == [] and decibels(model, program.run, (torch.randn(3, 3, 7, 6),)) > 100


def test_float_ops_are_spelled_for_the_delegate():
    def body(self, x):
        image = self.conv(x)
        gated = self.groups(image) * functional.hardsigmoid(image.mean((2, 3), keepdim=True)) * self.gain
        rows = self.norm(gated.permute(0, 2, 3, 1)).flatten(1, 2)
        scores = (rows @ rows.mT / 2).masked_fill(self.hidden, -torch.inf).softmax(-1)
        return (
            (1 - rows**3 + 1) * rows.mean(-1, keepdim=True),
            scores.unsqueeze(1),
            image.mean((2, 3)),
            torch.linalg.vector_norm(rows, dim=-1),
        )

    parts = {
        "conv": nn.Conv2d(3, 8, 3),
        "groups": nn.GroupNorm(2, 8),
        "norm": nn.LayerNorm(8),
        "gain": torch.randn(8, 1, 1),
    }
    model, (example,) = randomized(Net(body, hidden=torch.arange(16) > 11, **parts)), batches((2, 3, 6, 6), count=1)
    program = lowered(model, example)
    assert [fallback.op for fallback in program.fallbacks] == ["aten.where.self"] * 2
    assert decibels(model, program.run, example) > 100


def test_splits_and_gates_stay_in_the_delegate():
    def body(self, x):
        value, gate = self.up(x).chunk(2, -1)
        first, second = (value * functional.silu(gate)).unflatten(-1, (2, 8)).unbind(-2)
        return self.down(torch.stack([first, second], 1)[:, 1].roll(2, 1))

    model, data = Net(body, up=nn.Linear(8, 32), down=nn.Linear(8, 4)), batches((2, 5, 8))
    program = lowered(low(model, data).module, data[0])
    assert (program.delegates, program.fallbacks) == (1, []) and decibels(model, program.run, data[0]) > 30


@pytest.mark.parametrize("scheme", ["auto", "8a8w"])
def test_the_last_layers_compute_only_the_token_that_is_read(scheme):
    def body(self, x):
        x = x + sdpa(x[:, None], x[:, None], x[:, None])[:, 0]
        return self.head(self.norm(x + self.down(functional.gelu(self.up(x))) + self.offsets)[:, 2])

    parts = {"up": nn.Linear(8, 32), "down": nn.Linear(32, 8), "norm": nn.LayerNorm(8), "head": nn.Linear(8, 4)}
    model, data = Net(body, offsets=torch.randn(5, 8), **parts), batches((2, 5, 8))
    converted = low(model, data, scheme=scheme).module
    graph = opquant.for_lowering(converted, data[0], target="xnnpack")[0].graph
    widest = next(n.meta["val"] for n in graph.find_nodes(op="call_function", target=aten.gelu.default))
    assert widest.shape[1] == (1 if scheme == "auto" else 5)
    assert decibels(converted, lowered(converted, data[0]).run, data[0]) > 35


def test_slices_in_a_row_each_keep_their_rows():
    def body(self, x):
        return self.b(self.norm(self.a(x))[:, 1:])[:, :2].mean(1), self.d(self.c(x)[:, :-1])[:, -1]

    layers = {name: nn.Linear(8, 8) for name in "abcd"}
    model, data = Net(body, norm=nn.LayerNorm(8), **layers), batches((2, 6, 8))
    assert decibels(model, lowered(low(model, data).module, data[0]).run, data[0]) > 30


def test_a_large_constant_mask_stays_flags_in_the_file():
    model = Net(lambda self, x: sdpa(x, x, x, self.band), band=torch.ones(256, 256, dtype=torch.bool).tril())
    program = lowered(model, example := torch.randn(1, 256, 4))
    assert len(program.buffer) < 1.2 * model.band.numel()
    assert sum(op.portable for op in opquant.check(model, example, target="xnnpack").ops) == len(program.fallbacks)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(kernel=st.integers(2, 8), stride=st.integers(2, 4), padding=st.integers(0, 4), channels=st.integers(1, 3))
def test_moving_the_stride_into_the_channels_keeps_the_conv(kernel, stride, padding, channels):
    model, x = seq(nn.Conv2d(channels, 2, kernel, stride, padding)), torch.randn(2, channels, 24, 12)
    graph, auto = export(model, (x,)), opquant.targets.get_target("xnnpack").scheme("auto")
    walk(graph, lambda node: [faster._space_to_depth.match(node, auto)] if node.target is aten.conv2d.default else [])
    torch.testing.assert_close(graph(x), model(x))


def _mobile():
    return seq(
        *(nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU6(), nn.Conv2d(8, 8, 3, groups=8), nn.ReLU(), nn.Conv2d(8, 64, 1)),
        *(nn.SiLU(), nn.Conv2d(64, 64, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 4)),
    )


def test_without_a_scheme_chains_of_convs_are_static_and_the_rest_dynamic(tmp_path):
    model, data = _mobile(), batches((2, 3, 16, 16))
    result = low(model, data)
    assert activations(result.report) == {
        "0": "float",
        **dict.fromkeys(("2", "4", "6"), "int8"),
        "10": "dynamic int8 per token",
    }
    assert "Activations: static in 2, 4, 6; dynamic in 10; float in 0" in str(result.report)
    assert all(op.reason for op in result.report.ops if op.op.startswith(("conv", "linear")))
    assert {finding.kind for finding in result.diagnostics} == {"note"}
    result.save(tmp_path / "result")
    again = opquant.quantize(model, data, recipe=opquant.load(tmp_path / "result").recipe, progress=False)
    assert again.recipe.scheme == "auto" and again.module(*data[0]).equal(result.module(*data[0]))
    program = lowered(result.module, data[0])
    assert (program.delegates, program.fallbacks) == (1, []) and decibels(model, program.run, data[0]) > 30


@pytest.mark.parametrize("function", [nn.Hardswish, nn.SiLU])
@pytest.mark.parametrize(("width", "feeder"), [(16, "float"), (32, "dynamic int8 per tensor")])
def test_a_depthwise_conv_between_gates_leaves_the_integers(function, width, feeder):
    block = (nn.Conv2d(width, 16, 1), function(), nn.Conv2d(16, 16, 3, groups=16), function(), nn.Conv2d(16, 64, 1))
    report = opquant.check(seq(*block, nn.Conv2d(64, 64, 3)), torch.randn(2, width, 8, 8), target="xnnpack")
    assert activations(report) == {"0": feeder, "2": "float", "4": "int8", "5": "int8"}


def test_a_scheme_or_an_override_prevails_over_the_choice():
    model, example = _mobile(), batches((2, 3, 16, 16))[0]
    assert set(activations(opquant.check(model, example, target="xnnpack", scheme="8a8w")).values()) == {"int8"}
    chosen = activations(opquant.check(model, example, target="xnnpack", overrides={"0": "8a8w", "6": "8a8w_dynamic"}))
    assert chosen["0"] == "int8" and chosen["6"].startswith("dynamic")
    assert opquant.check(model, example, target="htp:SM8650").scheme == "8a8w"


@pytest.mark.long
def test_training_keeps_a_results_choice_and_is_otherwise_static():
    def block(*settings):
        return nn.Conv2d(*settings), nn.BatchNorm2d(8), nn.ReLU()

    model = seq(*block(3, 8, 7, 2, 3), *block(8, 8, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4))
    data = batches((4, 3, 16, 16))
    planned = low(model, data)
    for start, expected in (planned, activations(planned.report)), (model.train(), dict.fromkeys("038", "int8")):
        prepared = opquant.prepare(start, data[0], target="xnnpack", qat=True)
        for batch in data:
            prepared(*batch).square().sum().backward()
        result = opquant.convert(prepared, data)
        assert activations(result.report) == expected
        assert lowered(result.module, data[0]).fallbacks == []


def test_given_encodings_keep_the_choice_or_make_their_ops_static():
    model = seq(nn.Conv2d(3, 8, 7, 2, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(288, 4))
    data = batches((2, 3, 16, 16))
    first = low(model, data)
    ranges = {name: encoding for name, encoding in first.encodings.items() if "." not in name and "value" not in name}
    assert activations(low(model, data, encodings=ranges).report) == activations(first.report)
    output = low(model, data, scheme="8a8w").encodings["linear"]
    assert low(model, data, encodings={"linear": output}).encodings["linear"] == output


def test_a_shared_first_conv_stays_one_weight():
    model = Net(lambda self, a, b: self.conv(a) - self.conv(b), conv=nn.Conv2d(3, 8, 7, 2, 3))
    report = low(model, batches((1, 3, 16, 16), (1, 3, 16, 16))).report
    assert [constant.shape for constant in report.constants if len(constant.shape) == 4] == [(8, 3, 7, 7)]


@pytest.mark.parametrize(("version", "scheme"), [(2, "8a8w"), (3, "auto")])
def test_a_recipe_that_names_no_scheme_keeps_its_formats_default(version, scheme):
    assert opquant.Recipe(format_version=version, target="xnnpack").scheme == scheme


@pytest.mark.parametrize(
    ("layers", "shape", "weight"),
    [
        ((nn.Conv2d(3, 8, 7, 2, 3), nn.ReLU(), nn.Conv2d(8, 8, 3)), (2, 3, 16, 16), (8, 12, 4, 4)),
        ((nn.Conv2d(3, 8, 8, 8), nn.Flatten(2), nn.LayerNorm(4)), (2, 3, 16, 16), (8, 192, 1, 1)),
        ((nn.Conv1d(8, 8, 3, 2, 1), nn.GELU(), nn.Conv1d(8, 8, 3)), (2, 8, 16), (8, 8, 1, 3)),
    ],
    ids=["stem", "patches", "sound"],
)
def test_first_convs_get_the_shape_that_the_integer_kernels_like(layers, shape, weight):
    model, data = seq(*layers), batches(shape)
    result = low(model, data)
    assert weight in [constant.shape for constant in result.report.constants]
    program = lowered(result.module, data[0])
    assert (program.delegates, program.fallbacks) == (1, []) and decibels(model, program.run, data[0]) > 28


@pytest.mark.parametrize("function", [nn.Hardswish, nn.SiLU])
def test_an_equalized_gate_runs_in_float(function):
    model = seq(nn.Conv2d(8, 16, 1), function(), nn.Conv2d(16, 16, 3, groups=16), nn.ReLU(), nn.Conv2d(16, 8, 1))
    with torch.no_grad():
        model[0].weight[0] *= 100
        model[2].weight[0] /= 100
    data = batches((4, 8, 8, 8), count=12)
    plain, result = low(model, data, scheme="8a8w"), quantized(model, data, "8a8w", "xnnpack")
    (gate,) = (op for op in result.report.ops if op.op == "conv2d.default" and op.module == "1")
    assert not gate.formats
    program = lowered(result.module, data[0])
    assert program.fallbacks == []
    assert decibels(model, program.run, data[0]) > decibels(model, plain.module, data[0]) + 6


def test_a_dynamic_conv_on_a_batch_of_whole_pixels_is_no_departure():
    pixels = torch.randint(200, (4, 3, 8, 8)).float()
    pixels[0, 0, 0, :2] = torch.tensor([0, 255])  # so the graph rounds nothing, and the runtime rounds three images
    result = low(seq(nn.Conv2d(3, 16, 4, 4)), [pixels])
    assert set(activations(result.report).values()) == {"dynamic int8 per tensor"}
    assert lowered(result.module, pixels).diagnostics == []


def test_an_accurate_model_gets_no_slower_ops():
    model = seq(nn.Conv2d(8, 16, 1), nn.Hardswish(), nn.Conv2d(16, 8, 1))
    with torch.no_grad():
        model[0].weight[0] *= 4
        model[2].weight[:, 0] /= 4
    steps = quantized(model, batches((4, 8, 8, 8), count=12), "auto", "xnnpack").report.steps
    details = {step.detail for step in steps if step.before > 20}
    assert "the static ranges lose little" in details and any("time that added gates take" in text for text in details)


@pytest.mark.long
def test_a_tensor_that_no_static_range_fits_loses_it():
    wide = [nn.Conv2d(32, 32, 1) for _ in range(3)]
    model = seq(nn.Conv2d(8, 8, 1), nn.Hardtanh(-1e4, 1e4), nn.Conv2d(8, 8, 1, groups=8), nn.Conv2d(8, 32, 1), *wide)
    with torch.no_grad():
        model[0].weight[0] *= 1000
        model[2].weight[0] /= 1000
    data = batches((4, 8, 8, 8), count=12)
    result, static = (
        opquant.quantize(model, data, target="xnnpack", progress=False, **settings)
        for settings in ({}, {"scheme": "8a8w", "spare_bits": 0})
    )
    chosen = activations(result.report)
    assert chosen["2"] == "float" and chosen["5"] == "int8" and set(activations(static.report).values()) == {"int8"}
    assert decibels(model, lowered(result.module, data[0]).run, data[0]) > decibels(model, static.module, data[0]) + 6
    again = opquant.quantize(model, data, recipe=result.recipe, progress=False)
    assert activations(again.report) == chosen


def _text(cls, config, **settings):
    model = Net(lambda self, ids, mask: self.model(ids, mask)[0], model=cls(config(**TEXT, **settings)))
    return model, [(torch.randint(50, (2, 8)), (torch.arange(8) < torch.tensor([[8], [5]])).long()) for _ in range(2)]


def _odd_ops(x):
    pooled = functional.avg_pool2d(x, 3, 1, 1) + functional.max_pool2d(x, 1, 2).repeat(1, 1, 2, 2)
    return (
        functional.interpolate(pooled, scale_factor=2).softmax(1).cumsum(-1),
        functional.softplus(x).amax(1),
        x.int() + 1,
    )


@pytest.mark.parametrize(
    "build",
    [
        lambda: _text(transformers.BertModel, transformers.BertConfig),
        pytest.param(lambda: _text(transformers.MPNetModel, transformers.MPNetConfig), marks=pytest.mark.long),
        pytest.param(
            lambda: _text(transformers.LlamaModel, transformers.LlamaConfig, use_cache=False), marks=pytest.mark.long
        ),
        lambda: (fn(_odd_ops), batches((2, 3, 6, 6))),
    ],
    ids=["bert", "mpnet", "llama", "odd_ops"],
)
def test_the_forecast_of_portable_ops_is_the_real_count(build):
    model, data = build()
    result = low(model, data)
    count = len(lowered(result.module, data[0]).fallbacks)
    for report in (result.report, opquant.check(model, data[0], target="xnnpack")):
        assert sum(op.portable for op in report.ops) == count and f"{count} on portable kernels" in str(report)
