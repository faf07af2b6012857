"""What a family is, and how its model gets weights through which a signal survives."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Inputs = Callable[[], tuple[Any, ...]]

_LAYERS = (nn.Linear, nn.modules.conv._ConvNd)
_NORM_BATCHES = 16  # each is one sample, and the smallest feature maps have only four pixels


class Family(NamedTuple):
    """One architecture: what it is for, a function that builds it, and one that draws its inputs.

    A model that `is_deep` has no setting for its depth, and so loses its repeated blocks once it is built.
    """

    task: str
    build: Callable[[], nn.Module]
    inputs: Inputs
    is_deep: bool = False


class Called(nn.Module):
    """A model together with the way to call it: `call(model, *inputs)` returns the tensors that an app would read."""

    def __init__(self, model: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs: Any) -> Any:
        return self.call(self.model, *inputs)


def noise(*shapes: tuple[int, ...]) -> Inputs:
    """Return a function that draws one normal tensor of each shape."""
    return lambda: tuple(torch.randn(shape) for shape in shapes)


def _drop_repeats(model: nn.Module, inputs: tuple[Any, ...]) -> None:
    """Drop each block that keeps its input's shape, except for the first of its kind.

    A random network with batch norms magnifies any error by about 1.5 dB per layer, as a trained one does not.
    """
    keeping_shape: list[nn.Module] = []

    def note(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if len(args) == 1 and not kwargs and isinstance(result, Tensor) and result.shape == args[0].shape:
            keeping_shape.append(block)

    stages = [part for part in model.modules() if isinstance(part, nn.Sequential | nn.ModuleList)]
    places = {block: (stage, name) for stage in stages for name, block in stage.named_children() if _is_block(block)}
    hooks = [block.register_forward_hook(note, with_kwargs=True) for block in places]
    model(*inputs)
    for hook in hooks:
        hook.remove()
    kinds = set()
    for block in dict.fromkeys(keeping_shape):
        if (kind := (type(block), frozenset(map(type, block.modules())))) in kinds:
            setattr(*places[block], nn.Identity().eval())
        kinds.add(kind)


def _is_block(part: nn.Module) -> bool:
    layers = [layer for layer in part.modules() if isinstance(layer, _LAYERS)]
    return len(layers) > 1 and type(part) is not nn.Sequential


@torch.no_grad()
def built(family: Family) -> nn.Module:
    """Build the model with layers of a gain near one, and batch norms that know their input's statistics.

    With the libraries' own initializations the signal dies out or a branch starts at zero, which would hide faults.
    """
    torch.manual_seed(0)
    model = family.build().eval()
    if family.is_deep:
        _drop_repeats(model, family.inputs())
    for part in model.modules():
        _initialize(part)
    norms = [part for part in model.modules() if isinstance(part, nn.modules.batchnorm._BatchNorm)]
    hooks = [norm.register_forward_pre_hook(_Statistics()) for norm in norms]
    for _ in range(_NORM_BATCHES if norms else 0):
        model(*family.inputs())
    for hook in hooks:
        hook.remove()
    return model


def _initialize(part: nn.Module) -> None:
    if isinstance(part, _LAYERS) and not nn.utils.parametrize.is_parametrized(part):
        part.weight.normal_(0, part.weight[0].numel() ** -0.5)
        if part.bias is not None:
            part.bias.normal_(0, 0.1)
    elif isinstance(part, nn.Embedding):
        part.weight.normal_(0, 0.5)
    elif isinstance(part, nn.modules.batchnorm._BatchNorm) and part.affine:
        part.weight.uniform_(0.5, 1)


class _Statistics:
    """A hook that gives a batch norm the mean and mean variance of all that it has read, also from one value each."""

    def __init__(self) -> None:
        self._seen: list[Tensor] = []

    def __call__(self, norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self._seen.append(inputs[0].transpose(0, 1).flatten(1))
        values = torch.cat(self._seen, 1)
        norm.running_mean.copy_(values.mean(1))
        norm.running_var.fill_(float(values.var()))
