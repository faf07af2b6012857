"""A model of timm or transformers, by name or from a folder, with its own preprocessing."""

from pathlib import Path

from opquant.cli.pretrained import sentences
from opquant.cli.pretrained.base import Batch, Choice, Pretrained, library, unknown
from opquant.cli.pretrained.timm_model import HUB, LOCAL, Timm
from opquant.cli.pretrained.transformer import Transformer
from opquant.core.errors import QuantizationError
from opquant.core.files import expanded
from opquant.llm import _hub

__all__ = ["Batch", "Choice", "Pretrained", "load"]


def load(name: str, revision: str | None = None, choice: Choice | None = None) -> Pretrained:
    """Load a timm or transformers model by its name or folder. No code from the model's repository is run."""
    choice, folder = choice or Choice(), expanded(name)
    if not folder.is_dir() and (source := _timm_source(name, revision)):
        return Timm(_hub.pinned(*source.removeprefix(HUB).split("@", 1)) if revision else name, source, choice)
    name, transformers = _hub.pinned(name, revision), library("transformers")
    name = str(folder.resolve()) if folder.is_dir() else name
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if folder.is_dir() and not any(Path(folder, file).is_file() for file in ("config.json", sentences.MODULES)):
        raise QuantizationError(f"{name} has no config.json. Name a folder that save_pretrained or timm wrote.")
    place = _hub.place_of(name)
    try:
        config = transformers.PretrainedConfig.get_config_dict(place.name, revision=place.revision)[0]
    except (OSError, ValueError) as error:
        raise unknown(name, error) from error
    if "pretrained_cfg" in config:
        return Timm(name, LOCAL + name if folder.is_dir() else _on_the_hub(*place), choice)
    return Transformer(name, choice)


def _timm_source(name: str, revision: str | None) -> str | None:
    """Return what timm loads for a name in one of its own spellings, or `None` for any other name."""
    if name.startswith((HUB, "hf_hub:")):
        return _on_the_hub(*_hub.place_of(_hub.pinned(name[len(HUB) :], revision))) if revision else name
    if not name.startswith(LOCAL) and ("/" in name or not library("timm").is_model(name)):
        return None
    if revision is None:
        return name
    settings = None if name.startswith(LOCAL) else library("timm").models.get_pretrained_cfg(name)
    if settings is None or not settings.hf_hub_id:
        raise QuantizationError(f"A revision is for a name on Hugging Face, and {name!r} is none. Leave it out.")
    return _on_the_hub(settings.hf_hub_id, revision)


def _on_the_hub(name: str, revision: str | None) -> str:
    return f"{HUB}{name}@{revision}" if revision else HUB + name
