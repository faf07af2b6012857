"""Reading the files of sentence-transformers, which say what follows a model's encoder."""

import contextlib
import inspect
import json
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from opquant.cli.notes import tell
from opquant.cli.pretrained import pooling
from opquant.cli.pretrained.base import library, unknown
from opquant.core.errors import QuantizationError, first_line
from opquant.llm import _hub

MODULES = "modules.json"
OUTPUT = "sentence_embedding"

_PACKAGE = "sentence_transformers."
_WITHOUT = "Pass --no-pooling for the encoder alone"


class Pipeline:
    """The `modules` of the sentence-transformers model `name`, as its modules.json lists them.

    `encoder` is the name or folder of the first. `prompts` are the texts to put before a query or a document.
    """

    def __init__(self, name: str, modules: list[dict[str, Any]]) -> None:
        self._name, self._modules = name, modules
        if any(".." in path.parts or path.is_absolute() for path in (PurePosixPath(own["path"]) for own in modules)):
            raise QuantizationError(f"The {MODULES} of {name} names a folder outside the model. Save it again.")
        self.encoder = _subfolder(name, modules[0]["path"]) if modules[0]["path"] else name
        self._settings = _json(name, "config_sentence_transformers.json") or {}
        self.prompts: dict[str, str] = {
            key: text for key, text in (self._settings.get("prompts") or {}).items() if text
        }
        own = _json(self.encoder, "sentence_bert_config.json") or {}
        self.text_settings: dict[str, Any] = {
            "limit": own.get("max_seq_length"),
            "prompt": self.prompts.get(self._settings.get("default_prompt_name") or "", ""),
            "lowers": bool(own.get("do_lower_case")),
        }

    def attach(self, encoder: nn.Module, pads_right: bool) -> None:
        """Make `encoder` return the sentence's embedding. Its own modules keep their paths."""
        with _reading(self._name):
            first, *others = self._modules[1:]
            if _kind(first) != "Pooling":
                raise self._unknown(first)
            encoder.sentence_pooling = self._pooling(first, pads_right)
            encoder.sentence_head = nn.Sequential(*map(self._module, others))
            if width := self._settings.get("truncate_dim"):
                encoder.sentence_head.append(pooling.Truncate(width))
        encoder.register_forward_hook(_embedded, with_kwargs=True)

    def _pooling(self, module: dict[str, Any], pads_right: bool) -> pooling.Pooling:
        config = self._config(module)
        modes = config.get("pooling_mode") or [mode for flag, mode in pooling.MODES.items() if config.get(flag)]
        modes = [modes] if isinstance(modes, str) else modes or ["mean"]
        for mode in set(modes) - {*pooling.MODES.values()}:
            raise QuantizationError(f"{self._name} pools by {mode!r}, which opquant does not know. {_WITHOUT}.")
        if self.prompts and not config.get("include_prompt", True):
            raise QuantizationError(
                f"{self._name} leaves its prompt out of the pooling, and a program cannot tell where that ends. "
                f"{_WITHOUT}, and pool in your app."
            )
        return pooling.Pooling(modes, pads_right)

    def _module(self, module: dict[str, Any]) -> nn.Module:
        kind = _kind(module)
        if kind not in ("Dense", "Dropout", "LayerNorm", "Normalize"):
            raise self._unknown(module)
        config = self._config(module, is_needed=kind in ("Dense", "LayerNorm"))
        if any(config.get(f"module_{side}_name") not in (None, OUTPUT) for side in ("input", "output")):
            raise self._unknown(module)
        if kind in ("Dropout", "Normalize"):
            return pooling.Normalize() if kind == "Normalize" else nn.Identity()
        layer: nn.Module
        if kind == "Dense":
            activation = self._activation(config.get("activation_function", "torch.nn.Tanh"))
            sizes = config["in_features"], config["out_features"]
            layer = pooling.Dense(*sizes, config.get("bias", True), activation, config.get("use_residual", False))
        else:
            layer = nn.Sequential(OrderedDict(norm=nn.LayerNorm(config["dimension"])))
        layer.load_state_dict(self._weights(module))
        return layer

    def _activation(self, path: str) -> nn.Module:
        """Return the activation of torch that `path` names. Nothing is imported, since the name comes from a file."""
        name = path.rpartition(".")[2]
        if not path.startswith("torch.nn.") or name not in (*nn.modules.activation.__all__, "Identity"):
            raise QuantizationError(f"{self._name} has the activation {path!r}, which is not torch's. {_WITHOUT}.")
        return getattr(nn, name)()

    def _config(self, module: dict[str, Any], is_needed: bool = True) -> dict[str, Any]:
        file = PurePosixPath(module["path"], "config.json").as_posix()
        if (config := _json(self._name, file)) is None and is_needed:
            raise QuantizationError(f"{self._name} lacks {file}, which its {MODULES} needs. Copy the whole model.")
        return config or {}

    def _weights(self, module: dict[str, Any]) -> dict[str, Tensor]:
        folder = PurePosixPath(module["path"])
        if file := _file(self._name, str(folder / "model.safetensors")):
            return safetensors.torch.load_file(file)
        if file := _file(self._name, str(folder / "pytorch_model.bin")):
            return torch.load(file, map_location="cpu", weights_only=True)
        raise QuantizationError(f"{self._name} lacks the weights of {folder}. Copy the whole model.")

    def _unknown(self, module: dict[str, Any]) -> QuantizationError:
        return QuantizationError(
            f"{self._name} has the module {module['type']!r} in a place where opquant cannot include it. {_WITHOUT}, "
            "or export the whole model as a .pt2 file."
        )


