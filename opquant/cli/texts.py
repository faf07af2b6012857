"""Reading the texts of a file: its lines, or some columns of its table."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from opquant.cli import columns, delimited, records
from opquant.cli.columns import Table
from opquant.cli.notes import Notes
from opquant.core.errors import QuantizationError
from opquant.core.files import read_bytes

MOST_TEXT_BYTES = 2**24
_BINARY_TABLES = (".xlsx", ".xls", ".ods", ".parquet", ".arrow", ".feather", ".gz", ".zip", ".zst")


def samples_of(path: Path, asked: Sequence[str], pairs: bool) -> list[tuple[str, ...]]:
    """Return a file's samples, each as one text or as a pair. `asked` holds the values of --column."""
    if len(asked) > 2 or (pairs and len(asked) == 1):
        raise QuantizationError("A sample is one text or a pair. Give --column once, or twice for pairs.")
    text = _read(path)
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    has_tabs = 2 * sum("\t" in line for line in lines) > len(lines)
    with Notes(path, "line") as notes:
        table = _table(path, text, asked, notes, "\t" if has_tabs else None)
        if table is None and pairs:
            raise QuantizationError(f"With --pairs, each line of {path} needs one tab between two texts. Add those.")
        if table is None:
            return [(line,) for line in lines]
        as_pairs = "" if pairs else ". If each row is a pair of texts, as a reranker takes, pass --pairs"
        return _texts(table, columns.chosen(table, asked, 2 if pairs else 1, as_pairs), notes, needs_all=True)


def running_text(path: Path, asked: Sequence[str]) -> str:
    """Return a file as one text. A table gives the texts of its chosen columns, each on a line of its own."""
    text = _read(path)
    with Notes(path, "line") as notes:
        table = _table(path, text, asked, notes, None)
        if table is None:
            return text
        indices = columns.chosen(table, asked, 1, ", and repeat it to join several")
        return "".join(f"{cell}\n" for row in _texts(table, indices, notes, needs_all=False) for cell in row if cell)


def chats_of(path: Path) -> list[list[Any]] | None:
    """Return the chats in a file of JSON, or `None` if it holds anything else."""
    text = _read(path)
    is_json = path.suffix.lower() in records.SUFFIXES or records.is_json_lines(text)
    return records.chats_of(path, text) if is_json else None


def _read(path: Path) -> str:
    if path.suffix.lower() in _BINARY_TABLES:
        raise QuantizationError(f"{path} is no text file. Unpack it, or export it as CSV, TSV or JSON Lines in UTF-8.")
    try:
        text = read_bytes(path, MOST_TEXT_BYTES).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise QuantizationError(f"{path} is no UTF-8 text, at byte {error.start}. Save it as UTF-8.") from error
    if "\0" in text:
        raise QuantizationError(f"{path} is no UTF-8 text: it holds zero bytes, as UTF-16 does. Save it as UTF-8.")
    if not text.strip():
        raise QuantizationError(f"{path} holds no text. Write one sample on each line.")
    return re.sub(r"\r+\n?", "\n", text)


def _table(path: Path, text: str, asked: Sequence[str], notes: Notes, delimiter: str | None) -> Table | None:
    """Return the file's table, or `None` for plain text. The suffix decides, or else the contents.

    `delimiter` is one that the caller has already found in a file whose suffix says nothing.
    """
    suffix = path.suffix.lower()
    if suffix in records.SUFFIXES or records.is_json_lines(text):
        return records.table_of(path, text)
    if suffix in delimited.SUFFIXES or not delimiter:
        delimiter = delimited.delimiter_of(text)
        if suffix not in delimited.SUFFIXES and not asked and not (delimiter and delimited.is_even(text, delimiter)):
            return None
    return delimited.table_of(path, text, delimiter, asked, notes)


def _texts(table: Table, indices: list[int], notes: Notes, needs_all: bool) -> list[tuple[str, ...]]:
    """Return the chosen cells of each row. A row is left out if all are empty, or with `needs_all` if one is."""
    texts = []
    for row in table.rows:
        cells = tuple(row.cells[index] for index in indices)
        if all(cells) if needs_all else any(cells):
            texts.append(cells)
        else:
            notes.add("left out, as a text is missing", row.line)
    if not texts:
        raise QuantizationError(f"No row of {table.path} has text in the chosen columns. Choose others with --column.")
    return texts
