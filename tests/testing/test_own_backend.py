"""A backend for a DSP, written against the public names alone."""

import copy
import dataclasses
import re
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

import opquant
from opquant.core.scales import bias_encoding, bias_floor, bias_limit
from opquant.rewrites import PLAIN_LAYERS
from opquant.rules import OpQuantRule, Pattern, Registry, unary, weighted
from opquant.runtimes import Lowering
from opquant.runtimes.program import as_lowering
from opquant.testing import check, conformance
from opquant.validators import Condition, Format, Granularity, Port, Row, Table
from tests.helpers import Net, aten, batches, decibels, incoming, only, outgoing, quantized, randomized, seq

DATA = Port(Format(8, True, True))
WEIGHT = Port(Format(8, True, True, Granularity.CHANNEL))
INT32 = Format(32, True, True, Granularity.CHANNEL)
IMAGES = (2, 4, 8, 8)


def conv_hswish(x, weight, bias):
    return F.hardswish(F.conv2d(x, weight, bias))


PATTERN = Pattern(conv_hswish, torch.randn(1, 4, 8, 8), torch.randn(4, 4, 3, 3) / 4, torch.randn(4))
RULES = [
    OpQuantRule([aten.linear.default], "Dense", weighted),
    OpQuantRule([aten.conv2d.default], "Conv", weighted),
    OpQuantRule([PATTERN], "ConvHSwish", weighted),
    OpQuantRule([aten.hardswish.default], "HSwish", unary),
    OpQuantRule([aten.relu.default, aten.relu6.default], "Clamp", unary),
]


def dsp(bias=INT32, conditions=(), rules=RULES, **fields):
    layer = {"input": DATA, "weight": WEIGHT, "bias": Port(bias), "output": DATA}
    rows = [Row(op, layer, "test") for op in ("Dense", "Conv")] + [
        Row("ConvHSwish", layer, "test", conditions=conditions)
    ]
    rows += [Row(op, {"input": DATA, "output": DATA}, "test") for op in ("HSwish", "Clamp", "Shift")]
    schemes = [opquant.Scheme("8a8w", 8, 8)]
    return opquant.Target(
        name="dsp", schemes=schemes, rules=Registry(rules), table=Table(rows), rewrites=PLAIN_LAYERS, **fields
    )


@pytest.mark.parametrize(
    "geometry", [{}, {"padding": 1, "stride": 2}, {"dilation": 2, "groups": 2, "bias": False}, {"padding": "same"}]
)
def test_a_pattern_with_a_weight_matches_any_geometry(geometry, tmp_path):
    model, data = seq(nn.Conv2d(4, 8, 3, **geometry), nn.Hardswish(inplace=True)), batches(IMAGES)
    result = quantized(model, data, target=dsp())
    assert (result.diagnostics, [op.rule for op in result.report.ops]) == ([], ["ConvHSwish"])
    conv = only(result.module, aten.conv2d.default)
    assert (incoming(conv, 1), outgoing(conv)) == (result.encodings["0.weight"], None)
    assert decibels(model, result.module, data[0]) > 28
    result.save(tmp_path)
    assert torch.equal(opquant.load(tmp_path, target=dsp()).module(*data[0]), result.module(*data[0]))


def test_a_pattern_without_a_bias_matches_a_layer_with_one():
    pattern = Pattern(lambda x, w: F.linear(x, w).tanh(), torch.randn(2, 8), torch.randn(4, 8))
    model, data = seq(nn.Linear(8, 4), nn.Tanh()), batches((16, 8))
    result = quantized(model, data, target=dsp(), rules=[OpQuantRule([pattern], "Dense", weighted)])
    assert result.diagnostics == [] and result.encodings["0.bias"].format == INT32
    assert decibels(model, result.module, data[0]) > 30


def test_a_match_that_breaks_a_condition_or_has_a_second_reader_keeps_its_parts():
    unstrided = Condition("a stride of 1", lambda node: opquant.backend.arguments(node)["stride"] == [1, 1])
    model = Net(
        lambda s, x: (F.hardswish(s.a(x)), F.hardswish(s.b(x)), F.hardswish(shown := s.c(x)), shown),
        **{name: nn.Conv2d(4, 4, 3, stride) for name, stride in zip("abc", (1, 2, 1), strict=True)},
    )
    report = opquant.check(model, torch.randn(IMAGES), target=dsp(conditions=(unstrided,)))
    assert [op.rule for op in report.ops] == ["ConvHSwish", "Conv", "HSwish", "Conv", "HSwish"]


