"""The cache in a program's buffers, and one call of a decoder that reads and writes it. Export traces this code."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opquant.language import Attention, Shape, mixing
from opquant.targets.xnnpack import kernels

Parts = list[Tensor]  # a float tensor, or the codes, zero points and scales of one

_FLOATS = {32: torch.float32, 16: torch.float16}


def is_fused(layer: Attention) -> bool:
    """Tell whether ExecuTorch's attention kernel can compute a layer. Others are written out in XNNPACK's ops."""
    return layer.is_plain and layer.key_width == layer.value_width


def stored(rows: Tensor, bits: int) -> Parts:
    """Return `rows` as a cache of that many bits holds them."""
    return list(kernels.per_token(rows)) if bits == 8 else [rows.to(_FLOATS[bits])]


def empty_rows(layer: Attention, context: int, bits: int) -> list[Tensor]:
    """Return the buffers of an attention layer: the parts of its keys, and then those of its values."""
    sizes = 1, layer.window or context, layer.heads
    if bits != 8:
        return [torch.zeros(*sizes, width, dtype=_FLOATS[bits]) for width in (layer.key_width, layer.value_width)]
    grid = [(1, torch.int8), (1, torch.float32)]
    kinds = [(layer.key_width, torch.int8), *grid, (layer.value_width, torch.int8), *grid]
    return [torch.zeros(*sizes, width, dtype=dtype) for width, dtype in kinds]


class Call:
    """One call of a decoder on the `tokens` from the position `first`, with the buffers `rows` and `states`.

    `rows` has an entry for each layer of `shape.cached`. A sliding layer's buffers are a ring, in which a token's row
    is its position modulo the window. No buffer is ever cleared: a call at position 0 ignores what they hold.
    Attention's tensors have the tokens before the heads here, as ExecuTorch's kernels take them.
    """

    def __init__(
        self,
        shape: Shape,
        bits: int,
        tokens: Tensor,
        first: Tensor,
        rows: Sequence[Sequence[Tensor]],
        states: Sequence[Tensor],
    ) -> None:
        self._shape, self._bits, self._first = shape, bits, first
        self._rows, self._states = dict(zip(shape.cached, rows, strict=True)), states
        self._read: dict[int, tuple[Parts, Parts]] = {}
        self._masks: dict[tuple[int | None, int | None], Tensor] = {}
        self.ahead: Tensor | None = None
        self.places = torch.arange(tokens.shape[1]) + first
        self._start: Any = first[0].item()
        torch._check(self._start >= 0)
        torch._check(self._start < shape.context)
        torch._check(self._start + tokens.shape[1] <= shape.context)

    @functools.cached_property
    def continues(self) -> Tensor:
        """0 in the first call of a text, and 1 in any other."""
        return (self._first > 0).float()

    def positions(self) -> Tensor:
        """Return the tokens' positions as (1, n)."""
        return self.places[None]

    def attend(
        self,
        index: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        sinks: Tensor | None,
        biases: Tensor | None,
    ) -> Tensor:
        """Compute an attention layer. That of a decoder's own text first adds its keys and values to the cache."""
        layer = self._shape.attentions[index]
        if layer.is_cross:  # without a mask, the kernel reads no more keys than there are queries
            return kernels.cached_attention(
                [query], [key], [value], 0, torch.zeros(query.shape[1], key.shape[1]), scale
            )
        if layer.owner == index:
            parts = self._written(index, [*stored(key, self._bits), *stored(value, self._bits)])
            self._read[index] = parts[: len(parts) // 2], parts[len(parts) // 2 :]
        keys, values = self._read[layer.owner]
        if is_fused(layer):
            mask = None if layer.window is None and self.ahead is None else self._mask(layer, None)
            return kernels.cached_attention(stored(query, self._bits), keys, values, self._start, mask, scale)
        scores = mixing.grouped_product(query.transpose(1, 2) * scale, kernels.in_float(keys).permute(0, 2, 3, 1))
        weights = mixing.weights_of(scores, self._mask(layer, biases), layer.cap, sinks)
        return mixing.grouped_product(weights, kernels.in_float(values).transpose(1, 2)).transpose(1, 2).contiguous()

    def precede(self, index: int, rows: Tensor, count: int) -> Tensor:
        """Compute `mixing.preceded` from the conv's state, and update that."""
        joined = torch.cat([self._states[index] * self.continues, rows], 1)
        self._states[index].copy_(joined[:, -count:])
        return joined

    def recur(
        self, index: int, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None
    ) -> Tensor:
        """Compute `mixing.recurrence` from its state, and update that."""
        # The first token of a text lets the state decay to nothing, which is cheaper than clearing it.
        decay = decay * (self.places > 0).float()[:, None]
        results, state = kernels.scan(query, key, value, decay, beta, self._states[index])
        self._states[index].copy_(state)
        return results

    def _written(self, index: int, new: Parts) -> Parts:
        """Write a layer's `new` rows, and return the tensors that its attention reads."""
        buffers, window, ops = self._rows[index], self._shape.attentions[index].window, kernels.llm_ops()
        if window is None:
            for rows, buffer in zip(new, buffers, strict=True):
                ops.update_cache.default(rows, buffer, self._start)
            return list(buffers)
        # A long prompt overwrites rows that its earlier tokens read, so attention reads a copy of the ring. The write
        # takes its rows from that copy, so that no pass can move it before the copy is made.
        joined = [torch.cat([buffer, rows], 1) for rows, buffer in zip(new, buffers, strict=True)]
        for rows, buffer in zip(joined, buffers, strict=True):
            ops.update_cache_with_indices.default(rows[:, window:], buffer, 0, self.positions() % window)
        return joined

    def _mask(self, layer: Attention, biases: Tensor | None) -> Tensor:
        """Return what a layer adds to its scores: its mask, and its position bias if it has one."""
        if (kind := (layer.window, layer.bias)) not in self._masks:
            columns = self._columns(layer.window)
            mask = torch.where(mixing.visible(self.places, columns, layer.window, self.ahead), 0.0, -torch.inf)
            if biases is not None:
                mask = mask + mixing.bias_at(biases, mixing.distances(self.places, columns, len(biases) - 1))
            self._masks[kind] = mask
        return self._masks[kind]

    def _columns(self, window: int | None) -> Tensor:
        """Return the position of each row that a layer reads. An unused row of a ring lies beyond the context."""
        if window is None:
            return torch.arange(self._shape.context)
        last = self._first - 1
        held = last - (last + window - torch.arange(window)) % window
        return torch.cat([held.where(held >= 0, self._shape.context), self.places])
