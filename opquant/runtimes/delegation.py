"""Handing exported programs to ExecuTorch's partitioners, with no more tracing than they need."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.export import ExportedProgram

from opquant.core.traits import is_pointwise

_LEFT_OVER = "was not decomposed or delegated"  # ExecuTorch's words for a kept op that the partitioner did not take


def delegated(
    programs: Mapping[str, ExportedProgram],
    partitioners: Mapping[str, Any],
    passes: Sequence[Any] | None = None,
    constants: Mapping[str, Any] | None = None,
) -> Any:
    """Return the `EdgeProgramManager` that `to_edge_transform_and_lower` makes, with one partitioner for each method.

    A partitioner lists the ops that it wants whole, and has a filter for their nodes. Applying the filter costs
    ExecuTorch one more trace of the graph, so it is left out where a list of ops alone can say the same.
    """
    from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower

    def lower(chosen: Mapping[str, Any]) -> Any:
        listed, config = {name: [chosen[name]] for name in programs}, EdgeCompileConfig(_check_ir_validity=False)
        return to_edge_transform_and_lower(dict(programs), passes, listed, dict(constants or {}) or None, config)

    unfiltered = {
        name: _without_filter(partitioners[name], ops)
        for name, program in programs.items()
        if (ops := _whole_ops(partitioners[name], program)) is not None
    }
    try:
        return lower({**partitioners, **unfiltered})
    except RuntimeError as error:  # decomposing another op may bring in a node that the filter refuses
        if not unfiltered or _LEFT_OVER not in str(error):
            raise
    return lower(partitioners)


def _whole_ops(partitioner: Any, program: ExportedProgram) -> list[Any] | None:
    """Return the ops whose nodes the partitioner's filter keeps whole, or `None` if the filter itself is needed.

    It is needed if it refuses a layer, since decomposing the ops around a weight may change that answer.
    """
    ops, keeps = partitioner.ops_to_not_decompose(program)
    if keeps is None or any(program.graph_module.children()):  # the bodies of control flow are not looked into
        return None
    answers = {node: keeps(node) for node in program.graph.nodes if node.target in ops}
    refused = {node.target for node, is_kept in answers.items() if not is_kept}
    if any(is_kept or not is_pointwise(node) for node, is_kept in answers.items() if node.target in refused):
        return None
    return [op for op in ops if op not in refused]


def _without_filter(inner: Any, ops: list[Any]) -> Any:
    from executorch.exir.backend.partitioner import Partitioner

    class Unfiltered(Partitioner):
        """A partitioner that wants all nodes of `ops` whole."""

        def transform_for_pre_decomposition(self, program: ExportedProgram) -> ExportedProgram:
            return inner.transform_for_pre_decomposition(program)

        def ops_to_not_decompose(self, program: ExportedProgram) -> Any:
            return ops, None

        def partition(self, program: ExportedProgram) -> Any:
            return inner.partition(program)

    return Unfiltered()
