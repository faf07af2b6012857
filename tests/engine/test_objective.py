import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import opquant
from opquant.analysis.losses import Cosine, KLDivergence, SquaredError
from opquant.core.process_group import ProcessGroup
from opquant.engine.objective import Objective, OwnObjective, Term
from opquant.engine.samples import Sample
from tests.helpers import TARGET, Net, batches, export

PADDING = torch.tensor([[False, False, False, False, True, True]])


def padded(key=0):
    sample = Sample()
    sample.padding, sample.key = PADDING, key
    return sample


def reference_for(output, loss):
    return Objective([padded()], [Term(0, loss)], ProcessGroup()).measured(lambda _: [[output]])


@pytest.mark.parametrize(("loss", "factor"), [(SquaredError(), 1), (Cosine(), 4)])
def test_an_error_that_the_tokens_share_counts_more_where_they_may_be_pooled(loss, factor):
    output = torch.eye(8)[0].expand(1, 6, 8)
    reference = reference_for(output, loss)
    shared, own, at_padding = (
        reference.loss(lambda _, signs=signs: [[output + 1e-3 * torch.tensor(signs)[:, None] * torch.eye(8)[1]]])
        for signs in ([1, 1, 1, 1, 0, 0], [1, -1, 1, -1, 0, 0], [0, 0, 0, 0, 2, 0])
    )
    assert shared == pytest.approx(factor * own, rel=1e-3)
    assert at_padding == pytest.approx(own / 100, rel=1e-3)


@pytest.mark.parametrize("loss", [SquaredError(), Cosine(), KLDivergence(), KLDivergence(1, 2.0)])
def test_projections_estimate_the_error(loss):
    output, noise = torch.randn(1, 6, 8), (torch.randn(1, 6, 8) + 1) / 50
    reference = reference_for(output, loss)
    along = torch.stack([(reference.probe(padded(key), [output])[0] * noise).sum() for key in range(1000)])
    assert float(along.square().mean()) == pytest.approx(reference.loss(lambda _: [[output + noise]]), rel=0.15)


@given(st.integers(2, 400), st.floats(0.01, 1), st.integers(0, 99))
def test_the_divergence_is_torchs_and_ignores_a_shift(classes, size, seed):
    logits, noise = torch.randn(2, 5, classes, generator=torch.Generator().manual_seed(seed))
    logits, loss = logits * 4, KLDivergence()
    found = loss.noise(loss.reference(Sample(), logits), Sample(), logits + size * noise + 3) / 2
    logs = [each.double().log_softmax(1) for each in (logits + size * noise, logits)]
    assert found == pytest.approx(float(nn.functional.kl_div(*logs, reduction="sum", log_target=True)), rel=0.02)


def test_the_projections_of_a_function_follow_its_curvature():
    output, gains = torch.randn(1, 6, 8), torch.arange(8.0)
    own = OwnObjective(
        [padded()], [Term(0)], ProcessGroup(), function=lambda a, b: ((a[0] - b[0]) * gains).square().sum()
    )
    (direction,) = own.measured(lambda _: [[output]]).probe(padded(), [output])
    torch.testing.assert_close(direction.abs(), gains.expand(1, 6, 8), rtol=1e-3, atol=1e-3)


def prototypes(classes):
    """A classifier, and inputs that each lie near one class."""
    head = nn.Linear(32, classes, bias=False)
    head.weight.data -= head.weight.data.mean(0)
    near = nn.functional.normalize(head.weight.data) / head.weight.data.norm(dim=1, keepdim=True)
    return head.eval(), [(8 * near[torch.randint(classes, (8,))] + torch.randn(8, 32) / 2,) for _ in range(6)]


@pytest.mark.parametrize("classes", [2, 100])
def test_the_default_objective_fits_each_output_and_says_why(classes):
    head, data = prototypes(classes)
    parts = {"head": head, "norm": nn.LayerNorm(32), "box": nn.Linear(32, 4)}
    model = Net(lambda s, x: {"scores": s.head(x), "vector": s.norm(x), "boxes": 30 * s.box(x)}, **parts)
    report = opquant.quantize(model, data, target=TARGET, progress=False).report
    assert re.fullmatch(r"kl for scores \(.+\); cosine for vector \(.+\); mse for boxes \(.+\)", report.objective)
    assert report.objective in str(report)


def test_a_function_gets_the_outputs_as_the_model_returns_them_and_steers_the_steps():
    model = Net(lambda s, x: {"y": s.fc(x)}, fc=nn.Linear(32, 2))
    data = [(torch.randn(64, 32) * torch.logspace(-2, 0, 32),) for _ in range(6)]

    def first_column(wanted, got):
        return (wanted["y"] - got["y"])[:, 0].square().mean()

    settings = {"target": TARGET, "scheme": "16a4w", "progress": False}
    result = opquant.quantize(model, data, objective=first_column, **settings)
    measured = -10 * torch.stack([first_column(model(*each), result.module(*each)) for each in data]).mean().log10()
    assert [step.after for step in result.report.steps if step.kept][-1] == pytest.approx(measured.item(), abs=1.5)
    with pytest.raises(opquant.QuantizationError, match="Pass it as objective="):
        opquant.quantize(model, data, recipe=result.recipe)


def test_a_function_without_gradients_still_judges_the_steps():
    def in_numpy(wanted, got):
        return abs(wanted.numpy() - got.numpy()).mean()

    model, data = nn.Linear(8, 8).eval(), batches((16, 8), count=6)
    report = opquant.quantize(model, data, target=TARGET, objective=in_numpy, progress=False).report
    assert 40 > report.steps[-1].before > 20


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        ("kld", "Did you mean 'kl'"),
        (3, "or a function"),
        (lambda a, b: torch.nan, "Make it finite"),
        (lambda a, b: a - b, "must return one number"),
    ],
)
def test_a_bad_objective_is_named(objective, message):
    with pytest.raises(opquant.QuantizationError, match=message):
        opquant.quantize(nn.Linear(4, 4).eval(), batches((2, 4)), target=TARGET, objective=objective, progress=False)


@pytest.mark.parametrize(("width", "pooled", "sees_padding"), [(8, True, True), (8, False, True), (6, True, False)])
def test_a_pooled_vector_as_wide_as_the_tokens_are_many_is_not_taken_for_them(width, pooled, sees_padding):
    def attend(s, x, mask):
        tokens = torch.softmax(x @ x.mT + mask, -1) @ s.value(x)
        return tokens.mean(1 if pooled else 2)

    mask = torch.where(PADDING, -1e4, 0.0)[:, None]
    data = [(x, mask) for (x,) in batches((1, 6, 8))]
    graph = export(Net(attend, value=nn.Linear(8, width)), data[0])
    tuner = opquant.Tuner(graph, opquant.OpQuantizer(TARGET), data, progress=False)
    assert (tuner._runner.simulation.context.fit[0].padding is not None) == sees_padding
