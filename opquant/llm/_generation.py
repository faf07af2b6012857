"""Prefill and cached steps, on a converted graph or on a program."""

import abc
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from opquant.api.candidates import findings_of
from opquant.api.evaluating import scored
from opquant.core.errors import QuantizationError, require_number
from opquant.core.progress import Progress
from opquant.core.turns import taking_turns
from opquant.language import Session
from opquant.llm import _judging, _source, _texts
from opquant.quantizer import reporting
from opquant.quantizer.capture import require_eval
from opquant.report import Report
from opquant.report.data import Score


class Generating(abc.ABC):
    """A model that generates text. `context` is the most tokens that a text may have, including the prompt."""

    _IS_PROGRAM = True

    def __init__(self, context: int, vocabulary: int, end_ids: tuple[int, ...]) -> None:
        self.context, self._vocabulary, self._end_ids = context, vocabulary, end_ids

    @property
    def vocabulary(self) -> int:
        """The number of logits in a row."""
        return self._vocabulary

    @abc.abstractmethod
    def _session(self) -> Session: ...

    @taking_turns()
    @torch.no_grad()
    def generate(self, ids: Tensor, max_new_tokens: int = 32) -> Tensor:
        """Generate greedily from a prompt of shape (1, n), and return the new ids as (1, m).

        It stops early after one of the model's end tokens, and where the context is full.
        """
        require_number("max_new_tokens", max_new_tokens, 0, 2**31, whole=True)
        ids = self._checked(ids, self.context - 1, " with a new token")
        feed, new = self._session(), list[int]()
        for _ in range(min(max_new_tokens, self.context - ids.shape[1])):
            ids = feed(ids).argmax(-1)
            new.append(int(ids))
            if new[-1] in self._end_ids:
                break
        return torch.tensor([new], dtype=torch.long)

    @taking_turns()
    @torch.no_grad()
    def logits(self, ids: Tensor, prefill: int | None = None) -> Tensor:
        """Take the first `prefill` of the `ids` at once, or all, and each of the others in a cached step.

        Returns (1, rows, vocabulary): the prefill's last row, and then a row for each step.
        """
        ids = self._checked(ids, self.context, "")
        prefill = ids.shape[1] if prefill is None else prefill
        require_number("prefill", prefill, 1, ids.shape[1], whole=True)
        pieces = ids.split([prefill, *[1] * (ids.shape[1] - prefill)], 1)
        return torch.cat(list(map(self._session(), pieces)), 1)

    @taking_turns()
    def evaluate(
        self,
        model: _source.Source,
        texts: Iterable[str] | Iterable[Tensor],
        *,
        tokenizer: Any = None,
        metric: Callable[[Any], float] | None = None,
        tolerance: float | None = None,
        time_limit: float = math.inf,
        progress: bool = True,
    ) -> Report:
        """Compare this model with the float `model` through cached steps on `texts`, as `opquant.evaluate` does.

        `model` and `tokenizer` are as for `opquant.llm.quantize`. `metric` gets the float model, and then this object.
        """
        _source.config_of(model)
        texts = _texts.listed(texts)
        if any(isinstance(text, str) for text in texts):
            tokenizer = _source.tokenizer_of(tokenizer or getattr(self, "tokenizer", None) or model)
        windows = [window.tokens for window in _texts.windows(texts, tokenizer, self.context, self._vocabulary)]
        reference = _source.model_of(model)
        require_eval(reference)
        with Progress(progress) as shown:
            measurement = _judging.against(reference, self._session, windows, self._IS_PROGRAM, time_limit, shown)
        run = reporting.run_of(reporting.name_of(reference), (), "", 0)
        report = replace(findings_of(self), run=run).with_measurement(measurement)
        return (
            report
            if metric is None
            else scored(report, Score(float(metric(reference)), float(metric(self))), tolerance)
        )

    def _checked(self, ids: Any, most: int, more: str) -> Tensor:
        if not isinstance(ids, Tensor) or ids.is_floating_point() or ids.shape[:-1] != (1,) or not ids.numel():
            given = f"{ids.dtype} of shape {list(ids.shape)}" if isinstance(ids, Tensor) else type(ids).__name__
            raise QuantizationError(
                f"ids must be integers of shape (1, n), with n at least 1, not {given}. "
                "Pass tokenizer(text, return_tensors='pt').input_ids."
            )
        if ids.shape[1] > most:
            raise QuantizationError(
                f"The prompt has {ids.shape[1]} tokens, and does not fit the context of {self.context}{more}. "
                "Shorten it, or quantize with a larger context."
            )
        if not 0 <= int(ids.min()) <= int(ids.max()) < self._vocabulary:
            raise QuantizationError(f"ids must lie from 0 to {self._vocabulary - 1}. Use the model's own tokenizer.")
        return ids.long().cpu()
