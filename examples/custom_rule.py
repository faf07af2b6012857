"""A rule for an operator of one's own, which the backend runs at 8 bits only."""

from collections.abc import Iterator

import torch
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import opquant
from opquant.rules import OpQuantRule, PlannedOp, unary


@torch.library.custom_op("acme::swish", mutates_args=())
def swish(x: torch.Tensor) -> torch.Tensor:
    return x * torch.sigmoid(x)


swish.register_fake(torch.empty_like)


def eight_bits_only(op: PlannedOp) -> Iterator[str]:
    if op.output.bits != 8:
        yield "Swish takes 8-bit activations only"


rule = OpQuantRule([torch.ops.acme.swish.default], "Swish", annotate_fn=unary, validate_fn=eight_bits_only)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Linear(16, 32)
        self.head = nn.Sequential(nn.Linear(32, 4))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(swish(self.body(x)))


torch.manual_seed(0)
model = Model().eval()
example = (torch.randn(64, 16),)

quantizer = opquant.OpQuantizer("htp:SM8650", "16a8w", rules=[rule], strict=False)
quantizer.set_module_name("head.*", "8a8w")
prepared = prepare_pt2e(opquant.fold_norms(torch.export.export(model, example).module()), quantizer)
for _ in range(8):
    prepared(torch.randn(64, 16))
converted = convert_pt2e(prepared)

# The rule refused 16 bits, so the solver gave this one op 8 and says so.
for diagnostic in quantizer.diagnostics:
    print(diagnostic)
print(f"Largest error: {(converted(*example) - model(*example)).abs().max():.4f}")
