"""ONNX files on an x86 CPU without VNNI, which Valgrind emulates. The weights are chosen to saturate a 16-bit sum."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy
import torch
from torch import nn

import opquant
from opquant.analysis.metrics import sqnr

SETTINGS = [("onnxruntime", "8a8w"), ("onnxruntime", "8a8w_dynamic"), ("htp:SM8650", "8a8w")]
# It imports no torch, which would take minutes under Valgrind.
RUN = """
import sys, numpy, onnxruntime
onnxruntime.disable_telemetry_events()
for path in sys.argv[2:]:
    numpy.save(path, onnxruntime.InferenceSession(path).run(None, {"input": numpy.load(sys.argv[1])})[0])
"""


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    convs = (nn.Conv2d(32, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 1), nn.ReLU(), nn.Conv2d(32, 32, 3, groups=32))
    model = nn.Sequential(*convs, nn.Flatten(), nn.Linear(128, 32)).eval()
    for parameter in model.parameters():
        parameter.uniform_(0.08, 0.1).mul_(torch.where(torch.rand_like(parameter) < 0.8, 1, -1))
    example = torch.rand(8, 32, 6, 6)
    with tempfile.TemporaryDirectory() as folder:
        numpy.save(data := Path(folder, "input.npy"), example)
        files, wanted = [f"{folder}/{index}.onnx" for index in range(len(SETTINGS))], []
        for file, (target, scheme) in zip(files, SETTINGS, strict=True):
            converted = opquant.quantize(model, [example], target=target, scheme=scheme, effort="low").module
            opquant.export_onnx(converted, example, file)
            wanted.append(converted(example))
        subprocess.run(["valgrind", "-q", "--tool=none", sys.executable, "-c", RUN, data, *files], check=True)
        for file, setting, graph in zip(files, SETTINGS, wanted, strict=True):
            print(*setting, f"{sqnr(graph, torch.from_numpy(numpy.load(f'{file}.npy'))):.0f} dB from the graph")


if __name__ == "__main__":
    main()
