"""Exporting the user's model."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.export import Dim, ExportedProgram
from torch.fx import GraphModule
from torch.overrides import TorchFunctionMode

from opquant.core import attributes, constants
from opquant.core.calling import in_float32, take_arguments_as
from opquant.core.errors import QuantizationError
from opquant.core.graph import add_constant, is_guard, is_tensor, replace, tidy, value
from opquant.core.inputs import Inputs
from opquant.core.layout import Layout, bound
from opquant.core.ownership import copy_with, tensors_of
from opquant.core.programs import module_of
from opquant.quantizer.adapter import require_float32_graph
from opquant.quantizer.constant_reads import with_constants
from opquant.quantizer.export_errors import explained, quiet_on_failure
from opquant.quantizer.open_sizes import noting_assumptions
from opquant.rewrites.layers import RECURRENT, has_static_length

READ_BUFFERS = "opquant_read_buffers"  # in a module's meta: the paths of the buffers that it read before any folding
_FROZEN = "opquant_frozen_buffers"  # in a module's meta: the paths of the buffers whose values export took as constants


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
    module = module_of(model) if isinstance(model, ExportedProgram) else model
    if not isinstance(module, nn.Module):
        raise QuantizationError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    return module


def eval_module(model: nn.Module | ExportedProgram) -> nn.Module:
    """Return `model` as a module, or raise if any part of it is in train mode."""
    module = as_module(model)
    require_eval(module)
    return module


def export(
    model: nn.Module, example: Inputs, dynamic_shapes: Any, borrows: bool = False, state: Collection[str] = ()
) -> GraphModule:
    """Return a float32 graph of `model` that can be edited without touching the model.

    With `borrows`, the graph may keep sharing the model's storage, as `opquant.core.constants` describes. `state`
    holds the paths of the buffers that are no constants, although this model does not write them.
    """
    for module in model.modules():
        if isinstance(module, GraphModule):
            require_float32_graph(module)
    is_half = constants.is_half(model)
    graph = (_from_halves if is_half else _graph)(model, example, dynamic_shapes, state)
    if borrows:
        constants.borrow(graph, is_half)
    elif is_half:
        constants.own_in_float32(graph)
    return graph


class AllInFloat32(TorchFunctionMode):
    """A mode that substitutes float32 wherever a model's own code names bfloat16 or float16."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widened(argument: Any) -> Any:
            return torch.float32 if isinstance(argument, torch.dtype) and argument in constants.HALVES else argument

        function = torch.Tensor.float if function in (torch.Tensor.half, torch.Tensor.bfloat16) else function
        return function(*map(widened, args), **{name: widened(argument) for name, argument in (kwargs or {}).items()})


def _graph(
    model: nn.Module, example: Inputs, dynamic_shapes: Any, state: Collection[str], is_twin: bool = False
) -> GraphModule:
    program, frozen = _exported(model, example, dynamic_shapes, state)
    attributes.make_plain(program)
    graph = module_of(program)
    take_arguments_as(model, graph, len(program.example_inputs[0]), widens=is_twin)
    buffers = set(program.graph_signature.buffers)
    graph.meta[READ_BUFFERS] = {node.target for node in graph.graph.nodes if node.users and node.target in buffers}
    if frozen:
        _part_from_buffers(graph, frozen & buffers)
    return graph if is_twin else noting_assumptions(graph, model, Inputs(*program.example_inputs))


def _part_from_buffers(graph: GraphModule, frozen: set[str]) -> None:
    """Rename the buffers that export took as constants, or another method's write would reach some of their reads."""
    for node in [node for node in graph.graph.find_nodes(op="get_attr") if node.target in frozen]:
        with graph.graph.inserting_before(node):
            replace(node, add_constant(graph, node.name, constants.held(node), as_it_is=True))
    graph.meta[_FROZEN] = frozen
    graph.meta[READ_BUFFERS] |= frozen
    graph.recompile()


