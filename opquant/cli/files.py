"""Reading a .pt2 model, and making inputs of the shapes that it was exported with."""

import importlib
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule

import opquant.ops  # noqa: F401  (a saved graph may call these)
from opquant.analysis.running import tiled
from opquant.core.errors import QuantizationError, first_line
from opquant.core.files import require_size
from opquant.core.graph import value
from opquant.core.inputs import Inputs
from opquant.core.programs import module_of
from opquant.core.torch_private import Signature, pytree

MOST_MODEL_BYTES, MOST_NODES = 2**36, 200_000
_ZIP_START = b"PK\x03\x04"


def import_all(modules: Sequence[str]) -> None:
    for name in modules:
        try:
            importlib.import_module(name)
        except (ImportError, TypeError, ValueError) as error:
            raise QuantizationError(f"--import {name} failed: {first_line(error)}. Install its package.") from error


def read_model(path: Path, imports: Sequence[str] = ()) -> GraphModule:
    """Load a .pt2 file, after importing the modules in `imports`, which define its custom ops and types."""
    import_all(imports)
    require_intact(path, MOST_MODEL_BYTES)
    try:
        with path.open("rb") as file:
            program: ExportedProgram = torch.export.load(file)
    except Exception as error:
        if not zipfile.is_zipfile(path):
            raise QuantizationError(f"{path} is not a whole .pt2 file. Write one with torch.export.save.") from error
        raise QuantizationError(
            f"{path} cannot be loaded. It must come from torch.export.save. If the model has operators or result types "
            "of another package, name their module, as in --import transformers.modeling_outputs."
        ) from error
    if len(program.graph.nodes) > MOST_NODES:
        raise QuantizationError(f"{path} has more than {MOST_NODES} nodes, which is the limit. Export it in parts.")
    return module_of(program)


def example_of(model: GraphModule) -> Inputs:
    """Return zeros of the shapes that the model was exported with."""

    def zeros(fake: Any) -> Any:
        return (
            torch.zeros([usual_size(size) for size in fake.shape], dtype=fake.dtype)
            if isinstance(fake, Tensor)
            else fake
        )

    return nested(model, [zeros(value(node)) for node in model.graph.find_nodes(op="placeholder")])


def shaped_like(example: Inputs, batch: Inputs) -> Inputs:
    """Return the values of `batch`, cut or repeated to the shapes of `example`."""
    return Inputs(
        *pytree.tree_map(
            lambda own, like: tiled(own, like.shape) if isinstance(own, Tensor) else own,
            tuple(batch),
            tuple(example),
        )
    )


def nested(model: GraphModule, flat: list[Any]) -> Inputs:
    """Return the values of the placeholders as the arguments that the model is called with."""
    return Inputs(*Signature.of(model).arguments(flat))


def usual_size(size: Any) -> int:
    """Return a fixed size as it is, and a dynamic size as it was in the example of the export."""
    return size if isinstance(size, int) else size.node.hint or 2


def require_intact(path: Path, most: int) -> None:
    """Refuse a file above `most` bytes, and a damaged zip archive, which torch would read without a check."""
    require_size(path, most)
    with path.open("rb") as file:
        if file.read(len(_ZIP_START)) != _ZIP_START:
            return
    try:
        with zipfile.ZipFile(path) as archive:
            entries = archive.infolist()
            # A .pt2 holds other archives, and one of those opens in its place if the end is missing.
            if all(entry.header_offset for entry in entries):
                raise zipfile.BadZipFile
            if sum(entry.file_size for entry in entries) > most:
                raise QuantizationError(f"{path} unpacks to more than {most / 2**30:g} GiB, which is the limit.")
            # torch.save can be told to write no checksums, and then writes zeros.
            damaged = next((entry for entry in entries if entry.CRC and not _is_sound(archive, entry)), None)
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError) as error:
        raise QuantizationError(
            f"{path} is not a whole {path.suffix} file: it was cut short, or its end is damaged. Copy it again."
        ) from error
    if damaged:
        raise QuantizationError(f"{path} is damaged: {damaged.filename} has a wrong checksum. Copy it again.")


def _is_sound(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> bool:
    try:
        with archive.open(entry) as member:
            while member.read(2**20):
                pass
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError):
        return False
    return True
