"""Quantizing a generative model."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from opquant import api
from opquant.core.diagnostics import summary, warn
from opquant.core.errors import QuantizationError
from opquant.core.inputs import Inputs
from opquant.core.progress import Progress
from opquant.core.schemes import Scheme
from opquant.engine.isolation import full_precision
from opquant.language import Decoder, Interface, LanguageBackend, Window
from opquant.llm import (
    _check,
    _defaults,
    _hosts,
    _hub,
    _interface,
    _rotary,
    _samples,
    _saving,
    _source,
    _survey,
    _texts,
    _verdict,
    _weights,
    _writing,
)
from opquant.llm._generation import Uncached
from opquant.llm._model import LanguageModel
from opquant.llm._processing import Processing
from opquant.llm._reference import Reference
from opquant.quantizer import reporting
from opquant.targets import Target, get_target, language_of


def quantize(
    model: _source.Source,
    texts: Iterable[Any] | None = None,
    *,
    target: str | Target = "xnnpack",
    scheme: str | None = None,
    context: int | None = None,
    cache_bits: int | None = None,
    source_length: int | None = None,
    tokenizer: Any = None,
    revision: str | None = None,
    metric: Callable[[Any], float] | None = None,
    **settings: Any,
) -> LanguageModel:
    """Quantize a generative model of transformers: a name on Hugging Face, a folder or a model. It stays as it is.

    The model may be a decoder, a decoder that also takes images, or an encoder-decoder. Adapters of PEFT are merged.
    It may be quantized already, or be a `.gguf` file. Its weights then keep their codes if the target can hold them.

    Args:
        texts: the samples. Each is a string, token ids, a list of chat messages, a photo of PIL, a waveform at the
            model's sampling rate, or a dict of the processor's tensors. Without any, a decoder writes its own.
        target: a target that has a language-model part, its `language`. That part sets the defaults below.
        scheme: for the built-in targets, the default has 4-bit weights in blocks, or 8-bit ones in an encoder-decoder.
        context: the most tokens of a prompt and its answer. The default is 1024, or 512 for an encoder-decoder, or the
            model's own if that is less.
        cache_bits: the width of the cached keys and values.
        source_length: the longest input of an encoder that takes several lengths.
        tokenizer: a tokenizer or a processor, or its name or folder. By default it comes from where the model did.
        revision: the branch, tag or commit of a name on Hugging Face. Wherever a name is taken, it may also be
            spelled "owner/model@revision".
        metric: scores a model that has the `generate` and `logits` of the result, and can be called as transformers'.
        settings: for `opquant.quantize`, such as `effort`, `tolerance`, `overrides` and `work_dir`. The target
            "gguf" needs `template`, the path of the model's float GGUF file.
    """
    model = _hub.pinned(model, revision)
    chip, config = get_target(target), _source.config_of(model)
    kind = language_of(chip)
    chosen = chip.scheme(scheme or kind.SCHEME or chip.schemes[0].name)
    chosen = _defaults.at_8_bits(chip, chosen) if config.is_encoder_decoder and not scheme else chosen
    kind.table_scheme(chosen)
    options = {name: settings.pop(name) for name in kind.OPTIONS if name in settings}
    if "template" in settings:
        raise QuantizationError(f"template= is for the target 'gguf', not for {chip.name}. Leave it out.")
    kind.check_options(config, options)
    if cache_bits not in (None, *kind.CACHE_BITS):
        offered = " or ".join(map(str, kind.CACHE_BITS))
        raise QuantizationError(
            f"cache_bits={cache_bits!r} is not supported: a cache on {chip.name} has {offered} bits."
        )
    _survey.sliding_windows(config)  # refuses before the weights are loaded
    context, samples = _interface.context_of(config, context), None if texts is None else _samples.listed(texts)
    _require_kind(config, samples, source_length, kind, chip)
    processing = Processing(model, tokenizer)

    with torch.inference_mode(False), full_precision():
        source = _source.model_of(model, _samples.has_images(samples or ()))
        _weights.require_plain(source)
        processor = processing.if_any()
        interface, prepared = _interface_of(source, samples, processing, context, source_length, kind)
        reference, seed = Reference(source, interface), settings.get("seed", 0)
        checked = functools.partial(_checked, source, reference, kind, cache_bits or kind.CACHE_BITS[0], options)
        with Progress(settings.get("progress", True)) as shown:
            if prepared is None:
                checked([_samples.made_up(interface)])  # a model is refused before it spends minutes on writing
                windows = _writing.own_windows(reference, processor and processing.tokenizer, seed, shown)
            else:
                windows = _writing.windows_of(prepared, reference, processing, seed, shown)
                if _takes_own_text(settings, chosen, interface):
                    windows += _writing.own_windows(reference, processor and processing.tokenizer, seed, shown)
        warn(short := _texts.shortage(windows, interface) + _weights.off_grid(source), "model.report")
        own, called, backend, decoder = checked(windows := _samples.with_padding(windows, interface))
    shape = backend.shape

    if callable(metric):
        settings["metric"] = lambda module: metric(
            Uncached(shape, processor, lambda window: _run(module, backend, window))
        )
    elif metric is not None:
        settings["metric"] = metric  # which `quantize` refuses
    result = api.quantize(
        decoder,
        list(map(backend.batch, windows)),
        target=_saving.for_language(chip),
        scheme=chosen.name,
        dynamic_shapes=backend.dynamic_shapes(),
        **_defaults.completed(settings, chip, chosen, scheme is not None, backend, own, called),
    )
    name = reporting.name_of(model) if isinstance(model, nn.Module) else str(model)
    parts = _saving.Parts(result, chip, backend, processor, windows[0], tuple(windows))
    report, findings = reporting.renamed(result.report, name), short + _rotary.notes(shape.original_length, context)
    if (cached := _verdict.as_cached(parts)) is not None:
        report, ruined = report.with_measurement(cached[0]), cached[1]
        if ruined and result.recipe.strict:
            raise QuantizationError(f"With strict=True, {summary(ruined, 'a run without it')}")
        warn(ruined, "model.report")
        findings += ruined
    report = replace(report, diagnostics=(*findings, *report.diagnostics))
    result = replace(result, report=report, diagnostics=[*findings, *result.diagnostics])
    return LanguageModel(parts._replace(result=result))


def _takes_own_text(settings: dict[str, Any], scheme: Scheme, interface: Interface) -> bool:
    """Tell whether the model should write texts beside the user's, since training its scales needs more than GPTQ."""
    has_source = interface.encoder or interface.images
    return settings.get("effort") == "high" and (scheme.weight_bits or 8) < 8 and not has_source


