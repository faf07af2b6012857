"""FSDP2 in two gloo processes on loopback. This file is also their script."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import distributed, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

import opquant
from opquant.analysis.metrics import sqnr
from tests.helpers import TARGET, batches, constants

BLOCKS = ("blocks.0.0", "blocks.0", "blocks.1")  # one inside another, and one that is called twice
WAYS = {"whole": (), "by block": BLOCKS}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.ReLU()) for _ in range(2))
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        x = x + self.blocks[0](x)
        return self.head(self.blocks[1](self.blocks[1](x)))


def trained(paths=None, **settings):
    """Without `paths`, in one process on whole batches. It notes if the last block is whole during the first."""
    torch.manual_seed(0)
    data, was_whole = batches((8, 8), count=6), []
    prepared = opquant.prepare(Model(), data[0], target=TARGET, qat=True, learn_scales=True)
    if paths is not None:
        mesh = init_device_mesh("cpu", (2,))
        for path in (*paths, ""):
            fully_shard(prepared.get_submodule(path), mesh=mesh, **settings)
        prepared.get_submodule("blocks.0").register_forward_hook(
            lambda *_: was_whole.append(not isinstance(prepared.get_parameter("blocks.1.0.weight"), DTensor))
        )
    optimizer = torch.optim.SGD(opquant.parameter_groups(prepared), 0.01)
    for step, (x,) in enumerate(data):
        opquant.freeze_ranges(prepared, step == 4)
        optimizer.zero_grad()
        prepared(x if paths is None else x.chunk(2)[distributed.get_rank()]).square().mean().backward()
        optimizer.step()
    with torch.no_grad():
        prepared.eval()(x)
    converted = convert_pt2e(prepared)
    return {"code": converted.code, "constants": constants(converted), "output": converted(x), "was whole": was_whole}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder, root = tmp_path_factory.mktemp("ranks"), Path(__file__).parents[2]
    launch = ["torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = [sys.executable, "-m", *launch, "--local-addr=127.0.0.1", "-m", "tests.training.test_sharding", folder]
    subprocess.run(command, cwd=root, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True, timeout=600)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def test_sharded_training_converts_to_the_graph_of_one_process(ranks):
    alone = trained()
    for way in WAYS:
        first, second = (rank[way] for rank in ranks)
        assert first["code"] == second["code"]
        torch.testing.assert_close(first["constants"], second["constants"], rtol=0, atol=0)
        torch.testing.assert_close(first["constants"], alone["constants"], rtol=1e-4, atol=0)
    assert ranks[0]["by block"]["was whole"] == [False] * 7
    assert sqnr(alone["output"], ranks[0]["bfloat16"]["output"]) > 20


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    results = {way: trained(paths) for way, paths in WAYS.items()}
    results["bfloat16"] = trained(BLOCKS, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
    torch.save(results, Path(sys.argv[1], f"{distributed.get_rank()}.pt"))
    distributed.destroy_process_group()
