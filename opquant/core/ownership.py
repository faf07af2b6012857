"""Keeping the user's model and opquant's graphs apart."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from opquant.core import constants
from opquant.core.spill import is_spilled
from opquant.core.torch_private import pytree


def tensors_of(model: nn.Module) -> list[Tensor]:
    """Return the tensors among a model's parameters, buffers and plain attributes, each once."""
    return list({id(tensor): tensor for tensor in tensors_by_path(model).values()}.values())


def tensors_by_path(model: nn.Module) -> dict[str, Tensor]:
    """Return a model's parameters, buffers and plain tensor attributes under each of their paths, such as "a.b[0]"."""
    tensors = dict[str, Tensor](model.named_parameters(remove_duplicate=False))
    tensors |= model.named_buffers(remove_duplicate=False)
    for path, module in model.named_modules(remove_duplicate=False):
        plain = {name: held for name, held in vars(module).items() if name not in ("_parameters", "_buffers")}
        for name, held in plain.items():
            for index, leaf in enumerate(pytree.tree_leaves(held)):
                if isinstance(leaf, Tensor):
                    tensors[f"{path}.{name}".lstrip(".") + ("" if leaf is held else f"[{index}]")] = leaf
    return tensors


def copy_with(model: nn.Module, function: Callable[[Tensor], Tensor], shared: Iterable[object] = ()) -> nn.Module:
    """Return a deep copy of `model` that holds `function` of each tensor, and the `shared` objects themselves.

    A parameter stays a parameter.
    """

    def like(old: Tensor, new: Tensor) -> Tensor:
        return nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) and new is not old else new

    tensors = {id(tensor): like(tensor, function(tensor)) for tensor in tensors_of(model)}
    return copy.deepcopy(model, tensors | {id(part): part for part in shared})


def part_from(model: nn.Module, graph: GraphModule) -> None:
    """Give `graph` copies of the constants that still lie in the model's storage. Nobody writes to a spilled one."""
    model_storages = {
        tensor.untyped_storage().data_ptr() for tensor in tensors_of(model) if tensor.layout == torch.strided
    }
    copies: dict[int, Tensor] = {}
    for node, tensor in [(node, constants.held(node)) for node in graph.graph.find_nodes(op="get_attr")]:
        if isinstance(tensor, Tensor) and tensor.untyped_storage().data_ptr() in model_storages:
            if id(tensor) not in copies:
                own = constants.kept(graph, tensor.detach())
                copies[id(tensor)] = own if is_spilled(own) else own.clone()
            constants.rebind(node, copies[id(tensor)])


@contextlib.contextmanager
def restoring(model: nn.Module) -> Iterator[None]:
    """Restore the model's tensors, their values, its attributes and its mode when the context ends."""
    attributes = {module: dict(vars(module)) for module in model.modules()}
    tables = [
        (table, table.copy()) for saved in attributes.values() for table in saved.values() if isinstance(table, dict)
    ]
    tensors = [(tensor, tensor.data, tensor.data.clone()) for tensor in tensors_of(model)]
    try:
        yield
    finally:
        for table, contents in [*tables, *((vars(module), saved) for module, saved in attributes.items())]:
            table.clear()
            table.update(contents)
        for tensor, data, values in tensors:
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = data if data.equal(values) else data.copy_(values)
