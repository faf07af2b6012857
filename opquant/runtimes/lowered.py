"""Giving any backend's program what `lower` has found out about it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, cast

from opquant.core.diagnostics import Diagnostic
from opquant.runtimes.profile import Profile
from opquant.runtimes.program import Program, Reporting
from opquant.runtimes.shapes import Shapes

_CHECKS = "_opquant_checks"


class LoweredProgram(Program, Protocol):
    """What `opquant.lower` returns: the backend's program, with the findings of lowering and verifying it."""

    diagnostics: list[Diagnostic]

    @property
    def methods(self) -> Mapping[str, Any]:
        """The methods by name, each with a `run` of its own. Only an `OwnProgram` has them."""

    @property
    def report(self) -> Any:
        """The `opquant.Report` of this program, whose `verdict` says whether it can be shipped."""

    def profile(self, *args: Any, **kwargs: Any) -> Profile:
        """Time the program and each of its ops. Only an `OwnProgram` has this method."""


@dataclass(frozen=True)
class Checks:
    """How a program was made and tried.

    `target` and `options` are those that `lower` was given. It is `verified` if each method was run and compared with
    its graph, on what `tried_on` names. `shapes` are those that it takes, and `measurement` holds its figures against
    the float model. `speed` is its time, if that was asked for.
    """

    target: str = ""
    options: Mapping[str, Any] = field(default_factory=dict)
    verified: bool = False
    tried_on: str = ""
    shapes: Shapes | None = None
    measurement: Any = None
    speed: Any = None


def with_checks(program: Any, findings: list[Diagnostic], checks: Checks) -> LoweredProgram:
    """Return `program` with more diagnostics and these checks, or a proxy if it has no room for them."""
    own = getattr(program, "diagnostics", [])
    is_free = hasattr(program, "__dict__") and not any(hasattr(program, name) for name in ("diagnostics", "report"))
    is_ours = isinstance(program, Reporting) or hasattr(program, _CHECKS)
    holder = program if is_free or is_ours else _Proxy(program)
    vars(holder).update({"diagnostics": [*(own if isinstance(own, list) else ()), *findings], _CHECKS: checks})
    return cast(LoweredProgram, holder)


def checks_of(program: Any) -> Checks:
    """Return what `lower` has noted on a program. One that it has not seen counts as unverified."""
    wrapped = getattr(program, "program", None)  # a language model's program holds the backend's
    return getattr(program, _CHECKS, None) or getattr(wrapped, _CHECKS, Checks())


class _Proxy:
    def __init__(self, program: Program) -> None:
        vars(self)["__wrapped__"] = program

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for isinstance
        return type(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _Proxy, (self.__wrapped__,), vars(self)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)
