"""What export has assumed of the dynamic sizes, which it left open.

Export takes each to be 2 or more, and keeps no guard for that. So the graph holds only one branch of `if len(x) > 1`.
"""

import contextlib
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from opquant.analysis.metrics import sqnr
from opquant.core import diagnostics
from opquant.core import graph as fx
from opquant.core.constants import is_very_large
from opquant.core.diagnostics import Diagnostic, Kind
from opquant.core.inputs import Inputs
from opquant.core.ownership import copy_with
from opquant.core.spill import NotingReads
from opquant.core.torch_private import pytree
from opquant.engine.isolation import keeping_generators
from opquant.runtimes.reference import Reference, placeholder_values
from opquant.runtimes.shapes import SIZE_BOUNDS

_CUSTOM = "custom"  # the part of a module's meta that export copies and saving keeps
_SAME = 80.0  # the SQNR in dB at which two results agree; it is high, as the graph calls the model's own kernels


def noting_assumptions(graph: GraphModule, model: nn.Module, example: Inputs) -> GraphModule:
    """Note in the meta of `graph` the sizes for which it is valid, and return it.

    `graph` was exported from `model` for `example`.
    """
    inputs = graph.graph.find_nodes(op="placeholder")
    places, sizes = defaultdict(list), {}
    for index, node in enumerate(inputs):
        for axis, size in enumerate(fx.value(node).shape if fx.is_tensor(node) else ()):
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol and size.node.shape_env:
                places[size.node.expr].append((index, axis))
                sizes[size.node.expr] = size.node.shape_env.bound_sympy(size.node.expr)
    rows = list(model.meta.get(_CUSTOM, {}).get(SIZE_BOUNDS, ())) if isinstance(model, GraphModule) else []
    for symbol, (first, *_) in places.items():
        least, most = int(sizes[symbol].lower), sizes[symbol].upper
        if least <= 2:
            least = 2 if _branches_at_one(graph, model, example, places[symbol]) else 0
        if least or most.is_Integer:
            rows.append([inputs[first[0]].name, first[1], least, int(most) if most.is_Integer else None])
    if rows:
        graph.meta[_CUSTOM] = {**graph.meta.get(_CUSTOM, {}), SIZE_BOUNDS: rows}
    return graph


def broken_assumptions(graph: GraphModule, example: Inputs) -> list[Diagnostic]:
    """Return a finding for each size of `example` at which the model computes something else than `graph`."""
    rows = graph.meta.get(_CUSTOM, {}).get(SIZE_BOUNDS, ())
    inputs = graph.graph.find_nodes(op="placeholder")
    return [
        diagnostics.at(
            node,
            Kind.DEPARTURE,
            f"the model branches on the size of this input's axis {axis}, and the graph holds the branch for "
            f"{least or 1} {f'to {most}' if most else 'and more'}, not that for the example's {given.shape[axis]}",
            "Quantize with batches of the example's size",
        )
        for name, axis, least, most in rows
        for node, given in zip(inputs, placeholder_values(graph, example), strict=True)
        if node.name == name and axis < given.dim() and not least <= given.shape[axis] <= (most or given.shape[axis])
    ]


def _branches_at_one(graph: GraphModule, model: nn.Module, example: Inputs, places: Sequence[tuple[int, int]]) -> bool:
    """Tell whether `graph` and `model` agree on `example`, but differ once it is cut to size 1 at `places`."""
    if isinstance(model, GraphModule):
        return False
    cut = example.map(lambda tensor: tensor.detach().clone())
    leaves = placeholder_values(graph, cut)
    for index, axis in places:
        leaves[index].set_(leaves[index].narrow(axis, 0, 1).clone())
    # A graph or model that raises at size 1 gives no silently wrong result.
    # A model that cannot be copied is left unchecked.
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"), torch.no_grad():
        return not _agree(graph, model, cut) and _agree(graph, model, example)
    return False


def _agree(graph: GraphModule, model: nn.Module, example: Inputs) -> bool:
    scratch = copy_with(model, lambda tensor: tensor if isinstance(tensor, nn.Parameter) else tensor.detach().clone())
    args, kwargs = example.map(torch.clone)
    with keeping_generators():
        got = _tensors(Reference(graph)(example))
    with keeping_generators(), NotingReads() if is_very_large(model) else contextlib.nullcontext():
        wanted = _tensors(scratch(*args, **kwargs))
    return [tensor.shape for tensor in wanted] == [tensor.shape for tensor in got] and min(
        map(sqnr, wanted, got)
    ) >= _SAME


def _tensors(result: Any) -> list[Tensor]:
    return [leaf.nan_to_num() for leaf in pytree.tree_leaves(result) if isinstance(leaf, Tensor)]
