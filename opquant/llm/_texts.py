"""Cutting texts into windows to calibrate on."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opquant.core.diagnostics import Diagnostic, Kind
from opquant.core.errors import QuantizationError

_FEWEST_TOKENS = 64
_ENOUGH_TOKENS = 1024  # fewer than a layer has inputs cannot fix its Hessian
_MOST_TOKENS = 8192  # the steps would not use more
_LONGEST = 512  # of a window; attention's cost grows with its square, and the statistics gain nothing
_SHORTEST = 16
_FEWEST_WINDOWS = 5  # so that one is held out


class Window(NamedTuple):
    """Both have the shape (1, length)."""

    tokens: Tensor
    positions: Tensor


def listed(texts: Iterable[Any]) -> list[Any]:
    if isinstance(texts, str | Tensor):
        return [texts]
    if not isinstance(texts, Iterable):
        raise QuantizationError(f"texts must be strings or token ids, not {type(texts).__name__}. Read the file first.")
    return list(texts)


def windows(texts: list[Any], tokenizer: Any, context: int, vocabulary: int) -> list[Window]:
    """The texts, joined and cut into equal windows. Each starts as a prompt does, with the tokenizer's own tokens.

    A row of a causal model is the same whether a prefill or a cached step computes it, so a window stands for both.
    If it is shorter than the context, some skip ahead in their middle, so that late positions are seen too.
    """
    stream = torch.cat([torch.zeros(0, dtype=torch.long), *(_ids(text, tokenizer) for text in texts)])
    if len(stream) < (fewest := min(context, _FEWEST_TOKENS)):
        raise QuantizationError(
            f"There is too little text to calibrate on: {len(stream)} tokens, where {fewest} are the least. "
            "Pass some thousand tokens of the kind of text that the model will see."
        )
    if not 0 <= int(stream.min()) <= int(stream.max()) < vocabulary:
        raise QuantizationError(f"The texts hold ids beyond the model's {vocabulary}. Use the model's own tokenizer.")
    opening = torch.tensor(_opening(tokenizer), dtype=torch.long)
    length = min(context, _LONGEST, max(len(stream) // _FEWEST_WINDOWS, _SHORTEST))
    rows = stream.unfold(0, length - len(opening), length - len(opening))
    rows = rows[torch.linspace(0, len(rows) - 1, min(len(rows), _MOST_TOKENS // length)).round().long()]
    found = []
    for index, row in enumerate(rows):
        positions = torch.arange(length)
        positions[length // 2 :] += max(2 * index + 1 - len(rows), 0) * (context - length) // max(len(rows) - 1, 1)
        found.append(Window(torch.cat([opening, row])[None], positions[None]))
    return found


def shortage(found: list[Window]) -> list[Diagnostic]:
    count = sum(each.tokens.numel() for each in found)
    reason = f"calibration saw only {count} tokens, which costs accuracy"
    remedy = f"Pass more text, of at least {_ENOUGH_TOKENS} tokens"
    return [Diagnostic("tokens", "", reason, remedy, Kind.RANGE)] if count < _ENOUGH_TOKENS else []


def _ids(text: Any, tokenizer: Any) -> Tensor:
    if isinstance(text, str):
        plain = text.removeprefix("\ufeff").replace("\r\n", "\n")
        return torch.tensor(tokenizer(plain, add_special_tokens=False, verbose=False)["input_ids"], dtype=torch.long)
    try:
        ids = torch.as_tensor(text)
    except (RuntimeError, TypeError, ValueError):
        ids = None
    if ids is None or (ids.is_floating_point() and ids.numel()):
        raise QuantizationError(f"Each text must be a string or token ids, and one is {repr(text)[:40]}.")
    return ids.flatten().long().cpu()


def _opening(tokenizer: Any) -> list[int]:
    start = [] if tokenizer is None else tokenizer("a")["input_ids"][:1]
    return start if start and start == [tokenizer.bos_token_id] else []
