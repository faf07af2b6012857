"""Putting a bundle into a folder that may hold an earlier one, and files of the user's."""

import contextlib
import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from opquant.bundle import manifest
from opquant.core.errors import QuantizationError
from opquant.core.files import checksum, drafting

README = "README.md"


def require_room(folder: Path, names: Iterable[str], replaceable: Collection[Path] = ()) -> None:
    """Raise if a bundle with these files or subfolders would replace a file that no earlier bundle has written.

    The files in `replaceable` are ones that the user has named as outputs.
    """
    own, allowed = _earlier_files(folder), {path.resolve() for path in replaceable}
    edited = (name for name in _listed(folder) if (folder / name).is_file())
    for name in {*names, *edited, README, manifest.NAME} - own:
        path = folder / name
        blocker = next((part for part in path.parents if os.path.lexists(part) and not part.is_dir()), None)
        is_shared = path.is_dir() and any(file.startswith(f"{name}/") for file in own)
        if blocker or (os.path.lexists(path) and not is_shared and path.resolve() not in allowed):
            raise QuantizationError(
                f"The bundle would replace {blocker or path}, which is not as an earlier bundle left it. "
                "Move that away, or name another folder."
            )


@contextlib.contextmanager
def writing(folder: Path, replaceable: Collection[Path] = ()) -> Iterator[Path]:
    """Yield an empty folder for a bundle's files, and then put those in the place of the earlier bundle's.

    A failure leaves the earlier bundle whole. The manifest leaves first and arrives last, so no reader finds one beside
    other files than its own.
    """
    is_new = not folder.exists()
    try:
        with drafting(folder / manifest.NAME) as scratch:
            (draft := scratch / "new").mkdir()
            yield draft
            names = files_in(draft)
            require_room(folder, names, replaceable)
            old = _earlier_files(folder) | {name for name in names if (folder / name).is_file()}
            with contextlib.ExitStack() as undo:
                for name in sorted(old, key=lambda own: own != manifest.NAME):
                    _move(folder / name, scratch / "old" / name, undo)
                for name in sorted(names, key=lambda own: own == manifest.NAME):
                    _move(draft / name, folder / name, undo)
                undo.pop_all()
            for parent in sorted({parent for name in old for parent in Path(name).parents[:-1]}, reverse=True):
                with contextlib.suppress(OSError):  # it still holds files
                    (folder / parent).rmdir()
    finally:
        if is_new:
            with contextlib.suppress(OSError):
                folder.rmdir()  # succeeds only if the bundle failed and left it empty


def files_in(folder: Path) -> list[str]:
    """Return the paths of the files below `folder`, as a manifest spells them."""
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def _earlier_files(folder: Path) -> set[str]:
    """Return the files of the bundle in `folder` that are still as it wrote them."""
    listed = _listed(folder)
    intact = {name for name in listed if (folder / name).is_file() and checksum(folder / name) == listed[name]}
    return intact | ({manifest.NAME} if (folder / manifest.NAME).is_file() else set())


def _listed(folder: Path) -> dict[str, str]:
    """Return the checksum of each file within `folder` that its manifest lists, if it has one."""
    if not (path := folder / manifest.NAME).is_file():
        return {}
    try:
        listed = manifest.read(path).files
    except QuantizationError as error:
        raise QuantizationError(f"The bundle would replace {path}, so name another folder. {error}") from error
    return {
        name: digest for name, digest in listed.items() if (folder / name).resolve().is_relative_to(folder.resolve())
    }


def _move(source: Path, target: Path, undo: contextlib.ExitStack) -> None:
    for parent in [parent for parent in reversed(target.parents) if not parent.exists()]:
        parent.mkdir()
        undo.callback(parent.rmdir)
    source.replace(target)
    undo.callback(target.replace, source)
