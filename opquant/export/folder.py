"""A folder that holds one JSON document and some tensors, replaced in one step and checked when it is read.

The files are named after their checksums, and a small manifest names the files. It is written last, so a save that
fails leaves the earlier contents whole.
"""

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import pydantic
import safetensors.torch
import torch
from torch import Tensor

from opquant.core.documents import validated
from opquant.core.errors import QuantizationError
from opquant.core.files import expanded, read_bytes

FORMAT_VERSION = 1
MANIFEST = "opquant-result.json"

_MOST_BYTES = 2**16  # of a manifest
_OWN_FILE = re.compile(r"document-[0-9a-f]{16}\.json|tensors-[0-9a-f]{16}\.safetensors")
_Checksum = Annotated[str, pydantic.Field(pattern="^[0-9a-f]{64}$")]


class _Manifest(pydantic.BaseModel, extra="forbid"):
    """With the SHA-256 of each file."""

    format_version: Annotated[int, pydantic.Field(ge=1)]
    document: _Checksum
    tensors: _Checksum

    @property
    def files(self) -> dict[str, str]:
        names = f"document-{self.document[:16]}.json", f"tensors-{self.tensors[:16]}.safetensors"
        return dict(zip(names, (self.document, self.tensors), strict=True))


def write(path: str | os.PathLike[str], document: Any, tensors: Mapping[str, Tensor]) -> None:
    folder = expanded(path).resolve()
    if folder.is_file():
        raise QuantizationError(f"{str(path)!r} is a file, and a result is saved as a folder. Name another path.")
    unique, names = _without_repeats(tensors)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            dir=folder if folder.exists() else folder.parent, prefix=".opquant-"
        ) as scratch:
            (draft := Path(scratch, "draft")).mkdir()
            (draft / "document").write_text(json.dumps({"contents": document, "tensors": names}), encoding="utf-8")
            safetensors.torch.save_file(unique, draft / "tensors")
            (draft / "tensors").chmod((draft / "document").stat().st_mode)  # safetensors writes for the owner alone
            checksums = {name: _checksum(draft / name) for name in ("document", "tensors")}
            manifest = _Manifest(format_version=FORMAT_VERSION, **checksums)
            for old, new in zip(checksums, manifest.files, strict=True):
                (draft / old).rename(draft / new)
            (draft / MANIFEST).write_text(manifest.model_dump_json(indent=1), encoding="utf-8")
            if not folder.exists():
                draft.rename(folder)
                return
            for name in (*manifest.files, MANIFEST):
                (draft / name).replace(folder / name)
        for stale in [each for each in folder.iterdir() if _OWN_FILE.fullmatch(each.name)]:
            if stale.name not in manifest.files:
                stale.unlink()
    except (OSError, safetensors.SafetensorError) as error:
        raise QuantizationError(
            f"The result cannot be saved to {str(path)!r}: {error}. Make room there, or name another folder."
        ) from error


def read(path: str | os.PathLike[str]) -> tuple[Any, dict[str, Tensor]]:
    folder = expanded(path)
    if not (folder / MANIFEST).is_file():
        what = f"it has no {MANIFEST}" if folder.is_dir() else "it is no folder"
        raise QuantizationError(f"{str(path)!r} is no saved result: {what}. Pass the folder that result.save wrote.")
    data, name = read_bytes(folder / MANIFEST, _MOST_BYTES), f"The saved result's {folder / MANIFEST}"
    manifest = validated(pydantic.TypeAdapter(_Manifest), data, "json", FORMAT_VERSION, name)
    for file, checksum in manifest.files.items():
        if not (folder / file).is_file() or _checksum(folder / file) != checksum:
            fault = "was changed or cut short" if (folder / file).is_file() else "is missing"
            raise QuantizationError(f"The saved result is damaged: {folder / file} {fault}. Copy or save it again.")
    document, tensors = (folder / file for file in manifest.files)
    whole, unique = json.loads(document.read_bytes()), safetensors.torch.load_file(tensors)
    return whole["contents"], {name: unique[first] for name, first in whole["tensors"].items()}


def _without_repeats(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Each tensor once and in storage of its own, and the name under which each is found."""
    unique, firsts, names, storages = {}, dict[object, str](), {}, set()
    for name, tensor in tensors.items():
        key = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        names[name] = firsts.setdefault(key, name)
        if names[name] == name:
            storage = tensor.untyped_storage().data_ptr()
            unique[name] = (
                tensor.detach().to("cpu", copy=storage in storages, memory_format=torch.preserve_format).contiguous()
            )
            storages.add(storage)
    return unique, names


def _checksum(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()
