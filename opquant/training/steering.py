"""The functions that a training script calls. Each takes the prepared model, or a wrapper of it such as DDP."""

from typing import Any

from torch import nn

from opquant.core.errors import QuantizationError
from opquant.training.control import Control


def parameter_groups(model: nn.Module, scale_lr: float | None = None) -> list[dict[str, Any]]:
    """Return an optimizer's parameter groups: the model's own parameters, and the learned scales with no weight decay.

    Scales are learned as logarithms, so `scale_lr` is a relative change per step. By default it is the optimizer's.
    """
    scales = dict.fromkeys(parameter for control in _controls(model) for parameter in control.parameters())
    weights = [parameter for parameter in model.parameters() if parameter not in scales]
    rate = {} if scale_lr is None else {"lr": scale_lr}
    return [{"params": weights}, *([{"params": list(scales), "weight_decay": 0.0, **rate}] if scales else [])]


def freeze_ranges(model: nn.Module, frozen: bool = True) -> None:
    """Hold all scales where they are, tracked or learned, while the weights go on training."""
    for control in _controls(model):
        control.enable_observer(not frozen)


def freeze_norms(model: nn.Module, frozen: bool = True) -> None:
    """Make the batch norms use their running statistics and keep them. Their gains and shifts go on training."""
    for control in _controls(model):
        control.enable_norms(not frozen)


def _controls(model: nn.Module) -> list[Control]:
    controls = (
        [module for module in model.modules() if isinstance(module, Control)] if isinstance(model, nn.Module) else []
    )
    if not controls:
        raise QuantizationError(
            "This model is not prepared for training. Pass what opquant.prepare(..., qat=True) returns."
        )
    return controls
