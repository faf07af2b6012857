import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from opquant.analysis import intervals, thresholds
from opquant.analysis.intervals import Estimate, Sums

COUNTS = st.lists(st.tuples(st.integers(0, 50), st.integers(0, 50)), min_size=1, max_size=20)


@pytest.mark.parametrize("samples", [8, 32])
def test_intervals_hold_the_true_value_about_as_often_as_they_say(samples):
    ratios = shares = 0
    for _ in range(300):
        loudness = torch.randn(samples).mul(0.5).exp().double()  # the values of one sample share it
        errors = torch.randn(samples, 16).square().mean(1) * loudness
        _, low, high = intervals.error_ratio(errors, torch.ones(samples).double())
        ratios += low <= math.exp(0.125) <= high
        hits = torch.binomial(torch.full((samples,), 50.0), torch.rand(samples).mul(0.4).add(0.6))
        _, low, high = intervals.proportion(hits, torch.full((samples,), 50.0))
        shares += low <= 0.8 <= high
    assert 265 <= ratios < 300 and 265 <= shares < 300


@given(COUNTS)
def test_an_interval_holds_its_value_and_a_share_stays_within_its_range(pairs):
    hits, misses = torch.tensor(pairs).double().unbind(1)
    value, low, high = intervals.proportion(hits, hits + misses + 1)
    assert 0 <= low <= value <= high <= 1
    value, low, high = intervals.error_ratio(hits, misses + 1)
    assert 0 <= low <= value <= high and value == pytest.approx(float(hits.sum() / (misses + 1).sum()))


@given(st.lists(st.floats(-1e3, 1e3), min_size=1, max_size=200))
def test_sums_lose_nothing_when_samples_share_groups(values):
    sums = Sums()
    for value in values:
        sums.add(value, 1)
    totals, counts = sums.parts()
    assert len(totals) <= 64 and counts.sum() == len(values)
    assert float(totals.sum()) == pytest.approx(sum(values), abs=1e-6)


def test_eight_right_answers_prove_less_than_eight_hundred():
    few, many = (intervals.proportion(torch.ones(count), torch.ones(count)) for count in (8, 800))
    assert few.low == pytest.approx(0.676, abs=1e-3) and many.low > 0.995


@pytest.mark.parametrize(
    ("scale", "estimate", "standing"),
    [
        (thresholds.SQNR, (30, 25, 35), "sound"),
        (thresholds.SQNR, (22, 18, 26), "fair"),
        (thresholds.SQNR, (22, 8, 36), "unverified"),
        (thresholds.SQNR, (9, 5, 13), "poor"),
        (thresholds.KL, (0.001, 0.0005, 0.002), "sound"),
        (thresholds.KL, (0.01, 0.003, 0.03), "sound"),
        (thresholds.KL, (0.01, 0.001, 0.1), "fair"),
        (thresholds.KL, (0.025, 0.02, 0.03), "fair"),
        (thresholds.KL, (1.0, 0.5, 2.0), "poor"),
        (thresholds.AGREEMENT, (0.6, 0.3, 0.85), "unverified"),
        (thresholds.AGREEMENT, (0.6, 0.55, 0.65), "poor"),
        (thresholds.WINNERS, (0.875, 0.53, 0.98), "sound"),
    ],
)
def test_the_standing_of_a_figure(scale, estimate, standing):
    assert scale.figure(Estimate(*estimate)).standing == standing
