"""Judging a language model against the float one as it will run: a prefill, and then a cached step for each token."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from opquant.analysis.calls import TOKENS_PER_SAMPLE, Call
from opquant.analysis.compare import Comparison
from opquant.analysis.further import further_from_float
from opquant.analysis.outline import Outline, OutputSpec
from opquant.core.inputs import digest
from opquant.core.progress import Progress
from opquant.core.traits import Trait
from opquant.language import Sessions, Window
from opquant.llm._reference import Reference
from opquant.report.data import Evidence, Measurement, Source

NAME = "output"  # as `quantize` calls a model's only output

_PASSAGE = 2 * TOKENS_PER_SAMPLE  # rows of logits
_MOST_PASSAGES = 8  # which are 16 samples, and some seconds of a small model's program
_SHORTEST_PROMPT = 2  # tokens, so that a prefill is tried too

Logits = Callable[[Window], Tensor]  # from a window to all its logits as (1, n, vocabulary)


class Passage(NamedTuple):
    """The logits of a `window` from the position `start` up to `stop`. The tokens through `start` are the prompt."""

    window: Window
    start: int
    stop: int

    @property
    def call(self) -> Call:
        """The passage's own tokens, for the comparer."""
        return Call([self.window.tokens[:, self.start : self.stop]], [True])


def whole(window: Window) -> Passage:
    """Return all of a window after the shortest prompt."""
    return Passage(window, max(window.prompt, _SHORTEST_PROMPT) - 1, window.tokens.shape[1])


def spread(windows: Sequence[Window]) -> list[Passage]:
    """Return some passages that do not overlap, after prompts from the shortest to the longest."""
    passages = [
        Passage(window, max(start, first), min(start + _PASSAGE, end))
        for window, first, end in map(whole, windows)
        for start in range(window.prompt - 1, end, _PASSAGE)
    ]
    places = torch.linspace(0, len(passages) - 1, min(len(passages), _MOST_PASSAGES)).round().long()
    return [passages[place] for place in places]


def stepped(sessions: Sessions, passages: Iterable[Passage], seconds: float) -> Iterator[tuple[Passage, Tensor]]:
    """Yield each passage with its logits from cached steps. After `seconds`, the present passage ends early."""
    deadline = time.monotonic() + seconds
    for window, start, stop in passages:
        feed, ids = sessions(window.source), window.tokens
        rows = [feed(ids[:, : start + 1]).clone()]
        while start + len(rows) < stop and time.monotonic() < deadline:
            rows.append(feed(ids[:, start + len(rows), None]).clone())
        yield Passage(window, start, start + len(rows)), torch.cat(rows, 1)
        if time.monotonic() >= deadline:
            return


def at_once(logits: Logits, passages: Iterable[Passage]) -> Iterator[Tensor]:
    """Yield each passage's logits from one call on its whole window."""
    last, rows = None, torch.empty(0)
    for window, start, stop in passages:
        if window is not last:
            last, rows = window, logits(window)
        yield rows[:, start:stop].to("cpu", torch.float32, copy=True)


def compared(vocabulary: int, rows: Iterable[tuple[Passage, Tensor, Tensor]]) -> Comparison:
    """Compare the float model's logits of each passage with the others."""
    comparison = Comparison(_outline(vocabulary))
    for passage, wanted, got in rows:
        comparison.add(passage.call, _centred(wanted), _centred(got))
    return comparison


@torch.no_grad()
def against(
    reference: Reference,
    sessions: Sessions,
    windows: Sequence[Window],
    is_program: bool,
    seconds: float,
    progress: Progress,
) -> Measurement:
    """Compare cached steps over whole `windows` with a model of transformers. A repeated window counts once."""
    offered = [
        whole(window) for window in {digest([window.tokens, *window.source], ""): window for window in windows}.values()
    ]
    done: list[Passage] = []

    def rows() -> Iterator[tuple[Passage, Tensor, Tensor]]:
        progress.stage("evaluate", 1)
        for passage, got in stepped(sessions, progress.track(offered), seconds):
            (wanted,) = at_once(lambda window: reference.logits(window.tokens, window.source), [passage])
            done.append(passage)
            yield passage, wanted, got

    comparison = compared(reference.interface.vocabulary, rows())
    evidence = Evidence(comparison.samples, Source.GIVEN, is_program, was_cut_short=is_cut_short(done, offered))
    return Measurement(comparison.outputs(), evidence)


def is_cut_short(done: Sequence[Passage], offered: Sequence[Passage]) -> bool:
    """Tell whether `stepped` reached its time limit."""
    return len(done) < len(offered) or done[-1].stop < offered[-1].stop


def departure(
    passages: Sequence[Passage],
    exact: Sequence[Tensor],
    graph: Sequence[Tensor],
    program: Sequence[Tensor],
    negligible: float,
) -> tuple[float, float] | None:
    """Return the SQNR of the program and of its graph against float, if the program's is clearly lower."""
    if sum(stop - start for _, start, stop in passages) < TOKENS_PER_SAMPLE:  # single rows differ by 10 dB by chance
        return None
    outline, calls = _outline(exact[0].shape[-1]), [passage.call for passage in passages]
    outputs = (list(map(_centred, rows)) for rows in (exact, graph, program))
    worse = further_from_float(outline, calls, next(outputs), next(outputs), next(outputs), (), [negligible])
    return next(((of_program, of_graph) for _, of_program, of_graph in worse), None)


def _outline(vocabulary: int) -> Outline:
    return Outline((OutputSpec(NAME, Trait.LAYER),), True, {vocabulary: 0}, token_input=0)


def _centred(logits: Tensor) -> list[Tensor]:
    """Return the logits minus each row's mean, as a list. The softmax ignores the mean, which may dominate the SQNR."""
    return [logits - logits.nan_to_num(0, 0, 0).mean(-1, keepdim=True)]
