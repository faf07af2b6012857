"""Writing files."""

import os
import tempfile
from pathlib import Path


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Replace the file at `path` in one step, so that a failure leaves the older one whole."""
    target = Path(path).expanduser().resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".opquant-") as scratch:
        draft = Path(scratch, target.name)
        draft.write_bytes(data)
        draft.replace(target)
