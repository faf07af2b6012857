"""Mixtures of experts as plain linear layers, which can be quantized and have a fixed graph."""

from typing import Any

import torch
from torch import Tensor, nn

# Inner channels in one pair of layers. Fewer would give more layers to lower, and GPTQ's cost grows with their square.
_WIDEST = 4096


class DenseExperts(nn.Module):
    """Computes every expert for every token, and gives those that the router has not chosen a share of zero.

    Several experts stand side by side in one pair of layers. An expert's share is applied before its second layer, so
    calibration weighs each token by how much that expert counts for it. `stacked` is a module of transformers' experts
    interface, which this one takes the weights from.
    """

    def __init__(self, stacked: Any) -> None:
        super().__init__()
        first = "gate_up_proj" if stacked.has_gate else "up_proj"
        up, down, up_bias, down_bias = (
            _taken(stacked, name) for name in (first, "down_proj", f"{first}_bias", "down_proj_bias")
        )
        up, down = (up.mT, down.mT) if stacked.is_transposed else (up, down)
        self.count, self._size, self.gating = len(up), max(_WIDEST // down.shape[2], 1), stacked
        groups = [slice(start, start + self._size) for start in range(0, self.count, self._size)]
        self.up_projs = nn.ModuleList(_linear(up[group].flatten(0, 1), up_bias, group) for group in groups)
        self.down_projs = nn.ModuleList(_linear(down[group].transpose(0, 1).flatten(1)) for group in groups)
        self.down_bias = None if down_bias is None else _linear(down_bias.T)
        self._width = up.shape[1]

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        is_chosen = top_k_index[..., None] == torch.arange(self.count, device=hidden_states.device)
        shares = (is_chosen.to(hidden_states.dtype) * top_k_weights[..., None].to(hidden_states.dtype)).sum(1)
        gate = self.gating._apply_gate if self.gating.has_gate else self.gating.act_fn
        terms = [] if self.down_bias is None else [self.down_bias(shares)]
        for up, down, share in zip(self.up_projs, self.down_projs, shares.split(self._size, 1), strict=True):
            inner = gate(up(hidden_states).unflatten(1, (-1, self._width)))
            terms.append(down((inner * share[..., None]).flatten(1)))
        return sum(terms[1:], terms[0])


def is_stacked(module: nn.Module) -> bool:
    """Tell whether a module holds experts in the form of transformers' experts interface."""
    return all(hasattr(module, name) for name in ("has_gate", "is_transposed", "down_proj"))


def make_dense(model: nn.Module) -> None:
    """Replace the model's experts by `DenseExperts`, in place."""
    for path, module in list(model.named_modules()):
        if is_stacked(module):
            model.set_submodule(path, DenseExperts(module).eval())


def routers(model: nn.Module) -> list[str]:
    """Return the paths of the layers that score the experts. They are tiny, and one wrong choice costs much."""
    found = []
    for path, experts in model.named_modules():
        if isinstance(experts, DenseExperts):
            block = path.rpartition(".")[0]
            for name, module in model.get_submodule(block).named_modules(prefix=block):
                weight = getattr(module, "weight", None)
                if isinstance(weight, Tensor) and weight.dim() == 2 and len(weight) == experts.count < weight.shape[1]:
                    found.append(name)
    return found


def _taken(stacked: nn.Module, name: str) -> Any:
    """Remove a parameter from `stacked`, and return its values, or `None` if there is none."""
    parameter = getattr(stacked, name, None)
    setattr(stacked, name, None)
    return None if parameter is None else parameter.detach()


def _linear(weight: Tensor, biases: Tensor | None = None, group: slice | None = None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight.contiguous())
    if biases is not None:
        layer.bias = nn.Parameter(biases[group].flatten())
    return layer
