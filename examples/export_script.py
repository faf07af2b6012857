"""An export script on stock torchao: `python examples/export_script.py model.pte`."""

import sys

import torch
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import opquant

TARGET = "htp:SM8650"


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, 16, 3, padding=1)
        self.norm = nn.BatchNorm2d(16)
        self.body = nn.Sequential(nn.ReLU(), nn.Conv2d(16, 32, 3, stride=2), nn.ReLU(), nn.AdaptiveAvgPool2d(1))
        self.head = nn.Linear(32, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features = self.stem(images)
        return self.head(self.body(self.norm(features) + features).flatten(1))


torch.manual_seed(0)
model = Classifier().eval()
example = (torch.randn(1, 3, 32, 32),)

quantizer = opquant.OpQuantizer(TARGET, "8a8w")
quantizer.set_module_name("head", "16a8w")

# torchao would fold the norm into the stem and so change what the sum reads. fold_norms gets there first.
graph = opquant.fold_norms(torch.export.export(model, example).module())
prepared = prepare_pt2e(graph, quantizer)
for _ in range(16):
    prepared(torch.randn(1, 3, 32, 32))  # real inputs go here
converted = convert_pt2e(prepared)

for diagnostic in quantizer.diagnostics + opquant.validate(converted, TARGET):
    print(diagnostic)

program = opquant.lower(converted, example, target=TARGET)
program.save(sys.argv[1] if len(sys.argv) > 1 else "out/model.pte")
error = (program.run(*example) - model(*example)).abs().max()
print(f"CPU ops: {len(program.fallbacks)}; largest error on the simulator: {error:.4f}")
