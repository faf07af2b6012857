"""The float graph behind a converted one."""

from dataclasses import dataclass

from torch.fx import GraphModule

from opquant.planning.target import Target

FLOAT_GRAPH = "opquant_float_graph"  # in a converted module's meta


@dataclass(frozen=True)
class FloatGraph:
    """The float graph as the steps left it, and its target, kept for `diagnose`.

    Copies of the converted graph share it, and pickles drop it.
    """

    graph: GraphModule | None
    target: Target | None = None
    is_tuned: bool = False

    def __deepcopy__(self, memo: dict[int, object]) -> "FloatGraph":
        return self

    def __reduce__(self) -> tuple[type, tuple[None]]:
        return FloatGraph, (None,)
