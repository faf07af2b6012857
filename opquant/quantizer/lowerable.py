"""The graph that a backend's lowering is given."""

import torch
from torch import nn
from torch.fx import GraphModule

from opquant.core.devices import on_cpu
from opquant.core.inputs import Inputs
from opquant.core.provenance import is_off_chip
from opquant.core.qdq import is_dequantize
from opquant.quantizer import capture
from opquant.quantizer.quantizer import OpQuantizer
from opquant.targets import Target


def lowerable(module: nn.Module, example: Inputs, target: Target) -> GraphModule:
    """`module` if it is converted, or else its graph, rewritten for the target's own floating point."""
    graphs = [inner for inner in module.modules() if isinstance(inner, GraphModule)]
    if any(is_dequantize(node) or is_off_chip(node) for graph in graphs for node in graph.graph.nodes):
        return on_cpu(module if isinstance(module, GraphModule) else torch.export.export(module, *example).module())
    floats = [scheme.name for scheme in target.schemes if not (scheme.activation_bits or scheme.weight_bits)]
    quantizer = OpQuantizer(target, next(iter(floats), None))
    return on_cpu(quantizer.annotate(quantizer.transform_for_annotation(capture.export(module, example, None))))
