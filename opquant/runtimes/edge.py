"""What the programs that ExecuTorch lowers have in common."""

import contextlib
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from opquant.core.errors import QuantizationError
from opquant.core.graph import makes_tensors
from opquant.core.inputs import Inputs
from opquant.core.provenance import is_off_chip, module_path
from opquant.core.torch_private import pytree
from opquant.runtimes.program import Fallback


def is_delegate(node: Node) -> bool:
    return getattr(node.target, "__name__", "") == "executorch_call_delegate"


def fallbacks(graph: Graph, refusal: str) -> list[Fallback]:
    """`refusal` is the reason for those that the quantizer had meant for the backend."""
    return [
        Fallback(
            node.name,
            getattr(node.target, "__name__", str(node.target)),
            module_path(node),
            "left in float; the quantizer's diagnostics say why" if is_off_chip(node) else refusal,
        )
        for node in graph.nodes
        if makes_tensors(node) and not is_delegate(node)
    ]


def flat_inputs(given: Inputs, names: Sequence[str], example: Inputs) -> list[Any]:
    """The leaves of `given` in the order of the positional `example`, matched by name and key.

    They must be like the example's: a runtime checks neither shapes nor types well.
    """
    wanted = _by_path(dict(zip(names, example.args, strict=True)))
    leaves = _by_path(dict(zip(names, given.args, strict=False)) | given.kwargs)

    def describe(leaves: dict[str, Any]) -> dict[str, Any]:
        return {path: (leaf.dtype, leaf.shape) if isinstance(leaf, Tensor) else leaf for path, leaf in leaves.items()}

    if len(given.args) + len(given.kwargs) != len(names) or describe(leaves) != describe(wanted):
        odd = ", ".join(sorted(leaves.keys() ^ wanted.keys()))
        raise QuantizationError(
            f"The program was compiled for the inputs {example} and got {given}{odd and f'; only one has {odd}'}. "
            "Pass inputs like the example, or lower again with these as the example."
        )
    return [leaves[path] for path in wanted]


def _by_path(arguments: dict[str, Any]) -> dict[str, Any]:
    return {
        name + pytree.keystr(path): leaf
        for name, argument in arguments.items()
        for path, leaf in pytree.tree_leaves_with_path(argument)
    }


def keeping_first_values() -> Any:
    """The pass without which a `.pte` file holds only the shapes of the buffers that the model writes."""
    from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

    return InitializedMutableBufferPass([""])  # a part of every name


def without_kernel(ops: Iterable[str]) -> list[str]:
    """Those of `ops`, named like "aten::add", that ExecuTorch's runtime has in no overload."""
    from executorch.runtime import Runtime

    return sorted({*ops} - {name.partition(".")[0] for name in Runtime.get().operator_registry.operator_names})


@contextlib.contextmanager
def keeping_logging() -> Iterator[None]:
    """Importing ExecuTorch's backends configures the root logger."""
    root = logging.getLogger()
    level, handlers = root.level, list(root.handlers)
    try:
        yield
    finally:
        root.setLevel(level)
        root.handlers = handlers
