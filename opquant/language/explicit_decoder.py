"""A decoder in plain torch ops that takes its masks, past keys and values, and states as arguments."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from opquant.core.torch_private import pytree
from opquant.language import mixing
from opquant.language.decoder import Decoder, Heads, Host, Mixer, Source, Survey
from opquant.language.equalizer import Equalizer, bounded
from opquant.language.host_cache import HIDDEN, HostCache
from opquant.language.shape import Attention, Shape


class CacheJoin(nn.Module):
    """The concatenation of a layer's past and new keys or values. Its scheme in `overrides` is that of the cache."""

    def forward(self, past: Tensor, new: Tensor, axis: int) -> Tensor:
        return torch.cat([past, new], axis)


class CacheProduct(nn.Module):
    """The product of the queries with the keys, or of the attention weights with the values."""

    def forward(self, rows: Tensor, cache: Tensor) -> Tensor:
        return mixing.grouped_product(rows, cache)


class _Attention(nn.Module):
    """Attends to the past keys and values that the app passes and the new ones after them, or to an encoder's."""

    def __init__(self, equalizer: Equalizer | None) -> None:
        super().__init__()
        self.joined, self.product, self.equalizer = CacheJoin(), CacheProduct(), equalizer

    def forward(self, mixer: "_Mixer", layer: Attention, heads: Heads, mask: Tensor | None) -> Tensor:
        equalizer = self.equalizer
        if layer.owner not in mixer.joined:
            key = (equalizer("key", heads.key) if equalizer else heads.key).transpose(2, 3)
            value = equalizer("value", heads.value) if equalizer else heads.value
            if not layer.is_cross:
                mixer.new_keys.append(key)
                mixer.new_values.append(value)
                key, value = self.joined(next(mixer.keys), key, 3), self.joined(next(mixer.values), value, 2)
            mixer.joined[layer.owner] = key, value
        keys, values = mixer.joined[layer.owner]
        query = equalizer("query", heads.query, heads.scale) if equalizer else heads.query * heads.scale
        scores = self.product(query.to(keys.dtype), keys)
        scores = scores if layer.bias is None else scores + mixer.bias(layer.bias)
        result = self.product(mixing.weights_of(scores, mask, heads.cap, heads.sinks).to(values.dtype), values)
        return (equalizer("result", result) if equalizer else result).to(heads.value.dtype)


class _Columns(nn.Module):
    """Factors on a recurrence's values and results, with which each column of its state reaches about 1."""

    def __init__(self, reach: Tensor) -> None:
        super().__init__()
        self.values_factor, self.result_factor = nn.Buffer(1 / bounded(reach)), nn.Buffer(bounded(reach))


class ExplicitDecoder(Decoder):
    """A decoder whose arguments are those of `HostCache.inputs`, with the source in the place of the memory."""

    def __init__(self, host: Host, survey: Survey, shape: Shape, equalizes: bool) -> None:
        super().__init__(host, survey.biases)
        equalizers = [
            Equalizer(attention, survey.layers[index], rounds_queries=False) if equalizes else None
            for index, attention in enumerate(shape.attentions)
        ]
        self.cached_attention = nn.ModuleList(_Attention(equalizers[layer.owner]) for layer in shape.attentions)
        reaches = survey.reaches if shape.is_recurrent else {}
        self.state_columns = nn.ModuleDict({str(index): _Columns(reach) for index, reach in reaches.items()})
        self.shape = shape
        self.eval()

    def forward(
        self,
        tokens: Tensor,
        masks: list[Tensor],
        input_pos: Tensor,
        keys: list[Tensor],
        values: list[Tensor],
        states: list[Tensor],
        distances: list[Tensor],
        source: list[Tensor],
    ) -> Tensor:
        return self.logits(tokens, input_pos, _Mixer(self, masks, keys, values, states, distances), source)


class _Mixer(Mixer):
    """One call of an `ExplicitDecoder`. A recurrence starts from an empty state, as in a whole window."""

    def __init__(self, decoder: ExplicitDecoder, *inputs: Sequence[Tensor]) -> None:
        super().__init__(decoder.shape.attentions, decoder.biases)
        masks, keys, values, self.states, self._distances = inputs
        self._decoder, self._masks = decoder, dict[Any, Tensor](zip(decoder.shape.windows, masks, strict=True))
        self.keys, self.values = iter(keys), iter(values)
        self.new_keys, self.new_values, self.new_states = list[Tensor](), list[Tensor](), list[Tensor]()
        self.joined: dict[int, tuple[Tensor, Tensor]] = {}
        self._biases: dict[int, Tensor] = {}

    def attend(self, index: int, heads: Heads) -> Tensor:
        layer = self.attentions[index]
        if layer.is_cross and heads.source_mask is not None and "source" not in self._masks:
            self._masks["source"] = torch.where(heads.source_mask[:, None, None] > 0, 0.0, HIDDEN)
        mask = self._masks.get("source" if layer.is_cross else layer.window)
        return self._decoder.cached_attention[index](self, layer, heads, mask)

    def bias(self, table: int) -> Tensor:
        if table not in self._biases:
            self._biases[table] = mixing.bias_at(self.biases[table], self._distances[0])
        return self._biases[table]

    def precede(self, index: int, rows: Tensor, count: int) -> Tensor:
        self.new_states.append(rows)
        return torch.cat([self.states[index].to(rows.dtype), rows], 1)

    def recur(
        self, index: int, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None
    ) -> Tensor:
        columns: Any = self._decoder.state_columns[str(index)]
        results = self._scanned(index, query, key, value * columns.values_factor, decay, beta)
        return (results * columns.result_factor).to(value.dtype)

    def _scanned(self, index: int, *operands: Any) -> Tensor:
        return mixing.recurrence(*operands)


class _SteppingMixer(_Mixer):
    """One call in which each recurrence goes on from its state."""

    def _scanned(self, index: int, *operands: Any) -> Tensor:
        results, state, _ = mixing.scan(*[*operands, self.states[index]])
        self.new_states.append(state)
        return results


class FloatHostCache(HostCache):
    """The app's cache around the float decoder, which serves as both methods."""

    def __init__(self, decoder: ExplicitDecoder, source: Source, prefill_length: int) -> None:
        super().__init__(decoder.shape, source)
        self._decoder, self._prefill_length = decoder, prefill_length

    def feed(self, ids: Tensor) -> Tensor:
        return self.session(self._run, self._run, self._prefill_length)(ids)

    def repeat(self, rows: Tensor) -> None:
        self._keys = [torch.cat([keys, keys[..., rows]], 3) for keys in self._keys]
        self._values = [torch.cat([values, values[:, :, rows]], 2) for values in self._values]
        self._position += len(rows)

    def _run(self, *inputs: Any) -> Any:
        tokens, masks, positions, *past, source = pytree.tree_map(lambda part: part.to(self._decoder.device), inputs)
        mixer = _SteppingMixer(self._decoder, masks, *past)
        logits = self._decoder.logits(tokens, positions, mixer, source)
        return pytree.tree_map(Tensor.cpu, (logits, mixer.new_keys, mixer.new_values, mixer.new_states))
