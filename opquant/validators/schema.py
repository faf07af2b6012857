"""Constraint rows. Each row is one combination of formats that a backend op accepts."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from torch.fx import Node

from opquant.core.formats import Format


@dataclass(frozen=True)
class Port:
    """What one operand or result may be. A `format` of `None` is the backend's own floating point.

    `fixed` is a required (scale, zero point), and `min_scale` the finest scale that a result may have. `max_size`
    bounds each dimension. A `constant` port takes no tensor that depends on the model's inputs. A result's scale is at
    most `max_refinement` times finer than any operand's. The backend rounds a constant that is `in_output_steps` to
    whole steps of the result, so the graph does too.
    """

    format: Format | None
    fixed: tuple[float, int] | None = None
    min_scale: float = 0.0
    max_rank: int | None = None
    max_size: int | None = None
    constant: bool = False
    max_refinement: float | None = None
    in_output_steps: bool = False


@dataclass(frozen=True)
class Condition:
    """A limit on an operator's arguments or shapes. `requirement` completes "<backend op> needs ..."."""

    requirement: str
    holds: Callable[[Node], bool]


@dataclass(frozen=True)
class Row:
    """One legal way to run `op`, from backend version `since` on. `source` says how that is known.

    With `equal`, all ports must have the same scale and zero point.
    """

    op: str
    ports: Mapping[str, Port]
    source: str
    equal: bool = False
    since: int = 0
    conditions: tuple[Condition, ...] = ()

    def __post_init__(self) -> None:
        if not self.source:
            raise ValueError(f"A row for {self.op} has no source. Say how the constraint is known.")
        if self.equal and len({port.format for port in self.ports.values()}) > 1:
            raise ValueError(f"A row for {self.op} asks for equal encodings on ports of different formats.")


class Table:
    """Rows by backend op, in order of preference. A combination with no row is not valid."""

    def __init__(self, rows: Iterable[Row] = ()) -> None:
        self._rows: dict[str, tuple[Row, ...]] = {}
        for row in rows:
            self._rows[row.op] = (*self.rows(row.op), row)

    def __iter__(self) -> Iterator[Row]:
        return (row for rows in self._rows.values() for row in rows)

    def rows(self, op: str) -> tuple[Row, ...]:
        return self._rows.get(op, ())
