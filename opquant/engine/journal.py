"""The work folder, from which an interrupted run resumes. Each finished piece of work is one file."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path

import safetensors.torch
from torch import Tensor

from opquant.core.errors import QuantizationError, first_line
from opquant.core.files import expanded, write_atomically
from opquant.core.process_group import ProcessGroup

FORMAT_VERSION = 1
_IDENTITY = "opquant-work.json"

Tensors = dict[str, Tensor]


class Journal:
    """Stores finished work in a folder, or nothing if there is none. The first process reads and writes for all."""

    def __init__(self, folder: str | os.PathLike[str] | None = None, processes: ProcessGroup = ProcessGroup()) -> None:
        self._folder, self._processes = None if folder is None else expanded(folder), processes

    def open(self, identity: Callable[[], Mapping[str, object]]) -> None:
        """Claim the folder for this run, or refuse it if it belongs to another.

        `identity` describes the run in terms that a user knows, such as the model and the data.
        """
        if self._folder is not None:
            own = {"format": FORMAT_VERSION, **identity()}
            if refusal := self._processes.gather("" if self._processes.rank else self._claim(self._folder, own))[0]:
                raise QuantizationError(f"work_dir={str(self._folder)!r} {refusal}. Name another folder, or delete it.")

    def remembered(self, name: str, compute: Callable[[], Tensors]) -> Tensors:
        """Return the tensors that are stored under `name`. If there are none, compute and store them first."""
        tensors = self.read(name)
        if tensors is None:
            self.write(name, tensors := compute())
        return tensors

    def read(self, name: str) -> Tensors | None:
        if self._folder is None:
            return None
        file = self._folder / f"{name}.safetensors"
        data = self._processes.gather(file.read_bytes() if not self._processes.rank and file.exists() else None)[0]
        try:
            return None if data is None else safetensors.torch.load(data)
        except safetensors.SafetensorError as error:
            raise QuantizationError(f"{file} is damaged: {first_line(error)}. Delete it, and run again.") from error

    def write(self, name: str, tensors: Tensors) -> None:
        """Store one piece of work. If the first process cannot, all raise the same error."""
        if self._folder is None:
            return
        failure = "" if self._processes.rank else self._store(self._folder / f"{name}.safetensors", tensors)
        if reason := self._processes.gather(failure)[0]:
            raise QuantizationError(
                f"work_dir={str(self._folder)!r} cannot be written: {reason}. The work that it holds is whole. Make "
                "room there, or move the folder and name its new place; the same call then goes on from there."
            )

    @staticmethod
    def _store(file: Path, tensors: Tensors) -> str:
        """Return why the file cannot be written, or "" once it is."""
        plain = {key: tensor.detach().cpu().contiguous().clone() for key, tensor in tensors.items()}
        try:
            write_atomically(file, safetensors.torch.save(plain))
        except OSError as error:
            return _reason(error)
        return ""

    @staticmethod
    def _claim(folder: Path, own: Mapping[str, object]) -> str:
        """Return why the folder cannot be used, or "" if it can."""
        file, own = folder / _IDENTITY, json.loads(json.dumps(own))
        if not file.exists():
            if folder.is_file() or any(folder.glob("*.safetensors")):
                return "holds other things than the work of a run"
            try:
                write_atomically(file, json.dumps(own, indent=1).encode())
            except OSError as error:
                return f"cannot be written: {_reason(error)}"
        try:
            theirs = dict(json.loads(file.read_bytes()))
        except (ValueError, TypeError):
            return f"has a damaged {_IDENTITY}"
        differing = [key for key in own if own[key] != theirs.get(key)]
        return f"is from a run that differs in its {' and '.join(differing)}" if differing else ""


def _reason(error: OSError) -> str:
    return os.strerror(error.errno) if error.errno else first_line(error)
