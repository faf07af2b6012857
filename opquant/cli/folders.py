"""Listing the files below a folder, each once."""

import os
import stat
from collections import deque
from pathlib import Path

from opquant.cli.notes import Notes
from opquant.core.errors import QuantizationError


def files_below(folder: Path, notes: Notes) -> list[Path]:
    """Return the files in a folder and its subfolders, sorted. Links are followed, and hidden entries are ignored.

    Links are visited last, so that a file which a link repeats is listed under its own name.
    """
    files: list[Path] = []
    seen: set[tuple[int, int]] = set()
    waiting = deque([folder])
    while waiting:
        path = waiting.popleft()
        try:
            status = path.stat()
            is_folder = stat.S_ISDIR(status.st_mode)
            if is_folder and path != folder and _leads_back(path, folder):
                notes.add("left out, as a link that leads back to a folder above it", path)
            elif status.st_ino and (status.st_dev, status.st_ino) in seen:  # some network drives have no inodes
                notes.add("left out, as a link to what is already listed", path)
            elif is_folder:
                shown = sorted((entry for entry in os.scandir(path) if entry.name[0] != "."), key=lambda e: e.name)
                waiting.extendleft(path / entry.name for entry in reversed(shown) if not entry.is_symlink())
                waiting.extend(path / entry.name for entry in shown if entry.is_symlink())
            elif stat.S_ISREG(status.st_mode):
                files.append(path)
            else:
                notes.add("left out, as no regular file", path)
            seen.add((status.st_dev, status.st_ino))
        except OSError as error:
            if path == folder:
                raise QuantizationError(f"{folder} cannot be read: {error.strerror}. Check its permissions.") from error
            is_broken = os.path.islink(path) and not isinstance(error, PermissionError)
            notes.add(f"left out, as {'a broken link' if is_broken else 'unreadable'} ({error.strerror})", path)
    return sorted(files)


def _leads_back(path: Path, folder: Path) -> bool:
    """Return whether a link names a folder that holds it. Following that would also bring in the folder's siblings."""
    if not path.is_symlink():
        return False
    target = path.resolve()
    return path.parent.resolve().is_relative_to(target) or folder.resolve().is_relative_to(target)
