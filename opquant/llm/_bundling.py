"""What a bundle needs of a generative model: its methods on a made-up text, and an answer to compare with."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

import torch

from opquant.api.lowering import methods_of
from opquant.api.result import state_of
from opquant.core.devices import on_cpu
from opquant.core.turns import taking_turns
from opquant.language import ENCODER, QuantizedDecoder
from opquant.llm import _samples
from opquant.llm._generation import Generating
from opquant.llm._saving import Parts
from opquant.runtimes import Method

_PROMPT = "1, 2, 3, 4, 5, 6, 7,"  # most models are sure of what follows, so rounding seldom changes their answer
_NEW_TOKENS = 6
_SURE = 1.0  # the lead of a token's logit that another runtime's rounding does not overturn
_CACHE_RESULTS = ("logits", "new_keys", "new_values", "new_states")  # as `ExplicitCache.method` nests them


class Answer(NamedTuple):
    """The likeliest `ids` after a prompt, of which the first `sure` lead clearly. The texts need a tokenizer."""

    prompt: str | None
    prompt_ids: list[int]
    answer: str | None
    ids: list[int]
    sure: int


class _Offered(Exception):
    """Ends a backend's `lower` at the point where it would compile. Its one argument holds the methods."""


@taking_turns()
def methods(parts: Parts, options: Mapping[str, Any]) -> dict[str, Method]:
    """Return the methods that lowering with `options` compiles, with examples that follow from random tokens."""
    result, target, backend, *_ = parts

    def stop(module: Any, example: Any = None, dynamic_shapes: Any = None, **settings: Any) -> NoReturn:
        raise _Offered(methods_of(module, example, target, dynamic_shapes))

    size, original = result.report.quantized_bytes, state_of(result).graph
    decoder = QuantizedDecoder(on_cpu(result.module), size, original, _samples.made_up(backend.shape), stop)
    try:
        backend.lower(decoder, dict(options))
    except _Offered as offered:
        return offered.args[0]
    return {}


def result_names(name: str, method: Method, numbered: list[str]) -> list[str]:
    """Return names for the results of a generative model's method, whose graph only numbers them."""
    takes = inspect.signature(method.module.forward).parameters.keys()
    if name == ENCODER or takes.isdisjoint(("input_pos", "positions")):
        return [own.replace("output", "memory" if name == ENCODER else "embeddings", 1) for own in numbered]
    for place, kind in enumerate(_CACHE_RESULTS):
        numbered = [own.replace(f"output[{place}]", kind, 1) for own in numbered]
    return [_CACHE_RESULTS[0], *numbered[1:]]


def answer(program: Generating) -> Answer | None:
    """Return what a decoder answers to a fixed prompt, or `None` for an encoder-decoder, which needs a source."""
    if program.interface.encoder:
        return None
    tokenizer, room = program.tokenizer, program.context - _NEW_TOKENS
    ids = tokenizer(_PROMPT, return_tensors="pt")["input_ids"] if tokenizer else None
    if ids is None or not 0 < ids.shape[1] <= room:
        tokenizer, ids = None, _samples.made_up(program.interface).tokens[:, : min(room, _NEW_TOKENS)]
    new = program.generate(ids, _NEW_TOKENS)
    best = program.logits(torch.cat([ids, new[:, :-1]], 1), ids.shape[1])[0].float().topk(2).values
    sure = int((best[:, 0] - best[:, 1] >= _SURE).cumprod(0).sum())
    text = tokenizer.decode(new[0], skip_special_tokens=True) if tokenizer else None
    return Answer(_PROMPT if tokenizer else None, ids[0].tolist(), text, new[0].tolist(), sure)
