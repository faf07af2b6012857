"""Reading JSON Lines, or a JSON array, as a table."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from opquant.cli.columns import Row, Table
from opquant.core.errors import QuantizationError

SUFFIXES = (".jsonl", ".ndjson", ".json")
MOST_CELLS = 2**24  # as many as the largest file has bytes; only records with ever new keys come near it
_BETWEEN = re.compile(r"[\s\ufeff]*")  # joined files have a byte-order mark at the start of each
_MESSAGE_KEYS = ("content", "value", "text")  # what the usual chat formats call a message's text


def is_json_lines(text: str) -> bool:
    """Return whether a text begins with a line that is a JSON object, and has one at its end too."""
    lines = text.strip()
    try:
        return all(isinstance(json.loads(line), dict) for line in (lines.partition("\n")[0], lines.rpartition("\n")[2]))
    except (ValueError, RecursionError):
        return False


def table_of(path: Path, text: str) -> Table:
    """Return a table with a row for each record. A nested key is a column such as `meta.title`."""
    records = list(_values(path, text))
    if len(records) == 1 and isinstance(records[0][1], list):
        records = [(records[0][0], item) for item in records[0][1]]
    flat = [(line, dict(_cells(record))) for line, record in records]
    names = list(dict.fromkeys(name for _, cells in flat for name in cells))
    if not names:
        raise QuantizationError(f"{path} holds no text. Write one JSON object on each line.")
    if len(names) * len(flat) > MOST_CELLS:
        raise QuantizationError(f"The records of {path} have {len(names):,} different keys. Give all the same keys.")
    rows = [Row(line, [cells.get(name, "") for name in names]) for line, cells in flat]
    return Table(path, names if any(isinstance(record, dict) for _, record in records) else None, rows)


def chats_of(path: Path, text: str) -> list[list[Any]] | None:
    """Return the messages of each record, or `None` unless all are chats with a role and a text in each turn."""
    records = [record for _, record in _values(path, text)]
    if len(records) == 1 and isinstance(records[0], list) and not _is_chat(records[0]):
        records = records[0]
    chats: list[Any] = [record.get("messages") if isinstance(record, dict) else record for record in records]
    return chats if chats and all(map(_is_chat, chats)) else None


def _is_chat(value: Any) -> bool:
    turns = value if isinstance(value, list) else []
    return bool(turns) and all(isinstance(turn, dict) and "role" in turn and "content" in turn for turn in turns)


def _values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Yield each JSON value in the text, with the number of the line in which it begins."""
    decoder, line, start, end = json.JSONDecoder(strict=False), 1, 0, 0
    while (gap := _BETWEEN.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            cause = error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else "it is too large"
            where = (
                f", in line {error.lineno}" if isinstance(error, json.JSONDecodeError) and error.lineno > line else ""
            )
            raise QuantizationError(
                f"The record in line {line} of {path} is no valid JSON: {cause}{where}. Mend it, or copy the file "
                "again if it was cut short."
            ) from error
        yield line, value


def _cells(record: Any) -> Iterator[tuple[str, str]]:
    """Yield a record's values with their columns' names. The items of a list are numbered from 1."""
    if not isinstance(record, dict):
        is_row = isinstance(record, list) and not any(isinstance(item, dict) for item in record)
        record = {str(number): item for number, item in enumerate(record if is_row else [record], 1)}
    waiting = list(reversed(record.items()))
    while waiting:
        name, value = waiting.pop()
        if isinstance(value, dict):
            waiting.extend((f"{name}.{key}", item) for key, item in reversed(value.items()))
        else:
            # JSON can spell half of a surrogate pair, which no tokenizer takes.
            yield name, _text(value).replace("\r\n", "\n").strip().encode(errors="replace").decode()


def _text(value: Any) -> str:
    """Return a value as a cell. A list becomes its items, and a conversation its messages, one on each line."""
    lines, waiting = [], [value]
    while waiting:
        item = waiting.pop()
        if isinstance(item, list):
            waiting.extend(reversed(item))
        elif isinstance(item, dict):
            waiting.extend([item[key] for key in _MESSAGE_KEYS if key in item][:1])
        elif item is not None:
            lines.append(str(int(item) if isinstance(item, bool) else item))
    return "\n".join(lines)
