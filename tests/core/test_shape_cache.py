import contextlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import opquant
from opquant.core.graph import fake_mode, value
from opquant.core.shape_cache import cache_shapes
from opquant.rewrites import specialize
from tests.helpers import batches, seq

aten = torch.ops.aten
INFERRED = []


@torch.library.custom_op("opquant_tests::every_other_row", mutates_args=())
def every_other_row(x: torch.Tensor) -> torch.Tensor:
    return x[::2].clone()


@every_other_row.register_fake
def _(x):
    INFERRED.append(x.shape)
    return x.new_empty((x.shape[0] + 1) // 2, *x.shape[1:])


def exported(cached=True, **options):
    program = torch.export.export(nn.ReLU(), (torch.ones(4, 3),), **options)
    if cached:
        cache_shapes(program)
    return program.graph_module


CACHED, PLAIN = fake_mode(exported()), fake_mode(exported(cached=False))
CALLS = [
    lambda x, number: aten.add.Tensor(x, number),
    lambda x, number: aten.full_like.default(x, number),
    lambda x, number: aten.full.default(x.shape, number),
    lambda x, number: aten.sum.dim_IntList(x, [0], bool(number)),
    lambda x, _: aten.clone.default(x),
    lambda x, _: aten.clone.default(x, memory_format=torch.contiguous_format),
    lambda x, _: aten.select.int(x, 0, -1),
    lambda x, _: aten.cat.default([x, x], 1),
    lambda x, _: aten.div.Tensor(x, x),
]


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    st.sampled_from(CALLS),
    st.permutations([0, 1, 2]),
    st.sampled_from([(2, 2, 2), (1, 2, 3)]),
    st.sampled_from([torch.bool, torch.int8, torch.float16]),
    st.sampled_from([1, 1.0, True, 0]),
)
def test_a_result_is_described_as_without_the_cache(call, order, shape, dtype, number):
    def described(mode):
        with mode:
            y = call(torch.empty(shape, dtype=dtype).permute(order), number)
        return y.shape, y.stride(), y.storage_offset(), y.dtype, y.device

    assert described(CACHED) == described(CACHED) == described(PLAIN)


def test_a_shape_is_inferred_once_and_each_result_is_a_tensor_of_its_own():
    INFERRED.clear()
    with fake_mode(exported()):
        first, second, other = (every_other_row(torch.empty(rows, 3)) for rows in (4, 4, 6))
        first.unsqueeze_(0)
        assert (second.shape, every_other_row(torch.empty(4, 3)).shape, other.shape) == ((2, 3), (2, 3), (3, 3))
    assert INFERRED == [(4, 3), (6, 3)]


def test_open_sizes_stay_open():
    module = exported(dynamic_shapes=({0: torch.export.Dim("rows")},))
    x = value(module.graph.find_nodes(op="placeholder")[0])
    with fake_mode(module):
        assert aten.neg.default(torch.empty(4, 3)).shape == (4, 3)
        assert not aten.neg.default(x).shape[0].node.expr.is_number


def test_known_values_stay_known():
    with fake_mode(exported()):
        assert [(torch.tensor(start) + 1).item() for start in (1, 2)] == [2, 3]


def test_the_default_dtype_counts():
    with fake_mode(exported()), contextlib.ExitStack() as stack:
        assert torch.ones(2).dtype is torch.float32
        stack.callback(torch.set_default_dtype, torch.float32)
        torch.set_default_dtype(torch.float64)
        assert torch.ones(2).dtype is torch.float64


@pytest.mark.parametrize("target", ["xnnpack", pytest.param("ethos-u:u85-256", marks=pytest.mark.long)])
def test_the_file_is_the_same_without_the_cache(target, monkeypatch):
    model, data = seq(nn.Conv2d(4, 8, 3), nn.SiLU(), nn.Flatten(), nn.Linear(32, 4)), batches((1, 4, 4, 4))
    graph = opquant.quantize(model, data, target=target, scheme="8a8w", effort="low").module
    cached = opquant.lower(graph, data[0], target=target, verify=False).buffer
    monkeypatch.setattr(specialize, "cache_shapes", lambda _: None)
    assert opquant.lower(graph, data[0], target=target, verify=False).buffer == cached
