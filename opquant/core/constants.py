"""A graph's constants, which are stored in as little memory as possible and read as float32.

A graph that *borrows* may share storage with the user's model, since nothing will write to it. If that model is in
bfloat16 or float16 (the *halves*), its large constants keep that type, although the graph's own types all say float32.
The constants that are changed in a large model are stored that way too, and those of a very large one are spilled.
"""

import copy
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from opquant.core import memory, spill
from opquant.core.torch_private import copy_names, shallow_copy

HALVES = (torch.bfloat16, torch.float16)

_BORROWS = "opquant_borrows"  # in a module's meta; the value says whether it stores halves
_SPILLS = "opquant_spills"  # in a module's meta
_FACTORS = "opquant_factors"  # in a node's meta
_FLOAT16_ERROR = 2.0**-11  # half a unit in the last place, which is far below the error of 8 bits
_VALUES_AT_ONCE = 2**22  # keeps temporaries small compared with any model that must be processed in parts


def is_half(model: nn.Module) -> bool:
    """Tell whether `model` has parameters in bfloat16 or float16.

    An exported graph never counts, since its types are written into its ops.
    """
    is_exported = any(isinstance(part, GraphModule) for part in model.modules())
    return not is_exported and any(parameter.dtype in HALVES for parameter in model.parameters())


def borrow(module: GraphModule, halves: bool) -> None:
    """Mark `module` as free to share storage with the model. With `halves`, it may store 16-bit constants."""
    module.meta[_BORROWS] = halves
    module.meta.setdefault(_SPILLS, is_very_large(module))


def is_very_large(model: nn.Module) -> bool:
    """Tell whether a model's tensors are too large for several copies of them to be held in memory."""
    tensors = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers()) if tensor.is_cpu}
    return sum(tensor.numel() for tensor in tensors.values()) > spill.MOST_HELD


def kept(module: GraphModule, tensor: Tensor) -> Tensor:
    """Return a finished tensor in the form in which to keep it: spilled, if `module` is a very large model."""
    if not module.meta.get(_SPILLS) or (own := spill.spilled(tensor)) is tensor:
        return tensor
    memory.release()
    return own


def is_borrowing(module: GraphModule) -> bool:
    """Tell whether `module` may share storage with the user's model."""
    return _BORROWS in module.meta


def stop_borrowing(module: GraphModule) -> None:
    module.meta.pop(_BORROWS, None)
    module.meta.pop(_SPILLS, None)


def stores_halves(module: GraphModule) -> bool:
    return module.meta.get(_BORROWS, False)


def held(node: Node) -> Any:
    """Return the attribute that a `get_attr` or `call_module` node names, without converting or copying it."""
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def stored(node: Node, rows: Any = None, device: torch.device | None = None) -> Any:
    """Return the value that a `get_attr` node reads, or some of its `rows`.

    A 16-bit tensor is converted to float32 if the graph says so, and the factors of `scale_lazily` are applied.
    """
    whole = held(node)
    if not isinstance(whole, Tensor):
        return whole
    values = whole if rows is None else whole[rows]
    spill.note_read(whole)
    values = values if device is None else values.to(device)
    if values.dtype in HALVES and getattr(node.meta.get("val"), "dtype", None) == torch.float32:
        values = values.float()
    for index, factor in enumerate(node.meta.get(_FACTORS, ())):
        factor = (factor if rows is None or len(factor) == 1 else factor[rows]).to(values.device)
        values = values.mul_(factor) if index else values * factor
    return values


def is_plain(node: Node) -> bool:
    """Tell whether a constant can be read as it is held, with no conversion and no pending factors."""
    return _FACTORS not in node.meta and getattr(held(node), "dtype", None) not in HALVES


def compact(node: Node, device: torch.device) -> Tensor:
    """Return a constant's values, still in bfloat16 or float16 if possible, for a caller that converts in parts."""
    spill.note_read(held(node))
    return (stored(node, device=device) if _FACTORS in node.meta else held(node).to(device)).detach()


def to_store(module: GraphModule, tensor: Tensor) -> Tensor:
    """Return a contiguous tensor with these values that `module` may keep, in 16 bits if it stores halves.

    A tensor stays in float32 if it has fewer than two axes, or if 16 bits would change it too much.
    """
    return kept(module, _narrowed(module, tensor.detach()))


def _narrowed(module: GraphModule, tensor: Tensor) -> Tensor:
    if stores_halves(module) and tensor.dtype == torch.float32 and tensor.dim() > 1:
        for dtype in HALVES[::-1]:
            narrow = tensor.to(dtype, memory_format=torch.contiguous_format)
            if (narrow - tensor).norm() <= _FLOAT16_ERROR * tensor.norm():
                return narrow
    is_whole = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
    return tensor if is_whole and _BORROWS in module.meta else tensor.clone(memory_format=torch.contiguous_format)


