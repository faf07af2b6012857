"""How a model's nested arguments and results map to the flat, named inputs and outputs of its ONNX file."""

import inspect
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram
from torch.fx import GraphModule, Node

from opquant.backend import (
    Inputs,
    QuantizationError,
    open_sizes,
    placeholder_values,
    pytree,
    size_bounds,
    takes_halves,
    value,
    write_back,
    written_inputs,
)


class Ports:
    """The inputs and outputs of an ONNX file, whose names stand in `inputs` and `outputs`.

    Arguments that are not tensors keep the example's values. After the model's results, the file has an output for each
    input that the model writes. `names` has the name of each tensor input by its placeholder's position.
    """

    def __init__(self, module: GraphModule, example: Inputs, fixed: bool) -> None:
        self._fixed = fixed
        self._module, self._example = module, example.map(lambda tensor: torch.empty_like(tensor, device="meta"))
        self._leaves = self._flat(self._example)
        given = inspect.signature(module.forward).bind(*self._example.args, **self._example.kwargs).arguments
        names = {id(leaf): _name(path) for path, leaf in pytree.tree_leaves_with_path(dict(given))}
        self.inputs = _distinct([names[id(leaf)] for leaf in self._leaves if isinstance(leaf, Tensor)], [])
        tensors = [index for index, leaf in enumerate(self._leaves) if isinstance(leaf, Tensor)]
        self.names = dict(zip(tensors, self.inputs, strict=True))
        self._written = list(written_inputs(module.graph))
        self._places = {id(leaf): place for place, leaf in enumerate(pytree.tree_leaves(tuple(given.values())))}
        self.open_sizes: list[Any] = []
        # `lower` warns of an example that is out of bounds, and the file must still take that example.
        self.bounds = [bound for bound in size_bounds(module) if bound.admits(self._leaves[bound.leaf])]
        self._results = pytree.tree_leaves(module.graph.output_node().args[0])
        nested = module.graph.process_outputs(list(range(len(self._results))))
        names = {index: _output_name(path) for path, index in pytree.tree_leaves_with_path(nested)}
        computed = [names[index] for index, result in enumerate(self._results) if isinstance(result, Node)]
        self.outputs = _distinct([*computed, *(self.names[index] for index in self._written)], self.inputs)

    def to_trace(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Return flat arguments and their `dynamic_shapes`, for exporting the graph.

        The sizes that are dynamic in the graph stay dynamic, unless the file is to have fixed sizes.
        """
        arguments, shapes, names = [], list[Any](), iter(self.inputs)
        for node, leaf in zip(self._module.graph.find_nodes(op="placeholder"), self._leaves, strict=True):
            if not isinstance(leaf, Tensor):
                arguments.append(leaf)
                shapes.append(None)
                continue
            fake = value(node)
            _require_fit(next(names), leaf, fake)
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
                leaf=self._places[id(self._leaves[size.leaf])],
                least=max(size.least, least.get((size.leaf, size.axis), 0)),
            )
            for size in open_sizes(exported)
        ]

    def feed(self, given: Inputs) -> dict[str, Any]:
        """Return the arrays for the file's inputs, by name. The runtime checks their shapes and types itself."""
        leaves = self._flat(given.map(_widened) if takes_halves(self._module) else given)
        for leaf, expected in zip(leaves, self._leaves, strict=True):
            got, wanted = ("a tensor" if isinstance(arg, Tensor) else repr(arg) for arg in (leaf, expected))
            if got != wanted:
                raise QuantizationError(
                    f"The file was written for {wanted} as an argument, and got {got}. "
                    "Pass inputs like the example, or export again with these."
                )
        tensors = (leaf.detach().cpu().contiguous().numpy() for leaf in leaves if isinstance(leaf, Tensor))
        return dict(zip(self.inputs, tensors, strict=True))

    def results(self, given: Inputs, arrays: Sequence[Any]) -> Any:
        """Return the model's results from the file's outputs, and update the inputs that the model writes."""
        tensors = map(torch.from_numpy, arrays)
        flat = [next(tensors) if isinstance(result, Node) else result for result in self._results]
        write_back(self._flat(given), self._written, list(tensors))
        return self._module.graph.process_outputs(flat)

    def _flat(self, given: Inputs) -> list[Any]:
        try:
            return placeholder_values(self._module, given)
        except (TypeError, KeyError, IndexError, RuntimeError, ValueError) as error:
            names = ", ".join(inspect.signature(self._module.forward).parameters)
            raise QuantizationError(
                f"The graph takes the arguments ({names}), and {given} does not fit them. "
                "Pass inputs like the calibration batches."
            ) from error


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor


def _require_fit(name: str, given: Tensor, own: Tensor) -> None:
    pairs = zip(own.shape, given.shape, strict=False)
    if (own.dim(), own.dtype) != (given.dim(), given.dtype) or any(isinstance(a, int) and a != b for a, b in pairs):
        shape = [size if isinstance(size, int) else "any" for size in own.shape]
        raise QuantizationError(
            f"The graph takes '{name}' as {own.dtype} of the shape {shape}, and the example has {given.dtype} of "
            f"{list(given.shape)}. Pass an example like the calibration batches, or name the sizes that differ in "
            "dynamic_shapes= when quantizing."
        )


def _name(path: Sequence[Any]) -> str:
    """Return the port name for a path into the arguments or results, such as "batch_image" for `batch["image"]`."""
    return "_".join(re.findall(r"\w+", pytree.keystr(tuple(path))))


def _output_name(path: Sequence[Any]) -> str:
    is_named = bool(path) and not isinstance(path[0], pytree.SequenceKey)
    return _name(path) if is_named else "_".join(filter(None, ["output", _name(path)]))


def _distinct(names: list[str], taken: Sequence[str]) -> list[str]:
    chosen: list[str] = []
    for name in names:
        while name in chosen or name in taken:
            name += "_out" if taken else "_"
        chosen.append(name)
    return chosen
