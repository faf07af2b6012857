"""What the programs that ExecuTorch lowers have in common."""

import contextlib
import logging
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.export.graph_signature import ExportGraphSignature
from torch.fx import Graph, Node

from opquant.core.errors import QuantizationError
from opquant.core.graph import makes_tensors
from opquant.core.inputs import Inputs
from opquant.core.provenance import is_off_chip, module_path
from opquant.core.torch_private import pytree
from opquant.runtimes.program import Fallback
from opquant.runtimes.shapes import OpenSize, require_within
from opquant.runtimes.writes import input_writes


def is_delegate(node: Node) -> bool:
    return getattr(node.target, "__name__", "") == "executorch_call_delegate"


def fallbacks(graph: Graph, refusal: str, signature: ExportGraphSignature | None = None) -> list[Fallback]:
    """List the ops of an edge graph that run on the CPU. `refusal` is the reason for those meant for the backend.

    With the program's `signature`, the copies into written inputs are left out, since no backend could take them.
    """
    writes = input_writes(graph, signature) if signature else []
    return [
        Fallback(
            node.name,
            getattr(node.target, "__name__", str(node.target)),
            module_path(node),
            "left in float; the quantizer's diagnostics say why" if is_off_chip(node) else refusal,
        )
        for node in graph.nodes
        if makes_tensors(node) and not is_delegate(node) and node not in writes
    ]


def flat_inputs(given: Inputs, names: Sequence[str], example: Inputs, sizes: Sequence[OpenSize] = ()) -> list[Any]:
    """Return the leaves of `given` in the order of the positional `example`, matched by name and key.

    They must match the example's types and shapes, except for the open `sizes`. A runtime checks neither well.
    """
    wanted = _by_path(dict(zip(names, example.args, strict=True)))
    leaves = _by_path(dict(zip(names, given.args, strict=False)) | given.kwargs)

    free = {(list(wanted)[size.leaf], size.axis) for size in sizes}

    def kind(path: str, tensor: Tensor) -> Any:
        return tensor.dtype, [None if (path, axis) in free else size for axis, size in enumerate(tensor.shape)]

    def describe(leaves: dict[str, Any]) -> dict[str, Any]:
        return {path: kind(path, leaf) if isinstance(leaf, Tensor) else leaf for path, leaf in leaves.items()}

    if len(given.args) + len(given.kwargs) != len(names) or describe(leaves) != describe(wanted):
        odd = ", ".join(sorted(leaves.keys() ^ wanted.keys()))
        raise QuantizationError(
            f"The program was compiled for the inputs {example} and got {given}{odd and f'; only one has {odd}'}. "
            "Pass inputs like the example, or lower again with these as the example."
        )
    require_within(sizes, flat := [leaves[path] for path in wanted])
    return flat


def _by_path(arguments: dict[str, Any]) -> dict[str, Any]:
    return {
        name + pytree.keystr(path): leaf
        for name, argument in arguments.items()
        for path, leaf in pytree.tree_leaves_with_path(argument)
    }


def keeping_first_values() -> Any:
    """Return the pass that stores the initial values of written buffers, and not just their shapes, in a file."""
    from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

    return InitializedMutableBufferPass([""])  # a part of every name


def serialized(lowered: Any, passes: Sequence[Any] = (), plans_ports: bool = True) -> Any:
    """Call `to_executorch`, keeping the initial values of written buffers and storing shared buffers once.

    Without `plans_ports`, the app supplies the memory of the inputs and outputs.
    """
    from executorch.exir import ExecutorchBackendConfig
    from executorch.exir.passes.memory_planning_pass import MemoryPlanningPass

    has_state = any(lowered.exported_program(name).graph_signature.buffers_to_mutate for name in lowered.methods)
    planning = MemoryPlanningPass(
        alloc_graph_input=plans_ports,
        alloc_graph_output=plans_ports,
        share_mutable_buffers=has_state and len(lowered.methods) > 1,
    )
    passes = [*passes, *[keeping_first_values()] * has_state]
    with torch.no_grad():  # or a buffer that is given a float layer's result counts as a parameter
        return lowered.to_executorch(ExecutorchBackendConfig(passes=passes, memory_planning_pass=planning))


@dataclass(frozen=True)
class ConstantMethod:
    """A method that takes nothing, and returns a value that stands in the file."""

    program: Any
    name: str

    def run(self) -> Any:
        """Return the constant, or a list if it has several values."""
        loaded = runtime().load_program(self.program.buffer)
        values = loaded.load_method(self.name).execute([])
        return values[0] if len(values) == 1 else list(values)


def runtime() -> Any:
    """Return ExecuTorch's runtime. Its import warns that it is experimental, which some processes make an error."""
    with warnings.catch_warnings(action="ignore"):
        from executorch.runtime import Runtime

        return Runtime.get()


def without_kernel(ops: Iterable[str]) -> list[str]:
    """Return the `ops`, named like "aten::add", for which ExecuTorch's runtime has no kernel in any overload."""
    return sorted({*ops} - {name.partition(".")[0] for name in runtime().operator_registry.operator_names})


@contextlib.contextmanager
def keeping_logging() -> Iterator[None]:
    """Restore the root logger afterwards, since importing ExecuTorch's backends configures it."""
    root = logging.getLogger()
    level, handlers = root.level, list(root.handlers)
    try:
        yield
    finally:
        root.setLevel(level)
        root.handlers = handlers
