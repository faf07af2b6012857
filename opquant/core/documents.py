"""Reading a versioned JSON or TOML file, with errors in the words of that file."""

import json
import tomllib
from collections.abc import Iterator
from typing import Any, Literal, TypeVar

import pydantic

from opquant.core.errors import QuantizationError, first_line, suggest

Document = TypeVar("Document")

_PROBLEMS_SHOWN = 5


def validated(
    adapter: pydantic.TypeAdapter[Document], data: bytes, syntax: Literal["json", "toml"], newest: int, name: str
) -> Document:
    """Parse `data` and return it validated by `adapter`. Errors call the file `name`.

    A file whose `format_version` is above `newest` is refused.
    """
    try:
        parsed = (json.loads if syntax == "json" else tomllib.loads)(data.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise QuantizationError(f"{name} is not {syntax.upper()} in UTF-8: {first_line(error)}.") from None
    version = parsed.get("format_version") if isinstance(parsed, dict) else None
    if isinstance(version, int) and version > newest:
        raise QuantizationError(
            f"{name} has format_version {version}, and this release reads up to {newest}. Upgrade opquant."
        )
    try:
        return adapter.validate_python(parsed)
    except pydantic.ValidationError as error:
        raise explained(error, adapter, name) from None


def explained(error: pydantic.ValidationError, adapter: pydantic.TypeAdapter[Any], name: str) -> QuantizationError:
    """Return an error that describes pydantic's first few problems in terms of the file's keys."""
    # A misspelt key is also a missing one, and the spelling is the better clue.
    relevant = (problem for problem in error.errors() if problem["type"] != "default_factory_not_called")
    ordered = sorted(relevant, key=lambda problem: problem["type"] == "missing")
    problems = [_problem(problem, adapter.json_schema()) for problem in ordered[:_PROBLEMS_SHOWN]]
    return QuantizationError(f"{name} is not valid. {' '.join(problems)}")


def _problem(problem: Any, schema: dict[str, Any]) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        parts = list(schema.get("$defs", {}).values()) if len(problem["loc"]) > 1 else [schema]
        return f"The key {key!r} is unknown. {suggest(str(problem['loc'][-1]), _keys(parts))}"
    if problem["type"] == "missing":
        return f"The key {key!r} is missing."
    choices = problem["ctx"]["expected"].split("'")[1::2] if problem["type"] == "literal_error" else []
    if choices and isinstance(problem["input"], str):
        return f"The key {key!r} cannot be {problem['input']!r}. {suggest(problem['input'], choices)}"
    dotted = " Put a name with dots in quotes." if isinstance(problem["input"], dict) and key.count(".") else ""
    return f"The key {key!r} has {str(problem['input'])[:60]!r}: {problem['msg'].lower()}.{dotted}"


def _keys(schemas: list[dict[str, Any]]) -> Iterator[str]:
    return (key for schema in schemas for key in schema.get("properties", ()))