def _from_halves(model: nn.Module, example: Inputs, dynamic_shapes: Any, state: Collection[str]) -> GraphModule:
    """Return a float32 graph of a bfloat16 or float16 model, with its large parameters still in 16 bits.

    Export traces a float32 copy of the model, whose large parameters are never touched and so take no memory.
    """
    originals: dict[int, torch.Tensor] = {}

    def stand_in(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype not in constants.HALVES:
            return tensor
        if tensor.dim() < 2 or not isinstance(tensor, nn.Parameter) or not tensor.numel():
            return tensor.detach().float()
        empty = torch.empty(tensor.shape, dtype=torch.float32, device=tensor.device)
        originals[empty.data_ptr()] = tensor
        return empty

    twin = copy_with(model, stand_in)
    forward = twin.forward

    @functools.wraps(forward)
    def all_in_float32(*args: Any, **kwargs: Any) -> Any:
        with AllInFloat32():
            return forward(*args, **kwargs)

    twin.forward = all_in_float32
    graph = _graph(twin, Inputs(*in_float32(tuple(example))), dynamic_shapes, state, is_twin=True)
    held = [(node, constants.held(node)) for node in graph.graph.find_nodes(op="get_attr")]
    for node, tensor in held:
        if isinstance(tensor, torch.Tensor) and (original := originals.get(tensor.data_ptr())) is not None:
            constants.rebind(node, original.detach().clone() if original.is_inference() else original.detach())
            min(node.users, default=node.next).prepend(node)  # so that a plain run holds few in float32 at a time
    if any(
        isinstance(size, torch.SymInt) for node in graph.graph.nodes if is_tensor(node) for size in value(node).shape
    ):
        # The twin cannot be run to see what export has assumed, so the model is exported as it is too.
        dtype = next(parameter.dtype for parameter in model.parameters() if parameter.dtype in constants.HALVES)
        half_example = example.map(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)
        with contextlib.suppress(QuantizationError):
            graph.meta |= _graph(model, half_example, dynamic_shapes, state).meta
    tidy(graph)
    return constants.copy_of(graph)


def exported(model: nn.Module, example: Inputs, dynamic_shapes: Any) -> ExportedProgram:
    """Return `torch.export.export` of `model`, and turn any failure into a `QuantizationError` with advice."""
    return _exported(model, example, dynamic_shapes, ())[0]


def _exported(
    model: nn.Module, example: Inputs, dynamic_shapes: Any, state: Collection[str]
) -> tuple[ExportedProgram, set[str]]:
    """Return the program, and the paths of the tensors that it took as constants."""
    example = Layout(model, example).arranged(example)
    names = bound(inspect.signature(model.forward), example)

    def export_once() -> ExportedProgram:
        # One tensor passed twice would be exported as a single input.
        args, kwargs = example.map(torch.clone)
        # The graph's parameters follow the order of the keywords, which should be that of the model's own.
        kwargs = {name: kwargs[name] for name in names if name in kwargs} | kwargs
        with quiet_on_failure():
            return torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes)

    try:
        model = _outside_inference_mode(model)
        # An exported graph has had this choice made, and what it still reads may be another method's state.
        return (export_once(), set()) if isinstance(model, GraphModule) else with_constants(export_once, model, state)
    except Exception as error:
        raise explained(error, model, example) from error


def _outside_inference_mode(model: nn.Module) -> nn.Module:
    """Return `model`, or a copy if it holds inference-mode tensors, which autograd and export refuse."""
    if not any(tensor.is_inference() for tensor in tensors_of(model)):
        return model
    with torch.inference_mode(False):
        return copy_with(model, lambda tensor: tensor.detach().clone() if tensor.is_inference() else tensor)


