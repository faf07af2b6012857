"""Reading and writing files."""

import contextlib
import errno
import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

import filelock

from opquant.core.errors import QuantizationError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# A folder's name may hold spaces, but neither begins nor ends with one. Quotes and punctuation end a path in a message.
_FOLDER = r"""(?!\s)[^/\\'"():,;\n]+(?<!\s)"""
_FOLDERS = re.compile(rf"(?<![\w/.)\]])/(?:{_FOLDER}/)+|\b[A-Za-z]:(?:\\+{_FOLDER})*\\+")


class NoRoomError(QuantizationError, OSError):
    """A file does not fit on its disk or in the user's quota. Code that catches `OSError` catches this too."""


def expanded(path: str | os.PathLike[str]) -> Path:
    """Return `path` with `~` read as a shell reads it. `Path.expanduser` would refuse a name such as `~draft.toml`."""
    return Path(os.path.expanduser(path))


def without_folders(name: str) -> str:
    """Return a model's name as a file may hold it: a local path loses its folders, and a hub's name stays whole."""
    path = PureWindowsPath(name)  # which reads both kinds of separator
    is_like_a_hub_name = len(path.parts) == 2 and not path.anchor and name[0] not in ".~" and "\\" not in name
    if is_like_a_hub_name and not os.path.exists(name):
        return name
    return path.name or name


def without_paths(text: str) -> str:
    """Return `text` with each absolute path in it cut down to the file's own name."""
    return _FOLDERS.sub("", text)


@contextlib.contextmanager
def drafting(target: Path) -> Iterator[Path]:
    """Yield an empty folder beside `target`, in which to write its new contents before moving them into place.

    Threads and processes that write one `target` take turns. The folder's name follows from the target's, so each
    writer removes what a killed one left.
    """
    scratch = target.with_name(f".opquant-{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]}")
    lock = scratch.with_suffix(".lock")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(lock):
            try:
                shutil.rmtree(scratch, ignore_errors=True)
                scratch.mkdir(mode=0o700)
                yield scratch
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
                # A waiting writer notices that its lock file is gone, and makes a new one. Windows refuses the removal.
                with contextlib.suppress(OSError):
                    lock.unlink()
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        no_room = NoRoomError(
            f"There is no room for {target}: {os.strerror(error.errno)}. Free some space there, or name another place."
        )
        no_room.errno = error.errno
        raise no_room from error


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a path to write to, and then replace the file at `path` by it in one step. The file keeps its mode."""
    target = expanded(path).resolve()
    with drafting(target) as scratch:
        yield (draft := scratch / target.name)
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Replace the file at `path` in one step, so that a failure leaves the older one whole. It keeps its mode."""
    with replacing(path) as draft:
        draft.write_bytes(data)


def checksum(file: Path) -> str:
    """Return the SHA-256 of a file's contents."""
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def require_size(path: str | os.PathLike[str], most: int) -> None:
    """Raise an error unless `path` is a file of at most `most` bytes."""
    file = expanded(path)
    if not file.is_file():
        raise QuantizationError(f"There is no file {str(path)!r}. Check the path.")
    if file.stat().st_size > most:
        raise QuantizationError(f"{path} is larger than {most / 2**20:,.0f} MiB, which is the limit for such a file.")


def read_bytes(path: str | os.PathLike[str], most: int) -> bytes:
    """Return a file's contents, or raise if it has more than `most` bytes."""
    require_size(path, most)
    return expanded(path).read_bytes()
