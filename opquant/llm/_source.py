"""Loading a model, and its tokenizer or processor."""

import os
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from opquant.core.constants import is_very_large
from opquant.core.errors import QuantizationError
from opquant.core.extras import imported
from opquant.core.files import expanded
from opquant.core.spill import spilled
from opquant.llm import _adapters, _hub, _weights

Source = str | os.PathLike[str] | nn.Module

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


def transformers() -> ModuleType:
    """Import transformers, or raise an error that says how to install it."""
    return imported("transformers", "llm", "Language models need")


def config_of(source: Source) -> Any:
    """Return the transformers config of a model or a model's name. Raise if it generates no text."""
    if not isinstance(source, nn.Module):
        config = _loaded("AutoConfig", _base_of(source) or source, "a model")
        if _loader_of(config) is None:
            raise QuantizationError(
                f"{str(source)!r} is no causal language model or encoder-decoder. Use opquant quantize for it."
            )
        return config
    model: Any = source.get_base_model() if _adapters.is_wrapped(source) else source  # type: ignore[operator]
    if not isinstance(model, transformers().PreTrainedModel) or not model.can_generate():
        raise QuantizationError(
            f"{type(model).__name__} is no causal language model or encoder-decoder of transformers. Load it with a "
            "class that generates, such as AutoModelForCausalLM."
        )
    return model.config


def model_of(source: Source, with_images: bool = False) -> Any:
    """Return `source` if it is a model, or else load it in the dtype that it was saved in. Adapters are merged.

    Quantized layers become plain ones. A checkpoint that can be loaded without its vision tower is, unless the samples
    come `with_images`.
    """
    if isinstance(source, nn.Module):
        return _adapters.merged(source if _adapters.has_any(source) else _weights.plain(source))
    base, config = _base_of(source), config_of(source)
    # An adapter names its layers as the class that it was trained on does, which may be the one with the tower.
    for loader in dict.fromkeys(_loader_of(config, has_tower) for has_tower in (with_images, True)):
        model, loading = _loaded(str(loader), base or source, "a model that generates text", output_loading_info=True)
        require_all_weights(str(base or source), model, loading)
        model = _weights.plain(model)
        if base is None or (model := _adapters.attached(model, *_hub.place_of(source))) is not None:
            return _spilled(_adapters.merged(model))
    raise QuantizationError(
        f"The adapter {str(source)!r} has no weights for some layers of {base!r} that it names. Load it onto the "
        "model that it was trained on, and pass that PeftModel."
    )


def _spilled(model: Any) -> Any:
    """Move a very large model's weights from its checkpoint's files into scratch files, one at a time."""
    for parameter in model.parameters() if is_very_large(model) else ():
        parameter.data = spilled(parameter.data, is_mapped=True) if type(parameter) is nn.Parameter else parameter.data
    return model


def _base_of(source: Any) -> str | None:
    """Return the name of the model that the adapter `source` is for, or `None` if `source` is no adapter."""
    if not isinstance(source, str | os.PathLike) or is_gguf(source):
        return None
    name, revision = _hub.place_of(source)
    try:
        path = transformers().utils.find_adapter_config_file(name, revision=revision)
    except (OSError, ValueError):  # loading it as a model then says what is wrong
        return None
    if path is None or any(Path(path).parent.glob("model*.safetensors")):  # transformers loads both then
        return None
    if not (base := _adapters.peft().PeftConfig.from_pretrained(str(Path(path).parent)).base_model_name_or_path):
        raise QuantizationError(f"The adapter {str(source)!r} does not name its model. Pass a PeftModel instead.")
    return base


def _loader_of(config: Any, with_images: bool = False) -> str | None:
    """Return the name of transformers' class that loads a model of this `config` with its head."""
    kinds = ["CausalLM", "ImageTextToText"][:: -1 if with_images else 1]
    kinds = ["Seq2SeqLM", "SpeechSeq2Seq", "ImageTextToText"] if config.is_encoder_decoder else kinds
    loaders = (f"AutoModelFor{kind}" for kind in kinds)
    return next((name for name in loaders if type(config) in getattr(transformers(), name)._model_mapping), None)


def require_all_weights(name: str, model: nn.Module, loading: Mapping[str, Any]) -> None:
    if missing := sorted(loading["missing_keys"]):
        raise QuantizationError(
            f"{name} lacks {len(missing)} weight(s) of a {type(model).__name__}, such as {missing[0]!r}, so those "
            "would be random. Name a checkpoint that was saved from that class."
        )


def tokenizer_of(source: Any) -> Any:
    """Return the tokenizer of a name, a folder or a model that was loaded from one.

    A tokenizer is returned as it is.
    """
    if isinstance(source, nn.Module) and not (source := source.name_or_path):
        raise QuantizationError(
            "This model was not loaded by name, so pass its tokenizer=, or token ids for the texts."
        )
    if not isinstance(source, str | os.PathLike):
        return source
    if (base := _base_of(source)) and not (expanded(source) / "tokenizer_config.json").is_file():
        source = base
    tokenizer = _loaded("AutoTokenizer", source, "a tokenizer")
    # Without its files, transformers makes a tokenizer that knows only the special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise QuantizationError(f"{str(source)!r} has no tokenizer. Save it beside the model, with save_pretrained.")
    return tokenizer


def processor_of(source: Any) -> Any:
    """Return the processor of a name, a folder or a model, or its tokenizer if it takes only text.

    A processor or a tokenizer is returned as it is.
    """
    tokenizer = tokenizer_of(source)
    if tokenizer is source or is_gguf(source):
        return tokenizer
    is_own = isinstance(source, str) and _hub.place_of(source).name == tokenizer.name_or_path
    name = source if is_own else tokenizer.name_or_path  # only the source has the revision
    return (
        _loaded("AutoProcessor", name, "a processor")
        if any(file_of(name, file) for file in _PROCESSOR_FILES)
        else tokenizer
    )


def file_of(source: str, name: str) -> str | None:
    """Return the local path of a file of the model with this name or folder, or `None` if it has no such file."""
    place = _hub.place_of(source)
    try:
        return transformers().utils.cached_file(place.name, name, revision=place.revision)
    except OSError:
        return None


def is_gguf(source: Any) -> bool:
    """Tell whether `source` names a GGUF file, by its path or as "owner/model/file.gguf" on Hugging Face."""
    return (
        isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".gguf" and not Path(source).is_dir()
    )


def _loaded(loader: str, source: Any, description: str, **options: Any) -> Any:
    if not isinstance(source, str | os.PathLike):
        raise QuantizationError(f"The model must be a name, a folder or a model, not {type(source).__name__}.")
    name, revision = _hub.place_of(source)
    if is_gguf(source):
        imported("gguf", "gguf", "GGUF files need")
        name, options = str(Path(name).parent), options | {"gguf_file": Path(name).name}
    options |= {"revision": revision} if revision else {}
    try:
        return getattr(transformers(), loader).from_pretrained(name, trust_remote_code=False, **options)
    except QuantizationError:
        raise
    except Exception as error:  # each reader of its files has errors of its own
        reason = _hub.explained(error, "Name a model on Hugging Face, or a folder that save_pretrained wrote.")
        raise QuantizationError(f"{str(source)!r} cannot be loaded as {description}: {reason}") from error
