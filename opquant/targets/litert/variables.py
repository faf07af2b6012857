"""The buffers that a model writes, as LiteRT's resource variables. All signatures of a file share them by name."""

from collections.abc import Iterable

import torch
from torch.fx import GraphModule

from opquant.backend import Encoding, is_quantize, readers, stored, written_buffers
from opquant.targets.litert.builder import Builder
from opquant.targets.litert.graph import Subgraph, Tensor
from opquant.targets.litert.site import activation_encoding
from opquant.targets.litert.views import View


class Variables:
    """The variables of a file with these graphs. `subgraph` is the index that the `initializer` will have in it.

    A variable holds codes if all its readers round it alike, and else the buffer's own values.
    """

    def __init__(self, graphs: Iterable[GraphModule], subgraph: int) -> None:
        graphs = list(graphs)
        paths = set[str]().union(*map(written_buffers, graphs))
        nodes = [node for graph in graphs for node in graph.graph.find_nodes(op="get_attr") if node.target in paths]
        self._subgraph, self._builder, self._first = subgraph, Builder(), dict[str, View]()
        for path in sorted(paths):
            own = [node for node in nodes if node.target == path]
            users = [user for node in own for user in readers(node)]
            encodings: list[Encoding | None] = [activation_encoding(u) if is_quantize(u) else None for u in users]
            encoding = encodings[0] if encodings and all(other == encodings[0] for other in encodings) else None
            values, self._builder.name = stored(own[0]).detach().clone(), path
            first = self._builder.constant(values.float() if values.is_floating_point() else values)
            self._first[path] = self._builder.encoded(first, encoding)
            self.assign(self._builder, path, self._first[path])

    def __contains__(self, path: object) -> bool:
        return path in self._first

    @property
    def initializer(self) -> list[Subgraph]:
        """The subgraph that gives the variables their first values, if there are any."""
        return [Subgraph(self._builder.operators)] if self._first else []

    def initialize(self, builder: Builder) -> None:
        """Add the operator that calls the `initializer` before the first call of any signature."""
        if self._first:
            builder.emit("CALL_ONCE", [], [], initSubgraphIndex=self._subgraph)

    def read(self, builder: Builder, path: str) -> View:
        first = self._first[path]
        contents = builder.add(
            "READ_VARIABLE", [_handle(builder, path)], first.shape or [1], first.encoding or first.dtype
        )
        return View(contents, first.shape, first.order)

    def assign(self, builder: Builder, path: str, contents: View) -> None:
        first = self._first[path]
        contents = fitted(builder, contents, first.shape, first.encoding or first.dtype)
        builder.emit("ASSIGN_VARIABLE", [_handle(builder, path), builder.stored(contents, first.order)], [])


def fitted(builder: Builder, contents: View, shape: tuple[int, ...], kind: torch.dtype | Encoding) -> View:
    """Return what `copy_` leaves in a tensor of this shape and kind."""
    contents = builder.broadcast(
        builder.reshaped(contents, (1,) * (len(shape) - len(contents.shape)) + contents.shape), shape
    )
    if isinstance(kind, Encoding):
        return builder.encoded(contents if contents.encoding else builder.cast(contents, torch.float32), kind)
    return builder.cast(builder.encoded(contents, None), kind)


def _handle(builder: Builder, path: str) -> Tensor:
    handle = Tensor(path, (), None)
    builder.emit("VAR_HANDLE", [], [handle], container="", sharedName=path)
    return handle
