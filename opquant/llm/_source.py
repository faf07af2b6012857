"""Loading a model and its tokenizer."""

import importlib
import os
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from torch import nn

from opquant.core.errors import QuantizationError, first_line
from opquant.core.files import expanded

Source = str | os.PathLike[str] | nn.Module


def transformers() -> ModuleType:
    """Import transformers, or raise an error that says how to install it."""
    try:
        return importlib.import_module("transformers")
    except ImportError as error:
        raise QuantizationError(
            "Language models need the package transformers, which is missing. Install the extra opquant[llm]: in a "
            "checkout, pip install '.[llm]'."
        ) from error


def config_of(source: Source) -> Any:
    """Return the transformers config of a model or a model's name. Raise if it is no language model."""
    if not isinstance(source, nn.Module):
        config = _loaded("AutoConfig", source, "a model")
        if type(config) not in transformers().MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder:
            raise QuantizationError(f"{str(source)!r} is no causal language model. Use opquant quantize for it.")
        return config
    if not isinstance(source, transformers().PreTrainedModel) or not source.can_generate():
        raise QuantizationError(
            f"{type(source).__name__} is no causal language model of transformers. Load it with AutoModelForCausalLM."
        )
    return source.config


def model_of(source: Source) -> Any:
    """Return `source` if it is a model, or else load it in the dtype that it was saved in."""
    if isinstance(source, nn.Module):
        return source
    model, loading = _loaded("AutoModelForCausalLM", source, "a causal language model", output_loading_info=True)
    require_all_weights(str(source), model, loading)
    return model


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
    tokenizer = _loaded("AutoTokenizer", source, "a tokenizer")
    # Without its files, transformers makes a tokenizer that knows only the special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise QuantizationError(f"{str(source)!r} has no tokenizer. Save it beside the model, with save_pretrained.")
    return tokenizer


def _loaded(loader: str, source: Any, description: str, **options: Any) -> Any:
    if not isinstance(source, str | os.PathLike):
        raise QuantizationError(f"The model must be a name, a folder or a model, not {type(source).__name__}.")
    try:
        return getattr(transformers(), loader).from_pretrained(
            str(expanded(source)), trust_remote_code=False, **options
        )
    except QuantizationError:
        raise
    except Exception as error:  # each reader of its files has errors of its own
        raise QuantizationError(
            f"{str(source)!r} cannot be loaded as {description}: {first_line(error)}. Name a model on Hugging Face, "
            "or a folder that save_pretrained wrote."
        ) from error
