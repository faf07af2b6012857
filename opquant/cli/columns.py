"""Telling a table's header from its samples, and its text from its labels and ids."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from opquant.cli.notes import abridged
from opquant.core.errors import QuantizationError

LOOKED_AT = 1000  # rows; enough to tell what a column holds
_NEARLY_ALL = 0.9  # leaves room for a few odd cells, such as "n/a" among numbers
_LONGEST_NAME = 32  # characters, of a column's name or of a label
_MOST_LISTED = 20  # columns in a message
_NUMBER = re.compile(r"[\W_]*\d[\d\W_]*(?:e[-+]?\d+)?", re.IGNORECASE)  # also 4,5 and 12% and 2024-01-31
_ID = re.compile(r"(?=.*[\d_/@])[!-~]+")  # such as doc_17, a hash or an address
_DATE = re.compile(  # with a month's name
    r"(?=.*\d)(?:\w{3},? )?[\d\W]*(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}[\d\W]+(?:[ap]m)?",
    re.IGNORECASE,
)
_TEXT_NAME = re.compile(
    r"(?:[\w.]+[_.])?(?:text|sentence|sent|content|body|review|comment|message|tweet|title|description|document|"
    r"passage|context|query|question|answer|prompt|response|completion|instruction|input|output|premise|hypothesis)"
    r"s?(?:[ _]?\d|_[ab])?",
    re.IGNORECASE,
)
_LABEL_NAME = re.compile(
    r"(?:[\w.]+[_.]|\w+ (?=id))?(?:id|idx|index|label|class|category|sentiment|score|rating|split|lang|language)s?",
    re.IGNORECASE,
)


class Row(NamedTuple):
    """A row's cells, and the number of the line in which it begins."""

    line: int
    cells: list[str]


class Table(NamedTuple):
    """A table whose rows all have one length. `names` is `None` if it has no header."""

    path: Path
    names: list[str] | None
    rows: list[Row]

    @property
    def width(self) -> int:
        """The number of columns."""
        return len(self.rows[0].cells)


