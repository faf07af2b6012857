"""The named inputs and outputs of an ONNX file, and the sizes of them that stay dynamic."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram
from torch.fx import GraphModule

from opquant.backend import Inputs, open_sizes, size_bounds, value
from opquant.runtimes import NamedPorts


class OnnxPorts(NamedPorts):
    """The inputs and outputs of an ONNX file. Unless they are `fixed`, the graph's dynamic sizes stay dynamic."""

    def __init__(self, module: GraphModule, example: Inputs, fixed: bool) -> None:
        super().__init__(module, example)
        self._fixed = fixed
        self.open_sizes: list[Any] = []
        # `lower` warns of an example that is out of bounds, and the file must still take that example.
        self.bounds = [bound for bound in size_bounds(module) if bound.admits(self.leaves[bound.leaf])]

    def to_trace(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Return flat arguments and their `dynamic_shapes`, for exporting the graph.

        The sizes that are dynamic in the graph stay dynamic, unless the file is to have fixed sizes.
        """
        arguments, shapes = [], list[Any]()
        for node, leaf in zip(self._module.graph.find_nodes(op="placeholder"), self.leaves, strict=True):
            if not isinstance(leaf, Tensor):
                arguments.append(leaf)
                shapes.append(None)
                continue
            fake = value(node)
            axes = [] if self._fixed else [axis for axis, size in enumerate(fake.shape) if not isinstance(size, int)]
            # Export fixes a size that is 1 in its example, so an open one takes the size that the graph was made with.
            sizes = [fake.shape[axis].node.hint or 2 if axis in axes else size for axis, size in enumerate(leaf.shape)]
            arguments.append(torch.empty(sizes, dtype=leaf.dtype))
            shapes.append(dict.fromkeys(axes, Dim.AUTO))
        return tuple(arguments), tuple(shapes)

    def note_open_sizes(self, exported: ExportedProgram) -> None:
        """Record the sizes that the export of `to_trace` has left dynamic, by their leaf's place in the example."""
        least = {(bound.leaf, bound.axis): bound.least for bound in self.bounds}
        self.open_sizes = [
            replace(
                size,
                leaf=self.place_of(size.leaf),
                least=max(size.least, least.get((size.leaf, size.axis), 0)),
            )
            for size in open_sizes(exported)
        ]
