"""A model compiled for XNNPACK: saving it, and running it on ExecuTorch's runtime."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.export.graph_signature import OutputKind

from opquant.backend import (
    Inputs,
    OwnProgram,
    QuantizationError,
    Specialized,
    edge,
    first_line,
    in_child,
    open_sizes,
    pytree,
    taking_turns,
    write_atomically,
    write_back,
    written_positions,
)
from opquant.runtimes import Profile, merged
from opquant.targets.xnnpack import profiling
from opquant.targets.xnnpack.kernels import register_for
from opquant.targets.xnnpack.tables import KERNELS


@dataclass
class _File:
    """One loaded instance of a `.pte` file. Its methods share their memory, and with that their buffers."""

    buffer: bytes
    names: list[str]
    ops: list[str]

    def require_kernels(self) -> None:
        if missing := edge.without_kernel(self.ops):
            raise QuantizationError(
                f"ExecuTorch's runtime has no kernel for {', '.join(missing)}, so the program does not load. "
                "Compute that with other ops or outside the model, or register a kernel."
            )

    @functools.cached_property
    def methods(self) -> dict[str, Any]:
        """The loaded methods, by name. Loading one resets its buffers, so all are loaded before any of them runs."""
        self.require_kernels()
        self._loaded = edge.runtime().load_program(self.buffer)  # a method does not keep it alive
        return {name: self._loaded.load_method(name) for name in self.names}

    def execute(self, name: str, leaves: list[Any]) -> list[Any]:
        """Run a method on flat inputs, and return all that it returns."""
        try:
            return self.methods[name].execute(pytree.tree_map_only(Tensor, edge.dense, leaves))
        except RuntimeError as error:
            raise QuantizationError(
                f"ExecuTorch's runtime cannot run the program: {first_line(error)}. Its log names the operator."
            ) from error

    def execute_all(self, calls: Sequence[tuple[str, list[Any]]]) -> list[list[Any]]:
        """Make the `calls` in a row, in a child process."""
        register_for(self.buffer)
        return [self.execute(*call) for call in calls]


class XnnpackProgram(OwnProgram):
    """The result of `opquant.lower` for XNNPACK. Its `fallbacks` run on ExecuTorch's portable kernels."""

    _file: _File

    def __init__(self, name: str, program: Any, exported: Specialized) -> None:
        self.diagnostics = []
        self.delegates: int = sum(map(edge.is_delegate, program.graph.nodes))
        outside = edge.fallbacks(program.graph, "not accepted by XNNPACK's partitioner", program.graph_signature)
        self.fallbacks = [fallback for fallback in outside if not any(kernel in fallback.op for kernel in KERNELS)]
        self.open_sizes = open_sizes(exported.program)
        self._name, self._names = name, exported.names
        self._example = exported.inputs
        self._written = written_positions(program.graph_signature)
        self._out_spec = program.call_spec.out_spec
        self._results = sum(spec.kind is OutputKind.USER_OUTPUT for spec in program.graph_signature.output_specs)

    @property
    def buffer(self) -> bytes:
        """The contents of the `.pte` file."""
        return self._file.buffer

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the `.pte` file, atomically."""
        write_atomically(path, self.buffer)

    @taking_turns()
    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Run on ExecuTorch's runtime, update the inputs that the model writes, and return the model's results."""
        leaves = edge.flat_inputs(Inputs(args, kwargs), self._names, self._example, self.open_sizes)
        outputs = self._file.execute(self._name, leaves)
        # The file returns the new contents of the written inputs before the model's results.
        first = len(outputs) - self._results
        write_back(leaves, self._written, outputs[first - len(self._written) : first])
        return pytree.tree_unflatten(outputs[first:], self._out_spec)

    @taking_turns()
    def profile(self, *args: Any, **kwargs: Any) -> Profile:
        """Time one call and each of its ops on one thread, on inputs as for `run` or else on the lowering's example.

        The calls run in a child process, so they leave the program's buffers as they are.
        """
        self._file.require_kernels()
        inputs = self._flat(Inputs(args, kwargs) if args or kwargs else self._example)
        return profiling.profile(self.buffer, self._name, inputs, self.fallbacks)

    def timed_call(self, inputs: Inputs) -> Callable[[], object]:
        """Return a function that runs the program once. Call that in a child process, whose runtime gets one thread."""
        return profiling.timed_call(self.buffer, self._name, self._flat(inputs))

    def _flat(self, inputs: Inputs) -> list[Any]:
        return edge.flat_inputs(inputs.map(edge.dense), self._names, self._example, self.open_sizes)

    def trial(self, calls: Sequence[Inputs]) -> list[Any]:
        return self.trial_of([(self, call) for call in calls])

    def trial_of(self, calls: Sequence[tuple["XnnpackProgram", Inputs]]) -> list[Any]:
        self._file.require_kernels()
        flat = [(method._name, method._flat(call)) for method, call in calls]
        returned = in_child(functools.partial(replace(self._file).execute_all, flat))
        return [
            method._out_spec.unflatten(outputs[len(outputs) - method._results :])
            for (method, _), outputs in zip(calls, returned, strict=True)
        ]


def programs_of(lowered: Any, exported: Mapping[str, Specialized]) -> dict[str, XnnpackProgram]:
    """Return a program for each method of an `EdgeProgramManager`.

    Serializing rewrites its graphs, so they are read first.
    """
    programs = {name: XnnpackProgram(name, lowered.exported_program(name), export) for name, export in exported.items()}
    emitted = edge.serialized(lowered)
    ops = [op.name for plan in emitted.executorch_program.execution_plan for op in plan.operators]
    file = _File(merged(emitted.buffer), list(programs), ops)
    for program in programs.values():
        program._file = file
    return programs