def varying_shapes(
    model: nn.Module, batches: Sequence[Inputs], always: Callable[[torch.Tensor], Iterable[int]] = lambda _: [0]
) -> tuple[Inputs, Any]:
    """Return an example batch and the `dynamic_shapes` to export it with.

    An axis is dynamic if `always` returns it, if its size differs among `batches`, or if it was dynamic before.
    """
    # Export fixes any size that is 1 in the example.
    example = max(batches, key=lambda batch: sum(size > 1 for tensor in batch.tensors() for size in tensor.shape))
    example = example.map(torch.clone)
    shapes = torch.export.ShapesCollection()
    is_guarded = isinstance(model, GraphModule) and any(map(is_guard, model.graph.nodes))  # its fixed sizes stay so
    alike = [batch.tensors() for batch in batches if len(batch.tensors()) == len(example.tensors())]
    try:
        known = example.open_axes(model)
        for tensor, *others in zip(example.tensors(), *alike, strict=True):
            sizes = zip(*(other.shape for other in others if other.dim() == tensor.dim()), strict=True)
            always_open = set() if is_guarded else set(always(tensor))
            axes = [
                axis for axis, seen in enumerate(sizes) if (axis in always_open or len(set(seen)) > 1) and max(seen) > 1
            ]
            shapes[tensor] = dict.fromkeys([*axes, *known.get(tensor, ())], Dim.AUTO)
        return example, shapes.dynamic_shapes(model, example.args, example.kwargs)
    except (TypeError, ValueError, KeyError, IndexError):
        return example, None  # the batch does not fit the signature, which `export` explains


def export_open(
    model: nn.Module, batches: Sequence[Inputs], dynamic_shapes: Any, borrows: bool = False, state: Collection[str] = ()
) -> GraphModule:
    """Export `model` for `batches`. Without `dynamic_shapes`, the sizes that `varying_shapes` finds stay dynamic."""
    example, open_sizes = varying_shapes(model, batches)
    return export(model, example, open_sizes if dynamic_shapes is None else dynamic_shapes, borrows, state)


def export_methods(
    names: Iterable[str],
    export_one: Callable[[str, Collection[str]], GraphModule],
    state_of: Callable[[str, Mapping[str, GraphModule]], Collection[str]],
) -> dict[str, GraphModule]:
    """Export the methods of one program, so that none takes a buffer that another writes as a constant.

    `export_one` takes a method's name and its `state`. `state_of` finds that state, given the graphs of all methods.
    """
    graphs = {name: export_one(name, ()) for name in names}
    for name, graph in graphs.items():
        if (frozen := graph.meta.get(_FROZEN)) and not frozen.isdisjoint(state := state_of(name, graphs)):
            graphs[name] = export_one(name, state)
    return graphs


def export_to_train(model: nn.Module, example: Inputs, dynamic_shapes: Any, padded: bool = False) -> GraphModule:
    """Export `model` for training. Without `dynamic_shapes`, the batch size stays dynamic if the model allows it.

    So does the length, if batches are `padded`. A recurrent layer is unrolled, and its length is always fixed.
    """
    if dynamic_shapes is not None or isinstance(model, GraphModule):
        return export(model, example, dynamic_shapes)
    is_single = {len(tensor) for tensor in example.tensors() if tensor.dim()} == {1}
    wider = example.map(lambda tensor: torch.cat([tensor] * 2) if tensor.dim() and is_single else tensor)
    # In the last attempt, the first axis is time, as recurrent layers have it by default.
    attempts: list[tuple[Inputs, Callable[..., Iterable[int]]]] = [(wider, lambda _: [0]), (example, lambda _: [1])]
    if padded:
        attempts.insert(0, (wider, _batch_and_length))
    for given, axes in attempts:
        with contextlib.suppress(QuantizationError):
            graph = export(model, *varying_shapes(model, [given], axes))
            if all(has_static_length(node) for node in graph.graph.nodes if node.target in RECURRENT):
                return graph
    return export(model, example, None)


def _batch_and_length(tensor: torch.Tensor) -> range:
    """Return the axes of `tensor` that may be its batch size or a padded length.

    Any axis of ids, masks or labels may be a length, as may the second of a sequence of floats. An image has none.
    """
    return range(1 if tensor.dim() > 3 else 2 if tensor.is_floating_point() else 3)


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
