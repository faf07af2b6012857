"""The protocol of a step, and the registry that finds one by the name in a recipe."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, ClassVar, TypeVar

from opquant.core.errors import QuantizationError, first_line, suggest
from opquant.engine.simulation import Simulation
from opquant.engine.thresholds import GAIN, GAIN_FOR_OPS
from opquant.engine.workbench import Workbench


class Invalidates(enum.IntEnum):
    """What a step's edit leaves out of date. Each level includes the levels before it."""

    NOTHING = enum.auto()  # it only chooses ranges, codes or corrections
    PLAN = enum.auto()  # it changes schemes; statistics stay, and so do the choices for tensors that keep their format
    STATISTICS = enum.auto()  # it changes constants or nodes; the choices of earlier steps are dropped


@dataclass(frozen=True)
class Step(ABC):
    """An algorithm with its parameters, as a frozen dataclass. A recipe records the fields that show in its `repr`.

    Attributes:
        name: what recipes and reports call the step.
        invalidates: the most that its edit may change. For `PLAN`, a recipe's `nodes` stand in for running the step.
        cost: about how many passes over the data it takes, for the progress bar.
        learns: whether it fits to samples, and so can be judged only on others.
        rough: whether the ranges of a few samples will do for it, which saves time on a large model.
    """

    name: ClassVar[str]
    invalidates: ClassVar[Invalidates] = Invalidates.NOTHING
    cost: ClassVar[float] = 1.0
    learns: ClassVar[bool] = True
    rough: ClassVar[bool] = False

    @abstractmethod
    def apply(self, bench: Workbench) -> str | None:
        """Propose an edit through `bench`. Return a few words on what it does, or `None` if there is nothing to do."""

    def why_not(self, sim: Simulation, loss: float) -> str | None:
        """Return why the step is unlikely to pay for its time on a model with this `loss`, or `None` to try it.

        A preset asks this. A recipe and `Tuner.run` do not.
        """
        return None

    @property
    def judged(self) -> bool:
        """Whether the edit is kept only if it lowers the loss on the validation samples."""
        return True

    @property
    def adds_ops(self) -> bool:
        """Whether the edit adds ops. A recipe repeats such a step whatever it gains, since later ones may name them."""
        return False

    @property
    def max_loss_ratio(self) -> float:
        """The largest ratio of the loss after a `judged` edit to the loss before it, at which the edit is kept."""
        return GAIN_FOR_OPS if self.adds_ops else GAIN

    def is_gain(self, sim: Simulation, before: float, after: float) -> bool:
        """Tell whether to keep a `judged` edit of `sim` that takes the loss from `before` to `after`."""
        return after < before * self.max_loss_ratio

    @property
    def note(self) -> tuple[str, str]:
        """The reason and the remedy that the report gives at each node whose scheme the step changes."""
        return (
            "it gains much from more bits, so it runs at {}",
            "To keep to the scheme, pass promote=0 and spare_bits=0",
        )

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
