"""Each op in a .tflite file, on all of the interpreter's kernels."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves

import opquant
import opquant.testing
from opquant.analysis.metrics import sqnr
from opquant.targets.litert.builder import Builder
from opquant.targets.litert.lowering import KERNELS
from opquant.testing import conformance
from tests.cases import CASES
from tests.helpers import SideBySide, below, stock
from tests.targets.litert.cases import OWN

FLOORS = {"fp32": 90, "8a8w": 33, "16a8w": 50, "8a8w_dynamic": 33}


@torch.no_grad()
def scores(cases, scheme, kernels):
    """Return each case's worst SQNR against its graph."""
    module, inputs = SideBySide(model for model, _ in cases.values()), tuple(own for _, own in cases.values())
    if scheme != "fp32":
        module = stock(module, [copy.deepcopy(inputs)], opquant.OpQuantizer("litert", scheme))
    wanted, worst = module(*copy.deepcopy(inputs)), dict.fromkeys(cases, torch.inf)
    for own in kernels:
        program = opquant.lower(module, copy.deepcopy(inputs), target="litert", verify=False, kernels=own)
        for name, *pair in zip(cases, wanted, program.run(*copy.deepcopy(inputs)), strict=True):
            for expected, got in zip(*map(tree_leaves, pair), strict=True):
                assert (got.shape, got.dtype) == (expected.shape, expected.dtype), name
                assert scheme != "fp32" or got.is_floating_point() or torch.equal(got, expected), name
                worst[name] = min(worst[name], sqnr(expected, got))
    return worst


def test_float_ops_are_exact():
    assert not below(scores(OWN, "fp32", KERNELS[:1]), FLOORS["fp32"])


@pytest.mark.long
@pytest.mark.parametrize("scheme", FLOORS)
def test_ops_match_their_graph_on_all_kernels(scheme):
    assert not below(scores(OWN, scheme, KERNELS), FLOORS[scheme])


@pytest.mark.long
@pytest.mark.parametrize("scheme", ["fp32", "8a8w"])
def test_rewritten_ops_match_their_graph(scheme):
    assert not below(scores(CASES, scheme, KERNELS[:1]), FLOORS[scheme])


@pytest.mark.long
def test_every_row_conforms_on_all_kernels(tmp_path, capsys):
    assert not conformance.main(["--target", "litert", "--jobs", "1", "--results", str(tmp_path / "results.json")])
    assert "compiled" not in capsys.readouterr().out


@pytest.mark.long
def test_generated_models_have_no_silent_failure():
    outcome = opquant.testing.sweep("litert", range(12), schemes=["8a8w", "16a8w", "8a4w_dynamic"], shrink=0)
    assert not outcome.silent, outcome


@st.composite
def shapes_of_72(draw):
    sizes = [1] * draw(st.integers(1, 6))
    for factor in (2, 2, 2, 3, 3):
        sizes[draw(st.integers(0, len(sizes) - 1))] *= factor
    return sizes


@given(st.lists(shapes_of_72(), min_size=1, max_size=4), st.randoms())
def test_a_view_holds_what_torch_s_reshapes_and_permutations_give(shapes, random):
    builder, wanted = Builder(), torch.arange(72)
    view = builder.constant(wanted)
    for shape in shapes:
        axes = random.sample(range(len(shape)), len(shape))
        view, wanted = builder.reshaped(view, shape).permuted(axes), wanted.reshape(shape).permute(axes)
    order = random.sample(range(wanted.dim()), wanted.dim())
    assert torch.equal(builder.stored(view, order).data, wanted.permute(order))
