"""The decoder that is quantized for XNNPACK, and the program's cache around it in float."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from opquant.language import Decoder, Equalizer, Heads, Host, Mixer, Shape, Source, Survey
from opquant.targets.xnnpack.language import cache


class WindowDecoder(Decoder):
    """A decoder for whole windows, whose arguments are what `inputs_of` returns."""

    def __init__(self, host: Host, survey: Survey, shape: Shape, equalizes: bool) -> None:
        super().__init__(host, survey.biases)
        self.cache_equalizers = nn.ModuleDict(
            {
                str(index): Equalizer(layer, survey.layers[index], rounds_queries=cache.is_fused(layer))
                for index, layer in shape.cached.items()
                if equalizes
            }
        ).eval()
        self.shape = shape

    def forward(self, tokens: Tensor, input_pos: Tensor, given: list[Tensor]) -> Tensor:
        ahead = given[2][0] if self.shape.images and self.shape.images.is_bidirectional else None
        return self.logits(tokens, input_pos, Mixer(self.shape.attentions, self.biases, ahead), given)

    def logits(self, tokens: Tensor, positions: Tensor, mixer: Mixer, given: Sequence[Tensor] = ()) -> Tensor:
        return super().logits(tokens, positions, _Equalizing(mixer, self.cache_equalizers), given)


class _Equalizing(Mixer):
    """Wraps a mixer, and scales the operands of each attention whose cache has an equalizer."""

    def __init__(self, mixer: Mixer, equalizers: nn.ModuleDict) -> None:
        self._mixer, self._equalizers, self._scaled = mixer, equalizers, dict[str, list[Tensor]]()

    def attend(self, index: int, heads: Heads) -> Tensor:
        if (owner := str(self._mixer.attentions[index].owner)) not in self._equalizers:
            return self._mixer.attend(index, heads)
        equalizer = self._equalizers[owner]
        if owner not in self._scaled:
            self._scaled[owner] = [equalizer("key", heads.key), equalizer("value", heads.value)]
        (key, value), query = self._scaled[owner], equalizer("query", heads.query, heads.scale)
        result = self._mixer.attend(index, heads._replace(query=query, key=key, value=value, scale=1.0))
        return equalizer("result", result).to(heads.value.dtype)

    def precede(self, *arguments: Any) -> Tensor:
        return self._mixer.precede(*arguments)

    def recur(self, *arguments: Any) -> Tensor:
        return self._mixer.recur(*arguments)


class FloatBuffers(Mixer):
    """The program's buffers in float32, as the `FloatCache` of a decoder."""

    def __init__(self, decoder: WindowDecoder, source: Source) -> None:
        super().__init__(decoder.shape.attentions, decoder.biases)
        self._decoder, self._shape, self._position = decoder, decoder.shape, 0
        self._source = [tensor.to(decoder.device) for tensor in source]
        self._rows = [cache.empty_rows(layer, self._shape.context, 32) for layer in self._shape.cached.values()]
        self._states = [torch.zeros(state.sizes) for state in self._shape.states]

    def feed(self, ids: Tensor) -> Tensor:
        self._call = cache.Call(self._shape, 32, ids, torch.tensor([self._position]), self._rows, self._states)
        self._position, device = self._position + ids.shape[1], self._decoder.device
        return self._decoder.logits(ids.to(device), self._call.positions().to(device), self, self._source)[:, -1:]

    def repeat(self, rows: Tensor) -> None:
        places = self._position + torch.arange(len(rows))
        for buffer in (buffer for layer in self._rows for buffer in layer):
            size = buffer.shape[1]
            buffer[:, places[-size:] % size] = buffer[:, (self._position + rows[-size:]) % size]
        self._position += len(rows)

    def attend(self, index: int, heads: Heads) -> Tensor:
        operands = (rows.transpose(1, 2).contiguous() for rows in heads[:3])
        biases = None if (table := self.attentions[index].bias) is None else self.biases[table]
        return self._on_cpu(self._call.attend, index, *operands, heads.scale, heads.sinks, biases).transpose(1, 2)

    def precede(self, *arguments: Any) -> Tensor:
        return self._on_cpu(self._call.precede, *arguments)

    def recur(self, *arguments: Any) -> Tensor:
        return self._on_cpu(self._call.recur, *arguments)

    def _on_cpu(self, function: Any, *arguments: Any) -> Tensor:
        moved = (argument.cpu() if isinstance(argument, Tensor) else argument for argument in arguments)
        return function(*moved).to(self._decoder.device)