def pipeline_of(name: str) -> Pipeline | None:
    """Return the pipeline of a sentence-transformers model, or `None` if the model has nothing after its encoder."""
    with _reading(name):
        modules = _json(name, MODULES)
        if not modules or len(modules) < 2:
            return None
        if _kind(modules[0]) != "Transformer":
            raise QuantizationError(
                f"{name} starts with the module {modules[0]['type']!r}, and opquant takes only an encoder of "
                "transformers there. Export the model as a .pt2 file."
            )
        return Pipeline(name, modules)


def _embedded(encoder: Any, args: Any, kwargs: Any, outputs: Any) -> dict[str, Tensor]:
    tokens = outputs[0]
    mask = inspect.signature(encoder.forward).bind(*args, **kwargs).arguments.get("attention_mask")
    pooled = encoder.sentence_pooling(tokens, torch.ones_like(tokens[..., 0]) if mask is None else mask)
    return {OUTPUT: encoder.sentence_head(pooled)}


def _kind(module: dict[str, Any]) -> str:
    """Return the name of the module's class if it is one of sentence-transformers' own, and else its whole path."""
    path: str = module["type"]
    return path.rpartition(".")[2] if path.startswith(_PACKAGE) else path


def _file(name: str, file: str) -> Path | None:
    try:
        return _hub.own_file(name, file)
    except _hub.errors().LocalEntryNotFoundError:
        tell(f"Hugging Face is out of reach and the cache does not know {file}, so {name} is taken to have none")
        return None
    except OSError as error:
        raise unknown(name, error) from error


def _json(name: str, file: str) -> Any:
    path = _file(name, file)
    return path and json.loads(path.read_bytes())


def _subfolder(name: str, path: str) -> str:
    """Return the local folder of an encoder that does not lie at the model's root."""
    place = _hub.place_of(name)
    if Path(place.name).is_dir():
        return str(Path(place.name, path))
    download = library("huggingface_hub").snapshot_download
    return str(Path(download(place.name, revision=place.revision, allow_patterns=f"{path}/*"), path))


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except QuantizationError:
        raise
    except Exception as error:  # the files may hold anything, and each reader has errors of its own
        raise QuantizationError(
            f"The files of sentence-transformers in {name} cannot be read: {first_line(error)}. Save the model again."
        ) from error
