import torch

from tests.helpers import quantized
from tests.replay.cases import looped
from tests.replay.recording import difference, recording


def test_a_replay_is_equal_unless_a_single_weight_moves():
    def case(nudge):
        model, data = looped()
        with torch.no_grad():
            model.b.weight[3, 3] += nudge
        return quantized(model, data, effort="low")

    first, again, nudged = (recording(lambda nudge=nudge: case(nudge)) for nudge in (0, 0, 0.01))
    assert not difference(first, again)
    assert "CHANGED" in difference(first, nudged)
