"""The app's side of a cache that lies among a program's inputs and outputs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from opquant.language import mixing
from opquant.language.backend import Session
from opquant.language.shape import Shape

# Takes what `HostCache.inputs` returns, and returns the logits and the new keys, values and states.
Step = Callable[..., tuple[Tensor, list[Tensor], list[Tensor], list[Tensor]]]

HIDDEN = -1e4  # calibration takes this for a mask, and saturates it just below the real scores


class HostCache:
    """The cache as the app holds it. Past rows come first in a method's inputs, and the new tokens' rows last.

    `memory` is what the encoder returned, and `windows` names the masks that the program takes: by default, all.
    """

    def __init__(
        self, shape: Shape, memory: Sequence[Tensor] = (), windows: Sequence[int | None] | None = None
    ) -> None:
        self._shape, self._memory, self._position = shape, list(memory), 0
        self._windows = shape.windows if windows is None else windows
        self._keys = [torch.zeros(1, layer.heads, layer.key_width, 0) for layer in shape.cached.values()]
        self._values = [torch.zeros(1, layer.heads, 0, layer.value_width) for layer in shape.cached.values()]
        self._states = [torch.zeros(state.sizes) for state in shape.states]

    def inputs(self, ids: Tensor, rows: int) -> tuple[Any, ...]:
        """Return the inputs of a method that takes `rows` past rows, for the new tokens `ids`.

        They are the ids, the masks, the positions, the past keys, the past values, the states, the distances from each
        query to each key if the model has a position bias, and the memory. All but the ids and positions are lists.
        """
        context = self._shape.context
        positions, past, spare = torch.arange(ids.shape[1]) + self._position, torch.arange(rows), rows - self._position
        columns = torch.cat([past.where(past < self._position, context + rows), positions])
        seen = (mixing.visible(positions, columns, window) for window in self._windows)
        masks = [torch.where(is_seen, 0.0, HIDDEN)[None, None] for is_seen in seen]
        keys = [nn.functional.pad(cached, (0, spare)) for cached in self._keys]
        values = [nn.functional.pad(cached, (0, 0, 0, spare)) for cached in self._values]
        has_bias = any(layer.bias is not None for layer in self._shape.attentions)
        distances = [mixing.distances(positions, columns, context - 1).int()] if has_bias else []
        return ids.int(), masks, positions.int()[None], keys, values, self._states, distances, self._memory

    def step(self, run: Step, ids: Tensor, length: int) -> Tensor:
        """Call a method of that `length` with `ids` padded to it, cache the new rows, and return the last logits."""
        # The last token is repeated. A pad token's embedding may be zero, of which a quantized norm can make NaN.
        count = ids.shape[1]
        padded = ids[:, torch.arange(length).clamp_max(count - 1)]
        logits, keys, values, states = run(*self.inputs(padded, self._shape.context - length))
        self._keys = [torch.cat([old, new[..., :count]], 3) for old, new in zip(self._keys, keys, strict=True)]
        self._values = [torch.cat([old, new[:, :, :count]], 2) for old, new in zip(self._values, values, strict=True)]
        self._states = [
            torch.cat([old, new[:, :count]], 1)[:, count:] if state.kind == "conv" else new
            for state, old, new in zip(self._shape.states, self._states, states, strict=True)
        ]
        self._position += count
        return logits[:, count - 1 : count]

    def session(self, prefill: Step, decode: Step, length: int) -> Session:
        """Return a session that calls `prefill` on `length` tokens at a time, and `decode` on a single token."""
        fewest = max(length if self._shape.is_recurrent else 0, 2)  # padding would enter a recurrent state

        def feed(ids: Tensor) -> Tensor:
            while ids.shape[1]:
                fits = ids.shape[1] >= fewest and self._position + length <= self._shape.context
                run, taken = (prefill, length) if fits else (decode, 1)
                logits, ids = self.step(run, ids[:, :taken], taken), ids[:, taken:]
            return logits

        return feed
