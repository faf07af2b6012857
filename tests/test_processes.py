"""Two gloo processes on loopback, under torchrun. This file is also their script."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import distributed, nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

import opquant
from tests.helpers import TARGET, Net, batches, constants, quantized, randomized

SHARDS = {"uneven": (slice(9), slice(9, None)), "empty": (slice(0), slice(None)), "same": (slice(None), slice(None))}


def job():
    torch.manual_seed(0)

    def body(s, x):
        h = s.norm(s.conv(x)).relu().mT
        return s.out((h @ h.mT).softmax(-1) @ s.value(h))

    parts = {"conv": nn.Conv1d(4, 8, 3), "norm": nn.BatchNorm1d(8), "value": nn.Linear(8, 8), "out": nn.Linear(8, 4)}
    return randomized(Net(body, **parts)), batches((4, 4, 12), count=13)


def post_training(shard):
    model, data = job()
    prepared = opquant.prepare(model, data[0], target=TARGET)
    opquant.calibrate(prepared, data[shard], progress=False)
    return [constants(convert_pt2e(prepared)), constants(quantized(model, data[shard], "8a4w", promote=0.3).module)]


def training(rank, learn):
    model, data = job()
    prepared = opquant.prepare(model.train(), data[0], target=TARGET, qat=True, learn_scales=learn)
    wrapped = nn.parallel.DistributedDataParallel(prepared)
    optimizer = torch.optim.SGD(opquant.parameter_groups(wrapped), 0.01)
    for (x,) in data:
        optimizer.zero_grad()
        wrapped(x[: 2 + rank] * (1 + 4 * rank)).square().mean().backward()
        optimizer.step()
    return constants(convert_pt2e(prepared))


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder, root = tmp_path_factory.mktemp("ranks"), Path(__file__).parent.parent
    launch = ["torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = [sys.executable, "-m", *launch, "--local-addr=127.0.0.1", "-m", "tests.test_processes", folder]
    subprocess.run(command, cwd=root, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True, timeout=300)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def test_processes_agree_with_each_other_and_with_one(ranks):
    alone = post_training(slice(None))
    for rank in ranks:
        for name in SHARDS:
            torch.testing.assert_close(rank[name], alone, rtol=1e-6, atol=0)
    torch.testing.assert_close(ranks[0]["training"], ranks[1]["training"], rtol=0, atol=0)
    # The second process's inputs are five times larger, and the range has seen them.
    assert ranks[0]["training"][0]["scales"][0] > 3 * alone[0]["scales"][0]


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    own = distributed.get_rank()
    results = {name: post_training(shards[own]) for name, shards in SHARDS.items()}
    torch.save(
        results | {"training": [training(own, learn) for learn in (False, True)]}, Path(sys.argv[1], f"{own}.pt")
    )
    distributed.destroy_process_group()
