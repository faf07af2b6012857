"""A quantized generative model in a folder: a saved result, with the model's shape and its processor's files."""

import dataclasses
import os
import tempfile
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
import torch
from torch import Tensor

from opquant.api import Result
from opquant.api import result as results
from opquant.core.errors import QuantizationError
from opquant.export import folder as folders
from opquant.language import LanguageBackend, Shape, Window
from opquant.llm import _samples, _source
from opquant.llm._processing import files_of
from opquant.targets import Target, language_of

FORMAT_VERSION = 1

_PREFIX = "processor/"  # of the tensors that hold the bytes of the processor's files


class _Document(pydantic.BaseModel, extra="forbid"):
    format_version: Literal[1]
    shape: Shape
    cache_bits: int
    files: list[Annotated[str, pydantic.Field(pattern=r"^(\w+/)?\w[\w.-]*$")]]


class Parts(NamedTuple):
    """What a `LanguageModel` is made of. A loaded one has no `windows`, and a made-up `example`."""

    result: Result
    target: Target
    backend: LanguageBackend
    processor: Any
    example: Window
    windows: tuple[Window, ...] = ()


def save(folder: str | os.PathLike[str], parts: Parts) -> None:
    """Write the parts to a folder, in one step."""
    contents, tensors = results.contents_of(parts.result)
    saved = files_of(parts.processor) if hasattr(parts.processor, "save_pretrained") else {}
    files = {name: torch.tensor(bytearray(data), dtype=torch.uint8) for name, data in saved.items()}
    document = _Document(
        format_version=1, shape=parts.backend.shape, cache_bits=parts.backend.cache_bits, files=list(files)
    )
    contents[results.LANGUAGE] = document.model_dump(mode="json")
    folders.write(folder, contents, tensors | {_PREFIX + name: data for name, data in files.items()})


def load(folder: str | os.PathLike[str], target: Target | None, rules: Any) -> Parts:
    """Read what `save` wrote. `target` is the one that the model was quantized for, or another chip of its family."""
    with results.reading(folder):
        contents, tensors = folders.read(folder)
        if (section := contents.pop(results.LANGUAGE, None)) is None:
            raise QuantizationError(
                f"{str(folder)!r} holds no language model, but a result. Open it with opquant.load."
            )
        if (version := section["format_version"]) > FORMAT_VERSION:
            raise QuantizationError(
                f"{str(folder)!r} has format_version {version}, and this release reads up to {FORMAT_VERSION}. "
                "Upgrade opquant."
            )
        document, name = _Document.model_validate(section), contents["recipe"]["target"]
        own = results.saved_target(name, target if target and target.name.lower() == name.lower() else None)
        backend = language_of(own)(document.shape, document.cache_bits)
        processor = _processor({name: tensors.pop(_PREFIX + name) for name in document.files})
        result = results.from_contents(contents, tensors, for_language(own), [*backend.rules(), *rules])
    return Parts(result, sibling(own, target or own), backend, processor, _samples.made_up(document.shape))


def for_language(target: Target) -> Target:
    """Return the target with the further schemes, steps and ties that its language-model part names."""
    kind = language_of(target)
    schemes, steps = (*target.schemes, *kind.EXTRA_SCHEMES), (*target.steps, *kind.EXTRA_STEPS)
    return dataclasses.replace(target, schemes=schemes, steps=steps, tied_bits=kind.TIED_BITS)


def sibling(own: Target, other: Target) -> Target:
    """Return the target `other`, or raise if it is not of the family of `own`."""
    if other.name.partition(":")[0] != own.name.partition(":")[0]:
        raise QuantizationError(
            f"The model was quantized for {own.name}, whose formats and cache {other.name} does not share. "
            "Quantize it again for that target."
        )
    return other


def _processor(files: dict[str, Tensor]) -> Any:
    if not files:
        return None
    with tempfile.TemporaryDirectory() as scratch:
        for name, data in files.items():
            (path := Path(scratch, name)).parent.mkdir(exist_ok=True)
            path.write_bytes(data.numpy().tobytes())
        return _source.processor_of(scratch)
