"""Reading and writing files."""

import os
import shutil
import tempfile
from pathlib import Path

from opquant.core.errors import QuantizationError


def expanded(path: str | os.PathLike[str]) -> Path:
    """With `~` for a home folder, as a shell reads it. `Path.expanduser` would refuse a name such as `~draft.toml`."""
    return Path(os.path.expanduser(path))


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Replace the file at `path` in one step, so that a failure leaves the older one whole. It keeps its mode."""
    target = expanded(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".opquant-") as scratch:
        draft = Path(scratch, target.name)
        draft.write_bytes(data)
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)


def require_size(path: str | os.PathLike[str], most: int) -> None:
    file = expanded(path)
    if not file.is_file():
        raise QuantizationError(f"There is no file {str(path)!r}. Check the path.")
    if file.stat().st_size > most:
        raise QuantizationError(f"{path} is larger than {most / 2**20:,.0f} MiB, which is the limit for such a file.")


def read_bytes(path: str | os.PathLike[str], most: int) -> bytes:
    require_size(path, most)
    return expanded(path).read_bytes()
