"""What every backend's lowering returns."""

import abc
import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Protocol

from torch.fx import GraphModule

from opquant.core.diagnostics import Diagnostic
from opquant.core.inputs import Inputs

FORWARD = "forward"  # the name of a program's only method


@dataclass(frozen=True)
class Fallback:
    """An operator that runs on the CPU: its name in the lowered graph, its overload, the user's module, and why."""

    node: str
    op: str
    module: str
    reason: str


@dataclass(frozen=True)
class Method:
    """A graph to compile for the shapes of `example`, but for the sizes that `dynamic_shapes` leaves open."""

    module: GraphModule
    example: Inputs
    dynamic_shapes: Any = None


class Program(Protocol):
    """A compiled model."""

    @property
    def fallbacks(self) -> list[Fallback]:
        """The operators that the backend does not run."""

    @property
    def delegates(self) -> int:
        """The number of separate parts that the backend runs."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the program to a file, atomically."""

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Run the program without a device, on inputs shaped like the example.

        Raises `SimulatorError` if only a device can run it.
        """


class Reporting:
    """A program that makes its report when it is first asked, since counting the fallbacks may have to load it."""

    report_so_far: Any  # the `Report` of all that came before lowering

    @functools.cached_property
    def report(self) -> Any:
        """The `opquant.Report` of this program, whose `verdict` says whether it can be shipped."""
        return self.report_so_far.with_program(self)


class OwnProgram(Reporting, abc.ABC):
    """A program of one of opquant's backends, which can be tried without being changed."""

    diagnostics: list[Diagnostic]
    _constant_methods: Mapping[str, Any] = MappingProxyType({})

    @property
    def methods(self) -> dict[str, Any]:
        """The methods by name: this program as "forward", and the constant methods. Each has a `run`."""
        return {FORWARD: self, **self._constant_methods}

    @abc.abstractmethod
    def trial(self, calls: Sequence[Inputs]) -> list[Any]:
        """Make `calls` in order from the program's initial state, and return their results in the graph's types."""


class Lowering(Protocol):
    """How a target gets from a converted graph to a program.

    For `opquant.for_lowering` it may also have `hand_over(module, example)`, which returns the exported program for the
    backend's own lowering and the names that this must skip.

    One that writes ExecuTorch's files may have `compile_methods(methods, constants, options)`. That takes each `Method`
    and each constant by name, and returns a program for each method. They all `save` the same file.
    """

    def compile(self, module: GraphModule, example: Inputs, options: Mapping[str, Any]) -> Program:
        """Compile `module` for the shapes of `example`, with its float nodes on the CPU."""
