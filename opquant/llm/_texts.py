"""Cutting texts into windows to calibrate on."""

import bisect
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opquant.core.diagnostics import Diagnostic, Kind
from opquant.core.errors import QuantizationError, first_line
from opquant.language import Interface, Window

_FEWEST_TOKENS = 64
_ENOUGH_TOKENS = 1024  # fewer than a layer has inputs cannot fix its Hessian
_ENOUGH_SOURCES = 8
MOST_TOKENS = 8192  # the steps would not use more
_LONGEST = 512  # tokens in a window; attention's cost grows with the square, and the statistics do not improve
_SHORTEST = 16
_FEWEST_WINDOWS = 5  # so that one is held out
# A tokenizer takes about 200 bytes of memory for each character. Texts up to this size are tokenized whole, and longer
# ones have enough tokens for every window even at 16 characters per token.
_MOST_CHARACTERS = 16 * MOST_TOKENS
_CHARACTERS_PER_TOKEN = 6  # a little more than English has, so that the first try at an excerpt is usually enough
_EDGE_TOKENS = 8  # dropped where an excerpt cuts the text, since a cut word gets other tokens than a whole one

ANSWER = "Quite so"
EXCHANGE = ({"role": "user", "content": "Is it?"}, {"role": "assistant", "content": ANSWER})


