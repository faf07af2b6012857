"""The graph that a backend's lowering is given."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from opquant.core.devices import on_cpu
from opquant.core.inputs import Inputs
from opquant.core.programs import module_of
from opquant.core.provenance import is_off_chip
from opquant.core.qdq import is_dequantize
from opquant.quantizer import capture
from opquant.quantizer.quantizer import OpQuantizer
from opquant.targets import Target


def as_graph(
    module: nn.Module, example: Inputs, dynamic_shapes: Any = None, state: Collection[str] = ()
) -> GraphModule:
    """Return `module` itself if it is a converted graph, or else export it."""
    if not _is_planned(module):
        return capture.export(module, example, dynamic_shapes, state=state)
    is_graph = isinstance(module, GraphModule)
    return module if is_graph else module_of(torch.export.export(module, *example, dynamic_shapes=dynamic_shapes))  # type: ignore[return-value]


def lowerable(module: nn.Module, example: Inputs, target: Target) -> GraphModule:
    """Return the graph to lower, on the CPU. A float model is rewritten for the target's own floating point."""
    return for_target(as_graph(module, example), target)


def for_target(graph: GraphModule, target: Target) -> GraphModule:
    """Return `graph` ready to lower, on the CPU. A float graph is first rewritten and annotated, in place."""
    if _is_planned(graph):
        return on_cpu(graph)
    quantizer = OpQuantizer(target, target.float_scheme.name if target.float_scheme else None)
    return on_cpu(quantizer.annotate(quantizer.transform_for_annotation(graph)))


def _is_planned(module: nn.Module) -> bool:
    graphs = [inner for inner in module.modules() if isinstance(inner, GraphModule)]
    return any(is_dequantize(node) or is_off_chip(node) for graph in graphs for node in graph.graph.nodes)
