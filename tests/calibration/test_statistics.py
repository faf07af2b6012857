import torch
from hypothesis import given
from hypothesis import strategies as st

from opquant.calibration import histogram, storage
from opquant.calibration.statistics import Calibration, Statistics


def seen(values):
    low, high = map(float, values.aminmax())
    return Statistics(low, high, 1, values.numel(), (low, high), counts=histogram.count(values))


@given(st.lists(st.integers(1, 50), min_size=1, max_size=6), st.randoms(use_true_random=False), st.integers(0, 99))
def test_statistics_merge_in_any_order_and_survive_storage(sizes, random, seed):
    values = torch.randn(sum(sizes), generator=torch.Generator().manual_seed(seed))
    parts = [Calibration({"x": seen(part)}) for part in values.split(sizes)]
    random.shuffle(parts)
    total, whole = (
        storage.to_calibration(storage.from_calibration(sum(parts, Calibration()))).tensors["x"],
        seen(values),
    )
    assert (total.low, total.high, total.total, total.batches) == (whole.low, whole.high, whole.total, len(sizes))
    assert torch.equal(total.counts, whole.counts)
