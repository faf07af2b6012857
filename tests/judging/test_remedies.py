import pytest

from opquant.judging.remedies import best_trial, wider_schemes
from opquant.targets import get_target
from tests.helpers import TARGET


@pytest.mark.parametrize(
    ("target", "present", "wider"),
    [
        (TARGET, "8a4w", ["16a4w", "16a4w_block", "8a8w", "16a8w", "fp16a8w", "16a16w", "fp16"]),
        (TARGET, "16a4w", ["16a4w_block", "16a8w", "fp16a8w", "16a16w", "fp16"]),
        (TARGET, "fp16", []),
        ("xnnpack", "8a8w", ["8a8w_dynamic"]),
        ("xnnpack", "8a8w_dynamic", []),
    ],
)
def test_wider_schemes_come_by_their_size(target, present, wider):
    target = get_target(target)
    assert [scheme.name for scheme in wider_schemes(target, target.scheme(present))] == wider


@pytest.mark.parametrize(
    ("levels", "chosen", "undrawn"),
    [([5, 19.5, 20, 40], 20, [40]), ([5, 12, 12.5, 3], 12, []), ([], None, [])],
)
def test_trials_end_at_the_first_that_is_enough_and_a_near_tie_goes_to_the_cheaper(levels, chosen, undrawn):
    trials = iter(levels)
    assert best_trial(trials, float, lambda level: level >= 20) == chosen
    assert list(trials) == undrawn
