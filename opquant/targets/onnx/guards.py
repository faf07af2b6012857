"""Making an ONNX file refuse the input sizes that its graph refuses.

ONNX has no assertion. So each check is a Gather whose index is out of bounds if the check fails, and the node is named
after the condition, which the runtime's error then shows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy
import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from opquant import backend
from opquant.backend import QuantizationError, first_line, size_conditions
from opquant.targets.onnx.markers import DOMAIN
from opquant.targets.onnx.operators import onnx_op
from opquant.targets.onnx.ports import OnnxPorts

_GATE = "Gate"


@dataclass(frozen=True)
class SizeChecks:
    """Conditions on input sizes, as sympy expressions. `axes` maps each symbol to a flat input's position and axis."""

    conditions: list[Any]
    axes: dict[Any, tuple[int, int]]


def size_checks(
    module: GraphModule, ports: OnnxPorts, arguments: tuple[Any, ...], shapes: tuple[Any, ...]
) -> SizeChecks:
    """Return the conditions that the graph puts on the sizes that the file leaves dynamic.

    `arguments` and `shapes` are those of `OnnxPorts.to_trace`.
    """
    axes = [(leaf, axis) for leaf, open_axes in enumerate(shapes) for axis in open_axes or ()]
    symbols = {(leaf, axis): sympy.Symbol(f"{ports.names[leaf]}.shape[{axis}]", integer=True) for leaf, axis in axes}
    conditions = _guarded(module, arguments, shapes, symbols)
    for bound in ports.bounds:
        if (symbol := symbols.get((bound.leaf, bound.axis))) is None:
            continue
        if bound.least:
            conditions.append(symbol >= bound.least)
        if bound.most is not None:
            conditions.append(symbol <= bound.most)
    distinct = list(dict.fromkeys(condition for condition in conditions if condition.free_symbols))
    return SizeChecks(distinct, {symbol: place for place, symbol in symbols.items()})


def insert(module: GraphModule, checks: SizeChecks) -> None:
    """Make the first result of a marked graph depend on the conditions, through a node that `expand` writes out."""
    if not checks.conditions:
        return

    def gated(result: Tensor, *inputs: Any) -> Tensor:
        sizes = {symbol: _size(inputs[leaf], axis) for symbol, (leaf, axis) in checks.axes.items()}
        failures = [size_conditions.evaluate(condition, sizes).logical_not().long() for condition in checks.conditions]
        return torch.onnx.ops.symbolic(
            f"{DOMAIN}::{_GATE}", [result, *failures], dtype=result.dtype, shape=result.shape, version=1
        )

    graph, end = module.graph, module.graph.output_node()
    results = list(backend.pytree.tree_leaves(end.args[0]))
    # A result that is no tensor, such as a size, cannot carry the checks.
    first = next((index for index, result in enumerate(results) if _is_tensor(result)), None)
    if first is not None:
        with graph.inserting_before(end):
            results[first] = graph.call_function(gated, (results[first], *graph.find_nodes(op="placeholder")))
        end.args = (tuple(results),)
        module.recompile()


def expand(model: ir.Model, checks: SizeChecks) -> None:
    """Replace the node of `insert` by a Gather for each condition, and a Reshape of the result that needs them all."""
    for gate in [node for node in model.graph if (node.domain, node.op_type) == (DOMAIN, _GATE)]:
        (result, *failures), rank = gate.inputs, len(gate.outputs[0].shape or ())
        # In a Reshape's shape, a zero keeps the size that the operand has.
        nodes = [ir.node("Constant", [], {"value": ir.tensor(np.zeros(rank, np.int64))})]
        first_axis = ir.node("Constant", [], {"value_ints": [0]})
        nodes.insert(0, first_axis)
        for condition, failure in zip(checks.conditions, failures, strict=True):
            nodes.append(ir.node("Unsqueeze", [nodes[-1].outputs[0], first_axis.outputs[0]]))
            nodes.append(ir.node("Gather", [nodes[-1].outputs[0], failure], name=f"the model needs {_text(condition)}"))
        nodes.append(ir.node("Reshape", [result, nodes[-1].outputs[0]]))
        ir.convenience.replace_nodes_and_values(model.graph, gate, [gate], nodes, gate.outputs, nodes[-1].outputs)


def _size(x: Tensor, axis: int) -> Tensor:
    """Read a size of `x` in the file. For `x.shape`, export would read any tensor that it takes to be of equal size."""
    size = onnx_op("Shape", x, like=x.new_empty(1), dtype=torch.int64, start=axis, end=axis + 1)
    return size.double().reshape(())


def _is_tensor(result: Any) -> bool:
    """Return whether a result of a marked graph is a tensor. The nodes that marking has added carry no value."""
    return isinstance(result, Node) and isinstance(backend.value(result), Tensor | None)


def _text(condition: Any) -> str:
    if isinstance(condition, sympy.Eq | sympy.Ne):
        return f"{condition.lhs} {condition.rel_op} {condition.rhs}"
    return str(condition)


class _OnlyGuards(nn.Module):
    def __init__(self, guards: Sequence[nn.Module]) -> None:
        super().__init__()
        self.guards = nn.ModuleList(guards)

    def forward(self, *inputs: Any) -> tuple[()]:
        for guard in self.guards:
            guard(*inputs)
        return ()


def _guarded(
    module: GraphModule, arguments: tuple[Any, ...], shapes: tuple[Any, ...], symbols: dict[tuple[int, int], Any]
) -> list[Any]:
    """Return the conditions of the graph's guard in terms of `symbols`, by exporting the guard alone.

    An export of the whole graph would add conditions that only torch's kernels need.
    """
    guards = _OnlyGuards([module.get_submodule(node.target) for node in module.graph.nodes if backend.is_guard(node)])
    try:
        guards(*arguments)
    except (AssertionError, QuantizationError) as error:
        raise QuantizationError(
            f"The graph does not hold for the example: {first_line(error)}. "
            "Pass an example like the calibration batches, or quantize with batches like the example."
        ) from error
    if not symbols:
        return []
    program = torch.export.export(guards, arguments, dynamic_shapes=(shapes,))
    inputs = program.graph.find_nodes(op="placeholder")
    sizes = {symbol: backend.value(inputs[leaf]).shape[axis] for (leaf, axis), symbol in symbols.items()}
    formulas = {symbol: size.node.expr for symbol, size in sizes.items() if isinstance(size, torch.SymInt)}
    if not formulas:
        return []
    names = {formula: symbol for symbol, formula in reversed(formulas.items()) if formula.is_Symbol}
    environment = sizes[next(iter(formulas))].node.shape_env
    conditions = [environment.replace(guard.expr) for guard in environment.guards]
    # Export resolves an equality by giving both axes one formula, so that is no guard any more.
    equalities = [sympy.Eq(symbol, formula.xreplace(names)) for symbol, formula in formulas.items()]
    return [*(condition.xreplace(names) for condition in conditions), *equalities]
