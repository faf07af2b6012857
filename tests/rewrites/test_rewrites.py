import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.export import Dim

import opquant
from opquant.core.graph import is_tensor, value
from tests.cases import CASES
from tests.helpers import TARGET, Net, aten, batches, decibels, export, fn, nodes, seq, stock


def rewritten(model, inputs, scheme="16a8w", **settings):
    quantizer = opquant.OpQuantizer(TARGET, scheme)
    graph = quantizer.transform_for_annotation(export(model, inputs, **settings))
    quantizer.annotate(graph)
    return graph, [found for found in quantizer.diagnostics if found.kind != "note"]


@pytest.mark.parametrize("name", CASES)
def test_rewrite_is_exact_and_leaves_only_ops_of_the_table(name):
    model, inputs = CASES[name]
    graph, findings = rewritten(model, tuple(x.clone() for x in inputs))
    assert findings == []
    assert decibels(model, graph, inputs) > 100


@pytest.mark.parametrize(
    "name", [name for name in CASES if name.startswith(("pools", "reductions", "layers", "movement"))]
)
def test_rewrite_holds_for_another_batch_size(name):
    model, inputs = CASES[name]
    batched = [x.dim() > 2 and len(x) == 2 for x in inputs]
    graph, findings = rewritten(model, inputs, dynamic_shapes=open_batch(inputs, batched))
    assert findings == [] or name == "reductions: median"  # which ranks the whole batch
    other = tuple(torch.cat([x, x[:1] * 2]) if grows else x for x, grows in zip(inputs, batched, strict=True))
    assert decibels(model, graph, other) > 100


@settings(max_examples=20)
@given(st.integers(0, 1), st.none() | st.integers(-3, 3), st.none() | st.integers(-3, 3))
def test_any_write_to_a_slice_with_an_open_batch(dim, start, end):
    def body(x):
        y = x + 1
        y.narrow(1, 0, 5)[(slice(None),) * dim + (slice(start, end),)].mul_(3)
        return y

    assume(range(6 - dim)[start:end])
    model, inputs = fn(body), (torch.randn(6, 7),)
    graph, findings = rewritten(model, inputs, dynamic_shapes=open_batch(inputs, [True]))
    assert findings == []
    other = (torch.randn(6 if dim == 0 else 9, 7),)
    assert torch.equal(graph(*other), model(*other))


def open_batch(inputs, batched):
    shapes = torch.export.ShapesCollection()
    for x, grows in zip(inputs, batched, strict=True):
        shapes[x] = {0: Dim.DYNAMIC} if grows else {}
    return shapes


@settings(max_examples=30)
@given(st.integers(1, 4), st.integers(1, 3), st.integers(0, 2), st.booleans(), st.booleans(), st.integers(1, 3))
def test_any_pool(kernel, stride, padding, ceil, count_padding, rank):
    window = (kernel, stride, min(padding, kernel // 2))
    pools = (
        getattr(nn, f"AvgPool{rank}d")(*window, ceil, count_padding),
        getattr(nn, f"MaxPool{rank}d")(*window, ceil_mode=ceil),
        getattr(nn, f"AdaptiveAvgPool{rank}d")(kernel),
    )
    model, inputs = fn(lambda x: [pool(x) for pool in pools]), (torch.randn(2, 3, *(7, 6, 5)[:rank]),)
    graph, findings = rewritten(model, inputs)
    assert findings == []
    assert decibels(model, graph, inputs) > 100


@settings(max_examples=25)
@given(st.permutations(range(7)))
def test_any_permutation_of_high_rank(order):
    model, inputs = fn(lambda x: x.view(2, 3, 1, 2, 3, 2, 2).permute(order).flatten()), (torch.randn(144),)
    graph, _ = rewritten(model, inputs)
    assert max(value(node).dim() for node in graph.graph.nodes if is_tensor(node)) <= 5
    assert torch.equal(graph(*inputs), model(*inputs))


def test_spelled_out_rms_norm_becomes_one_op():
    graph, _ = rewritten(*CASES["reductions: spelled rms norm"])
    assert [node.target for node in graph.graph.nodes if node.op == "call_function"] == [aten.rms_norm.default]


def test_float_module_is_not_rewritten():
    quantizer = opquant.OpQuantizer(TARGET).set_module_name("1", None)
    assert len(nodes(stock(seq(nn.SiLU(), nn.SiLU()), batches((8,)), quantizer), aten.silu.default)) == 1


def test_written_input_is_still_written():
    graph, _ = rewritten(fn(lambda x: x.relu_() + 1), (torch.ones(3),))
    x = torch.tensor([-1.0, 0.0, 2.0])
    assert (graph(x).tolist(), x.tolist()) == ([1, 1, 3], [0, 0, 2])


def in_half_precision(s, x):
    with torch.autocast("cpu", torch.bfloat16):
        return s.fc(x)


def branching(s, x):
    return torch.cond(x.sum() > 0, lambda x: s.fc(x), lambda x: s.fc(-x), (x,))


def looping(s, x):
    return torch.while_loop(lambda n, x: n < 2, lambda n, x: (n + 1, s.fc(x)), (torch.tensor(0), x))[1]


@pytest.mark.parametrize("body", [in_half_precision, branching, looping])
def test_regions_that_stay_in_float_are_reported(body):
    model, data = Net(lambda s, x: body(s, s.first(x)), first=nn.Linear(8, 8), fc=nn.Linear(8, 8)), batches((4, 8))
    quantizer = opquant.OpQuantizer(TARGET).set_module_name("first", "16a8w")
    assert decibels(model, stock(model, data, quantizer), data[0]) > 30
    assert sum("layers inside" in found.reason for found in quantizer.diagnostics) == 1


@pytest.mark.parametrize("body", [branching, looping])
def test_lowering_names_control_flow(body):
    model, data = Net(body, fc=nn.Linear(8, 8)), batches((4, 8))
    assert "cannot lower" in str(opquant.check(model, data[0], target=TARGET).diagnostics)
    with pytest.raises(opquant.QuantizationError, match="control flow for HTP, and the node"):
        opquant.lower(model, data[0], target=TARGET)


def test_padding_leaves_the_batch_size_open():
    model = seq(nn.ConstantPad1d((2, 0), 0.0), nn.GroupNorm(1, 3))
    graph, _ = rewritten(model, (torch.randn(4, 3, 5),), dynamic_shapes=({0: Dim.DYNAMIC},))
    assert decibels(model, graph, (torch.randn(3, 3, 5),)) > 100


def test_write_without_a_pure_form_is_kept_and_reported():
    model, inputs = fn(lambda x: (x.clone().fill_diagonal_(0), x * 2)), (torch.randn(4, 4),)
    graph, findings = rewritten(model, inputs)
    assert decibels(model, graph, inputs) > 100
    assert any("fill_diagonal_" in found.reason for found in findings)


def test_old_contents_of_a_buffer_can_be_returned():
    def body(s, x):
        old = s.state[:1].clone()
        s.state.add_(x)
        return old

    graph, _ = rewritten(Net(body, state=torch.zeros(2)), (torch.ones(2),))
    assert [graph(torch.ones(2)).item() for _ in range(3)] == [0, 1, 2]


def test_floor_division_is_exact_at_multiples():
    x = torch.arange(500.0)
    assert torch.equal(rewritten(fn(lambda x: x // 41), (x,))[0](x), x // 41)