def _checked(
    source: Any,
    reference: Reference,
    kind: type[LanguageBackend],
    cache_bits: int,
    options: dict[str, Any],
    windows: list[Window],
) -> tuple[Any, dict[str, nn.Module], LanguageBackend, Decoder]:
    """Return a copy of the model, its modules that run by their paths, its backend and its decoder.

    Raise unless that decoder computes what the model does.
    """
    interface = reference.interface
    own = _hosts.own_copy(source, interface)
    with _hosts.calls_of(own.modules()) as called:
        shape, survey = _survey.surveyed(_hosts.host_of(own, interface), reference, windows)
    parts = {path: module for path, module in own.named_modules() if module in called}
    backend = kind(shape, cache_bits).with_options(parts, options)
    decoder = backend.decoder(_hosts.host_of(own, shape), survey)
    _check.require_same_logits(reference, own, backend, survey, windows)
    return own, parts, backend, decoder


def _require_kind(
    config: Any, samples: list[Any] | None, source_length: int | None, kind: type[LanguageBackend], chip: Target
) -> None:
    """Refuse samples and settings that do not go with this kind of model, or with the target."""
    if config.is_encoder_decoder and not samples:
        raise QuantizationError("An encoder-decoder cannot write its encoder's inputs. Pass some dozen of them.")
    if not config.is_encoder_decoder and source_length is not None:
        raise QuantizationError(
            "source_length is for an encoder-decoder, and this model is none. Pass context instead."
        )
    if not config.is_encoder_decoder and _samples.has_images(samples or ()) and not kind.TAKES_IMAGES:
        raise QuantizationError(
            f"On {chip.name}, a prompt can hold no image. Pass samples of text, or target='xnnpack'."
        )


def _interface_of(
    model: Any,
    samples: list[Any] | None,
    processing: Processing,
    context: int,
    source_length: int | None,
    kind: type[LanguageBackend],
) -> tuple[Interface, _samples.Samples | None]:
    """Return the model's interface for such samples, and the samples as its processor prepares them."""
    processor, has_encoder = processing.if_any(), model.config.is_encoder_decoder
    tokens = _interface.tokens_of(model, processing.tokenizer if processor else None)
    interface = Interface(context, _interface.vocabulary_of(model), tokens)
    if samples is None:
        return interface, None
    name, most = (model.main_input_name, _samples.MOST_SOURCES) if has_encoder else (None, _samples.MOST_PHOTOS)
    prepared = _samples.prepared(samples, processing, name, most)
    if has_encoder:
        interface = _interface.with_encoder(
            interface, model, prepared.prompts, source_length, kind.PADS_SOURCES, processor
        )
    elif prepared.prompts:
        interface = _interface.with_images(interface, model, prepared.prompts[0], processing.photo_size)
    return interface, prepared


def _run(module: Any, backend: LanguageBackend, window: Window) -> torch.Tensor:
    """Return a window's logits from a float decoder or a converted graph."""
    device = module.device if isinstance(module, Decoder) else next(iter(module.state_dict().values())).device
    return module(*Inputs.of(backend.batch(window)).map(lambda tensor: tensor.to(device)).args)
