import pytest
import torch
from torch import nn

import opquant
from opquant.core.process_group import ProcessGroup
from opquant.engine.objective import Objective, Term
from opquant.engine.samples import Sample
from tests.helpers import TARGET, Net, batches, export

PADDING = torch.tensor([[False, False, False, False, True, True]])


def padded(key=0):
    sample = Sample()
    sample.padding, sample.key = PADDING, key
    return sample


def reference_for(output, poolable):
    return Objective([padded()], [Term(poolable=poolable)], ProcessGroup()).measured(lambda _: [[output]])


@pytest.mark.parametrize(("poolable", "factor"), [(False, 1), (True, 4)])
def test_an_error_that_the_tokens_share_counts_more_where_they_may_be_pooled(poolable, factor):
    output = torch.randn(1, 6, 8)
    reference = reference_for(output, poolable)
    shared, own, at_padding = (
        reference.loss(lambda _, signs=signs: [[output + torch.tensor(signs)[:, None]]])
        for signs in ([1, 1, 1, 1, 0, 0], [1, -1, 1, -1, 0, 0], [0, 0, 0, 0, 2, 0])
    )
    assert shared == pytest.approx(factor * own, rel=1e-4)
    assert at_padding == pytest.approx(own / 100, rel=1e-4)


@pytest.mark.parametrize("poolable", [False, True])
def test_projections_estimate_the_error(poolable):
    output, noise = torch.randn(1, 6, 8), torch.randn(1, 6, 8) + 1
    reference = reference_for(output, poolable)
    along = torch.stack([(reference.probe(padded(key), [output])[0] * noise).sum() for key in range(2000)])
    assert float(along.square().mean()) == pytest.approx(reference.loss(lambda _: [[output + noise]]), rel=0.1)


def test_hidden_states_may_be_pooled_and_scores_may_not():
    model = Net(lambda s, x: (s.head(h := s.norm(x)), h, h), norm=nn.LayerNorm(8), head=nn.Linear(8, 8))
    data = batches((2, 6, 8))
    tuner = opquant.Tuner(export(model, data[0]), opquant.OpQuantizer(TARGET), data, progress=False)
    assert [term.poolable for term in tuner._bench.objective.terms[:3]] == [False, True, True]


@pytest.mark.parametrize(("width", "pooled", "sees_padding"), [(8, True, True), (8, False, True), (6, True, False)])
def test_a_pooled_vector_as_wide_as_the_tokens_are_many_is_not_taken_for_them(width, pooled, sees_padding):
    def attend(s, x, mask):
        tokens = torch.softmax(x @ x.mT + mask, -1) @ s.value(x)
        return tokens.mean(1 if pooled else 2)

    mask = torch.where(PADDING, -1e4, 0.0)[:, None]
    data = [(x, mask) for (x,) in batches((1, 6, 8))]
    graph = export(Net(attend, value=nn.Linear(8, width)), data[0])
    tuner = opquant.Tuner(graph, opquant.OpQuantizer(TARGET), data, progress=False)
    assert (tuner._bench.fit[0].padding is not None) == sees_padding
