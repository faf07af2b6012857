"""Do common architectures lower whole? The torchvision ones are untrained, so only the partition is of interest."""

import argparse
import functools
from collections.abc import Callable

import torch
import torchvision
import transformers
from torch import Tensor, nn

import opquant
from benchmarks.quantizers import TARGET, convert


def _vision(name: str, **settings: object) -> tuple[nn.Module, Tensor]:
    model = torchvision.models.get_model(name, weights=None, **settings)
    # Without true statistics, an untrained model's activations vanish with depth.
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(2, 3, 224, 224))
    return model, torch.randn(1, 3, 224, 224)


MODELS: dict[str, Callable[[], tuple[nn.Module, Tensor]]] = {
    **{
        name: functools.partial(_vision, name)
        for name in ("mobilenet_v3_large", "efficientnet_b0", "convnext_tiny", "vit_b_16")
    },
    "deeplabv3_resnet50": functools.partial(_vision, "deeplabv3_resnet50", weights_backbone=None),
    "whisper_encoder": lambda: (
        transformers.AutoModel.from_pretrained("openai/whisper-tiny").encoder,
        torch.randn(1, 80, 3000),
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--scheme", default="8a8w")
    args = parser.parse_args()
    for name in args.models:
        torch.manual_seed(0)
        model, example = MODELS[name]()
        quantizer = opquant.OpQuantizer(TARGET, args.scheme)
        program = opquant.lower(convert(model.eval(), [(example,)], quantizer), example, target=TARGET)
        ops = sorted({fallback.op for fallback in program.fallbacks})
        print(
            f"{name:<20} delegates {program.delegates}  CPU ops {ops}  diagnostics {len(quantizer.diagnostics)}",
            flush=True,
        )


if __name__ == "__main__":
    main()