def test_validate_judges_a_pattern_as_a_whole():
    converted = quantized(seq(nn.Conv2d(4, 8, 3), nn.Hardswish()), batches(IMAGES), target=dsp(), effort="low").module
    (found,) = opquant.validate(converted, dsp(bias=dataclasses.replace(INT32, bits=16)))
    assert "no ConvHSwish with" in found.reason


def test_a_pattern_with_weights_of_its_own_is_refused():
    pattern = Pattern(seq(nn.Conv2d(4, 4, 3), nn.Hardswish()), torch.randn(IMAGES))
    with pytest.raises(opquant.QuantizationError, match="Make them arguments"):
        opquant.check(seq(nn.ReLU()), torch.randn(IMAGES), target=dsp(), rules=[OpQuantRule([pattern], "X", unary)])


@pytest.mark.parametrize(
    "bias", [INT32, Format(12, True, True, Granularity.CHANNEL), Format(4, True, True, own_scale=True)]
)
def test_a_pattern_trains_with_a_norm_inside_it(bias):
    model = randomized(seq(nn.Conv2d(4, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.Hardswish())).train()
    x, wanted = torch.randn(16, 4, 8, 8), torch.randn(16, 8, 4, 4)
    prepared = opquant.prepare(copy.deepcopy(model), x, target=dsp(bias), qat=True)
    assert decibels(model, prepared, (x,)) > 30
    optimizer, losses = torch.optim.Adam(prepared.parameters(), 0.02), []
    for _ in range(20):
        optimizer.zero_grad()
        losses.append(F.mse_loss(prepared(x), wanted))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.8 * losses[0]
    trained, converted = prepared.eval()(x), convert_pt2e(prepared)
    assert decibels(lambda _: trained, converted, (x,)) > 50
    assert outgoing(only(converted, aten.conv2d.default)) is None and opquant.validate(converted, dsp(bias)) == []


@pytest.mark.parametrize(
    ("bias", "size"),
    [
        (Format(16, True, True, Granularity.CHANNEL), 3),
        (Format(16, True, True, own_scale=True), 30),
        (Format(8, True, True, Granularity.CHANNEL, own_scale=True), 30),
    ],
)
def test_a_bias_keeps_to_its_format(bias, size):
    model, data = nn.Linear(64, 4).eval(), batches((64, 64))
    model.bias.data = torch.tensor([1, -1, 0.5, 0]) * size
    result, plain = (quantized(model, data, target=dsp(each), effort="low") for each in (bias, INT32))
    assert result.diagnostics == [] and result.encodings["bias"].format == bias
    assert decibels(model, result.module, data[0]) > 35
    assert (result.encodings["weight"] == plain.encodings["weight"]) == bias.own_scale


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(3, 32), st.floats(1e-6, 1e6), st.floats(1e-4, 10))
def test_no_bias_saturates(bits, size, input_scale):
    format, bias = Format(bits, True, True), torch.tensor([size, -size, size / 3])
    step = bias_floor(bias, input_scale, bias_limit(format)).max() * input_scale
    assert round(size / float(step)) <= min(format.qmax, bias_limit(format) * 1.001)
    own = bias_encoding(format, bias)
    assert torch.allclose(own.dequantize(own.quantize(bias)), bias, rtol=1e-6, atol=0.501 * float(own.scale))


def test_a_fusion_that_would_round_in_between_is_refused():
    with pytest.raises(opquant.QuantizationError, match="Conv and HSwish needs a clamp"):
        dsp(fusions=frozenset({("Conv", "HSwish")}))
    with pytest.raises(opquant.QuantizationError, match="Dense and Clamp needs a clamp"):
        target, rule = dsp(fusions=frozenset({("Dense", "Clamp")})), OpQuantRule([aten.gelu.default], "Clamp", unary)
        opquant.check(seq(nn.ReLU()), torch.randn(2, 4), target=target, rules=[rule])
    unmarked = dsp(fusions=frozenset({("Dense", "HSwish")}), marks_fused=False)
    model, data = seq(nn.Linear(8, 8), nn.Hardswish()), batches((32, 8))
    converted = quantized(model, data, target=unmarked, effort="low").module
    assert outgoing(only(converted, aten.linear.default)) is None and decibels(model, converted, data[0]) > 30


