"""Prefill and cached steps, on a converted graph, a program or the float model."""

import abc
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from opquant.api.candidates import findings_of
from opquant.api.evaluating import scored
from opquant.core.errors import QuantizationError, require_number
from opquant.core.progress import Progress
from opquant.core.turns import taking_turns
from opquant.language import Interface, Session, Source, Window
from opquant.llm import _inputs, _interface, _judging, _samples, _source, _writing
from opquant.llm._processing import Processing
from opquant.llm._reference import Reference, TransformersCache
from opquant.llm._sampling import Sampling, continuation
from opquant.quantizer import reporting
from opquant.quantizer.capture import require_eval
from opquant.report import Report
from opquant.report.data import Score


class Output(NamedTuple):
    """What calling a generative model returns. `loss` is the mean cross-entropy, if there were labels."""

    logits: Tensor
    loss: Tensor | None = None


class Generating(abc.ABC):
    """A model that generates text. `context` is the most tokens that a text may have, including the prompt.

    The keywords `inputs` of its methods are the tensors of the model's processor, such as `pixel_values` for a prompt
    with images, or `input_features` or `input_ids` for an encoder.
    """

    _IS_PROGRAM = True

    def __init__(self, interface: Interface, processor: Any = None) -> None:
        self.interface, self.context, self.processor = interface, interface.context, processor

    @property
    def vocabulary(self) -> int:
        """The number of logits in a row."""
        return self.interface.vocabulary

    @property
    def tokenizer(self) -> Any:
        """The model's tokenizer, or `None` if it has none. A file holds none."""
        return getattr(self.processor, "tokenizer", self.processor)

    @abc.abstractmethod
    def _session(self, source: Source = ()) -> Session: ...

    @taking_turns()
    @torch.no_grad()
    def generate(
        self,
        ids: Tensor | None = None,
        max_new_tokens: int = 32,
        *,
        do_sample: bool | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        **inputs: Any,
    ) -> Tensor:
        """Generate from a prompt of shape (1, n), and return the new ids as (1, m).

        It stops early after one of the model's end tokens, and where the context is full. An encoder-decoder needs no
        `ids`. Each token is the most likely one, unless `do_sample`, `temperature`, `top_k` or `top_p` asks for a
        draw. With a `seed`, the draws are the same each time and leave torch's own generator alone.
        """
        require_number("max_new_tokens", max_new_tokens, 0, 2**31, whole=True)
        require_number("seed", seed or 0, 0, 2**63 - 1, whole=True)
        draws = (temperature, top_k, top_p) != (None,) * 3 if do_sample is None else do_sample
        sampling = Sampling(
            (1.0 if temperature is None else temperature) if draws else 0.0, top_k, 1.0 if top_p is None else top_p
        )
        ids, source = self._checked(ids, inputs, self.context - 1, " with a new token")
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        return continuation(self._session(source), self.interface, ids, sampling, generator, max_new_tokens)

    @taking_turns()
    @torch.no_grad()
    def logits(self, ids: Tensor | None = None, prefill: int | None = None, **inputs: Any) -> Tensor:
        """Take the first `prefill` of the `ids` at once, or all, and each of the others in a cached step.

        Returns (1, rows, vocabulary): the prefill's last row, and then a row for each step. A prefill takes all images.
        """
        ids, source = self._checked(ids, inputs, self.context, "")
        prefill = ids.shape[1] if prefill is None else prefill
        require_number("prefill", prefill, _inputs.prompt_length(self.interface, ids, source), ids.shape[1], whole=True)
        return self._rows(ids, prefill, source)

    def __call__(self, input_ids: Tensor | None = None, labels: Tensor | None = None, **inputs: Any) -> Output:
        """Return the logits of every position of a batch of texts without images, as a model of transformers does."""
        encoder, start = self.interface.encoder, self.interface.tokens.start_id
        inputs = _inputs.given({"input_ids": input_ids} | inputs)
        texts = inputs.pop("decoder_input_ids" if encoder else "input_ids", None)
        if encoder and texts is None and labels is not None:
            texts = nn.functional.pad(labels[:, :-1].clamp_min(0), (1, 0), value=start)
        if not isinstance(texts, Tensor) or texts.dim() != 2:
            raise QuantizationError(f"Pass {'decoder_' * bool(encoder)}input_ids of the shape (batch, n).")
        rows = [
            {name: value[row, None] if isinstance(value, Tensor) else value for name, value in inputs.items()}
            for row in range(len(texts))
        ]
        for row in () if encoder else rows:  # padding on the right changes no earlier row
            if _inputs.MASK in row and (row[_inputs.MASK].long().diff() <= 0).all():
                del row[_inputs.MASK]
        logits = torch.cat([self.logits(text[None], 1, **row) for text, row in zip(texts, rows, strict=True)])
        if labels is None:
            return Output(logits)
        predictions, targets = (logits, labels) if encoder else (logits[:, :-1], labels[:, 1:])
        return Output(logits, nn.functional.cross_entropy(predictions.flatten(0, 1), targets.flatten().cpu()))

    @taking_turns()
    def evaluate(
        self,
        model: _source.Source,
        texts: Iterable[Any],
        *,
        tokenizer: Any = None,
        metric: Callable[[Any], float] | None = None,
        tolerance: float | None = None,
        time_limit: float = math.inf,
        progress: bool = True,
    ) -> Report:
        """Compare this model with the float `model` through cached steps on `texts`, as `opquant.evaluate` does.

        `model`, `texts` and `tokenizer` are as for `opquant.llm.quantize`. `metric` gets the float model, and then this
        one, each as a `Generating`.
        """
        _source.config_of(model)
        interface, source = self.interface, _source.model_of(model, self.interface.images is not None)
        require_eval(source)
        if (vocabulary := _interface.vocabulary_of(source)) != self.vocabulary:
            raise QuantizationError(
                f"The float model has {vocabulary} tokens, and the quantized one {self.vocabulary}. "
                "Pass the model that it was made from."
            )
        given = self.processor if tokenizer is None else tokenizer
        processing = Processing(model, given, interface.photo_size)
        samples = _samples.prepared(
            _samples.listed(texts), processing, interface.encoder.name if interface.encoder else None, 2**31
        )
        reference = Reference(source, interface)
        with Progress(progress) as shown:
            windows = _writing.windows_of(samples, reference, processing, 0, shown)
            measurement = _judging.against(reference, self._session, windows, self._IS_PROGRAM, time_limit, shown)
        run = reporting.run_of(reporting.name_of(source), (), "", 0)
        report = replace(findings_of(self), run=run).with_measurement(measurement)
        if metric is None:
            return report
        return scored(
            report, Score(float(metric(FloatModel(reference, processing.if_any()))), float(metric(self))), tolerance
        )

    def _checked(self, ids: Any, inputs: dict[str, Any], most: int, more: str) -> tuple[Tensor, Source]:
        if ids is None and self.interface.encoder:
            ids = inputs.pop("decoder_input_ids", torch.tensor([[self.interface.tokens.start_id]]))
        elif not self.interface.encoder:
            prompt = inputs.pop("input_ids", None)
            ids = prompt if ids is None else ids
        ids = _inputs.checked_ids(self.interface, ids, most, more)
        return ids, _inputs.source_of(self.interface, ids, inputs)

    def _rows(self, ids: Tensor, prefill: int, source: Source) -> Tensor:
        pieces = ids.split([prefill, *[1] * (ids.shape[1] - prefill)], 1)
        return torch.cat(list(map(self._session(source), pieces)), 1)


