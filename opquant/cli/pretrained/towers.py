"""The towers of a model such as CLIP or SigLIP, each of which embeds one kind of input."""

import inspect
import mimetypes
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from opquant.cli.pretrained.base import Choice
from opquant.core.errors import QuantizationError

NAMES = ("image", "text", "audio")


class Towers(nn.Module):
    """Some of a model's towers. Each returns unit vectors, as "image_embeds", "text_embeds" or "audio_embeds".

    `inputs` has the names of each tower's inputs.
    """

    def __init__(self, model: nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.model, self.inputs = model, {name: _inputs(model, name) for name in names}

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        embeddings = {}
        for tower, names in self.inputs.items():
            features = _method(self.model, tower)(**{name: inputs[name] for name in names if name in inputs})
            pooled = features if isinstance(features, Tensor) else features.pooler_output
            embeddings[f"{tower}_embeds"] = nn.functional.normalize(pooled, dim=-1)
        return embeddings


def of(model: Any) -> list[str]:
    """Return the names of the model's towers, if it has one for text and another."""
    names = [name for name in NAMES if _method(model, name)]
    return names if "text" in names and len(names) > 1 else []


def chosen(name: str, model: Any, choice: Choice) -> Towers:
    """Return the tower that the user has named, or that takes the inputs or the data. With none, return all of them."""
    names = of(model)
    if choice.tower:
        if choice.tower not in names:
            raise QuantizationError(f"{name} has no {choice.tower} tower. Pass --tower {' or '.join(names)}.")
        return Towers(model, [choice.tower])
    if fitting := [tower for tower in names if _inputs(model, tower)[0] in choice.inputs]:
        return Towers(model, fitting)
    if choice.data is None:
        return Towers(model, names)
    if choice.has_tensors:
        raise QuantizationError(
            f"{name} has several towers. Say which takes the tensors: --tower {' or '.join(names)}."
        )
    is_media = choice.data.is_dir() or (mimetypes.guess_type(choice.data)[0] or "").startswith(("audio/", "image/"))
    return Towers(model, [next(tower for tower in names if (tower != "text") == is_media)])


def _method(model: Any, tower: str) -> Any:
    return getattr(model, f"get_{tower}_features", None)


def _inputs(model: Any, tower: str) -> list[str]:
    return list(inspect.signature(_method(model, tower)).parameters)
