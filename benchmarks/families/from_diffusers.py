"""Families from diffusers."""

from typing import Any

import diffusers
import torch
from torch import nn

from benchmarks.families.family import Called, Family, Inputs, noise

_WIDTHS = {"block_out_channels": (16, 32), "layers_per_block": 1, "norm_num_groups": 4}
_AUTOENCODER = _WIDTHS | {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
_LATENTS = (1, 4, 8, 8)


def _family(name: str, call: Any, inputs: Inputs, task: str = "Diffusion", **settings: Any) -> Family:
    def build() -> nn.Module:
        return Called(getattr(diffusers, name)(**settings), call)

    return Family(task, build, inputs)


def _denoising(condition: Inputs = tuple) -> Inputs:
    """Return a function that draws latents, one of a thousand time steps, and what `condition` draws."""
    return lambda: (torch.randn(_LATENTS), torch.randint(1000, (1,)), *condition())


def _sample(model: Any, *inputs: Any) -> torch.Tensor:
    return model(*inputs).sample


def _decoded(model: Any, latents: torch.Tensor) -> torch.Tensor:
    return model.decode(latents).sample


FAMILIES = {
    "unet": _family(
        "UNet2DModel",
        _sample,
        _denoising(),
        **_WIDTHS,
        in_channels=4,
        out_channels=4,
        down_block_types=("DownBlock2D",) * 2,
        up_block_types=("UpBlock2D",) * 2,
    ),
    "conditional_unet": _family(
        "UNet2DConditionModel",
        _sample,
        _denoising(noise((1, 6, 32))),
        **_WIDTHS,
        down_block_types=("DownBlock2D",) * 2,
        up_block_types=("UpBlock2D",) * 2,
        cross_attention_dim=32,
        attention_head_dim=2,
    ),
    "dit": _family(
        "DiTTransformer2DModel",
        _sample,
        _denoising(lambda: (torch.randint(10, (1,)),)),
        num_attention_heads=2,
        attention_head_dim=16,
        num_layers=1,
        sample_size=8,
        num_embeds_ada_norm=10,
    ),
    "vae_encoder": _family(
        "AutoencoderKL",
        lambda model, image: model.encode(image).latent_dist.mode(),
        noise((1, 3, 16, 16)),
        **_AUTOENCODER,
    ),
    "vae_decoder": _family("AutoencoderKL", _decoded, noise(_LATENTS), **_AUTOENCODER),
    "tiny_autoencoder": _family(
        "AutoencoderTiny",
        _decoded,
        noise(_LATENTS),
        **{f"{side}_block_out_channels": (16, 16) for side in ("encoder", "decoder")},
        num_encoder_blocks=(1, 1),
        num_decoder_blocks=(1, 1),
    ),
    "oobleck": _family(
        "AutoencoderOobleck",
        _decoded,
        noise((1, 8, 16)),
        "Audio codec",
        encoder_hidden_size=16,
        downsampling_ratios=[4],
        channel_multiples=[2],
        decoder_channels=16,
        decoder_input_channels=8,
    ),
}
