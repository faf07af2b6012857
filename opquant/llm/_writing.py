"""Text that the float model writes for its own calibration, and the windows of samples that have a source."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from opquant.core.errors import QuantizationError, first_line
from opquant.core.progress import Progress
from opquant.language import Window
from opquant.llm import _inputs, _samples, _texts
from opquant.llm._processing import Processing
from opquant.llm._reference import MODEL_ERRORS, Reference, TransformersCache
from opquant.llm._samples import Samples
from opquant.llm._sampling import Sampling, continuation

_LENGTH = 128  # tokens in a window that the model writes; longer ones take more steps, and calibrate no better
_WITH_IMAGE = 256  # tokens in the window of a photo, of which there are few
_MOST_ROWS = 64
_LONGEST_ANSWER = 128  # tokens of an encoder-decoder's
_SHORTEST_ANSWER = 3  # so that there is a prefill, a cached step and a length that export leaves open

# The chats begin with these. They span what people ask a small model, since the answers decide what calibration sees.
_REQUESTS = (
    "Explain how vaccines work.",
    "Write a Python function that merges two sorted lists.",
    "Write a short story about a lighthouse keeper.",
    "A shirt costs $24 after a discount of 20%. What was its price before? Show your steps.",
    "Draft an email that asks a landlord to repair the heating.",
    "What caused the fall of the Roman Empire?",
    "Translate into French and German: The train leaves at half past nine.",
    "Plan a weekend in Tokyo for a family with two children.",
    "My JavaScript promise never resolves. How do I find out why? Show some code.",
    "Hi! I had a long day and cannot sleep. Any advice?",
    "Return a JSON object that describes a library book.",
    "Compare cats and dogs as pets, in a table.",
    "¿Cuál es la mejor manera de aprender a cocinar?",
    "Summarize the plot of Hamlet in five bullet points.",
    "请介绍一下太阳系的行星。",
    "Who was Marie Curie, and when did she live?",
)


def own_windows(reference: Reference, tokenizer: Any, seed: int, progress: Progress) -> list[Window]:
    """Return windows that the model samples side by side. With a chat template, half of them are chats.

    The others are documents, each of which starts with a random token. Where a text ends, the next one follows.
    """
    interface, generator = reference.interface, torch.Generator().manual_seed(seed)
    chats = [_asking(request, tokenizer) for request in _REQUESTS] if _texts.takes_chats(tokenizer) else []
    length = min(interface.context, max([_LENGTH, *(2 * len(chat) for chat in chats)]))  # a template may be long
    count, chats = (
        min(-(-_texts.MOST_TOKENS // length), _MOST_ROWS),
        [chat for chat in chats if 2 * len(chat) <= length],
    )
    asked, known = (
        itertools.cycle(chats),
        min(len(tokenizer), interface.vocabulary) if tokenizer else interface.vocabulary,
    )

    def opening(row: int) -> Iterator[int]:
        if chats and row % 2:
            return iter(next(asked))
        return iter([*_texts.opening(tokenizer), int(torch.randint(known, (), generator=generator))])

    scripts, cache = [opening(row) for row in range(count)], TransformersCache(reference)
    columns = [torch.tensor([[next(script)] for script in scripts])]
    progress.stage("write text", 1)
    for _ in progress.track(range(length - 1)):
        sampled = Sampling(1.0).draw(cache.feed(columns[-1])[:, 0], generator).tolist()
        for row in range(count):
            if (scripted := next(scripts[row], None)) is not None:
                sampled[row] = scripted
            elif sampled[row] in interface.tokens.end_ids:
                scripts[row] = opening(row)
        columns.append(torch.tensor(sampled)[:, None])
    return _texts.spread_over(interface.context, list(torch.cat(columns, 1)))


def windows_of(
    samples: Samples, reference: Reference, processing: Processing, seed: int, progress: Progress
) -> list[Window]:
    """Return the windows of a user's samples. The model answers each prompt, so that its own kind of text is seen."""
    interface, generator = reference.interface, torch.Generator().manual_seed(seed)
    answered: list[Window] = []
    if samples.prompts:
        prompts = [_samples.prompt_of(interface, sample) for sample in samples.prompts]
        progress.stage("answer the samples", 1)
        try:
            answered = [_answered(prompt, reference, generator) for prompt in progress.track(prompts)]
        except QuantizationError:
            raise
        except MODEL_ERRORS as error:
            raise QuantizationError(
                f"transformers cannot run the model on a sample: {first_line(error)}. Prepare each with its processor."
            ) from error
    if interface.encoder:
        spread = _texts.spread_over(interface.context, [window.tokens[0] for window in answered])
        return [window._replace(positions=moved.positions) for window, moved in zip(answered, spread, strict=True)]
    if answered and not samples.texts:
        return answered
    tokenizer = processing.tokenizer if any(isinstance(text, str) for text in samples.texts) else processing.given
    texts = _texts.windows(samples.texts, tokenizer, interface.context, interface.vocabulary)
    return (
        answered + _samples.with_any_image(_some(texts, len(answered)), interface, answered)
        if interface.images
        else texts
    )


def _asking(request: str, tokenizer: Any) -> list[int]:
    """Return the ids of a chat up to where the answer to `request` begins."""
    text = _texts.rendered([{"role": "user", "content": request}], tokenizer, asks=True)
    return tokenizer(text, add_special_tokens=False)["input_ids"]


def _some(windows: Sequence[Window], count: int) -> Sequence[Window]:
    """Return about `count` of the windows, or all for 0. Each runs the vision tower, though it has no image."""
    return windows[:: max(len(windows) // count, 1)] if count else windows


def _answered(prompt: _samples.Prompt, reference: Reference, generator: torch.Generator) -> Window:
    interface, (ids, source, has_answer) = reference.interface, prompt
    ids = torch.tensor([[interface.tokens.start_id]]) if ids is None else ids
    if interface.encoder:
        fewest, most = _SHORTEST_ANSWER + len(interface.tokens.forced), _LONGEST_ANSWER
    else:  # a decoder's weights need some thousand tokens, which few photos must give
        fewest = most = max(_WITH_IMAGE - ids.shape[1], _WITH_IMAGE // 4)
    if not has_answer or ids.shape[1] < _SHORTEST_ANSWER:
        feed = TransformersCache(reference, source).feed
        new: Tensor = continuation(feed, interface, ids, Sampling(1.0), generator, most, fewest)
        ids = torch.cat([ids, new], 1)
    return Window(ids, torch.arange(ids.shape[1])[None], source, _inputs.prompt_length(interface, ids, source))
