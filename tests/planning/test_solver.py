import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torchao.quantization.pt2e import MinMaxObserver
from torchao.quantization.pt2e.quantizer import (
    ComposableQuantizer,
    QuantizationAnnotation,
    QuantizationSpec,
    Quantizer,
)

import opquant
from opquant.planning.ties import DisjointSets
from tests.helpers import TARGET, V68, aten, batches, decibels, export, fn, incoming, only, seq, stock

STEPS = {
    "sin": lambda a, b: a.sin(),
    "sigmoid": lambda a, b: a.sigmoid(),
    "flip": lambda a, b: a.flip(0),
    "add": lambda a, b: a + b,
    "relu": lambda a, b: a.relu(),
    "cat": lambda a, b: torch.cat([a, b, a])[1::3],
}
PROGRAMS = st.lists(
    st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=8
)


def program(steps, order=None):
    """A graph of `steps`, traced in any order that respects their dependencies."""

    def run(x):
        values = {0: x}

        def compute(index):
            if index not in values:
                name, a, b = steps[index - 1]
                values[index] = STEPS[name](compute(a % index), compute(b % index))
            return values[index]

        for index in order or ():
            compute(index)
        read = {operand % (index + 1) for index, (_, *operands) in enumerate(steps) for operand in operands}
        return [compute(index) for index in range(1, len(steps) + 1) if index not in read]

    return fn(run)


@given(st.lists(st.tuples(st.integers(0, 19), st.integers(0, 19))))
def test_union_find_agrees_with_plain_sets(pairs):
    sets, plain = DisjointSets(range(20)), {n: {n} for n in range(20)}
    for a, b in pairs:
        sets.unite(a, b)
        plain |= dict.fromkeys(merged := plain[a] | plain[b], merged)
    assert all((sets.find(a) == sets.find(b)) == (b in plain[a]) for a in range(20) for b in range(20))


@settings(max_examples=25)
@given(PROGRAMS, st.randoms(use_true_random=False))
def test_any_graph_is_valid_accurate_and_independent_of_node_order(steps, random):
    order = random.sample(range(1, len(steps) + 1), len(steps))
    data = [(torch.linspace(-2, 3, 48).roll(7),)]

    def converted(model):
        quantizer = opquant.OpQuantizer(TARGET, "16a8w")
        if any(node.target is aten.sin.default for node in opquant.prepare(model, data[0], target=TARGET).graph.nodes):
            quantizer.set_op(aten.sin, "8a8w")
        return stock(model, data, quantizer)

    one, other = converted(program(steps)), converted(program(steps, order))
    assert [found for found in opquant.validate(one, TARGET) if found.kind == "invalid"] == []
    assert decibels(program(steps), one, data[0]) > 25
    assert decibels(one, other, data[0]) == float("inf")


def annotation_calls(depth):
    def chain(x):
        for _ in range(depth):
            x = torch.cat([x.flip(0), x])[::2]
        return x

    graph, quantizer = export(fn(chain), (torch.randn(4),)), opquant.OpQuantizer(TARGET)
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += 1

    sys.setprofile(count)
    try:
        quantizer.annotate(quantizer.transform_for_annotation(graph))
    finally:
        sys.setprofile(None)
    return calls


def test_work_is_linear_and_needs_no_recursion():
    annotation_calls(2)  # fills the caches
    assert annotation_calls(500) < 11 * annotation_calls(50)


class ClaimsLinear(Quantizer):
    def annotate(self, model):
        spec = QuantizationSpec(torch.uint8, MinMaxObserver, 0, 255, torch.per_tensor_affine)
        weight = QuantizationSpec(torch.int8, MinMaxObserver, -100, 100, torch.per_tensor_symmetric)
        node = next(node for node in model.graph.nodes if node.target is aten.linear.default)
        inputs = {node.args[0]: spec, node.args[1]: weight}
        node.meta["quantization_annotation"] = QuantizationAnnotation(inputs, spec, _annotated=True)
        return model

    def validate(self, model):
        pass


def test_another_quantizers_node_is_left_alone():
    model, data = seq(nn.SiLU(), nn.Linear(8, 8), nn.Unflatten(1, (8, 1)), nn.Conv1d(8, 4, 1)), batches((32, 8))
    converted = stock(model, data, ComposableQuantizer([ClaimsLinear(), opquant.OpQuantizer(TARGET)]))
    linear = only(converted, aten.linear.default)
    assert (linear.args[1].args[3:5], incoming(linear, 2)) == ((-100, 100), None)
    assert incoming(only(converted, aten.conv1d.default), 2).format.bits == 32
    assert decibels(model, converted, data[0]) > 30


@pytest.mark.parametrize("strict", [False, True])
def test_composable_quantizer_changes_nothing(strict):
    model, data = seq(nn.Linear(8, 8), nn.SiLU(), nn.Linear(8, 2)), batches((4, 8))
    alone, inner = (opquant.OpQuantizer(V68, "16a16w", strict=strict) for _ in range(2))
    if strict:
        with pytest.raises(opquant.QuantizationError, match="strict"):
            stock(model, data, ComposableQuantizer([inner]))
    else:
        assert stock(model, data, alone).code == stock(model, data, ComposableQuantizer([inner])).code
        assert alone.diagnostics == inner.diagnostics != []
