"""Centring and scaling the channels of keys and values, so that an 8-bit cache holds them well."""

import torch
from torch import Tensor, nn

from opquant.language.decoder import Channels, Layer
from opquant.language.shape import Attention

_DEVIATIONS = 5  # a normal value lies further out once in two million
_WIDEST_SPREAD = 64  # between two channels' factors, which a backend may hold as 16-bit constants


class Equalizer(nn.Module):
    """Scales the operands and the result of an attention so that its cached channels have like ranges.

    All channels of a cached row share one scale, and a few are far larger than the rest. So each channel is divided by
    its own range, and the queries and the result are multiplied by it. The keys are also centred, which moves all
    scores of a row alike and so leaves a softmax as it is, unless that has a cap or sinks.

    A backend that `rounds_queries` to 8 bits too would only move the error from the keys to the queries. There a
    channel gets the same range in both, as in SmoothQuant.
    """

    keys_centre: Tensor
    keys_factor: Tensor
    values_factor: Tensor
    query_factor: Tensor
    result_factor: Tensor

    def __init__(self, attention: Attention, layer: Layer, *, rounds_queries: bool) -> None:
        super().__init__()
        self._centres = attention.cap is None and not attention.has_sinks
        keys, values = _reach(layer.keys, layer.keys.mean if self._centres else 0), _reach(layer.values, 0)
        group = layer.queries.mean.shape[1] // keys.shape[1]  # the query heads that share one head of the cache
        if rounds_queries:
            keys = (keys / _reach(layer.queries, 0).unflatten(1, (-1, group)).amax(2)).sqrt()
        self.keys_centre = nn.Buffer(layer.keys.mean)
        self.keys_factor, self.values_factor = nn.Buffer(1 / keys), nn.Buffer(1 / values)
        self.query_factor = nn.Buffer(keys.repeat_interleave(group, 1))
        self.result_factor = nn.Buffer(values.repeat_interleave(group, 1))

    def forward(self, part: str, rows: Tensor, scale: float = 1.0) -> Tensor:
        """Return the "key", "value", "query" or "result" of an attention, scaled. The query also takes the `scale`."""
        if part == "key":
            return (rows - self.keys_centre if self._centres else rows) * self.keys_factor
        if part == "query":
            return rows * (self.query_factor * scale)
        return rows * (self.values_factor if part == "value" else self.result_factor)


def bounded(reach: Tensor) -> Tensor:
    """Return the channels' `reach`, with the least ones raised so that all can serve as factors."""
    return reach.clamp_min(float(reach.max()) / _WIDEST_SPREAD or 1.0)


def _reach(channels: Channels, centre: Tensor | int) -> Tensor:
    """Return how far each channel goes from `centre`. Its extremes alone would be too tight for a new text."""
    seen = torch.maximum(channels.high - centre, centre - channels.low)
    return bounded(seen.maximum((channels.mean - centre).abs() + _DEVIATIONS * channels.deviation))
