"""Fixing a converted graph to the shapes of one example, for backends that compile static shapes."""

import copy
import inspect
from collections.abc import Iterable

import torch
from torch.fx import GraphModule, Node

from opquant.core import graph as fx
from opquant.core.errors import QuantizationError
from opquant.core.inputs import Inputs
from opquant.core.provenance import is_off_chip
from opquant.core.torch_private import OpOverload
from opquant.rewrites import decompose, engine
from opquant.rewrites.splice import Call


def specialized(module: GraphModule, example: Inputs) -> tuple[torch.export.ExportedProgram, Inputs, list[str]]:
    """Export `module` for `example`. Also returns the example as positional inputs, and their names."""
    try:
        named = inspect.signature(module.forward).bind(*example.args, **example.kwargs).arguments
        inputs = Inputs(tuple(named.values()), {})
        exported = torch.export.export(_with_float_ops_decomposed(module), inputs.args)
    except Exception as error:
        raise QuantizationError(
            f"The model cannot be exported for the example {example}: {str(error).splitlines()[0]}. Pass an example "
            "like the calibration batches, or name the sizes that differ in dynamic_shapes= when quantizing."
        ) from error
    return exported, inputs, list(named)


def _with_float_ops_decomposed(module: GraphModule) -> GraphModule:
    """Lowering raises for some composite ops on the CPU, and forgets that the parts of others must stay there."""
    if not any(map(is_off_chip, module.graph.nodes)):
        return module
    module = GraphModule(module, copy.deepcopy(module.graph))

    def visit(node: Node) -> Iterable[Call | None]:
        if is_off_chip(node) and isinstance(node.target, OpOverload) and fx.makes_tensors(node):
            yield decompose.call(node)

    engine.walk(module, visit)
    return module
