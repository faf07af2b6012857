"""Reading the conditions that export puts on dynamic sizes, such as `length <= 32`, and computing them on tensors."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from opquant.core import graph as fx
from opquant.core.errors import QuantizationError

__all__ = ["evaluate"]

Axis = tuple[str, int]  # a placeholder's name, and one of its axes

_MOST_TRIED = 2**24  # combinations of sizes for one condition: 4096 by 4096, which takes about a second


def _floor_divide(a: Tensor, b: Tensor) -> Tensor:
    return (a / b).floor()


def _remainder(a: Tensor, b: Tensor) -> Tensor:
    return a - b * _floor_divide(a, b)


# Both tables go by the names of sympy's and torch's classes of expressions.
_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    **dict.fromkeys(("ToFloat", "Identity"), lambda x: x),
    **dict.fromkeys(("FloorToInt", "floor"), torch.floor),
    **dict.fromkeys(("CeilToInt", "ceiling"), torch.ceil),
    **dict.fromkeys(("TruncToInt", "TruncToFloat"), lambda x: x.sign() * x.abs().floor()),
    "RoundToInt": torch.round,
    "OpaqueUnaryFn_sqrt": torch.sqrt,
    "Abs": torch.abs,
    "Not": torch.logical_not,
}
_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    **dict.fromkeys(("FloorDiv", "CleanDiv"), _floor_divide),
    **dict.fromkeys(("Mod", "PythonMod"), _remainder),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), operator.pow),
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": torch.maximum,
    "Min": torch.minimum,
    "And": torch.logical_and,
    "Or": torch.logical_or,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
}


def evaluate(expression: Any, sizes: Mapping[Any, Tensor]) -> Tensor:
    """Compute a sympy expression, given a float64 tensor for each of its symbols. float64 holds any size exactly."""
    if expression.is_Symbol:
        return sizes[expression]
    if expression.is_Number:
        return torch.scalar_tensor(float(expression), dtype=torch.float64)
    name, operands = type(expression).__name__, [evaluate(operand, sizes) for operand in expression.args]
    if name in _UNARY:
        return _UNARY[name](*operands)
    if name in _BINARY:
        return functools.reduce(_BINARY[name], operands)
    raise QuantizationError(f"the condition on its sizes uses {name}, which cannot be checked; fix those sizes")


def input_sizes(program: ExportedProgram) -> dict[Axis, torch.SymInt]:
    """Return the symbolic size of each dynamic axis of the program's inputs."""
    return {
        (node.name, axis): size
        for node in filter(fx.is_tensor, program.graph.find_nodes(op="placeholder"))
        for axis, size in enumerate(fx.value(node).shape)
        if isinstance(size, torch.SymInt)
    }


def discharge(program: ExportedProgram) -> None:
    """Prove the program's assertions on input sizes by trying each size that it takes, and remove them.

    ExecuTorch drops assertions, so one that fails for some size is an error here, which names that size.
    """
    sizes = input_sizes(program)
    symbols = {size.node.expr: axis for axis, size in reversed(sizes.items()) if size.node.expr.is_Symbol}
    for check in program.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default):
        flag = fx.value(check.args[0])
        if not isinstance(flag, torch.SymBool) or not flag.node.expr.free_symbols <= symbols.keys():
            continue  # it depends on the values of a tensor
        used = sorted(flag.node.expr.free_symbols, key=symbols.__getitem__)
        ranges = [_range(sizes[symbols[symbol]]) for symbol in used]
        if (failure := _counterexample(flag.node.expr, dict(zip(used, ranges, strict=True)))) is not None:
            where = " and ".join(
                f"the size {size} on axis {symbols[symbol][1]} of '{symbols[symbol][0]}'"
                for symbol, size in failure.items()
            )
            raise QuantizationError(f"the graph does not hold for {where}")
        program.graph.erase_node(check)
    program.graph.eliminate_dead_code()
    program.graph_module.recompile()


def _range(size: Any) -> range:
    """Return the values of a dynamic size. Without an upper bound, a program takes sizes up to its example's."""
    bounds = size.node.shape_env.bound_sympy(size.node.expr)
    return range(int(bounds.lower), (int(bounds.upper) if bounds.upper.is_Integer else size.node.hint) + 1)


def _counterexample(condition: Any, ranges: Mapping[Any, range]) -> dict[Any, int] | None:
    """Return sizes within `ranges` for which `condition` is false, or `None` if it always holds."""
    if not ranges:
        return None if condition else {}
    if math.prod(map(len, ranges.values())) > _MOST_TRIED:
        raise QuantizationError(f"the ranges of the open sizes are too wide to check that {condition} always holds")
    axes = [torch.arange(sizes.start, sizes.stop, dtype=torch.float64) for sizes in ranges.values()]
    grids = dict(zip(ranges, torch.meshgrid(axes, indexing="ij"), strict=True))
    fails = ~evaluate(condition, grids)
    return {symbol: int(grid[fails][0]) for symbol, grid in grids.items()} if fails.any() else None