class Chip:
    """A lowering whose program is the converted graph, with a `fault` put into each node."""

    delegates, fallbacks = 1, ()

    def __init__(self, fault=lambda node: None):
        self.fault = fault

    def compile(self, module, example, options):
        program, module = copy.copy(self), copy.deepcopy(module)
        for node in module.graph.nodes:
            self.fault(node)
        module.recompile()
        program.run = module.forward
        return program


class DeclaredChip(Chip, Lowering):
    """The same lowering as a subclass of `Lowering`."""


@pytest.mark.parametrize("kind", [Chip, DeclaredChip])
def test_a_lowering_with_only_compile_gets_the_other_methods(kind):
    class Recording(kind):
        def compile(self, module, example, options):
            seen.append(options)
            return super().compile(module, example, options)

    seen, data, target = [], batches((4, 8)), dsp(lowering=Recording())
    module = quantized(seq(nn.Linear(8, 4)), data, target=target, effort="low").module
    program = opquant.lower(module, data[0], target=target, constant_methods={"size": 4}, fast=True)
    assert seen == [{"fast": True, "constant_methods": {"size": 4}}] and program.report.program.costs == {}
    with pytest.raises(opquant.QuantizationError, match="has one method"):
        opquant.lower(dict.fromkeys("ab", (module, data[0])), target=target)
    with pytest.raises(opquant.QuantizationError, match="does not lower through ExecuTorch"):
        opquant.for_lowering(module, data[0], target=target)


def bias_of_24_bits(node):
    if node.op == "get_attr" and (held := node.graph.owning_module.get_buffer(node.target)).dtype == torch.int32:
        held.clamp_(-(2**23), 2**23 - 1)


def no_upper_bound(node):
    if node.target is aten.relu6.default:
        node.target = aten.relu.default


@pytest.mark.parametrize(
    ("fault", "rule", "message"),
    [(bias_of_24_bits, 2, "with a bias at the limit"), (no_upper_bound, 4, "beyond the bounds of aten.relu6")],
)
def test_conformance_tries_the_extremes(fault, rule, message):
    data = Port(dataclasses.replace(DATA.format, scale_bits=1))
    target = dsp()
    rows = [dataclasses.replace(row, ports={**row.ports, "output": data}) for row in target.table]
    target = dataclasses.replace(target, table=Table(rows))
    assert check(dataclasses.replace(target, lowering=Chip()), [RULES[rule]]) == 1
    with pytest.raises(AssertionError, match=message):
        check(dataclasses.replace(target, lowering=Chip(fault)), [RULES[rule]])


def test_the_command_takes_examples_for_custom_ops(monkeypatch, capsys):
    shift = torch.library.custom_op(
        "dsp::shift", lambda x, n: x + n, mutates_args=(), schema="(Tensor x, int n) -> Tensor"
    )
    shift.register_fake(lambda x, n: torch.empty_like(x))
    op = torch.ops.dsp.shift.default
    monkeypatch.setattr(conformance, "get_target", lambda name: dsp(rules=[OpQuantRule([op], "Shift", unary)]))
    monkeypatch.setitem(sys.modules, "dsp", type("dsp", (), {"EXAMPLES": {op: (torch.randn(4, 8), 2)}}))
    assert conformance.main(["--target", "dsp"]) and "--examples" in capsys.readouterr().out
    assert not conformance.main(["--target", "dsp", "--examples", "dsp:EXAMPLES"])
    with pytest.raises(SystemExit):
        conformance.main(["--target", "dsp", "--examples", "dsp:MISSING"])


def test_the_backend_of_the_docs_conforms_and_passes_a_sweep():
    page, names = Path(__file__).parents[2] / "docs/backends.md", {}
    exec("\n".join(re.findall(r"```py\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)), names)
    names["test_rows"]()
    names["test_in_context"]()


def test_a_plain_lowering_keeps_the_optional_methods_that_it_has():
    class Plain:
        def compile(self, module, example, options):
            return "one method"

        def compile_methods(self, methods, constants, options):
            return dict.fromkeys(methods, "one of several")

    lowering = as_lowering(Plain())
    assert lowering.compile_methods({"a": None, "b": None}, {}, {}) == {"a": "one of several", "b": "one of several"}
    assert lowering.compile(None, None, {}) == "one method"
