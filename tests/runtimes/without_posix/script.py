"""A user's script on a system that lacks what Windows lacks. It has no `__main__` guard, on purpose.

`sitecustomize.py` beside it takes those things away, from the script's children too.
"""

import os
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

import opquant
from opquant.analysis.metrics import sqnr
from opquant.api.program_files import open_program

folder = Path(sys.argv[1])
with (folder / "starts").open("a", encoding="utf-8") as starts:
    starts.write("x")
assert not hasattr(os, "fork")
warnings.filterwarnings("error", category=EncodingWarning, module="opquant")


class Scores(NamedTuple):
    logits: torch.Tensor


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(10, 16), nn.Linear(16, 8)

    def forward(self, ids, x):
        return Scores(self.head(self.table(ids) + x))


torch.manual_seed(0)
model, data = Model().eval(), [(torch.randint(10, (1, 6)), torch.randn(1, 6, 16)) for _ in range(8)]
files = {"xnnpack": "x.pte", "tosa": "t.pte", "ethos-u:u55-128": "e.pte", "onnxruntime": "o.onnx", "litert": "l.tflite"}
for target, file in files.items():
    settings = {"target": target, "scheme": "8a8w", "effort": "low", "progress": False}
    opquant.quantize(model, data, **settings, work_dir=folder / f"work {target}").save(folder / "résultat")
    program = opquant.load(folder / "résultat").lower(data[0], timed=target in ("xnnpack", "onnxruntime", "litert"))
    assert not [finding for finding in program.diagnostics if finding.kind == "departure"], target
    assert program.report.program.verified, target
    for _ in range(2):
        program.save(folder / file)
    if not target.startswith("ethos"):
        (logits,) = open_program(folder / file).run(*data[1])
        assert sqnr(model(*data[1]).logits, logits) > 25, target
