import pytest
import torch
from torch import nn

from opquant.planning.mask_flow import attention_scores


class Scores(nn.Module):
    def __init__(self, after):
        super().__init__()
        self.after = after

    def forward(self, queries, keys, mask):
        return self.after(queries @ keys, mask)


@pytest.mark.parametrize(
    ("after", "is_found"),
    [
        pytest.param(lambda scores, mask: (scores / 8 + mask).softmax(-1), True, id="added mask"),
        pytest.param(lambda scores, mask: (scores * 0.1).where(mask < 0, -1e9).softmax(2), True, id="written mask"),
        pytest.param(lambda scores, mask: scores.where(mask < 0, mask).softmax(2), False, id="other values written"),
        pytest.param(lambda scores, mask: scores.softmax(1), False, id="over columns"),
        pytest.param(lambda scores, mask: scores.clamp(-5, 5).softmax(-1), False, id="clamped"),
        pytest.param(lambda scores, mask: scores.transpose(1, 2).softmax(-1), False, id="transposed"),
        pytest.param(lambda scores, mask: (scores * mask).softmax(-1), False, id="times a tensor"),
        pytest.param(lambda scores, mask: (scores.softmax(-1), scores), False, id="returned too"),
    ],
)
def test_scores_are_found_only_where_a_shift_of_a_row_changes_nothing(after, is_found):
    graph = torch.export.export(Scores(after), tuple(torch.randn(2, 4, 4) for _ in range(3))).graph
    assert [node.name for node in attention_scores(graph)] == (["matmul"] if is_found else [])
