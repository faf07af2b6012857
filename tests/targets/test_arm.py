import copy
import importlib
import importlib.util
import logging
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

import opquant
from opquant.targets import arm, get_target
from opquant.targets.arm.fixed_point import WIDE_MAX, Arithmetic
from opquant.testing import _cases, check
from tests.helpers import Net, aten, batches, decibels, fn, lowered_whole, quantized, randomized, seq, stock

U55, U85 = "ethos-u:u55-128", "ethos-u:u85-256"


def low(model, data, scheme="8a8w", target="tosa", **settings):
    return quantized(model, data, scheme, target, effort="low", **settings)


def with_an_outlier():
    x = torch.randn(1, 8, 384) * 3
    x[0, 0, 3] = 300
    return x


EXPANDED = {
    "layer norm": (lambda: randomized(nn.LayerNorm(384)), lambda: torch.randn(1, 8, 384) + 1),
    "layer norm with an outlier": (lambda: randomized(nn.LayerNorm(384)), with_an_outlier),
    "layer norm near epsilon": (lambda: nn.LayerNorm(32), lambda: torch.randn(16, 32) * 2e-3),
    "rms norm": (lambda: randomized(nn.RMSNorm(64)), lambda: torch.randn(16, 64) * torch.logspace(-1, 0, 16)[:, None]),
    "softmax": (lambda: nn.Softmax(-1), lambda: torch.randn(16, 64) * 3),
    "softmax of 1000 classes": (lambda: nn.Softmax(-1), lambda: torch.randn(16, 1000) * 4),
    "log softmax": (lambda: nn.LogSoftmax(-1), lambda: torch.randn(16, 1000) * 4),
    "division": (
        lambda: fn(lambda x: x[0] / x[1]),
        lambda: (torch.rand(2, 999) * 5 + 0.1) * torch.randn(2, 999).sign(),
    ),
    "tables": (
        lambda: fn(lambda x: (x.log(), x.rsqrt(), x.floor(), F.gelu(x - 15))),
        lambda: torch.rand(999) * 30 + 0.1,
    ),
}


@pytest.mark.parametrize(("scheme", "enough"), [("8a8w", 45), ("16a8w", 50)])
@pytest.mark.parametrize("name", EXPANDED)
def test_an_expansion_loses_little_beside_the_exact_op(name, scheme, enough):
    model, data = EXPANDED[name][0]().eval(), [(EXPANDED[name][1](),)]
    exact, expanded = (
        stock(model, data, opquant.OpQuantizer(replace(get_target("tosa"), **edit), scheme))
        for edit in ({"finish": None}, {})
    )
    assert opquant.validate(expanded, "tosa") == []
    assert decibels(model, expanded, data[0]) > min(decibels(model, exact, data[0]) - 4, enough)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.floats(1e-4, 1e4), st.floats(1, 4096), st.booleans(), st.sampled_from([8, 16]))
def test_an_inverse_holds_over_its_whole_range(most, ratio, root, bits):
    x = most / ratio ** torch.linspace(0, 1, 200)
    factors = Arithmetic(bits, torch.tensor([WIDE_MAX])).inverse_factors(x, most / ratio, most, root=root)
    product = torch.stack([factor for factor, _ in factors]).prod(0)
    assert torch.allclose(product, x.rsqrt() if root else 1 / x, rtol=0.015 if bits == 8 else 0.002, atol=0)


def test_a_16_bit_sine_over_many_turns_is_right_on_the_reference_model():
    model, data = fn(lambda x: x.sin() + x.cos()), [(torch.linspace(-300, 300, 256).view(4, 64),)]
    converted = stock(model, data, opquant.OpQuantizer("tosa", "16a8w"))
    assert decibels(model, opquant.lower(converted, data[0], target="tosa").run, data[0]) > 45


def encoder():
    def forward(s, ids, mask):
        x = s.table(ids)
        attended = F.scaled_dot_product_attention(x, x, x, mask[:, None] != 0)
        weights = mask.unsqueeze(-1).float()
        return (s.norm(x + attended) * weights).sum(1)

    def batch(length):
        return torch.randint(20, (1, 8)), (torch.arange(8) < length).long()[None]

    return Net(forward, table=nn.Embedding(20, 16), norm=randomized(nn.LayerNorm(16))), list(map(batch, range(3, 9)))