def windows(texts: list[Any], tokenizer: Any, context: int, vocabulary: int) -> list[Window]:
    """Return equal windows, spread over the joined texts. Each starts as a prompt does, with the start token if any.

    A row of a causal model is the same whether a prefill or a cached step computes it, so a window stands for both.
    """
    start = torch.tensor(opening(tokenizer), dtype=torch.long)
    longest = min(context, _LONGEST)
    parts = [cleaned(text) for text in texts]
    if sum(len(part) for part in parts if isinstance(part, str)) > _MOST_CHARACTERS:
        stream = _Corpus(parts, tokenizer).excerpts(MOST_TOKENS // longest, longest - len(start))
    else:
        stream = _ids(parts, tokenizer)
    if len(stream) < (fewest := min(context, _FEWEST_TOKENS)):
        raise QuantizationError(
            f"There is too little text to calibrate on: {len(stream)} tokens, where {fewest} are the least. "
            "Pass some thousand tokens of the kind of text that the model will see."
        )
    if not 0 <= int(stream.min()) <= int(stream.max()) < vocabulary:
        raise QuantizationError(f"The texts hold ids beyond the model's {vocabulary}. Use the model's own tokenizer.")
    length = min(longest, max(len(stream) // _FEWEST_WINDOWS, _SHORTEST))
    rows = stream.unfold(0, length - len(start), length - len(start))
    rows = rows[torch.linspace(0, len(rows) - 1, min(len(rows), MOST_TOKENS // length)).round().long()]
    return spread_over(context, [torch.cat([start, row]) for row in rows])


def spread_over(context: int, rows: Sequence[Tensor]) -> list[Window]:
    """Return a window of each row of ids. Some skip ahead in their middle, so that late positions are seen too."""
    result = []
    for index, row in enumerate(rows):
        positions = torch.arange(len(row))
        positions[len(row) // 2 :] += max(2 * index + 1 - len(rows), 0) * (context - len(row)) // max(len(rows) - 1, 1)
        result.append(Window(row[None], positions[None]))
    return result


def shortage(windows: list[Window], interface: Interface) -> list[Diagnostic]:
    """Return a finding if the windows are too few or too short to calibrate well."""
    count, enough, unit, kind = sum(window.tokens.numel() for window in windows), _ENOUGH_TOKENS, "tokens", "text"
    if interface.encoder:
        count, enough, unit, kind = len(windows), _ENOUGH_SOURCES, "samples", "data"
    reason = f"calibration saw only {count} {unit}, which costs accuracy"
    remedy = f"Pass more {kind}, of at least {enough} {unit}"
    return [Diagnostic("tokens", "", reason, remedy, Kind.RANGE)] if count < enough else []


def rendered(chat: Sequence[Any], tokenizer: Any, asks: bool = False) -> str:
    """Return chat messages in the tokenizer's template. If the chat `asks`, it ends where an answer begins."""
    if not getattr(tokenizer, "chat_template", None):
        raise QuantizationError("The texts hold chat messages, and this tokenizer has no chat template. Pass strings.")
    try:
        return tokenizer.apply_chat_template(list(chat), tokenize=False, add_generation_prompt=asks)
    except Exception as error:  # a template raises what it likes
        raise QuantizationError(
            f"The chat template refuses some messages: {first_line(error)}. Give each a 'role' and a 'content'."
        ) from error


def takes_chats(tokenizer: Any) -> bool:
    """Tell whether there is a tokenizer whose chat template takes a plain question and its answer."""
    try:
        return ANSWER in rendered(EXCHANGE, tokenizer)
    except QuantizationError:
        return False


class _Corpus:
    """Joined texts that are too long to tokenize whole. A position counts characters, or ids where a text is ids."""

    def __init__(self, parts: list[str | Tensor], tokenizer: Any) -> None:
        self._parts, self._tokenizer = parts, tokenizer
        self._starts = [0, *itertools.accumulate(map(len, parts))]

    def excerpts(self, count: int, length: int) -> Tensor:
        """Return `length` tokens from each of `count` equal sections, joined.

        The first excerpt begins with the corpus and the last one ends with it. The others lie evenly in between.
        """
        bounds = [self._starts[-1] * index // count for index in range(count + 1)]
        sections = enumerate(itertools.pairwise(bounds))
        return torch.cat([self._excerpt(start, end, index / (count - 1), length) for index, (start, end) in sections])

    def _excerpt(self, start: int, end: int, place: float, length: int) -> Tensor:
        """Return up to `length` tokens of a section: its first if `place` is 0, and its last if `place` is 1."""
        wanted = length + 2 * _EDGE_TOKENS
        span = min(wanted * _CHARACTERS_PER_TOKEN, end - start)
        while True:
            first = start + round((end - start - span) * place)
            ids = _ids(self._between(first, first + span), self._tokenizer)
            if len(ids) >= wanted or span == end - start:
                break
            span = min(2 * span, end - start)
        spare = max(len(ids) - length, 0)
        skipped = round(spare * place) if place in (0, 1) else spare // 2
        return ids[skipped : skipped + length]

    def _between(self, start: int, end: int) -> list[str | Tensor]:
        touched = range(bisect.bisect_right(self._starts, start) - 1, bisect.bisect_left(self._starts, end))
        return [self._parts[at][max(start - self._starts[at], 0) : end - self._starts[at]] for at in touched]


def _ids(parts: list[str | Tensor], tokenizer: Any) -> Tensor:
    """Return the token ids of all parts, joined."""
    pieces = [torch.zeros(0, dtype=torch.long)]
    for part in parts:
        ids = tokenizer(part, add_special_tokens=False, verbose=False)["input_ids"] if isinstance(part, str) else part
        pieces.append(torch.as_tensor(ids, dtype=torch.long))
    return torch.cat(pieces)


def cleaned(text: Any) -> str | Tensor:
    """Return a string without what Windows adds to it, or token ids as one row."""
    if isinstance(text, str):
        return text.removeprefix("\ufeff").replace("\r\n", "\n")
    try:
        ids = torch.as_tensor(text)
    except (RuntimeError, TypeError, ValueError):
        ids = None
    if ids is None or (ids.is_floating_point() and ids.numel()):
        raise QuantizationError(f"Each text must be a string or token ids, and one is {repr(text)[:40]}.")
    return ids.flatten().long().cpu()


def opening(tokenizer: Any) -> list[int]:
    """Return the start token in a list if the tokenizer puts one before a text, or else an empty list."""
    start = [] if tokenizer is None else tokenizer("a")["input_ids"][:1]
    return start if start and start == [tokenizer.bos_token_id] else []
