"""Fitting the user's batches and float model to a trained graph, which has lost its loss and its labels."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.export import Dim
from torch.fx import GraphModule

from opquant.analysis.outline import nodes_of
from opquant.core import graph as fx
from opquant.core.errors import QuantizationError
from opquant.core.inputs import Inputs
from opquant.core.layout import Layout
from opquant.quantizer import capture
from opquant.runtimes.reference import arguments_for, placeholder_values
from opquant.training import losses


class Unlabelled:
    """A function that returns the arguments of `graph` from a batch, with or without the labels that `labelled` takes.

    `inputs` is the user's own function, which comes first. `example` is the first batch that had labels, if any did.
    """

    def __init__(self, labelled: GraphModule, graph: GraphModule, inputs: Callable[[Any], Any] | None) -> None:
        self.labelled, self.graph, self._inputs = labelled, graph, inputs
        self.example: Inputs | None = None
        self._are_labels = list(map(losses.is_part, labelled.graph.find_nodes(op="placeholder")))
        self._tensors = sum(map(fx.is_tensor, graph.graph.find_nodes(op="placeholder")))

    def __call__(self, batch: Any) -> Inputs:
        given = Inputs.of(self._inputs(batch) if self._inputs else batch)
        if not any(self._are_labels) or len(given.tensors()) <= self._tensors:
            return given
        given = Layout(self.labelled, given).arranged(given)
        if self.example is None:
            self.example = given.map(torch.clone)
        leaves = zip(placeholder_values(self.labelled, given), self._are_labels, strict=True)
        return arguments_for(self.graph, [leaf for leaf, is_label in leaves if not is_label])


def exported_like(model: nn.Module, batches: Unlabelled, first: Sequence[Inputs]) -> GraphModule:
    """Return a float graph of `model` with the inputs and outputs of `batches.graph`, in their order.

    A model that cannot do without the labels gets them, and its loss is then removed.
    """
    try:
        exported = _exported(model, batches.graph, first)
    except QuantizationError:
        if batches.example is None:
            raise
        exported = _exported(model, batches.labelled, [batches.example])
    if any(map(losses.is_part, batches.labelled.graph.nodes)):
        losses.mark(exported)
        losses.remove(exported)
        fx.tidy(exported)
    of_reference, of_prepared = map(_interface, (exported, batches.graph))
    if of_reference != of_prepared:
        raise QuantizationError(
            f"The reference has {of_reference}, and the prepared model {of_prepared}. Pass a model that takes and "
            "returns the same as the one that was prepared, or leave reference= out."
        )
    return exported


class _OnLeaves(nn.Module):
    """A model that takes one list, which holds the values for the placeholders of `graph`."""

    def __init__(self, model: nn.Module, graph: GraphModule) -> None:
        super().__init__()
        self.model, self._arguments = model, lambda leaves: arguments_for(graph, leaves)

    def forward(self, leaves: list[Any]) -> Any:
        args, kwargs = self._arguments(leaves)
        return self.model(*args, **kwargs)


def _exported(model: nn.Module, graph: GraphModule, batches: Sequence[Inputs]) -> GraphModule:
    """Export `model` with the placeholders of `graph`, and with the same dynamic sizes."""
    device = next((parameter.device for parameter in model.parameters()), None)
    examples = [Inputs((placeholder_values(graph, batch.map(lambda x: x.to(device))),), {}) for batch in batches]
    open_sizes = [
        {axis: Dim.AUTO for axis, size in enumerate(fx.value(node).shape) if not isinstance(size, int)}
        if fx.is_tensor(node)
        else None
        for node in graph.graph.find_nodes(op="placeholder")
    ]
    with torch.enable_grad():
        return capture.export_open(_OnLeaves(model, graph), examples, (open_sizes,), borrows=True)


def _interface(graph: GraphModule) -> str:
    """Describe the number of a graph's inputs, and each output by its rank and, if that is fixed, its last size."""

    def shape(tensor: torch.Tensor) -> str:
        last = [str(size) if isinstance(size, int) else "*" for size in tensor.shape[1:][-1:]]
        return f"[{', '.join(['*'] * (tensor.dim() - len(last)) + last)}]"

    outputs = ", ".join(shape(fx.value(node)) for node in nodes_of(graph.graph.output_node()))
    return f"{len(graph.graph.find_nodes(op='placeholder'))} input(s) and the output(s) {outputs}"
