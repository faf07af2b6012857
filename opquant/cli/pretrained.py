"""A model of timm or transformers, by name or from a folder, with its own preprocessing."""

import abc
import functools
import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import torch
from torch import Tensor, nn

from opquant.core.errors import QuantizationError, first_line
from opquant.core.extras import imported
from opquant.core.files import expanded
from opquant.llm._source import require_all_weights, tokenizer_of

Batch = dict[str, Tensor]

_TIMM_PREFIXES = ("hf-hub:", "hf_hub:", "local-dir:")
_USUAL_LENGTH = 128  # tokens


class Pretrained(abc.ABC):
    """A model with its preprocessing, which turns an image or some lines of text into the model's inputs.

    Each input has the samples along its first axis.
    """

    def __init__(self, name: str, model: nn.Module) -> None:
        self.name, self.model = name, model.eval()

    @property
    @abc.abstractmethod
    def takes(self) -> str:
        """The word "images" or "text", or else the name of the model's first input."""

    @abc.abstractmethod
    def from_image(self, image: Any) -> Batch: ...

    def from_lines(self, lines: Sequence[str] | Sequence[tuple[str, ...]], length: int | None) -> Batch:
        raise QuantizationError(f"{self.name} takes no text. Pass a folder of images.")

    @property
    def input_names(self) -> list[str]:
        """The names of the model's inputs, in their order."""
        return list(inspect.signature(self.model.forward).parameters)


def load(name: str) -> Pretrained:
    """Load a timm or transformers model by its name or folder. No code from the model's repository is run."""
    folder = expanded(name)
    if name.startswith(_TIMM_PREFIXES):
        return _Timm(name, name)
    if not folder.is_dir() and "/" not in name and _imported("timm").is_model(name):
        return _Timm(name, name)
    name, library = str(folder.resolve()) if folder.is_dir() else name, _imported("transformers")
    if folder.is_dir() and not Path(folder, "config.json").is_file():
        raise QuantizationError(f"{name} has no config.json. Name a folder that save_pretrained or timm wrote.")
    library.logging.set_verbosity_error()
    library.logging.disable_progress_bar()
    try:
        config = library.PretrainedConfig.get_config_dict(name)[0]
    except (OSError, ValueError) as error:
        raise _unknown(name, error) from error
    if "pretrained_cfg" in config:
        return _Timm(name, f"{'local-dir' if folder.is_dir() else 'hf-hub'}:{name}")
    return _Transformer(name, library)


class _Timm(Pretrained):
    def __init__(self, name: str, source: str) -> None:
        timm = _imported("timm")
        try:
            super().__init__(name, timm.create_model(source, pretrained=True))
        except Exception as error:  # timm raises all kinds
            raise _unknown(name, error) from error
        self.name = name if "/" in name else self.model.pretrained_cfg.get("hf_hub_id") or name  # type: ignore[operator,union-attr]
        config = timm.data.resolve_model_data_config(self.model)
        self._transform, self._is_grey = timm.data.create_transform(**config), config["input_size"][0] == 1

    @property
    def takes(self) -> str:
        return "images"

    def from_image(self, image: Any) -> Batch:
        return {self.input_names[0]: self._transform(image.convert("L") if self._is_grey else image)[None]}


class _Transformer(Pretrained):
    def __init__(self, name: str, library: ModuleType) -> None:
        self._library = library
        try:
            config = library.AutoConfig.from_pretrained(name, trust_remote_code=False)
            kind = getattr(library, (config.architectures or ["AutoModel"])[0], library.AutoModel)
            model, loading = kind.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
        except Exception as error:  # transformers and the readers of its files raise all kinds
            raise _unknown(name, error) from error
        require_all_weights(name, model, loading)
        if hasattr(model, "get_text_features") and hasattr(model, "get_image_features"):
            raise QuantizationError(
                f"{name} has a tower for text and one for images. Save the one that you need by itself."
            )
        if "decoder_input_ids" in inspect.signature(model.forward).parameters:
            raise QuantizationError(
                f"{name} is an encoder-decoder, which needs a method for each half. Use opquant.quantize_together."
            )
        model.config.use_cache = False
        model.register_forward_hook(_only_tensors)
        super().__init__(name, model)

    @property
    def takes(self) -> str:
        first = str(self.model.main_input_name)
        return {"pixel_values": "images", "input_ids": "text"}.get(first, first)

    def from_image(self, image: Any) -> Batch:
        return self._accepted(self._image_processor(image, return_tensors="pt"))

    def from_lines(self, lines: Sequence[str] | Sequence[tuple[str, ...]], length: int | None) -> Batch:
        tokenizer, config = tokenizer_of(self.name), cast(Any, self.model.config)
        # RoBERTa's positions begin after its padding id.
        table = getattr(getattr(self.model.base_model, "embeddings", None), "position_embeddings", None)
        unused = 0 if getattr(table, "padding_idx", None) is None else table.padding_idx + 1  # type: ignore[union-attr]
        most = min(tokenizer.model_max_length, (getattr(config, "max_position_embeddings", None) or 2**31) - unused)
        are_pairs = not isinstance(lines[0], str)
        least = tokenizer.num_special_tokens_to_add(are_pairs) + 1 + are_pairs
        if length is not None and not least <= length <= most:
            raise QuantizationError(f"{self.name} takes {least} to {most} tokens, not {length}. Change --length.")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        if getattr(config, "pad_token_id", None) is None:  # a classifier on a causal model finds the last token by it
            config.pad_token_id = tokenizer.pad_token_id
        fitted = {"max_length": length or min(most, _USUAL_LENGTH), "padding": "max_length", "truncation": True}
        return self._accepted(
            tokenizer(list(lines), return_overflowing_tokens=not are_pairs, return_tensors="pt", **fitted)
        )

    def _accepted(self, inputs: Mapping[str, Any]) -> Batch:
        names = self.input_names
        return {name: value for name, value in inputs.items() if name in names and isinstance(value, Tensor)}

    @functools.cached_property
    def _image_processor(self) -> Any:
        try:
            return self._library.AutoImageProcessor.from_pretrained(self.name, trust_remote_code=False)
        except (ImportError, OSError, ValueError) as error:
            raise QuantizationError(
                f"The image processor of {self.name} cannot be loaded: {first_line(error)}. Save it beside the model, "
                "or pass the inputs as tensors."
            ) from error


def _only_tensors(model: nn.Module, inputs: Any, outputs: Any) -> Any:
    """Reduce a mapping of outputs to a plain dict of its tensors, so that a saved graph opens without transformers."""
    return (
        {name: value for name, value in outputs.items() if isinstance(value, Tensor)}
        if isinstance(outputs, Mapping)
        else outputs
    )


def _imported(package: str) -> Any:
    return imported(package, "models", "A model by name or from a folder needs")


def _unknown(name: str, error: Exception) -> QuantizationError:
    return QuantizationError(
        f"{name!r} cannot be loaded: {first_line(error)}. Name a .pt2 file, a model of timm or transformers on Hugging "
        "Face, or a folder that holds one."
    )
