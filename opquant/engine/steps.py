"""The protocol of a step, and the registry that finds one by the name in a recipe."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, ClassVar, TypeVar

from opquant.core.errors import QuantizationError, first_line, suggest
from opquant.engine.workbench import Invalidates, Workbench


@dataclass(frozen=True)
class Step(ABC):
    """An algorithm with its parameters, as a frozen dataclass. A recipe records the fields that show in its `repr`.

    `invalidates` says what must be derived again after the step, and `cost` is about how many passes over the data it
    takes. A `judged` step is kept only if it leaves less than the `worthwhile` share of the error. A step that
    `adds_ops` is repeated from a recipe whatever it gains. A step that `learns` from samples needs other samples to be
    checked on. A `rough` step does not depend on the exact ranges, so on a large model the ranges of a few samples will
    do.
    """

    name: ClassVar[str]
    invalidates: ClassVar[Invalidates] = Invalidates.NOTHING
    cost: ClassVar[float] = 1.0
    adds_ops: ClassVar[bool] = False
    worthwhile: ClassVar[float] = 0.99  # a smaller gain is chance
    erases: ClassVar[bool] = False  # erasing nodes cannot be undone, so such a step is not `judged`
    judged: ClassVar[bool] = True
    learns: ClassVar[bool] = True
    rough: ClassVar[bool] = False
    note: ClassVar[tuple[str, str]] = (  # the reason and the remedy at each node whose scheme it changes
        "it gains much from more bits, so it runs at {}",
        "To keep to the scheme, pass promote=0 and spare_bits=0",
    )

    @abstractmethod
    def apply(self, bench: Workbench) -> str | None:
        """Change the bench, and say in a few words what was done; or return `None` if there is nothing to do."""

    def is_futile(self, bench: Workbench, loss: float) -> str | None:
        """Return a reason if a cheap estimate says that the step will not pay, or else `None`.

        `loss` is the present loss.
        """
        return None

    @property
    def parameters(self) -> dict[str, Any]:
        entries = {field.name: getattr(self, field.name) for field in fields(self) if field.repr}
        return {name: entry for name, entry in entries.items() if entry is not None}


Kind = TypeVar("Kind", bound=type[Step])

_REGISTERED: dict[str, type[Step]] = {}


def register(kind: Kind) -> Kind:
    """Register a step class, so that recipes can name it. Use it as a class decorator."""
    if not (isinstance(kind, type) and issubclass(kind, Step) and isinstance(getattr(kind, "name", None), str)):
        raise QuantizationError(f"register takes a subclass of Step that has a name, not {kind!r}.")
    known = _REGISTERED.get(kind.name, kind)
    if (known.__module__, known.__qualname__) != (kind.__module__, kind.__qualname__):
        raise QuantizationError(f"{known.__module__} has a step named {kind.name!r} already. Choose another name.")
    _REGISTERED[kind.name] = kind
    return kind


def kind_of(name: str) -> type[Step]:
    if name not in _REGISTERED:
        raise QuantizationError(
            f"There is no step {name!r}. {suggest(name, _REGISTERED)} If another package adds it, import that first."
        )
    return _REGISTERED[name]


def build(name: str, parameters: Mapping[str, Any]) -> Step:
    kind = kind_of(name)
    known = [field.name for field in fields(kind) if field.repr]
    for unknown in parameters.keys() - known:
        raise QuantizationError(f"The step {name!r} has no parameter {unknown!r}. {suggest(unknown, known)}")
    try:
        return kind(**parameters)
    except TypeError as error:
        raise QuantizationError(f"The step {name!r} cannot take {dict(parameters)}: {first_line(error)}.") from error
