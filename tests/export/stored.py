"""The stored sample of the newest format of a saved result. `python -m tests.export.stored` writes it again."""

from pathlib import Path

import torch
from torch import nn

from tests.helpers import Net, quantized

FOLDER = Path(__file__).parent / "result_2"


def model():
    """Its weights come from a formula, so that they are the same with any random generator."""

    def body(self, ids, mask, gain):
        hidden = self.table(ids) * mask.unsqueeze(-1)
        return self.fc(hidden[:, -32:] if ids.shape[1] > 32 else hidden).mean(1) * gain

    net = Net(body, table=nn.Embedding(10, 8), fc=nn.Linear(8, 4))
    for parameter in net.parameters():
        parameter.data = torch.arange(parameter.numel()).mul(1.7).sin().view_as(parameter)
    return net


def batches():
    return [
        (
            torch.arange(2 * length).view(2, length) * 7 % 10,
            (torch.arange(length) < torch.tensor([[length], [3]])).float(),
            1 + torch.arange(8).add(length).sin().view(2, 4) / 2,
        )
        for length in range(6, 12)
    ]


def write(folder=FOLDER):
    quantized(model(), batches(), target="xnnpack", effort="low", observer="minmax").save(folder)


if __name__ == "__main__":
    write()
