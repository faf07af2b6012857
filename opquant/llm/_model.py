"""Quantizing a language model."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from opquant import api
from opquant.analysis.running import TIME_LIMIT
from opquant.api import Result
from opquant.api.lowering import EXAMPLE, compiled, reported
from opquant.core.devices import on_cpu
from opquant.core.diagnostics import Diagnostic, summary, warn
from opquant.core.errors import QuantizationError, require_number
from opquant.core.turns import taking_turns
from opquant.language import LanguageBackend, QuantizedDecoder, Session, Sessions
from opquant.llm import _check, _rotary, _source, _survey, _texts, _verdict, _weights
from opquant.llm._generation import Generating
from opquant.llm._program import LanguageProgram
from opquant.quantizer import reporting
from opquant.report import Report
from opquant.targets import Target, get_target, language_of

_USUAL_CONTEXT = 1024
_LEAST_CONTEXT = 8


class LanguageModel(Generating):
    """A quantized language model. Its `generate` and `logits` run the converted graph with its cache, in torch."""

    _IS_PROGRAM = False

    def __init__(
        self, result: Result, target: Target, backend: LanguageBackend, tokenizer: Any, tokens: Tensor
    ) -> None:
        super().__init__(backend.shape.context, backend.shape.vocabulary, backend.shape.end_ids)
        self.report: Report = result.report
        self.diagnostics: list[Diagnostic] = result.diagnostics
        self.tokenizer = tokenizer
        self._result, self._target, self._backend, self._tokens = result, target, backend, tokens

    def lower(self, *, time_limit: float = TIME_LIMIT, strict: bool | None = None, **options: Any) -> LanguageProgram:
        """Compile and verify the model. The options are those of `opquant.lower`, and of the target's `language`.

        `program.report` judges the program against the float model, through cached steps on the held-out text, for at
        most `time_limit` seconds.
        """
        require_number("time_limit", time_limit, 0, math.inf)

        def compile(module: Any, example: Any = None, **settings: Any) -> Any:
            return compiled(module, example, self._target, EXAMPLE, **settings)[0]

        with taking_turns():
            module, size = on_cpu(self._result.module), self._result.report.quantized_bytes
            program, sessions = self._backend.lower(QuantizedDecoder(module, size, self._tokens, compile), options)
            program = _verdict.judged(program, sessions, self._result, self._target, self._backend, time_limit)
        program = reported(program, self.report, self._result.recipe.strict if strict is None else strict)
        return LanguageProgram(program, sessions, self.context, self._vocabulary, self._end_ids)

    @cached_property
    def _sessions(self) -> Sessions:
        return self._backend.sessions(on_cpu(self._result.module))

    def _session(self) -> Session:
        return self._sessions()


def quantize(
    model: _source.Source,
    texts: Iterable[str] | Iterable[Tensor],
    *,
    target: str | Target,
    scheme: str | None = None,
    context: int | None = None,
    cache_bits: int | None = None,
    tokenizer: Any = None,
    **settings: Any,
) -> LanguageModel:
    """Quantize a causal model of transformers: a name on Hugging Face, a folder or a model. It stays as it is.

    Args:
        texts: strings, or token ids. Some thousand tokens are enough.
        target: a target that has a language-model part, its `language`. That part sets the defaults below.
        scheme: for the built-in targets, the default has 4-bit weights in blocks.
        context: the most tokens of a prompt and its answer. The default is 1024, or the model's own if that is less.
        cache_bits: the width of the cached keys and values.
        tokenizer: a tokenizer, or its name or folder. By default it comes from where the model did.
        settings: for `opquant.quantize`, such as `effort`, `overrides` and `work_dir`.
    """
    chip = get_target(target)
    kind = language_of(chip)
    chosen = chip.scheme(scheme or kind.SCHEME or chip.schemes[0].name)
    table = kind.table_scheme(chosen)
    if cache_bits not in (None, *kind.CACHE_BITS):
        offered = " or ".join(map(str, kind.CACHE_BITS))
        raise QuantizationError(
            f"cache_bits={cache_bits!r} is not supported: a cache on {chip.name} has {offered} bits."
        )
    config, texts = _source.config_of(model), _texts.listed(texts)
    _survey.sliding_windows(config)  # refuses before the weights are loaded
    text_config = config.get_text_config(decoder=True)
    most = getattr(text_config, "max_position_embeddings", None) or 2**31
    context = min(most, _USUAL_CONTEXT) if context is None else context
    require_number("For this model, context", context, _LEAST_CONTEXT, most * _rotary.stretch(text_config), whole=True)
    if tokenizer is not None or any(isinstance(text, str) for text in texts):
        tokenizer = _source.tokenizer_of(model if tokenizer is None else tokenizer)
    windows = _texts.windows(texts, tokenizer, context, text_config.vocab_size)
    warn(short := _texts.shortage(windows), "model.report")

    with torch.inference_mode(False):
        source = _source.model_of(model)
        _weights.require_plain(source)
        own, shape, layers = _survey.surveyed(source, windows, context)
        backend = kind(shape, cache_bits or kind.CACHE_BITS[0])
        decoder, batches = backend.decoder(own, layers), list(map(backend.batch, windows))
        _check.require_same_logits(source, decoder, backend, windows[0].tokens)
    short += _rotary.notes(shape.original_length, context)
    overrides = dict(settings.pop("overrides", None) or {})
    defaults: dict[str, Any] = {"objective": "kl"}
    if settings.get("max_bytes") is None:  # a budget chooses these itself
        overrides = {torch.ops.aten.embedding.default: table} | overrides
        may_widen = (chosen.weight_bits or 8) < 8 and settings.get("effort") != "low" and not settings.get("strict")
        defaults |= {"spare_bits": kind.SPARE_BITS} if may_widen else {}
    result = api.quantize(
        decoder,
        batches,
        target=replace(chip, schemes=(*chip.schemes, *kind.EXTRA_SCHEMES)) if kind.EXTRA_SCHEMES else chip,
        scheme=chosen.name,
        dynamic_shapes=backend.dynamic_shapes(),
        overrides={**backend.overrides(), **overrides},
        **defaults | settings,
    )
    name = reporting.name_of(model) if isinstance(model, nn.Module) else str(model)
    report = reporting.renamed(result.report, name)
    if (cached := _verdict.with_cache(result, backend)) is not None:
        report, ruined = report.with_measurement(cached[0]), cached[1]
        if ruined and result.recipe.strict:
            raise QuantizationError(f"With strict=True, {summary(ruined, 'a run without it')}")
        warn(ruined, "model.report")
        short += ruined
    report = replace(report, diagnostics=(*short, *report.diagnostics))
    result = replace(result, report=report, diagnostics=[*short, *result.diagnostics])
    return LanguageModel(result, chip, backend, tokenizer, windows[0].tokens)
