"""Reading CSV and TSV as a table."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from opquant.cli import columns
from opquant.cli.columns import LOOKED_AT, Row, Table
from opquant.cli.notes import Notes
from opquant.core.errors import QuantizationError

SUFFIXES = (".csv", ".tsv", ".tab")
_DELIMITERS = "\t;|,"  # in a tie the earlier one wins, since it is less likely to be part of a sentence or a number
_EXCEL_HINT = re.compile(r"sep=(.)\n")
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_MOST_TITLE_ROWS = 10  # rows that may precede a header; an export's title, date and comments take a few


def delimiter_of(text: str) -> str | None:
    """Return the delimiter that splits most rows, and splits them most evenly. `None` means a single column."""
    if hint := _EXCEL_HINT.match(text):
        return hint[1]
    if columns.is_usual_name(first := text.lstrip().partition("\n")[0].strip('" ')) and first.isidentifier():
        return "\t" if 2 * text.count("\t") > text.count("\n") else None
    best, evenest = None, 0.0
    for delimiter in _DELIMITERS:
        rows = _first_rows(text, delimiter)
        split = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
        if not split or 2 * split.total() < len(rows) or _is_punctuation(text, delimiter, rows):
            continue
        if (evenness := max(split.values()) / len(rows)) > evenest:
            best, evenest = delimiter, evenness
    return best


def is_even(text: str, delimiter: str) -> bool:
    """Return whether a text has the form of a table: several rows of one length, with numbers in an outer column.

    Tabs need no numbers, since running text hardly has the same number of them in each line.
    """
    rows = _first_rows(text, delimiter)
    if len(rows) < 2 or _uneven(rows) or len(rows[0].cells) < 2:
        return False
    if delimiter == "\t":
        return any(sum(map(bool, row.cells)) > 1 for row in rows)
    if all(map(columns.is_usual_name, rows[0].cells)):
        return True
    first, before, last = ([row.cells[index] for row in rows[1:]] for index in (0, -2, -1))
    splits_numbers = all(cell[-1:].isdigit() and " " in cell for cell in before)  # as in "It costs 1,000"
    return len(rows) > 2 and (columns.are_numbers(first) or (columns.are_numbers(last) and not splits_numbers))


def table_of(path: Path, text: str, delimiter: str | None, asked: Sequence[str], notes: Notes) -> Table:
    """Return the table in a text, without its header, the title above that, and empty rows."""
    if hint := _EXCEL_HINT.match(text):
        text = text[hint.end() - 1 :]
    rows = _parsed(path, text, delimiter) if delimiter else _single_column(text)
    # Lines of pairs usually have no header, so there a short first line is no reason to guess one.
    may_guess = path.suffix.lower() in SUFFIXES or any(len(row.cells) != 2 for row in rows)
    names, rows = _below_header(rows, asked, may_guess, notes)
    if not rows:
        raise QuantizationError(f"{path} holds no text{' below its header' if names else ''}. Add a row per sample.")
    width = len(names) if names else _usual_width(rows)
    for row in rows:
        if any(row.cells[width:]):
            as_lines = "" if delimiter == "\t" else " If each whole line is one text, give the file the suffix .txt."
            raise QuantizationError(
                f"Line {row.line} of {path} has {len(_trimmed(row.cells))} cells, and the table has {width} "
                f"column{'' if width == 1 else 's'}. Put quotes around a text that holds {delimiter!r}.{as_lines}"
            )
        if len(row.cells) < width:
            notes.add("with fewer cells than the table has columns", row.line)
    return Table(path, names, [Row(row.line, (row.cells + [""] * width)[:width]) for row in rows])


def _first_rows(text: str, delimiter: str) -> list[Row]:
    """Return enough rows to judge a delimiter by, whatever their quotes are like."""
    return _rows(text, delimiter, quoting=delimiter != "\t", strict=False, most=LOOKED_AT)


def _is_punctuation(text: str, delimiter: str, rows: list[Row]) -> bool:
    """Return whether a comma or semicolon is part of sentences: a space always follows, and it splits unevenly."""
    if delimiter not in ",;" or not _uneven(rows) or text.count(delimiter) > text.count(f"{delimiter} "):
        return False
    has_numbers = any(columns.are_numbers([row.cells[index] for row in rows[1:]]) for index in (0, -1))
    return not has_numbers and not any(columns.is_usual_name(cell) for row in rows[:2] for cell in row.cells)


def _parsed(path: Path, text: str, delimiter: str) -> list[Row]:
    """Return the rows. Many TSV files have no quoting, so that a quote in them is part of the text."""
    if delimiter != "\t":
        try:
            return _rows(text, delimiter, quoting=True)
        except csv.Error as error:
            raise QuantizationError(
                f"The quotes in {path} do not match, {error}. Put quotes around the whole cell and double those "
                "inside it. If the file was cut short, copy it again."
            ) from error
    literal = _rows(text, delimiter, quoting=False)
    has_stray_quotes = any('"' in cell and not _QUOTED.fullmatch(cell) for row in literal for cell in row.cells)
    try:
        quoted = _rows(text, delimiter, quoting=True)
    except csv.Error:
        return literal
    return literal if has_stray_quotes and _uneven(literal) <= _uneven(quoted) else quoted


def _single_column(text: str) -> list[Row]:
    """Return the rows of a file with no delimiter. Its commas and stray quotes belong to the text."""
    try:
        return _rows(text, "\0", quoting=True)
    except csv.Error:
        return _rows(text, "\0", quoting=False)


def _rows(text: str, delimiter: str, quoting: bool, strict: bool = True, most: int | None = None) -> list[Row]:
    """Return the rows that are not empty, up to `most`, with their cells stripped."""
    reader = csv.reader(
        io.StringIO(text),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=strict,
    )
    rows, line = [], 1
    limit = csv.field_size_limit(len(text) + 1)  # a cell may hold a whole document
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                rows.append(Row(line, stripped))
            if len(rows) == most:
                break
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"in the row that begins in line {line}") from error
    finally:
        csv.field_size_limit(limit)
    return rows


def _below_header(
    rows: list[Row], asked: Sequence[str], may_guess: bool, notes: Notes
) -> tuple[list[str] | None, list[Row]]:
    """Return the header's names, or `None` if there is none, and the rows of samples."""
    titles = list(itertools.takewhile(_is_title, rows[: _MOST_TITLE_ROWS + 1]))
    has_title = 0 < len(titles) <= _MOST_TITLE_ROWS and len(titles) < len(rows)
    for start in (len(titles), 0) if has_title else (0,):
        if start >= len(rows):
            continue
        if not any(map(columns.is_usual_name, rows[start].cells)) and _starts_with_names(rows[start + 1 :], asked):
            start += 1  # past a row of merged cells, which groups the columns
        names, rest = _trimmed(rows[start].cells), rows[start + 1 :]
        if not columns.is_certain_header(names, rest, asked):
            if not may_guess or not columns.is_likely_header(names, rest):
                continue
            notes.add("taken for the header", rows[start].line, ", ".join(names))
        for row in rows[:start]:
            notes.add("left out, as a title above the header", row.line)
        # Files that were joined repeat the header.
        return names, [row for row in rest if _trimmed(row.cells) != names]
    return None, rows


def _starts_with_names(rows: list[Row], asked: Sequence[str]) -> bool:
    """Return whether the first of these rows is a header of several columns, with a name that is usual or asked for."""
    cells = _trimmed(rows[0].cells) if len(rows) > 1 else []
    has_name = any(columns.is_usual_name(cell) or (cell in asked and not cell.isdecimal()) for cell in cells)
    return has_name and len(cells) > 1 and columns.is_certain_header(cells, rows[1:], asked)


def _is_title(row: Row) -> bool:
    return not any(row.cells[1:]) or row.cells[0].startswith("# ")


def _trimmed(cells: list[str]) -> list[str]:
    """Return the cells without the empty ones that trailing delimiters make."""
    return cells[: max(index for index, cell in enumerate(cells) if cell) + 1]


def _usual_width(rows: list[Row]) -> int:
    """Return the commonest number of cells in a row, without the last columns if they are empty in all rows."""
    usual = Counter(len(row.cells) for row in rows).most_common(1)[0][0]
    return min(usual, max(len(_trimmed(row.cells)) for row in rows))


def _uneven(rows: list[Row]) -> int:
    """Return how many rows have another number of cells than most."""
    return len(rows) - max(Counter(len(row.cells) for row in rows).values(), default=0)
