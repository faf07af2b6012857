"""A folder that holds one JSON document and some tensors, replaced in one step and checked when it is read.

The files are named after their checksums, and a small manifest holds those. It is moved into place last, so a save
that fails leaves the earlier contents whole. Writers take turns. A reader takes no lock, so it needs no right to write.
"""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import pydantic
import safetensors.torch
import torch
from torch import Tensor

from opquant.core.documents import validated
from opquant.core.errors import QuantizationError, first_line
from opquant.core.files import checksum, drafting, expanded, read_bytes

FORMAT_VERSION = 2
MANIFEST = "opquant-result.json"

_MOST_BYTES = 2**16  # the limit for a manifest, which needs about 200 bytes
_OWN_FILE = re.compile(r"document-[0-9a-f]{16}\.json|tensors-[0-9a-f]{16}\.safetensors")
_Checksum = Annotated[str, pydantic.Field(pattern="^[0-9a-f]{64}$")]


class _Manifest(pydantic.BaseModel, extra="forbid"):
    """The format's version, and the SHA-256 of each file."""

    format_version: Annotated[int, pydantic.Field(ge=1)]
    document: _Checksum
    tensors: _Checksum

    @property
    def files(self) -> dict[str, str]:
        names = f"document-{self.document[:16]}.json", f"tensors-{self.tensors[:16]}.safetensors"
        return dict(zip(names, (self.document, self.tensors), strict=True))


def write(path: str | os.PathLike[str], document: Any, tensors: Mapping[str, Tensor]) -> None:
    """Replace the folder's contents, and remove what earlier saves left. Other files in it stay."""
    folder = expanded(path).resolve()
    if folder.is_file():
        raise QuantizationError(f"{str(path)!r} is a file, and a result is saved as a folder. Name another path.")
    is_new = not folder.exists()
    try:
        with drafting(folder / MANIFEST) as draft:
            _remove_old_drafts(folder)
            manifest = _write_files(draft, document, tensors)
            for name in (*manifest.files, MANIFEST):
                (draft / name).replace(folder / name)
            for file in list(folder.iterdir()):
                if _OWN_FILE.fullmatch(file.name) and file.name not in manifest.files:
                    with contextlib.suppress(OSError):  # Windows keeps a file that a reader has open
                        file.unlink()
    except (OSError, safetensors.SafetensorError) as error:
        reason = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else first_line(error)
        raise QuantizationError(
            f"The result cannot be saved to {str(path)!r}: {reason}. Make room there, or name another folder."
        ) from error
    finally:
        if is_new:
            with contextlib.suppress(OSError):
                folder.rmdir()  # succeeds only if the save failed and left it empty


def read(path: str | os.PathLike[str], with_tensors: bool = True) -> tuple[Any, dict[str, Tensor]]:
    """Return the document and the tensors, in memory of their own.

    If a save replaces the contents during the read, the new contents are read.
    """
    folder = expanded(path)
    if not (folder / MANIFEST).is_file():
        reason = f"it has no {MANIFEST}" if folder.is_dir() else "it is no folder"
        raise QuantizationError(f"{str(path)!r} is no saved result: {reason}. Pass the folder that result.save wrote.")
    while True:
        stamp = _stamp(folder / MANIFEST)
        try:
            return _read_files(folder, with_tensors)
        except (QuantizationError, OSError, RuntimeError, safetensors.SafetensorError) as error:
            if _stamp(folder / MANIFEST) != stamp:
                continue
            if isinstance(error, QuantizationError):
                raise
            raise QuantizationError(
                f"The saved result {str(path)!r} cannot be read: {first_line(error)}. Copy or save it again."
            ) from error


def _write_files(draft: Path, document: Any, tensors: Mapping[str, Tensor]) -> _Manifest:
    unique, names = _without_repeats(tensors)
    (draft / "document").write_text(json.dumps({"contents": document, "tensors": names}), encoding="utf-8")
    safetensors.torch.save_file(unique, draft / "tensors")
    (draft / "tensors").chmod((draft / "document").stat().st_mode)  # safetensors writes for the owner alone
    checksums = {name: checksum(draft / name) for name in ("document", "tensors")}
    manifest = _Manifest(format_version=FORMAT_VERSION, **checksums)
    for old, new in zip(checksums, manifest.files, strict=True):
        (draft / old).rename(draft / new)
    (draft / MANIFEST).write_text(manifest.model_dump_json(indent=1), encoding="utf-8")
    return manifest


def _remove_old_drafts(folder: Path) -> None:
    """Remove the drafts that killed saves of format 1 left under random names. Each holds a calibration batch."""
    for draft in list(folder.glob(".opquant-*/draft")):
        if draft.is_dir():
            shutil.rmtree(draft.parent, ignore_errors=True)


def _read_files(folder: Path, with_tensors: bool) -> tuple[Any, dict[str, Tensor]]:
    data, name = read_bytes(folder / MANIFEST, _MOST_BYTES), f"The saved result's {folder / MANIFEST}"
    manifest = validated(pydantic.TypeAdapter(_Manifest), data, "json", FORMAT_VERSION, name)
    for file, expected in list(manifest.files.items())[: 1 + with_tensors]:
        _require_intact(folder / file, expected)
    document, tensors = (folder / file for file in manifest.files)
    whole = json.loads(document.read_bytes())
    if not with_tensors:
        return whole["contents"], {}
    # safetensors maps the file, so its tensors would change when the file does.
    unique = {name: mapped.clone() for name, mapped in safetensors.torch.load_file(tensors).items()}
    return whole["contents"], {name: unique[first] for name, first in whole["tensors"].items()}


def _require_intact(file: Path, expected: str) -> None:
    """Raise an error if `file` is missing, does not have the `expected` checksum, or is a link out of the result.

    A link may lead only to the folder where the manifest really lies, as in a cache that links all its files.
    """
    if Path(os.path.realpath(file)).parent != file.with_name(MANIFEST).resolve().parent:
        raise QuantizationError(
            f"{file} is a link that leads out of the saved result. If you trust it, copy the result with its links "
            "resolved, as `cp -rL` does."
        )
    if not file.is_file() or checksum(file) != expected:
        fault = "was changed or cut short" if file.is_file() else "is missing"
        raise QuantizationError(f"The saved result is damaged: {file} {fault}. Copy or save it again.")


def _stamp(file: Path) -> tuple[int, int]:
    """Return what tells a file from the one that replaces it, even if their contents are equal."""
    status = file.stat()
    return status.st_ino, status.st_ctime_ns


def _without_repeats(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return each tensor once and in storage of its own, and the name under which each is found."""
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