def row_slices(shape: torch.Size) -> list[slice]:
    """Return slices of axis 0 that cut a tensor of this shape into parts of a bounded size."""
    rows = max(_VALUES_AT_ONCE // max(shape[1:].numel(), 1), 1)
    return [slice(start, start + rows) for start in range(0, max(shape[0], 1), rows)]


def by_rows(node: Node, function: Callable[[Tensor], Tensor], device: torch.device | None = None) -> Tensor:
    """Apply `function` to a constant, a slice of rows at a time, and return the result ready to be stored.

    The whole constant is never held in float32 twice.
    """
    module, whole = node.graph.owning_module, held(node)
    assert module is not None
    results = (function(stored(node, rows, device).detach()) for rows in row_slices(whole.shape))
    parts = []
    for result in results:
        parts.append(_narrowed(module, result).to(whole.device))
        if module.meta.get(_SPILLS):  # the parts lie between the freed temporaries, which would add up to gigabytes
            memory.release()
    # torch would promote a mix of both halves to float32.
    dtype = max((part.dtype for part in parts), key=lambda dtype: -torch.finfo(dtype).eps)
    return kept(module, parts[0] if len(parts) == 1 else torch.cat([part.to(dtype) for part in parts]))


def scale_lazily(node: Node, source: Node, *factors: Tensor) -> None:
    """Make `node`, which holds the same tensor as `source`, read as the values of `source` times `factors`."""
    node.meta[_FACTORS] = (*source.meta.get(_FACTORS, ()), *factors)


def settle_factors(module: GraphModule) -> list[Node]:
    """Multiply the factors of `scale_lazily` into their constants, one at a time, and return those constants."""
    scaled = [node for node in module.graph.find_nodes(op="get_attr") if _FACTORS in node.meta]
    for node in scaled:
        rebind(node, by_rows(node, lambda rows: rows))
        del node.meta[_FACTORS]
    return scaled


def rebind(node: Node, tensor: Tensor) -> None:
    """Replace the tensor of a constant. A parameter stays a parameter."""
    path, _, name = str(node.target).rpartition(".")
    module, old = node.graph.owning_module, held(node)
    assert module is not None
    is_parameter = isinstance(old, nn.Parameter)
    setattr(module.get_submodule(path), name, nn.Parameter(tensor, old.requires_grad) if is_parameter else tensor)


def copy_of(module: GraphModule) -> GraphModule:
    """Return a copy of a graph module that can be edited without changing the original. It shares the tensors.

    The nodes keep their names and their order, and a node added to the copy gets the name that it would get in the
    original. The submodules and each `meta` dict are copied, but not the values in a `meta`: replace a tensor or such a
    value, and do not write into it. The module's hooks, and the attributes that the graph does not read, are dropped.
    """
    graph = copy.deepcopy(module.graph)
    copy_names(module.graph, graph)
    twin = GraphModule(module, graph)
    twin.meta = dict(module.meta)
    # FX rebuilds the modules on the way to an attribute, but shares a module that a node names. Parents sort first.
    named = {str(node.target): held(node) for node in graph.nodes if node.op in ("get_attr", "call_module")}
    for path in sorted(named):
        if isinstance(named[path], nn.Module):
            twin.set_submodule(path, _copy_of_submodule(named[path]))
    return twin


def _copy_of_submodule(module: nn.Module) -> nn.Module:
    if isinstance(module, GraphModule):
        return copy_of(module)
    twin = shallow_copy(module)
    for name, child in module.named_children():
        setattr(twin, name, _copy_of_submodule(child))
    return twin


def own_in_float32(module: GraphModule, is_own: Callable[[Tensor], bool] = lambda tensor: False) -> None:
    """Give a graph from `copy_of` its own tensors, in the types that the graph names.

    The tensors for which `is_own` is true are left as they are.
    """
    done: dict[int, Tensor] = {}
    originals = [(node, held(node)) for node in module.graph.find_nodes(op="get_attr")]
    for node, tensor in originals:
        if isinstance(tensor, Tensor) and not is_own(tensor) and held(node) is tensor:
            if id(tensor) not in done:
                values = stored(node)
                done[id(tensor)] = values.detach().clone() if values is tensor else values.detach()
            rebind(node, done[id(tensor)])
            node.meta.pop(_FACTORS, None)
        elif isinstance(tensor, GraphModule):
            setattr(module, str(node.target), copy.deepcopy(tensor))
    stop_borrowing(module)