@pytest.mark.long
def test_an_arm_script_needs_only_its_quantizer_swapped():
    from executorch.backends.arm.test.runner_utils import TosaReferenceModelDispatch
    from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
    from executorch.backends.arm.tosa.partitioner import TOSAPartitioner
    from executorch.exir import to_edge_transform_and_lower

    model, data = encoder()
    converted = stock(model, data, opquant.OpQuantizer("tosa", "8a8w"))
    partitioner = TOSAPartitioner(TosaCompileSpec("TOSA-1.0+INT"))
    edge = to_edge_transform_and_lower(torch.export.export(converted, data[0]), partitioner=[partitioner])
    ops = [str(node.target) for node in edge.exported_program().graph.nodes if node.op == "call_function"]
    assert ops.count("executorch_call_delegate") == 1 and not any("aten." in op for op in ops)
    with TosaReferenceModelDispatch():
        got = edge.exported_program().module()(*data[0])
    assert decibels(converted, lambda *_: got, data[0]) > 35 and decibels(model, converted, data[0]) > 25


def test_quantize_and_a_loaded_result_give_the_graph_that_torchao_does(tmp_path):
    model, data = encoder()
    result = low(model, data)
    result.save(tmp_path)

    def marked(module):
        nodes = (node for node in module.graph.nodes if str(node.target).startswith("aten."))
        return [(node.target, node.meta["custom"]["_arm_annotation_info"]) for node in nodes]

    wanted = marked(stock(model, data, opquant.OpQuantizer("tosa")))
    assert marked(result.module) == marked(opquant.load(tmp_path).module) == wanted
    assert result.diagnostics == [] and all(mark == {"quantized": True} for _, mark in wanted)


def test_a_trained_model_lowers_to_one_delegate_with_velas_figures(tmp_path, capfd):
    layers = nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU6(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    model, x, labels = nn.Sequential(*layers, nn.Linear(8, 4)), torch.randn(16, 3, 8, 8), torch.arange(16) % 4
    prepared = opquant.prepare(model, x, target=U55, scheme="8a4w", qat=True)
    optimizer, losses = torch.optim.Adam(prepared.parameters(), 0.03), []
    for _ in range(15):
        optimizer.zero_grad()
        losses.append(F.cross_entropy(prepared(x), labels))
        losses[-1].backward()
        optimizer.step()
    trained, converted = prepared.eval()(x[:1]), convert_pt2e(prepared)
    capfd.readouterr()
    program = lowered_whole(converted, x[:1], U55, verify=True)
    assert capfd.readouterr() == ("", "") and logging.root.manager.disable == 0
    assert losses[-1] < 0.9 * losses[0] and decibels(lambda _: trained, program.run, (x[:1],)) > 35
    (note,) = program.diagnostics
    assert program.cycles > 100 and program.sram_bytes > 100 and f"{program.cycles:,} cycles" in note.reason
    program.save(tmp_path / "model.pte")
    saved = (tmp_path / "model.pte").read_bytes()
    assert b"EthosUBackend" in saved and b"opquant-arm-" not in saved


def test_twins_pixels_state_and_a_cpu_op():
    def forward(s, pixels):
        x = pixels.permute(0, 2, 1).float() / 255
        s.level.copy_(s.level * 0.5 + x)
        return (x - s.level).relu() + (x - s.level), s.fc(x.sort().values)

    model = Net(forward, level=torch.ones(1, 4, 8), fc=nn.Linear(8, 8))
    data = [(torch.randint(256, (1, 8, 4), dtype=torch.uint8),) for _ in range(8)]
    converted = low(model, data, target=U85).module
    program = opquant.lower(converted, data[0], target=U85, strict=True)
    assert program.delegates == len(program.tosa) == 2 and "topk" in program.fallbacks[0].op
    assert "not counting 1 op(s)" in program.diagnostics[0].reason
    twin = copy.deepcopy(converted)
    assert all(decibels(twin, program.run, batch) > 30 for batch in data[:3])


def test_the_last_part_of_a_split_stays_on_the_npu():
    model, data = fn(lambda x: (*x.split(3), F.glu(x))), batches((7, 4))
    program = lowered_whole(low(model, data).module, data[0], "tosa")
    assert decibels(model, program.run, data[0]) > 25


def test_a_mean_over_open_sizes_is_expanded_when_they_are_fixed():
    model, data = seq(nn.AdaptiveAvgPool2d(1)), [(torch.rand(1, 4, size, size),) for size in (6, 9, 7)]
    program = lowered_whole(low(model, data).module, data[1], "tosa")
    assert decibels(model, program.run, data[1]) > 40 and program.cycles is None


def test_u55_runs_a_causal_mask_and_names_what_it_lacks():
    model, x = fn(lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True)), torch.randn(1, 8, 16)
    result = low(model, batches(x.shape), target=U55)
    assert result.diagnostics == [] and decibels(model, result.module, (x,)) > 20
    (lookup,) = opquant.check(seq(nn.Embedding(9, 8)), torch.randint(9, (1, 4)), target=U55).fallbacks
    assert "constant indices" in lookup.reason


