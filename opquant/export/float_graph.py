"""The float graph behind a converted one."""

from dataclasses import dataclass

from torch.fx import GraphModule

FLOAT_GRAPH = "opquant_float_graph"  # in a converted module's meta


@dataclass(frozen=True)
class FloatGraph:
    """The graph as the steps left it, for `diagnose`. Copies of the module share it, and pickles leave it out."""

    graph: GraphModule | None

    def __deepcopy__(self, memo: dict[int, object]) -> "FloatGraph":
        return self

    def __reduce__(self) -> tuple[type, tuple[None]]:
        return FloatGraph, (None,)