def cells_of(rows: Sequence[Row], index: int) -> list[str]:
    """Return the cells of a column that are not empty, from rows that are spread over the table."""
    spread = rows[:: len(rows) // LOOKED_AT + 1]
    return [row.cells[index] for row in spread if index < len(row.cells) and row.cells[index]]


def are_numbers(cells: Sequence[str]) -> bool:
    """Return whether nearly all cells are numbers or dates."""
    return _share([bool(_NUMBER.fullmatch(cell)) for cell in cells]) >= _NEARLY_ALL


def is_usual_name(cell: str) -> bool:
    """Return whether a cell is what people often call a column."""
    return len(cell) <= _LONGEST_NAME and bool(_TEXT_NAME.fullmatch(cell) or _LABEL_NAME.fullmatch(cell))


def is_certain_header(first: list[str], rest: Sequence[Row], asked: Sequence[str]) -> bool:
    """Return whether a row holds a name that the user asked for, names above numbers, or only usual names."""
    if {name.casefold() for name in asked if not name.isdecimal()} & {cell.casefold() for cell in first}:
        return True
    named = {index: cell for index, cell in enumerate(first) if cell}
    if _has_names_above_numbers(first, rest) and not _has_sentence(first):
        return True
    is_numbered = list(named.values()) == [str(index) for index in range(len(named))]  # as pandas names columns
    usual = list(map(is_usual_name, named.values()))
    return is_numbered or all(usual) or (not rest and sum(usual) > 1)


def is_likely_header(first: list[str], rest: Sequence[Row]) -> bool:
    """Return whether a row looks like names, and is unlike the cells below it."""
    if _has_sentence(first):  # a survey names its columns by its questions
        return _has_names_above_numbers(first, rest)
    is_unlike = False
    for index, cell in enumerate(first):
        below = cells_of(rest, index)
        if not cell or not below:
            continue
        if cell in below or _NUMBER.fullmatch(cell):
            return False
        is_word_above_sentences = " " not in cell and _share([" " in entry for entry in below]) >= _NEARLY_ALL
        is_new_among_labels = _are_labels(below) and min(Counter(below).values()) > 1
        is_unlike |= is_word_above_sentences or is_new_among_labels or bool(_TEXT_NAME.fullmatch(cell))
    return is_unlike


def chosen(table: Table, asked: Sequence[str], count: int, other_way: str = "") -> list[int]:
    """Return the indices of the columns that the user asked for, or else of the `count` that obviously hold the text.

    `other_way` is a further remedy, for the message about a table with several such columns.
    """
    if asked:
        return [_index(table, name) for name in asked]
    if table.width == count and table.names is None:
        return list(range(count))
    names = table.names or [""] * table.width
    cells = [cells_of(table.rows, index) for index in range(table.width)]
    worded = [index for index in range(table.width) if _are_words(cells[index])]
    plain = [index for index in worded if not _LABEL_NAME.fullmatch(names[index]) or not _are_short(cells[index])]
    varied = [index for index in plain if _TEXT_NAME.fullmatch(names[index]) or not _are_labels(cells[index])]
    filled = [index for index in varied if 2 * len(cells[index]) >= max(len(cells[other]) for other in varied)]
    for candidates in (plain, varied, filled):
        if len(candidates) == count:
            return candidates
    remedy = "Choose with --column, by name or number" if count == 1 else "Choose two, with --column for each"
    raise QuantizationError(
        f"It is not clear which column{'' if count == 1 else 's'} of {table.path} to read. It has {_listing(table)}. "
        f"{remedy}{other_way if len(plain) > 1 else ''}."
    )


def _index(table: Table, asked: str) -> int:
    """Return the index of a column. An exact name counts first, then a name in another case, then a number from 1."""
    names = table.names or []
    matches = [index for index, name in enumerate(names) if name == asked]
    matches = matches or [index for index, name in enumerate(names) if name.casefold() == asked.strip().casefold()]
    if len(matches) == 1:
        return matches[0]
    if asked.isdecimal() and 1 <= int(asked) <= table.width:
        return int(asked) - 1
    raise QuantizationError(
        f"{table.path} has {'more than one' if matches else 'no'} column {asked!r}. It has {_listing(table)}. "
        "Give --column one of those numbers, or a name that stands once."
    )


def _listing(table: Table) -> str:
    described = []
    for index in range(table.width):
        name = f" {table.names[index]!r}" if table.names and table.names[index] else ""
        example = next((row.cells[index] for row in table.rows[:LOOKED_AT] if row.cells[index]), "")
        shown = example if len(example) <= _LONGEST_NAME else f"{example[:_LONGEST_NAME]}..."
        described.append(f"{index + 1}{name} ({shown!r})")
    return f"the column{'' if table.width == 1 else 's'} {abridged(described, _MOST_LISTED)}"


def _share(flags: Sequence[bool]) -> float:
    return sum(flags) / max(len(flags), 1)


def _has_names_above_numbers(first: list[str], rest: Sequence[Row]) -> bool:
    above = [cell for index, cell in enumerate(first) if cell and are_numbers(cells_of(rest, index))]
    return bool(above) and not any(map(_NUMBER.fullmatch, above))


def _has_sentence(cells: Sequence[str]) -> bool:
    return any(len(cell) > _LONGEST_NAME or (" " in cell and cell[-1] in ".!?") for cell in cells)


def _are_words(cells: Sequence[str]) -> bool:
    """Return whether a column holds words, and not just numbers, ids or dates."""
    are_codes = [any(form.fullmatch(cell) for form in (_NUMBER, _ID, _DATE)) for cell in cells]
    return bool(cells) and _share(are_codes) < _NEARLY_ALL


def _are_short(cells: Sequence[str]) -> bool:
    return all(len(cell) <= _LONGEST_NAME and cell.count(" ") <= 1 for cell in cells)


def _are_labels(cells: Sequence[str]) -> bool:
    """Return whether a column repeats a few short values."""
    return 2 * len(set(cells)) <= len(cells) and _are_short(cells)