def test_u55_narrows_a_transposed_conv_and_says_so():
    model, data = seq(nn.ConvTranspose2d(4, 6, 3, 2)), batches((1, 4, 8, 8))
    result = low(model, data, "16a8w", U55)
    program = opquant.lower(result.module, data[0], target=U55)
    assert [each.module for each in result.diagnostics] == ["0"]
    assert program.fallbacks == [] and decibels(model, program.run, data[0]) > 25


AWKWARD = {
    "depthwise conv with a long stride": (lambda: seq(nn.Conv2d(4, 8, 5, 4, 2, groups=4)), (1, 4, 16, 16)),
    "one channel with a long stride": (lambda: seq(nn.Conv2d(1, 1, 4, 4)), (1, 1, 16, 16)),
    "large pool": (lambda: seq(nn.AvgPool2d(7)), (1, 4, 14, 14)),
    "reflecting 1D conv": (lambda: seq(nn.Conv1d(3, 6, 5, padding=2, padding_mode="reflect")), (1, 3, 4)),
    "circular 1D conv": (lambda: seq(nn.Conv1d(3, 6, 3, padding=1, padding_mode="circular")), (1, 3, 16)),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_u55_runs_what_lowering_only_takes_in_another_form(name):
    model, data = AWKWARD[name][0](), batches(AWKWARD[name][1])
    program = opquant.lower(low(model, data, target=U55).module, data[0], target=U55, strict=True)
    assert program.fallbacks == [] and decibels(model, program.run, data[0]) > 25


@pytest.mark.parametrize("target", ["tosa", U55, U85])
def test_every_row_has_a_case(target, subjects):
    target = get_target(target)
    for rule in dict.fromkeys(target.rules.values()):
        fitting = [case.row for case in _cases.cases(target, rule, subjects[rule.backend_op]) if not case.refusal]
        assert rule.backend_op == "CONST" or all(row in fitting for row in target.rows(rule.backend_op)), (
            rule.backend_op
        )


@pytest.fixture(scope="module")
def subjects():
    return {rule.backend_op: _cases.subjects(rule) for rule in arm.rules.RULES}


def test_a_rule_conforms_on_vela_and_the_reference_model():
    assert check("ethos-u:u65-512", [get_target(U55).rules[aten.max_pool2d.default]]) == 2


def test_bad_input_is_named(monkeypatch):
    model, ids = seq(nn.Embedding(9, 8)), torch.randint(9, (1, 4))
    converted = low(model, [ids], target=U85).module
    with pytest.raises(opquant.QuantizationError, match="Did you mean 'memory_mode'"):
        opquant.lower(converted, ids, target=U85, memory="Shared_Sram")
    with pytest.raises(opquant.QuantizationError, match="No_Such_Mode"):
        opquant.lower(converted, ids, target=U85, memory_mode="No_Such_Mode")
    with pytest.raises(opquant.QuantizationError, match="True or False"):
        opquant.lower(converted, ids, target=U85, integer_io="java")
    with pytest.raises(opquant.QuantizationError, match="32 bits"):
        lowered_whole(converted, ids, "tosa").run(ids + 2**32)
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if name == "ethosu" else find(name, *rest)
    )
    with pytest.raises(opquant.QuantizationError, match=r"ethos-u-vela.*opquant\[arm\]"):
        opquant.lower(converted, ids, target=U85)


def test_an_index_beyond_32_bits_is_refused():
    data = [(torch.randint(8, (1, 4)),) for _ in range(4)]
    program = opquant.lower(low(seq(nn.Embedding(8, 4), nn.Linear(4, 4)), data).module, data[0], target="tosa")
    with pytest.raises(opquant.QuantizationError, match="does not fit in the 32 bits"):
        program.run(data[0][0] + 2**32)


@pytest.mark.parametrize("last", [nn.LogSoftmax(-1), nn.RMSNorm(64)])
def test_the_verdict_on_an_expansion_is_that_of_its_graph(last):
    model, data = seq(nn.Linear(64, 64), last), batches((16, 64), count=5)
    result = quantized(model, data, "16a8w", "tosa", effort="low")
    assert result.report.outputs[0].sqnr == pytest.approx(decibels(model, result.module, data[0]), abs=3)


def test_a_graph_of_which_the_npu_takes_nothing_is_reported():
    data = batches((4, 8))
    result = quantized(seq(nn.Linear(8, 8)), data, target="xnnpack", effort="low")
    with pytest.raises(opquant.QuantizationError, match="took no op"):
        opquant.lower(result.module, data[0], target="ethos-u:u55-128", strict=True)
