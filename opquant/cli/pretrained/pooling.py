"""The modules that turn an encoder's token vectors into a sentence's embedding.

They choose tokens by multiplying with the mask. An index that depends on the mask would not run on an accelerator.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

# By the flag that older configs have for each, and in the order in which their results are joined.
MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


class Pooling(nn.Module):
    """Pools the unmasked tokens in each of the `modes`, and joins the results."""

    def __init__(self, modes: Sequence[str], pads_right: bool) -> None:
        super().__init__()
        self.modes, self._pads_right = tuple(modes), pads_right

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        pooled = [self._pooled(mode, tokens, mask.to(tokens.dtype)[..., None]) for mode in self.modes]
        return torch.cat(pooled, -1) if len(pooled) > 1 else pooled[0]

    def _pooled(self, mode: str, tokens: Tensor, shown: Tensor) -> Tensor:
        if mode == "max":  # a hidden token takes the values of a shown one, since no range could hold -inf
            edge = tokens[:, :1] if self._pads_right else tokens[:, -1:]
            return torch.where(shown > 0, tokens, edge).amax(1)
        if mode == ("cls" if self._pads_right else "lasttoken"):
            return tokens[:, 0 if self._pads_right else -1]
        if mode in ("cls", "lasttoken"):  # the shown token that lies next to the padding
            neighbours = nn.functional.pad(shown, (0, 0, -1, 1) if self._pads_right else (0, 0, 1, -1))
            return (tokens * (shown - neighbours)).sum(1)
        weights = shown.cumsum(1) * shown if mode == "weightedmean" else shown
        total = weights.sum(1).clamp_min(1)
        return (tokens * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


class Dense(nn.Module):
    """A linear layer and its activation, perhaps with a shortcut. Its weights have sentence-transformers' names."""

    def __init__(self, inputs: int, outputs: int, bias: bool, activation: nn.Module, has_shortcut: bool) -> None:
        super().__init__()
        self.linear, self.activation_function = nn.Linear(inputs, outputs, bias), activation
        self.residual: nn.Module | None = None
        if has_shortcut:
            self.residual = nn.Identity() if inputs == outputs else nn.Linear(inputs, outputs, bias=False)

    def forward(self, embedding: Tensor) -> Tensor:
        result = self.activation_function(self.linear(embedding))
        return result if self.residual is None else result + self.residual(embedding)


class Normalize(nn.Module):
    """Scales each embedding to a length of one."""

    def forward(self, embedding: Tensor) -> Tensor:
        return nn.functional.normalize(embedding, dim=-1)


class Truncate(nn.Module):
    """Keeps the first `width` features of each embedding."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, embedding: Tensor) -> Tensor:
        return embedding[:, : self.width]