class FloatModel(Generating):
    """The float model, with the methods of a quantized one."""

    def __init__(self, reference: Reference, processor: Any) -> None:
        super().__init__(reference.interface, processor)
        self._reference = reference

    def _session(self, source: Source = ()) -> Session:
        return TransformersCache(self._reference, source).feed

    def _rows(self, ids: Tensor, prefill: int, source: Source) -> Tensor:
        return self._reference.logits(ids, source)[:, prefill - 1 :]


class Uncached(Generating):
    """A decoder that takes whole windows, as a `metric` gets it. It runs the whole text again for each new token."""

    def __init__(self, interface: Interface, processor: Any, run: Callable[[Window], Tensor]) -> None:
        super().__init__(interface, processor)
        self._run = run

    def _session(self, source: Source = ()) -> Session:
        pieces: list[Tensor] = []

        def feed(ids: Tensor) -> Tensor:
            pieces.append(ids)
            text = torch.cat(pieces, 1)
            return self._rows(text, text.shape[1], source)

        return feed

    def _rows(self, ids: Tensor, prefill: int, source: Source) -> Tensor:
        if (images := self.interface.images) and len(source) > 1:
            raise QuantizationError("While it is being quantized, the model takes one image in a prompt. Score it so.")
        source = (torch.zeros(images.program_sizes),) if images and not source else source
        tokens = ids if ids.shape[1] > 1 else ids.repeat(1, 2)  # export takes a length for 2 or more
        logits = self._run(Window(tokens, torch.arange(tokens.shape[1])[None], source))
        return logits[:, prefill - 1 : ids.shape[1]].float().cpu()
