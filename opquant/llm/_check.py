"""Checking a backend's decoder against transformers, in float, through cached steps at both ends of the context.

Computing every token of a long context would take as long as quantizing. So between the stretches that are computed,
both caches are filled with copies of rows that they already hold. The late steps then have their real positions, masks
and cache lengths, and the check costs about a hundred tokens whatever the context.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opquant.analysis.metrics import sqnr
from opquant.core.errors import QuantizationError, first_line
from opquant.core.inputs import Inputs
from opquant.language import Decoder, FloatCache, LanguageBackend, Mixer, Shape, Survey, Window
from opquant.language.decoder import unsupported
from opquant.llm import _hosts
from opquant.llm._reference import MODEL_ERRORS, Reference, TransformersCache, with_float_buffers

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
        held = max(min(computed, min(filter(None, (*shape.windows, shape.context))) - 1), 1)
        repeated = torch.linspace(-held, -1, start - position).round().long()
        calls.append(Call(repeated, start, prefill))
        calls += [Call(repeated[:0], step, 1) for step in range(end - steps, end)]
        position, computed = end, prefill + steps
    return calls


def require_same_logits(
    reference: Reference, model: Any, backend: LanguageBackend, survey: Survey, windows: Sequence[Window]
) -> None:
    """Refuse the `model` unless the backend's decoder of it, with its cache, gives the logits of the `reference`."""
    config, (tokens, _, source, _) = model.config, windows[0]
    if images := backend.shape.images:
        _require_same_with_image(reference, model, backend, survey, windows)
        backend, tokens, source = (
            replace(backend, shape=replace(backend.shape, images=None)),
            tokens[tokens != images.token_id][None],
            (),
        )
    shape, calls = backend.shape, calls_for(backend.shape)
    decoder = with_float_buffers(backend.decoder(_hosts.host_of(model, shape), survey))
    try:
        wanted = list(_logits(TransformersCache(reference, source), calls, tokens))
    except MODEL_ERRORS as error:
        reason = f"transformers cannot run it with a cache of {shape.context} tokens ({first_line(error)})"
        raise unsupported(config, reason) from error
    with reference.in_float32():
        try:
            got = list(_logits(backend.float_cache(decoder, source), calls, tokens))
        except QuantizationError:
            raise
        except MODEL_ERRORS as error:
            reason = f"it does not run in cached steps with another attention function ({first_line(error)})"
            raise unsupported(config, reason) from error
        for call, expected, actual in zip(calls, wanted, got, strict=True):
            if (decibels := _agreement(expected, actual, call.start + call.length - 1)) < _LEAST_DECIBELS:
                kind = "a cached step" if call.length == 1 else "a prefill"
                raise unsupported(
                    config,
                    f"in float, {kind} at position {call.start} gives other logits than transformers does "
                    f"({decibels:.0f} dB). {_cause(decoder, shape, call, Window(tokens, tokens, source))}",
                )


def _require_same_with_image(
    reference: Reference, model: Any, backend: LanguageBackend, survey: Survey, windows: Sequence[Window]
) -> None:
    """Compare a whole window with an image. That is the last one, as the first has shown how images are placed."""
    window = next(window for window in reversed(windows) if window.prompt > 1)
    decoder = with_float_buffers(backend.decoder(_hosts.host_of(model, backend.shape), survey))
    with reference.in_float32():
        got = decoder(*Inputs.of(backend.batch(window)).map(lambda tensor: tensor.to(decoder.device)).args).cpu()
    rows = zip(reference.logits(window.tokens, window.source)[0], got[0], strict=True)
    if (decibels := min(_agreement(*pair, position) for position, pair in enumerate(rows))) < _LEAST_DECIBELS:
        raise QuantizationError(
            f"The images of this {model.config.model_type} model are not supported: in float, a prompt with one gives "
            f"other logits than transformers does ({decibels:.0f} dB). Pass samples of text, to quantize it without."
        )


def _agreement(expected: Tensor, actual: Tensor, position: int) -> float:
    """Return the SQNR of one row of logits."""
    if not expected.isfinite().all():
        raise QuantizationError(
            f"The float model's logits at position {position} are not finite. "
            "Check its weights, and that transformers generates text with it."
        )
    # The softmax ignores what a row's logits share, and in some models that is most of their mean square.
    return sqnr(expected - expected.mean(), actual - actual.mean())


def _logits(cache: FloatCache, calls: list[Call], tokens: Tensor) -> Iterator[Tensor]:
    """Yield the last row of logits of each call. The `tokens` are used again if they are too few."""
    for call in calls:
        if len(call.repeated):
            cache.repeat(call.repeated)
        places = torch.arange(call.start, call.start + call.length) % tokens.shape[1]
        yield cache.feed(tokens[:, places]).cpu()


def _cause(decoder: Decoder, shape: Shape, failed: Call, window: Window) -> str:
    """Return a sentence on why `failed` is the first call whose logits differ."""
    if failed.start == 0:
        return "Its attention is not plain causal attention, or its positions do not count from 0"
    ids, *source = (tensor.to(decoder.device) for tensor in (window.tokens[:, :2], *window.source))
    positions, mixer = torch.arange(2, device=decoder.device)[None], Mixer(shape.attentions, decoder.biases)
    if torch.equal(*(Decoder.logits(decoder, ids, step * positions, mixer, source) for step in (1, 2))):
        return "It ignores position_ids, so it may count positions from its own cache"
    if failed.start < _FIRST_STRETCH and failed.length == 1:
        return "It carries a state of another kind from one step to the next, or reads the length of its own cache"
    return "On a long text it masks or scales its attention in a way that its configuration does not declare"
