"""Keeping a run independent of the caller's torch settings, and those settings unchanged by the run."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def isolated(seed: int) -> Iterator[None]:
    """Run with a fixed seed and without autocast, gradients or TF32, and then restore the caller's settings."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
        torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False),
    ):
        torch.default_generator.manual_seed(seed)
        yield
