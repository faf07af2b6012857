"""Telling the user what a reader of data left out or had to guess."""

import sys
from collections import defaultdict
from pathlib import Path
from typing import Self

_MOST_NAMED = 5  # enough to find the cause, and short enough for one line when thousands share it


def tell(message: str) -> None:
    """Print a note on the standard error stream."""
    print(f"opquant: {message}", file=sys.stderr)


def abridged(names: list[str], most: int = _MOST_NAMED) -> str:
    """Return the first names, and the number of the others."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


class Notes:
    """Collects notes about the files of a folder or the lines of a file, and prints one line for each cause on exit."""

    def __init__(self, source: Path, unit: str) -> None:
        self._source, self._unit = source, unit
        self._names: defaultdict[str, list[str]] = defaultdict(list)

    def add(self, cause: str, item: Path | int, detail: str = "") -> None:
        """Note that `cause` applies to a file, or to the line with that number."""
        name = str(item.relative_to(self._source)) if isinstance(item, Path) else f"{self._unit} {item}"
        self._names[cause].append(f"{name} ({detail})" if detail else name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for cause, names in self._names.items():
            count = f"{len(names):,} {self._unit}{'' if len(names) == 1 else 's'}"
            tell(f"{count} of {self._source} {cause}: {abridged(sorted(names, key=_by_length_then_name))}")


def _by_length_then_name(name: str) -> tuple[int, str]:
    return len(name), name
