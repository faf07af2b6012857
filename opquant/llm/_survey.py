"""Finding out how a model's layers mix tokens, by running it with a mixer that takes notes.

The model's code is not read, and nothing depends on its name.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from opquant.core.errors import QuantizationError, first_line
from opquant.core.torch_private import pytree
from opquant.language import (
    Attention,
    Decoder,
    Heads,
    Host,
    Interface,
    Layer,
    Mixer,
    Shape,
    State,
    Survey,
    Window,
    inputs_of,
    mixing,
)
from opquant.language.decoder import Channels, unsupported
from opquant.llm import _rotary
from opquant.llm._reference import MODEL_ERRORS, Reference
from opquant.llm._source import transformers

_KINDS = {"full_attention", "sliding_attention", "conv", "linear_attention", "hybrid", "hybrid_sliding", "dummy"}


def sliding_windows(config: Any) -> list[int | None]:
    """Return the sliding window of each layer that caches keys, or `None` for one with full attention.

    A model whose cache has layers of an unknown kind is refused.
    """
    caches = transformers().cache_utils
    kinds, settings = caches.get_layer_types_and_kwargs(config.get_text_config(decoder=True))
    if odd := set(kinds) - _KINDS:
        raise unsupported(config, f"it has layers of the kind {', '.join(sorted(odd))}")
    has_keys = (issubclass(caches.DYNAMIC_LAYER_TYPE_MAPPING[kind], caches.DynamicLayer) for kind in kinds)
    return [own.get("sliding_window") for own, is_attention in zip(settings, has_keys, strict=True) if is_attention]


def surveyed(host: Host, reference: Reference, windows: Sequence[Window]) -> tuple[Shape, Survey]:
    """Return the shape of the host's model, and its statistics on `windows`. It computes as the `reference` does."""
    config, interface = host.model.config, reference.interface

    def run(window: Window, mixer: Mixer) -> None:
        tokens, positions, given = pytree.tree_map(
            lambda part: part.to(host.model.device), inputs_of(window, interface)
        )
        with reference.in_float32():
            Decoder(host).logits(tokens, positions, mixer, given)

    def probed(length: int) -> _Probe:
        tokens = windows[0].tokens[:, torch.arange(length) % windows[0].tokens.shape[1]]
        tokens = tokens.where(tokens != interface.images.token_id, 0) if interface.images else tokens
        run(Window(tokens, torch.arange(length)[None], windows[0].source), probe := _Probe())
        return probe

    with _refusing(config):
        probe = probed(4)
        is_cross = [False] * len(probe.heads)
        if interface.encoder:
            is_cross = [
                one.key.shape == other.key.shape for one, other in zip(probe.heads, probed(3).heads, strict=True)
            ]
        if any(heads.bias is not None for heads in probe.heads):
            probe = probed(interface.context)
        attentions, biases = _attentions(config, probe.heads, is_cross, interface.context)

    @functools.cache
    def recorded() -> tuple[list[Layer], dict[int, Tensor]]:
        recorder = _Recorder(attentions, biases)
        with _refusing(config):
            for window in windows:
                run(window, recorder)
        layers = [Layer(*map(_channels, zip(*calls, strict=True))) for calls in recorder.summaries.values()]
        return layers, recorder.reaches

    fields = {name: getattr(interface, name) for name in Interface.__dataclass_fields__}
    original = _rotary.original_length(host.model, interface.context)
    shape = Shape(**fields, original_length=original, attentions=tuple(attentions), states=tuple(probe.states))
    return shape, Survey(biases, recorded)


@contextlib.contextmanager
def _refusing(config: Any) -> Iterator[None]:
    try:
        yield
    except QuantizationError:
        raise
    except MODEL_ERRORS as error:
        raise unsupported(config, f"it does not run with another attention function ({first_line(error)})") from error


