import pytest
import torch
from hypothesis import given, settings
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


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith(("pools", "reductions", "layers"))])
def test_rewrite_holds_for_another_batch_size(name):
    model, inputs = CASES[name]
    batched = [x.dim() > 2 and len(x) == 2 for x in inputs]
    graph, _ = rewritten(model, inputs, dynamic_shapes=open_batch(inputs, batched))
    other = tuple(torch.cat([x, x[:1] * 2]) if grows else x for x, grows in zip(inputs, batched, strict=True))
    assert decibels(model, graph, other) > 100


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
