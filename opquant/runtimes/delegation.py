"""Handing exported programs to ExecuTorch's partitioners, with no more tracing than they need."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.export import ExportedProgram

_LEFT_OVER = "was not decomposed or delegated"  # ExecuTorch's words for a kept op that the partitioner did not take


def delegated(
    programs: Mapping[str, ExportedProgram],
    partitioners: Mapping[str, Any],
    passes: Sequence[Any] | None = None,
    constants: Mapping[str, Any] | None = None,
) -> Any:
    """Return the `EdgeProgramManager` that `to_edge_transform_and_lower` makes, with one partitioner for each method.

    A partitioner lists the ops that it wants whole, and has a filter for their nodes. Applying the filter costs
    ExecuTorch one more trace of the graph, so it is left out where it would refuse no node.
    """
    from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower

    def lower(chosen: Mapping[str, Any]) -> Any:
        listed, config = {name: [chosen[name]] for name in programs}, EdgeCompileConfig(_check_ir_validity=False)
        return to_edge_transform_and_lower(dict(programs), passes, listed, dict(constants or {}) or None, config)

    unfiltered = {
        name: _without_filter(partitioners[name])
        for name, program in programs.items()
        if _refuses_nothing(partitioners[name], program)
    }
    try:
        return lower({**partitioners, **unfiltered})
    except RuntimeError as error:  # decomposing another op may bring in a node that the filter refuses
        if not unfiltered or _LEFT_OVER not in str(error):
            raise
    return lower(partitioners)


def _refuses_nothing(partitioner: Any, program: ExportedProgram) -> bool:
    """Tell whether the partitioner has a filter, which keeps each node of the listed ops whole."""
    ops, keeps = partitioner.ops_to_not_decompose(program)
    if keeps is None or any(program.graph_module.children()):  # the bodies of control flow are not looked into
        return False
    return all(keeps(node) for node in program.graph.nodes if node.target in ops)


def _without_filter(inner: Any) -> Any:
    from executorch.exir.backend.partitioner import Partitioner

    class Unfiltered(Partitioner):
        """A partitioner that wants all nodes of the listed ops whole."""

        def transform_for_pre_decomposition(self, program: ExportedProgram) -> ExportedProgram:
            return inner.transform_for_pre_decomposition(program)

        def ops_to_not_decompose(self, program: ExportedProgram) -> Any:
            return inner.ops_to_not_decompose(program)[0], None

        def partition(self, program: ExportedProgram) -> Any:
            return inner.partition(program)

    return Unfiltered()
