"""Keeping a run independent of the caller's torch settings, and those settings unchanged by the run."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import backends


@contextlib.contextmanager
def isolated(seed: int) -> Iterator[None]:
    """Run with a fixed seed and without autocast, gradients or TF32, and then restore the caller's settings."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        keeping_generators(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
        full_precision(),
        contextlib.ExitStack() as undo,
    ):
        for name, setting in {"enabled": True, "deterministic": True, "benchmark": False}.items():
            undo.callback(setattr, backends.cudnn, name, getattr(backends.cudnn, name))
            setattr(backends.cudnn, name, setting)
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(seed)
        yield


def keeping_generators() -> contextlib.AbstractContextManager[None]:
    """Return a context that restores the random generators. Unlike a bare `fork_rng`, it does not start CUDA."""
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    return torch.random.fork_rng(devices, device_type="cuda")


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Compute float32 products in float32, where the caller lets a GPU use TF32 or a CPU bfloat16.

    torch has older switches and newer ones, and raises when it reads an older one that disagrees. So both are set.
    """
    mkldnn: Any = backends.mkldnn
    cudnn: Any = backends.cudnn
    ops = [backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn]
    precisions = [op.fp32_precision for op in ops]
    of_matmul = _older(torch.get_float32_matmul_precision, "highest")
    of_cudnn = _older(lambda: cudnn.allow_tf32, True)
    try:
        torch.set_float32_matmul_precision("highest")
        cudnn.allow_tf32 = False
        for op in ops:
            op.fp32_precision = "ieee"
        yield
    finally:
        torch.set_float32_matmul_precision(of_matmul)
        cudnn.allow_tf32 = of_cudnn
        for op, precision in zip(ops, precisions, strict=True):
            op.fp32_precision = "none"  # then it follows its backend, which is where its value may have come from
            if op.fp32_precision != precision:
                op.fp32_precision = precision


def _older(read: Callable[[], Any], default: Any) -> Any:
    """Return the value of an older switch. It cannot be read once the caller has set only the newer ones."""
    try:
        return read()
    except RuntimeError:
        return default
