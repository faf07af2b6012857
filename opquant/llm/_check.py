"""Checking a backend's decoder against transformers, in float, through cached steps at both ends of the context.

Computing every token of a long context would take as long as quantizing. So between the stretches that are computed,
both caches are filled with copies of rows that they already hold. The late steps then have their real positions, masks
and cache lengths, and the check costs about a hundred tokens whatever the context.
"""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from opquant.analysis.metrics import sqnr
from opquant.core.constants import HALVES, is_half
from opquant.core.errors import QuantizationError, first_line
from opquant.core.ownership import copy_with
from opquant.language import Decoder, FloatCache, LanguageBackend, Shape, attention
from opquant.language.decoder import unsupported
from opquant.llm._source import transformers
from opquant.llm._survey import MODEL_ERRORS
from opquant.quantizer.capture import AllInFloat32

# A right decoder has 90 dB or more in float32. This leaves room for TF32, and is still above what 8-bit weights reach.
_LEAST_DECIBELS = 45.0
_FIRST_STRETCH = 16  # tokens; few, so that a single wrong row weighs much
_LONGEST_PREFILL = 32  # tokens, which is one call of a prefill method of the usual fixed length
_STEPS = 2  # after each prefill. The second one reads a row that a step has written


class Call(NamedTuple):
    """One call of a model: `length` tokens from the position `start`.

    Before it, the cache gets a copy of each of the rows `repeated`, which count back from its end.
    """

    repeated: Tensor
    start: int
    length: int


def calls_for(shape: Shape) -> list[Call]:
    """Return a prefill and some steps at the start, before the end of a rope's original length, and at the end."""
    calls, position, computed = [], 0, 0
    first = min(_FIRST_STRETCH, shape.context // 2, shape.original_length)
    for end in sorted({first, shape.original_length, shape.context}):
        steps = min(_STEPS, end - position - 1)
        # Beyond its original length, a rope gives a prefill other rows than it gives single steps.
        prefill = min(end - position - steps, _LONGEST_PREFILL if end <= shape.original_length else 1)
        start = end - steps - prefill
        # transformers keeps one row less than a sliding window. The copies are in order, not in turns, so that the
        # rows within any window differ from those before it.
        held = max(min(computed, (shape.window or shape.context) - 1), 1)
        repeated = torch.linspace(-held, -1, start - position).round().long()
        calls.append(Call(repeated, start, prefill))
        calls += [Call(repeated[:0], step, 1) for step in range(end - steps, end)]
        position, computed = end, prefill + steps
    return calls


@torch.no_grad()
def require_same_logits(source: Any, decoder: Decoder, backend: LanguageBackend, tokens: Tensor) -> None:
    """Refuse the model `source` unless `decoder`, with the cache of `backend`, gives its logits on these `tokens`."""
    shape, calls = backend.shape, calls_for(backend.shape)
    reference, decoder = _with_float_buffers(source), _with_float_buffers(decoder)
    with _WeightsInFloat32() if is_half(source) else contextlib.nullcontext():
        try:
            wanted = list(_logits(_TransformersCache(reference), calls, tokens))
        except MODEL_ERRORS as error:
            reason = f"transformers cannot run it with a cache of {shape.context} tokens ({first_line(error)})"
            raise unsupported(source.config, reason) from error
        try:
            got = list(_logits(backend.float_cache(decoder), calls, tokens))
        except QuantizationError:
            raise
        except MODEL_ERRORS as error:
            reason = f"it does not run in cached steps with another attention function ({first_line(error)})"
            raise unsupported(source.config, reason) from error
        for call, expected, actual in zip(calls, wanted, got, strict=True):
            if not expected.isfinite().all():
                raise QuantizationError(
                    f"The float model's logits at position {call.start + call.length - 1} are not finite. "
                    "Check its weights, and that transformers generates text with it."
                )
            # The softmax ignores what a row's logits share, and in some models that is most of their mean square.
            decibels = sqnr(expected - expected.mean(), actual - actual.mean())
            if decibels < _LEAST_DECIBELS:
                kind = "a cached step" if call.length == 1 else "a prefill"
                raise unsupported(
                    source.config,
                    f"in float, {kind} at position {call.start} gives other logits than transformers does "
                    f"({decibels:.0f} dB). {_cause(decoder, shape, call, tokens)}",
                )


def _logits(cache: FloatCache, calls: list[Call], tokens: Tensor) -> Iterator[Tensor]:
    """Yield the last row of logits of each call. The `tokens` are used again if they are too few."""
    for call in calls:
        if len(call.repeated):
            cache.repeat(call.repeated)
        places = torch.arange(call.start, call.start + call.length) % tokens.shape[1]
        yield cache.feed(tokens[:, places]).cpu()


def _cause(decoder: Decoder, shape: Shape, failed: Call, tokens: Tensor) -> str:
    """Return a sentence on why `failed` is the first call whose logits differ."""
    if failed.start == 0:
        return "Its attention is not plain causal attention, or its positions do not count from 0"

    def attend(index: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        return attention(query, key, value, scale, shape.windows[index])

    ids, positions = tokens[:, :2].to(decoder.device), torch.arange(2, device=decoder.device)[None]
    if decoder.logits(ids, positions, attend).equal(decoder.logits(ids, 2 * positions, attend)):
        return "It ignores position_ids, so it may count positions from its own cache"
    if failed.start < _FIRST_STRETCH and failed.length == 1:
        return "It carries more than keys and values from one step to the next, or reads the length of its own cache"
    return "On a long text it masks or scales its attention in a way that its configuration does not declare"


class _TransformersCache:
    """Runs a model with transformers' own attention and cache, from which it also takes its positions."""

    def __init__(self, model: Any) -> None:
        model.set_attn_implementation("eager")  # the fused kernels may refuse float32, or leave out a part of the model
        self._model, self._cache, self._position = model, transformers().DynamicCache(config=model.config), 0
        # transformers renamed this argument within version 5.
        self._keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

    def feed(self, ids: Tensor) -> Tensor:
        self._position += ids.shape[1]
        ids = ids.to(self._model.device)
        inputs = {"input_ids": ids, "attention_mask": ids.new_ones(1, self._position), self._keyword: self._cache}
        return self._model(**inputs, use_cache=True, return_dict=True).logits[:, -1:]

    def repeat(self, rows: Tensor) -> None:
        self._position += len(rows)
        for index, layer in enumerate(self._cache.layers):
            self._cache.update(layer.keys[:, :, rows], layer.values[:, :, rows], index)


def _with_float_buffers(module: nn.Module) -> Any:
    """Return a copy in eval mode that shares the parameters, and has buffers of its own without 16-bit floats."""

    def own(tensor: Tensor) -> Tensor:
        if isinstance(tensor, nn.Parameter):
            return tensor
        return tensor.float() if tensor.dtype in HALVES else tensor.clone()

    return copy_with(module, own).eval()


class _WeightsInFloat32(AllInFloat32):
    """Runs a 16-bit model in float32, and widens each weight only for the op that reads it.

    In bfloat16, two right ways to compute a real model agree to no more than 20 or 30 dB, which would hide a fault.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widened(argument: Any) -> Any:
            return argument.float() if isinstance(argument, Tensor) and argument.dtype in HALVES else argument

        if function.__name__ == "__get__":  # an attribute, such as a weight's device, needs none of its values
            return function(*args)
        if function is nn.functional.embedding:  # the table is the largest weight, and few of its rows are read
            return widened(function(*args, **kwargs or {}))
        kwargs = {name: widened(argument) for name, argument in (kwargs or {}).items()}
        return super().__torch_function__(function, types, tuple(map(widened, args)), kwargs)
