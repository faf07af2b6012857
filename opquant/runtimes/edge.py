"""What the programs that ExecuTorch lowers have in common."""

from collections.abc import Sequence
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


def flat_inputs(given: Inputs, names: Sequence[str], wanted: list[Any]) -> list[Any]:
    """The leaves of `given`, which must be like those `wanted`: a runtime checks neither shapes nor types well."""
    named = dict(zip(names, given.args, strict=False)) | given.kwargs
    leaves = pytree.tree_leaves([named.get(name) for name in names])

    def describe(leaves: list[Any]) -> list[Any]:
        return [(leaf.dtype, leaf.shape) if isinstance(leaf, Tensor) else leaf for leaf in leaves]

    if len(given.args) + len(given.kwargs) != len(names) or describe(leaves) != describe(wanted):
        raise QuantizationError(
            f"The program was compiled for the inputs {Inputs(tuple(wanted), {})} and got {given}. "
            "Pass inputs like the example, or lower again with these as the example."
        )
    return leaves