class _Probe(Mixer):
    """Notes the operands of each attention and the shape of each state. Its attention is only a stand-in."""

    def __init__(self) -> None:
        super().__init__()
        self.heads, self.states = list[Heads](), list[State]()

    def attend(self, index: int, heads: Heads) -> Tensor:
        # A bias has the square of the length, and its last row holds every distance.
        self.heads.append(heads._replace(bias=None if heads.bias is None else heads.bias[0, :, -1].T.flip(0).float()))
        scores = mixing.grouped_product(heads.query * heads.scale, heads.key.mT)
        return mixing.grouped_product(scores.softmax(-1), heads.value)

    def precede(self, index: int, rows: Tensor, count: int) -> Tensor:
        self.states.append(State("conv", (1, count, rows.shape[2])))
        return super().precede(index, rows, count)

    def recur(
        self, index: int, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None
    ) -> Tensor:
        self.states.append(State("recurrence", tuple(mixing.empty_state(key, value).shape)))
        return super().recur(index, query, key, value, decay, beta)


class _Recorder(Mixer):
    """Computes whole windows, and gathers the statistics of a `Survey`."""

    def __init__(self, attentions: Sequence[Attention], biases: Sequence[Tensor]) -> None:
        super().__init__(attentions, biases)
        self.summaries, self.reaches = defaultdict[int, list[list[Tensor]]](list), dict[int, Tensor]()

    def attend(self, index: int, heads: Heads) -> Tensor:
        self.summaries[index].append([_summary(rows) for rows in (heads.query, heads.key, heads.value)])
        return super().attend(index, heads)

    def recur(
        self, index: int, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None
    ) -> Tensor:
        results, _, reach = mixing.scan(query, key, value, decay, beta, mixing.empty_state(key, value))
        columns = reach.amax(2, keepdim=True)
        self.reaches[index] = self.reaches.get(index, columns).maximum(columns)
        return results


def _attentions(
    config: Any, calls: Sequence[Heads], is_cross: Sequence[bool], context: int
) -> tuple[list[Attention], list[Tensor]]:
    """Describe each call of the attention function, and return the different tables of position biases too."""
    layers, biases = list[Attention](), list[Tensor]()
    for call, crosses in zip(calls, is_cross, strict=True):
        owner = next(at for at, other in enumerate(calls) if other is call or _share(other, call))
        bias = None
        if call.bias is not None and call.bias.any():
            bias = next((at for at, table in enumerate(biases) if table.equal(call.bias)), len(biases))
            if bias == len(biases):
                biases.append(call.bias.contiguous())
        sizes = call.key.shape[1], call.key.shape[3], call.value.shape[3]
        layers.append(Attention(*sizes, owner, None, crosses, call.cap, call.sinks is not None, bias))
        if crosses and not layers[-1].is_plain:
            raise unsupported(config, "its cross-attention caps or biases its scores")
    own = [index for index, layer in enumerate(layers) if not layer.is_cross]
    owners, windows = [index for index in own if layers[index].owner == index], sliding_windows(config)
    if len(windows) not in (len(own), len(owners)) and (any(windows) or not own):
        raise unsupported(config, f"{len(own)} of its {len(windows)} layers use transformers' attention interface")
    by_owner = dict(zip(own if len(windows) == len(own) else owners, windows, strict=False))
    for index in own:
        window = by_owner.get(layers[index].owner)
        layers[index] = replace(layers[index], window=window if window and window < context else None)
    return layers, biases


def _share(one: Heads, other: Heads) -> bool:
    return one.key.equal(other.key) and one.value.equal(other.value)


def _summary(rows: Tensor) -> Tensor:
    """Return each channel's least and greatest value, mean and mean square."""
    rows = rows.float()
    return torch.stack([*rows.aminmax(dim=2, keepdim=True), rows.mean(2, True), rows.square().mean(2, True)])


def _channels(summaries: Sequence[Tensor]) -> Channels:
    lows, highs, means, squares = torch.stack(list(summaries), 1)
    mean = means.mean(0)
    return Channels(lows.amin(0), highs.amax(0), mean, (squares.mean(0) - mean.square()).clamp_min(0).sqrt())
