"""What the programs that ExecuTorch lowers have in common."""

import contextlib
import copy
import logging
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature, InputKind, OutputKind
from torch.fx import Graph, Node

from opquant.core import execution, memory
from opquant.core.constants import copy_of
from opquant.core.errors import QuantizationError
from opquant.core.formats import Encoding
from opquant.core.graph import makes_tensors
from opquant.core.inputs import Inputs
from opquant.core.provenance import is_off_chip, module_path
from opquant.core.torch_private import pytree
from opquant.runtimes.program import Fallback
from opquant.runtimes.shapes import OpenSize, require_within
from opquant.runtimes.writes import write_back, written_positions

__all__ = [
    "Emulator",
    "dense",
    "fallbacks",
    "flat_inputs",
    "input_writes",
    "is_delegate",
    "keeping_first_values",
    "keeping_logging",
    "map_ports",
    "runtime",
    "serialized",
    "without_kernel",
]


def is_delegate(node: Node) -> bool:
    """Tell whether a node of an edge graph calls a part that a backend runs."""
    return getattr(node.target, "__name__", "") == "executorch_call_delegate"


def input_writes(graph: Graph, signature: ExportGraphSignature) -> list[Node]:
    """Return the nodes of an edge graph that copy new contents into the model's inputs."""
    copies = (node for node in graph.nodes if getattr(node.target, "__name__", "") == "aten.copy.default")
    return [node for node in copies if node.all_input_nodes[0].name in signature.user_inputs]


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


def map_ports(tree: Any, encodings: Sequence[Encoding | None], convert: Callable[[Encoding, Tensor], Tensor]) -> Any:
    """Return a program's inputs or outputs with `convert` applied to each leaf that has one of the flat `encodings`."""
    remaining = iter(encodings)
    return pytree.tree_map(lambda leaf: convert(encoding, leaf) if (encoding := next(remaining, None)) else leaf, tree)


def _by_path(arguments: dict[str, Any]) -> dict[str, Any]:
    return {
        name + pytree.keystr(path): leaf
        for name, argument in arguments.items()
        for path, leaf in pytree.tree_leaves_with_path(argument)
    }


class Emulator:
    """Runs one method of an edge program in torch, with a backend's simulator in the place of its delegates.

    Serializing rewrites an edge program in place, so make this first. `module` and `signature` are copies, and `stored`
    holds the program's constants and the first values of its buffers, by path.
    """

    def __init__(self, program: ExportedProgram) -> None:
        self.module, self.signature = copy_of(program.graph_module), copy.deepcopy(program.graph_signature)
        self.stored: dict[Any, Any] = {**program.state_dict, **program.constants}
        self._out_spec = program.call_spec.out_spec

    @torch.no_grad()
    def call(self, leaves: Sequence[Any], written: dict[Any, Tensor], simulate: Callable[..., Any]) -> Any:
        """Return the model's results for its flat inputs, and update those of them that it writes.

        `written` holds the buffers that earlier calls have written, by path, and this call updates it.
        `simulate(node, delegate, *operands)` returns the results of one delegate.
        """

        def compute(node: Node, values: dict[Node, Any]) -> Any:
            if is_delegate(node):
                return simulate(node, *execution.operands(node, values)[0])
            return execution.evaluate(node, values)

        given, stored = iter(pytree.tree_map_only(Tensor, Tensor.cpu, list(leaves))), self.stored | written
        specs = self.signature.input_specs
        inputs = [next(given) if spec.kind is InputKind.USER_INPUT else stored[spec.target] for spec in specs]
        results, contents = [], []
        for spec, output in zip(self.signature.output_specs, execution.run(self.module, inputs, compute), strict=True):
            if spec.kind is OutputKind.USER_OUTPUT:
                results.append(output)
            elif spec.kind is OutputKind.USER_INPUT_MUTATION:
                contents.append(output)
            elif spec.target is not None:
                written[spec.target] = output.clone()  # it may be an input or a result too
        write_back(leaves, written_positions(self.signature), contents)
        return pytree.tree_unflatten(results, self._out_spec)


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
    passes = [*passes, keeping_first_values()] if has_state else list(passes)
    with torch.no_grad():  # or a buffer that is given a float layer's result counts as a parameter
        emitted = lowered.to_executorch(ExecutorchBackendConfig(passes=passes, memory_planning_pass=planning))
    memory.release()  # before the file's bytes are joined
    return emitted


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


def dense(tensor: Tensor) -> Tensor:
    """Return a contiguous copy of `tensor` on the CPU. The runtime reads memory in order, whatever the strides."""
    return tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
