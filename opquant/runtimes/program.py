"""The interfaces of a backend's lowering, and of the program that it returns."""

import abc
import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Protocol

from torch.export import ExportedProgram
from torch.fx import GraphModule

from opquant.core.diagnostics import Diagnostic
from opquant.core.errors import QuantizationError, SimulatorError
from opquant.core.inputs import Inputs
from opquant.runtimes.packaging import Packaging
from opquant.runtimes.profile import Profile
from opquant.runtimes.shapes import OpenSize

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
    """A graph to compile for the shapes of `example`, but for the sizes that `dynamic_shapes` leaves dynamic."""

    module: GraphModule
    example: Inputs
    dynamic_shapes: Any = None


class Program(Protocol):
    """A compiled model. It may also have `costs`, a dict from a unit such as "cycles" to a count, for the report."""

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
    """A base class for a `Program` that can be tried without being changed, so that verifying it compiles only once.

    Attributes:
        diagnostics: the findings of the backend. `opquant.lower` adds its own.
        open_sizes: the sizes that the program leaves dynamic. It is also verified at the least of them.
        lowering: the lowering that made the program, if that may be another than its target's.
        constant_methods: the methods that return a constant, by name. `opquant.lower` sets them.
    """

    diagnostics: list[Diagnostic]
    open_sizes: Sequence[OpenSize] = ()
    lowering: "Lowering | None" = None
    constant_methods: Mapping[str, Any] = MappingProxyType({})

    @property
    def methods(self) -> dict[str, Any]:
        """The methods by name: this program as "forward", and the constant methods. Each has a `run`."""
        return {FORWARD: self, **self.constant_methods}

    @property
    def takes_codes(self) -> bool:
        """Whether `run` takes or returns integer codes where the graph has floats."""
        return False

    @abc.abstractmethod
    def trial(self, calls: Sequence[Inputs]) -> list[Any]:
        """Make `calls` in order from the program's initial state, and return their results in the graph's types."""

    def profile(self, *args: Any, **kwargs: Any) -> Profile:
        """Time one call and each of its ops on one thread, on inputs as for `run` or else on the lowering's example.

        Raises `SimulatorError` unless the program runs natively on this machine.
        """
        raise SimulatorError(
            "This program does not run natively on this machine, so its time cannot be measured. Time it on a device; "
            "program.report gives the compiler's own estimates where it has any."
        )

    def trial_of(self, calls: Sequence[tuple[Any, Inputs]]) -> list[Any]:
        """Do what `trial` does, for calls to several methods of this file. Each call is paired with its program."""
        raise SimulatorError("its methods cannot be tried in a row")


def costs_of(program: Any) -> Mapping[str, int]:
    """Return a backend's estimates for a program, by units such as "cycles". A `Program` need not have any."""
    return getattr(program, "costs", {})


class Compiler(Protocol):
    """The least that a target's `lowering` can be. Such an object gets the defaults of `Lowering` that it lacks."""

    def compile(self, module: GraphModule, example: Inputs, options: Mapping[str, Any]) -> Program:
        """Compile `module` for the shapes of `example`, with its float nodes on the CPU."""


class Lowering(abc.ABC):
    """How a target gets from a converted graph to a program.

    A subclass writes `compile`. Each other method has a default. If it `writes_pte`, its programs are saved as
    ExecuTorch's files, and the command line can write them. If it `runs_natively`, its programs have a `profile`, and
    a method `timed_call(inputs)` that returns a function which runs the program once on one thread. That
    function goes to `in_child`, so it loads the program in its first call.
    """

    writes_pte = False
    runs_natively = False

    @property
    def command_options(self) -> tuple[str, ...]:
        """The options of `compile` that the command line may set, such as "integer_io" or "memory_mode"."""
        return ()

    @property
    def runtimes(self) -> Mapping[str, Mapping[str, Any]]:
        """The options of `compile` under which conformance tries each row, by a name for what then runs the program."""
        return {"": {}}

    def check_options(self, options: Mapping[str, Any]) -> None:  # noqa: B027  (by default, `compile` checks them)
        """Raise if `compile` would refuse `options`. The command line asks before it quantizes."""

    @abc.abstractmethod
    def compile(self, module: GraphModule, example: Inputs, options: Mapping[str, Any]) -> Program:
        """Compile `module` for the shapes of `example`, with its float nodes on the CPU."""

    def compile_methods(
        self, methods: Mapping[str, Method], constants: Mapping[str, Any], options: Mapping[str, Any]
    ) -> Mapping[str, Program]:
        """Compile `methods` and `constants` into one file, and return a program for each method. All `save` that file.

        The default takes one method. It passes any `dynamic_shapes` and `constant_methods` to `compile` as options.
        """
        (name, method), *others = methods.items()
        if others:
            raise QuantizationError("A program for this target has one method. Lower each on its own.")
        more = {"dynamic_shapes": method.dynamic_shapes, "constant_methods": constants or None}
        given = {key: option for key, option in more.items() if option is not None}
        return {name: self.compile(method.module, method.example, {**options, **given})}

    def packaging(self, options: Mapping[str, Any]) -> Packaging | None:
        """Return how the file of a program that was compiled with `options` goes into a bundle.

        With `None`, a lowering that `writes_pte` gets a plain `PtePackaging`, and any other has no bundle.
        """
        return None

    def hand_over(self, module: GraphModule, example: Inputs) -> tuple[ExportedProgram, set[str]]:
        """Return the exported program for a script that calls ExecuTorch itself, and the nodes that it must skip."""
        raise QuantizationError("This target does not lower through ExecuTorch. Call opquant.lower.")


class _WithDefaults(Lowering):
    """A `Lowering` that takes from a plain object the methods which that has, and keeps the defaults of the others."""

    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler
        vars(self).update({name: getattr(compiler, name) for name in dir(compiler) if name in _OPTIONAL})

    def compile(self, module: GraphModule, example: Inputs, options: Mapping[str, Any]) -> Program:
        return self._compiler.compile(module, example, options)


_OPTIONAL = (Lowering.compile_methods.__name__, Lowering.hand_over.__name__, Lowering.packaging.__name__)


def as_lowering(compiler: Compiler) -> Lowering:
    """Return a target's `lowering` with all the methods of `Lowering`."""
    return compiler if isinstance(compiler, Lowering) else _WithDefaults(compiler)
