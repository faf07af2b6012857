"""Joining what the observers of several processes have seen."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from opquant.core.errors import QuantizationError
from opquant.core.team import Team
from opquant.observers.activation import ActivationObserver
from opquant.observers.masks import SoftmaxInput

_JOINS: dict[str, Callable[[Tensor, int], Tensor]] = {
    **dict.fromkeys(("low", "lowest_peak"), torch.amin),
    **dict.fromkeys(("high", "width", "beyond", "saw_empty_row"), torch.amax),
    **dict.fromkeys(("batches", "total", "extreme_sums", "counts"), torch.sum),
}


def merge(modules: Iterable[nn.Module], team: Team) -> None:
    """Give each member the statistics that one process would have after all their batches."""
    if team.size == 1:
        return
    parts = [part for part in dict.fromkeys(modules) if isinstance(part, SoftmaxInput) or varies(part)]
    if any(getattr(part, "delegate", None) is not None for part in parts):
        raise QuantizationError(
            "A torchao observer's statistics cannot be joined across processes. "
            "Use one of opquant's observers, or pass distributed=False."
        )
    buffers = [pair for part in parts for pair in part.named_buffers(recurse=False)]
    everyone = team.gather([buffer.cpu() for _, buffer in buffers])
    for (name, buffer), *each in zip(buffers, *everyone, strict=True):
        buffer.copy_(_JOINS[name](torch.stack(each), 0))


def varies(module: nn.Module) -> bool:
    return isinstance(module, ActivationObserver) and not module.constant
