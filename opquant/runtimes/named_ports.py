"""How a model's nested arguments and results map to the flat, named tensors of a file such as ONNX's or LiteRT's."""

import inspect
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from opquant.core.calling import takes_halves
from opquant.core.errors import QuantizationError
from opquant.core.graph import value
from opquant.core.inputs import Inputs
from opquant.core.torch_private import pytree
from opquant.runtimes.reference import placeholder_values
from opquant.runtimes.saved import FileInput, FixedInput, TensorInput, checked_inputs
from opquant.runtimes.writes import write_back, written_inputs


class Ports(Protocol):
    """The names of a file's tensors in `inputs` and `outputs`, and the way from a call to them and back."""

    inputs: list[str]
    outputs: list[str]

    def feed(self, given: Inputs) -> dict[str, Any]:
        """Return the NumPy arrays for the file's inputs, by name."""

    def results(self, given: Inputs, arrays: Sequence[Any]) -> Any:
        """Return the results of the call from the file's outputs."""


class NamedPorts:
    """The `Ports` of a graph. They have the names of the model's arguments, and of the keys of its results.

    Arguments that are not tensors keep the example's values. After the model's results, the file has an output for each
    input that the model writes. `names` has the name of each tensor input by its placeholder's position, and `leaves`
    has the example's value for each placeholder, with tensors on the meta device. `result_names` has the name of each
    flat result, or `None` for one that is fixed.
    """

    def __init__(self, module: GraphModule, example: Inputs) -> None:
        self._module, example = module, example.map(lambda tensor: torch.empty_like(tensor, device="meta"))
        self.leaves = self._flat(example)
        self._arguments = dict(inspect.signature(module.forward).bind(*example.args, **example.kwargs).arguments)
        names = {id(leaf): _name(path) for path, leaf in pytree.tree_leaves_with_path(self._arguments)}
        self.inputs = _distinct([names[id(leaf)] for leaf in self.leaves if isinstance(leaf, Tensor)], [])
        tensors = [index for index, leaf in enumerate(self.leaves) if isinstance(leaf, Tensor)]
        self.names = dict(zip(tensors, self.inputs, strict=True))
        placeholders = module.graph.find_nodes(op="placeholder")
        for position, name in self.names.items():
            _require_fit(name, self.leaves[position], value(placeholders[position]))
        self._written = list(written_inputs(module.graph))
        self._results = pytree.tree_leaves(module.graph.output_node().args[0])
        nested = module.graph.process_outputs(list(range(len(self._results))))
        names = {index: _output_name(path) for path, index in pytree.tree_leaves_with_path(nested)}
        computed = [names[index] for index, result in enumerate(self._results) if isinstance(result, Node)]
        self.outputs = _distinct([*computed, *(self.names[index] for index in self._written)], self.inputs)
        remaining = iter(self.outputs)
        self.result_names = [next(remaining) if isinstance(result, Node) else None for result in self._results]

    def place_of(self, position: int) -> int:
        """Return the place among the example's own leaves of the tensor that the placeholder at `position` takes."""
        given = pytree.tree_leaves(tuple(self._arguments.values()))
        return next(place for place, leaf in enumerate(given) if leaf is self.leaves[position])

    def description(self) -> dict[str, Any]:
        """Return what `FlatPorts` needs beyond the file's tensors, as JSON data for the file's metadata.

        That is the number of the model's flat outputs, and the flat inputs and outputs that are no tensors.
        """
        inputs, outputs = enumerate(self.leaves), enumerate(self._results)
        description = {
            "result_count": len(self._results),
            "fixed_inputs": [(position, repr(leaf)) for position, leaf in inputs if not isinstance(leaf, Tensor)],
            "fixed_outputs": [(position, leaf) for position, leaf in outputs if not isinstance(leaf, Node)],
        }
        return json.loads(json.dumps(description, default=repr))

    def feed(self, given: Inputs) -> dict[str, Any]:
        """Return the arrays for the file's inputs, by name. Their shapes and types are left to the runtime to check."""
        leaves = self._flat(given.map(_widened) if takes_halves(self._module) else given)
        for leaf, expected in zip(leaves, self.leaves, strict=True):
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


class FlatPorts:
    """The `Ports` of the saved file `origin`, whose model is not at hand, so that arguments and results are flat lists.

    `description` is that of `NamedPorts`, and is empty for a file of another tool. `expected` has all flat inputs.
    """

    def __init__(
        self, inputs: Mapping[str, TensorInput], outputs: Sequence[str], description: Mapping[str, Any], origin: str
    ) -> None:
        self.inputs, self.outputs = list(inputs), list(outputs)
        self.expected: list[FileInput] = list(inputs.values())
        for position, text in description.get("fixed_inputs", ()):
            self.expected.insert(position, FixedInput(text))
        self._fixed_outputs, self._origin = dict(description.get("fixed_outputs", ())), origin
        self._result_count = description.get("result_count")

    def feed(self, given: Inputs) -> dict[str, Any]:
        """Return the arrays for the file's inputs, by name."""
        tensors = (leaf for leaf in checked_inputs(given.args, self.expected, self._origin) if isinstance(leaf, Tensor))
        return {name: tensor.numpy() for name, tensor in zip(self.inputs, tensors, strict=True)}

    def results(self, given: Inputs, arrays: Sequence[Any]) -> list[Any]:
        """Return the model's flat outputs, from those of the file, which may have more after them."""
        outputs: list[Any] = [torch.from_numpy(array) for array in arrays]
        for position, constant in self._fixed_outputs.items():
            outputs.insert(position, constant)
        return outputs[: self._result_count]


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
