"""Exporting the user's model."""

import copy
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.export import Dim, ExportedProgram
from torch.fx import GraphModule

from opquant.core.calling import take_arguments_as
from opquant.core.errors import QuantizationError, first_line
from opquant.core.graph import is_tensor, value
from opquant.core.inputs import Inputs
from opquant.core.layout import Layout, bound, type_advice
from opquant.core.torch_private import pytree
from opquant.quantizer.open_sizes import noting_assumptions
from opquant.quantizer.quantizer import require_float32_graph


def require_eval(model: nn.Module) -> None:
    # An exported graph has no mode of its own: its operators carry the one in which it was exported.
    graphs = [module for module in model.modules() if isinstance(module, GraphModule)]
    exempt = {inner for graph in graphs for inner in graph.modules()}
    for path, module in model.named_modules():
        if module.training and module not in exempt:
            raise QuantizationError(
                f"{f'The module {path!r}' if path else 'The model'} is in train mode, so dropout and batch norms "
                "would not act as they do at inference. Call model.eval() first, "
                "or pass qat=True to opquant.prepare to train."
            )


def as_module(model: nn.Module | ExportedProgram) -> nn.Module:
    module = model.module() if isinstance(model, ExportedProgram) else model
    if not isinstance(module, nn.Module):
        raise QuantizationError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    return module


def eval_module(model: nn.Module | ExportedProgram) -> nn.Module:
    module = as_module(model)
    require_eval(module)
    return module


def export(model: nn.Module, example: Inputs, dynamic_shapes: Any) -> GraphModule:
    """A graph of the float `model` that can be edited without touching it."""
    for module in model.modules():
        if isinstance(module, GraphModule):
            require_float32_graph(module)
    program = exported(model, example, dynamic_shapes)
    graph = program.module()
    take_arguments_as(model, graph, len(program.example_inputs[0]))
    return noting_assumptions(graph, model, Inputs(*program.example_inputs))


def exported(model: nn.Module, example: Inputs, dynamic_shapes: Any) -> ExportedProgram:
    example = Layout(model, example).arranged(example)
    names = bound(inspect.signature(model.forward), example)
    try:
        # One tensor passed twice would be exported as a single input.
        args, kwargs = example.map(torch.clone)
        # The graph's parameters follow the order of the keywords, which should be that of the model's own.
        kwargs = {name: kwargs[name] for name in names if name in kwargs} | kwargs
        return torch.export.export(_outside_inference_mode(model), args, kwargs, dynamic_shapes=dynamic_shapes)
    except Exception as error:
        advice = "Check that the float model runs on them, and that torch.export.export accepts it."
        raise QuantizationError(
            f"The model cannot be exported with the inputs {example}: {first_line(error)}. "
            + (type_advice(example, error) or advice)
        ) from error


def _outside_inference_mode(model: nn.Module) -> nn.Module:
    """`model`, or a copy if it holds tensors that were made in inference mode, which autograd and export refuse."""
    attributes = (each for module in model.modules() for each in pytree.tree_leaves(vars(module)))
    tensors = [each for each in attributes if isinstance(each, torch.Tensor)]
    if not any(tensor.is_inference() for tensor in tensors):
        return model
    with torch.inference_mode(False):
        return copy.deepcopy(model, {id(tensor): tensor for tensor in tensors if not tensor.is_inference()})


def varying_shapes(model: nn.Module, batches: Sequence[Inputs]) -> tuple[Inputs, Any]:
    """An example, and shapes that leave open the batch size, what differs among `batches` and what was open."""
    # Export fixes any size that is 1 in the example.
    example = max(batches, key=lambda batch: sum(size > 1 for tensor in batch.tensors() for size in tensor.shape))
    example = example.map(torch.clone)
    shapes = torch.export.ShapesCollection()
    alike = [batch.tensors() for batch in batches if len(batch.tensors()) == len(example.tensors())]
    try:
        known = example.open_axes(model)
        for tensor, *others in zip(example.tensors(), *alike, strict=True):
            sizes = zip(*(other.shape for other in others if other.dim() == tensor.dim()), strict=True)
            axes = [axis for axis, seen in enumerate(sizes) if (axis == 0 or len(set(seen)) > 1) and max(seen) > 1]
            shapes[tensor] = dict.fromkeys([*axes, *known.get(tensor, ())], Dim.AUTO)
        return example, shapes.dynamic_shapes(model, example.args, example.kwargs)
    except (TypeError, ValueError, KeyError, IndexError):
        return example, None  # the batch does not fit the signature, which `export` explains


def export_open(model: nn.Module, batches: Sequence[Inputs], dynamic_shapes: Any) -> GraphModule:
    """Without `dynamic_shapes`, the sizes that `varying_shapes` finds stay open."""
    example, open_sizes = varying_shapes(model, batches)
    return export(model, example, open_sizes if dynamic_shapes is None else dynamic_shapes)


def export_to_train(model: nn.Module, example: Inputs, dynamic_shapes: Any) -> GraphModule:
    """Without `dynamic_shapes`, the batch size stays open if the model allows that."""
    if dynamic_shapes is not None or isinstance(model, GraphModule):
        return export(model, example, dynamic_shapes)
    is_single = {len(tensor) for tensor in example.tensors() if tensor.dim()} == {1}
    wider = example.map(lambda tensor: torch.cat([tensor] * 2) if tensor.dim() and is_single else tensor)
    try:
        return export_open(model, [wider], None)
    except QuantizationError:
        return export(model, example, None)


def require_fit(graph: GraphModule, example: Inputs) -> None:
    """Refuse an example whose batch size differs from one that the graph has fixed."""
    fixed = {
        value(node).shape[0] if isinstance(value(node).shape[0], int) else None
        for node in graph.graph.find_nodes(op="placeholder")
        if is_tensor(node) and value(node).dim()
    }
    given = {len(tensor) for tensor in example.tensors() if tensor.dim()}
    if None not in fixed and fixed != given:
        raise QuantizationError(
            f"The model was quantized for a fixed batch size, and cannot take {example}. "
            "To leave the batch size open, call quantize with batches larger than 1."
        )
