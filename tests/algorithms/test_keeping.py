"""Weights that lie on a grid already: finding that grid, keeping their codes, and the nearest where none can."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import opquant
from opquant.analysis.metrics import sqnr
from opquant.core.formats import Format, Granularity
from opquant.core.graph import stored
from opquant.core.grids import Grid, grid_of
from opquant.core.qdq import holds_constant, is_dequantize
from opquant.core.scales import weight_encoding


def on_grid(shape, bits=4, size=32, zeros=0, generator=None):
    half = 2 ** (bits - 1)
    codes = (torch.randn(shape, generator=generator) * half / 2.5).round().clamp(-half + (bits == 8), half - 1)
    scales = torch.rand(shape[0], shape[1] // size, 1, generator=generator) * 0.02 + 0.01
    shifts = torch.randint(-zeros, zeros + 1, scales.shape, generator=generator)
    return codes, ((codes.view(shape[0], -1, size) + shifts) * scales).view(shape)


def network(*weights):
    layers = [nn.Linear(weight.shape[1], len(weight)) for weight in weights]
    for layer, weight in zip(layers, weights, strict=True):
        layer.weight.data = weight
    return nn.Sequential(*(part for layer in layers for part in (nn.LayerNorm(layer.in_features), layer))).eval()


def quantized(model, scheme="8a4w_dynamic", target="xnnpack", **settings):
    batches = list(torch.randn(8, 32, model[1].in_features) * torch.rand(model[1].in_features) * 4)
    return opquant.quantize(model, batches, target=target, scheme=scheme, progress=False, **settings)


def codes_in(result):
    nodes = (node for node in result.module.graph.nodes if is_dequantize(node) and holds_constant(node))
    return [codes.float() for node in nodes if (codes := stored(node.args[0])).dim() == 2]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.sampled_from([(3, torch.bfloat16), (4, torch.bfloat16), (4, torch.float16), (8, torch.float32)]),
    st.sampled_from([32, 64, 128]),
    st.integers(0, 2**31),
)
def test_the_grid_and_the_codes_are_found_from_the_values(kind, size, seed):
    (bits, dtype), generator = kind, torch.Generator().manual_seed(seed)
    codes, values = on_grid((16, 256), bits, size, generator=generator)
    assert grid_of(values.to(dtype)) == Grid(bits, size)
    encoding = weight_encoding(Format(bits, True, True, Granularity.BLOCK, block_size=32), values.to(dtype))
    assert torch.equal(encoding.quantize(values).float(), codes)


@pytest.mark.parametrize(
    "make", [torch.randn, lambda *s: torch.randn(s).bfloat16(), torch.eye, torch.zeros, lambda *s: torch.randn(s) ** 7]
)
def test_a_float_weight_lies_on_no_grid(make):
    assert grid_of(make(64, 128)) is None


@pytest.mark.parametrize(("effort", "size"), [("low", 32), ("default", 128), ("high", 64)])
def test_no_step_changes_the_codes_that_a_format_holds(effort, size):
    (first, values), (last, others) = on_grid((384, 384), size=size), on_grid((16, 384), size=size)
    result = quantized(model := network(values, torch.randn(384, 384) / 20, others), effort=effort)
    assert torch.equal(codes_in(result)[0], first)
    assert torch.equal(codes_in(result)[2], last)
    assert {each.name: each.format for each in result.report.constants}["1.weight"] == f"int4 in blocks of {size}"
    again = opquant.quantize(model, [torch.randn(32, 384) for _ in range(4)], recipe=result.recipe, progress=False)
    assert torch.equal(codes_in(again)[0], first)


@pytest.mark.parametrize(
    ("target", "scheme", "zeros"), [("xnnpack", "8a4w_dynamic", 1), ("htp:SM8650", "16a4w_block", 0)]
)
def test_the_nearest_grid_loses_less_than_rounding_anew_and_says_how_much(target, scheme, zeros):
    _, values = on_grid((64, 128), size=64, zeros=zeros)
    moved = values + torch.randn_like(values) * values.std() / 12
    results = [quantized(network(weight), scheme, target, effort="low") for weight in (values, moved)]
    near, anew = map(sqnr, (values, moved), map(_weight, results))
    assert near > anew + 3
    (finding,) = (finding for finding in results[0].diagnostics if finding.kind == "changed")
    assert f"are {sqnr(values, _weight(results[0])):.0f} dB from their values" in finding.reason


def test_a_budget_narrows_a_held_weight_only_if_it_must():
    (first, values), (_, others) = on_grid((128, 128), 8, 128), on_grid((128, 128), 8, 128)
    whole = quantized(model := network(values, others), "8a8w_dynamic", max_bytes=10**6)
    assert torch.equal(codes_in(whole)[0], first)
    cramped = quantized(model, "8a8w_dynamic", max_bytes=whole.report.quantized_bytes - 4000)
    assert sorted(int(codes.max()) for codes in codes_in(cramped)) == [7, 127]


def _weight(result):
    nodes = (node for node in result.module.graph.nodes if is_dequantize(node) and holds_constant(node))
    node = max(nodes, key=lambda node: stored(node.args[0]).numel())
    return node.target(*torch.fx.map_arg(node.args, stored)).flatten(1)
